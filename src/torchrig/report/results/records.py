"""A study's records, and the queries that reports, claims and comparisons run on them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torchrig.core import metrics, record
from torchrig.core.errors import RigError, counted
from torchrig.core.record import Record, Row
from torchrig.params import dtype_name

NOTE = ".report.json"  # the file that notes which inputs the study's report was drawn from
WITHOUT_STUDY = "without_study"  # a key that a standalone command adds to the record that it shows


@dataclass(frozen=True)
class Results:
    """A study's records, with what its config says about presenting them."""

    folder: Path
    records: dict[str, Record]  # by their folders under `folder`
    claims: list[dict[str, Any]] = field(default_factory=list)
    traces: list[Path] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # in `folder`, but no longer in the study
    # The author's `names`, `figures` and `tables`, as the config's schema gives them.
    presentation: dict[str, dict[str, Any]] = field(default_factory=dict)
    traces_against: list[Path] = field(default_factory=list)
    communication_kernels: list[str] = field(default_factory=list)
    # What attempts other than `records` used, if they are not in `folder`, as in an archive.
    other_attempts: list[Any] | None = None
    # This is set only to check an early archive's tables. Those used no paired ratios, cut no
    # interval at zero, and marked a busy number only in a table's cell.
    by_early_rules: bool = False

    @cached_property
    def reported(self) -> dict[str, Record]:
        """The records as a report shows them.

        They share the study's peak rates, and one record that holds the verdicts stands in place of
        the runs of arms and seeds.
        """
        # Both of these import this module.
        from torchrig.features.precision.study_peak import share_peaks
        from torchrig.features.script.scaling import with_scaling_efficiency

        records = share_peaks(self.records)
        if any("arm" in record for record in records.values()):
            from torchrig.features.convergence.curves.arms import joined  # which is slow to import

            records = joined(records, self.folder)
        if self.by_early_rules:
            return records
        records = with_scaling_efficiency(records)
        return {key: _with_intervals_cut(job) for key, job in records.items()}

    def entries(self) -> dict[str, dict[str, Record]]:
        """Returns what is reported of each entry: one record, or one for each point of a sweep."""
        return by_entry(self.reported)

    def rows(self, name: str | None = None) -> Iterator[tuple[str, Record, Row]]:
        """Yields every row, or those of the entry `name`, with its entry's name and its record."""
        for key, job in self.reported.items():
            entry = entry_name(key)
            if name is None or name == entry:
                for row in labelled(job, "rows"):
                    yield entry, job, row


def _with_intervals_cut(job: Record) -> Record:
    """Returns a copy in which no time's interval reaches below 0, as old ones could."""
    described = metrics.recorded_metrics(job)
    rows = [row.copy() for row in job["rows"]]
    for row in rows:
        metrics.cut_interval_at_zero(row, described[row["metric"]])
    return job | {"rows": rows}


def entry_name(key: str) -> str:
    """Returns the entry that a job belongs to. A job's key is ENTRY, or ENTRY/POINT in a sweep."""
    return key.partition("/")[0]


def by_entry(records: Mapping[str, Record]) -> dict[str, dict[str, Record]]:
    """Groups records by their entries' names. In each group they keep their jobs' keys."""
    entries: dict[str, dict[str, Record]] = defaultdict(dict)
    for key, job in records.items():
        entries[entry_name(key)][key] = job
    return dict(entries)


def read_folder(folder: Path) -> Results:
    """Reads a folder of records, or the `results` folder inside `folder`."""
    if (folder / "results").is_dir() and not _is_an_entry(folder / "results"):
        return read_folder(folder / "results")
    files = record_files(folder)
    if not files:
        raise RigError(f"{folder} holds no results: there is no NAME/record.json in it.")
    return Results(folder, {key: record.read(file) for key, file in files.items()})


def record_files(folder: Path) -> dict[str, Path]:
    """Returns the record.json files in a results folder, by their jobs' keys."""
    files = sorted([*folder.glob("*/record.json"), *folder.glob("*/*/record.json")])
    return {file.parent.relative_to(folder).as_posix(): file for file in files}


def _is_an_entry(folder: Path) -> bool:
    """Whether `folder` holds one entry's jobs. An experiment may itself be called `results`."""
    return (folder / "record.json").is_file() or any(folder.glob("*=*/record.json"))


def labelled(job: Record, kind: str) -> list[Any]:
    """Returns a record's "rows" or "checks", with the sweep's point added to their labels.

    Each row also gets its metric's properties, such as `better`. A crashed job has no rows.
    """
    point = point_labels(job)
    items = [item | {"labels": point | item["labels"]} for item in job[kind]]
    if kind == "checks":
        return items
    if job["status"] == "crashed":
        return []
    described = metrics.recorded_metrics(job)
    for row in items:
        row |= described[row["metric"]].stored()
        record.warn(row, metrics.impossibility(row))  # which release 0.1.0 did not mark
    return items


