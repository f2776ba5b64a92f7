"""Forecasts layouts for one traced model on one kind of machine, and searches them.

A layout says how a step is spread over the GPUs. Its dp, tp, pp, ep and cp are the sizes of data,
tensor, pipeline, expert and context parallelism. An anchor is a run that the user has measured, to
which the forecast's compute is scaled.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from torchrig.core.errors import RigError, counted
from torchrig.core.formatting import amount
from torchrig.features.forecast import layouts, time_range
from torchrig.features.forecast.anchor import find_anchor
from torchrig.features.forecast.answers import FITS, Forecast, Forecasts, memory_verdict
from torchrig.features.forecast.caveats import list_caveats
from torchrig.features.forecast.fitted import EXPERTS, FUSED, TIME_RANGES
from torchrig.features.forecast.layouts import LayoutConstraints, ParallelLayout, SearchSpace
from torchrig.features.forecast.machines import HOST_BYTES, Machine
from torchrig.features.forecast.measured_machine import RecordPath
from torchrig.features.forecast.memory import MemoryModel
from torchrig.features.forecast.network import NETWORK_SHARE
from torchrig.features.forecast.precisions import PRECISIONS, add_optimizer_costs
from torchrig.features.forecast.sizing import Execution, StepSizer, TensorSizing
from torchrig.features.forecast.step import StageBlocks, TracedStep
from torchrig.features.forecast.step_time import StepTimeModel, Time
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.models.optimizers import OptimizerChoice

_MOST_DOUBLINGS = 6  # of the GPUs, in looking for enough of them
_MOST_TP = 8  # that a search tries, unless a node has more GPUs
_FEWEST_TOKENS = 4096  # that a search leaves a context-parallel rank
_PROGRESS_EVERY = 2000  # layouts


@dataclass(frozen=True)
class Assumptions:
    """What the user says of their training, beside its machine and its precision."""

    optimizer: OptimizerChoice | None = None  # by default Adam
    float32_gradients: bool = False
    imbalance: float = 1.0
    anchor: RecordPath | None = None


class _CostModels(NamedTuple):
    time: StepTimeModel
    memory: MemoryModel
    best_case: StepTimeModel  # with recent attention kernels, for the low end of the range
    worst_case: StepTimeModel  # with a slow network, for the high end


class _Schedule(NamedTuple):
    """The arguments of `StepTimeModel.time`."""

    layout: ParallelLayout
    micro_batches: int
    stage_blocks: StageBlocks
    offloaded_bytes: float


class Forecaster:
    """Forecasts one model on one kind of machine, at one precision and global batch."""

    def __init__(
        self,
        traced: TracedModel,
        machine: Machine,
        precision: str,
        batch: int,
        assumptions: Assumptions | None = None,
        progress: Callable[[str], object] = lambda _: None,
    ) -> None:
        assumptions = assumptions or Assumptions()
        self.traced = traced
        self.machine = machine
        self.precision_name = precision
        self.batch = batch
        self.assumptions = assumptions
        self.progress = progress
        self._is_fused = machine.software == FUSED

        self._precision = PRECISIONS[precision]._replace(
            float32_gradients=assumptions.float32_gradients
        )
        if assumptions.optimizer:
            self._precision = add_optimizer_costs(
                self._precision, assumptions.optimizer, traced.work.module
            )

        self.search = cache(self._search)
        self._cost_models_by_step = cache(self._build_cost_models)
        self._flops = cache(lambda micro_batch: traced.step(micro_batch).flops(micro_batch))

        self._anchor_factor = 1.0
        self._anchor_notes: list[str] = []
        if assumptions.anchor:
            self._set_anchor(assumptions.anchor)

    def answer(self, gpus: int, user_layouts: Sequence[Any] | None) -> Forecasts:
        """Forecast the user's layouts in their order, or else all valid ones, the best first."""
        searched = user_layouts is None
        if user_layouts is None:
            forecasts = self.search(gpus)
        else:
            forecasts = []
            constraints = self._constraints(gpus)
            for settings in user_layouts:
                layout = layouts.parse_layout(settings, constraints, is_fused=self._is_fused)
                forecasts.append(self.forecast_layout(layout))
        if not forecasts:
            raise RigError(self._why_no_layout(gpus, searched=searched))
        self._check_imbalance({forecast.chosen.ep for forecast in forecasts}, searched=searched)

        best = min(forecasts, key=_sort_key)
        notes = [*self._anchor_notes, *self._network_notes(best), *self._caveats(best.chosen)]
        advice = self._advice(best, gpus, searched=searched)
        return Forecasts(forecasts, self._title(gpus), advice, notes)

    def forecast_layout(self, layout: ParallelLayout) -> Forecast:
        """Forecast one layout. If the model or the machine does not allow it, raise a RigError."""
        traced = self.traced
        machine = self.machine
        reason = (
            traced.why_no_tp(layout.tp)
            or traced.why_no_ep(layout.ep)
            or traced.why_no_cp(layout.cp)
        )
        if layout.offload and not machine.host_bytes_per_s:
            reason = "records do not give the rate of copies to the host, so offload needs a `gpu`"
        if reason:
            raise RigError(f"The layout ({layout}) is impossible: {reason}.")

        micro_batches = self._constraints(layout.gpus).micro_batches(layout)
        models = self._cost_models(layout)
        stage_blocks = models.time.stage_blocks(layout)
        memory = models.memory.peak(layout, micro_batches, stage_blocks)
        offload = models.memory.offload(layout, micro_batches, stage_blocks)
        fits = memory_verdict(memory.total, machine.memory_bytes)
        if offload.held_bytes > HOST_BYTES:
            fits = "no"
        schedule = _Schedule(layout, micro_batches, stage_blocks, offload.micro_batch_bytes)
        time = self._scale_by_anchor(models.time.time(*schedule))

        work = traced.work
        tokens = None if work.tokens is None else round(self.batch * work.tokens / work.batch)
        flops = self._flops(layout.micro_batch) * micro_batches * layout.dp
        return Forecast(
            chosen=layout,
            time=time,
            memory=memory,
            fits=fits,
            samples=self.batch,
            tokens=tokens,
            ideal_s=flops / layout.gpus / machine.peak_flops,
            peak=machine.peak,
            time_range=self._time_range(schedule, time.total),
            offloaded_bytes=offload.held_bytes,
            stage_blocks=stage_blocks,
        )

    def scaling(self, most_gpus: int) -> dict[int, Forecast]:
        """Find the best layout that fits on all the GPUs, half of them, and so on to one node.

        The halving goes on within a node if that is needed to get four sizes.
        """
        counts = [most_gpus]
        while counts[-1] % 2 == 0:
            if counts[-1] <= self.machine.network.per_node and len(counts) >= 4:
                break
            counts.append(counts[-1] // 2)

        best_by_gpus = {}
        for gpus in reversed(counts):
            best = self._best_that_fits(gpus)
            if best:
                best_by_gpus[gpus] = best
        return best_by_gpus

    def _search(self, gpus: int) -> list[Forecast]:
        """Forecast every candidate layout, the best first.

        Micro-batches stop growing once one runs out of memory.
        """
        forecasts = []
        out_of_memory = set()
        for layout in layouts.candidates(self._constraints(gpus), self._search_space()):
            at_any_micro_batch = replace(layout, micro_batch=1)
            if at_any_micro_batch in out_of_memory:
                continue
            forecast = self.forecast_layout(layout)
            forecasts.append(forecast)
            if forecast.fits == "no":
                out_of_memory.add(at_any_micro_batch)
            if len(forecasts) % _PROGRESS_EVERY == 0:
                self.progress(f"{len(forecasts):,} layouts on {gpus:,} GPUs")
        return sorted(forecasts, key=_sort_key)

    def _time_range(self, schedule: _Schedule, step_s: float) -> tuple[float, float]:
        """Return the ends of the step's range, as multiples of `step_s`.

        The range starts from the errors on published runs. The eager ones had old attention
        kernels, so the low end allows for recent kernels. All had fast networks, so the high end
        allows for a slow one if the layout needs a network. time_range.py describes both cases.
        """
        layout = schedule.layout
        models = self._cost_models(layout)
        low, high = TIME_RANGES[EXPERTS if self.traced.experts else self.machine.software]

        is_attention_known = self._is_fused or self.assumptions.anchor or not self.machine.is_gpu
        if models.time.step.has_fused_attention and not is_attention_known:
            low *= models.best_case.time(*schedule).total / step_s
        if layout.gpus > self.machine.network.domain:
            slow_s = self._scale_by_anchor(models.worst_case.time(*schedule)).total
            slow_s += models.worst_case.blocking_sends_s(layout, schedule.micro_batches)
            high *= slow_s / step_s
        return round(float(low), 2), round(float(high), 2)

    def _check_imbalance(self, ep_sizes: set[int], *, searched: bool) -> None:
        """Refuse an imbalance above `ep`, since at `ep` one rank already has all the tokens.

        A search needs only its largest `ep` to allow the imbalance. Each of the user's own layouts
        must allow it, but one without expert parallelism may stand beside the others for
        comparison. A model without experts is not checked.
        """
        if not self.traced.experts:
            return
        ep = max(ep_sizes) if searched else min(ep_sizes - {1}, default=1)
        imbalance = self.assumptions.imbalance
        if imbalance > ep:
            which = "the largest possible ep" if searched else "the layout's ep"
            raise RigError(
                f"An imbalance of {imbalance:g} is above {which}, {ep}. It is the fullest"
                " expert-parallel rank's tokens over the mean, so it is at most ep. Lower it, or"
                " raise ep."
            )

    def _best_that_fits(self, gpus: int) -> Forecast | None:
        forecasts = self.search(gpus)
        return forecasts[0] if forecasts and forecasts[0].fits == "yes" else None

    def _search_space(self) -> SearchSpace:
        """Return the sizes and kinds of checkpointing that a search tries.

        Tensor parallelism stays within an NVLink domain. Context parallelism is tried only with
        fused software, and only while each rank keeps `_FEWEST_TOKENS`.
        """
        traced = self.traced
        network = self.machine.network
        most_tp = max(network.per_node, _MOST_TP)
        tp_sizes = [size for size in range(1, most_tp + 1) if network.domain % size == 0]
        ep_sizes = range(1, max(1, traced.experts) + 1)
        cp_sizes = [1]
        while self._is_fused and traced.sequence_length >= 2 * cp_sizes[-1] * _FEWEST_TOKENS:
            cp_sizes.append(2 * cp_sizes[-1])

        return SearchSpace(
            tp=[size for size in tp_sizes if not traced.why_no_tp(size)],
            ep=[size for size in ep_sizes if not traced.why_no_ep(size)],
            cp=[size for size in cp_sizes if not traced.why_no_cp(size)],
            checkpointings=traced.checkpointings,
            is_fused=self._is_fused,
        )

    def _constraints(self, gpus: int) -> LayoutConstraints:
        return LayoutConstraints(gpus, self.batch, self.traced.blocks)

    def _cost_models(self, layout: ParallelLayout) -> _CostModels:
        return self._cost_models_by_step(self.traced.step(layout.micro_batch))

    def _build_cost_models(self, step: TracedStep) -> _CostModels:
        execution = Execution(
            is_fused=self._is_fused,
            float8=self._precision.float8,
            imbalance=self.assumptions.imbalance,
        )
        sizer = StepSizer(step, execution)
        best_machine = time_range.with_recent_attention(self.machine)
        worst_machine = time_range.with_slow_network(self.machine)
        return _CostModels(
            time=StepTimeModel(sizer, self.machine, self._precision),
            memory=MemoryModel(sizer, self._precision, fused_optimizer=self.machine.is_gpu),
            best_case=StepTimeModel(sizer, best_machine, self._precision),
            worst_case=StepTimeModel(sizer, worst_machine, self._precision),
        )

    def _set_anchor(self, path: RecordPath) -> None:
        """Forecast the measured run, as plain data parallelism, and set `_anchor_factor` from it.

        The factor is the run's measured time over its forecast time, both without communication.
        """
        is_half = self._precision.dtype.itemsize == 2
        flops_per_sample = self._flops(1)
        run = find_anchor(path, self.machine.name, flops_per_sample, is_half=is_half)
        layout = ParallelLayout(dp=run.ranks, micro_batch=max(1, run.samples // run.ranks))
        time = self._cost_models(layout).time.time(layout, micro_batches=1)

        # The run's communication is known only by forecast, so at most half is put down to it.
        measured_compute_s = max(run.seconds - time.communication, run.seconds / 2)
        self._anchor_factor = measured_compute_s / (time.compute + time.host)
        self._anchor_notes = [
            f"It is anchored on {run.name}, whose step took {amount(run.seconds, 's')}, where the"
            f" forecast was {amount(time.total, 's')}. So all but communication is scaled by"
            f" {self._anchor_factor:.2f}."
        ]
        if run.warning:
            self._anchor_notes.append(f"That run is marked: {run.warning}.")

    def _scale_by_anchor(self, time: Time) -> Time:
        return Time(
            compute=self._anchor_factor * time.compute,
            communication=time.communication,
            bubble=self._anchor_factor * time.bubble,
            host=self._anchor_factor * time.host,
        )

    def _title(self, gpus: int) -> str:
        title = (
            f"{self.traced.summary} on {gpus} x {self.machine.name}, with a batch of"
            f" {self.batch:,} in {self.precision_name} precision"
        )
        if self.assumptions.optimizer not in (None, OptimizerChoice()):
            title += f" with {self.assumptions.optimizer}"
        if self.machine.is_gpu:
            title += f", on {self.machine.software} software"
        if self._anchor_notes:
            title += ", anchored on a measured run"
        return title

    def _caveats(self, layout: ParallelLayout) -> Iterator[str]:
        time_model = self._cost_models(layout).time
        step = time_model.step
        seconds = time_model.operator_s(TensorSizing.from_layout(layout))
        seconds = seconds * step.repeats[step.operator_block]  # a traced block may stand for many
        shares = seconds / seconds.sum()
        return list_caveats(self.traced, step, shares, self.machine, self.assumptions.imbalance)

    def _network_notes(self, best: Forecast) -> Iterator[str]:
        """Say how much of the best layout's step rests on the network between nodes."""
        network = self.machine.network
        layout = best.chosen
        if layout.gpus <= network.domain:
            return

        source = f"is assumed to give {NETWORK_SHARE:.0%} of {network.node_gbps:,g} Gbit/s a node"
        if network.measured:
            most_nodes = max(network.measured)
            source = f"was measured on up to {most_nodes} nodes"
            if layout.gpus > most_nodes * network.per_node:
                source += ", and is assumed to be as fast on more"

        share = 1 - self._step_s_with_free_network(best) / best.step_s
        yield (
            f"The network between nodes {source}. It takes {share:.0%} of the best layout's step."
            " The range allows for slow sends, and for a slower network wherever `collectives` has"
            f" not measured it, so it ends at {best.time_range[1]:g} times the step."
        )

    def _step_s_with_free_network(self, forecast: Forecast) -> float:
        """Forecast the step with no limit on the bandwidth between nodes."""
        network = replace(self.machine.network, node_gbps=math.inf, measured={})
        machine = replace(self.machine, network=network)
        layout = forecast.chosen
        models = self._cost_models(layout)
        micro_batches = self._constraints(layout.gpus).micro_batches(layout)
        offload = models.memory.offload(layout, micro_batches, forecast.stage_blocks)

        time_model = StepTimeModel(models.time.sizer, machine, self._precision)
        time = time_model.time(
            layout, micro_batches, forecast.stage_blocks, offload.micro_batch_bytes
        )
        return self._scale_by_anchor(time).total

    def _why_no_layout(self, gpus: int, *, searched: bool) -> str:
        if not searched:
            return "`layouts` is empty. Leave it out to search them all."
        return (
            f"No layout shares a batch of {self.batch} out over {gpus} GPUs: dp must divide it, and"
            f" tp x pp, for a model of {counted(self.traced.blocks, 'repeated block')}, cannot"
            " make up the rest. Take a batch that is a multiple of the GPUs."
        )

    def _advice(self, best: Forecast, gpus: int, *, searched: bool) -> str:
        """Say what limits the best layout, or else what would make the model fit."""
        if best.fits == "yes":
            return f"The best is {best.chosen}. {best.limit}"

        sizes = vars(best.memory)
        largest_part = max(sizes, key=lambda name: sizes[name])
        low, high = (amount(size, "B") for size in best.peak_range_bytes)
        problem = (
            f"No layout {'' if searched else 'of these '}is sure to fit. The best needs"
            f" {low} to {high} of {amount(self.machine.memory_bytes, 'B')}, most of it for the"
            f" {largest_part}."
        )
        if best.offloaded_bytes > HOST_BYTES:
            problem += (
                f" It offloads {amount(best.offloaded_bytes, 'B')}, and the host is taken to have"
                f" {amount(HOST_BYTES, 'B')} for each GPU."
            )
        remedies = self._remedies(gpus)
        if not remedies:
            return f"{problem} Shorten its inputs, or take a smaller model."
        return f"{problem} It would fit {'; or '.join(remedies)}."

    def _remedies(self, gpus: int) -> list[str]:
        """Look for another layout that fits, and failing that for more GPUs or less precision."""
        best = self._best_that_fits(gpus)
        if best:
            return [f"as {best.chosen}"]

        remedies = []
        for doublings in range(1, _MOST_DOUBLINGS + 1):
            more_gpus = gpus * 2**doublings
            if not self.machine.network.is_known_for(more_gpus):
                break
            best = self._best_that_fits(more_gpus)
            if best:
                remedies.append(f"on {more_gpus} GPUs, as {best.chosen}")
                break

        if self.precision_name == "mixed":
            leaner = Forecaster(self.traced, self.machine, "bfloat16", self.batch, self.assumptions)
            best = leaner._best_that_fits(gpus)
            if best:
                remedies.append(f"in bfloat16 throughout, as {best.chosen}")
        return remedies


def _sort_key(forecast: Forecast) -> tuple[int, float]:
    """Sort layouts that fit first, by speed. Those that cannot fit come last, by memory."""
    cost = forecast.peak_bytes if forecast.fits == "no" else forecast.step_s
    return FITS.index(forecast.fits), cost
