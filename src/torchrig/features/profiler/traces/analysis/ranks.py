"""Finds which traces are the ranks of one job, and which rank is the slowest."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import duration
from torchrig.features.profiler.traces.analysis.findings import Analysis, file_name

RANK_IN_NAME = re.compile(r"[-_]?rank[-_]?\d+")
_HANDLER_SUFFIX = ".pt.trace.json"  # of TensorBoard's handler, which names a file after its host
IMBALANCE_THRESHOLD = 0.05  # if the ranks' work differs by less, none is called the slowest


def group_into_jobs(traces: Sequence[Analysis]) -> list[list[Analysis]]:
    """Return the jobs that have several ranks.

    A job's files have the same steps, and names that differ only in digits.
    """
    with_rank = [trace for trace in traces if trace["rank"] is not None]
    jobs = []
    for alike in _group_by(with_rank, _job_signature):
        if are_one_job(alike):
            jobs.append(alike)
        else:  # such as a model2-rank0 beside a model3-rank0
            jobs += filter(are_one_job, _group_by(alike, name_without_rank))
    return jobs


def notes_on_ungrouped(traces: Sequence[Analysis]) -> list[str]:
    """Return a note for files that look like the ranks of a job, but could not be grouped."""
    grouped = {id(trace) for job in group_into_jobs(traces) for trace in job}
    ungrouped = [trace for trace in traces if id(trace) not in grouped and trace["world_size"]]
    notes = []
    for alike in _group_by(ungrouped, lambda trace: trace["world_size"]):
        if len({trace["rank"] for trace in alike}) > 1:
            notes.append(
                f"{label(alike)} are not compared as ranks. That needs one file for each rank, with"
                " the same steps, and names that differ only in digits."
            )
    return notes


def label(job: Sequence[Analysis]) -> str:
    first = file_name(job[0])
    return f"{first} and {counted(len(job) - 1, 'other')}" if len(job) > 1 else first


def are_one_job(traces: Sequence[Analysis]) -> bool:
    """Whether there are several traces, each of a different rank, with one world size."""
    ranks = {trace["rank"] for trace in traces} - {None}
    world_sizes = {trace["world_size"] for trace in traces}
    return len(traces) > 1 and len(ranks) == len(traces) and len(world_sizes) == 1


def name_without_rank(trace: Analysis) -> str:
    return RANK_IN_NAME.sub("", trace["file"])


def is_named_like_a_rank(name: str, trace_names: Iterable[str]) -> bool:
    """Whether a file's name suggests that it is one rank's trace.

    It does if it names a rank, has TensorBoard's suffix, or differs from one of `trace_names` only
    in digits.
    """
    if RANK_IN_NAME.search(name) or _HANDLER_SUFFIX in name:
        return True
    return _without_digits(name) in map(_without_digits, trace_names)


def _without_digits(name: str) -> str:
    return re.sub(r"\d", "", name.removesuffix(".gz"))


def _job_signature(trace: Analysis) -> Hashable:
    """Return what the traces of one job have in common."""
    steps = tuple(step["name"] for step in trace["steps"])
    letters = _without_digits(trace["file"].partition(".")[0])
    if _HANDLER_SUFFIX in trace["file"]:
        letters = ""  # the ranks' hosts may have any names
    is_cpu_only = trace["span_us"] is None
    return trace["world_size"], is_cpu_only, steps, letters


def _group_by(
    traces: Sequence[Analysis], key: Callable[[Analysis], Hashable]
) -> list[list[Analysis]]:
    groups = defaultdict(list)
    for trace in traces:
        groups[key(trace)].append(trace)
    return list(groups.values())


def slowest_ranks(traces: Sequence[Analysis]) -> list[dict[str, Any]]:
    """Find each job's slowest rank.

    Ranks wait for each other, so the slowest is the one with the most work outside collectives.
    """
    results = []
    for job in group_into_jobs(traces):
        fastest, *_, slowest = sorted(job, key=_work_us)
        if _work_us(slowest) > (1 + IMBALANCE_THRESHOLD) * _work_us(fastest):
            verdict = f"Rank {slowest['rank']} is the slowest of {len(job)}:"
        else:
            verdict = f"None of {len(job)} ranks is clearly the slowest: rank {slowest['rank']} has"

        kind = "compute" if slowest["span_us"] else "operator time"
        text = (
            f"{verdict} {duration(_work_us(slowest))} of {kind}, against"
            f" {duration(_work_us(fastest))} on rank {fastest['rank']}."
        )
        results.append(
            {"job": label(job), "rank": slowest["rank"], "file": slowest["file"], "text": text}
        )
    return results


def _work_us(trace: Analysis) -> float:
    """Return a rank's time outside collectives: on its devices, or else in its CPU operators."""
    if trace["span_us"]:
        return float(trace["compute_us"])
    computing = (
        operator
        for operator in trace["operators"]
        if not operator["name"].startswith(("c10d::", "gloo:"))
    )
    return float(sum(operator["self_us"] for operator in computing))
