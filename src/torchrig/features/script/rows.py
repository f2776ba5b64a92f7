"""Records what was measured of each command: its rows, its tables and its findings."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from torchrig.core import metrics
from torchrig.core.errors import listed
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
from torchrig.core.record import Row, set_warning, warn
from torchrig.features.profiler.uncounted import notable, warn_of_uncounted
from torchrig.features.script import first_loss
from torchrig.features.script.advice import advice
from torchrig.features.script.names import DATA, PHASES, WARM_UP, WARM_UP_STEPS
from torchrig.features.script.step_work import StepWork
from torchrig.features.script.steps import ScriptRun
from torchrig.features.script.turns import Measured, ratios
from torchrig.features.training.mfu import MfuPeaks, mark_peak
from torchrig.worker.context import Context

DATA_WAIT = Metric("data_wait", "s", "lower")
PHASE_TIME = Metric("phase_time", "s", "lower")
OfStep = Callable[[ScriptRun, int], float]


def record_commands(
    ctx: Context,
    all_measured: Sequence[Measured],
    samples: int | None,
    tokens_per_sample: float | None,
) -> None:
    peaks, recorders = MfuPeaks(ctx), []
    for measured in all_measured:
        work = StepWork.of(measured.first.reports, samples, tokens_per_sample)
        recorders.append(recorder := _Recorder(ctx, measured, work))
        recorder.record_times()
        recorder.record_work(peaks)
        recorder.record_tables()
        recorder.record_findings()
    for recorder in recorders[1:]:
        recorder.record_ratio(recorders[0])


class _Recorder:
    def __init__(self, ctx: Context, measured: Measured, work: StepWork | None) -> None:
        self.ctx, self.measured, self.work = ctx, measured, work
        self.name, self.runs, self.first = measured.command.name, measured.runs, measured.runs[0]

    def record_times(self) -> None:
        self._row(TIME, [run.samples(run.times.__getitem__) for run in self.runs])
        for phase in PHASES:
            if phase != DATA or self.first.has_loader:
                self._row(PHASE_TIME, [r.phase_samples([phase]) for r in self.runs], phase=phase)
        if self.first.has_loader:
            self._row(DATA_WAIT, [run.phase_samples([DATA]) for run in self.runs])
        else:
            reason = "it uses no torch DataLoader, so making its batches counts as `rest`"
            self.ctx.omit(f"data_wait of {self.name}", reason)
        if peaks := [report["peak_bytes"] for report in self.first.reports if report["peak_bytes"]]:
            self.ctx.record(PEAK_MEMORY, max(peaks), command=self.name)

    def record_work(self, peaks: MfuPeaks) -> None:
        ctx, work = self.ctx, self.work
        if work is None:
            reason = f"they are counted after the timed steps, and {self.measured.first.error}"
            ctx.omit(f"the throughput and FLOPs of {self.name}", reason)
            return
        if work.has_samples:
            self._rate(THROUGHPUT, work.samples)
        if work.has_tokens:
            self._rate(TOKENS_PER_S, work.tokens)
        flops = round(self._mean(work.flops))
        executed = round(self._mean(lambda run, index: work.flops(run, index, "executed_flops")))
        rows = [
            ctx.record(FLOPS_PER_STEP, flops, command=self.name),
            ctx.record(EXECUTED_FLOPS_PER_STEP, executed, command=self.name),
        ]
        # A CPU's peak is measured on one of the job's ranks, whose cores the script's ranks share.
        devices = ctx.world_size if ctx.device.type == "cpu" else len(self.first.reports)
        peak = peaks.of_dtype(work.dtype)
        rows.append(self._rate(GFLOPS, work.flops, 1e-9 / devices))
        rows.append(self._rate(MFU, work.flops, 100e-9 / devices / peak["value"]))
        mark_peak(rows[-1], peak)
        uncounted_s = self.first.reports[0]["uncounted_s"]
        shares = notable({name: each / self.first.step_s for name, each in uncounted_s.items()})
        warn_of_uncounted(ctx, self.name, shares, rows)

    def record_ratio(self, baseline: "_Recorder") -> None:
        by_round = [[ratio] for ratio in ratios(self.measured, baseline.measured)]
        row = self._row(TIME_RATIO, by_round, baseline=baseline.name)
        warn(row, baseline._busy)
        row["verdict"] = metrics.verdict(row)
        dtypes = [each.work.dtype for each in (self, baseline) if each.work]
        caveats = [first_loss.caveat(self.measured, baseline.measured, dtypes)]
        own, theirs = self._samples_per_step, baseline._samples_per_step
        if own and theirs and abs(own / theirs - 1) > 0.01:
            text = f"its step has {own:,.0f} samples, and that of {baseline.name} has {theirs:,.0f}"
            caveats.append((f"{text}, so compare their throughput", True))
        for text, is_alarm in filter(None, caveats):
            warn(row, text)
            self._finding(text, is_alarm)

    def record_tables(self) -> None:
        command, report = self.measured.command, self.first.reports[0]
        facts: dict[str, Any] = {"command": self.name, "runs": command.run}
        if command.commit:
            facts["commit"] = self.ctx.checkouts[command.commit]["commit"]
        facts |= {"torch": report["torch"], "python": report["python"]}
        if self.work:
            facts["dtype"] = self.work.dtype
        facts |= {"ranks": len(self.first.reports), "threads": report["threads"]}
        facts |= {"processes": len(self.runs), "first_loss": first_loss.of_run(self.first)}
        if self.work:
            facts["micro_batches"] = self.work.counted[0]["micro_batches"]
            facts["samples"] = self._samples_per_step
        self.ctx.table("Commands", [facts])
        by_kind = {WARM_UP: [report["warm_up_s"] / WARM_UP_STEPS] * WARM_UP_STEPS}
        for time, kind in zip(self.first.times, self.first.kinds, strict=True):
            by_kind.setdefault(kind, []).append(time)
        for kind, times in by_kind.items():
            if kind == WARM_UP and report["warm_up_compilations"]:
                kind = f"{WARM_UP} with compilation"
            line = {"kind": kind, "steps": len(times), "mean_s": fmean(times)}
            self.ctx.table("Kinds of steps", [{"command": self.name} | line])
        for rank in range(len(self.first.reports)) if len(self.first.reports) > 1 else ():
            line = {f"{phase}_s": each for phase, each in self.first.phase_medians(rank).items()}
            self.ctx.table("Phases by rank", [{"command": self.name, "rank": rank} | line])

    def record_findings(self) -> None:
        for text, is_alarm in advice(self.first):
            self._finding(text, is_alarm)
        for note in self.work.notes(self.first) if self.work else ():
            self._finding(note)
        if written := self.measured.first.written:
            self._finding(f"what it wrote was set aside and then discarded: {listed(written)}")
        for denial in self.measured.first.denials:
            self._finding(denial.replace("The", "the", 1).removesuffix("."), True)
        if self.measured.first.guard == "off":
            self._finding("the guard was switched off, so its writes were real")

    @property
    def _busy(self) -> str | None:
        return next((run.busy for run in self.runs if run.busy), None)

    @property
    def _samples_per_step(self) -> float | None:
        return self._mean(self.work.samples) if self.work and self.work.has_samples else None

    def _mean(self, of_step: OfStep) -> float:
        return fmean(of_step(self.first, index) for index in self.first.ordinary)

    def _finding(self, text: str, is_alarm: bool = False) -> None:
        self.ctx.finding(f"{self.name}: {text}.", alarm=is_alarm)

    def _rate(self, metric: Metric, of_step: OfStep, factor: float = 1.0) -> Row:
        def rates(run: ScriptRun) -> list[float]:
            amounts = run.samples(lambda index: factor * of_step(run, index))
            return [a / s for a, s in zip(amounts, run.samples(run.times.__getitem__), strict=True)]

        return self._row(metric, [rates(run) for run in self.runs])

    def _row(self, metric: Metric, by_process: list[list[float]], **labels: Any) -> Row:
        """The interval of several processes is over their medians."""
        samples = [float(f"{sample:.7g}") for each in by_process for sample in each]
        row = self.ctx.record(metric, samples=samples, command=self.name, **labels)
        if len(by_process) > 1:
            row["runs"] = [len(each) for each in by_process]
            row.update(metrics.summarize(samples, row["runs"], discrete=False))
        set_warning(row, self._busy)
        return row
