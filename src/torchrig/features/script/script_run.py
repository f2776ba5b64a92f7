"""One run of a script: its steps' times for training, joined over all ranks.

Compilations, evaluations and checkpoints are no training, so their time is "set apart", and a step
that has one is "interrupted". Training work that only some steps have stays in. If it recurs with a
"period", each "sample" of a time is the mean over whole periods (see `periods.py`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

from torchrig.features.script import periods
from torchrig.features.script.steps import (
    COMPILATION,
    DATA,
    EVENTS,
    FORWARD,
    GRAPH,
    NO_GRADIENTS,
    NOTABLE_SHARE,
    OPTIMIZER,
    ORDINARY,
    PHASES,
    REST,
    SET_APART,
    Report,
)

PhaseSeconds = dict[str, float]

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
        """Each step's time for training, on the rank that is the slowest over the whole run.

        Taking the slowest rank of each step instead would add up the ranks' jitter.
        """
        return _totals(self._training_s[self._slowest_rank])

    @cached_property
    def wall_times(self) -> list[float]:
        """Each step's whole time on the slowest rank, including what `times` sets apart."""
        return _totals([step["seconds"] for step in self.reports[self._slowest_rank]["steps"]])

    @cached_property
    def kinds(self) -> list[str]:
        """For each step, the first of EVENTS that it has on any rank, or else ORDINARY.

        Training work that every step has is not special, so only more of it than that counts.
        """
        kinds = [ORDINARY] * len(self.times)
        for event in reversed(EVENTS):  # so that the earlier events overwrite the later ones
            for report in self.reports:
                counts = [step["events"].get(event, 0) for step in report["steps"]]
                usual_count = 0 if event in SET_APART else min(counts)
                for index, count in enumerate(counts):
                    if count > usual_count:
                        kinds[index] = event
        return kinds

    @cached_property
    def period(self) -> int:
        """The number of steps after which the work repeats, as far as the timed steps show."""
        # Slow work may fall on the same steps as a checkpoint, either sometimes or always. So the
        # period is sought without the interrupted steps, and again with estimates in their place.
        plain_times = [
            None if index in self._interrupted else time
            for index, time in enumerate(_totals(self._steps_s(rank=0)))
        ]
        seen = periods.find_period(plain_times)
        if self._interrupted:
            estimated_times = _totals(self._without_interruptions(rank=0, period=1))
            seen = max(seen, periods.find_period(estimated_times))
        stated = self.stated_period if self.stated_period <= len(plain_times) else 1
        return max(seen, stated)

    @property
    def stated_period(self) -> int:
        """The steps between the optimizer's heavy updates, if its options state them, or else 1."""
        return int(self.reports[0]["stated_period"])

    @cached_property
    def unseen_work(self) -> str | None:
        """Name the recurring work whose share of the time these steps do not show, if any."""
        if self.stated_period > len(self.times):
            return f"the optimizer's extra work in every {self.stated_period} steps"
        report = self.reports[0]
        rollouts = sum(NO_GRADIENTS in step["events"] for step in report["steps"])
        if report["warm_up_has_rollout"] and not rollouts:
            return "the forward passes without gradients that its first steps had"
        if self.period == 1 and periods.has_rare_slow_steps(self.times):
            return "a few slow steps"
        return None

    @cached_property
    def sampled_steps(self) -> list[int]:
        """The indices of the steps that the rows describe, which make up whole periods."""
        return [index for steps in self._steps_by_sample for index in steps]

    @cached_property
    def step_s(self) -> float:
        """The time of a step. Samples are cut so that their median is about the mean step."""
        return median(self.time_samples())

    @cached_property
    def workers(self) -> int:
        """The most workers that any DataLoader had."""
        return max(step["workers"] for report in self.reports for step in report["steps"])

    @cached_property
    def phases(self) -> list[str]:
        """The phases that the rows give. A CUDA graph hides those that it holds."""
        used = {
            phase for step in self._steps_s(rank=0) for phase, seconds in step.items() if seconds
        }
        if GRAPH in used:
            return [phase for phase in PHASES if phase in used]
        return [phase for phase in PHASES if phase != GRAPH]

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

        A sample is the mean over some whole periods of steps.
        """
        return [fmean(map(step_value, steps)) for steps in self._steps_by_sample]

    def time_samples(self) -> list[float]:
        return self.samples(lambda index: self.times[index])

    def phase_samples(self, phases: Sequence[str], rank: int | None = None) -> list[float]:
        """Return samples of the time that a rank spends in `phases`. The default is shown_rank."""
        steps = self._training_s[self.shown_rank if rank is None else rank]
        return self.samples(lambda index: sum(steps[index][phase] for phase in phases))

    def phase_medians(self, rank: int | None = None) -> dict[str, float]:
        return {phase: median(self.phase_samples([phase], rank)) for phase in PHASES}

    @cached_property
    def _steps_by_sample(self) -> list[range]:
        # A loader's workers deliver in bursts, so a sample has a step for each worker.
        return periods.cut_into_samples(self.times, self.period, fewest_steps=self.workers)

    @cached_property
    def _slowest_rank(self) -> int:
        return max(range(len(self.reports)), key=lambda rank: sum(_totals(self._training_s[rank])))

    @cached_property
    def _interrupted(self) -> set[int]:
        """The steps in which any rank did something that is set apart."""
        indices = set()
        for report in self.reports:
            for index, step in enumerate(report["steps"]):
                if any(event in step["events"] for event in SET_APART):
                    indices.add(index)
        return indices

    @cached_property
    def _training_s(self) -> list[list[PhaseSeconds]]:
        """By rank and step, the time of each phase without what is set apart."""
        return [self._without_interruptions(rank, self.period) for rank in range(len(self.reports))]

    def _steps_s(self, rank: int) -> list[PhaseSeconds]:
        """Each step's time by phase as it was measured, including what is set apart."""
        return [step["seconds"] for step in self.reports[rank]["steps"]]

    def _without_interruptions(self, rank: int, period: int) -> list[PhaseSeconds]:
        """Take evaluations, checkpoints and compilations out of a rank's steps.

        The steps themselves stay, since they may hold rare training work too. What is taken out may
        have held some of the step's usual work, so no phase falls below its usual time.
        """
        steps = self.reports[rank]["steps"]
        plain = [index for index in range(len(steps)) if index not in self._interrupted]
        training_s = self._steps_s(rank)
        for index in self._interrupted:
            # The usual time is that of the plain steps at the same place in the period.
            alike = [other for other in plain if (other - index) % period == 0] or plain
            own_s = steps[index]["seconds"]
            apart_s = steps[index]["apart_s"]
            # A compilation may be anywhere in a step, and so may a wait for another rank. Then all
            # of the step is set apart, which leaves each phase with at most its usual time.
            is_located = any(apart_s.values()) and COMPILATION not in steps[index]["events"]
            if alike and not is_located:
                apart_s = own_s

            training_s[index] = {}
            for phase in PHASES:
                usual_s = median([steps[other]["seconds"][phase] for other in alike] or [0.0])
                remaining_s = own_s[phase] - apart_s[phase]
                training_s[index][phase] = max(remaining_s, min(own_s[phase], usual_s))
        return training_s

    def _delays(self, rank: int, phases: Sequence[str]) -> list[float]:
        """For each sample, how much longer than the other ranks `rank` spends in `phases`."""
        by_rank = [self.phase_samples(phases, other) for other in range(len(self.reports))]
        rank_samples = by_rank.pop(rank)
        return [
            seconds - median(others)
            for seconds, *others in zip(rank_samples, *by_rank, strict=True)
        ]


def _totals(steps: Sequence[PhaseSeconds]) -> list[float]:
    return [sum(step.values()) for step in steps]
