"""Matches a job's collectives across ranks, and splits each into waiting and transfer time."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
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
_NUMBERED = re.compile(r"(?<=^hcom_)(\D+?)[_\d]+$")  # as an Ascend numbers each call
_JITTER_US = 1000
_END = attrgetter("end_us")


class CollectiveCall(NamedTuple):
    end_us: float
    time_us: float
    collective: CollectiveInfo


ByRank = dict[int, CollectiveCall]
Series = dict[int, list[CollectiveCall]]  # one collective's calls, by rank
Offsets = dict[tuple[int, int], float]


def calls_of(
    trace: Trace, on_device: gpu.DeviceActivity, world_size: int | None
) -> list[CollectiveCall]:
    """Returns a rank's collectives by start time, without sends and receives."""
    calls = []
    if not on_device.work:
        for spans in trace.threads.values():
            for place, name in enumerate(spans.name):
                if cpu.is_collective(name):
                    start, length = spans.start[place], spans.length[place]
                    calls.append(
                        CollectiveCall(start + length, length, _annotated(spans, place, world_size))
                    )
    communicating = [work for work in on_device.work if on_device.kinds[work[2]] == "communication"]
    names = {name: kernels.readable(name) for name in {work[2] for work in communicating}}
    for spans, stack, work in gpu.launched_within(trace, communicating, on_device.launches):
        start, length, kernel, tag = work
        annotations = [place for place in stack if spans.name[place].startswith("nccl:")]
        if tag in trace.collectives:
            collective = trace.collectives[tag]
        elif annotations:
            collective = _annotated(spans, annotations[-1], world_size)
        else:
            collective = CollectiveInfo(_NUMBERED.sub(r"\1", names[kernel]))
        is_batch_of_sends = collective.name == "coalesced" and "SendRecv" in kernel
        if not is_batch_of_sends:
            calls.append(CollectiveCall(start + length, length, collective))
    calls = [call for call in calls if call.collective.name.partition(" ")[0] not in _PAIRWISE]
    return sorted(calls, key=lambda call: call.end_us - call.time_us)


def _annotated(spans: Spans, place: int, world_size: int | None) -> CollectiveInfo:
    """Reads a span such as `gloo:all_reduce`, which has the input's shape but names no process
    group.
    """
    name, inputs = spans.name[place].partition(":")[2], spans.inputs.get(place)
    if not (inputs and world_size and (dtype := inputs.dtype(0))):
        return CollectiveInfo(name)
    try:
        size = ITEM_BYTES[dtype] * int(math.prod(inputs.shapes()[0]))
    except (TypeError, ValueError, LookupError):
        return CollectiveInfo(name)
    if "gather" in name or name == "scatter":  # which record one rank's share
        size *= world_size
    return CollectiveInfo(name, "", world_size, size)


def _match(by_rank: dict[int, list[CollectiveCall]]) -> tuple[list[ByRank], Counter[str]]:
    """Returns each collective's calls by rank, and the number of unmatched calls by name.

    Within a group, every rank makes the same calls in the same order. But traces may begin at
    different calls, or lack some, so calls are matched only if they also ended at the same time.
    """
    series: dict[CollectiveInfo, Series] = defaultdict(lambda: defaultdict(list))
    for rank, calls in by_rank.items():
        for call in calls:
            series[_shared_by_ranks(call.collective)][rank].append(call)
    offsets = _clock_offsets([same for own in series.values() for same in _by_order(own)])
    matched: list[ByRank] = []
    unmatched = Counter[str]()
    for collective, own in series.items():
        pairings = [
            [same for same in pairing if _end_together(same, offsets)]
            for pairing in (_by_order(own), _by_time(own, offsets))
        ]
        matched += (best := max(pairings, key=len))
        unmatched[collective.name] += sum(map(len, own.values())) - len(best) * len(own)
    return sorted(matched, key=lambda same: same[min(same)].end_us), +unmatched


def _by_order(series: Series) -> list[ByRank]:
    if len(series) < 2 or len({len(calls) for calls in series.values()}) > 1:
        return []
    return [dict(zip(series, same, strict=True)) for same in zip(*series.values(), strict=True)]


def _by_time(series: Series, offsets: Offsets) -> list[ByRank]:
    """Matches each call of the first rank with the peers' calls whose ends are mutually nearest."""
    first = min(series)
    if len(series) < 2 or any((first, rank) not in offsets for rank in series):
        return []
    by_end = {rank: sorted(calls, key=_END) for rank, calls in series.items()}
    found = []
    for call in by_end[first]:
        same = {r: _nearest(own, call.end_us + offsets[first, r]) for r, own in by_end.items()}
        ends = (peer.end_us - offsets[first, rank] for rank, peer in same.items())
        if all(_nearest(by_end[first], end_us) is call for end_us in ends):
            found.append(same)
    return found


def _nearest(calls: list[CollectiveCall], end_us: float) -> CollectiveCall:
    after = bisect_left(calls, end_us, key=_END)
    return min(calls[max(0, after - 1) : after + 1], key=lambda call: abs(call.end_us - end_us))


def _shared_by_ranks(collective: CollectiveInfo) -> CollectiveInfo:
    """Returns what all ranks record alike. In an all-to-all, each may send a different amount."""
    if "alltoall" in collective.name.lower().replace("_", ""):
        return collective._replace(bytes=None)
    return collective


