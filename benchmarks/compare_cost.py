"""What the compare costs: time in plain training steps, and memory as a model gets deeper."""

import copy
import resource
import subprocess
import sys
import time
from functools import partial

import torch
from torch import nn

import torchrig
from torchrig.models import catalog
from torchrig.models.training import Trainer


def peak_mib_at(depth: int) -> float:
    """Return the growth of peak memory during a compare whose tensors have 16 MiB each."""
    model = nn.Sequential()
    for _ in range(depth):
        model.extend([nn.Conv2d(16, 16, 1), nn.Tanh()])
    inputs = torch.randn(4, 16, 256, 256)
    torchrig.compare(model[:2], None, inputs[:1, :, :8, :8])  # so that imports are not counted

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torchrig.compare(model, None, inputs, memory_mib=128)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def print_time_in_steps() -> None:
    load = partial(catalog.load, "torchvision:resnet18", batch=4, input_shape=[3, 64, 64])
    plain = load()
    zeroed = load()
    for name, module in zeroed.module.named_modules():
        if name.endswith("bn2"):  # as torchvision's zero_init_residual does
            nn.init.zeros_(module.weight)
    other_kernels = copy.deepcopy(plain.module).to(memory_format=torch.channels_last)
    cases = {
        "float32": (plain, None, None),
        "float32, against other kernels": (plain, other_kernels, None),
        "float32, with zero weights": (zeroed, None, None),
        "bfloat16 autocast": (plain, None, torch.bfloat16),
    }
    for name, (work, candidate, autocast) in cases.items():
        compare = partial(
            torchrig.compare, work.module, candidate, work.inputs, autocast=autocast, loss=work.loss
        )
        step = Trainer([work.copy()], torch.device("cpu"), autocast).step
        cost = torchrig.measure({"step": step, "compare": compare}, 30).ratio("compare", "step")
        start = time.process_time()
        compare()
        print(
            f"ResNet-18 at 4 x 3 x 64 x 64, {name}: {cost.value:.1f} [{cost.low:.1f},"
            f" {cost.high:.1f}] training steps, and {time.process_time() - start:.1f} s of CPU time"
        )


def print_memory_growth() -> None:
    """Each depth gets a process of its own, since a process's peak never falls."""
    command = [sys.executable, "-m", "benchmarks.compare_cost"]
    shallow = float(subprocess.check_output([*command, "4"]))
    deep = float(subprocess.check_output([*command, "40"]))
    print(
        f"Memory: {shallow:.0f} MiB at depth 4, {deep:.0f} MiB at depth 40: {deep / shallow:.2f}"
        " times"
    )


def main() -> None:
    if len(sys.argv) > 1:
        print(peak_mib_at(depth=int(sys.argv[1])))
    else:
        print_memory_growth()  # first, since a child process starts with its parent's peak
        print_time_in_steps()


if __name__ == "__main__":
    main()
