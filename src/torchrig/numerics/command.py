"""The accuracy compare with models and dtypes given by name, as a config or a command has them."""

from dataclasses import dataclass
from typing import Any

import torch

from torchrig import devices
from torchrig.models import catalog
from torchrig.models.workload import Workload
from torchrig.numerics.compare import compare
from torchrig.numerics.diagnosis import Diagnosis


@dataclass(frozen=True)
class Candidate:
    work: Workload  # the reference
    module: torch.nn.Module | None
    device: torch.device
    autocast: torch.dtype | None
    dtype: torch.dtype | None

    @staticmethod
    def named(
        work: Workload, model: str | None, device: torch.device, autocast: str, dtype: str | None
    ) -> "Candidate":
        """`auto` autocast is bfloat16 where the candidate would otherwise be the reference."""
        if autocast == "auto":
            autocast = "none" if device.type != "cpu" or model or dtype else "bfloat16"
        return Candidate(
            work,
            catalog.second_implementation(model, work) if model else None,
            device,
            None if autocast == "none" else getattr(torch, autocast),
            getattr(torch, dtype) if dtype else None,
        )

    def diagnose(self, **options: Any) -> Diagnosis:
        work = self.work
        with devices.switches(tf32_matmul=False, tf32_conv=False):  # float32 means float32
            return compare(
                work.module,
                self.module,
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
) -> Candidate:
    kind, _, index = device.lower().partition(":")
    chosen = devices.select(devices.choose_type(kind), int(index or 0))
    return Candidate.named(catalog.load(model, **loading), candidate, chosen, autocast, dtype)
