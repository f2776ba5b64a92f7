"""One measured run of the user's own, by which the forecast's compute is scaled."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchrig.core.errors import RigError
from torchrig.core.formatting import amount, label_text
from torchrig.core.metrics import DATASHEET
from torchrig.core.record import Record, doubt
from torchrig.features.forecast.measured_machine import RecordPath, read_records, select_rows

_FLOPS_TOLERANCE = 0.05  # runs whose FLOPs for a sample are this close have the same model
_FULL_PRECISION = ("float32", "tf32")


@dataclass(frozen=True)
class Anchor:
    """One timed training step from a record."""

    name: str
    hardware: str
    ranks: int
    samples: int  # in a step, over all ranks
    seconds: float
    flops: float  # of a step
    peak: str  # the source and dtype of the peak in its MFU, such as "datasheet bfloat16"
    warning: str | None


def find_anchor(path: RecordPath, device: str, flops_per_sample: float, *, is_half: bool) -> Anchor:
    """Return the fastest run of this model on this device, in a `training` or `script` record."""
    usable = []
    reasons = []
    for record in read_records([path]):
        for run in _timed_runs(record):
            reason = _why_unusable(run, device, flops_per_sample, is_half=is_half)
            if reason:
                reasons.append(reason)
            else:
                usable.append(run)

    if not usable:
        no_runs = "it has no finished `training` or `script` run with a throughput"
        reason = reasons[0] if reasons else no_runs
        raise RigError(f"anchor: {path} cannot anchor this forecast: {reason}.")
    return max(usable, key=lambda run: run.samples / run.seconds)


def _why_unusable(
    run: Anchor, device: str, flops_per_sample: float, *, is_half: bool
) -> str | None:
    if not device.startswith(run.hardware):
        return f"{run.name} ran on {run.hardware}, and the forecast is for {device}"

    run_flops_per_sample = run.flops / run.samples
    if abs(run_flops_per_sample / flops_per_sample - 1) > _FLOPS_TOLERANCE:
        return (
            f"a sample of {run.name} takes {amount(run_flops_per_sample, 'FLOP')}, and this model's"
            f" {amount(flops_per_sample, 'FLOP')}"
        )

    ran_in_half = not run.peak.endswith(_FULL_PRECISION)
    if run.peak.startswith(DATASHEET) and ran_in_half != is_half:
        return f"{run.name} ran in another precision"
    return None


def _timed_runs(record: Record) -> Iterator[Anchor]:
    """Yield each step of a finished record that has a time, a throughput, FLOPs and an MFU."""
    if record["status"] != "ok":
        return
    for mfu in select_rows(record, "mfu"):
        labels = mfu["labels"]
        rows = {row["metric"]: row for row in record["rows"] if row["labels"] == labels}
        if not {"time", "throughput", "flops_per_step"} <= rows.keys():
            continue
        seconds = rows["time"]["value"]
        yield Anchor(
            name=f"{record['name']} ({label_text(labels)})",
            hardware=record["environment"]["parts"][0]["hardware"]["name"],
            ranks=_count_ranks(record, labels.get("command")),
            samples=round(seconds * rows["throughput"]["value"]),
            seconds=seconds,
            flops=rows["flops_per_step"]["value"],
            peak=mfu.get("peak", ""),
            warning=doubt(rows["time"]),
        )


def _count_ranks(record: Record, command: str | None) -> int:
    """A script's record lists the ranks of each command. `training` runs on one."""
    for line in record["tables"].get("Commands", []):
        if line["command"] == command:
            return line["ranks"]
    return 1
