"""Records what was measured of each command: its rows, its tables and its findings."""

from collections.abc import Callable, Container, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from torchrig.core import metrics
from torchrig.core.errors import RigError, listed
from torchrig.core.metrics import (
    EXECUTED_FLOPS_PER_STEP,
    FLOPS_PER_STEP,
    GFLOPS,
    MFU,
    PEAK_MEMORY,
    THROUGHPUT,
    TIME,
    TIME_RATIO,
    TOKENS_PER_S,
    Metric,
)
from torchrig.core.record import OUT_OF_MEMORY_TABLE, PARTIAL, Row, set_warning, warn
from torchrig.features.profiler.uncounted import notable_shares, warn_of_uncounted
from torchrig.features.script import ratios
from torchrig.features.script.advice import advise
from torchrig.features.script.first_loss import compare_first_losses, first_loss
from torchrig.features.script.rounds import MeasuredCommand
from torchrig.features.script.script_run import ScriptRun
from torchrig.features.script.step_work import StepWork
from torchrig.features.script.steps import DATA, OPTIMIZER, WARM_UP, WARM_UP_STEPS
from torchrig.features.training.mfu import MfuPeaks, mark_peak
from torchrig.hardware import devices
from torchrig.worker.context import Context

DATA_WAIT = Metric("data_wait", "s", "lower")
PHASE_TIME = Metric("phase_time", "s", "lower")
StepAmount = Callable[[ScriptRun, int], float]  # such as the samples in a run's step at an index


def record_commands(
    ctx: Context,
    all_measured: Sequence[MeasuredCommand],
    *,
    baseline: str,
    meant_to_differ: Container[str],
    samples: int | None,
    tokens_per_sample: float | None,
) -> None:
    """Record each command, and its ratio to the command `baseline`, if that was measured."""
    _require_ranks(ctx, all_measured)
    devices.select(ctx.device.type, ctx.device.index or 0)  # the commands have left it by now
    peaks = MfuPeaks(ctx)
    recorders = []
    for measured in all_measured:
        work = StepWork.from_reports(measured.first_outcome.reports, samples, tokens_per_sample)
        recorder = _Recorder(ctx, measured, work)
        recorder.record_times()
        recorder.record_work(peaks)
        recorder.record_tables()
        recorder.record_findings()
        recorders.append(recorder)

    if recorders[0].name != baseline:  # the baseline comes first, unless it ran out of memory
        return
    for recorder in recorders[1:]:
        is_meant_to_differ = recorder.name in meant_to_differ or baseline in meant_to_differ
        recorder.record_ratio(recorders[0], is_meant_to_differ=is_meant_to_differ)


def _require_ranks(ctx: Context, all_measured: Sequence[MeasuredCommand]) -> None:
    """Refuse a point of a sweep that would be labelled with more ranks than any command had."""
    most_ranks = max(len(measured.first_outcome.reports) for measured in all_measured)
    has_every_command = OUT_OF_MEMORY_TABLE not in ctx.partial_record["tables"]
    if ctx.is_swept and has_every_command and most_ranks < ctx.world_size:
        raise RigError(
            f"The job has {ctx.world_size} ranks, and its commands trained on {most_ranks}. "
            "Start them with torchrun, or give their launcher {ranks}."
        )