def point_labels(job: Record) -> dict[str, Any]:
    """Returns a sweep's point as labels, renamed where they clash with the job's own.

    For example, a job swept to `ranks: 4` also has rows labelled `ranks=2`. Its point therefore
    becomes the label `sweep_ranks=4`.
    """
    point = job.get("sweep") or {}
    used = {name for item in job["rows"] + job["checks"] for name in item["labels"]}
    labels: dict[str, Any] = {}
    for name, value in point.items():
        taken = used | (point.keys() - {name}) | labels.keys()
        labels[record.free_name(name, taken, "sweep")] = value
    return labels


def busy_note(key: str, job: Record) -> str | None:
    """Says how many of a job's numbers a busy machine disturbed, and how to measure them again."""
    rows = labelled(job, "rows")
    doubts = [record.doubt(row, (record.BUSY,)) for row in rows]
    warnings = [warning for warning in doubts if warning]
    if not warnings:
        return None
    _, _, cause = warnings[0].partition(": ")  # a warning reads "busy: CAUSE"
    note = f"{len(warnings)} of {counted(len(rows), 'number')} came from a busy machine ({cause})."
    if job.get(WITHOUT_STUDY):
        return f"{note} Run the command again when it is quiet."
    return f"{note} {how_to_measure_again([entry_name(key)])}"


def how_to_measure_again(entries: Iterable[str]) -> str:
    return f"To measure again when it is quiet: snakemake --cores 1 {' '.join(entries)} --force"


def label_names(rows: Iterable[Row]) -> list[str]:
    """Returns the name of every label that any of the rows has."""
    return distinct(name for row in rows for name in row["labels"])


def with_distinct_labels(rows: Sequence[Row]) -> list[Row]:
    """Returns copies of the rows whose labels print differently if they differ.

    If one row has `layer=1` and another has `layer="1"`, the text gets its quotes.
    """
    printed_numbers = set()
    for row in rows:
        for name, value in row["labels"].items():
            if not isinstance(value, str):
                printed_numbers.add((name, str(value)))

    copies = [row.copy() for row in rows]
    for row in copies:
        row["labels"] = {
            name: f'"{value}"' if (name, value) in printed_numbers else value
            for name, value in row["labels"].items()
        }
    return copies


def device_label(job: Record) -> str | None:
    """Returns the name of the label that holds the type of device, if the job ran on two types."""
    parts = job["environment"].get("parts", [])
    return str(parts[0].get("label", "device")) if len(parts) > 1 else None


def matches(labels: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(labels.get(name) == value for name, value in wanted.items())


def distinct(values: Iterable[Any]) -> list[Any]:
    """Returns the values without repeats, in the order in which they first appear."""
    return list(dict.fromkeys(values))


def hardware(environment: Mapping[str, Any], part: Mapping[str, Any]) -> str:
    """Names the hardware of one part of a job, as in `2 x NVIDIA H100, on 2 hosts`.

    `part` is one of `environment["parts"]`, which has an item for each type of device used.
    """
    if part.get("forecast_for"):
        return f"{part['forecast_for']} (a forecast, not a measurement)"
    ranks = part.get("ranks") or []
    name = part.get("hardware", {}).get("name") or part.get("device") or "an unknown device"
    hosts = len({rank["host"] for rank in ranks})
    if part.get("device") == "cpu":
        cores = counted(environment.get("threads", 1), "core")
        if hosts > 1:
            cores += f" each, on {hosts} hosts"
        return f"{name} (CPU, {cores})"
    if len(ranks) > 1:
        name = f"{len(ranks)} x {name}"
    return f"{name}, on {hosts} hosts" if hosts > 1 else str(name)


def is_forecast(job: Record) -> bool:
    return any("forecast_for" in part for part in job["environment"].get("parts", []))


def all_hardware(records: Iterable[Record]) -> list[str]:
    names = []
    for job in records:
        environment = job["environment"]
        names += [hardware(environment, part) for part in environment.get("parts", [])]
    return distinct(names)


def is_exactly(labels: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether the labels have the wanted values with the same types, so that 1 is not 1.0."""
    return all(repr(labels[name]) == repr(value) for name, value in wanted.items())


def is_typed_as(label: Any, typed: Any) -> bool:
    """Whether a label's value is the one that a user typed into the config.

    The spelling may differ: `64` matches `"64"`, and `fp32` matches `float32`.
    """
    if label is None:
        return False
    if str(label) == str(typed):
        return True
    for convert in (float, dtype_name):
        try:
            return bool(convert(label) == convert(typed))
        except (TypeError, ValueError):
            continue
    return False


def lost_points(records: Iterable[Record]) -> list[dict[str, Any]]:
    """Returns the points of a sweep whose jobs failed, crashed or were skipped."""
    return [point_labels(job) for job in records if job["status"] != "ok"]
