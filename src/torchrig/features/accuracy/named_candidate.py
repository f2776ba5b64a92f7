"""Sets up a compare from the names of models and dtypes, as a config or a command gives them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchrig.core.errors import RigError, nearest
from torchrig.features.accuracy.api import compare
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.features.profiler import profiler
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload


@dataclass(frozen=True)
class Candidate:
    """A model to check, with the device, precision and compiler that it runs with."""

    work: Workload  # the reference
    module: torch.nn.Module | None  # a second implementation, or None for the reference's own
    device: torch.device
    autocast: torch.dtype | None
    dtype: torch.dtype | None
    source: str | None = None  # where a second implementation was loaded from
    backend: str | None = None  # for torch.compile

    @staticmethod
    def named(
        work: Workload,
        candidate: str | None,
        device: torch.device,
        autocast: str,
        dtype: str | None,
        backend: str | None = None,
        seed: int = 0,
    ) -> "Candidate":
        """Build a candidate from names.

        For a model that was taken from a script, an `autocast` of "auto" means the script's, unless
        `dtype` is given. Otherwise it means bfloat16 if nothing else would set the candidate apart
        from the reference, and else none.
        """
        if autocast == "auto" and work.autocast and not dtype:
            autocast = dtype_name(work.autocast)
        elif autocast == "auto":
            differs = device.type != "cpu" or candidate or dtype or backend
            autocast = "none" if differs else "bfloat16"
        if backend:
            _require_backend(backend)
        return Candidate(
            work=work,
            module=catalog.second_implementation(candidate, work, seed) if candidate else None,
            device=device,
            autocast=None if autocast == "none" else getattr(torch, autocast),
            dtype=getattr(torch, dtype) if dtype else None,
            source=str(candidate) if candidate else None,
            backend=backend,
        )

    @property
    def name(self) -> str:
        name = self.source or self.work.name
        # A name like models/mine.py:build drops its folder, unless only that sets it apart from
        # the reference's name.
        if ".py:" in name and Path(name).name != self.work.name:
            name = Path(name).name
        return f"{name} compiled by {self.backend}" if self.backend else name

    @property
    def as_run(self) -> Any:
        """The module that is checked, compiled if a backend was named."""
        module = self.work.module if self.module is None else self.module
        return torch.compile(module, backend=self.backend) if self.backend else module

    def diagnose(self, **options: Any) -> Diagnosis:
        """Compare the candidate with its reference. `options` go to `compare`."""
        work = self.work
        diagnosis = compare(
            work.module,
            self.as_run,
            work.inputs,
            self.device,
            self.autocast,
            work.loss,
            dtype=self.dtype,
            **options,
        )
        diagnosis.skipped.extend(f"{part}." for part in work.left_out)
        return diagnosis

    def trace_step(self, file: Path) -> None:
        """Write a profiler trace of the candidate's training step."""
        work = self.work if self.module is None else self.work.using(self.module)
        work = work.copy(self.device, self.dtype)
        if self.backend:
            work.module.compile(backend=self.backend)
        trainer = Trainer([work], self.device, self.autocast)
        profiler.trace(trainer.step, self.device, file)


def _require_backend(backend: str) -> None:
    backends = torch.compiler.list_backends(exclude_tags=())
    if backend not in backends:
        raise RigError(f"torch.compile has no backend {backend!r}. {nearest(backend, backends)}")


def from_command_line(
    model: str,
    loading: dict[str, Any],
    candidate: str | None,
    device: str,
    autocast: str,
    dtype: str | None,
    backend: str | None = None,
) -> Candidate:
    """Build the candidate of `torchrig compare`. `loading` has the options of `catalog.load`."""
    device_type, _, index = device.lower().partition(":")
    selected = devices.select(devices.choose_type(device_type), int(index or 0))
    work = catalog.load(model, **loading)
    seed = loading.get("seed", 0)
    return Candidate.named(work, candidate, selected, autocast, dtype, backend=backend, seed=seed)
