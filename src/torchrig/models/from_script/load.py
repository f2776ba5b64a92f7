"""Runs a script in the sandbox for its first step, and makes a workload of that step.

The other files of this folder run inside the script's process. observer.py follows the script, and
hand_over.py saves the step to the file that is read here.
"""

import io
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from torchrig.core.errors import RigError
from torchrig.core.files import digest, write_atomic
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.optional import need
from torchrig.models.workload import Workload
from torchrig.sandbox import used_files
from torchrig.sandbox.run import Sandbox

FIRST_STEP = "first-step.pt"
_OBSERVER = "torchrig.models.from_script.observer"
_shared_folder: Path | None = None


def from_script(name: str, command: str, seed: int) -> tuple[Workload, bool]:
    """Return the workload, and whether its loss also works on a part of the batch."""
    need("cloudpickle", "cloudpickle")
    data = io.BytesIO(first_step(command, seed))
    saved: dict[str, Any] = torch.load(data, map_location="cpu", weights_only=False)
    work = Workload(
        name,
        saved["module"],
        saved["args"],
        saved["kwargs"],
        saved["targets"],
        criterion=saved["criterion"],
        weights="the script's, before its first update",
        optimizer=OptimizerChoice.of(saved["optimizer"]),
        autocast=saved["autocast"],
        left_out=tuple(saved["left_out"]),
    )
    described = replace(work.batch_description, notes=tuple(saved["notes"]))
    return replace(work, described=described), saved["is_divisible"]


def share_between_ranks(folder: Path) -> None:
    """From now on, run each script only once for all the processes that name this folder.

    Otherwise every rank would run it at once on the first GPU, and CPU ranks would have no GPU.
    """
    global _shared_folder
    _shared_folder = folder


def first_step(command: str, seed: int) -> bytes:
    """Return the file that `hand_over` saves. From its bytes, each caller gets a fresh model."""
    if _shared_folder is None:
        return _run_once_in_this_process(command, seed, Path.cwd())

    folder = _shared_folder / digest([command, seed, str(Path.cwd())])
    step_file = folder / FIRST_STEP
    error_file = folder / "error.txt"
    try:
        folder.mkdir(parents=True)  # only one process can, even where there is no flock
    except FileExistsError:  # another rank runs the script
        while not (step_file.exists() or error_file.exists()):
            time.sleep(0.1)
    else:
        try:
            write_atomic(step_file, _run_first_step(command, seed, Path.cwd()))
        except Exception as error:  # without the error's file, the other ranks would wait for ever
            write_atomic(error_file, str(error).encode())

    if error_file.exists():
        raise RigError(error_file.read_text(encoding="utf-8"))
    return step_file.read_bytes()


@cache
def _run_once_in_this_process(command: str, seed: int, folder: Path) -> bytes:
    return _run_first_step(command, seed, folder)


def _run_first_step(command: str, seed: int, folder: Path) -> bytes:
    no_compilation = {"TORCH_COMPILE_DISABLE": "1"}
    sandbox = Sandbox(command, folder, _OBSERVER, options={"seed": seed}, variables=no_compilation)
    with sandbox.running():
        try:
            sandbox.wait()
        finally:
            sandbox.stop()
            used_files.include(sandbox)
        problem = sandbox.reports()[0].get("problem")  # what `hand_over` returned
        if problem:
            raise RigError(f"No model could be taken from `{command}`: {problem}.")
        return (sandbox.artifacts / FIRST_STEP).read_bytes()
