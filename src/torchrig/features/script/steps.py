"""The steps of one run of a script: their phases, their kinds, and their times over all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

# A run warms up, makes its timed steps, and then makes these further steps that are not timed.
WARM_UP_STEPS = 5
TRACED_STEPS = 2
COUNTED_STEPS = 2

# The phases of a step.
DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
REST = "rest"
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, REST)

# The events that set a step apart. A step that holds several is named after the first in EVENTS.
COMPILATION = "compilation"
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"
SKIPPED = "skipped update"
OTHER_OPTIMIZER = "another optimizer"
NEW_EPOCH = "new epoch"
EVENTS = (COMPILATION, EVALUATION, CHECKPOINT, SKIPPED, OTHER_OPTIMIZER, NEW_EPOCH)

# The other kinds of step.
ORDINARY = "ordinary"
WARM_UP = "warm-up"

NOTABLE_SHARE = 0.1  # of a step, for anything that is worth fixing
Report = dict[str, Any]  # one rank's, as `watcher.py` writes it

# A rank waits for others in backward, and under FSDP in forward too. So a late rank is looked for
# first in the phases that are the least likely to hold a collective.
_PHASES_TO_SEARCH = ((DATA,), (DATA, REST, OPTIMIZER), (DATA, REST, OPTIMIZER, FORWARD))
_STEADY_SHARE = 0.8  # of the samples, in which a straggler must be late


@dataclass(frozen=True)
class Straggler:
    rank: int
    late_s: float  # in a step
    phase: str  # in which it loses the most


@dataclass(frozen=True)
class ScriptRun:
    """The timed steps of one run of a command, joined from its ranks' reports."""

    reports: list[Report]  # by rank
    busy: str | None = None  # the warning, if other programs were at work

    @cached_property
    def times(self) -> list[float]:
        """The slowest rank's step times. The slowest of each step would add up the jitter."""
        return self._step_times(self._slowest_rank)

    @cached_property
    def kinds(self) -> list[str]:
        """What sets each step apart. An event that every step has, such as an eval(), does not."""
        kinds = [ORDINARY] * len(self.times)
        for event in reversed(EVENTS):  # so that the earlier events overwrite the later ones
            for report in self.reports:
                counts = [step["events"].get(event, 0) for step in report["steps"]]
                usual_count = 0 if event == COMPILATION else min(counts)
                for index, count in enumerate(counts):
                    if count > usual_count:
                        kinds[index] = event
        return kinds

    @cached_property
    def ordinary_steps(self) -> list[int]:
        """The indices of the steps that the rows describe: the ordinary ones, or else all."""
        ordinary = [index for index, kind in enumerate(self.kinds) if kind == ORDINARY]
        return ordinary or list(range(len(self.kinds)))

    @cached_property
    def step_s(self) -> float:
        return median(self.time_samples())

    @cached_property
    def workers(self) -> int:
        return max(step["workers"] for report in self.reports for step in report["steps"])

    @property
    def has_loader(self) -> bool:
        return any(step["fetches"] for report in self.reports for step in report["steps"])

    @cached_property
    def straggler(self) -> Straggler | None:
        """The rank that is steadily and notably later than the others, if there is one."""
        if len(self.reports) == 1:
            return None
        for phases in _PHASES_TO_SEARCH:
            delays = [self._delays(rank, phases) for rank in range(len(self.reports))]
            median_delays = [median(rank_delays) for rank_delays in delays]
            late_s = max(median_delays)
            rank = median_delays.index(late_s)

            is_steady = fmean(delay > 0 for delay in delays[rank]) >= _STEADY_SHARE
            if is_steady and late_s >= NOTABLE_SHARE * self.step_s:
                worst_phase = max(phases, key=lambda phase: median(self._delays(rank, [phase])))
                return Straggler(rank, late_s, worst_phase)
        return None

    @property
    def shown_rank(self) -> int:
        """The rank whose phases explain the step: the one that the others wait for."""
        return self.straggler.rank if self.straggler else self._slowest_rank

    def samples(self, step_value: Callable[[int], float]) -> list[float]:
        """Return samples of a quantity, which `step_value` gives for the index of a step.

        A loader's workers deliver in bursts, so a sample is the mean of one step for each worker.
        """
        steps = self.ordinary_steps
        size = min(max(1, self.workers), len(steps))
        starts = range(0, len(steps) - size + 1, size)
        return [fmean(map(step_value, steps[start : start + size])) for start in starts]

    def time_samples(self) -> list[float]:
        return self.samples(lambda index: self.times[index])

    def phase_samples(self, phases: Sequence[str], rank: int | None = None) -> list[float]:
        """Return samples of the time that a rank spends in `phases`. The default is shown_rank."""
        steps = self.reports[self.shown_rank if rank is None else rank]["steps"]
        return self.samples(lambda index: sum(steps[index]["seconds"][phase] for phase in phases))

    def phase_medians(self, rank: int | None = None) -> dict[str, float]:
        return {phase: median(self.phase_samples([phase], rank)) for phase in PHASES}

    @cached_property
    def _slowest_rank(self) -> int:
        return max(range(len(self.reports)), key=lambda rank: sum(self._step_times(rank)))

    def _step_times(self, rank: int) -> list[float]:
        return [sum(step["seconds"].values()) for step in self.reports[rank]["steps"]]

    def _delays(self, rank: int, phases: Sequence[str]) -> list[float]:
        """For each sample, how much longer than the other ranks `rank` spends in `phases`."""
        by_rank = [self.phase_samples(phases, other) for other in range(len(self.reports))]
        rank_samples = by_rank.pop(rank)
        return [
            seconds - median(others)
            for seconds, *others in zip(rank_samples, *by_rank, strict=True)
        ]
