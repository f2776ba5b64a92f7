"""Explains why the allocator reserves more than was requested, at any moment of a history.

The allocator reserves segments, and cuts blocks out of them. So every extra byte lies either in a
block, as rounding, or in a gap of a segment. A segment's pool and stream tell why a gap is unused.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from torchrig.features.profiler.memory.history import ALLOCATED, RESERVE_SIGNS, History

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
    """The memory that is reserved beyond the requests, at one moment."""

    extra_bytes: dict[str, int]  # by REASONS
    largest_free_bytes: int
    largest_usable_bytes: int  # in the main pool, for the stream in question


def explain(history: History, moment: int, stream: int | None = None) -> Reserve:
    """Split the bytes that are reserved and not requested at `moment` by their reason.

    `stream` is the one that wants memory, by default the one that has reserved the most.
    """
    segments = _segments_at(history, moment)
    if stream is None:
        stream = _largest_stream(segments)
    block_starts, block_ends, extra_bytes = _blocks_at(history, moment)

    largest_free = 0
    largest_usable = 0
    for segment in segments:
        # The blocks first:stop lie in this segment. A gap, maybe empty, is on both sides of each.
        first, stop = np.searchsorted(block_starts, [segment.start, segment.end])
        gap_starts = np.append(segment.start, block_ends[first:stop])
        gap_ends = np.append(block_starts[first:stop], segment.end)
        gaps = gap_ends - gap_starts

        largest_free = max(largest_free, int(gaps.max()))
        if segment.is_private:
            reason = "private_pools"
        elif segment.stream != stream:
            reason = "other_streams"
        else:
            has_blocks = stop > first
            reason = "fragmentation" if has_blocks else "cached"
            largest_usable = max(largest_usable, int(gaps.max()))
        extra_bytes[reason] += int(gaps.sum())
    return Reserve(extra_bytes, largest_free, largest_usable)


def _largest_stream(segments: list[Segment]) -> int:
    reserved = Counter[int]()
    for segment in segments:
        reserved[segment.stream] += segment.end - segment.start
    return max(reserved, key=lambda stream: reserved[stream], default=0)


def _blocks_at(history: History, moment: int) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """Return the sorted starts and ends of the blocks in use, and their extra bytes by reason.

    Only a block that the snapshot still has is known exactly. Others may have up to 1 MiB more.
    """
    live = np.flatnonzero(history.is_live(moment))
    live = live[history.address[live].argsort()]
    starts = history.address[live]
    requested = history.size[live]
    sizes = (requested + _ROUNDING - 1) // _ROUNDING * _ROUNDING

    extra_bytes = dict.fromkeys(REASONS, 0)
    for index in np.flatnonzero(history.end[live] > history.event_count):  # never freed
        block = history.blocks.get(starts[index])
        if block:
            sizes[index] = block.size
            if moment == history.event_count and block.state != ALLOCATED:
                extra_bytes["awaiting_streams"] += block.requested
    extra_bytes["rounding"] = int((sizes - requested).sum())
    return starts, starts + sizes, extra_bytes


def _segments_at(history: History, moment: int) -> list[Segment]:
    """Start from the snapshot's segments, and undo the events after `moment`."""
    segments = {}
    for fields in history.segments:
        start = fields["address"]
        is_expandable = bool(fields.get("is_expandable"))
        segments[start] = _make_segment(fields, start, fields["total_size"], is_expandable)

    for later_moment in reversed(history.other_moments):
        if later_moment <= moment:
            break
        event = history.event_at(later_moment)
        if event["action"] not in RESERVE_SIGNS:
            continue
        is_expandable = event["action"] in ("segment_map", "segment_unmap")
        piece = _make_segment(event, event["addr"], event["size"], is_expandable)
        was_released = RESERVE_SIGNS[event["action"]] < 0
        if was_released:
            segments[piece.start] = piece
        else:
            _cut_out(segments, piece)
    return _join_expandable(sorted(segments.values()))


def _join_expandable(pieces: list[Segment]) -> list[Segment]:
    """Join the adjacent pieces of an expandable segment, which is mapped in any pieces."""
    segments: list[Segment] = []
    for piece in pieces:
        if segments and _continues(segments[-1], piece):
            segments[-1] = segments[-1]._replace(end=piece.end)
        else:
            segments.append(piece)
    return segments


def _continues(segment: Segment, piece: Segment) -> bool:
    return (
        segment.is_expandable
        and piece.is_expandable
        and segment.end == piece.start
        and segment.stream == piece.stream
        and segment.is_private == piece.is_private
    )


def _make_segment(fields: dict[str, Any], start: int, size: int, is_expandable: bool) -> Segment:
    pool_id = fields.get("segment_pool_id") or fields.get("pool_id") or ()
    return Segment(
        start=start,
        end=start + size,
        stream=fields.get("stream", 0),
        is_private=any(pool_id),  # the main pool is (0, 0)
        is_expandable=is_expandable,
    )


def _cut_out(segments: dict[int, Segment], piece: Segment) -> None:
    """Remove the addresses of `piece` from `segments`, which are keyed by their starts."""
    if piece.start in segments and segments[piece.start].end == piece.end:
        del segments[piece.start]
        return

    for segment in list(segments.values()):
        if segment.start < piece.end and piece.start < segment.end:
            del segments[segment.start]
            for rest in (segment._replace(end=piece.start), segment._replace(start=piece.end)):
                if rest.start < rest.end:
                    segments[rest.start] = rest
