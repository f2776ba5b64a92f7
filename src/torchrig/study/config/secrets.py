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

# One word of a shell command, with its quotes and backslashes.
_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""")
# The user chooses the keys of these mappings, so such a key says nothing about its value.
_WITH_FREE_KEYS = ("commands", "experiments", "figures", "models", "names", "tables")


def anonymous(value: Any) -> Any:
    """Replace each secret, and each placeholder for one, with the same text.

    Two values that differ only in their secrets then compare equal.
    """
    hidden = _SecretCollector({}).hide(value)
    return map_text(lambda text: PLACEHOLDER.sub("{secret}", text), hidden)


def with_placeholders(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with all its secrets under the key `secrets`."""
    stated = config.get("secrets") or {}
    if not isinstance(stated, dict):
        return config  # the schema refuses it
    collector = _SecretCollector(stated)
    rest = {key: value for key, value in config.items() if key != "secrets"}
    return collector.hide(rest) | {"secrets": collector.secrets}


class _SecretCollector:
    """Replaces secrets with placeholders, and gathers their values by name in `secrets`."""

    def __init__(self, secrets: dict[str, str]) -> None:
        self.secrets = dict(secrets)

    def hide(self, value: Any, key: str = "") -> Any:
        """Return `value` with placeholders for its secrets. `key` is the name it stands under."""
        if isinstance(value, dict):
            hidden = {}
            for name, item in value.items():
                name_says_nothing = key in _WITH_FREE_KEYS and not isinstance(item, dict)
                hidden[self.hide(name)] = self.hide(item, "" if name_says_nothing else str(name))
            return hidden
        if isinstance(value, list):
            # In a list of a command's words, a flag names the word after it.
            pairs = itertools.pairwise(["", *value])
            return [self.hide(item, _as_flag(previous) or key) for previous, item in pairs]

        text = value.text if isinstance(value, YamlNumber) else value
        if isinstance(text, str) and secret_rules.is_secret(key, text):
            return self._collect(key, text)
        return self._hide_in_command(value) if isinstance(value, str) else value

    def _hide_in_command(self, command: str) -> str:
        """Hide the secrets in any text, as if it were a command. Other words keep their quotes."""
        previous_word = ""

        def replace_word(match: re.Match[str]) -> str:
            nonlocal previous_word
            word = match[0]
            with contextlib.suppress(ValueError):
                (word,) = shlex.split(word)  # this removes its quotes
            hidden = self._hide_in_word(word, _as_flag(previous_word))
            previous_word = word
            if hidden == word:
                return match[0]
            needs_quotes = re.search(r"""[\s'"\\]""", hidden)
            return shlex.quote(hidden) if needs_quotes else hidden

        return _SHELL_WORD.sub(replace_word, command)

    def _hide_in_word(self, word: str, flag: str) -> str:
        """Hide the secrets in one word of a command. `flag` is the flag before it, if any."""
        if not _as_flag(word) and secret_rules.is_secret(flag, word, in_command=True):
            return self._collect(flag, word)

        name, _, value = word.partition("=")
        is_assignment = re.fullmatch(r"[+-]*[\w.-]+", name)
        if is_assignment and secret_rules.is_secret(name, value, in_command=True):
            return f"{name}={self._collect(name, value)}"

        # Secrets may also stand inside the word, if it is a URL or a whole command for `bash -c`.
        # They are replaced from the last to the first, so that the earlier offsets stay valid.
        secrets = [*secret_rules.find(word, in_command=True), *secret_formats.find(word)]
        secrets.sort(key=lambda secret: -secret.start)
        hidden = word
        replaced_from = len(word)
        for secret in secrets:
            if secret.end <= replaced_from:  # otherwise it overlaps one that has been replaced
                stand_in = self._collect(secret.name, word[secret.start : secret.end])
                hidden = hidden[: secret.start] + stand_in + hidden[secret.end :]
                replaced_from = secret.start
        return hidden

    def _collect(self, name: str, value: str) -> str:
        """Store a secret and return its placeholder. A second value for NAME becomes NAME_2."""
        stem = secret_rules.variable_name(name)
        variable = stem
        count = 1
        while variable in self.secrets and self.secrets[variable] != value:
            count += 1
            variable = f"{stem}_{count}"
        self.secrets[variable] = value
        return placeholder(variable)


def _as_flag(word: Any) -> str:
    """Return the word if it is a flag whose value may be the next word, and otherwise ""."""
    return word if isinstance(word, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", word) else ""