class _Recorder:
    """Records one command. Its times come from all its runs, and the rest from the first run."""

    def __init__(self, ctx: Context, measured: MeasuredCommand, work: StepWork) -> None:
        self.ctx = ctx
        self.measured = measured
        self.work = work
        self.name = measured.command.name
        self.runs = measured.runs
        self.first_run = measured.runs[0]

    def record_times(self) -> None:
        has_loader = self.first_run.has_loader
        self._record_samples(TIME, [run.time_samples() for run in self.runs])
        updates_by_hand = self.first_run.reports[0]["updates_by_hand"]
        # These phases get no row if the hooks cannot see them. Their time is then in `rest`.
        is_unseen = {DATA: not has_loader, OPTIMIZER: updates_by_hand}
        for phase in self.first_run.phases:
            if not is_unseen.get(phase):
                by_run = [run.phase_samples([phase]) for run in self.runs]
                self._record_samples(PHASE_TIME, by_run, phase=phase)

        if has_loader:
            self._record_samples(DATA_WAIT, [run.phase_samples([DATA]) for run in self.runs])
        else:
            reason = "it uses no torch DataLoader, so making its batches counts as `rest`"
            self.ctx.omit(f"data_wait of {self.name}", reason)

        if updates_by_hand:
            reason = "it updates its weights by hand, which counts as `rest`"
            self.ctx.omit(f"the optimizer's phase of {self.name}", reason)

        peak_bytes = max(report["peak_bytes"] or 0 for report in self.first_run.reports)
        if peak_bytes:
            self.ctx.record(PEAK_MEMORY, peak_bytes, command=self.name)

    def record_work(self, peaks: MfuPeaks) -> None:
        """Record the throughput, the FLOPs and the MFU."""
        ctx = self.ctx
        work = self.work
        if work.has_samples:
            self._record_rate(THROUGHPUT, work.samples)
        if work.has_tokens:
            self._record_rate(TOKENS_PER_S, work.tokens)

        if not work.is_counted:
            error = self.measured.first_outcome.error
            reason = f"they are counted after the timed steps, and {error}"
            ctx.omit(
                f"the FLOPs and MFU of {self.name}",
                self.first_run.reports[0].get("why_uncounted", reason),
            )
            return
        if work.flops_vary_unseen:
            reason = "they differ between steps whose inputs look alike, and only a few are counted"
            ctx.omit(f"the FLOPs and MFU of {self.name}", reason)
            return

        flops = round(self._mean_per_step(work.flops))
        executed_flops = round(self._mean_per_step(work.executed_flops))
        flops_row = ctx.record(FLOPS_PER_STEP, flops, command=self.name)
        executed_row = ctx.record(EXECUTED_FLOPS_PER_STEP, executed_flops, command=self.name)

        # A CPU's peak is measured on one of the job's ranks, whose cores the script's ranks share.
        device_count = ctx.world_size if ctx.device.type == "cpu" else work.device_count
        peak = peaks.of_dtype(work.dtype)
        # Both rates are for one device. The MFU is 100 times its GFLOP/s, over the peak's.
        rate_row = self._record_rate(GFLOPS, work.flops, factor=1e-9 / device_count)
        mfu_row = self._record_rate(MFU, work.flops, factor=100e-9 / device_count / peak["value"])
        mark_peak(mfu_row, peak)

        uncounted_s = self.first_run.reports[0]["uncounted_s"]
        shares = {name: seconds / self.first_run.step_s for name, seconds in uncounted_s.items()}
        rows = [flops_row, executed_row, rate_row, mfu_row]
        warn_of_uncounted(ctx, self.name, notable_shares(shares), rows)

    def record_ratio(self, baseline: "_Recorder", *, is_meant_to_differ: bool) -> None:
        ratio = ratios.compare(self.measured, self.work, baseline.measured, baseline.work)
        by_round = [[value] for value in ratio.by_round]
        row = self._record_samples(TIME_RATIO, by_round, baseline=baseline.name)
        if ratio.per:
            row["per"] = ratio.per
        for warning in (*baseline._doubts, ratio.doubt):
            warn(row, warning)
        row["verdict"] = metrics.verdict(row)
        if ratio.explanation:
            self._add_finding(ratio.explanation, is_alarm=bool(ratio.doubt))

        dtypes = [work.dtype for work in (self.work, baseline.work) if work.is_counted]
        caveat = compare_first_losses(self.measured, baseline.measured, dtypes)
        if caveat and not is_meant_to_differ:
            warn(row, caveat.text)
            remedy = f"If that is intended, list {self.name} in `meant_to_differ`"
            self._add_finding(f"{caveat.text}. {remedy}", is_alarm=caveat.is_alarm)

    def record_tables(self) -> None:
        self.ctx.table("Commands", [self._describe_command()])

        for kind, times in self._times_by_kind().items():
            line = {"command": self.name, "kind": kind, "steps": len(times), "mean_s": fmean(times)}
            self.ctx.table("Kinds of steps", [line])

        rank_count = len(self.first_run.reports)
        if rank_count > 1:
            for rank in range(rank_count):
                medians = self.first_run.phase_medians(rank)
                columns = {
                    f"{phase}_s": seconds
                    for phase, seconds in medians.items()
                    if phase in self.first_run.phases
                }
                self.ctx.table("Phases by rank", [{"command": self.name, "rank": rank, **columns}])

    def record_findings(self) -> None:
        for advice in advise(self.first_run):
            self._add_finding(advice.text, is_alarm=advice.is_alarm)
        if self.first_run.unseen_work:
            remedy = "Raise `steps`, and let the script run for that long"
            self._add_finding(f"{self._too_few_steps}. {remedy}", is_alarm=True)
        for note in self.work.notes(self.first_run):
            self._add_finding(note)

        outcome = self.measured.first_outcome
        if outcome.written:
            files = listed(outcome.written)
            self._add_finding(f"what it wrote was set aside and then discarded: {files}")
        for denial in outcome.denials:
            self._add_finding(denial.replace("The", "the", 1).removesuffix("."), is_alarm=True)
        if outcome.guard == "off":
            self._add_finding("the guard was switched off, so its writes were real")

    def _describe_command(self) -> dict[str, Any]:
        command = self.measured.command
        report = self.first_run.reports[0]
        line: dict[str, Any] = {"command": self.name, "runs": command.run}
        if command.commit:
            line["commit"] = self.ctx.checkouts[command.commit]["commit"]
        line["torch"] = report["torch"]
        line["python"] = report["python"]
        if self.work.is_counted:
            line["dtype"] = self.work.dtype
        line["ranks"] = len(self.first_run.reports)
        if self.work.is_counted and self.work.device_count > line["ranks"]:
            line["devices"] = self.work.device_count
        line["threads"] = report["threads"]
        line["processes"] = len(self.runs)
        line["steps"] = len(self.first_run.sampled_steps)
        line["period"] = self.first_run.period
        line["first_loss"] = first_loss(self.first_run)
        line["micro_batches"] = self.work.counted[0]["micro_batches"]
        line["samples"] = self._samples_per_step
        return line

    def _times_by_kind(self) -> dict[str, list[float]]:
        """Group the first run's step times. The warm-up is timed only as a whole."""
        report = self.first_run.reports[0]
        warm_up = f"{WARM_UP} with compilation" if report["warm_up_compilations"] else WARM_UP
        by_kind = {warm_up: [report["warm_up_s"] / WARM_UP_STEPS] * WARM_UP_STEPS}
        for time, kind in zip(self.first_run.wall_times, self.first_run.kinds, strict=True):
            by_kind.setdefault(kind, []).append(time)
        return by_kind

    @property
    def _doubts(self) -> list[str]:
        """The warnings that every timed row of this command carries."""
        doubts = [run.busy for run in self.runs if run.busy][:1]
        if self.first_run.unseen_work:
            doubts.append(f"{PARTIAL}: {self._too_few_steps}")
        return doubts

    @property
    def _too_few_steps(self) -> str:
        run = self.first_run
        return f"{len(run.times)} steps were too few to show the share of {run.unseen_work}"

    @property
    def _samples_per_step(self) -> float | None:
        if self.work.has_samples:
            return self._mean_per_step(self.work.samples)
        return None

    def _mean_per_step(self, amount: StepAmount) -> float:
        return fmean(amount(self.first_run, index) for index in self.first_run.sampled_steps)

    def _add_finding(self, text: str, *, is_alarm: bool = False) -> None:
        self.ctx.finding(f"{self.name}: {text}.", alarm=is_alarm)

    def _record_rate(self, metric: Metric, amount: StepAmount, factor: float = 1.0) -> Row:
        """Record `factor` times `amount` per second."""

        def rates(run: ScriptRun) -> list[float]:
            amounts = run.samples(lambda index: factor * amount(run, index))
            pairs = zip(amounts, run.time_samples(), strict=True)
            return [step_amount / seconds for step_amount, seconds in pairs]

        return self._record_samples(metric, [rates(run) for run in self.runs])

    def _record_samples(self, metric: Metric, by_run: list[list[float]], **labels: Any) -> Row:
        """Record each run's samples as one row. With several runs, its interval is over them."""
        samples = [float(f"{sample:.7g}") for sample in chain(*by_run)]
        row = self.ctx.record(metric, samples=samples, command=self.name, **labels)
        if len(by_run) > 1:
            row["runs"] = [len(run_samples) for run_samples in by_run]
            row.update(metrics.summarize(samples, row["runs"], discrete=False))
        set_warning(row, None)  # only the doubts about this command's own runs apply
        for warning in self._doubts:
            warn(row, warning)
        return row
