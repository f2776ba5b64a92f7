"""Checks that the two sides of a comparison are whole, and are the runs that the user meant.

In `torchrig trace NEW --against OLD`, the traces of NEW are the new side, and OLD's the old side.
"""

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
    """Warn of `new/* --against old/*`, which puts all old files but the first on the new side.

    The sign of that is a new side on which some paths, but not all, resemble an old one.
    """
    for key in _GLOB_KEYS:
        old_keys = [key(path) for path in against]
        like_old = [str(path) for path in paths if key(path) in old_keys]
        if 0 < len(like_old) < len(paths):
            return [
                f"The new side has {listed(like_old, 1)}, which may belong to the old side."
                " --against takes one path, so name the old run's folder, or repeat the option."
            ]
    return []


def find_incomplete_sides(new: Sequence[Analysis], old: Sequence[Analysis]) -> Iterator[str]:
    """Yield an error for each trace with no work, and one if the sides have different ranks.

    A side's step is the mean over its ranks, so either would pass for a change in speed. If the
    world sizes differ too, `warn_of_different_sides` only warns of the ranks.
    """
    for side, traces in (("new", new), ("old", old)):
        for trace in traces:
            parts = trace["step_breakdown"].by_operator
            if not any(time_us for part, time_us in parts.items() if part.kind != "idle"):
                yield (
                    f"On the {side} side, {file_name(trace)} has no work in its steps. Record it"
                    " again, or leave that rank out of both sides."
                )

    world_sizes = {trace["world_size"] for trace in [*new, *old]}
    difference = _describe_different_ranks(new, old)
    if difference and len(world_sizes) == 1:
        yield f"{difference} Name the files of the same ranks on each side."


def warn_of_different_sides(new: dict[str, list[Any]], old: dict[str, list[Any]]) -> Iterator[str]:
    """Warn of files that are no traces, and of jobs of different sizes."""
    for side, results in (("new", new), ("old", old)):
        for reason in results["skipped"]:
            yield f"The {side} side leaves a file out: {reason}"

    world_sizes = {trace["world_size"] for trace in new["traces"] + old["traces"]}
    difference = _describe_different_ranks(new["traces"], old["traces"])
    if difference and len(world_sizes) > 1:
        yield difference


def _describe_different_ranks(new: Sequence[Analysis], old: Sequence[Analysis]) -> str | None:
    """Say how the sides' ranks differ, or return None if they do not.

    Any single rank may be compared with any other, so that counts as no difference.
    """
    new_ranks = _ranks(new)
    old_ranks = _ranks(old)
    if new_ranks == old_ranks or max(len(new_ranks), len(old_ranks)) == 1:
        return None
    return (
        f"The sides have different ranks: {_list_ranks(new_ranks)} on the new side, and"
        f" {_list_ranks(old_ranks)} on the old."
    )


def _ranks(traces: Sequence[Analysis]) -> list[int]:
    return sorted({trace["rank"] for trace in traces} - {None})


def _list_ranks(numbers: list[int]) -> str:
    if len(numbers) > 8:
        return f"{len(numbers)} ranks"
    return ", ".join(map(str, numbers)) or "a trace with no rank"
