"""Splits a record by type of device, and offers the queries that views need.

A view is the function that turns a built-in experiment's rows into sentences, plots and tables.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from torchrig.core.record import Check, Record, Row
from torchrig.report.pairs import Pairs
from torchrig.report.results import frames
from torchrig.report.results.records import device_label, hardware, labelled, matches


@dataclass(frozen=True)
class RecordPart:
    """What one job measured on one type of device.

    Most jobs have one part. With fewer GPUs than ranks, a job has a second part on CPU ranks.
    """

    all_rows: list[Row]
    checks: list[Check]
    tables: dict[str, list[dict[str, Any]]]
    environment: dict[str, Any]  # this part's item of `record["environment"]["parts"]`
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
        """Returns the first matching row whose value is finite, or None."""
        return next(iter(self.rows(metric, **labels)), None)

    def values(self, label: str, metric: str, /, **labels: Any) -> list[Any]:
        """Returns the distinct values that `label` has among the matching rows."""
        rows = self.select(metric, **labels)
        return list(rows[label].dropna().unique()) if label in rows else []

    def table(self, name: str, /, **cells: Any) -> list[dict[str, Any]]:
        """Returns the lines of the recorded table `name` that have these cells."""
        return [line for line in self.tables.get(name, []) if matches(line, cells)]

    def facts(self, name: str, /, **cells: Any) -> pd.DataFrame:
        """Returns the same lines as `table`, as a DataFrame."""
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
    def pairs(self) -> Pairs:
        return Pairs(self.all_rows)

    @cached_property
    def _frame(self) -> pd.DataFrame:
        return frames.finite(frames.rows_frame(self.all_rows))


def parts_of(record: Record, folder: Path) -> list[RecordPart]:
    """Returns a part for each type of device. Its rows do not have the sweep's labels."""
    descriptions = record["environment"].get("parts") or [{}]
    label = device_label(record)
    rows = labelled(record | {"sweep": {}}, "rows")

    parts = []
    for index, description in enumerate(descriptions):
        on_device = {label: description["device"]} if label else {}
        tables = {}
        for name, lines in record["tables"].items():
            tables[name] = [line for line in lines if matches(line, on_device)]
        files = [name for name in record["artifacts"] if _part_index(name, descriptions) == index]
        part = RecordPart(
            all_rows=[row for row in rows if matches(row["labels"], on_device)],
            checks=[check for check in record["checks"] if matches(check["labels"], on_device)],
            tables=tables,
            environment=description,
            where=hardware(record["environment"], description),
            artifacts=[folder / name for name in files],
        )
        parts.append(part)
    return parts


def _part_index(artifact: str, descriptions: list[dict[str, Any]]) -> int:
    """Returns the index of the part that wrote a file.

    Every part but the first keeps its files in a folder that is named after its device.
    """
    for index, description in enumerate(descriptions[1:], start=1):
        if f"/{description['device']}/" in artifact:
            return index
    return 0
