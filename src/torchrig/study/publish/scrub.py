"""Removes the user's name and home folder from paths and identity fields, but not from data."""

import getpass
import gzip
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from torchrig.core.errors import RigError
from torchrig.core.files import map_text
from torchrig.core.record import Record, is_snapshot
from torchrig.features.profiler.memory import snapshot_file
from torchrig.hardware.gpu_contention import NAMED_PROCESS

_PIECE_BYTES = 2**22
# Absolute ones only: google-bert/bert-base and https://host/bert are names.
_PATH = re.compile(rb"""(?<![\w./~:-])/[^\s"',;]+""")
_LOG = "log.txt"


class Scrubber:
    """Anonymises records, logs and traces.

    In a log, the user's name is also replaced wherever it stands alone, unless it occurs in
    `vocabulary` (torchrig's own code): a user called `max` must not rename `aten::max`.
    """

    def __init__(self, root: Path, vocabulary: bytes) -> None:
        homes = {Path.home(), Path.home().resolve()}
        folders = {root: b".", **dict.fromkeys(homes, b"~")}
        self._folders = [
            (
                spelling,
                re.compile(rb"(?<![\w.~-])" + re.escape(spelling) + rb"(?![\w-]|\.\w)"),
                short,
            )
            for folder, short in sorted(folders.items(), key=lambda pair: -len(pair[0].parts))
            if folder.name
            for spelling in _spellings(str(folder))
        ]
        self._names = _spellings(_user_name()) if _user_name() else []
        name = b"(?:" + b"|".join(map(re.escape, self._names)) + b")"
        self._word = re.compile(rb"(?<![A-Za-z0-9])" + name + rb"(?![A-Za-z0-9])")
        self._alone = re.compile(rb"(?<![\w/-])" + name + rb"(?![\w/-])")
        self._is_common = _user_name().isdigit() or bool(self._word.search(vocabulary))
        self._field = re.compile(rb'(?i)"(?:user|host)_?(?:name)?"\s*:\s*"[^"]*"|\b' + name + rb"@")

    def paths(self, data: bytes) -> bytes:
        for folder, pattern, short in self._folders:
            data = pattern.sub(short, data) if folder in data else data
        return self._within(_PATH, data)

    def text(self, data: bytes) -> bytes:
        """Scrub paths, USER@HOST addresses, and JSON fields that hold a user or a host."""
        return self._within(self._field, self.paths(data))

    def data(self, value: Any) -> Any:
        """Scrub the paths in JSON data, and the names of other programs that used the GPU."""

        def scrubbed(text: str) -> str:
            return os.fsdecode(self.paths(os.fsencode(NAMED_PROCESS.sub("another process", text))))

        return map_text(scrubbed, value)

    def record(self, found: Record) -> Record:
        scrubbed: Record = self.data(found)
        for part in scrubbed["environment"].get("parts", []):
            part["ranks"] = json.loads(self.text(json.dumps(part["ranks"]).encode()))
        return scrubbed

    def _prose(self, data: bytes) -> bytes:
        data = self.text(data)
        return self._alone.sub(b"user", data) if self._names and not self._is_common else data

    def _within(self, pattern: re.Pattern[bytes], data: bytes) -> bytes:
        if not any(name in data for name in self._names):
            return data
        return pattern.sub(lambda match: self._word.sub(b"user", match[0]), data)

    def copy(self, source: Path, target: Path) -> None:
        """Text is scrubbed, inside gzip too, and so are a memory snapshot's paths.

        Any other file is copied as it is.
        """
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_snapshot(source):
            with suppress(RigError):  # a user's own pickle may have such a name
                return snapshot_file.copy_with_paths(source, target, self.data)
        scrub = self._prose if source.name == _LOG else self.text
        try:
            with source.open("rb") as raw, target.open("wb") as out:
                if raw.peek(2)[:2] != b"\x1f\x8b":
                    return out.writelines(_pieces(raw, scrub))
                with (
                    gzip.GzipFile(fileobj=raw) as plain,
                    gzip.GzipFile("", "wb", 6, out, 0) as packed,
                ):
                    return packed.writelines(_pieces(plain, scrub))  # type: ignore[arg-type]
        except (gzip.BadGzipFile, EOFError):
            shutil.copyfile(source, target)


def _pieces(file: IO[bytes], scrub: Callable[[bytes], bytes]) -> Iterator[bytes]:
    data = file.read(_PIECE_BYTES)
    is_text = b"\0" not in data[:8192]
    while data:
        more = file.read(_PIECE_BYTES)
        cut = max(data.rfind(b"\n"), data.rfind(b'",')) + 1 if more else len(data)
        cut = cut or len(data)
        yield scrub(data[:cut]) if is_text else data[:cut]
        data = data[cut:] + more


def _spellings(text: str) -> list[bytes]:
    """Return the text as it is, and with JSON's escapes for non-ASCII letters."""
    return list(dict.fromkeys([os.fsencode(text), json.dumps(text)[1:-1].encode()]))


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return ""
