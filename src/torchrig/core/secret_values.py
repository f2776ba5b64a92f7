"""Keeps the values of secrets apart from everything that is stored.

A config's secrets are replaced by placeholders as it is read. Only the program that needs a value
gets it, and whatever that program prints or records is searched for the value again.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torchrig.core import secret_rules
from torchrig.core.errors import RigError
from torchrig.core.files import map_text
from torchrig.core.secret_rules import PLACEHOLDER

# A short value such as `1234` also occurs by chance, and replacing it in a trace or in a label
# would falsify a result. So it is looked for only in logs, as a whole word.
_TOO_COMMON = re.compile(r".{0,5}|[\d.]{0,15}")
# The same goes for a word such as `training`, unless it is one of the config's own secrets.
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z_ -]{0,14}")


def placeholder(name: str) -> str:
    return f"{{secret:{name}}}"


def names_in(data: Any) -> list[str]:
    """The secrets that some JSON data has placeholders for."""
    return sorted(set(PLACEHOLDER.findall(json.dumps(data, default=str))))


def environment_secrets() -> Iterator[tuple[str, str]]:
    """The names and values of the secrets among this process's environment variables."""
    for name, value in os.environ.items():
        if secret_rules.is_secret(name, value):
            yield name, value
        for secret in secret_rules.find_in_urls(value):
            yield secret.name, value[secret.start : secret.end]


class Secrets:
    """The config's secrets by their names, and those of the environment."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self._names_by_value: dict[str, str] = {}  # longest first, since one may hold another
        self._only_in_logs: dict[str, str] = {}  # names by value, for values that occur by chance
        for name, value in environment_secrets():
            self.learn(name, value)
        for name, value in self.values.items():
            self.learn(name, value, is_certain=True)

    def learn(self, name: str, value: str, *, is_certain: bool = False) -> None:
        """Add a value to those that are redacted, also as JSON or Python would escape it.

        `is_certain` marks a secret of the config. Its name replaces any that the value had before.
        """
        if not value or (value in self._names_by_value and not is_certain):
            return
        if _TOO_COMMON.fullmatch(value) or (_PLAIN_WORD.fullmatch(value) and not is_certain):
            self._only_in_logs[value] = name
            return

        spellings = (value, json.dumps(value)[1:-1], repr(value)[1:-1])  # without the quotes
        names = self._names_by_value | dict.fromkeys(spellings, name)
        longest_first = sorted(names, key=len, reverse=True)
        self._names_by_value = {spelling: names[spelling] for spelling in longest_first}

    @property
    def knows_any(self) -> bool:
        return bool(self._names_by_value)

    def require(self, data: Any) -> dict[str, str]:
        """Return the values that `data` needs, from the config or else from the environment."""
        available = os.environ | self.values
        needed = names_in(data)
        missing = [name for name in needed if name not in available]
        if missing:
            raise RigError(
                f"The config has no value for these secrets: {', '.join(missing)}. Set an "
                "environment variable of each name."
            )
        return {name: available[name] for name in needed}

    def revealed(self, data: Any) -> Any:
        """Return JSON data with each placeholder replaced by its secret's value."""
        values = self.require(data)

        def reveal(text: str) -> str:
            return PLACEHOLDER.sub(lambda match: values[match[1]], text)

        return map_text(reveal, data)

    def redacted(self, data: Any) -> Any:
        """Return JSON data with each known value replaced by its placeholder."""
        return map_text(self._replace_known_values, data)

    def redacted_log(self, log: bytes) -> bytes:
        """Redact the known values, and whatever the log calls a secret, as in `api_key='...'`."""
        text = log.decode(errors="surrogateescape")
        for secret in secret_rules.find(text):
            self.learn(secret.name, text[secret.start : secret.end])
        text = self._replace_known_values(text)
        for value, name in self._only_in_logs.items():
            if value in text:
                # It must not be part of a longer word or number, nor a placeholder's name.
                whole_word = rf"(?<![\w.])(?<!{{secret:){re.escape(value)}(?!\.?\w)"
                text = re.sub(whole_word, placeholder(name), text)
        return text.encode(errors="surrogateescape")

    def masked(self, data: bytes) -> bytes:
        """Replace each known value by as many stars, which leaves a binary format whole."""
        for value in map(os.fsencode, self._names_by_value):
            data = data.replace(value, b"*" * len(value))
        return data

    def _replace_known_values(self, text: str) -> str:
        for value, name in self._names_by_value.items():
            if value in text:
                # The parts at odd indices are placeholders, in whose names nothing may be replaced.
                parts = re.split(r"(\{secret:\w+\})", text)
                parts[::2] = [part.replace(value, placeholder(name)) for part in parts[::2]]
                text = "".join(parts)
        return text


_job_values: dict[str, str] = {}


def job_secrets() -> Secrets:
    """The secrets of the job that this process works for."""
    return Secrets(_job_values)


def set_for_job(values: Mapping[str, str]) -> None:
    _job_values.update(values)
