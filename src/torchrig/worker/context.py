"""`ctx`, through which an experiment checks, times and records its results."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torchrig.core import metrics, stats
from torchrig.core.errors import RigError, describe_error
from torchrig.core.files import plain
from torchrig.core.formatting import label_text
from torchrig.core.metrics import COMPILE_TIME, RECOMPILATIONS, SPEEDUP, TIME, TIME_RATIO, Metric
from torchrig.core.record import Check, Record, Row, blank, free_name, warn
from torchrig.core.spec import PROGRESS
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.flop_counter import count_flops
from torchrig.models.workload import Sizes, Workload
from torchrig.worker import verdicts
from torchrig.worker.contention_monitor import WAIT_S, ContentionMonitor, Result
from torchrig.worker.failures import Failures
from torchrig.worker.rendezvous import Rendezvous
from torchrig.worker.timing.device_clocks import device_clock
from torchrig.worker.timing.engine import Timings, Variants, measure

# The default seconds and the fewest rounds of one measurement, by preset.
BUDGET_S = {"smoke": 0.2, "quick": 1.0, "full": 3.0}
MIN_ROUNDS = {"smoke": 3, "quick": stats.ENOUGH_SAMPLES, "full": 10}


class Skipped(BaseException):
    """Raised by `ctx.skip`. It is no Exception, so an experiment's handlers let it through."""


