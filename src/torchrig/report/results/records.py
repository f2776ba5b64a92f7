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


@dataclass(frozen=True)
class Results:
    folder: Path
    records: dict[str, Record]  # by their folders under `folder`
    claims: list[dict[str, Any]] = field(default_factory=list)
    traces: list[Path] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # in `folder`, but no longer in the study
    # The author's `names`, `figures` and `tables`, as the config's schema gives them.
    presentation: dict[str, dict[str, Any]] = field(default_factory=dict)
    traces_against: list[Path] = field(default_factory=list)
    communication_kernels: list[str] = field(default_factory=list)

    @cached_property
    def reported(self) -> dict[str, Record]:
        """The records, with one that holds the verdicts in place of the runs of arms and seeds."""
        if not any("arm" in found for found in self.records.values()):
            return self.records
        from torchrig.features.convergence.curves.arms import joined  # which is slow to import

        return joined(self.records)

    def entries(self) -> dict[str, dict[str, Record]]:
        """Returns what is reported of each entry: one record, or one for each point of a sweep."""
        return by_entry(self.reported)

    def rows(self, name: str | None = None) -> Iterator[tuple[str, Record, Row]]:
        """Yields every row, or those of the entry `name`, with its entry's name and its record."""
        for key, each in self.reported.items():
            if name in (None, entry := key.partition("/")[0]):
                yield from ((entry, each, row) for row in labelled(each, "rows"))


def by_entry(records: Mapping[str, Record]) -> dict[str, dict[str, Record]]:
    found: dict[str, dict[str, Record]] = defaultdict(dict)
    for key, each in records.items():
        found[key.partition("/")[0]][key] = each
    return dict(found)


def of_folder(folder: Path) -> Results:
    """Reads a folder of records, or the `results` folder inside `folder`."""
    if (folder / "results").is_dir() and not _is_an_entry(folder / "results"):
        return of_folder(folder / "results")
    if not (files := record_files(folder)):
        raise RigError(f"{folder} holds no results: there is no NAME/record.json in it.")
    return Results(folder, {key: record.read(file) for key, file in files.items()})


def record_files(folder: Path) -> dict[str, Path]:
    files = sorted([*folder.glob("*/record.json"), *folder.glob("*/*/record.json")])
    return {file.parent.relative_to(folder).as_posix(): file for file in files}


def _is_an_entry(folder: Path) -> bool:
    """Whether `folder` holds one entry's jobs. An experiment may itself be called `results`."""
    return (folder / "record.json").is_file() or any(folder.glob("*=*/record.json"))


def labelled(found: Record, kind: str) -> list[Any]:
    """Returns a record's rows or checks, with the sweep's point added to their labels.

    Each row also gets its metric's properties, such as `better`. A crashed job has no rows.
    """
    point = point_labels(found)
    items = [item | {"labels": point | item["labels"]} for item in found[kind]]
    if kind == "checks":
        return items
    if found["status"] == "crashed":
        return []
    described = metrics.of_record(found)
    for row in items:
        row |= described[row["metric"]].stored()
        record.warn(row, metrics.impossibility(row))  # which release 0.1.0 did not mark
    return items


def point_labels(found: Record) -> dict[str, Any]:
    """Returns a sweep's point as labels, renamed where they clash with the job's own.

    For example, a job swept to `ranks: 4` also has rows labelled `ranks=2`.
    """
    point = found.get("sweep") or {}
    used = {name for item in found["rows"] + found["checks"] for name in item["labels"]}
    labels: dict[str, Any] = {}
    for name, value in point.items():
        taken = used | (point.keys() - {name}) | labels.keys()
        labels[record.free_name(name, taken, "sweep")] = value
    return labels


def busy_note(key: str, found: Record) -> str | None:
    """Says how many of a job's numbers a busy machine disturbed, and how to measure them again."""
    warnings = [record.doubt(row, (record.BUSY,)) for row in labelled(found, "rows")]
    if not (marked := list(filter(None, warnings))):
        return None
    cause, entry = marked[0].partition(": ")[2], key.partition("/")[0]
    return (
        f"{len(marked)} of {counted(len(warnings), 'number')} came from a busy machine ({cause}). "
        f"To measure again when it is quiet: snakemake --cores 1 {entry} --force"
    )


def with_distinct_labels(rows: Sequence[Row]) -> list[Row]:
    """Returns copies for printing, in which a text label is quoted if it looks like a number: 1 and
    "1".
    """
    not_text = {
        (name, str(value))
        for row in rows
        for name, value in row["labels"].items()
        if not isinstance(value, str)
    }
    printable = []
    for row in rows:
        printable.append(row := row.copy())
        row["labels"] = {
            name: f'"{value}"' if (name, value) in not_text else value
            for name, value in row["labels"].items()
        }
    return printable


def device_label(found: Record) -> str | None:
    """Returns the name of the label that holds the type of device, if the job ran on two types."""
    parts = found["environment"].get("parts", [])
    return str(parts[0].get("label", "device")) if len(parts) > 1 else None


def matches(labels: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(labels.get(name) == value for name, value in wanted.items())


def distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def hardware(environment: Mapping[str, Any], part: Mapping[str, Any]) -> str:
    if target := part.get("forecast_for"):
        return f"{target} (a forecast, not a measurement)"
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


def is_forecast(found: Record) -> bool:
    return any("forecast_for" in part for part in found["environment"].get("parts", []))


def all_hardware(records: Iterable[Record]) -> list[str]:
    environments = (each["environment"] for each in records)
    return distinct(hardware(e, part) for e in environments for part in e.get("parts", []))


def is_exactly(labels: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(repr(labels[name]) == repr(value) for name, value in wanted.items())


def is_typed_as(label: Any, typed: Any) -> bool:
    """Whether a label equals what a user typed, allowing for `64` or `"64"`, and `fp32` or
    `float32`.
    """
    if label is None or str(label) == str(typed):
        return label is not None
    for convert in (float, dtype_name):
        try:
            return bool(convert(label) == convert(typed))
        except (TypeError, ValueError):
            continue
    return False


def lost_points(records: Iterable[Record]) -> list[dict[str, Any]]:
    """Returns the points of a sweep whose jobs failed, crashed or were skipped."""
    return [point_labels(found) for found in records if found["status"] != "ok"]
