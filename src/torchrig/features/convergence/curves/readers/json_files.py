"""Reads JSON and JSON lines: Trainer's state, lists of entries, and TensorBoard's downloads."""

import json
import math
from typing import Any

import pandas as pd

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.readers.columns import has_axis
from torchrig.features.convergence.curves.readers.series import EPOCH, NotALog, Series
from torchrig.features.convergence.curves.readers.table import read_table

# In a table, NaN is a cell that was not logged, so a logged NaN becomes infinity.
DECODER = json.JSONDecoder(parse_constant=lambda _: math.inf)


def read_json(text: str) -> list[Series]:
    documents = _decode_all(text)
    if not documents:
        raise NotALog("It is empty.")
    content = documents[0] if len(documents) == 1 else documents

    if isinstance(content, dict):  # unwrap the state of transformers' Trainer, or a history
        content = content.get("log_history", content.get("history", content))
    if isinstance(content, dict):
        return _read_lists(content)
    if isinstance(content, list) and all(isinstance(entry, dict) for entry in content):
        return read_entries(content)
    if isinstance(content, list) and all(map(_is_tensorboard_point, content)):
        points = [[step, value] for _wall_time, step, value in content]
        return read_table(pd.DataFrame(points, columns=["step", "value"]))
    raise NotALog("It holds no list of logged entries.")


def read_entries(entries: list[dict[str, Any]]) -> list[Series]:
    """Read entries such as {"step": 10, "loss": 3.2}. Nested keys are joined, as in `val/loss`."""
    if not entries:
        raise NotALog("It has no logged numbers.")
    cells = pd.DataFrame(entries)
    if _nested_headers(cells):
        cells = pd.json_normalize(entries, sep="/")
    return read_table(cells.drop(columns=_nested_headers(cells)).rename(columns=str))


def _nested_headers(cells: pd.DataFrame) -> list[str]:
    headers = [header for header in cells.columns if cells[header].dtype == object]
    return [header for header in headers if {dict, list} & set(map(type, cells[header]))]


def _decode_all(text: str) -> list[Any]:
    """Return the file's one document, or one for each line."""
    try:
        return [DECODER.decode(text)]
    except json.JSONDecodeError as error:
        has_more_documents = error.msg == "Extra data"
        if text.strip() and not has_more_documents:
            raise RigError(f"It is not JSON: {error}. Was it cut off?") from None

    documents = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                documents.append(DECODER.decode(line))
        except json.JSONDecodeError:
            raise RigError(f"Line {number} is not JSON. If it was cut off, delete it.") from None
    return documents


def _is_tensorboard_point(point: Any) -> bool:
    """TensorBoard's download is a list of [wall time, step, value]."""
    if not isinstance(point, list) or len(point) != 3:
        return False
    wall_time = point[0]
    return isinstance(wall_time, float) and wall_time > 1e9  # a Unix time after 2001


def _read_lists(content: dict[str, Any]) -> list[Series]:
    """Read a list for each metric. Without steps, as in Keras's history, the items are epochs."""
    lists = _find_lists(content)
    split_entries = []
    for name, entries in lists.items():  # as in {"train": [entries], "val": [entries]}
        if metric_names.split_of(name) and all(isinstance(entry, dict) for entry in entries):
            split_entries += [{"split": name} | entry for entry in entries]
    if split_entries and has_axis(split_entries[0]):
        return read_entries(split_entries)

    if not any(values and isinstance(values[0], float) for values in lists.values()):
        raise NotALog("It holds no list of logged entries.")
    if len(set(map(len, lists.values()))) > 1:
        raise RigError(
            "Its lists differ in length, so their steps are unknown. Log entries instead."
        )

    entries = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if not has_axis(lists):
        entries = [entry | {EPOCH: epoch} for epoch, entry in enumerate(entries, start=1)]
    return read_entries(entries)


def _find_lists(content: dict[str, Any], prefix: str = "") -> dict[str, list[Any]]:
    """Return the lists by their joined keys, as in `val/loss`."""
    lists = {}
    for name, value in content.items():
        if isinstance(value, list):
            lists[prefix + name] = value
        elif isinstance(value, dict) and has_axis(content) and all(map(str.isdigit, value)):
            lists[prefix + name] = list(value.values())  # a column, as pandas writes it
        elif isinstance(value, dict) and (
            metric_names.split_of(name) or metric_names.direction(name)
        ):
            lists |= _find_lists(value, f"{prefix}{name}/")
    return lists
