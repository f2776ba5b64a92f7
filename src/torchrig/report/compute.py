"""Adds up the compute that a study used, with the attempts that its paper does not report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

from torchrig.core import record
from torchrig.core.errors import counted
from torchrig.core.formatting import plain
from torchrig.core.record import Record
from torchrig.report.results.records import Results, by_entry, record_files


class Usage(TypedDict):
    """What one attempt at a job used. An archive's manifest holds these."""

    failed: bool  # it crashed, failed a check or was interrupted
    seconds: float
    count: int  # of GPUs or cores
    unit: str  # "GPU", "core" or "device", or empty if no record names the hardware
    hardware: str


def other_attempts(results: Results) -> list[Usage]:
    """Returns every attempt on record other than those of `results.records`.

    These are earlier attempts, interrupted ones, and jobs that have left the config.
    """
    if results.other_attempts is not None:
        return results.other_attempts
    current = {(key, job.get("attempt")) for key, job in results.records.items()}
    usages = []
    for key in _job_keys(results.folder):
        attempts = {job.get("attempt"): job for job in _read_attempts(results.folder / key)}
        with_hardware = [job for job in attempts.values() if "device" in job["environment"]]
        for name, job in attempts.items():
            if (key, name) in current:
                continue
            environment = job["environment"]
            # A killed attempt names no hardware. It most likely had that of the other attempts.
            if "device" not in environment and with_hardware:
                environment = with_hardware[0]["environment"]
            usages.append(_usage(job | {"environment": environment}))
    return usages


def sentences(results: Results, reported: Results) -> list[str]:
    """States the compute of the jobs in `reported`, and that of all attempts in `results`.

    `results` is the whole study, and `reported` is the part of it that the paper reports.
    """
    usages = [_usage(job) for job in reported.records.values()]
    others = [_usage(job) for key, job in results.records.items() if key not in reported.records]
    others += other_attempts(results)

    texts = [f"The results come from {counted(len(usages), 'job')} that took {_total(usages)}."]
    if not others:
        return [*texts, "No failed or earlier attempt is on record."]
    failed_count = sum(usage["failed"] for usage in others)
    kinds = []
    if failed_count:
        kinds.append(counted(failed_count, "failed or interrupted attempt"))
    if len(others) > failed_count:
        kinds.append(counted(len(others) - failed_count, "earlier or unreported attempt"))
    return [*texts, f"With {' and '.join(kinds)}, the study took {_total(usages + others)}."]


def by_entry_lines(results: Results) -> list[str]:
    """States what it takes to run each entry once."""
    lines = []
    for entry, jobs in by_entry(results.records).items():
        usages = [_usage(job) for job in jobs.values()]
        lines.append(f"Running {entry} took {_total(usages)}, in {counted(len(usages), 'job')}")
    return lines


def _job_keys(folder: Path) -> list[str]:
    """Returns the key of each job with an attempt or a record. A sweep's jobs lie a level down."""
    folders = [*folder.glob("*/attempts"), *folder.glob("*/*/attempts")]
    keys = {attempts.parent.relative_to(folder).as_posix() for attempts in folders}
    return sorted(keys | record_files(folder).keys())


def _read_attempts(folder: Path) -> Iterator[Record]:
    """Yields a job's attempts. Of two records of one attempt, the last is the more complete."""
    yield from record.interrupted_attempts(folder)
    for file in [*sorted(folder.glob("history/*.json")), folder / "record.json"]:
        try:
            yield record.read(file)
        except (FileNotFoundError, record.RecordError, record.NewerFormat):
            continue


def _usage(job: Record) -> Usage:
    count, unit, hardware = _devices(job)
    failed = job["status"] in ("failed", "crashed")
    seconds = job.get("duration_s", 0)
    return Usage(failed=failed, seconds=seconds, count=count, unit=unit, hardware=hardware)


def _devices(job: Record) -> tuple[int, str, str]:
    """Returns the `count`, `unit` and `hardware` of a job's Usage."""
    environment = job["environment"]
    if not environment.get("parts"):
        return 0, "", ""
    # A job has a part for each type of device. Any second part is CPU ranks that stand in for GPUs.
    part: dict[str, Any] = environment["parts"][0]
    ranks = part.get("ranks") or []
    if part.get("device") == "cpu" or "forecast_for" in part:  # a forecast only names its GPUs
        hosts = len({rank["host"] for rank in ranks}) or 1
        return environment.get("threads", 1) * hosts, "core", environment.get("cpu") or "a CPU"

    # A command's launcher may start more ranks than its job has.
    launched = [
        line.get("devices") or line.get("ranks", 1) for line in job["tables"].get("Commands", [])
    ]
    unit = "GPU" if part.get("device") == "cuda" else "device"
    name = part.get("hardware", {}).get("name") or part.get("device")
    return max(1, len(ranks), *launched), unit, str(name)


def _total(usages: Sequence[Usage]) -> str:
    """Words a sum, as in `3.5 h (28 GPU-hours on NVIDIA H100)`."""
    hours: dict[tuple[str, str], float] = defaultdict(float)
    for usage in usages:
        if usage["unit"]:
            hours[usage["unit"], usage["hardware"]] += usage["count"] * usage["seconds"] / 3600
    parts = [f"{plain(total, 2)} {unit}-hours on {name}" for (unit, name), total in hours.items()]

    unplaced_s = sum(usage["seconds"] for usage in usages if not usage["unit"])
    if parts and unplaced_s >= 1:
        parts.append(f"{_duration(unplaced_s)} on hardware that was not recorded")
    text = _duration(sum(usage["seconds"] for usage in usages))
    return f"{text} ({'; '.join(parts)})" if parts else text


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{plain(seconds / 3600, 2)} h"
    return f"{plain(seconds / 60, 2)} min" if seconds >= 60 else f"{seconds:.0f} s"
