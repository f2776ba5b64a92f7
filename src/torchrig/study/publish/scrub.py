"""Keeps the user's name and home folder out of an archive.

They are removed from paths, and from fields that name a user or a host. Anywhere else the name may
be an ordinary word, such as a model's name, so it stays.
"""

import getpass
import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchrig.core.errors import RigError
from torchrig.core.files import map_text, readable_gzip_content
from torchrig.core.record import Record, is_snapshot
from torchrig.features.profiler.memory import snapshot_file
from torchrig.hardware.gpu_contention import NAMED_PROCESS

_PIECE_BYTES = 2**22
# These patterns match a path's first slash, and then look back at what stands before it. That is
# many times faster than looking back at every byte.
# A path may follow a letter, as in a compiler's -I/include, or after the \n or \t of JSON.
_AFTER_FLAG_OR_ESCAPE = rb"(?<=-[IL]/)|(?<=\\[nrt]/)"
# It may also follow a colon, as in host:/data and file:///data, but a web address is no path.
_AFTER_COLON = rb"(?<=:/)(?!/)|(?<=file:///)"
# An absolute path, up to a space or a quote. Relative ones stay: google-bert/bert-base is a name.
_PATH = re.compile(
    rb"""/(?:(?<![\w./~:-]/)|%b|%b)[^\s"',;]+""" % (_AFTER_FLAG_OR_ESCAPE, _AFTER_COLON)
)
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
            # Match only the whole folder: /home/NAME is not in /home/NAME2 or /mnt/home/NAME.
            first_slash = rb"/(?:(?<![\w.~-]/)|%b)" % _AFTER_FLAG_OR_ESCAPE
            rest = re.escape(spelling.removeprefix(b"/"))
            pattern = re.compile(first_slash + rest + rb"(?![\w-]|\.\w)")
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
        self._names = _spellings(user) if user else []  # the ways to write the user's name

        name = b"(?:" + b"|".join(map(re.escape, self._names)) + b")"
        # The name between any punctuation, as in /scratch/NAME_runs.
        self._name_as_part = re.compile(rb"(?<![A-Za-z0-9])" + name + rb"(?![A-Za-z0-9])")
        # The name when it is not even part of an identifier or a path, as in "started by NAME".
        self._name_alone = re.compile(rb"(?<![\w/-])" + name + rb"(?![\w/-])")
        # A JSON field such as "host_name": "NAME-laptop", or the start of NAME@host.
        self._identity = re.compile(
            rb'(?i)"(?:user|host)_?(?:name)?"\s*:\s*"[^"]*"|\b' + name + rb"@"
        )
        self._is_common_word = user.isdigit() or bool(self._name_as_part.search(vocabulary))

    def _scrub_paths(self, data: bytes) -> bytes:
        """Shorten the study's and the home folder, and scrub the user's name from other paths."""
        for rule in self._folders:
            if rule.folder in data:  # which is much quicker than the pattern
                data = rule.pattern.sub(rule.replacement, data)
        return self._scrub_name_within(_PATH, data)

    def scrub_text(self, data: bytes) -> bytes:
        """Scrub paths, and the user's name in USER@HOST and in JSON fields for a user or host."""
        return self._scrub_name_within(self._identity, self._scrub_paths(data))

    def scrub_json(self, value: Any) -> Any:
        """Scrub the paths in JSON data, and the names of other programs that used the GPU."""

        def scrubbed(text: str) -> str:
            return os.fsdecode(
                self._scrub_paths(os.fsencode(NAMED_PROCESS.sub("another process", text)))
            )

        return map_text(scrubbed, value)

    def scrub_record(self, record: Record) -> Record:
        scrubbed: Record = self.scrub_json(record)
        for part in scrubbed["environment"].get("parts", []):  # one for each launch of the worker
            # A host's name may hold the user's, and only JSON text shows which field is a host.
            part["ranks"] = json.loads(self.scrub_text(json.dumps(part["ranks"]).encode()))
        return scrubbed

    def _scrub_log(self, data: bytes) -> bytes:
        data = self.scrub_text(data)
        if self._names and not self._is_common_word:
            data = self._name_alone.sub(b"user", data)
        return data

    def _scrub_name_within(self, pattern: re.Pattern[bytes], data: bytes) -> bytes:
        """Replace the user's name with `user`, but only inside the matches of `pattern`."""
        if not any(name in data for name in self._names):
            return data
        return pattern.sub(lambda match: self._name_as_part.sub(b"user", match[0]), data)

    def copy(self, source: Path, target: Path) -> None:
        """Copy a file, scrubbing text (inside gzip too) and a memory snapshot's paths.

        Any other file is copied as it is.
        """
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_snapshot(source):
            with suppress(RigError):  # a user's own pickle may have such a name
                snapshot_file.copy_with_paths(source, target, self.scrub_json)
                return
        scrub = self._scrub_log if source.name == _LOG else self.scrub_text
        try:
            _copy_scrubbed(source, target, scrub)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            _copy_damaged_gzip(source, target, scrub)


def _copy_damaged_gzip(source: Path, target: Path, scrub: Callable[[bytes], bytes]) -> None:
    """Copy the file as it is, unless its readable part must be scrubbed. Then keep only that."""
    readable = readable_gzip_content(source)
    scrubbed = scrub(readable)
    if scrubbed == readable:
        shutil.copyfile(source, target)
    else:
        target.write_bytes(gzip.compress(scrubbed, mtime=0))


def _copy_scrubbed(source: Path, target: Path, scrub: Callable[[bytes], bytes]) -> None:
    with source.open("rb") as raw, target.open("wb") as out:
        if raw.peek(2)[:2] != _GZIP_MAGIC:
            out.writelines(_scrubbed_pieces(raw, scrub))
            return
        with (
            gzip.GzipFile(fileobj=raw) as plain,
            gzip.GzipFile("", "wb", compresslevel=6, fileobj=out, mtime=0) as packed,
        ):
            packed.writelines(_scrubbed_pieces(plain, scrub))  # type: ignore[arg-type]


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
