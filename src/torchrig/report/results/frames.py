"""Rows as a pandas DataFrame: a line for each row, and a column for each label."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from torchrig.core.record import Row, free_name, number, warn
from torchrig.report.results.records import Results, label_names

FIELDS = ("experiment", "metric", "value", "low", "high", "unit", "warnings")
ROW = "_row"  # this column holds each row's own dict, for code that formats or draws the row


def results_frame(results: Results) -> pd.DataFrame:
    """Builds the DataFrame that users get.

    A label whose values share one type gets a pandas dtype.
    """
    entry_rows = list(results.rows())
    frame = rows_frame([row for _, _, row in entry_rows]).drop(columns=ROW)
    frame.insert(0, "experiment", pd.Series([entry for entry, _, _ in entry_rows], dtype=str))
    warnings = []
    for _, job, row in entry_rows:
        if job["status"] == "failed":
            warn(row, "failed: its job failed a check")
        warnings.append(warnings_text(row))
    frame.insert(FIELDS.index("warnings"), "warnings", pd.Series(warnings, dtype=str))
    for column in frame.columns.difference(list(FIELDS)):
        frame[column] = _infer_dtype(frame[column])
    return frame


def warnings_text(row: Row) -> str:
    """Returns all of a row's warnings as one cell, which is empty if it has none."""
    return " | ".join(row.get("warnings", []))


def rows_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Builds a DataFrame whose labels stay Python objects, so 1 and "1" differ.

    A missing label is None.
    """
    columns = {
        "metric": pd.Series([row.get("metric", "") for row in rows], dtype=str),
        "value": pd.Series([number(row) for row in rows], dtype=float),
        "low": pd.Series([row.get("low") for row in rows], dtype=float),
        "high": pd.Series([row.get("high") for row in rows], dtype=float),
        "unit": pd.Series([row["unit"] for row in rows], dtype=str),
    }
    for name, column in label_columns(label_names(rows)).items():
        columns[column] = pd.Series([row["labels"].get(name) for row in rows], dtype=object)
    return pd.DataFrame(columns | {ROW: pd.Series(list(rows), dtype=object)})


def label_columns(names: Iterable[str]) -> dict[str, str]:
    """Maps labels to column names. One that clashes with a field gets a prefix: `label_value`."""
    columns = {name: name for name in names}
    for name in columns.keys() & {*FIELDS, ROW}:
        columns[name] = free_name(name, {*FIELDS, ROW, *columns.values()}, "label")
    return columns


def label_texts(rows: Sequence[Row]) -> pd.DataFrame:
    """Returns the labels as printed text, in columns under their own names."""
    texts = [{name: str(value) for name, value in row["labels"].items()} for row in rows]
    return pd.DataFrame(texts, index=range(len(rows))).fillna("")


def where(frame: pd.DataFrame, /, **wanted: Any) -> pd.DataFrame:
    """Selects the lines with the wanted values. A column that is given as None must be missing."""
    for name, value in wanted.items():
        if name not in frame:
            frame = frame if value is None else frame.iloc[:0]
        elif value is None:
            frame = frame[frame[name].isna()]
        else:
            frame = frame[frame[name] == value]
    return frame


def finite(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[frame["value"].abs() < math.inf]


def rows_of(frame: pd.DataFrame) -> list[Row]:
    return list(frame[ROW])


def largest(frame: pd.DataFrame) -> Row:
    return rows_of(frame)[int(frame["value"].argmax())]


def smallest(frame: pd.DataFrame) -> Row:
    return rows_of(frame)[int(frame["value"].argmin())]


def _infer_dtype(labels: pd.Series) -> pd.Series:
    """Gives a column of labels a pandas dtype, if its values share one type."""
    types = {type(value) for value in labels if value is not None}
    if len(types) != 1:
        return labels
    if labels.isna().any() and types <= {int, bool}:
        # NumPy's own types would turn them into floats.
        return pd.Series(labels.tolist(), dtype="Int64" if int in types else "boolean")
    return pd.Series(labels.tolist())
