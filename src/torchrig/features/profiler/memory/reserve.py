"""Why the allocator reserves more than was requested, at any moment of a history."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from torchrig.features.profiler.memory.history import ALLOCATED, RESERVES, History

_ROUNDING = 512  # bytes, to which the allocator rounds a request up
REASONS = {
    "rounding": "rounding",
    "awaiting_streams": "freed blocks that another stream still uses",
    "fragmentation": "gaps between blocks in use",
    "other_streams": "free blocks that belong to other streams",
    "private_pools": "free blocks in private pools, as of CUDA graphs",
    "cached": "wholly free segments, which are kept for reuse",
}


class Segment(NamedTuple):
    start: int
    end: int
    stream: int
    is_private: bool
    is_expandable: bool


class Reserve(NamedTuple):
    extra_bytes: dict[str, int]  # by REASONS
    largest_free_bytes: int
    largest_usable_bytes: int  # in the main pool, for the stream in question


def explain(history: History, moment: int, stream: int | None = None) -> Reserve:
    """`stream` is the one that wants memory, by default the one with the most of it."""
    segments = _segments_at(history, moment)
    by_stream = Counter[int]()
    for segment in segments:
        by_stream[segment.stream] += segment.end - segment.start
    if stream is None:
        stream = max(by_stream, key=by_stream.__getitem__, default=0)
    starts, ends, extra = _blocks_at(history, moment)
    largest = usable = 0
    for segment in segments:
        first, last = np.searchsorted(starts, [segment.start, segment.end])
        gaps = np.append(starts[first:last], segment.end) - np.append(
            segment.start, ends[first:last]
        )
        largest = max(largest, int(gaps.max()))
        if segment.is_private:
            reason = "private_pools"
        elif segment.stream != stream:
            reason = "other_streams"
        else:
            reason = "fragmentation" if last > first else "cached"
            usable = max(usable, int(gaps.max()))
        extra[reason] += int(gaps.sum())
    return Reserve(extra, largest, usable)


def _blocks_at(history: History, moment: int) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """The sorted edges of the blocks in use, and their bytes that no tensor has asked for.

    Only a block that the snapshot still has is known exactly. Others may have up to 1 MiB more.
    """
    live = np.flatnonzero(history.live(moment))
    live = live[history.address[live].argsort()]
    starts, requested = history.address[live], history.size[live]
    sizes, extra = -(-requested // _ROUNDING) * _ROUNDING, dict.fromkeys(REASONS, 0)
    for at in np.flatnonzero(history.end[live] > history.last):
        if block := history.blocks.get(starts[at]):
            sizes[at] = block.size
            if moment == history.last and block.state != ALLOCATED:
                extra["awaiting_streams"] += block.requested
    extra["rounding"] = int((sizes - requested).sum())
    return starts, starts + sizes, extra


def _segments_at(history: History, moment: int) -> list[Segment]:
    """Undoes the later events. An expandable segment is mapped and unmapped in any pieces."""
    segments = {
        own["address"]: _segment(own, own["address"], own["total_size"], own.get("is_expandable"))
        for own in history.segments
    }
    for later in (at for at in reversed(history.others) if at > moment):
        event = history.events[later - 1]
        if sign := RESERVES.get(event["action"]):
            piece = _segment(event, event["addr"], event["size"], event["action"].endswith("map"))
            if sign < 0:
                segments[piece.start] = piece
            else:
                _remove(segments, piece)
    joined: list[Segment] = []
    for segment in sorted(segments.values()):
        if joined and segment.is_expandable and joined[-1][1:] == (segment.start, *segment[2:]):
            joined[-1] = joined[-1]._replace(end=segment.end)
        else:
            joined.append(segment)
    return joined


def _segment(fields: dict[str, Any], start: int, size: int, is_expandable: Any) -> Segment:
    pool = fields.get("segment_pool_id") or fields.get("pool_id") or ()
    return Segment(start, start + size, fields.get("stream", 0), any(pool), bool(is_expandable))


def _remove(segments: dict[int, Segment], piece: Segment) -> None:
    if piece.start in segments and segments[piece.start].end == piece.end:
        del segments[piece.start]
        return
    for segment in [s for s in segments.values() if s.start < piece.end and piece.start < s.end]:
        del segments[segment.start]
        for rest in (segment._replace(end=piece.start), segment._replace(start=piece.end)):
            if rest.start < rest.end:
                segments[rest.start] = rest
