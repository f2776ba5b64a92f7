"""Atomic writes, strict JSON and digests."""

import contextlib
import gzip
import hashlib
import json
import math
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_FLOAT = "$float"  # the key that tags a NaN or an infinity, as in {"$float": "inf"}


def plain(value: Any) -> Any:
    """Return `value` as strict JSON data. NaN and infinities become null."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # a tensor or a NumPy value
        return plain(value.tolist())
    return str(value).removeprefix("torch.")


def to_strict_json(value: Any) -> Any:
    """Like `plain`, but NaN and infinities are tagged, so that `from_strict_json` restores them."""
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: str(float(value))}
    if isinstance(value, Mapping):
        return {str(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    return plain(value)


def from_strict_json(value: Any) -> Any:
    if isinstance(value, dict):
        if list(value) == [_FLOAT]:
            return float(value[_FLOAT])
        return {key: from_strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_strict_json(item) for item in value]
    return value


def map_text(change: Callable[[str], str], data: Any) -> Any:
    """Apply `change` to each string in JSON data, keys included. Other values stay as they are."""
    if isinstance(data, dict):
        return {map_text(change, key): map_text(change, item) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map_text(change, item) for item in data)
    return change(data) if type(data) is str else data


def is_within(path: str, folder: str) -> bool:
    """Like `Path.is_relative_to`, for code that runs on every file that a job opens."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def write_atomic(path: Path, data: str | bytes) -> None:
    """Write a file so that a crash leaves either the old one or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(plain(value), indent=1, allow_nan=False) + "\n")


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing or damaged file gives an empty one."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def file_digest(path: Path) -> str:
    sha256 = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            sha256.update(chunk)
    return sha256.hexdigest()


def digest(value: Any) -> str:
    """Return the SHA-256 of JSON data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def read_text(path: Path) -> str:
    """Read a file that may be absent, such as one under /proc. If it is, return ""."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def readable_gzip_content(file: Path) -> bytes:
    """Decompress a gzip file. Of one that is cut off or damaged, return what comes before that."""
    content = bytearray()
    with gzip.open(file) as plain, contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error):
        while piece := plain.read1():
            content += piece
    return bytes(content)
