"""The samples, tokens and FLOPs of a script's steps, over all ranks.

Steps are of one kind if they have as many backward passes and updates; see `kind_of`. Counting is
slow, so it is done in an untimed step of each recurring kind. A timed step takes the counts of its
kind, and they are scaled if its inputs have other shapes. An `index` is that of a timed step.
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
    """The counts of a command's counted steps, from which each timed step's work follows."""

    counted: list[Counts]  # of the most usual kind of step, by rank
    counted_by_kind: dict[Any, list[Counts]]  # by kind of step, and then by rank
    stated_samples: int | None = None  # the config's `samples`
    tokens_per_sample: float | None = None  # also from the config
    # Steps of one kind and shape differed in FLOPs, so the counts do not stand for the timed steps.
    flops_vary_unseen: bool = False

    @staticmethod
    def from_reports(
        reports: list[Report], samples: int | None, tokens_per_sample: float | None
    ) -> "StepWork":
        work_by_rank = [report["work"] for report in reports]
        counted_steps = [list(by_rank) for by_rank in zip(*work_by_rank, strict=False)]
        # Several counted steps may be of one kind. Keep the one with the fewest FLOPs, since the
        # others may include an evaluation.
        counted_steps.sort(key=lambda by_rank: sum(counts["flops"] for counts in by_rank))
        by_kind: dict[Any, list[Counts]] = {}
        for by_rank in counted_steps:
            by_kind.setdefault(kind_of(by_rank[0]), by_rank)

        usual_kind = mode(kind_of(step) for step in reports[0]["steps"])
        usual = by_kind.get(usual_kind, counted_steps[0])
        return StepWork(
            counted=usual,
            counted_by_kind=by_kind,
            stated_samples=samples,
            tokens_per_sample=tokens_per_sample,
            flops_vary_unseen=_alike_steps_differ(counted_steps),
        )

    @property
    def is_counted(self) -> bool:
        """Whether every rank has counted a step. If not, only the samples are known.

        No step is counted if the script ends too soon, or if it replays a CUDA graph.
        """
        return all(counts["is_counted"] for counts in self.counted)

    @property
    def device_count(self) -> int:
        """A rank may use several accelerators, as under nn.DataParallel."""
        return sum(counts["devices"] for counts in self.counted)

    @property
    def dtype(self) -> str:
        return str(max(self.counted, key=lambda counts: counts["flops"])["dtype"])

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
            counts = self._counts_for(run, index)[rank]
            shapes = _trained_shapes(run.reports[rank]["steps"][index], counts)
            total += _samples_in(shapes, counts) / counts["ranks_per_batch"]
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
        """Whether the inputs of any timed step differ in size from those of its counted step."""
        for index in run.sampled_steps:
            for report, counts in zip(run.reports, self._counts_for(run, index), strict=True):
                shapes = _trained_shapes(report["steps"][index], counts)
                if _size_ratio(shapes, counts["shapes"]) != 1:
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
        elif not self.stated_samples and not all(counts["is_confirmed"] for counts in readers):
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

        # A rank's checksum lists the sum of each input. Inputs that are all zero prove nothing.
        checksums = [counts["checksum"] for counts in readers if counts["ranks_per_batch"] == 1]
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
        counts = self._counts_for(run, index)[rank]
        step = run.reports[rank]["steps"][index]
        return float(counts[key] * _size_ratio(_trained_shapes(step, counts), counts["shapes"]))


def _trained_shapes(step: dict[str, Any], counts: Counts) -> Shapes:
    """Return the shapes of the batches that a timed step trained on.

    A reinforcement-learning agent may pass one observation through the model, with gradients on,
    before it trains on a batch. The step then has that observation's shape, so the counted step's
    shapes are used.
    """
    shapes: Shapes = step["shapes"]
    if step["fetches"]:  # it read from a DataLoader, whose last batch may really have one sample
        return shapes
    for shape, counted in zip(shapes, counts["shapes"], strict=False):
        sample_shape = counted[1:]
        is_one_sample = shape in (sample_shape, [1, *sample_shape])
        if is_one_sample and shape != counted:
            return list(counts["shapes"])
    return shapes


def _alike_steps_differ(counted_steps: list[list[Counts]]) -> bool:
    """Whether two steps that look alike differ in FLOPs, as episodes of unequal lengths do."""
    for one, other in combinations(counted_steps, 2):
        look_alike = kind_of(one[0]) == kind_of(other[0])
        have_same_shapes = _shapes_by_rank(one) == _shapes_by_rank(other)
        may_hold_evaluation = NO_GRADIENTS in one[0]["events"]  # which would explain a difference
        if look_alike and have_same_shapes and not may_hold_evaluation:
            flops = [sum(counts["flops"] for counts in step) for step in (one, other)]
            if not math.isclose(*flops, rel_tol=_SAME_FLOPS_WITHIN):
                return True
    return False


def _shapes_by_rank(counted_step: list[Counts]) -> list[Shapes]:
    return [counts["shapes"] for counts in counted_step]


def _size_ratio(shapes: Shapes, counted: Shapes) -> float:
    """Return the elements in `shapes` over those in `counted`, or 1 if either has none."""
    size = sum(map(math.prod, shapes))
    counted_size = sum(map(math.prod, counted))
    return size / counted_size if size and counted_size else 1.0


def _samples_in(shapes: Shapes, counts: Counts) -> float:
    """Return the samples in inputs of these shapes.

    They lie along the dimension, 0 or 1, that held the samples in the counted step. If neither did,
    the counted step's samples are returned.
    """
    for dim in (0, 1):
        size = sum(shape[dim] for shape in shapes if len(shape) > dim)
        counted_size = sum(shape[dim] for shape in counts["shapes"] if len(shape) > dim)
        if size and counted_size == counts["samples"]:
            return size
    return float(counts["samples"])
