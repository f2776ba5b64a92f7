"""Keeps the logs of metrics that a command wrote, which would be discarded with its other writes.

They become artifacts, and so go into archives. A file is therefore kept only if it reads like a log
of training, which a checkpoint, a data set or a file of predictions does not.
"""

import os
import re
import socket
from pathlib import Path

from torchrig.core import event_records
from torchrig.core.files import is_within
from torchrig.sandbox.run import Sandbox

MOST_BYTES = 2**26  # of the logs of one run on one host
_SAMPLE_BYTES = 2**16  # from each end of a file, by which it is judged
_COUNTER = rb"(?:(?<![a-z])(?:step|iter|iteration|epoch|update)s?(?![a-z]))"
_TABLE_HEADER = re.compile(rb"\A(?:#.*\n)*.*" + _COUNTER, re.IGNORECASE)
_JSON_KEY = re.compile(rb"(?:" + _COUNTER + rb'|loss)\w*"\s*:\s*\[?\s*\d', re.IGNORECASE)
_PRINTED_NUMBER = re.compile(rb"(?:" + _COUNTER + rb"|loss)\W{1,4}\d", re.IGNORECASE)
# By a file's suffix, what its text must match to count as a log of training.
_SIGN_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv"], _TABLE_HEADER),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _JSON_KEY),
    **dict.fromkeys([".log", ".txt", ".out"], _PRINTED_NUMBER),
}
_SETTINGS_NAME = re.compile(r"config|args|params|tokenizer|vocab")
_CHECKPOINT_FOLDER = re.compile(r"/checkpoint-\d+(?=/trainer_state.json$)")


def keep_logs(sandbox: Sandbox, folder: Path) -> list[str]:
    """Copy a stopped command's logs into `folder`, and name those that were too large.

    The newest logs are copied first, for as long as they fit into MOST_BYTES.
    """
    room = MOST_BYTES
    too_large = []
    for name, (path, stored) in reversed(_newest_by_name(sandbox).items()):
        if event_records.is_event_file(path.name):
            content = _scalars_only(stored, room)
        elif not _reads_like_a_log(path, stored):
            continue
        elif stored.stat().st_size > room:
            content = None
        else:
            content = sandbox.without_secrets(_new_lines(sandbox, path, stored))

        if content is None:  # an empty content, in contrast, means that there is nothing to keep
            too_large.append(name)
        elif content:
            room -= len(content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return too_large


def _newest_by_name(sandbox: Sandbox) -> dict[str, tuple[Path, Path]]:
    """Map each name under which a log would be kept to the newest file that gets that name.

    A file is a pair: the path that the command wrote to, and where the guard has stored it.
    """
    files = []
    for path, stored in sandbox.outputs().items():
        has_log_name = path.suffix in _SIGN_BY_SUFFIX or event_records.is_event_file(path.name)
        if has_log_name and stored.is_file() and not stored.is_symlink():
            files.append((path, stored))
    files.sort(key=lambda file: file[1].stat().st_mtime_ns)
    return {_kept_name(sandbox, path): (path, stored) for path, stored in files}


def _kept_name(sandbox: Sandbox, path: Path) -> str:
    """Return a relative path that names neither the user's home nor the host."""
    if is_within(str(path), str(sandbox.folder)):
        parts = path.relative_to(sandbox.folder).parts
    else:
        inner_path = str(path).removeprefix(f"{Path.home()}/")
        parts = ("elsewhere", *Path(inner_path.lstrip("/")).parts[-2:])
    # The readers pass over hidden folders, and an archive refuses odd characters.
    name = "/".join(re.sub(r"^\.|[^\w.=+,@ -]", "_", part) for part in parts)
    name = re.sub(rf"(?<=[._]){re.escape(socket.gethostname())}(?![a-z])", "host", name)
    # Each of Trainer's checkpoints repeats the whole history, so they share a name.
    return _CHECKPOINT_FOLDER.sub("", name)


def _reads_like_a_log(path: Path, stored: Path) -> bool:
    if path.suffix == ".json" and _SETTINGS_NAME.search(path.name):
        return False
    with stored.open("rb") as stream:
        sample = stream.read(_SAMPLE_BYTES)
        stream.seek(max(stream.tell(), stored.stat().st_size - _SAMPLE_BYTES))
        sample += stream.read()
    return b"\0" not in sample and bool(_SIGN_BY_SUFFIX[path.suffix].search(sample))


def _scalars_only(file: Path, most_bytes: int) -> bytes | None:
    """Return an event file without its images and texts, or None if it is still too large."""
    content = bytearray()
    try:
        for event in event_records.read_events(file):
            if event.scalars and not event.holds_more:
                content += event.record
            if len(content) > most_bytes:
                return None
    except ValueError:  # it is no event file after all
        return b""
    return bytes(content)


def _new_lines(sandbox: Sandbox, path: Path, stored: Path) -> bytes:
    """Return the part of a log that this run wrote.

    If the command has appended to an earlier run's log, then the real file at `path` still holds
    just the earlier lines. Those are left out, except for a table's header.
    """
    content = stored.read_bytes()
    is_new = path == stored or not os.path.isfile(path) or str(path) in sandbox.summary()["emptied"]
    if is_new or path.stat().st_size > len(content):
        return content
    earlier = path.read_bytes()
    if not earlier or not content.startswith(earlier):
        return content

    first_line = earlier.partition(b"\n")[0] + b"\n"
    is_header = _TABLE_HEADER.search(first_line) and not re.search(rb"\b\d", first_line)
    return (first_line if is_header else b"") + content[len(earlier) :]
