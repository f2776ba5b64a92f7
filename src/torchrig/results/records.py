"""A set of records, and the questions that reports, claims and comparisons ask of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrig import record
from torchrig.errors import RigError
from torchrig.record import Record, Row

NOTE = ".report.json"  # what the study's report was drawn from


@dataclass(frozen=True)
class Results:
    folder: Path
    records: dict[str, Record]  # by their folders under `folder`
    claims: list[dict[str, Any]] = field(default_factory=list)
    traces: list[Path] = field(default_factory=list)

    def entries(self) -> dict[str, dict[str, Record]]:
        """Each entry's jobs: one, or a sweep's."""
        found: dict[str, dict[str, Record]] = defaultdict(dict)
        for key, each in self.records.items():
            found[key.partition("/")[0]][key] = each
        return dict(found)

    def rows(self, name: str | None = None) -> Iterator[tuple[str, Record, Row]]:
        """Every number, with its entry and record."""
        for key, each in self.records.items():
            if name in (None, entry := key.partition("/")[0]):
                yield from ((entry, each, row) for row in labelled(each, "rows"))


def of_folder(folder: Path) -> Results:
    """A folder of records, or one that holds such a folder as `results`."""
    if (folder / "results").is_dir() and not _is_an_entry(folder / "results"):
        return of_folder(folder / "results")
    files = sorted([*folder.glob("*/record.json"), *folder.glob("*/*/record.json")])
    if not files:
        raise RigError(f"{folder} holds no results: there is no NAME/record.json in it.")
    keys = {file.parent.relative_to(folder).as_posix(): file for file in files}
    return Results(folder, {key: record.read(file) for key, file in keys.items()})


def _is_an_entry(folder: Path) -> bool:
    """An experiment may itself be called `results`. A sweep's points are named KEY=VALUE."""
    return (folder / "record.json").is_file() or any(folder.glob("*=*/record.json"))


def labelled(found: Record, kind: str) -> list[Row]:
    """Rows or checks, with a sweep's point among their labels. A crashed job has no rows."""
    if kind == "rows" and found["status"] == "crashed":
        return []
    if not (point := point_labels(found)):
        return list(found[kind])
    return [item | {"labels": point | item["labels"]} for item in found[kind]]


def point_labels(found: Record) -> dict[str, Any]:
    """A job with `ranks: 4` also has rows for 2 ranks, so a clash must not merge the two."""
    if not found.get("sweep"):
        return {}
    used = {name for item in found["rows"] + found["checks"] for name in item["labels"]}
    return {f"sweep_{k}" if k in used else k: value for k, value in found["sweep"].items()}


def matches(labels: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(labels.get(name) == value for name, value in wanted.items())


def distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


@dataclass(frozen=True)
class Part:
    """What ran on one type of device, which is what one figure may show."""

    all_rows: list[Row]
    checks: list[Row]
    tables: dict[str, list[dict[str, Any]]]
    environment: dict[str, Any]  # one of the record's `parts`
    where: str  # the hardware, for captions
    artifacts: list[Path]

    def rows(self, metric: str, /, **labels: Any) -> list[Row]:
        """A label given as None must be absent."""
        return [
            row
            for row in self.all_rows
            if row["metric"] == metric
            and row["value"] is not None
            and matches(row["labels"], labels)
        ]

    def one(self, metric: str, /, **labels: Any) -> Row | None:
        return next(iter(self.rows(metric, **labels)), None)

    def values(self, label: str, metric: str, /, **labels: Any) -> list[Any]:
        return distinct(
            r["labels"][label] for r in self.rows(metric, **labels) if label in r["labels"]
        )

    def table(self, name: str, /, **cells: Any) -> list[dict[str, Any]]:
        return [row for row in self.tables.get(name, []) if matches(row, cells)]


def parts_of(found: Record, folder: Path) -> list[Part]:
    described = found["environment"].get("parts") or [{}]
    others = tuple(f"/{part['device']}/" for part in described[1:])
    parts = []
    for index, part in enumerate(described):
        own = {"device": part["device"]} if others else {}
        files = [
            folder / name
            for name in found["artifacts"]
            if (others[index - 1] in name if index else not any(o in name for o in others))
        ]
        parts.append(
            Part(
                [row for row in labelled(found, "rows") if matches(row["labels"], own)],
                [check for check in found["checks"] if matches(check["labels"], own)],
                {
                    name: [r for r in rows if matches(r, own)]
                    for name, rows in found["tables"].items()
                },
                part,
                hardware(found["environment"], part),
                files,
            )
        )
    return parts


def hardware(environment: Mapping[str, Any], part: Mapping[str, Any]) -> str:
    ranks = part.get("ranks") or []
    name = part.get("hardware", {}).get("name") or part.get("device") or "an unknown device"
    hosts = len({rank["host"] for rank in ranks})
    spread = f", on {hosts} hosts" if hosts > 1 else ""
    if part.get("device") == "cpu":
        cores = environment.get("threads", 1)
        return f"{name} (CPU, {cores} core{'s' * (cores != 1)}{' each' * (hosts > 1)}{spread})"
    return (f"{len(ranks)} x {name}" if len(ranks) > 1 else name) + spread


def all_hardware(records: Iterable[Record]) -> list[str]:
    environments = (each["environment"] for each in records)
    return distinct(hardware(e, part) for e in environments for part in e.get("parts", []))
