"""Checks each candidate at one size and dtype, and says which of them may be timed."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from torchrig.core.errors import listed
from torchrig.core.formatting import label_text
from torchrig.core.metrics import RELATIVE_ERROR
from torchrig.core.record import MISSED_CONTROL, Labels
from torchrig.features.accuracy.functions.diagnose import KernelDiagnosis, compare_functions
from torchrig.features.accuracy.judge.calibration import ALARM
from torchrig.models.pytree import map_tensors
from torchrig.worker.context import Context

REFERENCE, COMPILED = "reference", "torch.compile"
Function = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    function: Function
    differentiated: list[str]  # the inputs whose gradients were checked


def checked_kernels(
    ctx: Context,
    functions: Mapping[str, Function],
    inputs: Any,
    dtype: torch.dtype,
    labels: Labels,
    tries: Sequence[str] | None,
) -> dict[str, Kernel]:
    """`functions` has the reference too, which is judged against its own float64 run."""
    reference, passed = functions[REFERENCE], {}

    def diagnose(function: Function, tries: Sequence[str] | None) -> KernelDiagnosis:
        return compare_functions(reference, function, inputs, ctx.device, None, dtype, tries)

    def broken(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(lambda _, tensor: tensor * 2, reference(*args, **kwargs))

    if not ctx.check(
        "outputs doubled", _error(diagnose(broken, [])), ALARM, control=True, **labels
    ):
        ctx.omit(label_text(labels), MISSED_CONTROL)
        return {}
    for name, function in functions.items():
        own: Labels = {"kernel": name} | labels
        is_ours = name in (REFERENCE, COMPILED)
        ctx.progress(label_text(own))
        with _noting_triton_interpreter() as launches:
            found = diagnose(function, [] if is_ours else tries)
        if not found.calls:
            ctx.omit(label_text(own), found.skipped[0])
            continue
        _record(ctx, found, own)
        if not is_ours:
            ctx.check("matches the reference", _error(found), ALARM, **own)
        if launches:
            ctx.omit(f"the times of {name}", "it ran under Triton's interpreter")
        elif found.ok or name == REFERENCE:
            passed[name] = Kernel(function, found.differentiated)
    return passed


def _error(found: KernelDiagnosis) -> float:
    """The worst fault's error, as a multiple of what rounding explains."""
    return max((call.score for call in found.faults or found.calls[:1]), default=0.0)


def _record(ctx: Context, found: KernelDiagnosis, labels: Labels) -> None:
    for direction, kind in (("forward", "output"), ("backward", "input gradient")):
        if errors := [row.relative for row in found.end_to_end if row.kind == kind]:
            ctx.record(RELATIVE_ERROR, torch.tensor(errors).max(), **labels, direction=direction)
    for text in [*found.faults, *found.skipped]:
        ctx.finding(f"{label_text(labels)}: {text}", alarm=True)
    for note in found.notes:
        ctx.finding(f"{labels['kernel']}: {note}")
    if found.unsupported:
        ctx.table("Unsupported inputs", [labels | {"input": text} for text in found.unsupported])
        ctx.finding(
            f"{labels['kernel']} refuses some inputs, such as {listed(found.unsupported, 1)}."
        )


@contextmanager
def _noting_triton_interpreter() -> Iterator[list[None]]:
    """Yield a list that gets an item for each kernel that the interpreter runs."""
    launches: list[None] = []
    if (interpreter := sys.modules.get("triton.runtime.interpreter")) is None:
        yield launches
        return
    launch = interpreter.GridExecutor.__call__

    def noting(*args: Any, **kwargs: Any) -> Any:
        launches.append(None)
        return launch(*args, **kwargs)

    with mock.patch.object(interpreter.GridExecutor, "__call__", noting):
        yield launches
