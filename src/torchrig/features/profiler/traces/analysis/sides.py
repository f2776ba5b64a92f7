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


def warn_of_misplaced_files(paths: Sequence[Path], against: Sequence[Path]) -> list[str]:
    """Warns of `new/* --against old/*`, where the option takes only the pattern's first match."""
    for key in _GLOB_KEYS:
        old_keys = [key(path) for path in against]
        like_old = [str(path) for path in paths if key(path) in old_keys]
        if 0 < len(like_old) < len(paths):
            return [
                f"The new side has {listed(like_old, 1)}, which may belong to the old side."
                " --against takes one path, so name the old run's folder, or repeat the option."
            ]
    return []


def warn_of_incomplete_sides(new: dict[str, list[Any]], old: dict[str, list[Any]]) -> Iterator[str]:
    """Warn of files that add nothing to their side, and of sides with different ranks."""
    for side, results in (("new", new), ("old", old)):
        for reason in results["skipped"]:
            yield f"The {side} side leaves a file out: {reason}"
        for trace in results["traces"]:
            parts = trace["step_breakdown"].by_operator
            if not any(time_us for part, time_us in parts.items() if part.kind != "idle"):
                yield f"On the {side} side, {file_name(trace)} has no work in its steps."

    new_ranks = _ranks(new["traces"])
    old_ranks = _ranks(old["traces"])
    if new_ranks != old_ranks and max(len(new_ranks), len(old_ranks)) > 1:
        yield (
            f"The sides are means over different ranks: {_list_ranks(new_ranks)} on the new side,"
            f" and {_list_ranks(old_ranks)} on the old."
        )


def _ranks(traces: Sequence[Analysis]) -> list[int]:
    return sorted({trace["rank"] for trace in traces} - {None})


def _list_ranks(numbers: list[int]) -> str:
    if len(numbers) > 8:
        return f"{len(numbers)} ranks"
    return ", ".join(map(str, numbers)) or "a trace with no rank"
