"""The samples, tokens and FLOPs of a script's steps, over all ranks.

One untimed step is counted. A timed step with inputs of other shapes is scaled from it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchrig.features.script.steps import Report, ScriptRun

Shapes = list[list[int]]  # of the first input of each of a step's micro-batches


@dataclass(frozen=True)
class StepWork:
    counted: list[dict[str, Any]]  # by rank, as `work.py` gives it
    stated_samples: int | None = None
    tokens_per_sample: float | None = None

    @staticmethod
    def of(
        reports: list[Report], samples: int | None, tokens_per_sample: float | None
    ) -> "StepWork | None":
        if not all("work" in report for report in reports):
            return None
        by_step = zip(*(report["work"] for report in reports), strict=True)
        plainest = min(by_step, key=lambda ranks: sum(sum(w["events"].values()) for w in ranks))
        return StepWork(list(plainest), samples, tokens_per_sample)

    @property
    def dtype(self) -> str:
        return str(max(self.counted, key=lambda work: work["flops"])["dtype"])

    @property
    def has_samples(self) -> bool:
        return bool(self.stated_samples) or all(self.counted[r]["samples"] for r in self._fed)

    @property
    def has_tokens(self) -> bool:
        if self.tokens_per_sample:
            return self.has_samples
        return any(self.counted[rank]["tokens"] for rank in self._fed)

    def samples(self, run: ScriptRun, index: int) -> float:
        if self.stated_samples:
            return self.stated_samples
        total = 0.0
        for rank in self._fed:
            work, shapes = self.counted[rank], run.reports[rank]["steps"][index]["shapes"]
            total += _samples_in(shapes, work) / work["ranks_per_batch"]
        return total

    def tokens(self, run: ScriptRun, index: int) -> float:
        if self.tokens_per_sample:
            return self.tokens_per_sample * self.samples(run, index)
        return sum(
            self._scaled("tokens", run, index, rank) / self.counted[rank]["ranks_per_batch"]
            for rank in self._fed
        )

    def flops(self, run: ScriptRun, index: int, key: str = "flops") -> float:
        return sum(self._scaled(key, run, index, rank) for rank in range(len(self.counted)))

    def shapes_vary(self, run: ScriptRun) -> bool:
        return any(
            _size_ratio(report["steps"][index]["shapes"], work["shapes"]) != 1
            for report, work in zip(run.reports, self.counted, strict=True)
            for index in run.ordinary
        )

    def notes(self, run: ScriptRun) -> Iterator[str]:
        """What was assumed, or is unusual, in the batch."""
        fed = [self.counted[rank] for rank in self._fed]
        if not self.has_samples:
            yield (
                "rows per sample are left out, since its inputs do not tell how many samples a "
                "step has. State that with `samples`"
            )
        elif not self.stated_samples and not all(work["is_confirmed"] for work in fed):
            shape = " x ".join(map(str, next(iter(fed[0]["shapes"]), [])))
            yield (
                f"a step is taken to have {self.samples(run, run.ordinary[0]):,.0f} samples, from "
                f"the shape of the model's input ({shape}). If that is wrong, state `samples`"
            )
        if self.shapes_vary(run):
            yield (
                "its inputs change shape from step to step. Each step's FLOPs are estimated from "
                "one counted step, in proportion to the size of its inputs"
            )
        checksums = [work["checksum"] for work in fed if work["ranks_per_batch"] == 1]
        if len(checksums) > 1 and any(checksums[0]) and all(c == checksums[0] for c in checksums):
            yield (
                "all ranks had the same inputs, and each rank's samples are counted. If they "
                "should differ, use a DistributedSampler. If ranks share a batch, state `samples`"
            )

    @property
    def _fed(self) -> list[int]:
        """The ranks that read samples. A pipeline's later stages get activations."""
        ranks = range(len(self.counted))
        return [rank for rank in ranks if not self.counted[rank]["gets_activations"]] or [*ranks]

    def _scaled(self, key: str, run: ScriptRun, index: int, rank: int) -> float:
        work, step = self.counted[rank], run.reports[rank]["steps"][index]
        return float(work[key] * _size_ratio(step["shapes"], work["shapes"]))


def _size_ratio(shapes: Shapes, counted: Shapes) -> float:
    size, counted_size = sum(map(math.prod, shapes)), sum(map(math.prod, counted))
    return size / counted_size if size and counted_size else 1.0


def _samples_in(shapes: Shapes, work: dict[str, Any]) -> float:
    """Follow the dimension that held the samples in the counted step, if one did."""
    for dim in (0, 1):
        now, then = (sum(s[dim] for s in each if s[dim:]) for each in (shapes, work["shapes"]))
        if now and then == work["samples"]:
            return now
    return float(work["samples"])
