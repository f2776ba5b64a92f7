"""A forecast from this machine's own records, over the two-rank steps that it then measures."""

import argparse
import json
from typing import Any

import torchrig
from benchmarks.studies import snakemake, study
from torchrig.features.forecast import api

MODEL = {"layers": 4, "width": 512, "vocab": 2048, "tokens": 128}
BATCH = 8
ENTRIES: dict[str, Any] = {
    "precision": {"dtypes": ["float32"]},
    "collectives": {"operations": ["all_reduce", "all_gather"]},
    "data_parallel": {"strategies": ["ddp", "fsdp2"], "steps": 16},
    "tensor_parallel": {"strategies": ["own"]},
    "model_parallel": {"schedules": ["1f1b"], "micro_batches": [4]},
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "ddp": {"dp": 2, "micro_batch": 4},
    "fsdp2": {"dp": 2, "micro_batch": 4, "sharding": "fsdp"},
    "own": {"tp": 2, "micro_batch": 8},
    "1f1b": {"pp": 2, "micro_batch": 2},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["gpt", "llama"])
    for family in parser.parse_args().families:
        entries = dict(ENTRIES)
        for name in ("data_parallel", "tensor_parallel", "model_parallel"):
            entries[name] = ENTRIES[name] | {"model": "net", "batch": BATCH}
        config = {"preset": "quick", "device": "cpu", "runtime": "host", "experiments": entries}
        with study(json.dumps(config | {"models": {"net": MODEL | {"uses": family}}})) as folder:
            snakemake(folder, *entries)
            times = torchrig.load(folder).query(
                "metric == 'time' and ranks == 2 and scaling != 'weak'"
            )
            forecasts = torchrig.forecast(
                family,
                MODEL,
                records=folder,
                gpus=2,
                batch=BATCH,
                precision="float32",
                layouts=list(LAYOUTS.values()),
                plan=api.load_model(family, MODEL).module.tp_plan,  # type: ignore[arg-type]
            )
        for strategy, forecast in zip(LAYOUTS, forecasts, strict=True):
            (real_s,) = times[times["strategy"] == strategy]["value"]
            ratio = forecast.step_s / real_s
            print(f"{family}, {strategy}: {ratio:.2f} of the measured {real_s:.3f} s")
        print(*forecasts.notes, sep="\n")


if __name__ == "__main__":
    main()
