"""Matches a job's collectives across ranks, and splits each into waiting and transfer time.

All ranks leave a collective together. So the rank that arrives last spends the least time in it,
and that time is the transfer. The other ranks spend the rest of their time waiting for that rank.

Here a "job" is the analyses of one run's traces, one for each rank.
"""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from statistics import fmean, median
from typing import Any, NamedTuple

from torchrig.core.bus_bandwidth import bus_factor
from torchrig.core.errors import counted
from torchrig.core.formatting import duration
from torchrig.features.profiler.traces.analysis import cpu, gpu, kernels, ranks
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.event_model import CollectiveInfo, Spans, Trace
from torchrig.features.profiler.traces.operator_inputs import ITEM_BYTES

LATE_THRESHOLD = 0.1  # a rank is late if another waits for it this share of the transfer time
Line = dict[str, Any]
_PAIRWISE = ("send", "recv")
# An Ascend NPU appends numbers to the name of each call, which would keep calls from matching.
_NUMBERED = re.compile(r"(?<=^hcom_)(\D+?)[_\d]+$")
_JITTER_US = 1000  # by which even a short collective's ends may differ between ranks
_END_US = attrgetter("end_us")


class CollectiveCall(NamedTuple):
    """One rank's call of a collective, which lasted `time_us`."""

    end_us: float
    time_us: float
    collective: CollectiveInfo


MatchedCalls = dict[int, CollectiveCall]  # the calls that belong together, by rank
Series = dict[int, list[CollectiveCall]]  # all calls of one kind of collective, by rank
# By (a group's first rank, any rank of the group): how far the latter's clock is ahead, in µs.
ClockOffsets = dict[tuple[int, int], float]


def find_calls(
    trace: Trace, activity: gpu.DeviceActivity, world_size: int | None
) -> list[CollectiveCall]:
    """Return a rank's collectives by start time, without sends and receives."""
    if activity.work:
        calls = list(_calls_on_device(trace, activity, world_size))
    else:
        calls = list(_calls_on_cpu(trace, world_size))
    calls = [call for call in calls if call.collective.name.partition(" ")[0] not in _PAIRWISE]
    return sorted(calls, key=lambda call: call.end_us - call.time_us)


def _calls_on_cpu(trace: Trace, world_size: int | None) -> Iterator[CollectiveCall]:
    for spans in trace.threads.values():
        for index, name in enumerate(spans.name):
            if cpu.is_collective(name):
                length = spans.length[index]
                collective = _read_annotation(spans, index, world_size)
                yield CollectiveCall(spans.start[index] + length, length, collective)


def _calls_on_device(
    trace: Trace, activity: gpu.DeviceActivity, world_size: int | None
) -> Iterator[CollectiveCall]:
    """Describe each communication kernel by its arguments, its annotation, or else its name."""
    readable_name = cache(kernels.readable)
    communication = activity.work_in_lane("communication")
    for spans, stack, work in gpu.launch_stacks(trace, communication, activity.launches):
        start, length, kernel, correlation = work
        annotations = [index for index in stack if spans.name[index].startswith("nccl:")]
        if correlation in trace.collectives:
            collective = trace.collectives[correlation]
        elif annotations:
            collective = _read_annotation(spans, annotations[-1], world_size)
        else:
            collective = CollectiveInfo(_NUMBERED.sub(r"\1", readable_name(kernel)))

        is_batch_of_sends = collective.name == "coalesced" and "SendRecv" in kernel
        if not is_batch_of_sends:
            yield CollectiveCall(start + length, length, collective)


def _read_annotation(spans: Spans, index: int, world_size: int | None) -> CollectiveInfo:
    """Read a span such as `gloo:all_reduce`. It has the input's shape, but no process group."""
    name = spans.name[index].partition(":")[2]
    inputs = spans.inputs.get(index)
    if not inputs or not world_size:
        return CollectiveInfo(name)
    dtype = inputs.dtype(0)
    if not dtype:
        return CollectiveInfo(name)

    try:
        size = ITEM_BYTES[dtype] * int(math.prod(inputs.shapes()[0]))
    except (TypeError, ValueError, LookupError):
        return CollectiveInfo(name)
    if "gather" in name or name == "scatter":  # these record only one rank's share
        size *= world_size
    return CollectiveInfo(name, group_size=world_size, bytes=size)


