"""The samples, tokens and FLOPs of a script's steps, over all ranks.

Steps are of one kind if they have as many backward passes and updates; see `kind_of`. Counting is
slow, so it is done in an untimed step of each recurring kind. A timed step takes the counts of its
kind, and they are scaled if its inputs have other shapes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, mode
from typing import Any

from torchrig.features.script.script_run import ScriptRun
from torchrig.features.script.steps import NO_GRADIENTS, Report, kind_of

_SAME_FLOPS_WITHIN = 0.05
Shapes = list[list[int]]  # of the first input of each of a step's micro-batches
Counts = dict[str, Any]  # of one step on one rank, from `WorkCounter.totals`


@dataclass(frozen=True)
class StepWork:
    counted: list[Counts]  # of the most usual kind of step, by rank
    counted_by_kind: dict[Any, list[Counts]]
    stated_samples: int | None = None
    tokens_per_sample: float | None = None
    flops_vary_unseen: bool = False  # so the counted steps do not stand for the timed ones

    @staticmethod
    def from_reports(
        reports: list[Report], samples: int | None, tokens_per_sample: float | None
    ) -> "StepWork":
        work_by_rank = [report["work"] for report in reports]
        # Several counted steps may be of one kind. Keep the one with the fewest FLOPs, since the
        # others may include an evaluation.
        counted_steps = [list(step) for step in zip(*work_by_rank, strict=False)]
        counted_steps.sort(key=lambda by_rank: sum(counts["flops"] for counts in by_rank))
        by_kind: dict[Any, list[Counts]] = {}
        for by_rank in counted_steps:
            by_kind.setdefault(kind_of(by_rank[0]), by_rank)

        usual_kind = mode(kind_of(step) for step in reports[0]["steps"])
        usual = by_kind.get(usual_kind, counted_steps[0])
        return StepWork(usual, by_kind, samples, tokens_per_sample, _vary_unseen(counted_steps))

    @property
    def is_counted(self) -> bool:
        """If not, the script has ended too soon or replays a graph, and only samples are known."""
        return all(work["is_counted"] for work in self.counted)

    @property
    def device_count(self) -> int:
        """A rank may use several accelerators, as under nn.DataParallel."""
        return sum(work["devices"] for work in self.counted)

    @property
    def dtype(self) -> str:
        return str(max(self.counted, key=lambda work: work["flops"])["dtype"])

    @property
    def has_samples(self) -> bool:
        return bool(self.stated_samples) or all(
            self.counted[rank]["samples"] for rank in self._reading_ranks
        )

    @property
    def has_tokens(self) -> bool:
        if self.tokens_per_sample:
            return self.has_samples
        return self.is_counted and any(self.counted[rank]["tokens"] for rank in self._reading_ranks)

    def samples(self, run: ScriptRun, index: int) -> float:
        """Return the samples in the timed step at `index`, over all ranks."""
        if self.stated_samples:
            return self.stated_samples
        total = 0.0
        for rank in self._reading_ranks:
            work = self._counts_for(run, index)[rank]
            shapes = _trained_shapes(run.reports[rank]["steps"][index], work)
            total += _samples_in(shapes, work) / work["ranks_per_batch"]
        return total

    def tokens(self, run: ScriptRun, index: int) -> float:
        if self.tokens_per_sample:
            return self.tokens_per_sample * self.samples(run, index)
        return sum(
            self._scaled("tokens", run, index, rank) / self.counted[rank]["ranks_per_batch"]
            for rank in self._reading_ranks
        )

    def flops(self, run: ScriptRun, index: int) -> float:
        return sum(self._scaled("flops", run, index, rank) for rank in range(len(self.counted)))

    def executed_flops(self, run: ScriptRun, index: int) -> float:
        """Return the FLOPs including those that checkpointing recomputes."""
        ranks = range(len(self.counted))
        return sum(self._scaled("executed_flops", run, index, rank) for rank in ranks)

    @property
    def padding_share(self) -> float:
        return fmean(self.counted[rank]["padding_share"] for rank in self._reading_ranks)

    def shapes_vary(self, run: ScriptRun) -> bool:
        for index in run.sampled_steps:
            for report, work in zip(run.reports, self._counts_for(run, index), strict=True):
                if _size_ratio(_trained_shapes(report["steps"][index], work), work["shapes"]) != 1:
                    return True
        return False

    def notes(self, run: ScriptRun) -> Iterator[str]:
        """Say what was assumed about the batch, and what is unusual in it."""
        readers = [self.counted[rank] for rank in self._reading_ranks]
        if not self.has_samples:
            yield (
                "rows per sample are left out, since its inputs do not tell how many samples a "
                "step has. State that with `samples`"
            )
        elif not self.stated_samples and not all(work["is_confirmed"] for work in readers):
            shape = " x ".join(map(str, readers[0]["first_shape"]))
            samples = self.samples(run, 0)
            yield (
                f"a step is taken to have {samples:,.0f} samples, from the shape of the model's "
                f"input ({shape}). If that is wrong, state `samples`"
            )

        if self.shapes_vary(run):
            yield (
                "its inputs change shape from step to step. Each step's FLOPs are estimated from "
                "one counted step, in proportion to the size of its inputs"
            )

        checksums = [work["checksum"] for work in readers if work["ranks_per_batch"] == 1]
        are_all_equal = all(checksum == checksums[0] for checksum in checksums)
        if len(checksums) > 1 and are_all_equal and any(checksums[0]):
            yield (
                "all ranks had the same inputs, and each rank's samples are counted. If they "
                "should differ, use a DistributedSampler. If ranks share a batch, state `samples`"
            )

    @property
    def _reading_ranks(self) -> list[int]:
        """The ranks that read samples. A pipeline's later stages get activations."""
        ranks = range(len(self.counted))
        readers = [rank for rank in ranks if not self.counted[rank]["gets_activations"]]
        return readers or list(ranks)

    def _counts_for(self, run: ScriptRun, index: int) -> list[Counts]:
        kind = kind_of(run.reports[0]["steps"][index])
        return self.counted_by_kind.get(kind, self.counted)

    def _scaled(self, key: str, run: ScriptRun, index: int, rank: int) -> float:
        """Scale one of a rank's counts to the size of its inputs in the step at `index`."""
        work = self._counts_for(run, index)[rank]
        step = run.reports[rank]["steps"][index]
        return float(work[key] * _size_ratio(_trained_shapes(step, work), work["shapes"]))


