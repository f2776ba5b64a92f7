"""Searches for the largest batch that fits in memory, and the smallest that is as fast."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from torchrig.core.errors import RigError, describe_error
from torchrig.core.formatting import amount
from torchrig.core.metrics import PEAK_MEMORY, THROUGHPUT, Metric
from torchrig.core.record import Row, doubt, warn
from torchrig.hardware import devices, machine
from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

CPU_MEMORY_MIB = {"smoke": 512, "quick": 384, "full": 4096}
# Many kernels index with 32 bits. Beyond this, they refuse a tensor or end the device's context.
MOST_ELEMENTS = 2**31 - 1
AS_GOOD = 0.97  # a throughput of this share of the best counts as just as fast
_LEAST_GROWTH = 1.03  # a batch that is under 3% larger is not worth another trial
PREDICTED_PEAK = Metric("predicted_peak_memory", "B", discrete=True)
MEMORY_BUDGET = Metric("memory_budget", "B", discrete=True)
LARGEST_BATCH = Metric("largest_batch", "samples", discrete=True)
BEST_BATCH = Metric("best_batch", "samples", discrete=True)


@dataclass(frozen=True)
class Trial:
    """The memory that one batch size took: at the peak of its step, and after its forward pass."""

    batch: int
    step_bytes: int
    forward_bytes: int
    most_elements: int  # of any activation
    predicted_bytes: float | None  # from smaller batches, before this one ran


class BatchSearch:
    """Tries real training steps at growing batch sizes, and keeps the trials that fit."""

    def __init__(self, work: Workload, device: torch.device, budget_bytes: float) -> None:
        self.work = work.copy(device)
        self.device = device
        self.budget_bytes = budget_bytes
        self.trainer = Trainer([self.work], device, self.work.autocast)
        self.fits: list[Trial] = []
        self.limit = "memory"  # what the largest batch was limited by
        self.kernel_error: str | None = None  # the latest, if a kernel has refused a batch
        self._most_elements = 0  # of any activation in the latest forward pass

    def run(self, max_batch: int) -> list[Trial]:
        """Double the batch while the prediction fits, then close in on the budget.

        A trial at most doubles a batch that fitted, so a CPU never goes far past its budget.
        """
        too_big = max_batch + 1  # the smallest batch that is ruled out
        batch = min(2, max_batch)  # BatchNorm needs two samples
        while batch < too_big:
            if self.fits and batch <= _LEAST_GROWTH * self.fits[-1].batch:
                break
            predicted = self.predict(batch)
            if predicted is not None and predicted > self.budget_bytes:
                batch -= max(1, batch // 100)  # shrink it by 1% until it is predicted to fit
                continue

            trial = self._try(batch, predicted)
            if trial and trial.step_bytes <= self.budget_bytes:
                self.fits.append(trial)
            elif not self.fits:
                break
            else:
                too_big = batch

            largest = self.fits[-1].batch
            # Once a trial has failed, bisect between it and the largest batch that fits.
            ceiling = max_batch if too_big > max_batch else (largest + too_big) // 2
            # This is the batch at which the largest activation would have MOST_ELEMENTS.
            most_indexable = largest * MOST_ELEMENTS // max(1, self.fits[-1].most_elements)
            if most_indexable <= _LEAST_GROWTH * largest:
                self.limit = "32-bit indices"
            batch = min(2 * largest, ceiling, most_indexable)

        if self.fits and self.fits[-1].batch == max_batch:
            self.limit = "max_batch"
        return self.fits

    def predict(self, batch: int) -> float | None:
        """Extrapolate a step's peak bytes from two of the trials that fitted.

        Small batches peak in the optimizer and large ones after forward. Each of the two grows
        along a straight line, and the higher line counts.
        """
        if len(self.fits) < 2:
            return None
        last = self.fits[-1]
        well_below = [trial for trial in self.fits if trial.batch <= 0.75 * last.batch]
        earlier = well_below[-1] if well_below else self.fits[0]
        # How far `batch` lies past the last trial, in units of the gap between the two trials.
        gaps_ahead = (batch - last.batch) / (last.batch - earlier.batch)
        return max(
            last.step_bytes + gaps_ahead * (last.step_bytes - earlier.step_bytes),
            last.forward_bytes + gaps_ahead * (last.forward_bytes - earlier.forward_bytes),
        )

    def variant(self, batch: int) -> Variant:
        return Variant(self.trainer.step, context=lambda: self._holding(batch))

    @contextmanager
    def _holding(self, batch: int) -> Iterator[None]:
        """Give the trainer a batch of this size, and free that batch afterwards.

        So only one batch is in memory at a time, as in the trial that showed it to fit.
        """
        self.trainer.chunks = [self.work.resized(batch)]
        try:
            yield
        finally:
            self.trainer.chunks = [self.work]

    def _try(self, batch: int, predicted: float | None) -> Trial | None:
        """Measure the memory of a step at this batch size, or return None if it fails."""
        try:
            with self._holding(batch):
                step_bytes = self.trainer.peak_bytes(warm=bool(self.fits)) or 0
                activation_bytes = devices.extra_peak_bytes(self.device, self._forward) or 0
                forward_bytes = self.trainer.held_bytes() + activation_bytes
                return Trial(batch, step_bytes, forward_bytes, self._most_elements, predicted)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                # A kernel may refuse a large batch, as when its launch grid gets too big. But an
                # error in the very first trial is the model's own.
                if not self.fits or devices.is_lost(self.device):
                    raise
                self.limit = "a kernel's error"
                self.kernel_error = f"At a batch of {batch:,}: {describe_error(error)}"
        # Free the memory only here: within `except`, the traceback still holds the activations.
        self.trainer.optimizer.zero_grad()
        gc.collect()
        devices.release_cache(self.device)
        return None

    def _forward(self) -> None:
        """Run a forward pass, and note the elements of its largest activation."""
        weight_sizes = {weight.numel() for weight in self.work.module.parameters()}
        self._most_elements = 0

        def note_sizes(call: OperatorCall) -> None:
            sizes = {tensor.numel() for tensor in call.outputs} - weight_sizes
            self._most_elements = max([self._most_elements, *sizes])

        with OperatorRecorder(note_sizes):
            self.trainer.chunks[0].forward()


def memory_budget(ctx: Context, memory_mib: float | None) -> float | None:
    """Return the search's budget in bytes, or None if the device's free memory is unknown."""
    if ctx.device.type != "cpu":
        if memory_mib:
            return memory_mib * 2**20
        free = devices.free_bytes(ctx.device)
        return None if free is None else 0.9 * free
    # A trial can overshoot to twice the budget, and on a CPU that ends in the OOM killer.
    safe_mib = 0.4 * machine.memory_bytes() / 2**20
    if memory_mib and memory_mib > safe_mib:
        raise RigError(f"memory_mib: {memory_mib:g} is not safe here. Use at most {safe_mib:.0f}.")
    return (memory_mib or min(CPU_MEMORY_MIB[ctx.preset], safe_mib)) * 2**20


def search_batch_sizes(
    ctx: Context, work: Workload, budget_bytes: float | None, max_batch: int
) -> str | None:
    """Record the memory of each batch that was tried, the largest, and the best for throughput.

    If no batch could be tried, return the reason.
    """
    model = work.name
    if work.why_fixed:
        return work.why_fixed
    if not budget_bytes or not _reports_peak_memory(ctx.device):
        return f"torch does not report the peak memory of {ctx.device.type}"

    search = BatchSearch(work, ctx.device, budget_bytes)
    trials = search.run(max_batch)
    if not trials:
        return f"a batch of 2 needs more than {amount(budget_bytes, 'B')} (memory_mib)"

    for trial in trials:
        ctx.record(PEAK_MEMORY, trial.step_bytes, model=model, batch=trial.batch)
        if trial.predicted_bytes:
            predicted = round(trial.predicted_bytes)
            ctx.record(PREDICTED_PEAK, predicted, model=model, batch=trial.batch)
    largest = trials[-1].batch
    if search.kernel_error:
        ctx.finding(f"{model} has a limit other than memory. {search.kernel_error}.")
    ctx.record(MEMORY_BUDGET, round(budget_bytes), model=model)
    ctx.record(LARGEST_BATCH, largest, model=model, limit=search.limit)

    powers_of_two = [trial.batch for trial in trials[:-1] if trial.batch.bit_count() == 1]
    rates = _record_throughputs(ctx, search, [*powers_of_two, largest])
    if rates:
        enough = AS_GOOD * max(rate["value"] for rate in rates.values())
        best = min(batch for batch, rate in rates.items() if rate["value"] >= enough)
        best_row = ctx.record(BEST_BATCH, best, model=model)
        warn(best_row, doubt(rates[best]))
    return None


def _reports_peak_memory(device: torch.device) -> bool:
    return devices.extra_peak_bytes(device, lambda: None) is not None


def _record_throughputs(ctx: Context, search: BatchSearch, batches: list[int]) -> dict[int, Row]:
    """Time the batches together, and leave out the largest for as long as memory runs out."""
    model = search.work.name
    variants = {batch: search.variant(batch) for batch in batches}
    timings = ctx.failures.time_what_fits(
        ctx.time, variants, name=lambda batch: f"throughput of {model} at {batch}"
    )
    devices.release_cache(ctx.device)
    if timings is None:
        return {}
    return {
        batch: ctx.record_rate(THROUGHPUT, batch, "", timings, batch, model=model, batch=batch)
        for batch in variants  # `time_what_fits` has deleted those that did not fit
    }
