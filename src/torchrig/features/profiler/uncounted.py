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
_STEPS = 3  # an operator's least time in these steps is used, since any step may be preempted
_OPERATOR_PREFIX = "torchrig::"
# On a CPU, an autograd.Function's own time includes its Python code. This much is allowed for the
# call itself and for each operator that it calls, and only the rest is taken for a kernel's.
_PYTHON_US = 40
_CONVERSIONS = ("detach", "to", "resolve_conj", "resolve_neg", "lift_fresh")  # to and from NumPy


def uncounted_shares(
    step: Callable[[], object], step_s: float, count: FlopCount, device: torch.device
) -> dict[str, float]:
    """Return each uncounted operator's share of a step that takes `step_s`, the largest first.

    Call it after all timing, since a GPU's launches stay slower once a profiler has attached.
    """
    if not (count.operators_without_rule or count.functions_without_count):
        return {}
    if device.type == "xla":  # its profile has only the tracing, and not the graph's work
        return {}
    steps = [_profile_one_step(step, count, device) for _ in range(_STEPS)]
    least_us = {name: min(times_us[name] for times_us in steps) for name in steps[0]}
    return notable_shares({name: time_us / 1e6 / step_s for name, time_us in least_us.items()})


def uncounted_in_profile(events: profiler.Events, count: FlopCount) -> dict[str, float]:
    """Return each uncounted operator's seconds in a step, from a profile that exists already."""
    times_us = _uncounted_us_by_name(events, count, prefix="")
    return {name: time_us / 1e6 / events.steps for name, time_us in times_us.items()}


def notable_shares(shares: dict[str, float]) -> dict[str, float]:
    """Return the shares that are worth naming, the largest first.

    The threshold applies to their sum, since small ones add up, as forward and backward do.
    """
    if sum(shares.values()) < NOTABLE_SHARE:
        return {}
    least_named = max(shares.values()) / 10
    largest_first = sorted(shares, key=lambda name: -shares[name])
    return {name: min(shares[name], 1) for name in largest_first if shares[name] >= least_named}


class _OperatorNamer(dispatch.OperatorMode):
    """Gives each operator an event, which the profiler does not record for every custom one."""

    eager = sees_all = True

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with record_function(_OPERATOR_PREFIX + dispatch.full_name(func)):
            return func(*args, **kwargs)


def _profile_one_step(
    step: Callable[[], object], count: FlopCount, device: torch.device
) -> dict[str, float]:
    with profiler.make_profiler(device, details=False) as recording, _OperatorNamer():
        step()
        devices.synchronize(device)
    return _uncounted_us_by_name(profiler.Events(recording, device, 1), count, _OPERATOR_PREFIX)


def _uncounted_us_by_name(
    events: profiler.Events, count: FlopCount, prefix: str
) -> dict[str, float]:
    """Sum the time of each operator with no FLOP rule, and of each uncounted autograd.Function.

    In the profile, the name of an operator's event begins with `prefix`.
    """
    operators = {prefix + name: name for name in count.operators_without_rule}
    times_us: dict[str, float] = defaultdict(float)
    for event in events.all:
        if event.name in operators:
            name = operators[event.name]
            times_us[name] += event.device_time_total if events.on_device else event.cpu_time_total
        elif event.name in count.functions_without_count:
            times_us[event.name] += _time_outside_operators_us(event, on_device=events.on_device)
    return times_us


def _time_outside_operators_us(function: Any, *, on_device: bool) -> float:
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
