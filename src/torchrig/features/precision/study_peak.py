"""Gives all of a study's jobs on one machine the same peak rate for each dtype.

Each job measures a peak of its own, since it cannot know which other jobs will run. Shown as they
are, those peaks would disagree, and their noise would pass for a difference between jobs. So the
study's peak is the highest rate that any of its jobs has offered in a row's `peak_candidate`, and
every share of a peak (an MFU or a percent of peak) is scaled to that. A row's `peak_candidate` is
the dtype in which the device reached that row's rate.

This happens whenever results are read, and the stored records keep what each job measured. So the
peak depends only on which records the study has, and not on the order in which they were made. A
peak that the config states is never replaced, and neither is one in a record of release 0.1.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torchrig.core.files import digest
from torchrig.core.metrics import DATASHEET, GFLOPS, MEASURED, MFU, PEAK, PERCENT_OF_PEAK
from torchrig.core.record import BUSY, PARTIAL, UNDERCOUNTED, Record, Row, doubt, set_warning, warn
from torchrig.report.results.records import device_label, matches

SOURCE = "best measured"  # the `source` label of a study's peak


@dataclass(frozen=True)
class StudyPeak:
    gflops: float
    dtype: str
    busy: str | None  # the warning, if no job measured it on a quiet machine


def share_peaks(records: Mapping[str, Record]) -> dict[str, Record]:
    """Return the records with the study's peaks in place of each job's own, as copies."""
    candidates: dict[str, list[Row]] = defaultdict(list)
    for record in records.values():
        if record["status"] == "ok":
            for machine, rows in _rows_by_machine(record):
                candidates[machine] += [row for row in rows if "peak_candidate" in row]

    shared = dict(records)
    for key, record in records.items():
        if not any(_is_replaceable_peak(row) for row in record["rows"]):
            continue
        shared[key] = record | {"rows": copy.deepcopy(record["rows"])}
        for machine, rows in _rows_by_machine(shared[key]):
            _adopt_peaks(rows, candidates[machine])
    return shared


def _rows_by_machine(record: Record) -> Iterator[tuple[str, list[Row]]]:
    """Yield (machine, rows) for each device that the job ran on.

    `machine` is a digest of all that sets the device's speed, so jobs with equal digests may share
    a peak.
    """
    if not any("peak_candidate" in row for row in record["rows"]):
        return
    environment = record["environment"]
    label = device_label(record)
    for part in environment["parts"]:
        threads = part["ranks"][0]["threads"]
        machine = [part["hardware"], threads, environment["torch"], environment.get("variables")]
        on_device = {label: part["device"]} if label else {}
        yield digest(machine), [row for row in record["rows"] if matches(row["labels"], on_device)]


def _is_replaceable_peak(row: Row) -> bool:
    return row["metric"] == PEAK.name and "peak_candidate" in row


def _best_measured(candidates: list[Row], dtype: str) -> StudyPeak | None:
    """Return the highest rate that was measured in `dtype`, or None if no job measured a peak.

    Without a measured peak, the datasheet's stands. On a card that has a datasheet, a job measures
    the peak only after it has seen the card boost past the datasheet's rate.
    """
    measured = [
        row
        for row in candidates
        if row["peak_candidate"] == dtype and row["labels"].get("source") != DATASHEET
    ]
    peaks = [row for row in measured if row["metric"] == PEAK.name]
    if not peaks:
        return None
    # Load only lowers a rate, so one quiet measurement vouches for a higher one that was busy.
    doubts = [doubt(row) or "" for row in peaks]
    busy = min(doubts) if all(doubts) else None  # `min` makes the choice independent of the order
    return StudyPeak(max(row["value"] for row in measured), dtype, busy)


def _study_peak(job_peak: Row, candidates: list[Row]) -> StudyPeak | None:
    """Return the peak that replaces a job's own, if there is one."""
    dtypes = {job_peak["peak_candidate"]}
    if "dtype" not in job_peak["labels"]:
        # This is the peak of the device's fastest dtype, and jobs may disagree on which that is.
        dtypes |= {row["peak_candidate"] for row in candidates if "dtype" not in row["labels"]}
    peaks = [_best_measured(candidates, dtype) for dtype in sorted(dtypes)]
    return max((peak for peak in peaks if peak), key=lambda peak: peak.gflops, default=None)