def _clock_offsets(collectives: list[ByRank]) -> Offsets:
    """Estimates each rank's clock offset from its group's first rank, as the median gap between
    ends.
    """
    gaps = defaultdict(list)
    for same in collectives:
        first = min(same)
        for rank, call in same.items():
            gaps[first, rank].append(call.end_us - same[first].end_us)
    return {pair: median(own) for pair, own in gaps.items()}


def _end_together(same: ByRank, offsets: Offsets) -> bool:
    ends = [call.end_us - offsets[min(same), rank] for rank, call in same.items()]
    return max(ends) - min(ends) <= _JITTER_US + max(call.time_us for call in same.values()) / 4


def of_jobs(traces: Sequence[Analysis]) -> list[dict[str, Any]]:
    return [found for job in ranks.jobs(traces) if (found := _of_job(job))]


def _of_job(job: list[Analysis]) -> dict[str, Any] | None:
    matched, unmatched = _match({trace["rank"]: trace["collective_calls"] for trace in job})
    if not (matched or unmatched):
        return None
    calls = [_split(same) for same in matched]
    sentences = [*_findings(calls, len(job)), *_caveats(job, matched, unmatched)]
    return {
        "job": ranks.label(job),
        "files": [trace["file"] for trace in job],
        "calls": calls,
        "kinds": _kinds(calls),
        "late_rank": _most_often_late(calls),
        "text": " ".join(sentences),
    }


def _split(by_rank: ByRank) -> Line:
    """Splits a collective's time into waiting and transfer.

    All ranks end together, so the last to arrive has the shortest time, which is the transfer. Only
    durations are used, so the hosts' clocks need not agree.
    """
    times = {rank: call.time_us for rank, call in by_rank.items()}
    last = min(times, key=times.__getitem__)
    _, transfer_us, collective = by_rank[last]
    bus_bytes = None
    if collective.bytes and collective.group_size:
        bus_bytes = collective.bytes * bus_factor(collective.name, collective.group_size)
    return {
        "collective": collective.name,
        "ranks": sorted(by_rank),
        "bytes": collective.bytes,
        "waiting_us": fmean(times.values()) - transfer_us,
        "transfer_us": transfer_us,
        "bus_gb_per_s": bus_bytes / transfer_us / 1e3 if bus_bytes and transfer_us else None,
        "late_rank": last if max(times.values()) > (1 + LATE_THRESHOLD) * transfer_us else None,
    }


def _kinds(calls: list[Line]) -> list[Line]:
    """Sums the calls of each collective, group and size, and sorts the longest first."""
    alike = defaultdict(list)
    for call in calls:
        alike[call["collective"], tuple(call["ranks"]), call["bytes"]].append(call)
    lines = []
    for own in alike.values():
        transfer_us = sum(call["transfer_us"] for call in own)
        moved = sum((call["bus_gb_per_s"] or 0) * call["transfer_us"] for call in own)
        sums = {
            "calls": len(own),
            "waiting_us": sum(call["waiting_us"] for call in own),
            "transfer_us": transfer_us,
            "bus_gb_per_s": moved / transfer_us if moved else None,
            "late_rank": _most_often_late(own),
        }
        lines.append(own[0] | sums)
    return sorted(lines, key=lambda line: -line["waiting_us"] - line["transfer_us"])


def _by_late_rank(calls: list[Line]) -> dict[int, list[Line]]:
    late = defaultdict(list)
    for call in calls:
        if call["late_rank"] is not None:
            late[call["late_rank"]].append(call)
    return late


def _most_often_late(calls: list[Line]) -> int | None:
    """Returns the rank that is late most often.

    In a tie, it is the one that causes more waiting.
    """
    scores = {
        rank: (len(own), sum(call["waiting_us"] for call in own))
        for rank, own in _by_late_rank(calls).items()
    }
    return max(scores, key=scores.__getitem__, default=None)


def _findings(calls: list[Line], rank_count: int) -> Iterator[str]:
    def total_us(key: str, lines: list[Line]) -> float:
        return float(sum(line[key] * len(line["ranks"]) for line in lines) / rank_count)

    if not calls:
        return
    waiting_us = total_us("waiting_us", calls)
    yield (
        f"Over {counted(len(calls), 'collective')}, the average rank spends"
        f" {duration(waiting_us)} waiting for the last one, and"
        f" {duration(total_us('transfer_us', calls))} on the transfer."
    )
    if (most_often := _most_often_late(calls)) is None:
        return
    late = _by_late_rank(calls)
    shares = {rank: total_us("waiting_us", own) / waiting_us for rank, own in late.items()}
    yield (
        f"Rank {most_often} is late most often: {counted(len(late[most_often]), 'time')}, which"
        f" makes {shares[most_often]:.0%} of the waiting."
    )
    if (costliest := max(shares, key=shares.__getitem__)) != most_often:
        yield f"But rank {costliest} causes the most: {shares[costliest]:.0%}."


def _caveats(job: list[Analysis], matched: list[ByRank], unmatched: Counter[str]) -> Iterator[str]:
    world_size = job[0]["world_size"] or 0
    if len(job) < world_size:
        yield (
            f"Only {len(job)} of {world_size} ranks are here, so a transfer may include waiting for"
            " the others."
        )
    if world_size > 2 and any(not same[min(same)].collective.group for same in matched):
        yield "Where the traces name no process group, it is taken to be the whole job."
    if unmatched:
        names = ", ".join(f"{count} of {name}" for name, count in unmatched.most_common())
        yield f"Calls that match none on the other ranks are left out: {names}."
