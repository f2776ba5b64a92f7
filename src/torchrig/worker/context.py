"""`ctx`, through which an experiment checks, times and records its results."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torchrig.core import metrics, stats
from torchrig.core.errors import RigError
from torchrig.core.files import plain
from torchrig.core.metrics import COMPILE_TIME, RECOMPILATIONS, TIME, TIME_RATIO, Metric
from torchrig.core.record import Check, Record, Row, blank, free_name, warn
from torchrig.core.spec import PROGRESS
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.flop_counter import count_flops
from torchrig.models.workload import Sizes, Workload
from torchrig.worker import verdicts
from torchrig.worker.contention_monitor import WAIT_S, ContentionMonitor
from torchrig.worker.rendezvous import Rendezvous
from torchrig.worker.timing.device_clocks import device_clock
from torchrig.worker.timing.engine import Timings, Variants, measure

BUDGET_S = {"smoke": 0.2, "quick": 1.0, "full": 3.0}
MIN_ROUNDS = {"smoke": 3, "quick": stats.ENOUGH_SAMPLES, "full": 10}


class Skipped(BaseException):
    """Not an Exception, so that an experiment's own handlers let it through."""


@dataclass
class Context:
    device: torch.device
    out: Path  # a folder for artifacts
    preset: str = "quick"
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    cores: int = 1  # that this host's ranks share
    oversubscribed: bool = False  # more CPU ranks than cores, so times say nothing of scaling
    cpu_group: dist.ProcessGroup | None = None  # all ranks, for CPU tensors and Python objects
    found: Record = field(default_factory=lambda: blank(""))
    _timed: int = 0  # gives each measurement an order of its own
    rendezvous: Rendezvous | None = None  # None on a single rank
    contention: ContentionMonitor | None = None
    _busy: str | None = None  # the last measurement's warning, for rows that are derived from it
    configured: frozenset[str] = frozenset()  # the parameters that the config itself gives
    extends_curve: bool = False  # an earlier launch of this job has measured fewer ranks
    peak_tflops: Mapping[str, float] = field(default_factory=dict)  # the config's, by dtype
    hosts: Sequence[str] = ("localhost",)  # that the ranks run on, in equal shares
    ends_at: float = math.inf  # the time.time() at which timeout_s ends the job
    checkouts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by commit's name
    model_options: dict[str, Any] = field(default_factory=dict)  # the entry's, for catalog.load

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
            if number is None and math.isinf(value):
                row["non_finite"] = str(float(value))
        if metrics.is_time_or_rate(row["unit"]) or (row["samples"] and row["unit"] in ("x", "%")):
            warn(row, self._busy)
            if self.contention and not self._busy:
                warn(row, self.contention.since_last_asked())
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
        """Promise that `error` is at most `tolerance`. A control promises that it is not.

        Every rank makes the check, with the same name and labels, and gets the worst rank's
        verdict. A check that only some ranks make lists them in `on_ranks`.
        """
        check = verdicts.make(name, error, tolerance, control, labels, self.rank_if_several)
        return self.settle([check], point=verdicts.describe(check), on_ranks=on_ranks)

    def settle(
        self, checks: list[Check], *, point: str, on_ranks: Iterable[int] | None = None
    ) -> bool:
        """Record the worst rank's version of each check, and say whether all of them passed.

        The ranks meet at `point`, and each may bring other checks, or none.
        """
        checks_by_rank = self._exchange(f"the check {point}", checks, on_ranks)
        settled = verdicts.worst_of_each(chain.from_iterable(checks_by_rank))
        self.found["checks"] += settled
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
        variant, baseline = (free_name(name, labels, "timed") for name in ("variant", "baseline"))
        for name in variants:
            own = labels | {variant: name}
            self.record_time(timings, name, **own)
            if name != first:
                self.record_ratio(timings, name, first, **own, **{baseline: first})
        return timings

    def time(
        self,
        variants: Variants,
        budget_s: float | None = None,
        *,
        cold: bool = False,
        min_rounds: int | None = None,
    ) -> Timings:
        """`measure` without the rows, for experiments that label their own."""
        group = self.cpu_group if self.world_size > 1 else None
        self._timed += 1
        once = partial(
            measure,
            variants,
            BUDGET_S[self.preset] if budget_s is None else budget_s,
            seed=self.seed + self._timed,
            min_rounds=min_rounds or MIN_ROUNDS[self.preset],
            clock=device_clock(self.device, cold=cold, group=group),
        )
        with self._all_ranks_timing():
            if self.contention is None:
                return once()
            timings, self._busy = self.contention.undisturbed(
                once, self.gather, WAIT_S[self.preset]
            )
        return replace(timings, busy=self._busy)

    def record_time(self, timings: Timings, key: Hashable, /, **labels: Any) -> Row:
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
        """`work` is what one call does, in `unit` times seconds."""
        rates = [work / time for time in timings.samples[key]]
        return self._add_timed(metric, unit, rates, timings, key, labels)

    def record_ratio(
        self, timings: Timings, key: Hashable, over: Hashable, /, **labels: Any
    ) -> Row:
        """The paired ratio of two times, with its verdict."""
        pairs = zip(timings.samples[key], timings.samples[over], strict=True)
        row = self._add_timed(TIME_RATIO, "", [a / b for a, b in pairs], timings, key, labels)
        row["verdict"] = metrics.verdict(row)
        return row

    def peak_memory(self, call: Callable[[], object]) -> int | None:
        """The most bytes of tensors that `call` holds at once, above what was held before it.

        None where the device does not tell.
        """
        return devices.extra_peak_bytes(self.device, call)

    def flops(self, call: Callable[[], object]) -> int:
        """The FLOPs of the matmuls, convolutions and attention in `call`, without recomputation."""
        return count_flops(call)

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add to a table of facts that are not single numbers, such as shapes."""
        self.found["tables"].setdefault(name, []).extend(plain(rows))

    def models(
        self, model: str | Sequence[str], sizes: Sizes | None = None, *, optimizer: Any = None
    ) -> Iterator[Workload]:
        """Build each model on the CPU in turn, with its batch, and list it in the record.

        This applies the entry's `weights`, `batch`, `input_shape`, `samples`, `tokens_per_sample`
        and `model_args`. `sizes` gives a built-in model's batch where the entry does not.
        """
        options: dict[str, Any] = self.model_options | {"seed": self.seed, "optimizer": optimizer}
        for work in catalog.load_each(model, sizes or Sizes(), **options):
            self.model(work)
            yield work

    def model(self, work: Workload) -> None:
        """List a model in the table of models, and say what is unknown or unusual in its batch."""
        if work.name not in [line.get("model") for line in self.found["tables"].get("Models", [])]:
            self.table("Models", [work.describe()])
            for note in work.batch_notes():
                self.finding(note)

    def finding(self, text: str, *, alarm: bool = False) -> None:
        """Say something learned about the platform or the model. It does not fail the run."""
        self.found["findings"].append({"text": str(text), "alarm": alarm})

    def omit(self, what: str, reason: str) -> None:
        """Say that one part cannot run here, and go on with the rest."""
        self.found["omitted"].append({"what": str(what), "reason": str(reason)})

    def skip(self, reason: str) -> NoReturn:
        """End the experiment as skipped."""
        raise Skipped(str(reason))

    def progress(self, text: str) -> None:
        if self.rank == 0:
            print(f"{PROGRESS}{text}", flush=True)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        if self.world_size == 1:
            return [value]
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    @property
    def rank_if_several(self) -> int | None:
        return self.rank if self.world_size > 1 else None

    def _record_compiling(self, timings: Timings, key: Hashable, labels: dict[str, Any]) -> None:
        """Record XLA's compile time, unless the graph was compiled before this measurement."""
        if seconds := timings.compile_s[key]:
            self.record(COMPILE_TIME, seconds, **labels)
        self.record(RECOMPILATIONS, timings.recompilations[key], **labels)
        for warning in timings.warnings[key]:
            if "XLA" in warning:
                named = ", ".join(f"{name}={value}" for name, value in labels.items())
                self.finding(f"{named}: {warning}.", alarm=True)

    def _add_row(self, metric: str | Metric, unit: str, labels: Mapping[str, Any]) -> Row:
        if isinstance(metric, Metric):
            stored = self.found["metrics"].setdefault(metric.name, metric.stored())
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
        self.found["rows"].append(row)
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
        """Samples keep seven digits: no clock is better, and it halves a record's size."""
        row = self._add_samples(metric, unit, (float(f"{x:.7g}") for x in samples), labels)
        warn(row, timings.busy)
        if tf32 := timings.tf32.get(key):
            row["tf32"] = tf32
        return row

    def _add_samples(
        self, metric: str | Metric, unit: str, samples: Iterable[float], labels: Mapping[str, Any]
    ) -> Row:
        kept = [float(sample) for sample in samples]
        if not kept or not all(map(math.isfinite, kept)):
            raise ValueError(f"ctx.record({metric!r}) needs finite samples, at least one")
        row = self._add_row(metric, unit, labels)
        row["samples"] = kept
        discrete = isinstance(metric, Metric) and metric.discrete
        row.update(metrics.summarize(kept, None, discrete=discrete))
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
