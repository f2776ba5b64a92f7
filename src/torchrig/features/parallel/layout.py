"""What an experiment and the runner pass to each other.

The experiment gives the runner a `Layout`, which is one strategy on some ranks. Once that has been
timed, the runner calls the layout's `record` function with a `Timed`.

A large model is one that is built only in shards (see large.py), and so has no step on one device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.distributed import ProcessGroup

from torchrig.core.metrics import SPEEDUP
from torchrig.core.record import Row, warn
from torchrig.features.parallel import ranks
from torchrig.features.parallel.baselines import PLAIN, Baseline
from torchrig.features.parallel.protocol import STEP, ParallelStrategy
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.worker.timing.engine import Timings

Build = Callable[[ProcessGroup], ParallelStrategy]


@dataclass(frozen=True)
class StepTimes:
    """The labels of a layout that was timed, and its step's time in each round."""

    labels: dict[str, Any]
    seconds: list[float]
    busy: str | None  # the warning, if other programs disturbed that timing


@dataclass(frozen=True)
class Timed:
    """A layout just after its measurement, while its strategy is still in memory."""

    group: RankGroup[Any]
    layout: "Layout"
    labels: dict[str, Any]
    timings: Timings
    batch: int | None  # the number of samples in a step, if it is known
    is_large: bool = False
    # A large model's speed-ups are against its first timed layout, for which this is None.
    first: StepTimes | None = None

    def seconds(self, step: str | Baseline = STEP) -> list[float]:
        """Return the time in each round of one of the layout's steps, by name, or of a baseline."""
        key = step if isinstance(step, Baseline) else (self.layout, step)
        return self.timings.samples[key]

    def has_step(self, step: str) -> bool:
        return (self.layout, step) in self.timings.samples

    def record_step(self, step: str = STEP, samples: int | None = None, **labels: Any) -> Row:
        """Record a step's time, throughput and speed-up, and return the speed-up's row.

        `samples` is the size of this step's batch, if that differs from `batch`. A large model's
        first layout has no speed-up, so the row of its time is returned instead.
        """
        if self.is_large:
            return self._record_against_first(step, self.labels | labels)
        speedup = ranks.record_step(
            self.group.ctx,
            self.timings,
            (self.layout, step),
            samples or self.batch,
            baseline=self.layout.baseline,
            baseline_samples=self.batch,
            **self.labels | labels,
        )
        assert speedup is not None
        return speedup

    def _record_against_first(self, step: str, labels: dict[str, Any]) -> Row:
        """Record a large model's step, with its speed-up against the first layout."""
        ctx = self.group.ctx
        time_row = ranks.record_speed(ctx, self.timings, (self.layout, step), self.batch, **labels)
        if self.first is None:
            return time_row

        baseline_name = str(self.first.labels["strategy"])
        micro_batches = self.first.labels.get("micro_batches", 1)
        if micro_batches > 1:
            baseline_name += f" with {micro_batches} micro-batches"

        pairs = zip(self.first.seconds, self.seconds(step), strict=False)
        ratios = [first_s / this_s for first_s, this_s in pairs]
        speedup = ctx.record(SPEEDUP, samples=ratios, **labels, baseline=baseline_name)
        speedup["resources"] = time_row["resources"]
        warn(speedup, self.first.busy)
        warn(speedup, "its two sides were not timed in turns, since each takes the memory alone")
        return speedup


@dataclass(frozen=True, eq=False)
class Layout:
    """One strategy on some ranks. `build` is called on each of them, more than once."""

    name: str
    build: Build
    ranks: int | None = None  # by default, all
    labels: dict[str, Any] = field(default_factory=dict)
    baseline: Baseline = PLAIN  # what its speed-up is against
    record: Callable[[Timed], object] = Timed.record_step  # records its rows once it is timed
    one_process: bool = False  # rank 0 drives all the devices itself
    only_checked: bool = False  # it is checked, and never timed
    # Records rows that need no timing. It gets the strategy's group after warm-up, and the labels.
    account: Callable[[RankGroup[Any], dict[str, Any]], None] | None = None
    # These two are for a large model. Without `build_checked`, the layout cannot run one.
    build_checked: Build | None = None  # builds the same strategy for `work.checked`
    state_bytes: int = 0  # the weights, gradients and optimizer state on its fullest rank
