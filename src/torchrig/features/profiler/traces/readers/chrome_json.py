"""Streams a Chrome trace's events, whatever its whitespace or key order.

For speed, msgspec decodes a run of many events at once. The run is cut where one object seems to
end and the next to begin. If that guess lies inside an event, the run does not parse, so a wrong
cut never gives wrong data. Only a run that fails is read event by event.
"""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from torchrig.features.profiler.traces.events import Event, as_event, decode_events, mend
from torchrig.features.profiler.traces.readers import trace_files
from torchrig.features.profiler.traces.readers.trace_files import (
    NotATraceError,
    OtherJsonError,
    TraceError,
)

MAX_EVENT_BYTES = 2**24
_HEADER_KEYS = ("distributedInfo", "deviceProperties")
_BETWEEN_EVENTS = re.compile(r"\}(?=\s*,\s*\{)")
_END_OF_EVENT = re.compile(r"\}(?=\s*(?:,\s*\{|\]))")
_BETWEEN_EVENTS_BYTES = re.compile(_BETWEEN_EVENTS.pattern.encode())
_GAP = re.compile(r"[\s,]*")
_BAD_BYTES = re.compile("[\udc80-\udcff]")
_parse_prefix = json.JSONDecoder(strict=False).raw_decode  # allows raw newlines in strings


