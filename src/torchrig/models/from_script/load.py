"""Runs a script in the sandbox for its first step, and makes a workload of that step."""

import io
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from torchrig.core.errors import RigError
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.optional import need
from torchrig.models.workload import Workload
from torchrig.sandbox import used_files
from torchrig.sandbox.run import Sandbox

FIRST_STEP = "first-step.pt"
_OBSERVER = "torchrig.models.from_script.observer"


def from_script(name: str, command: str, seed: int) -> tuple[Workload, bool]:
    """Return the workload, and whether its loss also works on a part of the batch."""
    need("cloudpickle", "cloudpickle")
    data = io.BytesIO(_run_first_step(command, seed, Path.cwd()))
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


@cache
def _run_first_step(command: str, seed: int, folder: Path) -> bytes:
    """Return the file that `hand_over` saves. From its bytes, each caller gets a fresh model."""
    no_compilation = {"TORCH_COMPILE_DISABLE": "1"}
    sandbox = Sandbox(command, folder, _OBSERVER, options={"seed": seed}, variables=no_compilation)
    with sandbox.running():
        try:
            sandbox.wait()
        finally:
            sandbox.stop()
            used_files.include(sandbox)
        problem = sandbox.reports()[0].get("problem")
        if problem:
            raise RigError(f"No model could be taken from `{command}`: {problem}.")
        return (sandbox.artifacts / FIRST_STEP).read_bytes()
