"""Finds the operators that take a notable share of a step's time, and whose FLOPs are unknown."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import record_function

from torchrig.core.record import UNDERCOUNTED, Row, warn
from torchrig.features.profiler import profiler
from torchrig.hardware import devices
from torchrig.models.flop_counter import FlopCount
from torchrig.torch_internals import dispatch
from torchrig.worker.context import Context

NOTABLE_SHARE = 0.05
_STEPS = 3  # the least time of these counts, since one step may be preempted anywhere
_OPERATOR = "torchrig::"
# On a CPU, an autograd.Function's own time includes its Python code. This much is allowed for the
# call itself and for each operator that it calls, and only the rest is taken for a kernel's.
_PYTHON_US = 40
_CONVERSIONS = ("detach", "to", "resolve_conj", "resolve_neg", "lift_fresh")  # to and from NumPy


def uncounted_shares(
    step: Callable[[], object], step_s: float, count: FlopCount, device: torch.device
) -> dict[str, float]:
    """Each such operator's share of a step that takes `step_s`, the largest first.

    Call it after all timing, since a GPU's launches stay slower once a profiler has attached.
    """
    if not (count.operators_without_rule or count.functions_without_count):
        return {}
    if device.type == "xla":  # its profile has only the tracing, and not the graph's work
        return {}
    steps = [_uncounted_us(step, count, device) for _ in range(_STEPS)]
    return notable({name: min(each[name] for each in steps) / 1e6 / step_s for name in steps[0]})


def uncounted_in_profile(events: profiler.Events, count: FlopCount) -> dict[str, float]:
    """Each such operator's seconds in a step, from a profile that has been taken already."""
    micros = _micros_by_name(events, count, prefix="")
    return {name: each / 1e6 / events.steps for name, each in micros.items()}


def notable(shares: dict[str, float]) -> dict[str, float]:
    if sum(shares.values()) < NOTABLE_SHARE:  # small ones add up, as forward and backward do
        return {}
    named = [name for name in shares if shares[name] >= max(shares.values()) / 10]
    return {name: min(shares[name], 1) for name in sorted(named, key=lambda name: -shares[name])}


class _OperatorNamer(dispatch.OperatorMode):
    """Gives each operator an event, which the profiler does not record for every custom one."""

    eager = sees_all = True

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with record_function(_OPERATOR + dispatch.full_name(func)):
            return func(*args, **kwargs)


def _uncounted_us(
    step: Callable[[], object], count: FlopCount, device: torch.device
) -> dict[str, float]:
    with profiler.profiler(device, details=False) as found, _OperatorNamer():
        step()
        devices.synchronize(device)
    return _micros_by_name(profiler.Events(found, device, 1), count, _OPERATOR)


def _micros_by_name(events: profiler.Events, count: FlopCount, prefix: str) -> dict[str, float]:
    operators = {prefix + name: name for name in count.operators_without_rule}
    micros: dict[str, float] = defaultdict(float)
    for event in events.all:
        if name := operators.get(event.name):
            micros[name] += event.device_time_total if events.on_device else event.cpu_time_total
        elif event.name in count.functions_without_count:
            micros[event.name] += _own_kernels_us(event, on_device=events.on_device)
    return micros


def _own_kernels_us(function: Any, *, on_device: bool) -> float:
    """The time that an autograd.Function spends outside torch's operators."""
    if on_device:
        return float(function.self_device_time_total)
    called = [child.name.removeprefix("aten::") for child in function.cpu_children]
    python_us = _PYTHON_US * (2 + sum(name not in _CONVERSIONS for name in called))
    return max(0.0, function.self_cpu_time_total - python_us)


def warn_of_uncounted(ctx: Context, model: str, shares: dict[str, float], rows: list[Row]) -> None:
    """Name the operators in a finding, and on each of the `rows` that they make too low."""
    if not shares:
        return
    listed = ", ".join(f"{name} ({share:.0%} of the step)" for name, share in shares.items())
    for row in rows:
        warn(row, f"{UNDERCOUNTED}: there is no FLOP rule for {listed}")
    ctx.finding(
        f"The FLOPs and the MFU of {model} leave out {listed}, for which there is no FLOP rule. "
        "To count a kernel of your own, call torchrig.add_flops(N) beside it.",
        alarm=True,
    )
