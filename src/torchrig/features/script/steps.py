"""Joins the ranks' reports from one run of a script into its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

from torchrig.features.script.names import (
    COMPILATION,
    DATA,
    EVENTS,
    FORWARD,
    OPTIMIZER,
    ORDINARY,
    PHASES,
    REST,
)

NOTABLE_SHARE = 0.1  # of a step, for anything that is worth fixing
Report = dict[str, Any]  # one rank's, as `watcher.py` and `untimed.py` write it
# A rank waits for others in backward, and under FSDP in forward too. So a late rank is looked for
# first in the phases that are the least likely to hold a collective.
_OWN_PHASES = ((DATA,), (DATA, REST, OPTIMIZER), (DATA, REST, OPTIMIZER, FORWARD))


@dataclass(frozen=True)
class Straggler:
    rank: int
    late_s: float  # in a step
    phase: str  # in which it loses the most


@dataclass(frozen=True)
class ScriptRun:
    reports: list[Report]  # by rank
    busy: str | None = None  # the warning, if other programs were at work

    @cached_property
    def times(self) -> list[float]:
        """The slowest rank's steps. The slowest of each step would add up the ranks' jitter."""
        by_rank = [[sum(step["seconds"].values()) for step in r["steps"]] for r in self.reports]
        return max(by_rank, key=sum)

    @cached_property
    def kinds(self) -> list[str]:
        """What sets each step apart. An event that every step has, such as an eval(), does not."""
        kinds = [ORDINARY] * len(self.times)
        for event in reversed(EVENTS):
            for report in self.reports:
                counts = [step["events"].get(event, 0) for step in report["steps"]]
                usual = 0 if event == COMPILATION else min(counts)
                for index, count in enumerate(counts):
                    if count > usual:
                        kinds[index] = event
        return kinds

    @cached_property
    def ordinary(self) -> list[int]:
        """The steps that the rows are of: the ordinary ones, or all if there are none."""
        chosen = [index for index, kind in enumerate(self.kinds) if kind == ORDINARY]
        return chosen or list(range(len(self.kinds)))

    @cached_property
    def step_s(self) -> float:
        return median(self.samples(self.times.__getitem__))

    @cached_property
    def workers(self) -> int:
        return max(step["workers"] for report in self.reports for step in report["steps"])

    @property
    def has_loader(self) -> bool:
        return any(step["fetches"] for report in self.reports for step in report["steps"])

    @cached_property
    def straggler(self) -> Straggler | None:
        if len(self.reports) == 1:
            return None
        for phases in _OWN_PHASES:
            leads = [self._leads(rank, phases) for rank in range(len(self.reports))]
            rank = max(range(len(leads)), key=lambda rank: median(leads[rank]))
            is_steady = fmean(lead > 0 for lead in leads[rank]) >= 0.8
            if is_steady and (late_s := median(leads[rank])) >= NOTABLE_SHARE * self.step_s:
                phase = max(phases, key=lambda phase: median(self._leads(rank, [phase])))
                return Straggler(rank, late_s, phase)
        return None

    @property
    def shown_rank(self) -> int:
        """The rank whose phases explain the step: the one that the others wait for."""
        if self.straggler:
            return self.straggler.rank
        totals = [sum(sum(s["seconds"].values()) for s in r["steps"]) for r in self.reports]
        return totals.index(max(totals))

    def samples(self, of_step: Callable[[int], float]) -> list[float]:
        """Means over as many steps as the loader has workers, which deliver in bursts."""
        size = min(max(1, self.workers), len(self.ordinary))
        starts = range(0, len(self.ordinary) - size + 1, size)
        return [fmean(map(of_step, self.ordinary[start : start + size])) for start in starts]

    def phase_samples(self, phases: Sequence[str], rank: int | None = None) -> list[float]:
        steps = self.reports[self.shown_rank if rank is None else rank]["steps"]
        return self.samples(lambda index: sum(steps[index]["seconds"][name] for name in phases))

    def phase_medians(self, rank: int | None = None) -> dict[str, float]:
        return {phase: median(self.phase_samples([phase], rank)) for phase in PHASES}

    def _leads(self, rank: int, phases: Sequence[str]) -> list[float]:
        """In each sample, how much longer than the other ranks this one spends in `phases`."""
        others = [self.phase_samples(phases, r) for r in range(len(self.reports)) if r != rank]
        own = self.phase_samples(phases, rank)
        return [mine - median(theirs) for mine, *theirs in zip(own, *others, strict=True)]
