"""The loop that every parallel strategy goes through.

A layout is one strategy on some ranks. First it must pass its checks, and those must catch its
controls, which are broken on purpose. Then the bytes that it holds and the collectives that it
issues must match its own formulas, its theory. Only then is it timed, in turns with the other
layouts and with one device.
"""

import gc
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch.distributed import ProcessGroup

from torchrig.checks.step import Comparison
from torchrig.core.errors import RigError
from torchrig.core.record import MISSED_CONTROL, OUTCOMES, row_key
from torchrig.features.parallel import large, ranks
from torchrig.features.parallel.accounting import check_state, check_traffic, record_peak
from torchrig.features.parallel.baselines import Baseline, Baselines
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.layout import Build, Layout, StepTimes, Timed
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.hardware import devices
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import CannotStepShards, Trainer
from torchrig.models.workload import Workload
from torchrig.models.zero_weights import perturbed_note, zeros_perturbed
from torchrig.params import ONE_DEVICE
from torchrig.torch_internals.lookup import MissingInTorch
from torchrig.worker import heap
from torchrig.worker.context import BUDGET_S, Context
from torchrig.worker.timing.engine import Variant
from torchrig.worker.unmeasured import skip_unless_measured

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second
VARIANTS_PER_BUDGET = 6  # with more steps than this to time, the time budget grows in proportion

_TIMED = "timed"
_TOO_FEW_CORES = "too few cores"
_FAILED_CHECK = "it failed a check"
_UNLIKE_THEORY = "it does not match theory"
_OUTCOMES_OF_CHECKED_LAYOUTS = (
    _TIMED,
    _TOO_FEW_CORES,
    _FAILED_CHECK,
    _UNLIKE_THEORY,
    MISSED_CONTROL,
)


def measure_strategies(
    ctx: Context,
    work: Workload,
    layouts: Sequence[Layout],
    *,
    baselines: Sequence[Baseline] = (),
    single_device: Callable[[], Trainer] | None = None,
) -> None:
    """Time the layouts that pass their checks, in turns with each other and with one device.

    Every rank must call this alike. `baselines` get rows beside the plain single-device step.
    `single_device` builds that step's trainer, in place of a plain `Trainer`.
    """
    ctx.model(work)
    runner = _Runner(ctx, work)
    if work.autocast:
        ctx.finding(
            f"{work.name} trains under {dtype_name(work.autocast)} autocast. Here only a strategy "
            "that has autocast in its name uses any, and the others run in the weights' dtype."
        )

    def plain_trainer() -> Trainer:
        return Trainer([work.copy(ctx.device)], ctx.device)

    # The runner collects garbage after each layout, and need not walk all of torch each time.
    gc.freeze()
    try:
        with (
            zeros_perturbed(work.checked.module) as perturbed,
            devices.switches(cudnn_deterministic=True),
        ):
            passed = runner.check(runner.keep_runnable(layouts))
        if perturbed and layouts:
            ctx.finding(perturbed_note(work.name, perturbed))

        with devices.torch_defaults():
            if work.is_large:
                with heap.returning_large_blocks() if ctx.device.type == "cpu" else nullcontext():
                    runner.time_one_by_one(passed)
            else:
                one_device = Baselines(ctx, work.name, baselines, single_device or plain_trainer)
                runner.time_interleaved(passed, one_device)
    finally:
        gc.unfreeze()


def measure_each(
    ctx: Context, works: Iterable[Workload], measure: Callable[[Workload], object]
) -> None:
    """Measure each model, and skip the experiment if no strategy can run the user's."""
    omitted = ctx.partial_record["omitted"]
    reasons: dict[str, str | None] = {}  # why each model was not measured, or None if it was
    for work in works:
        omitted_before = len(omitted)
        try:
            measure(work)
        except CannotSplit as reason:
            ctx.omit(work.name, f"it cannot be split: {reason}")
            reasons[work.name] = f"cannot be split: {reason}"
            continue

        reasons[work.name] = None
        if ctx.world_size > 1 and not _ran_a_strategy(ctx, work):
            causes = omitted[omitted_before:] or omitted
            listed = "; ".join(f"{cause['what']}: {cause['reason']}" for cause in causes[:3])
            reasons[work.name] = f"ran under no strategy ({listed})"
    skip_unless_measured(ctx, reasons)


