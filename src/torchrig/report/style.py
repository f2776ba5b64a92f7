"""One colour, marker and printed name for each series, throughout a study.

A series has a slot, which is an index into the palette and the markers. Built-in variants have
fixed slots. Any other series gets the least used slot that is free in all the plots that show it.

"The author's names" are the config's `names`, which say what to print for a label, value or metric.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchrig.report.headers import in_a_sentence

# Okabe and Ito's colour-blind-safe palette, with two of Paul Tol's.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
SKY = "#56B4E9"
PINK = "#CC79A7"
INDIGO = "#332288"
OLIVE = "#999933"
GREY = "#777777"
_PALETTE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INDIGO, OLIVE)
MARKERS = "os^Dv<>P"
# Built-in variants that appear in one plot. A name's position in its family is its slot.
_FAMILIES = (
    ("float32", "bfloat16", "float16", "int8", "tf32", "float8", "float64"),
    (
        "ddp",
        "ddp_autocast",
        "zero1",
        "fsdp2",
        "ddp_accumulate",
        "ddp_fp16_gradients",
        "nn.DataParallel",
    ),
    ("gpipe", "1f1b", "interleaved", "split", "split in one process"),
    ("own", "dtensor", "sequence", "mesh"),
    ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "send_receive", "all_to_all"),
    ("ep", "ep_fsdp2", "ring", "ring_fsdp2", "all_to_all_fsdp2"),
    ("forward", "backward", "optimizer", "data"),
)
# The separators in a title such as `WHAT by LABEL: MODEL (LABEL=VALUE)`. A split keeps them.
_TITLE_PARTS = re.compile(r"( by |: |, | \(|=|\)$)")
# A word after one of these is English, as in "the baseline's", and not a label's value.
_DETERMINERS = ("the", "a", "an", "each", "every", "its", "their", "any", "no", "this")
# One of the words in {}, where it stands alone and is no part of a path or of `label=value`.
_WORD = r"(?<![\w./=-])(?:{})(?![\w/=-]|\.\w)"
_LABEL = r"(?<![\w./-])(?P<label>[\w.]+)=(?P<value>[\w.+-]*\w)"
# A value may be called `a`. That word is the article, unless a verb or the like follows it.
_ARTICLE_A = re.compile(r"a (?!(?:takes|is|has|ends|needs|and|or|at|for|from|in)\b)\w")
_FIXED_SLOTS = {name: slot for family in _FAMILIES for slot, name in enumerate(family)} | {"": 0}


@dataclass
class SeriesStyle:
    """The colour, marker and printed name of each series in one plot.

    `assign_styles` makes them agree with those of the study's other plots.
    """

    series: list[str]
    slots: dict[str, int] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)  # the plot's other texts that `names` applies to

    @staticmethod
    def of(series: Iterable[Any]) -> "SeriesStyle":
        styles = SeriesStyle(list(dict.fromkeys(map(str, series))))
        assign_styles([styles], {})
        return styles

    def colour(self, name: Any) -> str:
        """Returns the series' colour, which is grey for a baseline."""
        if str(name).startswith(("single device", "defaults")):
            return GREY
        return _PALETTE[self.slots[str(name)] % len(_PALETTE)]

    def marker(self, name: Any) -> str:
        """Returns the series' marker.

        When the palette is used up, a colour repeats with another marker.
        """
        lap, colour_index = divmod(self.slots[str(name)], len(_PALETTE))
        return MARKERS[(colour_index + lap) % len(MARKERS)]

    def printed(self, text: Any) -> str:
        return printed(text, self.names)


def series_name(names: Sequence[str], labels: dict[str, Any]) -> str:
    """Names a series by the values of the labels `names`. A number is written as in `batch=8`."""
    return ", ".join(
        labels[name] if isinstance(labels[name], str) else f"{name}={labels[name]}"
        for name in names
    )


def printed_title(title: str, names: Mapping[str, str], values: Collection[str] = ()) -> str:
    """Puts the author's names into a title of the form `WHAT by LABEL: MODEL (LABEL=VALUE)`.

    The labels' `values` are also renamed inside those parts, as in `Difference from baseline`.
    """
    parts = [  # separators included
        names.get(part) or renamed(part, names, values) for part in _TITLE_PARTS.split(title)
    ]
    if len(parts) > 1 and parts[1] == " by ":  # the parts begin with WHAT, " by " and LABEL
        parts[2] = in_a_sentence(parts[2])
    return "".join(parts)


def printed(text: Any, names: Mapping[str, str]) -> str:
    """Returns the author's name for `text`, or else renames the words in `a, label=value`."""
    if str(text) in names:
        return names[str(text)]
    parts = []
    for part in str(text).split(", "):
        words = [names.get(word, word) for word in part.split("=", 1)]
        parts.append("=".join(words))
    return ", ".join(parts)


def printed_label(label: str, value: Any, names: Mapping[str, str]) -> str:
    """Returns `label=value` with the author's names, for the middle of a sentence."""
    name = in_a_sentence(names[label]) if label in names else label
    return f"{name}={names.get(str(value), value)}"


def renamed(text: str, names: Mapping[str, str], values: Collection[str]) -> str:
    """Puts the author's names into sentences: in each `label=value`, and for each of `values`.

    `values` are the labels' values that the text may mention. Other keys of `names`, such as the
    metric `time`, are left alone, since a sentence also uses them as plain words.
    """
    words = sorted((value for value in values if value in names), key=len, reverse=True)
    pattern = _LABEL
    if words:
        pattern += "|" + _WORD.format("|".join(map(re.escape, words)))

    def rename(match: re.Match[str]) -> str:
        if match["label"]:
            return printed_label(match["label"], match["value"], names)
        word_before = text[: match.start()].removesuffix(" ").rpartition(" ")[2]
        if word_before.lower() in _DETERMINERS or _ARTICLE_A.match(text, match.start()):
            return match[0]
        return names[match[0]]

    return re.sub(pattern, rename, text)


def renamable(text: Any) -> set[str]:
    """Returns the keys of `names` that could change how a text or a title is printed."""
    return {str(text), *_TITLE_PARTS.split(str(text)), *re.split(", |=", str(text))}


def assign_styles(plots: Sequence[SeriesStyle], names: Mapping[str, str]) -> None:
    """Gives each series one style for all plots. Those that the author named choose first.

    Series that share a plot get different colours, unless there are more than the palette has.
    """
    slots = dict(_FIXED_SLOTS)
    uses = Counter[int]()
    all_series = dict.fromkeys(name for styles in plots for name in styles.series)
    named_series = [name for name in names if name in all_series]

    for name in [*named_series, *all_series]:
        if name in slots:
            continue
        taken: set[int] = set()
        for styles in plots:
            if name in styles.series:
                taken |= {slots[other] for other in styles.series if other in slots}
        free = [slot for slot in range(len(taken) + len(_PALETTE)) if slot not in taken]
        # A slot beyond the palette repeats a colour, so it is the last choice.
        slots[name] = min(free, key=lambda slot: (slot // len(_PALETTE), uses[slot], slot))
        uses[slots[name]] += 1

    for styles in plots:
        styles.slots = slots
        styles.names = {**names, **styles.names}
