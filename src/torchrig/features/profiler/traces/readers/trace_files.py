"""Finds trace files, and reads their bytes in chunks, plain or gzip."""

import shlex
import zlib
from collections.abc import Iterator
from pathlib import Path

from torchrig.core.errors import RigError

PIECE_BYTES = 2**18  # small enough to stay in the processor's cache
_GZIP = b"\x1f\x8b"
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS  # the 16 makes zlib expect a gzip header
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


class OtherJsonError(NotATraceError):
    """A JSON file with other content, such as a rank's metrics beside its trace."""


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for pattern in PATTERNS for file in path.rglob(pattern))


def read_pieces(path: Path) -> Iterator[bytes]:
    """Yield a file's bytes in pieces, decompressed if the file is gzipped."""
    try:
        with path.open("rb") as file:
            pieces = iter(lambda: file.read(PIECE_BYTES), b"")
            if file.peek(2).startswith(_GZIP):
                yield from _decompress(pieces)
            else:
                yield from pieces
    except OSError as error:
        raise TraceError(f"cannot be read: {error.strerror}.") from None
    except zlib.error as error:
        raise TraceError(f"is damaged: its gzip data does not unpack ({error}).") from None


def foreign_format_error(path: Path, first_bytes: bytes) -> NotATraceError:
    """Return the error for a file that is not JSON, which says what the file seems to be."""
    description = "not JSON"
    for magic, other_format in _OTHER_FORMATS.items():
        if first_bytes.startswith(magic):
            description = other_format
    if path.suffix in REPORT_SUFFIXES:
        description = _REPORT
    if not first_bytes:
        description = "empty"

    description = description.format(file=shlex.quote(str(path)))
    return NotATraceError(f"is not a Chrome trace: it is {description}.")


def _decompress(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Decompress with zlib, since the gzip module's much smaller reads take twice as long."""
    stream = zlib.decompressobj(_GZIP_WINDOW_BITS)
    for compressed in pieces:
        while compressed:
            if stream.eof:  # what follows is padding, or a further member
                compressed = compressed.lstrip(b"\0")
                if not compressed:
                    break
                stream = zlib.decompressobj(_GZIP_WINDOW_BITS)
            piece = stream.decompress(compressed, PIECE_BYTES)
            if piece:
                yield piece
            compressed = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise TraceError("is truncated: its gzip data ends early. Was the export or copy cut off?")
