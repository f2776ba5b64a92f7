"""Tells code and settings, which an archive takes unasked, from data, which may be private."""

import json
import re
from pathlib import Path
from typing import Any

_CODE = (
    *(".py", ".pyi", ".pyx", ".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".smk", ".so", ".c"),
    *(".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".j2", ".jinja", ".lua", ".mk", ".pl"),
)
_SETTINGS = (".yaml", ".yml", ".toml", ".cfg", ".conf", ".ini", ".gin", ".jsonnet", ".args")
_LARGEST_SETTINGS_BYTES = 2**18
_MOST_SETTINGS = 500  # values in one JSON file
_NAMES_SETTINGS = re.compile(r"conf|cfg|setting|param|option|args|recipe|deepspeed|zero")
_NAMES_DATA = re.compile(
    r"(?<![a-z])(data|datasets?|annotations?|labels?|samples|corpus|records|vocab|splits?)(?![a-z])"
)
# A line of a file that a shell sources, or of one that holds a command's flags.
_SETTING_LINE = re.compile(r"#.*|(export |set |source |module |--)\S.*|[A-Za-z_]\w* ?= ?\S.*")


def is_code_or_settings(file: Path, name: Path) -> bool:
    """`name` is the file's path within the study. What is in doubt counts as data."""
    if name.suffix in _CODE or name.name == "Makefile":
        return True
    if file.stat().st_size > _LARGEST_SETTINGS_BYTES:
        return False
    content, path = file.read_bytes(), name.as_posix().lower()
    if content.startswith(b"#!"):
        return True
    is_called_settings = _NAMES_SETTINGS.search(path)
    if _NAMES_DATA.search(path) and not is_called_settings:
        return False
    lines = [line.rstrip() for line in content.decode("utf-8-sig", "replace").splitlines()]
    if name.suffix == ".json":
        return _is_json_settings(content, bool(is_called_settings))
    if name.suffix in _SETTINGS:
        is_list_of_records = (
            next((x for x in lines if x.strip("- ") and x[0] != "#"), "")[:1] == "-"
        )
        return name.suffix == ".args" or not is_list_of_records
    return any(lines) and all(_SETTING_LINE.fullmatch(line.strip()) for line in lines if line)


def _is_json_settings(content: bytes, is_called_settings: bool) -> bool:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError):
        return is_called_settings  # it may have comments
    if not isinstance(parsed, dict):
        return False
    return is_called_settings or (_count_values(parsed) <= _MOST_SETTINGS and not _has_rows(parsed))


def _count_values(data: Any) -> int:
    if isinstance(data, dict):
        return sum(map(_count_values, data.values()))
    return sum(map(_count_values, data)) if isinstance(data, list) else 1


def _has_rows(data: Any) -> bool:
    """Whether it holds a list of records or of sentences, or several records of one shape."""
    if isinstance(data, list):
        return any(isinstance(item, dict | list) or " " in str(item) for item in data)
    if not isinstance(data, dict):
        return False
    shapes = [tuple(item) for item in data.values() if isinstance(item, dict)]
    return len(shapes) > len(set(shapes)) + 1 or any(map(_has_rows, data.values()))
