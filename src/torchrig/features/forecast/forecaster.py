"""Forecasts layouts for one traced model on one kind of machine, and searches them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torchrig.core.errors import RigError, counted
from torchrig.core.formatting import amount
from torchrig.features.forecast import layouts
from torchrig.features.forecast.anchor import find_anchor
from torchrig.features.forecast.answers import FITS, Forecast, Forecasts, verdict
from torchrig.features.forecast.caveats import caveats
from torchrig.features.forecast.fitted import EXPERTS, FUSED, TIME_RANGES
from torchrig.features.forecast.layouts import Choices, LayoutConstraints, ParallelLayout
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.measured_machine import RecordPath
from torchrig.features.forecast.memory import MemoryModel
from torchrig.features.forecast.network import NETWORK_SHARE
from torchrig.features.forecast.precisions import PRECISIONS, with_optimizer
from torchrig.features.forecast.step import Execution, TensorSizing, TracedStep
from torchrig.features.forecast.step_time import StepTimeModel, Time
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.models.optimizers import OptimizerChoice

_MOST_DOUBLINGS = 6  # of the GPUs, in looking for enough of them
_MOST_TP = 8
_FEWEST_TOKENS = 4096  # that a search leaves a context-parallel rank
_SLOWER_NETWORK = 10
_MOST_OFFLOADED = 0.6  # of the activations. NVIDIA's recipes offload up to half the layers
_PROGRESS_EVERY = 2000  # layouts


@dataclass(frozen=True)
class Assumptions:
    """What the user says of their training, beside its machine and its precision."""

    optimizer: OptimizerChoice | None = None  # by default Adam
    float32_gradients: bool = False
    imbalance: float = 1.0
    anchor: RecordPath | None = None


class Forecaster:
    def __init__(
        self,
        traced: TracedModel,
        machine: Machine,
        precision: str,
        batch: int,
        assumptions: Assumptions | None = None,
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.traced, self.machine, self.precision, self.batch = traced, machine, precision, batch
        self.assumptions = own = assumptions or Assumptions()
        self.progress, self._is_fused = progress, machine.software == FUSED
        self._costs = PRECISIONS[precision]._replace(float32_gradients=own.float32_gradients)
        if own.optimizer:
            self._costs = with_optimizer(self._costs, own.optimizer, traced.work.module)
        self._cost_models, self.search = cache(self._cost_models_for), cache(self._search)
        self._flops = cache(lambda batch: traced.step(batch).flops(batch))
        self._anchor_factor, self._anchor_notes = 1.0, list[str]()
        if own.anchor:
            self._set_anchor(own.anchor)

    def answer(self, gpus: int, given: Sequence[Any] | None) -> Forecasts:
        """Forecast the given layouts in their order, or else all valid ones, the best first."""
        if given is None:
            found = self.search(gpus)
        else:
            parse = partial(
                layouts.parse, constraints=self._constraints(gpus), is_fused=self._is_fused
            )
            found = [self.one(parse(each)) for each in given]
        if not found:
            raise RigError(self._why_none(gpus, searched=given is None))
        best = min(found, key=_sort_key)
        title = (
            f"{self.traced.summary} on {gpus} x {self.machine.name}, with a batch of"
            f" {self.batch:,} in {self.precision} precision"
        )
        if self.assumptions.optimizer not in (None, OptimizerChoice()):
            title += f" with {self.assumptions.optimizer}"
        if self.machine.is_gpu:
            title += f", on {self.machine.software} software"
        if self._anchor_notes:
            title += ", anchored on a measured run"
        time_model, _ = self._cost_models(self.traced.step(best.chosen.micro_batch))
        step = time_model.step
        seconds = time_model.operator_s(TensorSizing.of(best.chosen)) * step.repeats[step.block]
        notes = [*self._anchor_notes, *self._network_notes(best)]
        notes += caveats(self.traced, step, seconds / seconds.sum(), self.machine)
        advice = self._advice(best, gpus, searched=given is None)
        return Forecasts(found, title, advice, notes)

    def one(self, layout: ParallelLayout) -> Forecast:
        traced, machine, work = self.traced, self.machine, self.traced.work
        reasons = traced.cannot_split(layout.tp), traced.cannot_route(layout.ep)
        if reason := next(filter(None, reasons), traced.cannot_split_tokens(layout.cp)):
            raise RigError(f"The layout ({layout}) is impossible: {reason}.")
        step = traced.step(layout.micro_batch)
        micro_batches = self._constraints(layout.gpus).micro_batches(layout)
        time_model, memory_model = self._cost_models(step)
        memory = memory_model.peak(layout, micro_batches)
        offloaded = max(0.0, memory.total - machine.memory_bytes)
        if not self._is_fused or offloaded > min(
            machine.offload_bytes, _MOST_OFFLOADED * memory.activations
        ):
            offloaded = 0
        flops = self._flops(layout.micro_batch) * micro_batches * layout.dp
        return Forecast(
            layout,
            self._anchored(time_model.time(layout, micro_batches)),
            replace(memory, activations=memory.activations - offloaded),
            "tight" if offloaded else verdict(memory.total, machine.memory_bytes),
            self.batch,
            work.tokens and round(self.batch * work.tokens / work.batch),
            flops / layout.gpus / machine.peak_flops,
            machine.peak,
            TIME_RANGES[EXPERTS if traced.experts else machine.software],
            offloaded,
        )

    def scaling(self, most_gpus: int) -> dict[int, Forecast]:
        """Find the best layout that fits on all the GPUs, half of them, and so on to one node."""
        counts = [most_gpus]
        while counts[0] % 2 == 0 and (counts[0] > self.machine.network.per_node or len(counts) < 4):
            counts.insert(0, counts[0] // 2)
        best = {gpus: found[0] for gpus in counts if (found := self.search(gpus))}
        return {gpus: found for gpus, found in best.items() if found.fits == "yes"}

    def _search(self, gpus: int) -> list[Forecast]:
        """Forecast every candidate layout, the best first.

        Micro-batches stop growing once one runs out of memory.
        """
        found, too_large = [], set()
        for layout in layouts.candidates(self._constraints(gpus), self._choices()):
            if (kind := replace(layout, micro_batch=1)) not in too_large:
                found.append(self.one(layout))
                if found[-1].fits == "no":
                    too_large.add(kind)
                if len(found) % _PROGRESS_EVERY == 0:
                    self.progress(f"{len(found):,} layouts on {gpus:,} GPUs")
        return sorted(found, key=_sort_key)

    def _choices(self) -> Choices:
        """Tensor parallelism stays within an NVLink domain."""
        traced, network = self.traced, self.machine.network
        tp = range(1, min(network.domain, max(network.per_node, _MOST_TP)) + 1)
        most_cp = traced.sequence_length // _FEWEST_TOKENS if self._is_fused else 1
        cp = [2**power for power in range(max(1, most_cp).bit_length())]
        return Choices(
            [size for size in tp if network.domain % size == 0 and not traced.cannot_split(size)],
            [
                size
                for size in range(1, max(1, traced.experts) + 1)
                if not traced.cannot_route(size)
            ],
            [size for size in cp if not traced.cannot_split_tokens(size)],
            traced.checkpointings,
            self._is_fused,
        )

    def _constraints(self, gpus: int) -> LayoutConstraints:
        return LayoutConstraints(gpus, self.batch, self.traced.blocks)

    def _cost_models_for(self, traced: TracedStep) -> tuple[StepTimeModel, MemoryModel]:
        costs, machine = self._costs, self.machine
        step = traced.executed(Execution(self._is_fused, costs.float8, self.assumptions.imbalance))
        memory_model = MemoryModel(step, costs, fused_optimizer=machine.is_gpu)
        return StepTimeModel(step, machine, costs), memory_model

    def _set_anchor(self, path: RecordPath) -> None:
        """Forecast the measured run, as plain data parallelism, and keep the ratio of the two."""
        is_half = self._costs.dtype.itemsize == 2
        run = find_anchor(path, self.machine.name, self._flops(1), is_half)
        layout = ParallelLayout(run.ranks, micro_batch=max(1, run.samples // run.ranks))
        time = self._cost_models(self.traced.step(layout.micro_batch))[0].time(layout, 1)
        own_s = max(run.seconds - time.communication, run.seconds / 2)
        self._anchor_factor = own_s / (time.compute + time.host)
        self._anchor_notes = [
            f"It is anchored on {run.name}, whose step took {amount(run.seconds, 's')}, where the"
            f" forecast was {amount(time.total, 's')}. So all but communication is scaled by"
            f" {self._anchor_factor:.2f}."
        ]
        if run.warning:
            self._anchor_notes.append(f"That run is marked: {run.warning}.")

    def _anchored(self, time: Time) -> Time:
        scaled = Time(*(self._anchor_factor * seconds for seconds in vars(time).values()))
        return replace(scaled, communication=time.communication)

    def _network_notes(self, best: Forecast) -> Iterator[str]:
        """Say how much of the best layout's step rests on the network between nodes."""
        network, layout = self.machine.network, best.chosen
        if layout.gpus <= network.domain:
            return
        model, _ = self._cost_models(self.traced.step(layout.micro_batch))

        def step_s(factor: float) -> float:
            measured = {nodes: factor * rate for nodes, rate in network.measured.items()}
            other = replace(network, node_gbps=factor * network.node_gbps, measured=measured)
            timer = StepTimeModel(model.step, replace(self.machine, network=other), self._costs)
            micro_batches = self._constraints(layout.gpus).micro_batches(layout)
            return self._anchored(timer.time(layout, micro_batches)).total

        source = f"is assumed to give {NETWORK_SHARE:.0%} of {network.node_gbps:,g} Gbit/s a node"
        if network.measured:
            source = f"was measured on up to {max(network.measured)} nodes"
            if layout.gpus > max(network.measured) * network.per_node:
                source += ", and is assumed to be as fast on more"
        yield (
            f"The network between nodes {source}. It takes {1 - step_s(1e9) / best.step_s:.0%} of"
            f" the best layout's step, and at a tenth of that rate the step would take"
            f" {step_s(1 / _SLOWER_NETWORK) / best.step_s:.2f} times as long."
        )

    def _why_none(self, gpus: int, *, searched: bool) -> str:
        if not searched:
            return "`layouts` is empty. Leave it out to search them all."
        return (
            f"No layout shares a batch of {self.batch} out over {gpus} GPUs: dp must divide it, and"
            f" tp x pp, for a model of {counted(self.traced.blocks, 'repeated block')}, cannot"
            " make up the rest. Take a batch that is a multiple of the GPUs."
        )

    def _advice(self, best: Forecast, gpus: int, *, searched: bool) -> str:
        if best.fits == "yes":
            return f"The best is {best.chosen}. {best.limit}"
        largest = max(vars(best.memory).items(), key=lambda pair: pair[1])[0]
        low, high = (amount(size, "B") for size in best.peak_range_bytes)
        problem = (
            f"No layout {'' if searched else 'of these '}is sure to fit. The best needs"
            f" {low} to {high} of {amount(self.machine.memory_bytes, 'B')}, most of it for the"
            f" {largest}."
        )
        remedies = self._remedies(gpus)
        if not remedies:
            return f"{problem} Shorten its inputs, or take a smaller model."
        return f"{problem} It would fit {'; or '.join(remedies)}."

    def _remedies(self, gpus: int) -> list[str]:
        def first_that_fits(forecaster: Forecaster, count: int) -> ParallelLayout | None:
            found = forecaster.search(count)
            return found[0].chosen if found and found[0].fits == "yes" else None

        if layout := first_that_fits(self, gpus):
            return [f"as {layout}"]
        remedies = []
        if self.precision == "mixed":
            leaner = Forecaster(self.traced, self.machine, "bfloat16", self.batch, self.assumptions)
            if layout := first_that_fits(leaner, gpus):
                remedies.append(f"in bfloat16 throughout, as {layout}")
        for count in (gpus * 2**n for n in range(1, _MOST_DOUBLINGS + 1)):
            if not self.machine.network.is_known_for(count):
                break
            if layout := first_that_fits(self, count):
                return [f"on {count} GPUs, as {layout}", *remedies]
        return remedies


def _sort_key(found: Forecast) -> tuple[int, float]:
    """Sort layouts that fit first, by speed. Those that cannot fit come last, by memory."""
    return FITS.index(found.fits), found.peak_bytes if found.fits == "no" else found.step_s
