"""Splits a record by type of device, and offers the queries that views need."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from torchrig.core.record import Check, Record, Row
from torchrig.report.results import frames
from torchrig.report.results.records import device_label, hardware, labelled, matches


@dataclass(frozen=True)
class RecordPart:
    """What one job measured on one type of device. It matches one of the record's `parts`."""

    all_rows: list[Row]
    checks: list[Check]
    tables: dict[str, list[dict[str, Any]]]
    environment: dict[str, Any]  # one of the record's `parts`
    where: str  # the hardware, for captions
    artifacts: list[Path]

    def select(self, metric: str, /, **labels: Any) -> pd.DataFrame:
        """Returns the matching rows whose values are finite.

        A label given as None must be absent.
        """
        return frames.where(self._frame, metric=metric, **labels)

    def rows(self, metric: str, /, **labels: Any) -> list[Row]:
        return frames.rows_of(self.select(metric, **labels))

    def one(self, metric: str, /, **labels: Any) -> Row | None:
        return next(iter(self.rows(metric, **labels)), None)

    def values(self, label: str, metric: str, /, **labels: Any) -> list[Any]:
        rows = self.select(metric, **labels)
        return list(rows[label].dropna().unique()) if label in rows else []

    def table(self, name: str, /, **cells: Any) -> list[dict[str, Any]]:
        return [line for line in self.tables.get(name, []) if matches(line, cells)]

    def facts(self, name: str, /, **cells: Any) -> pd.DataFrame:
        return pd.DataFrame(self.table(name, **cells))

    def of_model(self, model: str) -> "RecordPart":
        """Returns a copy without the rows and table lines of other models."""
        rows = [row for row in self.all_rows if row["labels"].get("model", model) == model]
        tables = {
            name: [line for line in lines if line.get("model", model) == model]
            for name, lines in self.tables.items()
        }
        return replace(self, all_rows=rows, tables=tables)

    @cached_property
    def _frame(self) -> pd.DataFrame:
        return frames.finite(frames.of_rows(self.all_rows))


def parts_of(found: Record, folder: Path) -> list[RecordPart]:
    """Returns a part for each type of device. Its rows do not have the sweep's labels."""
    described = found["environment"].get("parts") or [{}]
    label, rows = device_label(found), labelled(found | {"sweep": {}}, "rows")
    parts = []
    for index, part in enumerate(described):
        own = {label: part["device"]} if label else {}
        tables = {
            name: [line for line in lines if matches(line, own)]
            for name, lines in found["tables"].items()
        }
        parts.append(
            RecordPart(
                [row for row in rows if matches(row["labels"], own)],
                [check for check in found["checks"] if matches(check["labels"], own)],
                tables,
                part,
                hardware(found["environment"], part),
                [
                    folder / name
                    for name in found["artifacts"]
                    if _part_of(name, described) == index
                ],
            )
        )
    return parts


def _part_of(artifact: str, described: list[dict[str, Any]]) -> int:
    """Returns the index of a file's part.

    All but the first keep files in a folder named after the device.
    """
    for index, part in enumerate(described[1:], start=1):
        if f"/{part['device']}/" in artifact:
            return index
    return 0
