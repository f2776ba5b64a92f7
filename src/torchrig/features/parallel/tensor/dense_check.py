"""Compares a tensor-parallel step with the dense (unsplit) model's, in float64 and in float32.

In float64 the tolerance is so tight that almost any mistake shows. These checks also cover the
inputs' gradients, which a column layer all-reduces, and the weights after several steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import nn

from torchrig.checks.rank_step import GRADIENTS, UPDATE, RankStep
from torchrig.checks.step import CHECK_NAMES, Comparison, StepReference
from torchrig.hardware import devices
from torchrig.models.workload import Workload

STEPS = 3
_RENAMED_CHECKS = {
    CHECK_NAMES[GRADIENTS]: "weight gradients match",
    CHECK_NAMES[UPDATE]: f"weights after {STEPS} steps match",
}
# The strategies of one model share its dense results, for as long as that model lives.
_REFERENCES = WeakKeyDictionary[nn.Module, dict[tuple[torch.dtype, int], StepReference]]()


def check_against_dense(
    work: Workload, device: torch.device, split: Callable[[Workload], RankStep], chunks: int = 1
) -> Iterator[Comparison]:
    """Check the strategy in each dtype. `split` builds it for a copy of `work` in that dtype.

    A model that runs in neither float64 nor float32 is checked in its own dtype.
    """
    refused = refused_dtypes(work, device)
    dtypes = [dtype for dtype in checked_dtypes(device) if dtype not in refused]
    for dtype in dtypes or [work.dtype]:
        reference = _dense_reference(work, device, dtype, chunks)
        for comparison in reference.check(split(reference.work)):
            name = _RENAMED_CHECKS.get(comparison.name, comparison.name)
            yield replace(comparison, name=name, labels={"dtype": dtype})


def checked_dtypes(device: torch.device) -> list[torch.dtype]:
    return [torch.float64, torch.float32] if devices.has_float64(device) else [torch.float32]


def refused_dtypes(work: Workload, device: torch.device) -> dict[torch.dtype, str]:
    """The checked dtypes that the model cannot run in, as when it calls `.float()`, and why."""
    refused = {}
    for dtype in checked_dtypes(device):
        if dtype == work.dtype:
            continue
        probe = work.few_samples().copy(device, dtype)
        try:
            probe.loss(probe.forward()).backward()
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            refused[dtype] = f"the model does not run in it: {str(error).strip():.200}"
    return refused


def _dense_reference(
    work: Workload, device: torch.device, dtype: torch.dtype, chunks: int
) -> StepReference:
    references = _REFERENCES.setdefault(work.module, {})
    if (dtype, chunks) not in references:
        references[dtype, chunks] = StepReference(
            work.copy(dtype=dtype),
            device,
            chunks=chunks,
            steps=STEPS,
            lr=1e-3,
            input_gradients=True,
        )
    return references[dtype, chunks]