def _match_calls(
    calls_by_rank: dict[int, list[CollectiveCall]],
) -> tuple[list[MatchedCalls], Counter[str]]:
    """Return the calls that belong together, and the number of unmatched calls by name.

    Within a group, every rank makes the same calls in the same order. But traces may begin at
    different calls, or lack some, so calls are matched only if they also ended at the same time.
    """
    all_series: dict[CollectiveInfo, Series] = defaultdict(lambda: defaultdict(list))
    for rank, calls in calls_by_rank.items():
        for call in calls:
            all_series[_shared_by_ranks(call.collective)][rank].append(call)
    offsets = _estimate_clock_offsets(all_series.values())

    matched: list[MatchedCalls] = []
    unmatched = Counter[str]()
    for collective, series in all_series.items():
        by_order = [match for match in _match_by_order(series) if _end_together(match, offsets)]
        by_time = [
            match for match in _match_by_time(series, offsets) if _end_together(match, offsets)
        ]
        best = max(by_order, by_time, key=len)
        matched += best
        call_count = sum(len(calls) for calls in series.values())
        unmatched[collective.name] += call_count - len(best) * len(series)

    matched.sort(key=lambda match: match[min(match)].end_us)
    return matched, +unmatched  # the plus drops the counts of zero


def _match_by_order(series: Series) -> list[MatchedCalls]:
    """Match the n-th call of every rank, if all ranks have equally many calls."""
    call_counts = {len(calls) for calls in series.values()}
    if len(series) < 2 or len(call_counts) > 1:
        return []
    return [dict(zip(series, calls, strict=True)) for calls in zip(*series.values(), strict=True)]


def _match_by_time(series: Series, offsets: ClockOffsets) -> list[MatchedCalls]:
    """Match each call of the first rank with the call of each peer that ends nearest to it.

    The match is kept only if the first rank's call is also the nearest to each of those calls.
    """
    first_rank = min(series)
    if len(series) < 2 or any((first_rank, rank) not in offsets for rank in series):
        return []
    sorted_calls = {rank: sorted(calls, key=_END_US) for rank, calls in series.items()}

    matches = []
    for call in sorted_calls[first_rank]:
        match = {
            rank: _nearest(calls, call.end_us + offsets[first_rank, rank])
            for rank, calls in sorted_calls.items()
        }
        peer_ends = [peer.end_us - offsets[first_rank, rank] for rank, peer in match.items()]
        if all(_nearest(sorted_calls[first_rank], end_us) is call for end_us in peer_ends):
            matches.append(match)
    return matches


def _nearest(calls: list[CollectiveCall], end_us: float) -> CollectiveCall:
    after = bisect_left(calls, end_us, key=_END_US)
    return min(calls[max(0, after - 1) : after + 1], key=lambda call: abs(call.end_us - end_us))


def _shared_by_ranks(collective: CollectiveInfo) -> CollectiveInfo:
    """Return what all ranks record alike. In an all-to-all, each may send a different amount."""
    if "alltoall" in collective.name.lower().replace("_", ""):
        return collective._replace(bytes=None)
    return collective


def _estimate_clock_offsets(all_series: Iterable[Series]) -> ClockOffsets:
    """A rank's offset from its group's first rank is the median gap between their calls' ends."""
    gaps = defaultdict(list)
    for series in all_series:
        for match in _match_by_order(series):
            first_rank = min(match)
            for rank, call in match.items():
                gaps[first_rank, rank].append(call.end_us - match[first_rank].end_us)
    return {rank_pair: median(gaps_us) for rank_pair, gaps_us in gaps.items()}


def _end_together(match: MatchedCalls, offsets: ClockOffsets) -> bool:
    """Whether the calls end at about the same time, on the first rank's clock."""
    first_rank = min(match)
    ends = [call.end_us - offsets[first_rank, rank] for rank, call in match.items()]
    longest_us = max(call.time_us for call in match.values())
    return max(ends) - min(ends) <= _JITTER_US + longest_us / 4


def analyse_jobs(traces: Sequence[Analysis]) -> list[dict[str, Any]]:
    """Analyse the collectives of each job among `traces` that has any."""
    results = []
    for job in ranks.group_into_jobs(traces):
        calls_by_rank = {trace["rank"]: trace["collective_calls"] for trace in job}
        matched, unmatched = _match_calls(calls_by_rank)
        if not matched and not unmatched:
            continue

        calls = [_split_time(match) for match in matched]
        sentences = [*_findings(calls, len(job)), *_caveats(job, matched, unmatched)]
        results.append(
            {
                "job": ranks.label(job),
                "files": [trace["file"] for trace in job],
                "calls": calls,
                "kinds": _sum_by_kind(calls),
                "late_rank": _most_often_late(calls),
                "text": " ".join(sentences),
            }
        )
    return results


