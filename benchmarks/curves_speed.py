"""How long `torchrig curves` takes to read long runs, beside the plainest reader of each format."""

import json
import struct
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from torchrig.features.convergence.curves.readers import read_curves

RUNS = [f"{group}_seed{seed}" for group in "ab" for seed in range(3)]
CHECKPOINTS = 20
TAGS = ("loss", "grad_norm", "learning_rate")


def entries(steps: range) -> list[dict[str, float]]:
    noise = np.random.default_rng().normal(0, 0.01, len(steps))
    return [
        {"step": step, "loss": 3 + 1 / step + error, "grad_norm": 1 + error, "learning_rate": 1e-3}
        for step, error in zip(steps, noise.tolist(), strict=True)
    ]


def write_trainer(folder: Path, steps: int) -> Path:
    """Log every tenth step, and return the last checkpoint's state."""
    history = entries(range(10, steps + 1, 10))
    for step in range(steps // CHECKPOINTS, steps + 1, steps // CHECKPOINTS):
        file = folder / f"checkpoint-{step}/trainer_state.json"
        file.parent.mkdir()
        file.write_text(json.dumps({"global_step": step, "log_history": history[: step // 10]}))
    return file


def write_events(folder: Path, steps: int) -> Path:
    file = folder / "events.out.tfevents.1.host"
    with file.open("wb") as stream:
        for entry in entries(range(1, steps + 1)):
            for tag in TAGS:
                summary = {"value": [{"tag": tag, "simple_value": entry[tag]}]}
                event = Event(wall_time=1e9 + entry["step"], step=entry["step"], summary=summary)
                record = event.SerializeToString()
                for part in (struct.pack("<Q", len(record)), record):
                    stream.write(part + struct.pack("<I", masked_crc32c(part)))
    return file


def write_csv(folder: Path, steps: int) -> Path:
    pd.DataFrame(entries(range(1, steps + 1))).to_csv(folder / "metrics.csv", index=False)
    return folder / "metrics.csv"


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def measure(write: Callable[[Path, int], Path], steps: int, peer: Callable[[Path], object]) -> str:
    with tempfile.TemporaryDirectory() as name:
        peer_s = 0.0
        for run in RUNS:
            (Path(name) / run).mkdir()
            peer_s += cpu_seconds(peer, write(Path(name) / run, steps))
        our_s = cpu_seconds(read_curves, [name])
    return f"six runs of {steps:,} steps in {our_s:.2f} s, {our_s / peer_s:.2f} of the peer's time"


def main() -> None:
    for steps in (10_000, 100_000):
        result = measure(write_trainer, steps, lambda file: json.loads(file.read_text()))
        print(f"Trainer, beside json.loads of the last checkpoint: {result}")
        print(f"CSV, beside pandas.read_csv: {measure(write_csv, steps, pd.read_csv)}")
    for steps in (2_000, 20_000):
        result = measure(write_events, steps, lambda file: list(EventFileLoader(str(file)).Load()))
        print(f"Events with {len(TAGS)} tags, beside TensorBoard's loader: {result}")


if __name__ == "__main__":
    main()
