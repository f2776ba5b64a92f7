"""One measured run of the user's own, by which the forecast's compute is scaled."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.core.formatting import amount, label_text
from torchrig.core.metrics import DATASHEET
from torchrig.core.record import Record
from torchrig.features.forecast.measured_machine import RecordPath, read_records, rows_of

_SAME_FLOPS = 0.05
_FULL_PRECISION = ("float32", "tf32")


@dataclass(frozen=True)
class Anchor:
    name: str
    ranks: int
    samples: int  # in a step, over all ranks
    seconds: float
    warning: str | None


def find_anchor(path: RecordPath, device: str, flops_per_sample: float, is_half: bool) -> Anchor:
    """The fastest run of this model on this device, in a `training` or `script` record."""
    records = read_records([path])
    runs, reasons = [], []
    for found in records:
        for run, flops, peak in _runs(found) if found["status"] == "ok" else ():
            hardware = found["environment"]["parts"][0]["hardware"]["name"]
            if not device.startswith(hardware):
                reasons.append(f"{run.name} ran on {hardware}, and the forecast is for {device}")
            elif abs(flops / run.samples / flops_per_sample - 1) > _SAME_FLOPS:
                sizes = amount(flops / run.samples, "FLOP"), amount(flops_per_sample, "FLOP")
                reasons.append(
                    f"a sample of {run.name} takes {sizes[0]}, and this model's {sizes[1]}"
                )
            elif peak.startswith(DATASHEET) and peak.endswith(_FULL_PRECISION) == is_half:
                reasons.append(f"{run.name} ran in another precision")
            else:
                runs.append(run)
    if not runs:
        reason = next(
            iter(reasons), "it has no finished `training` or `script` run with a throughput"
        )
        raise RigError(f"anchor: {path} cannot anchor this forecast: {reason}.")
    return max(runs, key=lambda run: run.samples / run.seconds)


def _runs(found: Record) -> Iterator[tuple[Anchor, float, str]]:
    """Each timed step, with its FLOPs and the peak of its MFU."""
    for mfu in rows_of(found, "mfu"):
        own = {row["metric"]: row for row in found["rows"] if row["labels"] == mfu["labels"]}
        if {"time", "throughput", "flops_per_step"} <= own.keys():
            seconds = own["time"]["value"]
            commands = found["tables"].get("Commands", [])
            ranks = [c["ranks"] for c in commands if c["command"] == mfu["labels"].get("command")]
            run = Anchor(
                f"{found['name']} ({label_text(mfu['labels'])})",
                next(iter(ranks), 1),
                round(seconds * own["throughput"]["value"]),
                seconds,
                record.doubt(own["time"]),
            )
            yield run, own["flops_per_step"]["value"], mfu.get("peak", "")
