"""Maps the paths that a job saw in its container to the host's."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

_VOLUME_OPTIONS = ("-v", "--volume", "-B", "--bind")


def given_in(run_args: Sequence[str]) -> dict[Path, Path]:
    """Map each folder that `run_args` mounts to its source on the host."""
    sources = {}
    for option, value in _options(run_args):
        if option == "--mount":
            fields = _parse_mount(value)
            target = fields.get("dst") or fields.get("destination") or fields.get("target", "")
            sources[target] = fields.get("src") or fields.get("source", "")
        elif option in _VOLUME_OPTIONS:
            for volume in value.split(","):  # SOURCE[:TARGET[:OPTIONS]]
                source, _, rest = volume.partition(":")
                target = rest.partition(":")[0] or source
                sources[target] = source

    # A source that is no path names a volume of the engine's own.
    return {
        Path(target): Path(source)
        for target, source in sources.items()
        if source.startswith(("/", "."))
    }


def _parse_mount(value: str) -> dict[str, str]:
    """Parse the value of `--mount`, which is a line of CSV such as `type=bind,src=/a,dst=/b`."""
    fields = {}
    for field in next(csv.reader([value])):
        name, _, text = field.partition("=")
        fields[name] = text
    return fields


def on_host(path: Path, mounts: dict[Path, Path]) -> Path | None:
    """Return a container's path on the host, by its innermost mount, or None if none holds it."""
    for folder in (path, *path.parents):
        if folder in mounts:
            return mounts[folder] / path.relative_to(folder)
    return None


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Read each word as an option, whose value follows its `=` or else is the next word."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, has_value, value = word.partition("=")
        yield option, value if has_value else following
