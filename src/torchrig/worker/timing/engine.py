"""Times variants against each other: warm up, size blocks, interleave, stop."""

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

WARM_UP_SHARE = 0.3  # of the budget, at most
SETTLE_WINDOW = 5
MOST_COMPILING_ROUNDS = 4  # of warm-up, past its budget; an optimizer's second step is a new graph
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
        first, lines = next(iter(self.samples)), []
        for name in self.samples:
            time, ratio = self[name], self.ratio(name, first)
            line = f"{name}: {amount(time.value, 's', time.low, time.high)}"
            if name != first:
                line += f", {amount(ratio.value, 'x', ratio.low, ratio.high)} {ratio.verdict}"
            lines += [line, *(f"  warning: {warning}" for warning in self.warnings[name])]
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
    chosen = {name: v if isinstance(v, Variant) else Variant(v) for name, v in variants.items()}
    for name, variant in chosen.items():
        if not callable(variant.call):
            raise TypeError(f"variant {name!r} is not callable. Pass the function, not its result.")
    rounds = _Rounds(chosen, clock or default_clock(device, cold), random.Random(seed))
    rounds.warm_up(budget_s)
    warming = rounds.take_observed()
    samples = rounds.collect(budget_s, min_rounds)
    timed = rounds.take_observed()
    state, later_rounds = rounds.state_under_load()
    return Timings(
        samples,
        rounds.calls,
        {name: _warnings(samples[name], timed[name], state) for name in chosen},
        state,
        tf32={name: timed[name][-1].tf32 for name in chosen},
        compile_s={name: sum(block.compile_s for block in warming[name]) for name in chosen},
        recompilations={name: sum(block.compilations for block in timed[name]) for name in chosen},
        later_rounds=later_rounds,
    )


def default_clock(device: object, cold: bool) -> Clock:
    """Plain Python can be timed without importing torch."""
    if device is None and not cold and "torch" not in sys.modules:
        return Clock()
    from torchrig.worker.timing.device_clocks import device_clock

    return device_clock(device, cold=cold)


class _Rounds:
    def __init__(self, variants: dict[Hashable, Variant], clock: Clock, rng: random.Random) -> None:
        self.variants, self.clock, self.rng = variants, clock, rng
        self.calls = dict.fromkeys(variants, 1)
        self.observed: dict[Hashable, list[Observed]] = {name: [] for name in variants}
        self._checked: set[Hashable] = set()
        self.start = clock.now()
        self.elapsed_s = 0.0

    def once(self) -> dict[Hashable, float]:
        """One block of every variant, in random order. Gives the seconds per call."""
        order = self.rng.sample(list(self.variants), len(self.variants))
        local = [self._block(name) for name in order]
        *times, self.elapsed_s = self.clock.slowest([*local, self.clock.now() - self.start])
        return {
            name: max(time, 1e-9) / self.calls[name]
            for name, time in zip(order, times, strict=True)
        }

    def warm_up(self, budget_s: float) -> None:
        """Run until the times stop falling, and size the blocks."""
        block_s = max(self.clock.block_s, budget_s / MAX_ROUNDS / len(self.variants) / 4)
        history: dict[Hashable, list[float]] = {name: [] for name in self.variants}
        for done in itertools.count(1):
            for name, time in self.once().items():
                history[name].append(time)
                if self.variants[name].setup is None:
                    wanted = math.ceil(block_s / min(history[name][-SETTLE_WINDOW:]))
                    self.calls[name] = min(wanted, 100 * self.calls[name])
            compiled = any(blocks[-1].compilations for blocks in self.observed.values())
            if compiled and done <= MOST_COMPILING_ROUNDS:
                continue
            # Processors raise their clocks over tens of milliseconds, however fast the call.
            long_enough = self.elapsed_s >= min(0.1, 0.1 * budget_s)
            if long_enough and all(_settled(times) for times in history.values()):
                return
            if self.elapsed_s >= WARM_UP_SHARE * budget_s:
                return

    def collect(self, budget_s: float, min_rounds: int) -> dict[Hashable, list[float]]:
        # A first call that compiles must not eat the time meant for samples.
        end_s = max(budget_s, self.elapsed_s + (1 - WARM_UP_SHARE) * budget_s)
        samples: dict[Hashable, list[float]] = {name: [] for name in self.variants}
        look = max(FIRST_LOOK, min_rounds)
        for done in range(1, max(MAX_ROUNDS, min_rounds) + 1):
            before_s = self.elapsed_s
            for name, time in self.once().items():
                samples[name].append(time)
            if done >= min_rounds and 2 * self.elapsed_s - before_s > end_s:
                break
            if done == look:
                if _narrow(list(samples.values())):
                    break
                look = math.ceil(1.5 * look)
        return samples

    def take_observed(self) -> dict[Hashable, list[Observed]]:
        """What was observed in each block since this was last called."""
        taken, self.observed = self.observed, {name: [] for name in self.variants}
        return taken

    def state_under_load(self) -> tuple[dict[str, Any], int]:
        """Return the device's state, and the number of untimed rounds that ran while it was read.

        The rounds go on until the driver answers, since an idle GPU is never throttled.
        """
        if not self.clock.has_state:
            return self.clock.state(), 0
        rounds = 0
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self.clock.state)
            while self.clock.slowest([not reading.done()])[0]:
                self.once()
                rounds += 1
        return reading.result(), rounds

    def _block(self, name: Hashable) -> float:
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


def _settled(times: list[float]) -> bool:
    # The window grows with the history, so that a slow decay adds up to something visible.
    window = max(SETTLE_WINDOW, len(times) // 4)
    if len(times) < 2 * window:
        return False
    earlier, later = times[-2 * window : -window], times[-window:]
    return statistics.median(later) >= 0.98 * statistics.median(earlier)


def _narrow(columns: list[list[float]]) -> bool:
    """Stopping looks at widths, never at which side of 1 a ratio lies.

    With arms under half of SAME_WITHIN, identical variants would have to be measured two arms,
    or four standard errors, apart to be called different.
    """
    ratios = [stats.paired_ratio(column, columns[0]) for column in columns[1:]]
    return all(ratio.half_width <= stats.SAME_WITHIN / 2 for ratio in ratios) and all(
        stats.estimate(column).half_width <= stats.SAME_WITHIN for column in columns
    )


def _warnings(samples: list[float], blocks: list[Observed], state: dict[str, Any]) -> list[str]:
    found = list(dict.fromkeys(warning for block in blocks for warning in block.warnings))
    if count := sum(block.compilations for block in blocks):
        found.append(
            f"XLA recompiled {counted(count, 'time')} within these samples, which took"
            f" {sum(block.compile_s for block in blocks):.2g} s: keep its shapes fixed"
        )
    if len(samples) < stats.ENOUGH_SAMPLES:
        found.append(f"too few samples ({len(samples)}): the interval assumes log-normal times")
    if change := stats.drift(samples):
        found.append(f"drift: times changed by {change - 1:+.0%} during the measurement")
    if state.get("throttled"):
        found.append(f"the device was throttled: {', '.join(state['throttled'])}")
    return found
