"""Counts the compare's false alarms on public models that have no planted fault.

No threshold or rule was changed for a model in HELD_OUT. If one ever is, move that model to
DEVELOPED_ON and put a new one in its place.
"""

import argparse
import time
from pathlib import Path

import torch

import torchrig
from torchrig.hardware import devices
from torchrig.models import catalog

DEVELOPED_ON = [
    "torchvision:resnet18",
    "torchvision:mobilenet_v2",
    "torchvision:swin_t",
    "torchvision:convnext_tiny",
    "torchvision:densenet121",
    "hf:distilbert/distilgpt2",
    "hf:google-t5/t5-small",
    "hf:facebook/wav2vec2-base-960h",
]
HELD_OUT = [
    "torchvision:alexnet",
    "torchvision:squeezenet1_1",
    "torchvision:shufflenet_v2_x0_5",
    "torchvision:mnasnet0_5",
    "torchvision:efficientnet_b0",
    "torchvision:efficientnet_v2_s",
    "torchvision:mobilenet_v3_large",
    "torchvision:regnet_x_400mf",
    "torchvision:regnet_y_400mf",
    "torchvision:googlenet",
    "torchvision:resnext50_32x4d",
    "torchvision:swin_v2_t",
    "torchvision:vgg11_bn",
    "hf:distilbert/distilbert-base-uncased",
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "hf:sentence-transformers/all-mpnet-base-v2",
    "hf:facebook/dinov2-small",
    "hf:microsoft/resnet-50",
    "hf:google/flan-t5-small",
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
]


def raises_alarm(name: str, device: str, reproducers: Path) -> bool:
    """Compare a model with itself in float32 and under autocast, and print what is reported."""
    takes_images = name.startswith("torchvision:") or "resnet" in name or "dinov2" in name
    input_shape = [3, 64, 64] if takes_images else None
    workload = catalog.load(name, catalog.Sizes(batch=2, tokens=16), input_shape=input_shape)

    has_alarm = False
    for autocast in (None, torch.bfloat16):
        start = time.perf_counter()
        with devices.switches(tf32_conv=False):
            diagnosis = torchrig.compare(
                workload.module,
                None,
                workload.inputs,
                device=device,
                autocast=autocast,
                loss=workload.loss,
                reproducers=reproducers / f"{name.replace('/', '-')}-{autocast}",
            )
        summary = str(diagnosis).splitlines()[0]
        print(f"{name} ({time.perf_counter() - start:.0f} s): {summary}", flush=True)
        for alarm in [*diagnosis.faults[:4], *diagnosis.skipped]:
            print(f"  {alarm}")
            has_alarm = True
    return has_alarm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=HELD_OUT)
    parser.add_argument("--reproducers", type=Path, default=Path("reproducers"))
    parser.add_argument("--device", default="cpu", help="of the candidate")
    args = parser.parse_args()
    alarms = sum(raises_alarm(name, args.device, args.reproducers) for name in args.models)
    print(f"Alarms on {alarms} of {len(args.models)} models.")


if __name__ == "__main__":
    main()