def _split_time(match: MatchedCalls) -> Line:
    """Split a collective's time into waiting and transfer.

    Only durations are used, so the hosts' clocks need not agree.
    """
    times_us = [call.time_us for call in match.values()]
    last_rank = min(match, key=lambda rank: match[rank].time_us)
    transfer_us = match[last_rank].time_us
    collective = match[last_rank].collective
    is_late = max(times_us) > (1 + LATE_THRESHOLD) * transfer_us

    bus_bytes = None
    if collective.bytes and collective.group_size:
        bus_bytes = collective.bytes * bus_factor(collective.name, collective.group_size)
    return {
        "collective": collective.name,
        "ranks": sorted(match),
        "bytes": collective.bytes,
        "waiting_us": fmean(times_us) - transfer_us,
        "transfer_us": transfer_us,
        "bus_gb_per_s": bus_bytes / transfer_us / 1e3 if bus_bytes and transfer_us else None,
        "late_rank": last_rank if is_late else None,
    }


def _sum_by_kind(calls: list[Line]) -> list[Line]:
    """Sum the calls of each collective, group and size, and sort the longest first."""
    by_kind = defaultdict(list)
    for call in calls:
        by_kind[call["collective"], tuple(call["ranks"]), call["bytes"]].append(call)

    lines = []
    for alike in by_kind.values():
        transfer_us = sum(call["transfer_us"] for call in alike)
        weighted_rate = sum((call["bus_gb_per_s"] or 0) * call["transfer_us"] for call in alike)
        sums = {
            "calls": len(alike),
            "waiting_us": sum(call["waiting_us"] for call in alike),
            "transfer_us": transfer_us,
            "bus_gb_per_s": weighted_rate / transfer_us if weighted_rate else None,
            "late_rank": _most_often_late(alike),
        }
        lines.append(alike[0] | sums)
    return sorted(lines, key=lambda line: -line["waiting_us"] - line["transfer_us"])


def _by_late_rank(calls: list[Line]) -> dict[int, list[Line]]:
    late = defaultdict(list)
    for call in calls:
        if call["late_rank"] is not None:
            late[call["late_rank"]].append(call)
    return late


def _most_often_late(calls: list[Line]) -> int | None:
    """Return the rank that is late most often. In a tie, the one that causes more waiting wins."""
    scores = {}
    for rank, late_calls in _by_late_rank(calls).items():
        scores[rank] = (len(late_calls), sum(call["waiting_us"] for call in late_calls))
    return max(scores, key=lambda rank: scores[rank], default=None)


def _findings(calls: list[Line], rank_count: int) -> Iterator[str]:
    def per_rank_us(key: str, lines: list[Line]) -> float:
        """Average a time over all of the job's ranks, although a call may involve only some."""
        return float(sum(line[key] * len(line["ranks"]) for line in lines) / rank_count)

    if not calls:
        return
    waiting_us = per_rank_us("waiting_us", calls)
    yield (
        f"Over {counted(len(calls), 'collective')}, the average rank spends"
        f" {duration(waiting_us)} waiting for the last one, and"
        f" {duration(per_rank_us('transfer_us', calls))} on the transfer."
    )

    late_rank = _most_often_late(calls)
    if late_rank is None:
        return
    late_calls = _by_late_rank(calls)
    shares = {rank: per_rank_us("waiting_us", late_calls[rank]) / waiting_us for rank in late_calls}
    yield (
        f"Rank {late_rank} is late most often: {counted(len(late_calls[late_rank]), 'time')}, which"
        f" makes {shares[late_rank]:.0%} of the waiting."
    )
    costliest_rank = max(shares, key=lambda rank: shares[rank])
    if costliest_rank != late_rank:
        yield f"But rank {costliest_rank} causes the most: {shares[costliest_rank]:.0%}."


def _caveats(
    job: list[Analysis], matched: list[MatchedCalls], unmatched: Counter[str]
) -> Iterator[str]:
    world_size = job[0]["world_size"] or 0
    if len(job) < world_size:
        yield (
            f"Only {len(job)} of {world_size} ranks are here, so a transfer may include waiting for"
            " the others."
        )
    if world_size > 2 and any(not match[min(match)].collective.group for match in matched):
        yield "Where the traces name no process group, it is taken to be the whole job."
    if unmatched:
        names = ", ".join(f"{count} of {name}" for name, count in unmatched.most_common())
        yield f"Calls that match none on the other ranks are left out: {names}."