def _trained_shapes(step: dict[str, Any], work: Counts) -> Shapes:
    """Return the shapes of the batches that a timed step trained on.

    An agent may pass one observation through the model, with gradients on, before it trains on a
    batch. The step then has that observation's shape, so the counted step's shapes are used.
    """
    shapes: Shapes = step["shapes"]
    if step["fetches"]:  # a loader's last batch may really have one sample
        return shapes
    for shape, counted in zip(shapes, work["shapes"], strict=False):
        sample_shape = counted[1:]
        is_one_sample = shape in (sample_shape, [1, *sample_shape])
        if is_one_sample and shape != counted:
            return list(work["shapes"])
    return shapes


def _vary_unseen(counted_steps: list[list[Counts]]) -> bool:
    """Whether two steps that look alike differ in FLOPs, as episodes of unequal lengths do."""
    for one, other in combinations(counted_steps, 2):
        look_alike = kind_of(one[0]) == kind_of(other[0])
        have_same_shapes = [work["shapes"] for work in one] == [work["shapes"] for work in other]
        may_hold_evaluation = NO_GRADIENTS in one[0]["events"]  # which would explain a difference
        if look_alike and have_same_shapes and not may_hold_evaluation:
            flops = [sum(work["flops"] for work in step) for step in (one, other)]
            if not math.isclose(*flops, rel_tol=_SAME_FLOPS_WITHIN):
                return True
    return False


def _size_ratio(shapes: Shapes, counted: Shapes) -> float:
    size = sum(map(math.prod, shapes))
    counted_size = sum(map(math.prod, counted))
    return size / counted_size if size and counted_size else 1.0


def _samples_in(shapes: Shapes, work: dict[str, Any]) -> float:
    """Follow the dimension that held the samples in the counted step, if one did."""
    for dim in (0, 1):
        size = sum(shape[dim] for shape in shapes if len(shape) > dim)
        counted_size = sum(shape[dim] for shape in work["shapes"] if len(shape) > dim)
        if size and counted_size == work["samples"]:
            return size
    return float(work["samples"])
