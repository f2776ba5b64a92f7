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
from typing import IO, Any, NamedTuple

from torchrig.core.errors import RigError
from torchrig.core.files import map_text
from torchrig.core.record import Record, is_snapshot
from torchrig.features.profiler.memory import snapshot_file
from torchrig.hardware.gpu_contention import NAMED_PROCESS

_PIECE_BYTES = 2**22
# Absolute ones only: google-bert/bert-base and https://host/bert are names.
_PATH = re.compile(rb"""(?<![\w./~:-])/[^\s"',;]+""")
_LOG = "log.txt"
_GZIP_MAGIC = b"\x1f\x8b"


class _FolderRule(NamedTuple):
    folder: bytes
    pattern: re.Pattern[bytes]
    replacement: bytes


def _folder_rules(root: Path) -> list[_FolderRule]:
    """Return rules that turn the study's folder into `.` and the home into `~`, deepest first."""
    replacements = {root: b".", Path.home(): b"~", Path.home().resolve(): b"~"}
    rules = []
    for folder in sorted(replacements, key=lambda path: -len(path.parts)):
        if not folder.name:  # it is /
            continue
        for spelling in _spellings(str(folder)):
            pattern = re.compile(rb"(?<![\w.~-])" + re.escape(spelling) + rb"(?![\w-]|\.\w)")
            rules.append(_FolderRule(spelling, pattern, replacements[folder]))
    return rules


class Scrubber:
    """Anonymises records, logs and traces.

    In a log, the user's name is also replaced wherever it stands alone, unless it occurs in
    `vocabulary` (torchrig's own code): a user called `max` must not rename `aten::max`.
    """

    def __init__(self, root: Path, vocabulary: bytes) -> None:
        self._folders = _folder_rules(root)
        user = _user_name()
        self._names = _spellings(user) if user else []

        name = b"(?:" + b"|".join(map(re.escape, self._names)) + b")"
        self._name_as_word = re.compile(rb"(?<![A-Za-z0-9])" + name + rb"(?![A-Za-z0-9])")
        self._name_alone = re.compile(rb"(?<![\w/-])" + name + rb"(?![\w/-])")
        self._identity = re.compile(
            rb'(?i)"(?:user|host)_?(?:name)?"\s*:\s*"[^"]*"|\b' + name + rb"@"
        )
        self._is_common_word = user.isdigit() or bool(self._name_as_word.search(vocabulary))

    def paths(self, data: bytes) -> bytes:
        """Shorten the study's and the home folder, and scrub the user's name from other paths."""
        for rule in self._folders:
            if rule.folder in data:  # which is much quicker than the pattern
                data = rule.pattern.sub(rule.replacement, data)
        return self._scrub_name_within(_PATH, data)

    def text(self, data: bytes) -> bytes:
        """Scrub paths, USER@HOST addresses, and JSON fields that hold a user or a host."""
        return self._scrub_name_within(self._identity, self.paths(data))

    def data(self, value: Any) -> Any:
        """Scrub the paths in JSON data, and the names of other programs that used the GPU."""

        def scrubbed(text: str) -> str:
            return os.fsdecode(self.paths(os.fsencode(NAMED_PROCESS.sub("another process", text))))

        return map_text(scrubbed, value)

    def record(self, record: Record) -> Record:
        scrubbed: Record = self.data(record)
        for part in scrubbed["environment"].get("parts", []):
            part["ranks"] = json.loads(self.text(json.dumps(part["ranks"]).encode()))
        return scrubbed

    def _scrub_log(self, data: bytes) -> bytes:
        data = self.text(data)
        if self._names and not self._is_common_word:
            data = self._name_alone.sub(b"user", data)
        return data

    def _scrub_name_within(self, pattern: re.Pattern[bytes], data: bytes) -> bytes:
        if not any(name in data for name in self._names):
            return data
        return pattern.sub(lambda match: self._name_as_word.sub(b"user", match[0]), data)

    def copy(self, source: Path, target: Path) -> None:
        """Copy a file, scrubbing text (inside gzip too) and a memory snapshot's paths.

        Any other file is copied as it is.
        """
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_snapshot(source):
            with suppress(RigError):  # a user's own pickle may have such a name
                return snapshot_file.copy_with_paths(source, target, self.data)
        scrub = self._scrub_log if source.name == _LOG else self.text
        try:
            with source.open("rb") as raw, target.open("wb") as out:
                if raw.peek(2)[:2] != _GZIP_MAGIC:
                    return out.writelines(_scrubbed_pieces(raw, scrub))
                with (
                    gzip.GzipFile(fileobj=raw) as plain,
                    gzip.GzipFile("", "wb", compresslevel=6, fileobj=out, mtime=0) as packed,
                ):
                    return packed.writelines(_scrubbed_pieces(plain, scrub))  # type: ignore[arg-type]
        except (gzip.BadGzipFile, EOFError):
            shutil.copyfile(source, target)


def _scrubbed_pieces(file: IO[bytes], scrub: Callable[[bytes], bytes]) -> Iterator[bytes]:
    """Yield a file in pieces. Each ends after a line or a JSON string, so that no path is cut."""
    data = file.read(_PIECE_BYTES)
    is_text = b"\0" not in data[:8192]
    while data:
        following = file.read(_PIECE_BYTES)
        last_break = max(data.rfind(b"\n"), data.rfind(b'",'))
        end = last_break + 1 if following and last_break != -1 else len(data)
        yield scrub(data[:end]) if is_text else data[:end]
        data = data[end:] + following


def _spellings(text: str) -> list[bytes]:
    """Return the text as it is, and with JSON's escapes for non-ASCII letters."""
    return list(dict.fromkeys([os.fsencode(text), json.dumps(text)[1:-1].encode()]))


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return ""
