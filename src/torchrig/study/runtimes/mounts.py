"""Maps the paths that a job saw in its container to the host's."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

_VOLUME, _MOUNT = ("-v", "--volume", "-B", "--bind"), "--mount"


def given_in(run_args: Sequence[str]) -> dict[Path, Path]:
    """Map each folder that `run_args` mounts to its source on the host."""
    mounts = {}
    for option, value in _options(run_args):
        if option == _MOUNT:
            fields = dict(field.partition("=")[::2] for field in next(csv.reader([value])))
            source = fields.get("src") or fields.get("source", "")
            target = fields.get("dst") or fields.get("destination") or fields.get("target", "")
            mounts[target] = source
        elif option in _VOLUME:
            for volume in value.split(","):
                source, _, rest = volume.partition(":")
                mounts[rest.partition(":")[0] or source] = source
    # Any other source names a volume of the engine's own.
    return {
        Path(at): Path(source) for at, source in mounts.items() if source.startswith(("/", "."))
    }


def on_host(path: Path, mounts: dict[Path, Path]) -> Path | None:
    """The innermost mount decides. None means that the file is the container's own."""
    for folder in (path, *path.parents):
        if folder in mounts:
            return mounts[folder] / path.relative_to(folder)
    return None


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, has_value, value = word.partition("=")
        yield option, value if has_value else following