class EventStream:
    """Reads a file from its start. `_buffer` has the bytes that are read and not yet parsed."""

    def __init__(self, path: Path) -> None:
        self.header: dict[str, Any] = {}  # complete only once the events have been read
        self.faults = Counter[str]()
        self._path = path
        self._pieces = trace_files.read_pieces(path)
        self._buffer = b""

    def batches(self) -> Iterator[list[Event]]:
        """Yield the events of a bare list, or of an object's `traceEvents`."""
        self._fill()
        self._buffer = self._buffer.removeprefix(codecs.BOM_UTF8)
        try:
            opening = self._peek(may_end=True)
            if opening not in (b"[", b"{"):
                raise trace_files.foreign_format_error(self._path, self._buffer)
            self._skip_byte()
            if opening == b"[":
                yield from self._read_events()
            else:
                yield from self._read_object()
        except RecursionError:
            raise TraceError("nests too deeply: the limit is about 1,000 levels.") from None

        for _ in self._pieces:  # reading to the end verifies gzip's checksum
            pass

    def _read_object(self) -> Iterator[list[Event]]:
        has_events = False
        has_foreign_fields = False  # other than those that the profiler writes before the events
        while self._peek() != b"}":
            key = self._read_value()
            if self._peek() != b":":
                raise NotATraceError("is not a Chrome trace: it is not valid JSON.")
            self._skip_byte()

            if self._peek() == b"[" and key == "traceEvents":
                self._skip_byte()
                has_events = True
                yield from self._read_events()
            elif has_events and self._read_to_closing_brace():
                self._read_last_fields(key)
                return
            else:
                value = self._read_value()
                has_foreign_fields |= key not in (*_HEADER_KEYS, "schemaVersion")
                if value and key in _HEADER_KEYS:
                    self.header[key] = value

        if not has_events:
            error = OtherJsonError if has_foreign_fields else NotATraceError
            raise error("is not a Chrome trace: it is JSON with no `traceEvents` list.")

    def _read_to_closing_brace(self) -> bool:
        """Try to read more. Return whether the file has ended, with `}` last in the buffer."""
        has_more = self._fill()
        return not has_more and self._buffer.rstrip().endswith(b"}")

    def _read_last_fields(self, first_key: str) -> None:
        """Read the fields after the events, all of which are in the buffer.

        They may need mending: Kineto writes `traceName` last, with a Windows path left unescaped.
        """
        fields = mend("{" + json.dumps(first_key) + ":" + self._text())
        if fields is None:
            self.faults["damaged field after the events, which was left out"] += 1
        else:
            self.header |= {key: fields[key] for key in fields if key in _HEADER_KEYS}

    def _read_events(self) -> Iterator[list[Event]]:
        while self._peek() != b"]":
            batch = self._decode_run()
            if batch:
                yield batch
                self._fill()
            else:
                yield self._decode_one_by_one()
        self._skip_byte()

    def _decode_run(self) -> list[Event]:
        """Decode the buffer up to one of its last three boundaries. Return [] if none parses."""
        buffer = self._buffer
        end = len(buffer)
        for _ in range(3):
            end = buffer.rfind(b"}", 0, end)
            while end > 0 and not _BETWEEN_EVENTS_BYTES.match(buffer, end):
                end = buffer.rfind(b"}", 0, end)
            if end <= 0:
                break

            try:
                batch = decode_events(b"".join((b"[", memoryview(buffer)[: end + 1], b"]")))
            except (msgspec.DecodeError, UnicodeError):
                continue
            self._buffer = buffer[end + 1 :]
            return batch
        return []

    def _decode_one_by_one(self) -> list[Event]:
        """Decode the buffer's events with the slow parser, and mend or drop the damaged ones.

        This may return early, even with no events. The caller then calls again with what is left.
        """
        text = self._text()
        batch = []
        end = 0  # of the last event that was read
        while True:
            start = _GAP.match(text, end).end()  # type: ignore[union-attr]
            if start == len(text) or text[start] == "]":
                break

            try:
                value, end = _parse_prefix(text, start)
            except ValueError as error:
                if end > 0:
                    break  # the event may only be cut short, so come back with it at the front
                if _may_be_cut_short(error, text) and self._double_buffer():
                    return []
                value, end = self._recover(text, start)

            event = as_event(value)
            if event is None:
                self.faults["event that could not be read, and was dropped"] += 1
                continue
            if _BAD_BYTES.search(text, start, end):
                self.faults["event with invalid characters, which were replaced"] += 1
            batch.append(event)

        self._consume(text[:end])
        return batch

    def _recover(self, text: str, start: int) -> tuple[Any, int]:
        """Return the damaged event at `start`, or None if it cannot be mended, and its end."""
        for possible_end in islice(_END_OF_EVENT.finditer(text, start), 8):
            value = mend(text[start : possible_end.end()])
            if value is not None:
                self.faults["event with unescaped text, which was mended"] += 1
                return value, possible_end.end()

        boundary = _BETWEEN_EVENTS.search(text, start) or _END_OF_EVENT.search(text, start)
        if boundary:
            return None, boundary.end()
        if self._double_buffer():
            return self._recover(self._text(), start)
        raise _truncated()

    def _read_value(self) -> Any:
        """Parse the JSON value at the front of the buffer, and read more until it is whole."""
        while True:
            text = self._text()
            try:
                value, end = _parse_prefix(text)
            except ValueError as error:
                if not _may_be_cut_short(error, text):
                    raise NotATraceError(
                        f"is not a Chrome trace: it is not valid JSON ({error})."
                    ) from None
            else:
                # A number that the buffer cuts short parses too, so look at what follows the value.
                if end < len(text) and text[end] not in ".eE":
                    self._consume(text[:end])
                    return value
            if not self._double_buffer():
                raise _truncated()

    def _peek(self, *, may_end: bool = False) -> bytes:
        """Skip whitespace and commas, and return the next byte without consuming it."""
        while True:
            self._buffer = self._buffer.lstrip(b" \t\r\n,")
            if self._buffer:
                return self._buffer[:1]
            if not self._fill():
                if may_end:
                    return b""
                raise _truncated()

    def _skip_byte(self) -> None:
        self._buffer = self._buffer[1:]

    def _text(self) -> str:
        return self._buffer.decode(errors="surrogateescape")

    def _consume(self, text: str) -> None:
        self._buffer = self._buffer[len(text.encode(errors="surrogateescape")) :]

    def _fill(self) -> bool:
        """Read one more piece, unless the buffer is full. Return False at the end of the file."""
        if len(self._buffer) > 2 * trace_files.PIECE_BYTES:
            return True
        piece = next(self._pieces, b"")
        self._buffer += piece
        return bool(piece)

    def _double_buffer(self) -> bool:
        """Make room for a value that does not fit. Return whether there was more to read."""
        old_size = len(self._buffer)
        if old_size > MAX_EVENT_BYTES:
            raise TraceError(
                f"has an event or field over the limit of {MAX_EVENT_BYTES >> 20} MiB."
            )

        pieces = [self._buffer]
        while sum(map(len, pieces)) <= min(2 * old_size, MAX_EVENT_BYTES):
            piece = next(self._pieces, b"")
            if not piece:
                break
            pieces.append(piece)
        self._buffer = b"".join(pieces)
        return len(self._buffer) > old_size


def _may_be_cut_short(error: ValueError, text: str) -> bool:
    """Whether more text may mend the error, which is in an open string or near the text's end."""
    return "Unterminated" in str(error) or getattr(error, "pos", 0) >= len(text) - 16


def _truncated() -> TraceError:
    return TraceError("is truncated: its JSON ends early. Was the export or copy cut off?")
