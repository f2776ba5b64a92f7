"""Reads what a training script prints, such as `step 100: train loss 3.4, val loss 3.2`.

Each line becomes an entry, which is a dictionary of its numbers. Each number is named by the words
before it. A line that has no step or epoch belongs to the last one that was printed.
"""

import ast
import math
import re
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.metric_names import SPLIT_WORD
from torchrig.features.convergence.curves.readers import csv_files, json_files
from torchrig.features.convergence.curves.readers.columns import AXES, has_axis, headers_by_role
from torchrig.features.convergence.curves.readers.series import ENTRY, EPOCH, STEP, NotALog, Series

# Terminal escape codes, backspaces, and the `tensor(` or `np.float32(` before a number.
_DECORATION = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x08|(?:tensor|np\.float\d+)\((?=[-\dni])")
_DICTIONARY = re.compile(r"""\{\s*["'].*\}""")
_NUMBER = re.compile(
    r"""
    (?<![\w.@/-])
    (?P<number> -?(?:\d+(?:,\d+)*(?:\.\d+)?(?:e[-+]?\d+)? | nan\b | inf\b) )
    (?P<unit> [a-z%]* )
    (?P<total> \s*/\s*\d+ )?
    (?: \s\(\s*(?P<average>\d+\.\d+(?:e[-+]?\d+)?|nan)\) )?  # as an AverageMeter prints it
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[|,;:=\[\]{}\t>]|\s-+\s|\s\s|\.\s")
_STEP_NAME = re.compile(
    r"(?<!per )(?<![\w/])((global|train)[_ ])?"
    r"(step|steps|iter|iter_num|iteration|it|update|batch)$",
    re.IGNORECASE,
)
_EPOCH_NAME = re.compile(r"(?<!per )(?<![\w/])(epoch|ep)$", re.IGNORECASE)
_BATCH_COUNTER = re.compile(r"\[\s*\d+/\d+")  # as in `[ 50/400]`
_WHOLE_WORD = re.compile(r"(?<![\w/.-])[a-z]+(?![\w/.-])")
_SPLIT_OF_LINE = re.compile(rf"\b(?:split|phase|stage|mode)=({SPLIT_WORD})\b", re.IGNORECASE)
_SPLIT_AFTER_NUMBER = re.compile(rf" on (?:the )?({SPLIT_WORD})\b", re.IGNORECASE)
_HAS_PAIR = re.compile(rf"/(?:{SPLIT_WORD})", re.IGNORECASE)  # a quick test before `_PAIR`
# As in `train/val loss 3.1/3.2` and `loss (train/val): 3.1 / 3.2`.
_PAIR = re.compile(
    rf"""
    (?P<before> [a-z]+\s\(? )?
    (?P<first_split> {SPLIT_WORD} ) / (?P<second_split> {SPLIT_WORD} ) \)?
    (?P<after> [\s_][a-z]+ )? [:=\s]+
    (?P<first> [\w.+-]+ ) \s?/\s? (?P<second> [\w.+-]+ )
    """,
    re.VERBOSE | re.IGNORECASE,
)


def read_text(text: str) -> list[Series]:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as in a log that was copied from a web page
    if csv_files.is_header(text.partition("\n")[0]):
        return csv_files.read_csv(text)
    if _is_table_with_spaces(text):
        lines = text.lstrip("# ").splitlines()
        return csv_files.read_csv("\n".join("\t".join(line.split()) for line in lines))

    entries = _read_lines(text)
    axis_names = _axis_names(entries)
    if axis_names:  # what comes before the first step is the script's configuration
        return json_files.read_entries([entry for entry in entries if axis_names & entry.keys()])
    return _read_without_steps(entries)


def _read_lines(text: str) -> list[dict[str, Any]]:
    """Return an entry for each line that has named numbers or a dictionary."""
    entries = []
    position: dict[str, Any] = {}  # the step and the epoch that were printed last
    for line in _DECORATION.sub("", text).split("\n"):
        entry = _read_dictionary(line)
        if entry is not None:
            if not any(role in AXES for role in headers_by_role(entry)):
                entry |= position
        elif "%|" in line:  # a progress bar, which shows stale and smoothed values
            continue
        else:
            entry = _read_line(line)
            if EPOCH in entry:
                position = {}  # the last step may be of the epoch before
            position |= {axis: entry[axis] for axis in (STEP, EPOCH) if axis in entry}
            entry = entry | position if entry else {}
        if entry:
            entries.append(entry)
    return entries


def _is_table_with_spaces(text: str) -> bool:
    """Whether it starts with a header and a row of numbers, as `numpy.savetxt` writes them."""
    header, _, rest = text.partition("\n")
    headers = header.lstrip("# ").split()
    cells = rest.partition("\n")[0].split()
    is_row_of_numbers = all(map(_NUMBER.match, cells))
    return len(cells) == len(headers) > 1 and is_row_of_numbers and has_axis(headers)


def _axis_names(entries: list[dict[str, Any]]) -> set[str]:
    roles = headers_by_role({name for entry in entries for name in entry})
    return {*roles.get(STEP, []), *roles.get(EPOCH, [])}


def _read_without_steps(entries: list[dict[str, Any]]) -> list[Series]:
    """Read a log that has no steps or epochs, by numbering each metric's values from 1."""
    if not any(metric_names.direction(name) for entry in entries for name in entry):
        raise NotALog("It has no line such as `step 100: val loss 3.2`.")
    numbered = [entry | {STEP: number} for number, entry in enumerate(entries)]
    return [
        replace(series, steps=np.arange(1, len(series.steps) + 1, dtype=float), unit=ENTRY)
        for series in json_files.read_entries(numbered)
    ]


def _read_dictionary(line: str) -> dict[str, Any] | None:
    """Return the JSON object or the Python dictionary in a line, such as Trainer prints."""
    match = _DICTIONARY.search(line)
    if not match:
        return None
    try:
        entry = json_files.DECODER.decode(match[0])
    except ValueError:
        try:
            entry = ast.literal_eval(re.sub(r"(?<=: )-?(nan|inf)\b", "'nan'", match[0]))
        except (ValueError, SyntaxError, TypeError):
            return None
    if not isinstance(entry, dict):
        return None

    # The words before it may give its step and its data, as in `step 100 val {...}`.
    prefix = line[: match.start()]
    counters = _read_line(prefix)
    result = {axis: counters[axis] for axis in (STEP, EPOCH) if axis in counters}
    split = _last_split(_SEPARATOR.split(prefix.rstrip(" :=]"))[-1])
    for key, value in entry.items():
        name = str(key)
        needs_split = split and metric_names.direction(name) and not metric_names.split_of(name)
        result[f"{split} {name}" if needs_split else name] = value
    return result


def _last_split(text: str) -> str | None:
    """Return the data that the last word such as `validation` in the text names."""
    words = reversed(_WHOLE_WORD.findall(text.lower()))
    return next(filter(None, map(metric_names.SPLIT_BY_WORD.get, words)), None)


def _spell_out_pair(pair: re.Match[str]) -> str:
    """Rewrite `train/val loss 3.1/3.2` as `train loss 3.1, val loss 3.2`."""
    name = pair["after"] or pair["before"] or ""
    name = name.strip(" _(")
    return (
        f"{pair['first_split']} {name} {pair['first']},"
        f" {pair['second_split']} {name} {pair['second']}"
    )


def _read_line(line: str) -> dict[str, Any]:
    """Return a line's numbers by their names. Of two with the same name, the first counts.

    `step 100: val loss 3.2` gives {"step": 100, "val loss": 3.2}. NaN becomes infinity, since in a
    table NaN means that nothing was logged.
    """
    entry: dict[str, Any] = {}
    if _HAS_PAIR.search(line):
        line = _PAIR.sub(_spell_out_pair, line)
    # A word such as `validation` holds for the rest of its line.
    split_of_line = _SPLIT_OF_LINE.search(line)
    split = _last_split(split_of_line[1]) if split_of_line else None
    last_name = ""
    last_end = 0
    for match in _NUMBER.finditer(line):
        words_before = line[last_end : match.start()]
        last_end = match.end()
        split = _last_split(words_before) or split

        name = _SEPARATOR.split(words_before.rstrip(" \t:=[#"))[-1].strip(" -*()'\"")
        is_batch_counter = not name and match["total"] and last_name == EPOCH  # Epoch 3 [50/400]
        digits = match["number"].replace(",", "")
        is_count = digits.isdigit() and not match["unit"]
        if is_count and (is_batch_counter or _STEP_NAME.search(name)):
            name = STEP
        elif _EPOCH_NAME.search(name) and not match["unit"]:
            name = EPOCH
        elif not name or "," in match["number"] or _has_role(name):
            continue
        elif name.lower() in metric_names.SPLIT_BY_WORD:
            if match["unit"] not in ("", "%"):  # a duration, as in `eval 12s`
                continue
            if metric_names.split_of(last_name):  # as in `loss train 3.1, val 3.2`
                name = f"{name} {metric_names.without_split(last_name)}"
        elif not metric_names.split_of(name):
            split_after = _SPLIT_AFTER_NUMBER.match(line, match.end())
            own_split = split_after[1] if split_after else split
            name = f"{own_split} {name}" if own_split else name

        # In `[50/400] Loss 3.2 (3.4)`, an AverageMeter has printed the batch's value and the mean.
        is_meter = match["average"] and _BATCH_COUNTER.search(line)
        value = float(match["average"] if is_meter else digits)
        entry.setdefault(name, value if math.isfinite(value) else math.inf)
        last_name = name
    return entry


@cache
def _has_role(name: str) -> bool:
    """Whether a table would take a column of this name for a label or an axis.

    A number that is printed as `seed 3` or `tokens 4096` must not label or count the entries.
    """
    return bool(headers_by_role([name]))
