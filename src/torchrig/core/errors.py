"""The error type for messages to the user, and helpers that word them."""

import re
from collections.abc import Iterable, Sequence


class RigError(Exception):
    """An error to show without a traceback. It says what is wrong, and what to do next."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """Return sentences that suggest the choice closest to `word`, and list the choices if few."""
    import difflib

    options = sorted(choices)
    if not options:
        return "There are none to choose from."

    sentences = []
    by_lowercase = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(str(word).lower(), by_lowercase, n=1, cutoff=0.5)
    if matches:
        sentences.append(f"Did you mean {by_lowercase[matches[0]]!r}?")
    if len(options) <= 24:
        sentences.append(f"Valid: {', '.join(options)}.")
    return " ".join(sentences)


def compile_pattern(text: str) -> re.Pattern[str]:
    """Compile a user's regular expression, or say what is wrong with it."""
    try:
        return re.compile(text)
    except re.error as error:
        raise RigError(f"{text!r} is not a regular expression: {error}.") from None


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Join the first few names, and count the rest: `a, b, c and 4 more`."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def first_line(error: BaseException | None) -> str:
    """Return the first line of an error's message, which may be empty."""
    return str(error).strip().partition("\n")[0]


def describe_error(error: BaseException | None) -> str:
    """Return an error's type and the start of its first line, without a full stop."""
    return f"{type(error).__name__}: {first_line(error):.200}".rstrip(":. ")
