"""Sets up a compare from the names of models and dtypes, as a config or a command gives them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchrig.core.errors import RigError, nearest
from torchrig.features.accuracy.api import compare
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.workload import Workload


@dataclass(frozen=True)
class Candidate:
    """A model to check, with the device, precision and compiler that it runs with."""

    work: Workload  # the reference
    module: torch.nn.Module | None
    device: torch.device
    autocast: torch.dtype | None
    dtype: torch.dtype | None
    source: str | None = None  # where a second implementation was loaded from
    backend: str | None = None  # for torch.compile

    @staticmethod
    def named(
        work: Workload,
        model: str | None,
        device: torch.device,
        autocast: str,
        dtype: str | None,
        backend: str | None = None,
        seed: int = 0,
    ) -> "Candidate":
        """Build a candidate from names.

        An `autocast` of "auto" means bfloat16 if nothing else would set the candidate apart from
        the reference, and otherwise none.
        """
        if autocast == "auto":
            differs = device.type != "cpu" or model or dtype or backend
            autocast = "none" if differs else "bfloat16"
        if backend and backend not in (backends := torch.compiler.list_backends(exclude_tags=())):
            raise RigError(
                f"torch.compile has no backend {backend!r}. {nearest(backend, backends)}"
            )
        return Candidate(
            work,
            catalog.second_implementation(model, work, seed) if model else None,
            device,
            None if autocast == "none" else getattr(torch, autocast),
            getattr(torch, dtype) if dtype else None,
            model and str(model),
            backend,
        )

    @property
    def name(self) -> str:
        name = self.source or self.work.name
        if ".py:" in name and Path(name).name != self.work.name:
            name = Path(name).name  # without its folder, like other models' names
        return f"{name} compiled by {self.backend}" if self.backend else name

    @property
    def as_run(self) -> Any:
        module = self.work.module if self.module is None else self.module
        return torch.compile(module, backend=self.backend) if self.backend else module

    def diagnose(self, **options: Any) -> Diagnosis:
        work = self.work
        with devices.switches(tf32_matmul=False, tf32_conv=False):  # TF32 would count as a fault
            return compare(
                work.module,
                self.as_run,
                work.inputs,
                self.device,
                self.autocast,
                work.loss,
                dtype=self.dtype,
                **options,
            )


def from_command_line(
    model: str,
    loading: dict[str, Any],
    candidate: str | None,
    device: str,
    autocast: str,
    dtype: str | None,
    backend: str | None = None,
) -> Candidate:
    kind, _, index = device.lower().partition(":")
    chosen = devices.select(devices.choose_type(kind), int(index or 0))
    work = catalog.load(model, **loading)
    return Candidate.named(
        work, candidate, chosen, autocast, dtype, backend, loading.get("seed", 0)
    )
