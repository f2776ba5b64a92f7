"""Runs a script in the sandbox up to its first update, and makes a workload of that step."""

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
    data = io.BytesIO(_first_step(command, seed, Path.cwd()))
    found: dict[str, Any] = torch.load(data, map_location="cpu", weights_only=False)
    work = Workload(
        name,
        found["module"],
        found["args"],
        found["kwargs"],
        found["targets"],
        criterion=found["criterion"],
        weights="the script's, before its first update",
        optimizer=OptimizerChoice.of(found["optimizer"]),
    )
    described = replace(work.batch_description, notes=tuple(found["notes"]))
    return replace(work, described=described), found["is_divisible"]


@cache
def _first_step(command: str, seed: int, folder: Path) -> bytes:
    sandbox = Sandbox(command, folder, _OBSERVER, {"seed": seed}, {"TORCH_COMPILE_DISABLE": "1"})
    with sandbox.running():
        try:
            sandbox.wait()
        finally:
            sandbox.stop()
            used_files.include(sandbox)
        if problem := sandbox.reports()[0].get("problem"):
            raise RigError(f"No model could be taken from `{command}`: {problem}.")
        return (sandbox.artifacts / FIRST_STEP).read_bytes()
