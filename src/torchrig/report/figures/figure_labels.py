"""Fits labels into a figure: shortens them, keeps them distinct, and replaces missing glyphs."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

_CONTEXT = 8  # letters kept on each side of the part that tells labels apart


def short(text: Any, length: int = 44) -> str:
    return shortened([text], length)[0]


def shortened(texts: Sequence[Any], length: int) -> list[str]:
    """Shortens labels to `length` by cutting out their middles.

    Where two labels would become equal, the start and end that they share are cut instead.
    """
    full_texts = [printable(text) for text in texts]
    labels = _distinct_short_labels(list(dict.fromkeys(full_texts)), length)
    return [labels[text] for text in full_texts]


def wrapped(text: str, width: int = 30) -> str:
    """Wraps a label. A long name without spaces breaks after an underscore."""
    if len(text) > width and " " not in text:
        underscore = text.rfind("_", 10, width)  # the first line keeps more than 10 letters
        if underscore != -1:
            text = f"{text[: underscore + 1]} {text[underscore + 1 :]}"
    return textwrap.fill(text, width)


def printable(text: Any) -> str:
    """Replaces each character that the font lacks by its code point.

    All such characters would otherwise show as the same box.
    """
    line = "".join(char if char.isprintable() else " " for char in str(text))
    missing = set(not_in_font([line]))
    return "".join(f"[U+{ord(char):04X}]" if char in missing else char for char in line)


def not_in_font(texts: Iterable[str]) -> list[str]:
    """Returns the texts' printable characters that the figures' font lacks."""
    unusual = [char for char in dict.fromkeys("".join(texts)) if not char.isascii()]
    return [char for char in unusual if char.isprintable() and ord(char) not in _font_code_points()]


@cache
def _font_code_points() -> frozenset[int]:
    """Returns the characters of matplotlib's bundled font, which is the same on every machine."""
    from matplotlib import font_manager

    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def _distinct_short_labels(texts: list[str], length: int) -> dict[str, str]:
    """Maps each of the distinct `texts` to a short label that no other has."""
    texts_by_label = defaultdict(list)
    for text in texts:
        texts_by_label[_cut_middle(text, length)].append(text)

    labels = {}
    for label, alike in texts_by_label.items():
        if len(alike) == 1:
            labels[alike[0]] = label
        else:
            labels |= _cut_shared_ends(alike, length)

    if len(set(labels.values())) < len(labels):
        # The texts differ at too many places for a label to show, so they are numbered.
        return {text: f"{labels[text]} ({number})" for number, text in enumerate(labels, start=1)}
    return labels


def _cut_middle(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    head = (length - 1) // 2
    tail = length - 1 - head
    return f"{text[:head]}…{text[-tail:]}"


def _cut_shared_ends(texts: list[str], length: int) -> dict[str, str]:
    """Maps each text to the part that tells it from the others, with a little context."""
    shared_start = len(os.path.commonprefix(texts))  # noqa: RUF071
    cut_start = max(0, shared_start - _CONTEXT)
    reversed_rests = [text[cut_start:][::-1] for text in texts]
    shared_end = len(os.path.commonprefix(reversed_rests))  # noqa: RUF071
    cut_end = max(0, shared_end - _CONTEXT)

    before = "…" if cut_start else ""
    after = "…" if cut_end else ""
    return {
        text: before + _cut_middle(text[cut_start : len(text) - cut_end], length - 2) + after
        for text in texts
    }
