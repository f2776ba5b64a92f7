"""Times variants against each other.

A block is enough calls of one variant in a row to be timed well, and gives one sample. A round is
one block of every variant, in random order, so that a drift in the machine's speed hits all the
variants alike and their samples can be compared round by round.

Warm-up rounds run until the times stop falling, and set the size of each variant's blocks. Timed
rounds then run until the budget is spent, or until the intervals are narrow.
"""

import itertools
import math
import random
import statistics
import sys
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torchrig.core import stats
from torchrig.core.errors import counted
from torchrig.core.formatting import amount
from torchrig.worker.timing.clocks import Clock, Observed
from torchrig.worker.timing.lazy_results import require_finished

WARM_UP_SHARE = 0.3  # the most of the budget that the warm-up takes
SETTLE_WINDOW = 5  # the recent rounds from which the warm-up judges a variant's time
# While XLA compiles, the warm-up goes on past its budget, for up to this many rounds. More than one
# round compiles, because an optimizer's second step is a new graph.
MOST_COMPILING_ROUNDS = 4
FIRST_LOOK = 30  # rounds before the first chance to stop early
MAX_ROUNDS = 1000  # bounds a record's size; blocks grow to fill a larger budget


@dataclass(frozen=True)
class Variant:
    """A call with the things around it that must not be timed."""

    call: Callable[[], object]
    setup: Callable[[], object] | None = None  # runs before every call
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # held around every block


Variants = Mapping[Any, Variant | Callable[[], object]]


@dataclass(frozen=True)
class Timings:
    """Seconds per call. The i-th samples of all the variants come from the same round."""

    samples: dict[Hashable, list[float]]
    calls_per_block: dict[Hashable, int]
    warnings: dict[Hashable, list[str]]
    device_state: dict[str, Any]
    busy: str | None = None  # in an experiment, the warning if other programs were at work
    tf32: dict[Hashable, str | None] = field(default_factory=dict)  # where it was on, on a GPU
    # Under XLA: the seconds of compiling before the first sample, and the compilations after it.
    compile_s: dict[Hashable, float] = field(default_factory=dict)
    recompilations: dict[Hashable, int] = field(default_factory=dict)
    later_rounds: int = 0  # untimed rounds after the last sample, while the device's state was read

    def __getitem__(self, name: Hashable) -> stats.Estimate:
        return stats.estimate(self.samples[name])

    def ratio(self, name: Hashable, baseline: Hashable) -> stats.Ratio:
        """The time of `name` over that of `baseline`, paired round by round."""
        return stats.paired_ratio(self.samples[name], self.samples[baseline])

    def __str__(self) -> str:
        baseline = next(iter(self.samples))
        lines = []
        for name in self.samples:
            time = self[name]
            line = f"{name}: {amount(time.value, 's', time.low, time.high)}"
            if name != baseline:
                ratio = self.ratio(name, baseline)
                line += f", {amount(ratio.value, 'x', ratio.low, ratio.high)} {ratio.verdict}"
            lines.append(line)
            lines += [f"  warning: {warning}" for warning in self.warnings[name]]
        return "\n".join(lines)


def measure(
    variants: Variants,
    budget_s: float = 2.0,
    *,
    device: object = None,
    cold: bool = False,
    seed: int = 0,
    min_rounds: int = 3,
    clock: Clock | None = None,
) -> Timings:
    """Time each of `variants`, in interleaved random order, for about `budget_s` in all.

    `device` is the one to wait for; the default is torch's accelerator, if there is one. `cold`
    empties its cache before each call. One warm-up round and `min_rounds` timed ones always run,
    even past the budget.
    """
    if not variants:
        raise ValueError("measure needs at least one variant")
    if not 0 < budget_s < math.inf:
        raise ValueError(f"budget_s must be positive and finite, not {budget_s}")
    if min_rounds < 2:
        raise ValueError("an interval needs min_rounds of at least 2")
    by_name = {name: _as_variant(name, variant) for name, variant in variants.items()}

    rounds = _Rounds(by_name, clock or _default_clock(device, cold=cold), random.Random(seed))
    rounds.warm_up(budget_s)
    warm_up_blocks = rounds.take_observed()
    samples = rounds.collect(budget_s, min_rounds)
    timed_blocks = rounds.take_observed()
    device_state, later_rounds = rounds.state_under_load()

    timings = Timings(
        samples=samples,
        calls_per_block=rounds.calls,
        warnings={},
        device_state=device_state,
        later_rounds=later_rounds,
    )
    for name, blocks in timed_blocks.items():
        timings.warnings[name] = _list_warnings(samples[name], blocks, device_state)
        timings.tf32[name] = blocks[-1].tf32
        timings.compile_s[name] = sum(block.compile_s for block in warm_up_blocks[name])
        timings.recompilations[name] = sum(block.compilations for block in blocks)
    return timings


