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
from pathlib import Path
from typing import Any

import msgspec

from torchrig.features.profiler.traces.events import Event, as_event, decode_events, mend
from torchrig.features.profiler.traces.readers import trace_files
from torchrig.features.profiler.traces.readers.trace_files import NotATraceError, TraceError

MAX_EVENT_BYTES = 2**24
_HEADER_KEYS = ("distributedInfo", "deviceProperties")
_BOUNDARY = re.compile(r"\}(?=\s*,\s*\{)")
_END = re.compile(r"\}(?=\s*(?:,\s*\{|\]))")
_RAW_BOUNDARY = re.compile(_BOUNDARY.pattern.encode())
_GAP = re.compile(r"[\s,]*")
_BAD_BYTES = re.compile("[\udc80-\udcff]")
_parse = json.JSONDecoder(strict=False).raw_decode  # allows raw newlines in strings


class Stream:
    def __init__(self, path: Path) -> None:
        self.header: dict[str, Any] = {}  # whole only once the events have been read
        self.faults = Counter[str]()
        self._path, self._pieces = path, trace_files.pieces(path)
        self._data = b""

    def batches(self) -> Iterator[list[Event]]:
        self._more()
        self._data = self._data.removeprefix(codecs.BOM_UTF8)
        try:
            first = self._peek(or_nothing=True)
            if first not in (b"[", b"{"):
                raise trace_files.refuse_foreign(self._path, self._data)
            self._data = self._data[1:]
            yield from self._array() if first == b"[" else self._object()
        except RecursionError:
            raise TraceError("nests too deeply: the limit is about 1,000 levels.") from None
        for _ in self._pieces:  # reaches gzip's checksum
            pass

    def _object(self) -> Iterator[list[Event]]:
        found = False
        while self._peek() != b"}":
            key = self._value()
            if self._peek() != b":":
                raise NotATraceError("is not a Chrome trace: it is not valid JSON.")
            self._data = self._data[1:]
            if self._peek() == b"[" and key == "traceEvents":
                self._data, found = self._data[1:], True
                yield from self._array()
            elif found and not self._more() and self._data.rstrip().endswith(b"}"):
                # Kineto writes `traceName` last, and leaves a Windows path in it unescaped.
                if (rest := mend(f"{{{json.dumps(key)}:{self._text()}")) is None:
                    self.faults["damaged field after the events, which was left out"] += 1
                self.header |= {k: v for k, v in (rest or {}).items() if k in _HEADER_KEYS}
                return
            elif (value := self._value()) and key in _HEADER_KEYS:
                self.header[key] = value
        if not found:
            raise NotATraceError("is not a Chrome trace: it is JSON with no `traceEvents` list.")

    def _array(self) -> Iterator[list[Event]]:
        while self._peek() != b"]":
            if batch := self._run():
                yield batch
                self._more()
            else:
                yield self._one_by_one()
        self._data = self._data[1:]

    def _run(self) -> list[Event]:
        data, end = self._data, len(self._data)
        for _ in range(3):
            while (end := data.rfind(b"}", 0, end)) > 0 and not _RAW_BOUNDARY.match(data, end):
                pass
            if end <= 0:
                break
            try:
                batch = decode_events(b"".join((b"[", memoryview(data)[: end + 1], b"]")))
            except (msgspec.DecodeError, UnicodeError):
                continue
            self._data = data[end + 1 :]
            return batch
        return []

    def _one_by_one(self) -> list[Event]:
        text, at, batch = self._text(), 0, []
        while (start := _GAP.match(text, at).end()) < len(text) and text[start] != "]":  # type: ignore[union-attr]
            try:
                value, at = _parse(text, start)
            except ValueError as error:
                if at:
                    break  # it may only be cut short: come back with it at the front
                if _may_be_cut_short(error, text) and self._grow():
                    return []
                value, at = self._recover(text, start)
            if (event := as_event(value)) is None:
                self.faults["event that could not be read, and was dropped"] += 1
                continue
            if _BAD_BYTES.search(text, start, at):
                self.faults["event with invalid characters, which were replaced"] += 1
            batch.append(event)
        self._consume(text[:at])
        return batch

    def _recover(self, text: str, start: int) -> tuple[Any, int]:
        for _, end in zip(range(8), _END.finditer(text, start), strict=False):
            if (value := mend(text[start : end.end()])) is not None:
                self.faults["event with unescaped text, which was mended"] += 1
                return value, end.end()
        if resume := _BOUNDARY.search(text, start) or _END.search(text, start):
            return None, resume.end()
        if self._grow():
            return self._recover(self._text(), start)
        raise _truncated()

    def _value(self) -> Any:
        while True:
            text = self._text()
            try:
                value, end = _parse(text)
            except ValueError as error:
                if not _may_be_cut_short(error, text):
                    raise NotATraceError(
                        f"is not a Chrome trace: it is not valid JSON ({error})."
                    ) from None
            else:
                if end < len(text) and text[end] not in ".eE":  # a number may go on
                    self._consume(text[:end])
                    return value
            if not self._grow():
                raise _truncated()

    def _peek(self, *, or_nothing: bool = False) -> bytes:
        while not (data := self._data.lstrip(b" \t\r\n,")):
            self._data = b""
            if not self._more():
                if or_nothing:
                    return b""
                raise _truncated()
        self._data = data
        return data[:1]

    def _text(self) -> str:
        return self._data.decode(errors="surrogateescape")

    def _consume(self, text: str) -> None:
        self._data = self._data[len(text.encode(errors="surrogateescape")) :]

    def _more(self) -> bool:
        if len(self._data) > 2 * trace_files.PIECE_BYTES:
            return True
        self._data += (piece := next(self._pieces, b""))
        return bool(piece)

    def _grow(self) -> bool:
        """Doubles the buffer, for a value that does not fit in it.

        Returns whether there was more to read.
        """
        if (size := len(self._data)) > MAX_EVENT_BYTES:
            raise TraceError(
                f"has an event or field over the limit of {MAX_EVENT_BYTES >> 20} MiB."
            )
        parts = [self._data]
        while sum(map(len, parts)) <= min(2 * size, MAX_EVENT_BYTES):
            if not (piece := next(self._pieces, b"")):
                break
            parts.append(piece)
        self._data = b"".join(parts)
        return len(self._data) > size


def _may_be_cut_short(error: ValueError, text: str) -> bool:
    return "Unterminated" in str(error) or getattr(error, "pos", 0) >= len(text) - 16


def _truncated() -> TraceError:
    return TraceError("is truncated: its JSON ends early. Was the export or copy cut off?")
