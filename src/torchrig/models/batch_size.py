"""The largest batch that fits, found from measured memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from torchrig import devices
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.timing.engine import Variant


@dataclass(frozen=True)
class Trial:
    batch: int
    step_bytes: int
    forward_bytes: int
    predicted_bytes: float | None  # from smaller batches, before this one ran


class BatchSearch:
    def __init__(self, work: Workload, device: torch.device, budget_bytes: float) -> None:
        self.work, self.device, self.budget_bytes = work.copy(device), device, budget_bytes
        self.trainer = Trainer([self.work], device)
        self.fits: list[Trial] = []

    def run(self, max_batch: int) -> list[Trial]:
        """Double the batch while the prediction fits, then close in on the budget.

        A step at most doubles a batch that fitted, so a CPU never goes far past its budget.
        """
        too_big, batch = max_batch + 1, min(2, max_batch)  # BatchNorm needs two samples
        while batch < too_big and (not self.fits or batch > 1.03 * self.fits[-1].batch):
            predicted = self.predict(batch)
            if predicted is not None and predicted > self.budget_bytes:
                batch -= max(1, batch // 100)
                continue
            trial = self._try(batch, predicted)
            if trial and trial.step_bytes <= self.budget_bytes:
                self.fits.append(trial)
            elif not self.fits:
                break
            else:
                too_big = batch
            last = self.fits[-1].batch
            batch = min(2 * last, max_batch if too_big > max_batch else (last + too_big) // 2)
        return self.fits

    def predict(self, batch: int) -> float | None:
        """Small batches peak in the optimizer and large ones after forward: two straight lines."""
        if len(self.fits) < 2:
            return None
        b = self.fits[-1]
        a = next((t for t in reversed(self.fits) if t.batch <= 0.75 * b.batch), self.fits[0])
        beyond = (batch - b.batch) / (b.batch - a.batch)
        return max(
            b.step_bytes + beyond * (b.step_bytes - a.step_bytes),
            b.forward_bytes + beyond * (b.forward_bytes - a.forward_bytes),
        )

    def variant(self, batch: int) -> Variant:
        return Variant(self.trainer.step, context=lambda: self._holding(batch))

    @contextmanager
    def _holding(self, batch: int) -> Iterator[None]:
        """Only one batch is in memory at a time, as in the trial that showed it to fit."""
        self.trainer.chunks = [self.work.resized(batch)]
        try:
            yield
        finally:
            self.trainer.chunks = [self.work]

    def _try(self, batch: int, predicted: float | None) -> Trial | None:
        try:
            with self._holding(batch):
                step = self.trainer.peak_bytes(warm=bool(self.fits))
                forward = devices.extra_peak_bytes(self.device, self._forward)
                return Trial(
                    batch, step or 0, self.trainer.held_bytes() + (forward or 0), predicted
                )
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        # This is outside the handler, whose traceback holds the activations.
        self.trainer.optimizer.zero_grad()
        gc.collect()
        devices.release_cache(self.device)
        return None

    def _forward(self) -> None:
        self.trainer.chunks[0].forward()
