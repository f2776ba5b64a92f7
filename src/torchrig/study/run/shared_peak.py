"""Gives all of a study's MFU figures on one machine the same measured peak.

Each job measures a peak of its own, since it cannot know that it is not the first. Were those
kept, their noise would pass for a difference between the points of a sweep. A job that is run
again never takes a peak from an earlier run, so forcing it measures the peak again too.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from torchrig.core import metrics
from torchrig.core.files import digest, write_json
from torchrig.core.record import UNDERCOUNTED, Record, Row, doubt, set_warning, warn
from torchrig.report.results.records import device_label, matches

FOLDER = ".peaks"


def share(found: Record, results: Path, run_id: str, *, is_rerun: bool) -> None:
    """Put the study's peak in place of the job's own, which becomes the study's if it is first."""
    if found["status"] != "ok":
        return
    label = device_label(found)
    for part in found["environment"]["parts"]:
        on_device = {label: part["device"]} if label else {}
        rows = [row for row in found["rows"] if matches(row["labels"], on_device)]
        peaks = [row for row in rows if row["metric"] == metrics.PEAK.name]
        for own in (peak for peak in peaks if peak["labels"].get("source") == metrics.STUDY):
            shares = [row for row in rows if row["metric"] == metrics.MFU.name]
            if len(peaks) > 1:  # the MFUs over a stated or published peak stay as they are
                shares = [row for row in shares if row.get("peak") == own.get("peak")]
            if shares:
                file = results / FOLDER / _file_name(found, part)
                _adopt(own, _study_peak(file, own, run_id, is_rerun))
                _rescale(shares, rows, own)


def _file_name(found: Record, part: Record) -> str:
    environment = found["environment"]
    threads = part["ranks"][0]["threads"]
    facts = [part["hardware"], threads, environment["torch"], environment["variables"]]
    facts.append(found["code"].get("features/precision/peak.py"))  # how the peak is measured
    return f"{digest(facts)[:16]}.json"


def _study_peak(file: Path, own: Row, run_id: str, is_rerun: bool) -> dict[str, Any]:
    """A peak from a busy machine stays marked, and the first quiet one replaces it."""
    ours = {"gflops": own["value"], "peak": own.get("peak"), "busy": doubt(own), "run": run_id}
    file.parent.mkdir(exist_ok=True)
    # Of two jobs that end together, only one creates the file.
    with contextlib.suppress(FileExistsError), file.open("x") as created:
        json.dump(ours, created)
    try:
        stored = {key: json.loads(file.read_bytes())[key] for key in ours}
    except (ValueError, TypeError, KeyError):  # which must not cost the job its record
        return ours
    is_outdated = is_rerun and stored["run"] != run_id
    if is_outdated or (stored["busy"] and not ours["busy"]):
        write_json(file, stored := ours)
    return stored


def _adopt(row: Row, peak: dict[str, Any]) -> None:
    row.update({"value": peak["gflops"], "low": None, "high": None, "samples": []})
    row.pop("runs", None)
    if peak["peak"]:  # another dtype may have been the fastest in the job that measured it
        row["peak"] = peak["peak"]
    set_warning(row, peak["busy"])


def _rescale(shares: list[Row], rows: list[Row], peak: Row) -> None:
    rates = [row for row in rows if row["metric"] == metrics.GFLOPS.name]
    for row in shares:
        if "peak" in peak:
            row["peak"] = peak["peak"]
        for rate in (rate for rate in rates if rate["labels"] == row["labels"]):
            row["samples"] = [100 * gflops / peak["value"] for gflops in rate["samples"]]
            row.update(metrics.summarize(row["samples"], row.get("runs"), discrete=False))
            undercount = doubt(row, (UNDERCOUNTED,))
            set_warning(row, doubt(rate) or doubt(peak))
            warn(row, undercount)
            warn(row, metrics.impossibility(row))
