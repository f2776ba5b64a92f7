"""Tells code and settings, which an archive takes unasked, from data, which may be private."""

import re
from collections import Counter
from pathlib import Path

CODE = (
    *(".py", ".pyi", ".pyx", ".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".smk", ".so", ".c"),
    *(".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx", ".j2", ".jinja", ".lua", ".mk", ".pl"),
)
_ONLY_FOR_SETTINGS = (".toml", ".cfg", ".conf", ".ini", ".gin", ".jsonnet", ".args")
_FOR_SETTINGS_OR_DATA = (".json", ".yaml", ".yml")
_FOR_A_SHELL = ("", ".env", ".inc", ".local", ".rc")
_LARGEST_SETTINGS_BYTES = 2**18
_MOST_SETTINGS = 300  # in a file whose name does not say what it is
_MOST_REPEATS = 4  # of one key, beyond which the file is a table of records
# These match whole words of a path, or of a key.
_SAYS_SETTINGS = re.compile(
    r"conf|configs?|configurations?|cfgs?|settings?|h?params?|(hyper)?parameters|hyps?|options|opts"
    r"|args|arguments|recipes?|deepspeed|accelerate"
)
_SAYS_DATA = re.compile(
    r"\w*data|datasets?|annotations?|labels?|samples|corpus|records|vocab|splits?"
)
_OF_TRAINING = re.compile(
    r"lr|learning|batch|epochs?|steps|iters|seed|optim(izer|ization)?|scheduler|warmup|dropout"
    r"|layers?|heads|hidden|dim|embd|width|depth|precision|dtype|bf|fp|trainer|activation"
)
_KEY = re.compile(r"""([\w.-]+)["']?[ \t]*:(?:\s+|(?<=":))""")
_NUMERIC_SETTING = re.compile(r"""["']?[A-Za-z_]+["']?\s*:\s*(-?[\d.e+-]+|true|false)?""")
# A line of a file that a shell sources, or of one that holds a command's flags.
_SETTING_LINE = re.compile(r"(export |set |source |module |--)\S.*|[A-Za-z_]\w* ?= ?\S.*")


def is_code_or_settings(file: Path, name: Path) -> bool:
    """`name` is the file's path within the study. What is in doubt counts as data."""
    if name.suffix in CODE or name.name == "Makefile":
        return True
    if file.stat().st_size > _LARGEST_SETTINGS_BYTES:
        return False
    text = file.read_bytes().decode("utf-8-sig", "replace")
    if text.startswith("#!"):
        return True
    is_called_settings = _has_word(_SAYS_SETTINGS, name.as_posix())
    if _has_word(_SAYS_DATA, name.as_posix()) and not is_called_settings:
        return False
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip("-") and not line.startswith("#")]
    if name.suffix in _ONLY_FOR_SETTINGS:
        return True
    if name.suffix not in _FOR_SETTINGS_OR_DATA:
        return bool(lines) and all(map(_SETTING_LINE.fullmatch, lines))
    if lines and lines[0].startswith(("-", "[")):  # a list of records
        return False
    return is_called_settings or _reads_like_settings("\n".join(lines))


def may_be_code_or_settings(name: Path) -> bool:
    """Judge a file that does not exist yet, by its ending alone."""
    return name.suffix in (*CODE, *_ONLY_FOR_SETTINGS, *_FOR_SETTINGS_OR_DATA, *_FOR_A_SHELL)


def _reads_like_settings(text: str) -> bool:
    """Whether a mapping is short, is no table, and has either training's words or only numbers."""
    keys = Counter(_KEY.findall(text))
    if keys.total() > _MOST_SETTINGS or max(keys.values(), default=0) > _MOST_REPEATS:
        return False
    if any(_has_word(_OF_TRAINING, key) for key in keys):
        return True
    has_only_numbers = not _NUMERIC_SETTING.sub("", text).strip("{}, \n")
    return has_only_numbers and len(keys) == keys.total()


def _has_word(words: re.Pattern[str], text: str) -> bool:
    return any(map(words.fullmatch, re.findall("[a-z]+", text.lower())))
