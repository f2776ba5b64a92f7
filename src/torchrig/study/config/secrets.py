"""Moves the secrets in a config into its `secrets`, and leaves a placeholder for each."""

import contextlib
import itertools
import re
import shlex
from typing import Any

from torchrig.core import secret_rules
from torchrig.core.files import map_text
from torchrig.core.secret_rules import PLACEHOLDER
from torchrig.core.secret_values import placeholder
from torchrig.study.config import secret_formats
from torchrig.study.config.values import YamlNumber

_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""")
# The user chooses the keys of these mappings, so such a key says nothing about its value.
_WITH_FREE_KEYS = ("commands", "experiments", "figures", "models", "names", "tables")


def anonymous(value: Any) -> Any:
    """Make two values equal if they differ only in their secrets, or in whether they hold them."""
    return map_text(lambda text: PLACEHOLDER.sub("{secret}", text), _Collector({}).hide(value))


def with_placeholders(config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("secrets") or {}
    if not isinstance(stated, dict):
        return config  # the schema refuses it
    collector = _Collector(stated)
    rest = {key: value for key, value in config.items() if key != "secrets"}
    return collector.hide(rest) | {"secrets": collector.values}


class _Collector:
    def __init__(self, values: dict[str, str]) -> None:
        self.values = dict(values)

    def hide(self, value: Any, key: str = "") -> Any:
        """`key` is the name under which `value` stands."""
        if isinstance(value, dict):
            hidden = {}
            for name, item in value.items():
                says_nothing = key in _WITH_FREE_KEYS and not isinstance(item, dict)
                hidden[self.hide(name)] = self.hide(item, "" if says_nothing else str(name))
            return hidden
        if isinstance(value, list):
            pairs = zip(["", *value], value, strict=False)
            return [self.hide(item, _as_flag(before) or key) for before, item in pairs]
        text = value.text if isinstance(value, YamlNumber) else value
        if isinstance(text, str) and secret_rules.is_secret(key, text):
            return self._keep(key, text)
        return self._hide_in_command(value) if isinstance(value, str) else value

    def _hide_in_command(self, command: str) -> str:
        """Any text may be a command. Only the words that hold a secret are respelled."""
        previous = ""

        def respelled(match: re.Match[str]) -> str:
            nonlocal previous
            word = match[0]
            with contextlib.suppress(ValueError):
                (word,) = shlex.split(word)
            hidden = self._hide_in_word(word, _as_flag(previous))
            previous = word
            if hidden == word:
                return match[0]
            return shlex.quote(hidden) if re.search(r"""[\s'"\\]""", hidden) else hidden

        return _SHELL_WORD.sub(respelled, command)

    def _hide_in_word(self, word: str, flag: str) -> str:
        if not _as_flag(word) and secret_rules.is_secret(flag, word, in_command=True):
            return self._keep(flag, word)
        name, _, value = word.partition("=")
        is_assignment = re.fullmatch(r"[+-]*[\w.-]+", name)
        if is_assignment and secret_rules.is_secret(name, value, in_command=True):
            return f"{name}={self._keep(name, value)}"
        # A URL, or a whole command as `bash -c` takes one. Work backwards, to keep the offsets.
        found = [*secret_rules.find(word, in_command=True), *secret_formats.find(word)]
        found.sort(key=lambda secret: -secret.start)
        hidden, untouched = word, len(word)
        for secret in found:
            if secret.end <= untouched:
                stand_in = self._keep(secret.name, word[secret.start : secret.end])
                hidden = hidden[: secret.start] + stand_in + hidden[secret.end :]
                untouched = secret.start
        return hidden

    def _keep(self, name: str, value: str) -> str:
        """Two values under one name become NAME and NAME_2."""
        first = secret_rules.variable_name(name)
        names = itertools.chain([first], (f"{first}_{count}" for count in itertools.count(2)))
        free = next(each for each in names if self.values.get(each, value) == value)
        self.values[free] = value
        return placeholder(free)


def _as_flag(word: Any) -> str:
    """The word, if it is a flag that the next word may be the value of."""
    return word if isinstance(word, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", word) else ""