@dataclass
class Context:
    """One rank's view of its job. The worker passes it to an experiment's `run`."""

    device: torch.device
    out: Path  # a folder for artifacts
    preset: str = "quick"
    seed: int = 0

    # Where this rank stands among the others.
    rank: int = 0
    world_size: int = 1
    hosts: Sequence[str] = ("localhost",)  # the ranks are spread evenly over these
    cores: int = 1  # shared by all the ranks on this host
    oversubscribed: bool = False  # more CPU ranks than cores, so times say nothing of scaling
    cpu_group: dist.ProcessGroup | None = None  # all ranks, for CPU tensors and Python objects
    stands_in: bool = False  # these are CPU ranks in place of missing GPUs
    extends_curve: bool = False  # an earlier launch of this job has measured fewer ranks

    # What the config says beyond the experiment's parameters.
    configured: frozenset[str] = frozenset()  # the parameters that do not have their defaults
    model_options: dict[str, Any] = field(default_factory=dict)  # keywords of catalog.load
    peak_tflops: Mapping[str, float] = field(default_factory=dict)  # by dtype
    checkouts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by commit's name
    is_swept: bool = False  # the job is one point of a sweep
    ends_at: float = math.inf  # the time.time() at which timeout_s ends the job

    # The worker's own state.
    partial_record: Record = field(default_factory=lambda: blank(""))  # only this rank's part
    rendezvous: Rendezvous | None = None  # None on a single rank
    contention: ContentionMonitor | None = None
    _measurements: int = 0  # the count so far, which gives each measurement its own random seed
    _busy_warning: str | None = None  # of the last measurement, for rows that are derived from it

    def record(
        self,
        metric: str | Metric,
        value: Any = None,
        /,
        unit: str = "",
        *,
        samples: Iterable[float] | None = None,
        **labels: Any,
    ) -> Row:
        """Add a number. Given `samples` instead, add their median and its 95% interval."""
        if value is None and samples is None:
            value = labels.pop("value", None)
        if (value is None) == (samples is None):
            raise TypeError(f"ctx.record({metric!r}) takes a value or samples, one of the two")
        if samples is not None:
            row = self._add_samples(metric, unit, samples, labels)
        else:
            number = plain(value)
            if not isinstance(number, int | float | None):
                raise TypeError(f"ctx.record({metric!r}) needs one number, not {value!r:.60}")
            row = self._add_row(metric, unit, labels)
            row["value"] = number
            if number is None and math.isinf(value):  # `plain` turns NaN and infinity into None
                row["non_finite"] = str(float(value))
        self._warn_if_busy(row)
        return row

    def check(
        self,
        name: str,
        error: Any,
        tolerance: float,
        *,
        control: bool = False,
        on_ranks: Iterable[int] | None = None,
        **labels: Any,
    ) -> bool:
        """Record a check, and return whether it passed. One that does not pass fails the job.

        A check passes if `error` is at most `tolerance`, and a control passes if it is not.

        Every rank makes the check, with the same name and labels, and gets the worst rank's
        verdict. A check that only some ranks make lists them in `on_ranks`.
        """
        check = verdicts.make(name, error, tolerance, control, labels, self.rank_if_several)
        return self.settle([check], point=verdicts.describe(check), on_ranks=on_ranks)

    def settle(
        self, checks: list[Check], *, point: str, on_ranks: Iterable[int] | None = None
    ) -> bool:
        """Record the worst rank's version of each check, and say whether all of them passed.

        `point` names the place where the ranks wait for each other, and must be the same on all of
        them. Their `checks` may differ, or be empty.
        """
        checks_by_rank = self._exchange(f"the check {point}", checks, on_ranks)
        settled = verdicts.worst_of_each(chain.from_iterable(checks_by_rank))
        self.partial_record["checks"] += settled
        return all(check["passed"] for check in settled)

    def measure(
        self,
        variants: Variants,
        budget_s: float | None = None,
        *,
        cold: bool = False,
        **labels: Any,
    ) -> Timings:
        """Time the variants, and record each one's time and its ratio to the first.

        Every rank must call this with the same names. A time is the slowest rank's.
        """
        timings = self.time(variants, budget_s, cold=cold)
        first = next(iter(variants))
        variant_label = free_name("variant", labels, "timed")
        baseline_label = free_name("baseline", labels, "timed")
        for name in variants:
            time_labels = labels | {variant_label: name}
            self.record_time(timings, name, **time_labels)
            if name != first:
                ratio_labels = time_labels | {baseline_label: first}
                self.record_ratio(timings, name, first, **ratio_labels)
        return timings

    def time(
        self,
        variants: Variants,
        budget_s: float | None = None,
        *,
        cold: bool = False,
        min_rounds: int | None = None,
    ) -> Timings:
        """Time the variants as `measure` does, and leave it to the caller to record rows."""
        group = self.cpu_group if self.world_size > 1 else None
        self._measurements += 1
        measure_once = partial(
            measure,
            variants,
            BUDGET_S[self.preset] if budget_s is None else budget_s,
            seed=self.seed + self._measurements,
            min_rounds=min_rounds or MIN_ROUNDS[self.preset],
            clock=device_clock(self.device, cold=cold, group=group),
        )
        timings = self.undisturbed(measure_once)
        return replace(timings, busy=self._busy_warning)

    def undisturbed(self, timed_work: Callable[[], Result]) -> Result:
        """Run work that times itself, and run it again after a wait if the machine was busy.

        If it stays busy, the times that are recorded next are marked. Every rank must call this.
        """
        with self._all_ranks_timing():
            if self.contention is None:
                return timed_work()
            result, self._busy_warning = self.contention.undisturbed(
                timed_work, self.gather, WAIT_S[self.preset]
            )
        return result

    def record_time(self, timings: Timings, key: Hashable, /, **labels: Any) -> Row:
        """Record the time of one call of the variant `key`."""
        row = self._add_timed(TIME, "", timings.samples[key], timings, key, labels)
        row["calls_per_sample"] = timings.calls_per_block[key]
        for warning in timings.warnings[key]:
            warn(row, warning)
        if timings.device_state:
            row["device_state"] = timings.device_state
        if self.device.type == "xla":
            self._record_compiling(timings, key, labels)
        return row

    def record_rate(
        self,
        metric: str | Metric,
        work: float,
        unit: str,
        timings: Timings,
        key: Hashable,
        /,
        **labels: Any,
    ) -> Row:
        """Record `work` per second for the variant `key`, where one call does that much work."""
        rates = [work / time for time in timings.samples[key]]
        return self._add_timed(metric, unit, rates, timings, key, labels)

    def record_ratio(
        self, timings: Timings, key: Hashable, over: Hashable, /, **labels: Any
    ) -> Row:
        """Record the time of `key` divided by that of `over`, round by round, with a verdict."""
        pairs = zip(timings.samples[key], timings.samples[over], strict=True)
        ratios = [time / baseline_time for time, baseline_time in pairs]
        row = self._add_timed(TIME_RATIO, "", ratios, timings, key, labels)
        row["verdict"] = metrics.verdict(row)
        return row

    def peak_memory(self, call: Callable[[], object]) -> int | None:
        """Return the most bytes of tensors that `call` holds at once, above what was held before.

        The result is None on a device that does not report its memory.
        """
        return devices.extra_peak_bytes(self.device, call)

    def flops(self, call: Callable[[], object]) -> int:
        """Count the FLOPs of `call`'s matmuls, convolutions and attention, less recomputation."""
        return count_flops(call)

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add to a table of facts that are not single numbers, such as shapes."""
        self.partial_record["tables"].setdefault(name, []).extend(plain(rows))

    def models(
        self, model: str | Sequence[str], sizes: Sizes | None = None, *, optimizer: Any = None
    ) -> Iterator[Workload]:
        """Build each model on the CPU in turn, with its batch, and list it in the record.

        This applies the entry's `weights`, `batch`, `input_shape`, `samples`, `tokens_per_sample`
        and `model_args`. `sizes` gives a built-in model's batch where the entry does not.
        """
        options: dict[str, Any] = self.model_options | {"seed": self.seed, "optimizer": optimizer}

        def load(name: str, *args: Any, **kwargs: Any) -> Workload | None:
            with self.failures.of_model(name):
                return catalog.load(name, *args, **kwargs)
            return None

        for work in self.loaded_models(model, sizes or Sizes(), load, **options):
            self.model(work)
            yield work

    def loaded_models(
        self,
        models: str | Sequence[str],
        sizes: Sizes,
        load: Callable[..., Workload | None],
        **options: Any,
    ) -> Iterator[Workload]:
        """Yield the models that `load` gives. It gives None for a model that fails.

        Afterwards, `end_if_models_failed` may end the job.
        """
        asked_models = self.failures.asked_models
        loaded_names = set()
        for name, work in catalog.load_each(models, sizes, load, **options):
            asked_models.append(name)
            if work is not None:
                loaded_names.add(name)
                yield work
        self.end_if_models_failed(loaded_names)

    def end_if_models_failed(self, good_models: set[str]) -> None:
        """End the job with a model's error, if none of the job's subjects is in `good_models`.

        The subjects are the user's own models, or the built-in ones if the job has no others. On
        CPU ranks that stand in for GPUs, the experiment is skipped instead.
        """
        error = self.failures.error_that_ends_the_job(good_models)
        if error and self.stands_in:
            self.skip(f"The model does not run on CPU ranks ({describe_error(error)}).")
        if error:
            raise error

    @cached_property
    def failures(self) -> Failures:
        is_only_rank = self.world_size == 1
        return Failures(self.device, self.partial_record, self.gather, is_only_rank, self.stands_in)

    def model(self, work: Workload) -> None:
        """List a model in the table of models, and say what is unknown or unusual in its batch."""
        listed = [line.get("model") for line in self.partial_record["tables"].get("Models", [])]
        if work.name in listed:
            return
        self.table("Models", [work.describe()])
        for note in work.batch_notes():
            self.finding(note)
        for part in work.left_out:
            self.finding(f"Incomplete: {work.name}: {part}.", alarm=True)
        if work.left_out:
            # This check always fails, so that a model with an incomplete step fails the job.
            self.check(
                "the script's whole step is taken",
                error=len(work.left_out),
                tolerance=0,
                on_ranks=[self.rank],
                model=work.name,
            )

    def finding(self, text: str, *, alarm: bool = False) -> None:
        """Say something learned about the platform or the model. It does not fail the run."""
        self.partial_record["findings"].append({"text": str(text), "alarm": alarm})

    def omit(self, what: str, reason: str) -> None:
        """Say that one part cannot run here, and go on with the rest."""
        self.partial_record["omitted"].append({"what": str(what), "reason": str(reason)})

    def skip(self, reason: str) -> NoReturn:
        """End the experiment as skipped."""
        raise Skipped(str(reason))

    def progress(self, text: str) -> None:
        if self.rank == 0:
            print(f"{PROGRESS}{text}", flush=True)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in the order of the ranks. Every rank must call this."""
        if self.world_size == 1:
            return [value]
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    @property
    def rank_if_several(self) -> int | None:
        return self.rank if self.world_size > 1 else None

    def _warn_if_busy(self, row: Row) -> None:
        """Mark a time, a rate or a ratio of times if other programs were using the machine."""
        has_sampled_ratio = bool(row["samples"]) and row["unit"] in ("x", "%")
        is_timed_ratio = has_sampled_ratio or row["metric"] in (SPEEDUP.name, TIME_RATIO.name)
        if not metrics.is_time_or_rate(row["unit"]) and not is_timed_ratio:
            return
        if self._busy_warning:
            warn(row, self._busy_warning)
        elif self.contention:
            warn(row, self.contention.since_last_asked())

    def _record_compiling(self, timings: Timings, key: Hashable, labels: dict[str, Any]) -> None:
        """Record XLA's compile time, unless the graph was compiled before this measurement."""
        if timings.compile_s[key]:
            self.record(COMPILE_TIME, timings.compile_s[key], **labels)
        self.record(RECOMPILATIONS, timings.recompilations[key], **labels)
        for warning in timings.warnings[key]:
            if "XLA" in warning:
                self.finding(f"{label_text(labels)}: {warning}.", alarm=True)

    def _add_row(self, metric: str | Metric, unit: str, labels: Mapping[str, Any]) -> Row:
        if isinstance(metric, Metric):
            stored = self.partial_record["metrics"].setdefault(metric.name, metric.stored())
            if stored != metric.stored():
                raise RigError(f"The metric {metric.name!r} is declared twice, in two ways.")
            unit = unit or metric.unit
            metric = metric.name
        row: Row = {
            "metric": str(metric),
            "labels": verdicts.scalar_labels(labels),
            "unit": str(unit),
            "value": None,
            "low": None,
            "high": None,
            "samples": [],
        }
        self.partial_record["rows"].append(row)
        return row

    def _add_timed(
        self,
        metric: str | Metric,
        unit: str,
        samples: Iterable[float],
        timings: Timings,
        key: Hashable,
        labels: Mapping[str, Any],
    ) -> Row:
        """Add a row whose samples come from `timings`, with the busy warning and TF32 use there."""
        # No clock is good to more than seven digits, and rounding halves a record's size.
        rounded = [float(f"{sample:.7g}") for sample in samples]
        row = self._add_samples(metric, unit, rounded, labels)
        warn(row, timings.busy)
        tf32 = timings.tf32.get(key)
        if tf32:
            row["tf32"] = tf32
        return row

    def _add_samples(
        self, metric: str | Metric, unit: str, samples: Iterable[float], labels: Mapping[str, Any]
    ) -> Row:
        values = [float(sample) for sample in samples]
        if not values or not all(map(math.isfinite, values)):
            raise ValueError(f"ctx.record({metric!r}) needs finite samples, at least one")
        row = self._add_row(metric, unit, labels)
        row["samples"] = values
        discrete = isinstance(metric, Metric) and metric.discrete
        row.update(metrics.summarize(values, None, discrete=discrete))
        return row

    def _exchange(self, point: str, value: Any, on_ranks: Iterable[int] | None) -> list[Any]:
        """Return the value that each of `on_ranks`, or else every rank, brings to `point`."""
        all_ranks = set(range(self.world_size))
        ranks = all_ranks if on_ranks is None else set(on_ranks)
        if self.rank not in ranks or not ranks <= all_ranks:
            raise RigError(
                f"Rank {self.rank} of {self.world_size} made {point}, whose `on_ranks` is "
                f"{sorted(ranks)}. It must list exactly the ranks that make it."
            )
        if self.rendezvous is None:
            return [value]
        return self.rendezvous.exchange(point, value, ranks)

    @contextmanager
    def _all_ranks_timing(self) -> Iterator[None]:
        """Wait until every rank is ready to time.

        Inside, a check is this rank's alone, since an exchange would be timed too.
        """
        rendezvous = self.rendezvous
        if rendezvous is None:
            yield
            return
        self._exchange("ctx.measure", None, on_ranks=None)
        self.rendezvous = None
        try:
            with rendezvous.paused():
                yield
        finally:
            self.rendezvous = rendezvous
