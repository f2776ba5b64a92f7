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

# A value such as `1234` or `training` also occurs by chance, and replacing it in a trace or in a
# label would falsify a result. So it is looked for only in logs, as a whole word.
_TOO_COMMON = re.compile(r".{0,5}|[\d.]{0,15}")
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z_ -]{0,14}")  # likewise, unless it is the config's


def placeholder(name: str) -> str:
    return f"{{secret:{name}}}"


def names_in(data: Any) -> list[str]:
    """The secrets that some JSON data has placeholders for."""
    return sorted(set(PLACEHOLDER.findall(json.dumps(data, default=str))))


def in_environment() -> Iterator[tuple[str, str]]:
    """The names and values of the secrets among this process's environment variables."""
    for name, value in os.environ.items():
        if secret_rules.is_secret(name, value):
            yield name, value
        for secret in secret_rules.in_urls(value):
            yield secret.name, value[secret.start : secret.end]


class Secrets:
    """The config's secrets by their names, and those of the environment."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self._names_by_value: dict[str, str] = {}  # longest first, since one may hold another
        self._only_in_logs: dict[str, str] = {}
        for name, value in in_environment():
            self.learn(name, value)
        for name, value in self.values.items():
            self.learn(name, value, is_certain=True)

    def learn(self, name: str, value: str, *, is_certain: bool = False) -> None:
        """Leave this value out from now on, also as JSON or Python would escape it."""
        if not value or (value in self._names_by_value and not is_certain):
            return
        if _TOO_COMMON.fullmatch(value) or (_PLAIN_WORD.fullmatch(value) and not is_certain):
            self._only_in_logs[value] = name
            return
        spellings = dict.fromkeys((value, json.dumps(value)[1:-1], repr(value)[1:-1]), name)
        known = (self._names_by_value | spellings).items()
        self._names_by_value = dict(sorted(known, key=lambda pair: -len(pair[0])))

    @property
    def knows_any(self) -> bool:
        return bool(self._names_by_value)

    def require(self, data: Any) -> dict[str, str]:
        """Return the values that `data` needs, from the config or else from the environment."""
        available = os.environ | self.values
        if missing := [name for name in names_in(data) if name not in available]:
            raise RigError(
                f"The config has no value for these secrets: {', '.join(missing)}. Set an "
                "environment variable of each name."
            )
        return {name: available[name] for name in names_in(data)}

    def revealed(self, data: Any) -> Any:
        values = self.require(data)
        return map_text(lambda text: PLACEHOLDER.sub(lambda m: values[m[1]], text), data)

    def redacted(self, data: Any) -> Any:
        """Replace each known value in JSON data."""
        return map_text(self._without_known_values, data)

    def redacted_log(self, log: bytes) -> bytes:
        """A log also loses whatever it calls a secret itself, as in `Namespace(api_key='...')`."""
        text = log.decode(errors="surrogateescape")
        for secret in secret_rules.find(text):
            self.learn(secret.name, text[secret.start : secret.end])
        text = self._without_known_values(text)
        for value, name in self._only_in_logs.items():
            if value in text:
                whole_word = rf"(?<![\w.])(?<!{{secret:){re.escape(value)}(?!\.?\w)"
                text = re.sub(whole_word, placeholder(name), text)
        return text.encode(errors="surrogateescape")

    def masked(self, data: bytes) -> bytes:
        """Replace each known value by as many stars, which leaves a binary format whole."""
        for value in map(os.fsencode, self._names_by_value):
            data = data.replace(value, b"*" * len(value))
        return data

    def _without_known_values(self, text: str) -> str:
        for value, name in self._names_by_value.items():
            if value in text:
                parts = re.split(r"(\{secret:\w+\})", text)  # every other one is a placeholder
                parts[::2] = [part.replace(value, placeholder(name)) for part in parts[::2]]
                text = "".join(parts)
        return text


_of_job: dict[str, str] = {}


def of_job() -> Secrets:
    """The secrets of the job that this process works for."""
    return Secrets(_of_job)


def set_for_job(values: Mapping[str, str]) -> None:
    _of_job.update(values)
