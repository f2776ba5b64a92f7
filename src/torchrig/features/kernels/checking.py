"""Checks each kernel at one size and dtype, and says which of them may be timed.

The kernels are the user's reference function, that function under torch.compile, and the user's
other implementations of it, which are called candidates.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from torchrig.hardware import devices
from torchrig.models.pytree import map_tensors
from torchrig.worker.context import Context

REFERENCE = "reference"
COMPILED = "torch.compile"
_MATCHES = "matches the reference"
Function = Callable[..., Any]


class DeviceLostBy(Exception):
    """A kernel left the device unusable, and so failed its check. The message names the kernel."""


@dataclass(frozen=True)
class Kernel:
    """A function that may be timed."""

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
    """Check each function against the reference in float64, and return those that may be timed.

    `functions` has the reference too, which is judged against its own float64 run. Only the user's
    candidates get the further inputs of `tries`, and only they can fail the job.
    """
    reference = functions[REFERENCE]

    def diagnose(function: Function, tries: Sequence[str] | None) -> KernelDiagnosis:
        return compare_functions(
            reference, function, inputs, ctx.device, autocast=None, dtype=dtype, tries=tries
        )

    def doubled(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(lambda _, tensor: tensor * 2, reference(*args, **kwargs))

    # The control is wrong on purpose. If the check misses it, a pass would prove nothing.
    control_error = _worst_score(diagnose(doubled, tries=[]))
    if not ctx.check("outputs doubled", control_error, ALARM, control=True, **labels):
        ctx.omit(label_text(labels), MISSED_CONTROL)
        return {}

    passed = {}
    for name, function in functions.items():
        kernel_labels: Labels = {"kernel": name} | labels
        is_candidate = name not in (REFERENCE, COMPILED)
        ctx.progress(label_text(kernel_labels))
        with _noting_triton_interpreter() as interpreted_launches:
            diagnosis = diagnose(function, tries if is_candidate else [])
        if not diagnosis.calls:
            ctx.omit(label_text(kernel_labels), diagnosis.skipped[0])
            continue

        _record_diagnosis(ctx, diagnosis, kernel_labels)
        if is_candidate:
            ctx.check(_MATCHES, _worst_score(diagnosis), ALARM, **kernel_labels)
            if diagnosis.skipped:
                ctx.check("no check is skipped", len(diagnosis.skipped), 0, **kernel_labels)
        if devices.is_lost(ctx.device):
            raise DeviceLostBy(label_text(kernel_labels))
        is_proven_right = diagnosis.ok and diagnosis.complete
        if interpreted_launches:
            ctx.omit(f"the times of {name}", "it ran under Triton's interpreter")
        elif is_proven_right or name == REFERENCE:  # every speed-up needs the reference's time
            passed[name] = Kernel(function, diagnosis.differentiated)
    return passed


def require_each_checked(ctx: Context, candidates: Iterable[str]) -> None:
    """Fail the job for a candidate that has refused every size and dtype."""
    checks = ctx.partial_record["checks"]
    checked = {check["labels"]["kernel"] for check in checks if check["name"] == _MATCHES}
    for name in candidates:
        if name not in checked:
            # An error of 1 against a tolerance of 0 always fails.
            ctx.check("runs at some size and dtype", 1, 0, kernel=name)


def _worst_score(diagnosis: KernelDiagnosis) -> float:
    """Return the worst fault's error, as a multiple of what rounding explains.

    With no fault, it is the error on the user's own inputs, which are tried first.
    """
    if diagnosis.faults:
        return max(fault.score for fault in diagnosis.faults)
    return diagnosis.calls[0].score if diagnosis.calls else 0.0


def _record_diagnosis(ctx: Context, diagnosis: KernelDiagnosis, labels: Labels) -> None:
    for direction, kind in (("forward", "output"), ("backward", "input gradient")):
        errors = [row.relative for row in diagnosis.end_to_end if row.kind == kind]
        if errors:
            ctx.record(RELATIVE_ERROR, torch.tensor(errors).max(), **labels, direction=direction)

    for problem in [*diagnosis.faults, *diagnosis.skipped]:
        ctx.finding(f"{label_text(labels)}: {problem}", alarm=True)
    for note in diagnosis.notes:
        ctx.finding(f"{labels['kernel']}: {note}")
    refused = diagnosis.unsupported
    if refused:
        ctx.table("Unsupported inputs", [labels | {"input": text} for text in refused])
        ctx.finding(f"{labels['kernel']} refuses some inputs, such as {listed(refused, 1)}.")


@contextmanager
def _noting_triton_interpreter() -> Iterator[list[None]]:
    """Yield a list that gets an item for each kernel that the interpreter runs."""
    launches: list[None] = []
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if interpreter is None:
        yield launches
        return
    launch = interpreter.GridExecutor.__call__

    def noting_launch(*args: Any, **kwargs: Any) -> Any:
        launches.append(None)
        return launch(*args, **kwargs)

    with mock.patch.object(interpreter.GridExecutor, "__call__", noting_launch):
        yield launches
