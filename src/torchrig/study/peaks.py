"""Gives all of a study's MFU figures on one machine the same measured peak.

Each job measures a peak of its own, since it cannot know that it is not the first. Were those
kept, their noise would pass for a difference between the points of a sweep.
"""

import contextlib
import json
from pathlib import Path

from torchrig import metrics
from torchrig.files import digest
from torchrig.record import Record, Row, doubt, warn
from torchrig.results.records import device_label, matches

FOLDER = ".peaks"


def share(found: Record, results: Path) -> None:
    """Put the study's peak in place of the job's own, which becomes the study's if it is first."""
    if found["status"] != "ok":
        return
    label = device_label(found)
    for part in found["environment"]["parts"]:
        on_device = {label: part["device"]} if label else {}
        rows = [row for row in found["rows"] if matches(row["labels"], on_device)]
        for row in rows:
            if row["metric"] == metrics.PEAK.name and row["labels"].get("source") == metrics.STUDY:
                file = results / FOLDER / _machine(found, part)
                if file.exists() or not doubt(row):  # a disturbed peak never becomes the study's
                    _adopt(row, _first(file, row))
                    _rescale(rows, row["value"])


def _machine(found: Record, part: Record) -> str:
    environment = found["environment"]
    threads = part["ranks"][0]["threads"]
    facts = [part["hardware"], threads, environment["torch"], environment["variables"]]
    return f"{digest(facts)[:16]}.json"


def _first(file: Path, own: Row) -> float:
    """Of two jobs that end together, only one creates the file."""
    file.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError), file.open("x") as created:
        json.dump({"gflops": own["value"]}, created)
    try:
        return float(json.loads(file.read_bytes())["gflops"])
    except (ValueError, KeyError):  # which must not cost the job its record
        return float(own["value"])


def _adopt(row: Row, peak: float) -> None:
    row.update({"value": peak, "low": None, "high": None, "samples": []})
    row.pop("runs", None)
    row.pop("warnings", None)


def _rescale(rows: list[Row], peak: float) -> None:
    rates = [row for row in rows if row["metric"] == metrics.GFLOPS.name]
    for row in (row for row in rows if row["metric"] == metrics.MFU.name):
        for rate in (rate for rate in rates if rate["labels"] == row["labels"]):
            row["samples"] = [100 * gflops / peak for gflops in rate["samples"]]
            row.update(metrics.summarize(row["samples"], row.get("runs"), discrete=False))
            row.pop("warnings", None)
            warn(row, doubt(rate))
            warn(row, metrics.impossibility(row))
