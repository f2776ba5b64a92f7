"""Tells code and settings, which an archive takes unasked, from data, which may be private."""

import re
from collections import Counter
from pathlib import Path

CODE = (
    ".py", ".pyi", ".pyx", ".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".smk", ".so", ".c",
    ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".j2", ".jinja", ".lua", ".mk", ".pl",
)  # fmt: skip
_SETTINGS_SUFFIXES = (".toml", ".cfg", ".conf", ".ini", ".gin", ".jsonnet", ".args")
_SETTINGS_OR_DATA_SUFFIXES = (".json", ".yaml", ".yml")
_SHELL_SUFFIXES = ("", ".env", ".inc", ".local", ".rc")
_LARGEST_SETTINGS_BYTES = 2**18
_MOST_SETTINGS = 300  # keys, in a file whose name does not say what it is
_MOST_REPEATS = 4  # of one key, beyond which the file is a table of records
# These match whole words of a path, or of a key.
_SETTINGS_WORDS = re.compile(
    r"conf|configs?|configurations?|cfgs?|settings?|h?params?|(hyper)?parameters|hyps?|options|opts"
    r"|args|arguments|recipes?|deepspeed|accelerate"
)
_DATA_WORDS = re.compile(
    r"\w*data|datasets?|annotations?|labels?|samples|corpus|records|vocab|splits?"
)
_TRAINING_WORDS = re.compile(
    r"lr|learning|batch|epochs?|steps|iters|seed|optim(izer|ization)?|scheduler|warmup|dropout"
    r"|layers?|heads|hidden|dim|embd|width|depth|precision|dtype|bf|fp|trainer|activation"
)
# A key in YAML or JSON.
_KEY = re.compile(r"""([\w.-]+)["']?[ \t]*:(?:\s+|(?<=":))""")
# A key with its value, if that is a number or a boolean. Before a nested mapping, the key alone.
_NUMERIC_SETTING = re.compile(r"""["']?[A-Za-z_]+["']?\s*:\s*(-?[\d.e+-]+|true|false)?""")
# A line of a file that a shell sources, or of one that holds a command's flags.
_SETTING_LINE = re.compile(r"(export |set |source |module |--)\S.*|[A-Za-z_]\w* ?= ?\S.*")


def is_code_or_settings(file: Path, name: Path) -> bool:
    """Judge a file by `name`, its path within the study, and then by its content.

    A file that is in doubt counts as data.
    """
    if name.suffix in CODE or name.name == "Makefile":
        return True
    if file.stat().st_size > _LARGEST_SETTINGS_BYTES:
        return False
    text = file.read_bytes().decode("utf-8-sig", "replace")
    if text.startswith("#!"):
        return True

    is_called_settings = _has_word(_SETTINGS_WORDS, name.as_posix())
    if _has_word(_DATA_WORDS, name.as_posix()) and not is_called_settings:
        return False
    if name.suffix in _SETTINGS_SUFFIXES:
        return True

    lines = _content_lines(text)
    if name.suffix not in _SETTINGS_OR_DATA_SUFFIXES:
        # It is neither JSON nor YAML, so it counts only if it holds shell settings or flags.
        return bool(lines) and all(_SETTING_LINE.fullmatch(line) for line in lines)
    if lines and lines[0].startswith(("-", "[")):  # a list of records
        return False
    return is_called_settings or _reads_like_settings("\n".join(lines))


def may_be_code_or_settings(name: Path) -> bool:
    """Judge a file that does not exist yet, by its suffix alone."""
    return name.suffix in CODE + _SETTINGS_SUFFIXES + _SETTINGS_OR_DATA_SUFFIXES + _SHELL_SUFFIXES


def _content_lines(text: str) -> list[str]:
    """Return the lines without blank ones, comments and YAML's `---`."""
    lines = [line.strip() for line in text.splitlines()]
    return [line for line in lines if line.strip("-") and not line.startswith("#")]


def _reads_like_settings(text: str) -> bool:
    """Whether a mapping is short, is no table, and has either training's words or only numbers."""
    key_counts = Counter(_KEY.findall(text))
    if key_counts.total() > _MOST_SETTINGS or max(key_counts.values(), default=0) > _MOST_REPEATS:
        return False
    if any(_has_word(_TRAINING_WORDS, key) for key in key_counts):
        return True
    has_only_numbers = not _NUMERIC_SETTING.sub("", text).strip("{}, \n")
    has_repeated_keys = key_counts.total() > len(key_counts)
    return has_only_numbers and not has_repeated_keys


def _has_word(pattern: re.Pattern[str], text: str) -> bool:
    words = re.findall("[a-z]+", text.lower())
    return any(pattern.fullmatch(word) for word in words)
