"""Warns when the two sides of a comparison may not be the runs that the user meant."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchrig.core.errors import listed
from torchrig.features.profiler.traces.analysis import ranks
from torchrig.features.profiler.traces.analysis.findings import Analysis, file_name

# What the matches of one shell pattern have in common, from the loosest to the strictest.
_GLOB_KEYS: list[Callable[[Path], object]] = [
    lambda path: path.absolute().parent,
    lambda path: (path.absolute().parent, re.sub(r"\d+", "", path.name)),
    lambda path: (path.absolute().parent, ranks.RANK_IN_NAME.sub("", path.name)),
]


def misplaced(paths: Sequence[Path], against: Sequence[Path]) -> list[str]:
    """Warns of `new/* --against old/*`, where the option takes only the pattern's first match."""
    for key in _GLOB_KEYS:
        like_old = [str(path) for path in paths if key(path) in map(key, against)]
        if 0 < len(like_old) < len(paths):
            return [
                f"The new side has {listed(like_old, 1)}, which may belong to the old side."
                " --against takes one path, so name the old run's folder, or repeat the option."
            ]
    return []


def incomplete(new: dict[str, list[Any]], old: dict[str, list[Any]]) -> Iterator[str]:
    """Warns of files that add nothing to their side, and of sides with different ranks."""
    for side, found in (("new", new), ("old", old)):
        yield from (f"The {side} side leaves a file out: {text}" for text in found["skipped"])
        for each in found["traces"]:
            parts = each["step_breakdown"].by_operator
            if not any(time_us for part, time_us in parts.items() if part.kind != "idle"):
                yield f"On the {side} side, {file_name(each)} has no work in its steps."
    now, then = _ranks(new["traces"]), _ranks(old["traces"])
    if now != then and max(len(now), len(then)) > 1:
        yield (
            f"The sides are means over different ranks: {_ranks_text(now)} on the new side, and"
            f" {_ranks_text(then)} on the old."
        )


def _ranks(traces: Sequence[Analysis]) -> list[int]:
    return sorted({each["rank"] for each in traces} - {None})


def _ranks_text(numbers: list[int]) -> str:
    if len(numbers) > 8:
        return f"{len(numbers)} ranks"
    return ", ".join(map(str, numbers)) or "a trace with no rank"