def _as_variant(name: Hashable, variant: Variant | Callable[[], object]) -> Variant:
    if not isinstance(variant, Variant):
        variant = Variant(variant)
    if not callable(variant.call):
        raise TypeError(f"variant {name!r} is not callable. Pass the function, not its result.")
    return variant


def _default_clock(device: object, *, cold: bool) -> Clock:
    if device is None and not cold and "torch" not in sys.modules:
        return Clock()  # plain Python can be timed without importing torch
    from torchrig.worker.timing.device_clocks import device_clock

    return device_clock(device, cold=cold)


class _Rounds:
    """Runs the rounds of one measurement.

    Every rank draws the same orders and sees the same times, which are the slowest rank's. So all
    the ranks choose the same block sizes, and stop after the same round.
    """

    def __init__(self, variants: dict[Hashable, Variant], clock: Clock, rng: random.Random) -> None:
        self.variants = variants
        self.clock = clock
        self.rng = rng
        self.calls = dict.fromkeys(variants, 1)  # in one block
        self.observed: dict[Hashable, list[Observed]] = {name: [] for name in variants}
        self._checked: set[Hashable] = set()  # the variants that `require_finished` has seen
        self.start = clock.now()
        self.elapsed_s = 0.0

    def once(self) -> dict[Hashable, float]:
        """Run one round, and return each variant's seconds per call."""
        order = self.rng.sample(list(self.variants), len(self.variants))
        local_times = [self._time_block(name) for name in order]
        local_elapsed_s = self.clock.now() - self.start
        # One all-reduce settles both the blocks' times and the time that has passed.
        *block_times, self.elapsed_s = self.clock.slowest([*local_times, local_elapsed_s])
        return {
            name: max(block_s, 1e-9) / self.calls[name]  # a time of 0 has no logarithm
            for name, block_s in zip(order, block_times, strict=True)
        }

    def warm_up(self, budget_s: float) -> None:
        """Run until the times stop falling, and size the blocks."""
        # With a large budget, blocks grow until MAX_ROUNDS rounds fill a quarter of it.
        block_s = max(self.clock.block_s, budget_s / MAX_ROUNDS / len(self.variants) / 4)
        history: dict[Hashable, list[float]] = {name: [] for name in self.variants}
        for rounds_done in itertools.count(1):
            for name, call_s in self.once().items():
                history[name].append(call_s)
                # A setup must run before every call, so that variant's blocks stay at one call.
                if self.variants[name].setup is None:
                    calls_to_fill = math.ceil(block_s / min(history[name][-SETTLE_WINDOW:]))
                    # A block grows at most a hundredfold in one round.
                    self.calls[name] = min(calls_to_fill, 100 * self.calls[name])

            has_just_compiled = any(blocks[-1].compilations for blocks in self.observed.values())
            if has_just_compiled and rounds_done <= MOST_COMPILING_ROUNDS:
                continue
            # Processors raise their clocks over tens of milliseconds, however fast the call.
            is_long_enough = self.elapsed_s >= min(0.1, 0.1 * budget_s)
            if is_long_enough and all(_has_settled(times) for times in history.values()):
                return
            if self.elapsed_s >= WARM_UP_SHARE * budget_s:
                return

    def collect(self, budget_s: float, min_rounds: int) -> dict[Hashable, list[float]]:
        """Run timed rounds until another would overrun the budget, or the intervals are narrow."""
        # A first call that compiles must not eat the time meant for samples.
        deadline_s = max(budget_s, self.elapsed_s + (1 - WARM_UP_SHARE) * budget_s)
        samples: dict[Hashable, list[float]] = {name: [] for name in self.variants}
        next_look = max(FIRST_LOOK, min_rounds)  # the round after which the intervals are computed

        for rounds_done in range(1, max(MAX_ROUNDS, min_rounds) + 1):
            round_start_s = self.elapsed_s
            for name, call_s in self.once().items():
                samples[name].append(call_s)

            round_s = self.elapsed_s - round_start_s
            if rounds_done >= min_rounds and self.elapsed_s + round_s > deadline_s:
                break
            if rounds_done == next_look:
                if _are_intervals_narrow(list(samples.values())):
                    break
                next_look = math.ceil(1.5 * next_look)
        return samples

    def take_observed(self) -> dict[Hashable, list[Observed]]:
        """Return what was observed in each block since this was last called."""
        observed = self.observed
        self.observed = {name: [] for name in self.variants}
        return observed

    def state_under_load(self) -> tuple[dict[str, Any], int]:
        """Return the device's state, and the number of untimed rounds that ran while it was read.

        The rounds go on until the driver answers, since an idle GPU is never throttled.
        """
        if not self.clock.has_state:
            return self.clock.state(), 0
        rounds = 0
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self.clock.state)
            while self.clock.slowest([not reading.done()])[0]:  # while any rank is still reading
                self.once()
                rounds += 1
        return reading.result(), rounds

    def _time_block(self, name: Hashable) -> float:
        variant = self.variants[name]

        def first_call() -> object:
            return require_finished(variant.call(), "variant", name)

        # Only the first warm-up call is checked, so that no sample includes the check.
        call = variant.call if name in self._checked else first_call
        self._checked.add(name)
        with variant.context():
            if variant.setup is not None:
                require_finished(variant.setup(), "the setup of variant", name)
            seconds = self.clock.time(call, self.calls[name])
            self.observed[name].append(self.clock.observed())
        return seconds


