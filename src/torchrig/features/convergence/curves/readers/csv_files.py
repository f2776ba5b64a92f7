"""Reads the cells of a CSV file, and refuses rows that do not line up with its header."""

import csv
import io
import itertools
from collections import Counter

import pandas as pd

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves.readers.columns import has_axis
from torchrig.features.convergence.curves.readers.series import NotALog, Series
from torchrig.features.convergence.curves.readers.table import read_table

_MOST_TITLE_LINES = 20  # the header is looked for in this many lines, since a title may precede it


def _delimiter_of(line: str) -> str:
    return max(",;\t", key=line.count)


def is_header(line: str) -> bool:
    cells = line.split(_delimiter_of(line))
    return len(cells) > 1 and has_axis(cells) and not line.lstrip().startswith(("{", "["))


def read_csv(text: str) -> list[Series]:
    """Return the series in a CSV file's text.

    Cells are read as text, since an empty cell was not logged, while one that says NaN was.
    """
    first_lines = list(itertools.islice(io.StringIO(text), _MOST_TITLE_LINES))
    if not text.strip():
        raise NotALog("It is empty.")
    header_index = next((index for index, line in enumerate(first_lines) if is_header(line)), None)
    if header_index is None:
        raise NotALog(f"It has no column of steps or epochs: {first_lines[0].strip()!r:.200}.")

    lines = itertools.islice(io.StringIO(text), header_index, None)
    delimiter = _delimiter_of(first_lines[header_index])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header_cells = next(reader)
    headers = [cell.strip() for cell in header_cells]
    while not headers[-1]:
        headers.pop()
    for header, count in Counter(headers).items():
        if header and count > 1:
            raise RigError(f"It has {count} columns called {header!r}. Give each its own name.")

    width = len(headers)
    rows = []
    for row in reader:
        # A resumed run may write its header again.
        if not any(row) or row == header_cells or row[0].startswith("#"):
            continue
        if len(row) < width or any(cell.strip() for cell in row[width:]):
            raise RigError(
                f"Line {header_index + reader.line_num} has {len(row)} cells under {width} headers,"
                " so its columns may be shifted. Mend that line or the header."
            )
        rows.append(row[:width])

    cells = pd.DataFrame(rows, columns=headers, dtype=object)
    return read_table(cells.loc[:, cells.columns != ""])  # pandas writes its index with no header
