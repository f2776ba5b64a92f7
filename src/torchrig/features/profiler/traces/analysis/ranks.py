"""Which traces are the ranks of one job, and which rank is the slowest."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import duration
from torchrig.features.profiler.traces.analysis.findings import Analysis, file_name

RANK_IN_NAME = re.compile(r"[-_]?rank[-_]?\d+")
IMBALANCE_THRESHOLD = 0.05  # if the ranks' work differs by less, none is called the slowest


def jobs(traces: Sequence[Analysis]) -> list[list[Analysis]]:
    """Groups traces into jobs.

    A job's files have the same steps, and names that differ only in digits.
    """
    found = []
    for alike in _grouped([each for each in traces if each["rank"] is not None], _job_signature):
        if are_one_job(alike):
            found.append(alike)
        else:  # such as a model2-rank0 beside a model3-rank0
            found += filter(are_one_job, _grouped(alike, name_without_rank))
    return found


def not_grouped(traces: Sequence[Analysis]) -> list[str]:
    """Returns a note for files that look like the ranks of a job, but could not be grouped."""
    grouped = {id(each) for job in jobs(traces) for each in job}
    alone = [each for each in traces if id(each) not in grouped and each["world_size"]]
    return [
        f"{label(alike)} are not compared as ranks. That needs one file for each rank, with the"
        " same steps, and names that differ only in digits."
        for alike in _grouped(alone, lambda each: each["world_size"])
        if len({each["rank"] for each in alike}) > 1
    ]


def label(job: Sequence[Analysis]) -> str:
    first = file_name(job[0])
    return f"{first} and {counted(len(job) - 1, 'other')}" if len(job) > 1 else first


def are_one_job(traces: Sequence[Analysis]) -> bool:
    ranks = {each["rank"] for each in traces} - {None}
    return len(ranks) == len(traces) > 1 and len({each["world_size"] for each in traces}) == 1


def name_without_rank(found: Analysis) -> str:
    return RANK_IN_NAME.sub("", found["file"])


def _job_signature(found: Analysis) -> Hashable:
    steps = tuple(step["name"] for step in found["steps"])
    letters = re.sub(r"\d", "", found["file"].partition(".")[0])
    if ".pt.trace.json" in found["file"]:  # TensorBoard's handler names it after the host
        letters = ""
    return found["world_size"], found["span_us"] is None, steps, letters


def _grouped(
    traces: Sequence[Analysis], key: Callable[[Analysis], Hashable]
) -> list[list[Analysis]]:
    groups = defaultdict(list)
    for each in traces:
        groups[key(each)].append(each)
    return list(groups.values())


def slowest_ranks(traces: Sequence[Analysis]) -> list[dict[str, Any]]:
    """Finds each job's slowest rank.

    Ranks wait for each other, so it is the one with the most work outside collectives.
    """
    found = []
    for ranks in jobs(traces):
        fastest, *_, slowest = sorted(ranks, key=_work_us)
        kind = "compute" if slowest["span_us"] else "operator time"
        verdict = f"Rank {slowest['rank']} is the slowest of {len(ranks)}:"
        if _work_us(slowest) <= (1 + IMBALANCE_THRESHOLD) * _work_us(fastest):
            verdict = (
                f"None of {len(ranks)} ranks is clearly the slowest: rank {slowest['rank']} has"
            )
        text = (
            f"{verdict} {duration(_work_us(slowest))} of {kind}, against"
            f" {duration(_work_us(fastest))} on rank {fastest['rank']}."
        )
        found.append(
            {"job": label(ranks), "rank": slowest["rank"], "file": slowest["file"], "text": text}
        )
    return found


def _work_us(found: Analysis) -> float:
    if found["span_us"]:
        return float(found["compute_us"])
    computing = (o for o in found["operators"] if not o["name"].startswith(("c10d::", "gloo:")))
    return float(sum(operator["self_us"] for operator in computing))