def _adopt_peaks(rows: list[Row], candidates: list[Row]) -> None:
    """Change one job's rows on one device so that they rest on the study's peaks."""
    shares = [row for row in rows if row["metric"] in (MFU.name, PERCENT_OF_PEAK.name)]
    # A share may be matched to its peak by value, so match all before any value changes.
    shares_and_peaks = [(share, _peak_of_share(share, rows)) for share in shares]

    for job_peak in filter(_is_replaceable_peak, rows):
        study_peak = _study_peak(job_peak, candidates)
        if study_peak is None:
            continue
        for share, peak in shares_and_peaks:
            if peak is job_peak:
                _rescale_share(share, rows, job_peak, study_peak)
        _rescale_rooflines(rows, job_peak, study_peak)

        job_peak["value"] = study_peak.gflops
        job_peak["peak"] = f"{MEASURED} {study_peak.dtype}"
        job_peak["labels"]["source"] = SOURCE
        job_peak["labels"].pop("size", None)  # of the job's own GEMM
        set_warning(job_peak, study_peak.busy)


def _rate_of_share(share: Row, rows: list[Row]) -> Row | None:
    """Return the row of GFLOP/s that a share of a peak was computed from."""
    labels = {name: value for name, value in share["labels"].items() if name != "source"}
    for row in rows:
        if row["metric"] == GFLOPS.name and row["labels"] == labels:
            return row
    return None


def _peak_of_share(share: Row, rows: list[Row]) -> Row | None:
    """Return the job's peak that a share was computed from."""
    peaks = [row for row in rows if row["metric"] == PEAK.name]
    if "peak" in share:
        peaks = [peak for peak in peaks if peak.get("peak") == share["peak"]]
    elif "dtype" in share["labels"]:
        peaks = [peak for peak in peaks if peak["labels"].get("dtype") == share["labels"]["dtype"]]

    # The profiler's shares name no dtype, but their rate implies the peak.
    rate = _rate_of_share(share, rows)
    if rate is None or not rate["value"] or not share["value"]:
        return None
    implied_gflops = 100 * rate["value"] / share["value"]
    return min(peaks, key=lambda peak: abs(peak["value"] - implied_gflops), default=None)


def _rescale_share(share: Row, rows: list[Row], job_peak: Row, study_peak: StudyPeak) -> None:
    """Scale a share to the study's peak, and drop the doubts that came from the job's own."""
    rate = _rate_of_share(share, rows)
    assert rate is not None
    _scale(share, job_peak["value"] / study_peak.gflops)
    if "peak" in share:
        share["peak"] = f"{MEASURED} {study_peak.dtype}"
    if "source" in share["labels"]:
        share["labels"]["source"] = SOURCE

    own_doubts = [doubt(share, (kind,)) for kind in (PARTIAL, UNDERCOUNTED)]
    set_warning(share, doubt(rate, (BUSY,)) or study_peak.busy)
    for warning in own_doubts:
        warn(share, warning)


def _rescale_rooflines(rows: list[Row], job_peak: Row, study_peak: StudyPeak) -> None:
    """Scale each kernel's `percent_of_roofline` to the study's peak.

    A kernel's roof is the lower of the peak and the rate that the memory bandwidth allows at the
    kernel's arithmetic intensity. So the share of a memory-bound kernel does not change.
    """
    bandwidths = [row["value"] for row in rows if row["metric"] == "bandwidth"]
    for intensity in rows:
        if intensity["metric"] != "arithmetic_intensity" or not bandwidths:
            continue
        if intensity["labels"].get("dtype") != job_peak["peak_candidate"]:
            continue
        memory_limit_gflops = intensity["value"] * max(bandwidths)
        job_roof = min(job_peak["value"], memory_limit_gflops)
        study_roof = min(study_peak.gflops, memory_limit_gflops)
        for row in rows:
            case = {name: value for name, value in row["labels"].items() if name != "kernel"}
            if row["metric"] == "percent_of_roofline" and case == intensity["labels"]:
                _scale(row, job_roof / study_roof)


def _scale(row: Row, factor: float) -> None:
    row["samples"] = [factor * sample for sample in row["samples"]]
    row["value"] *= factor
    if row["low"] is not None and row["high"] is not None:
        row["low"] *= factor
        row["high"] *= factor