def _has_settled(times: list[float]) -> bool:
    """Say whether the latest times are at most 2% below those just before them."""
    # The window grows with the history, so that a slow decay adds up to something visible.
    window = max(SETTLE_WINDOW, len(times) // 4)
    if len(times) < 2 * window:
        return False
    earlier = times[-2 * window : -window]
    latest = times[-window:]
    return statistics.median(latest) >= 0.98 * statistics.median(earlier)


def _are_intervals_narrow(samples_by_variant: list[list[float]]) -> bool:
    """Say whether every time, and its ratio to the first variant's, is known well enough to stop.

    This looks only at widths, and never at which side of 1 a ratio lies. A ratio's half-width must
    be under half of SAME_WITHIN, so identical variants would have to be measured two half-widths,
    or four standard errors, apart to be called different.
    """
    baseline, *others = samples_by_variant
    ratios = [stats.paired_ratio(samples, baseline) for samples in others]
    if not all(ratio.half_width <= stats.SAME_WITHIN / 2 for ratio in ratios):
        return False
    times = (stats.estimate(samples) for samples in samples_by_variant)
    return all(time.half_width <= stats.SAME_WITHIN for time in times)


def _list_warnings(
    samples: list[float], blocks: list[Observed], device_state: dict[str, Any]
) -> list[str]:
    """List the reasons to distrust one variant's samples."""
    warnings: list[str] = []
    for block in blocks:
        warnings += block.warnings
    warnings = list(dict.fromkeys(warnings))

    compilations = sum(block.compilations for block in blocks)
    if compilations:
        compile_s = sum(block.compile_s for block in blocks)
        warnings.append(
            f"XLA recompiled {counted(compilations, 'time')} within these samples, which took"
            f" {compile_s:.2g} s: keep its shapes fixed"
        )
    if len(samples) < stats.ENOUGH_SAMPLES:
        warnings.append(f"too few samples ({len(samples)}): the interval assumes log-normal times")
    drift = stats.drift(samples)
    if drift:
        warnings.append(f"drift: times changed by {drift - 1:+.0%} during the measurement")
    if device_state.get("throttled"):
        warnings.append(f"the device was throttled: {', '.join(device_state['throttled'])}")
    return warnings
