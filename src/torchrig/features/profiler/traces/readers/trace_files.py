"""Finds trace files, and reads their bytes in chunks, plain or gzip."""

import shlex
import zlib
from collections.abc import Iterator
from pathlib import Path

from torchrig.core.errors import RigError

PIECE_BYTES = 2**18  # small enough to stay in the processor's cache
_GZIP = b"\x1f\x8b"
REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
PATTERNS = ("*.json", "*.json.gz", "*.sqlite")
_REPORT = "an Nsight Systems report. Export it with `nsys export --type sqlite {file}`"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file",
    b"SQLite format": "a gzipped SQLite database. Unpack it first",
    b"NVIDIA Tegra": _REPORT,
    b"\x28\xb5\x2f\xfd": "compressed with zstd, not gzip",
    b"BZh": "compressed with bzip2, not gzip",
    b"\xfd7zXZ": "compressed with xz, not gzip",
    b"\x80": "a pickle. For a memory snapshot, run `torchrig memory {file}`",
    b"\xff\xfe": "UTF-16 text, not UTF-8",
    b"version https://git-lfs": "a Git LFS pointer",
    b"<": "HTML or XML",
}


class TraceError(RigError):
    """A trace that cannot be read. The message follows the file's name."""


class NotATraceError(TraceError):
    """A file that is not a trace at all."""


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for pattern in PATTERNS for file in path.rglob(pattern))


def pieces(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            raw = iter(lambda: file.read(PIECE_BYTES), b"")
            yield from _inflated(raw) if file.peek(2)[:2] == _GZIP else raw
    except OSError as error:
        raise TraceError(f"cannot be read: {error.strerror}.") from None
    except zlib.error as error:
        raise TraceError(f"is damaged: its gzip data does not unpack ({error}).") from None


def refuse_foreign(path: Path, start: bytes) -> NotATraceError:
    kind = next(
        (kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)), "not JSON"
    )
    if path.suffix in REPORT_SUFFIXES:
        kind = _REPORT
    kind = kind.format(file=shlex.quote(str(path)))
    return NotATraceError(f"is not a Chrome trace: it is {kind if start else 'empty'}.")


def _inflated(raw: Iterator[bytes]) -> Iterator[bytes]:
    """Decompresses with zlib, since the gzip module's much smaller reads take twice as long."""
    stream = zlib.decompressobj(31)
    for data in raw:
        while data:
            if stream.eof:  # a further member, or padding
                if not (data := data.lstrip(b"\0")):
                    break
                stream = zlib.decompressobj(31)
            if piece := stream.decompress(data, PIECE_BYTES):
                yield piece
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise TraceError("is truncated: its gzip data ends early. Was the export or copy cut off?")
