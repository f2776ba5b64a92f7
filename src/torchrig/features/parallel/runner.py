"""Checks every parallel strategy, sets its memory and traffic against theory, and times it."""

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
from torchrig.features.parallel.layout import Build, Layout, Timed
from torchrig.features.parallel.protocol import STEP, ParallelStrategy
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.hardware import devices
from torchrig.models.training import CannotStepShards, Trainer
from torchrig.models.workload import Workload
from torchrig.models.zero_weights import perturbed_note, zeros_perturbed
from torchrig.params import ONE_DEVICE
from torchrig.torch_internals.lookup import MissingInTorch
from torchrig.worker import heap
from torchrig.worker.context import BUDGET_S, Context
from torchrig.worker.timing.engine import Variant

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second
VARIANTS_PER_BUDGET = 6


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
    """
    ctx.model(work)
    runner = _Runner(ctx, work)

    def plain() -> Trainer:
        return Trainer([work.copy(ctx.device)], ctx.device)

    gc.freeze()  # the runner collects after each layout, and need not walk all of torch each time
    try:
        with zeros_perturbed(work.checked.module) as perturbed:
            passed = runner.check(runner.runnable(layouts))
        if perturbed and layouts:
            ctx.finding(perturbed_note(work.name, perturbed))
        with devices.torch_defaults():
            if work.smaller:
                with heap.returning_large_blocks() if ctx.device.type == "cpu" else nullcontext():
                    runner.time_one_by_one(passed)
            else:
                alone = Baselines(ctx, work.name, baselines, single_device or plain)
                runner.account_and_time(passed, alone)
    finally:
        gc.unfreeze()


def measure_each(
    ctx: Context, works: Iterable[Workload], measure: Callable[[Workload], object]
) -> None:
    """Omit each model that cannot be split, and skip the experiment if none can."""
    refusals, split_any = [], False
    for work in works:
        try:
            measure(work)
            split_any = True
        except CannotSplit as reason:
            if (refusal := f"{work.name} cannot be split: {reason}") not in refusals:
                refusals.append(refusal)
                ctx.omit(work.name, f"it cannot be split: {reason}")
    if not split_any:
        ctx.skip("; ".join(refusals) + ".")


@dataclass(frozen=True)
class _Ready:
    layout: Layout
    group: RankGroup[ParallelStrategy]
    steps: dict[str, Variant]
    resident_bytes: int


class _Runner:
    def __init__(self, ctx: Context, work: Workload) -> None:
        self.ctx, self.work = ctx, work
        self.measurements = 0
        self.largest_peak = 0

    def runnable(self, layouts: Sequence[Layout]) -> list[Layout]:
        """The layouts that fit, and in which rank 0 would not open a GPU that it may not."""
        ctx, kept = self.ctx, []
        if self.work.smaller:
            return self._fitting(layouts)
        if not any(layout.one_process for layout in layouts):
            return list(layouts)
        is_exclusive = ctx.gather(devices.is_exclusive(ctx.device))
        for layout in layouts:
            if layout.one_process and any(is_exclusive[1 : layout.ranks]):
                self._leave_out(
                    layout,
                    "it needs another rank's GPU, which is in exclusive-process mode."
                    " With `ranks: 1` it can run",
                )
            else:
                kept.append(layout)
        return kept

    def check(self, layouts: Sequence[Layout]) -> list[Layout]:
        """The layouts that pass their own checks, and whose own controls are all caught."""
        self.ctx.progress(f"{self.work.name}: checks")
        passed = []
        for layout in layouts:
            group, labels = self._build(layout, layout.build_checked), self._labels(layout)
            try:
                caught = self._settle(layout, group, {}, control=True)
                matches = self._settle(layout, group, labels, control=False)
            except CannotStepShards as reason:
                self._leave_out(layout, str(reason))
            else:
                if not (matches and caught):
                    self._leave_out(layout, MISSED_CONTROL if matches else "it failed a check")
                elif not layout.only_checked:
                    passed.append(layout)
            del group
            self._free_memory()
        return passed

    def account_and_time(self, layouts: Sequence[Layout], baselines: Baselines) -> None:
        budget_bytes = large.memory_budget(self.ctx)
        self.largest_peak = baselines.record_peaks()
        ready: list[_Ready] = []
        for layout in layouts:
            # Three more peaks: the baselines, the next layout, and the step that is running.
            needed = sum(each.resident_bytes for each in ready) + 3 * self.largest_peak
            if ready and needed > budget_bytes:
                self._time(ready, baselines)
                ready.clear()
                self._free_memory()
            ready += self._prepare(layout)
        if ready or not self.measurements:
            self._time(ready, baselines)
        ready.clear()
        self._free_memory()
        if self.measurements > 1:
            self.ctx.finding(
                f"The strategies for {self.work.name} do not fit in memory together, so they were "
                f"timed in {self.measurements} groups. Compare their speed-ups, not their times."
            )

    def time_one_by_one(self, layouts: Sequence[Layout]) -> None:
        """A large model is in memory once, so its layouts cannot take turns."""
        first = None
        for layout in layouts:
            for ready in self._prepare(layout):
                labels = self._labels(layout)
                timings = self.ctx.time({(layout, name): s for name, s in ready.steps.items()})
                samples = self.work.samples
                layout.record(Timed(ready.group, layout, labels, timings, samples, True, first))
                first = first or (labels, timings.samples[layout, STEP])
                self.measurements += 1
                self._note(layout, "timed", group=self.measurements)
                del ready
            self._free_memory()

    def _fitting(self, layouts: Sequence[Layout]) -> list[Layout]:
        budget, kept = large.memory_budget(self.ctx), []
        whole = large.why_not(large.state_bytes(self.work), budget, is_sharded=False)
        self.ctx.omit(f"{ONE_DEVICE} for {self.work.name}", str(whole))
        for layout in layouts:
            is_sharded = layout.build_checked is not None
            if reason := large.why_not(layout.state_bytes, budget, is_sharded=is_sharded):
                self._leave_out(layout, reason)
            else:
                kept.append(layout)
        return kept

    def _prepare(self, layout: Layout) -> list[_Ready]:
        """Check a layout's memory and traffic. Gives no item if it may not be timed."""
        group, labels = self._build(layout), self._labels(layout)
        self.ctx.progress(f"{self.work.name}: {self._title(layout)}")
        group.own(_warm_up)
        state_matches = check_state(group, labels)
        traffic_matches = check_traffic(group, labels)
        peak = record_peak(group, labels)
        self.largest_peak = max(self.largest_peak, peak)
        if layout.account:
            layout.account(group, labels)
        if not (state_matches and traffic_matches):
            self._leave_out(layout, "it does not match theory")
            return []
        if reason := ranks.too_few_cores(self.ctx, group.size):
            self.ctx.omit(f"scaling at {group.size} ranks", reason)
            self._note(layout, "too few cores")
            return []
        silent = self._silent_group(group.size)
        steps = group.variants(lambda strategy: strategy.timed_steps(silent))
        held = max(size or peak for size in group.gather(lambda strategy: strategy.held_bytes()))
        copies = min(len(steps), 2)  # a further step may have weights of its own
        return [_Ready(layout, group, steps, copies * held)]

    def _time(self, ready: Sequence[_Ready], baselines: Baselines) -> None:
        self.ctx.progress(f"{self.work.name}: timing")
        needed = dict.fromkeys([*baselines.listed, *(each.layout.baseline for each in ready)])
        variants: dict[Any, Variant] = {each: baselines.variant(each) for each in needed}
        for each in ready:
            variants |= {(each.layout, name): step for name, step in each.steps.items()}
        budget_s = BUDGET_S[self.ctx.preset] * max(1, len(variants) / VARIANTS_PER_BUDGET)
        timings = self.ctx.time(variants, budget_s)
        self.measurements += 1
        if self.measurements == 1:
            baselines.record_steps(timings, self.work.samples)
        for each in ready:
            layout = each.layout
            layout.record(
                Timed(each.group, layout, self._labels(layout), timings, self.work.samples)
            )
            self._note(layout, "timed", group=self.measurements)

    def _settle(
        self,
        layout: Layout,
        group: RankGroup[ParallelStrategy],
        labels: dict[str, Any],
        *,
        control: bool,
    ) -> bool:
        before = len(self.ctx.found["checks"])
        method = "controls" if control else "checks"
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

        passed = group.check(compare, labels, control=control)
        if refused := self.ctx.gather(refusals)[0]:
            raise CannotStepShards(refused[0])
        made = self.ctx.found["checks"][before:]
        if not made:
            raise RigError(f"{layout.name}: its {method}() gave nothing, so it cannot be trusted.")
        del self.ctx.found["checks"][before:]
        recorded = set(map(row_key, self.ctx.found["checks"]))
        for check in made:
            if not (check["labels"] and check["passed"]):
                check["labels"] = self._labels(layout) | check["labels"]
            # Layouts often share a control, which is listed once as long as each one catches it.
            if not (control and check["passed"] and row_key(check) in recorded):
                self.ctx.found["checks"].append(check)
        return passed

    def _build(self, layout: Layout, build: Build | None = None) -> RankGroup[ParallelStrategy]:
        if self._processes(layout) > self.ctx.world_size:
            raise RigError(
                f"{layout.name} needs {layout.ranks} ranks, and this job has "
                f"{self.ctx.world_size}. Raise `ranks` in its entry."
            )
        return RankGroup(self.ctx, self._processes(layout), build or layout.build)

    def _silent_group(self, size: int) -> ProcessGroup | None:
        try:
            return ranks.subgroup(size, silent=True)
        except MissingInTorch as missing:
            self.ctx.omit("the wait on communication", str(missing))
            return None

    def _processes(self, layout: Layout) -> int:
        return 1 if layout.one_process else layout.ranks or self.ctx.world_size

    def _labels(self, layout: Layout) -> dict[str, Any]:
        named = {"model": self.work.name, "strategy": layout.name} | layout.labels
        if self.work.smaller:
            named["checked_with"] = self.work.checked_with
        return named | {"ranks": layout.ranks or self.ctx.world_size}

    def _title(self, layout: Layout) -> str:
        labels = layout.labels | {"ranks": self._labels(layout)["ranks"]}
        details = [f"{name}={value}" for name, value in labels.items() if name != "model"]
        return f"{layout.name} ({', '.join(details)})"

    def _leave_out(self, layout: Layout, reason: str) -> None:
        if not layout.only_checked:
            self.ctx.omit(f"the time of {self._title(layout)} for {self.work.name}", reason)
            self._note(layout, reason)

    def _note(self, layout: Layout, outcome: str, group: int | None = None) -> None:
        self.ctx.table(OUTCOMES, [self._labels(layout) | {"outcome": outcome, "group": group}])

    def _free_memory(self) -> None:
        gc.collect()  # hooks tie a wrapped model into cycles
        devices.release_cache(self.ctx.device)


def _warm_up(strategy: ParallelStrategy) -> None:
    for _ in range(WARM_UP_STEPS):
        strategy.step()
