"""The author's names, figures and tables, from the config and from experiment files."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from torchrig.core import locations
from torchrig.core.errors import RigError, nearest
from torchrig.core.signature import read_signature
from torchrig.study.config.schema import FigureSpec, RowSelection, Settings, TableSpec
from torchrig.study.config.values import explain, refusal

_KINDS: dict[str, type[RowSelection]] = {"figures": FigureSpec, "tables": TableSpec}


def as_plain_data(settings: Settings, root: Path) -> dict[str, dict[str, Any]]:
    """Return the names, figures and tables as plain data.

    The config overrides an experiment file's figure or table of the same name.
    """
    entries_by_file: dict[str, list[str]] = {}
    for name, entry in settings.experiments.items():
        if str(entry.get("uses")).endswith(".py"):
            entries_by_file.setdefault(entry["uses"], []).append(name)

    presentation: dict[str, dict[str, Any]] = {"names": settings.names}
    for kind in _KINDS:
        configured = getattr(settings, kind)
        specs = dict(configured)
        for file, entries in entries_by_file.items():
            for name, spec in _read_file_specs(kind, file, entries, root).items():
                if name in specs and name not in configured:
                    raise RigError(f"{file}: another experiment file has {kind.upper()}[{name!r}].")
                specs.setdefault(name, spec)

        for name, spec in specs.items():
            _check(f"{kind}.{name}", spec, entries=list(settings.experiments), names=list(specs))
        presentation[kind] = {name: spec.model_dump() for name, spec in specs.items()}
    return presentation


def within(presentation: dict[str, dict[str, Any]], entries: set[str]) -> dict[str, dict[str, Any]]:
    """Keep only the figures and tables whose experiments are all in `entries`."""
    narrowed = dict(presentation)
    for kind in _KINDS:
        specs = presentation[kind].items()
        narrowed[kind] = {name: spec for name, spec in specs if set(spec["experiment"]) <= entries}
    return narrowed


def _read_file_specs(
    kind: str, file: str, entries: list[str], root: Path
) -> dict[str, RowSelection]:
    """Read an experiment file's FIGURES or TABLES.

    `entries` are the entries that use the file. If there are several, each gets its own copy, named
    ENTRY-NAME, of any figure or table that does not name an `experiment` itself.
    """
    path = locations.expand(file, root)
    if not path.is_file():
        return {}  # stored results are still drawn, and a run says that the file is missing

    schema = _KINDS[kind]
    specs = {}
    for name, keys in getattr(read_signature(path), kind).items():
        for entry in entries:
            completed = {"experiment": entry} | keys if isinstance(keys, dict) else keys
            try:
                spec = schema.model_validate(completed)
            except ValidationError as error:
                raise explain(error, f"{file}: {kind.upper()}.{name}", schema.keys_at) from None
            has_copy_per_entry = len(entries) > 1 and "experiment" not in keys
            specs[f"{entry}-{name}" if has_copy_per_entry else str(name)] = spec
    return specs


def _check(key: str, spec: RowSelection, entries: list[str], names: list[str]) -> None:
    """Refuse a figure or table whose name cannot be a file's, or whose entry does not exist.

    `key` is `figures.NAME` or `tables.NAME`, and `names` has every NAME of that kind.
    """
    _, _, name = key.partition(".")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,89}", name):
        raise RigError(
            f"Config: {key}: its name becomes a file name. Use letters, digits, _ and -."
        )
    if [other.lower() for other in names].count(name.lower()) > 1:
        raise RigError(f"Config: {key}: another name differs only in case, and may share its file.")
    for entry in spec.experiment:
        if entry not in entries:
            hint = f"no entry has that name. {nearest(entry, entries)}"
            raise refusal(f"{key}.experiment", entry, hint)
