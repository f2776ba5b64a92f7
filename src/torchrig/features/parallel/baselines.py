"""The single-device steps that parallel strategies are timed against."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrig.features.parallel import ranks
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import Trainer
from torchrig.params import ONE_DEVICE
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Timings, Variant


@dataclass(frozen=True)
class Baseline:
    """One way to run the unsplit step on one rank.

    Two baselines that differ only in their labels are equal, and are timed once.
    """

    chunks: int = 1  # the number of micro-batches
    autocast: torch.dtype | None = None
    all_cores: bool = False  # on a CPU, it uses every core and not only one rank's share
    labels: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        if self.all_cores:
            return ranks.ALL_CORES
        name = ONE_DEVICE
        if self.chunks > 1:
            name += ", micro-batched"
        if self.autocast:
            name += f", {dtype_name(self.autocast)} autocast"
        return name


PLAIN = Baseline()


class Baselines:
    """A model's baselines, which share one copy of the weights and of the optimizer's state."""

    def __init__(
        self, ctx: Context, model: str, listed: Iterable[Baseline], build: Callable[[], Trainer]
    ) -> None:
        self.ctx = ctx
        self.model = model
        # The listed baselines get rows of their own. PLAIN is added last, so that an equal baseline
        # of the caller's keeps its labels, and is then sorted to the front.
        self.listed = list(dict.fromkeys([*listed, PLAIN]))
        self.listed.sort(key=lambda baseline: baseline != PLAIN)
        if ranks.has_spare_cores(ctx):
            plain = self.listed[0]
            self.listed.insert(1, replace(plain, all_cores=True))
        self._group = RankGroup(ctx, 1, lambda _: build())

    def record_peaks(self) -> int:
        """Record the float32 baselines' peak memory. Returns the largest, or 0 if unknown."""
        largest = 0
        for baseline in self.listed:
            if baseline.autocast is None and not baseline.all_cores:
                peak = self._peak_bytes(baseline)
                ranks.record_peak(self.ctx, peak, **self._labels(baseline))
                largest = max(largest, peak or 0)
        return largest

    def variant(self, baseline: Baseline) -> Variant:
        variant = self._group.variant(lambda plain: _trainer_for(plain, baseline).step)
        return ranks.on_all_cores(self.ctx, variant.call) if baseline.all_cores else variant

    def record_steps(self, timings: Timings, batch: int | None) -> None:
        for baseline in self.listed:
            labels = self._labels(baseline)
            ranks.record_step(self.ctx, timings, baseline, batch, baseline=PLAIN, **labels)

    def _peak_bytes(self, baseline: Baseline) -> int | None:
        return self._group.gather(lambda plain: _trainer_for(plain, baseline).peak_bytes())[0]

    def _labels(self, baseline: Baseline) -> dict[str, Any]:
        return {"model": self.model, "strategy": baseline.name, **baseline.labels, "ranks": 1}


def _trainer_for(plain: Trainer, baseline: Baseline) -> Trainer:
    """A trainer with the chunks and precision of `baseline`, and the optimizer of `plain`."""
    if baseline.chunks == 1 and baseline.autocast is None:
        return plain
    whole_batch = plain.chunks[0]
    chunks = whole_batch.chunks(baseline.chunks)
    return Trainer(chunks, plain.device, baseline.autocast, lambda _: plain.optimizer)
