"""The printed names of metrics and labels, for table headers, axes and sentences."""

import re
from collections.abc import Callable
from dataclasses import dataclass

# A user's metric or label may have one of these names too, so the printed name must not be more
# specific than the name itself.
_NAMES = {
    "gflops": "speed",
    "micro_batches": "micro-batches",
    "percent_of_peak": "share of peak",
    "rate_over_aligned": "rate relative to aligned",
    "speedup": "speed-up",
    "time_p99": "99th-percentile time",
}
_ACRONYMS = {
    **{word: word.upper() for word in ("cpu", "gpu", "mfu", "tf32", "dp", "tp", "pp", "lr")},
    **{"gpus": "GPUs", "flops": "FLOPs"},
}
# The last word of a name such as `step_s`, and the printed units that make it redundant.
_UNIT_SUFFIXES = {
    "s": ("s", "ms", "µs", "ns"),
    "bytes": ("B", "KiB", "MiB", "GiB"),
    "pct": ("%",),
    "percent": ("%",),
}


def words(name: str) -> str:
    return name.replace("_", " ")


def phrase(name: str) -> str:
    """Spells a metric or label for the middle of a sentence: `tokens/s`, `forecast MFU`."""
    if name in _NAMES:
        return _NAMES[name]
    parts = re.sub(r"_per_s(ec|econd)?(?=_|$)", "/s", name).split("_")
    return " ".join(_ACRONYMS.get(part, part) for part in parts)


def title(name: str) -> str:
    """Spells a metric or label as a header: `Tokens/s`, `MFU`, `Peak memory`."""
    return capitalized(phrase(name))


def capitalized(text: str) -> str:
    """Capitalizes the first word, unless its case may carry meaning, as in `n` or `pH`."""
    starts_with_plain_word = re.match(r"[a-z]{2,}(?![^ ,/-])", text)
    if starts_with_plain_word:
        return text[0].upper() + text[1:]
    return text


def in_a_sentence(name: str) -> str:
    """Undoes a header's capital: `Sequence length` loses it, and `MFU` keeps it."""
    if name[:1].isascii() and name[1:].islower():
        return name[:1].lower() + name[1:]
    return name


def with_unit(header: str, unit: str) -> str:
    """Adds the unit in brackets, unless the header already says it, as `Tokens/s` does."""
    unit = "×" if unit == "x" else unit
    if not unit or header.endswith(f"({unit})"):
        return header
    # A short unit such as `m` could be a word of the header by chance.
    if len(unit) > 3 and re.search(rf"(^| ){re.escape(unit)}s?( |$)", header, re.IGNORECASE):
        return header
    # A last word that only names the unit is dropped: `Step s` becomes `Step (ms)`.
    stem, _, last = header.rpartition(" ")
    if stem and (last == unit.lower() or unit in _UNIT_SUFFIXES.get(last, ())):
        header = stem
    return f"{header} ({unit})"


@dataclass(frozen=True)
class Headers:
    """How a table spells its headers. The defaults are the current spelling."""

    label: Callable[[str], str] = title
    metric: Callable[[str], str] = title
    with_unit: Callable[[str, str], str] = with_unit


def _old_with_unit(header: str, unit: str) -> str:
    return f"{header} ({unit})" if unit else header


def _old_authored_with_unit(header: str, unit: str) -> str:
    return _old_with_unit(header, "×" if unit == "x" else unit)


def _old_authored_metric(name: str) -> str:
    special = {"mfu": "MFU", "gflops": "Speed", "tokens_per_s": "Token throughput"}
    return special.get(name, words(name[:1].upper() + name[1:]))


CURRENT = Headers()
# Table layouts 1 to 3 had these headers, and `torchrig verify` redraws old archives with them.
# OLD is for the built-in tables, and OLD_AUTHORED for those that the author of a study defines.
OLD = Headers(label=words, metric=words, with_unit=_old_with_unit)
OLD_AUTHORED = Headers(label=str, metric=_old_authored_metric, with_unit=_old_authored_with_unit)
