"""What each guard adds to a command, over the same command run bare."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from torchrig.core.spec import GUARD_VARIABLE
from torchrig.sandbox.run import Sandbox, Stopped

ROUNDS, CROWD, IMAGES = 11, 200_000, 1000
GUARDS = ("overlay", "redirect", "user-overlay")
SAVES = "import torch; torch.save(torch.ones(1), 'last.pt')"
# Each of these prints the seconds that it takes for one file.
PER_FILE = """
import os, time
from PIL import Image
names = [f"images/{name}" for name in os.listdir("images")]
def load(name):
    return Image.open(name).convert("RGB").resize((224, 224))
load(names[0])
start = time.perf_counter()
for name in names:
    WORK
print((time.perf_counter() - start) / len(names))
"""
WORK = {"open": "os.close(os.open(name, 0))", "stat": "os.stat(name)", "JPEG": "load(name)"}


def run(folder: Path, guard: str | None) -> tuple[float, str]:
    """Run job.py. Return the seconds from the start to the end of cleaning up, and its output."""
    start = time.perf_counter()
    if guard is None:
        output = subprocess.check_output([sys.executable, "job.py"], cwd=folder, text=True)
    else:
        os.environ[GUARD_VARIABLE] = guard
        options = {"steps": 1}
        sandbox = Sandbox(
            "python job.py", folder, "torchrig.features.convergence.observer", options
        )
        with sandbox.running():
            with contextlib.suppress(Stopped):
                sandbox.wait()
            output = sandbox.output.read_text()
    return time.perf_counter() - start, output


def medians(folder: Path, code: str, figure: Callable[[float, str], float]) -> dict[str, float]:
    """The guards and the bare command take turns."""
    (folder / "job.py").write_text(code)
    figures: dict[str, list[float]] = {name: [] for name in ("bare", *GUARDS)}
    for _ in range(ROUNDS):
        for name, own in figures.items():
            own.append(figure(*run(folder, None if name == "bare" else name)))
    return {name: statistics.median(own) for name, own in figures.items()}


def show(label: str, figures: dict[str, float], unit: str) -> None:
    bare = figures["bare"]
    added = [f"{name} +{figures[name] - bare:.2f} ({figures[name] / bare:.2f}x)" for name in GUARDS]
    print(f"{label}: bare {bare:.2f} {unit}; {', '.join(added)}", flush=True)


if __name__ == "__main__":
    # Or malloc's history would decide whether each image costs fresh pages, which is a quarter.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**26))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        show("Import torch and save", medians(folder, SAVES, lambda wall_s, _: wall_s), "s")
        for index in range(CROWD):
            (folder / f"{index}.txt").touch()
        show(f"The same among {CROWD:,} files", medians(folder, SAVES, lambda s, _: s), "s")
        (folder / "images").mkdir()
        pixels = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
        for index in range(IMAGES):
            Image.fromarray(pixels).resize((500, 375)).save(folder / f"images/{index}.jpg")
        for label, work in WORK.items():
            code = PER_FILE.replace("WORK", work)
            show(label, medians(folder, code, lambda _, output: 1e6 * float(output)), "µs")