def _ran_a_strategy(ctx: Context, work: Workload) -> bool:
    """Whether some layout of the model was at least checked."""
    lines = ctx.partial_record["tables"].get(OUTCOMES, [])
    outcomes = {line["outcome"] for line in lines if line["model"] == work.name}
    return not outcomes.isdisjoint(_OUTCOMES_OF_CHECKED_LAYOUTS)


@dataclass(frozen=True)
class _Prepared:
    """A layout that is built and warm, and waits in memory to be timed."""

    layout: Layout
    group: RankGroup[ParallelStrategy]
    steps: dict[str, Variant]
    resident_bytes: int

    @property
    def variants(self) -> dict[Any, Variant]:
        return {(self.layout, name): step for name, step in self.steps.items()}


class _Runner:
    """Checks and times the layouts of one model. Every rank makes the same calls."""

    def __init__(self, ctx: Context, work: Workload) -> None:
        self.ctx = ctx
        self.work = work
        self.measurements = 0  # how many sets of layouts have been timed
        self.largest_peak_bytes = 0

    def keep_runnable(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Return the layouts that can run here, and record why each of the others cannot.

        A large model's layout must fit in memory. In a one-process layout rank 0 also drives other
        ranks' GPUs, so none of those may be in exclusive-process mode.
        """
        if self.work.is_large:
            return self._keep_fitting(layouts)
        if not any(layout.one_process for layout in layouts):
            return list(layouts)

        is_exclusive_by_rank = self.ctx.gather(devices.is_exclusive(self.ctx.device))
        runnable = []
        for layout in layouts:
            is_another_gpu_exclusive = any(is_exclusive_by_rank[1 : layout.ranks])
            if layout.one_process and is_another_gpu_exclusive:
                self._leave_out(
                    layout,
                    "it needs another rank's GPU, which is in exclusive-process mode."
                    " With `ranks: 1` it can run",
                )
            else:
                runnable.append(layout)
        return runnable

    def check(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Return the layouts that pass their checks, and whose controls are all caught."""
        self.ctx.progress(f"{self.work.name}: checks")
        passed = []
        for layout in layouts:
            failure = self._find_failure(layout)
            if failure:
                self._leave_out(layout, failure)
            elif not layout.only_checked:
                passed.append(layout)
            self._free_memory()
        return passed

    def time_interleaved(self, layouts: Sequence[Layout], baselines: Baselines) -> None:
        """Time as many layouts together as fit in memory, each set with its own baselines."""
        budget_bytes = large.memory_budget(self.ctx)
        self.largest_peak_bytes = baselines.record_peaks()

        waiting: list[_Prepared] = []
        for layout in layouts:
            resident_bytes = sum(prepared.resident_bytes for prepared in waiting)
            # Leave room for three peaks: the baselines', the next layout's and the running step's.
            if waiting and resident_bytes + 3 * self.largest_peak_bytes > budget_bytes:
                self._time_together(waiting, baselines)
                waiting.clear()
                self._free_memory()
            self._prepare(layout, waiting)
        if waiting or not self.measurements:  # the baselines are timed even with no layout
            self._time_together(waiting, baselines)
        waiting.clear()
        self._free_memory()

        if self.measurements > 1:
            self.ctx.finding(
                f"The strategies for {self.work.name} do not fit in memory together, so they were "
                f"timed in {self.measurements} groups. Compare their speed-ups, not their times."
            )

    def time_one_by_one(self, layouts: Sequence[Layout]) -> None:
        """A large model is in memory only once, so its layouts cannot take turns."""
        first = None  # the times of the first layout, against which the others get their speed-ups
        for layout in layouts:
            waiting: list[_Prepared] = []
            self._prepare(layout, waiting)
            if waiting:
                times = self._time_alone(waiting.pop(), first)
                first = first or times
            self._free_memory()

    def _keep_fitting(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Return the layouts that can hold a large model. Its step on one device is left out."""
        budget_bytes = large.memory_budget(self.ctx)
        unsplit_bytes = large.state_bytes(self.work)
        reason = large.cannot_hold(unsplit_bytes, budget_bytes, is_sharded=False)
        self.ctx.omit(f"{ONE_DEVICE} for {self.work.name}", str(reason))

        fitting = []
        for layout in layouts:
            is_sharded = layout.build_checked is not None
            reason = large.cannot_hold(layout.state_bytes, budget_bytes, is_sharded=is_sharded)
            if reason:
                self._leave_out(layout, reason)
            else:
                fitting.append(layout)
        return fitting

    def _find_failure(self, layout: Layout) -> str | None:
        """Run a layout's controls and checks. Returns why it may not be timed, if it may not."""
        group = self._build(layout, layout.build_checked or layout.build)
        try:
            caught_controls = self._run_checks(layout, group, control=True)
            passed_checks = self._run_checks(layout, group, control=False)
        except CannotStepShards as reason:
            return str(reason)
        if not passed_checks:
            return _FAILED_CHECK
        return None if caught_controls else MISSED_CONTROL

    def _run_checks(
        self, layout: Layout, group: RankGroup[ParallelStrategy], *, control: bool
    ) -> bool:
        """Run a layout's checks and say whether all passed, or its controls and whether all failed.

        Raises CannotStepShards on every rank, if the optimizer cannot update this layout's shards.
        """
        refusals = []

        def compare(strategy: ParallelStrategy) -> list[Comparison]:
            try:
                return list(strategy.controls() if control else strategy.checks())
            except CannotStepShards as refusal:  # the idle ranks must hear of it too
                refusals.append(str(refusal))
                return []
            except RuntimeError as error:  # torch's message does not name the strategy
                named = RuntimeError(f"{self._title(layout)} for {self.work.name}: {error}")
                raise named.with_traceback(error.__traceback__) from None

        first_new = len(self.ctx.partial_record["checks"])
        passed = group.check(compare, {} if control else self._labels(layout), control=control)

        refusals_of_rank_0 = self.ctx.gather(refusals)[0]
        if refusals_of_rank_0:
            raise CannotStepShards(refusals_of_rank_0[0])
        if len(self.ctx.partial_record["checks"]) == first_new:
            method = "controls" if control else "checks"
            raise RigError(f"{layout.name}: its {method}() gave nothing, so it cannot be trusted.")
        if control:
            self._merge_controls(layout, first_new)
        return passed

    def _merge_controls(self, layout: Layout, first_new: int) -> None:
        """List a control that layouts share only once, as long as each of them catches it.

        This layout's controls are the record's checks from the index `first_new` on. A control that
        was missed, or that has no labels of its own, gets the layout's labels.
        """
        checks = self.ctx.partial_record["checks"]
        controls = checks[first_new:]
        del checks[first_new:]
        listed = {row_key(check) for check in checks}
        for control in controls:
            was_missed = not control["passed"]
            if was_missed or not control["labels"]:
                control["labels"] = self._labels(layout) | control["labels"]
            if was_missed or row_key(control) not in listed:
                checks.append(control)

    def _prepare(self, layout: Layout, waiting: list[_Prepared]) -> None:
        """Build a layout and check its memory and traffic. If it may be timed, add it to `waiting`.

        Only that list refers to the strategy, so clearing the list frees the strategy's memory.
        """
        group = self._build(layout, layout.build)
        labels = self._labels(layout)
        self.ctx.progress(f"{self.work.name}: {self._title(layout)}")
        group.ask_locally(_warm_up)

        state_matches = check_state(group, labels)
        traffic_matches = check_traffic(group, labels)
        peak_bytes = record_peak(group, labels)
        self.largest_peak_bytes = max(self.largest_peak_bytes, peak_bytes)
        if layout.account:
            layout.account(group, labels)
        if not (state_matches and traffic_matches):
            self._leave_out(layout, _UNLIKE_THEORY)
            return

        reason = ranks.too_few_cores(self.ctx, group.size)
        if reason:
            self.ctx.omit(f"scaling at {group.size} ranks", reason)
            self._record_outcome(layout, _TOO_FEW_CORES)
            return

        silent_group = self._silent_group(group.size)
        steps = group.variants(lambda strategy: strategy.timed_steps(silent_group))
        held_by_rank = group.gather(lambda strategy: strategy.held_bytes())
        held_bytes = max(size or peak_bytes for size in held_by_rank)
        # Count the state twice if there are several steps, since one may have its own copy of the
        # model, as the step without communication does.
        copies = min(len(steps), 2)
        waiting.append(_Prepared(layout, group, steps, resident_bytes=copies * held_bytes))

    def _time_together(self, waiting: Sequence[_Prepared], baselines: Baselines) -> None:
        """Time the waiting layouts in turns with their baselines, and record their rows."""
        self.ctx.progress(f"{self.work.name}: timing")
        own_baselines = [prepared.layout.baseline for prepared in waiting]
        variants: dict[Any, Variant] = {}
        for baseline in dict.fromkeys(baselines.listed + own_baselines):
            variants[baseline] = baselines.variant(baseline)
        for prepared in waiting:
            variants |= prepared.variants

        budget_s = BUDGET_S[self.ctx.preset] * max(1, len(variants) / VARIANTS_PER_BUDGET)
        timings = self.ctx.time(variants, budget_s)
        self.measurements += 1

        if self.measurements == 1:
            baselines.record_steps(timings, self.work.samples)
        for prepared in waiting:
            layout = prepared.layout
            labels = self._labels(layout)
            layout.record(Timed(prepared.group, layout, labels, timings, self.work.samples))
            self._record_outcome(layout, _TIMED, measurement=self.measurements)

    def _time_alone(self, prepared: _Prepared, first: StepTimes | None) -> StepTimes:
        layout = prepared.layout
        timed = Timed(
            group=prepared.group,
            layout=layout,
            labels=self._labels(layout),
            timings=self.ctx.time(prepared.variants),
            batch=self.work.samples,
            is_large=True,
            first=first,
        )
        layout.record(timed)
        self.measurements += 1
        self._record_outcome(layout, _TIMED, measurement=self.measurements)
        return StepTimes(timed.labels, timed.seconds(), timed.timings.busy)

    def _build(self, layout: Layout, build: Build) -> RankGroup[ParallelStrategy]:
        processes = 1 if layout.one_process else self._rank_count(layout)
        if processes > self.ctx.world_size:
            raise RigError(
                f"{layout.name} needs {layout.ranks} ranks, and this job has "
                f"{self.ctx.world_size}. Raise `ranks` in its entry."
            )
        return RankGroup(self.ctx, processes, build)

    def _silent_group(self, size: int) -> ProcessGroup | None:
        """Return a group whose collectives do nothing, or None if this torch cannot make one."""
        try:
            return ranks.subgroup(size, silent=True)
        except MissingInTorch as missing:
            self.ctx.omit("the wait on communication", str(missing))
            return None

    def _rank_count(self, layout: Layout) -> int:
        return layout.ranks or self.ctx.world_size

    def _labels(self, layout: Layout) -> dict[str, Any]:
        labels = {"model": self.work.name, "strategy": layout.name} | layout.labels
        if self.work.is_large:
            labels["checked_with"] = self.work.checked_with
        return labels | {"ranks": self._rank_count(layout)}

    def _title(self, layout: Layout) -> str:
        labels = layout.labels | {"ranks": self._rank_count(layout)}
        details = [f"{name}={value}" for name, value in labels.items() if name != "model"]
        return f"{layout.name} ({', '.join(details)})"

    def _leave_out(self, layout: Layout, reason: str) -> None:
        if not layout.only_checked:
            self.ctx.omit(f"the time of {self._title(layout)} for {self.work.name}", reason)
            self._record_outcome(layout, reason)

    def _record_outcome(self, layout: Layout, outcome: str, measurement: int | None = None) -> None:
        line = self._labels(layout) | {"outcome": outcome, "group": measurement}
        self.ctx.table(OUTCOMES, [line])

    def _free_memory(self) -> None:
        gc.collect()  # hooks tie a wrapped model into cycles
        devices.release_cache(self.ctx.device)


def _warm_up(strategy: ParallelStrategy) -> None:
    for _ in range(WARM_UP_STEPS):
        strategy.step()
