"""The commands among an entry's parameters: their placeholders, and the ranks that they start."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from torchrig.core.signature import Signature
from torchrig.params import SCRIPT, split_command
from torchrig.study.config.values import YamlNumber

# How torchrun, accelerate and deepspeed are told the number of processes.
_RANKS_OPTION = re.compile(
    r"--(?P<option>nproc[-_]per[-_]node|num[-_]processes|num[-_]gpus)[= ]+(?P<count>\d+)\b"
)


def commands_in(params: Mapping[str, Any], signature: Signature) -> list[str]:
    """List the command lines among `params`, those of `script:` models included."""
    commands = []

    def note(command: str) -> str:
        commands.append(command)
        return command

    _map_commands(note, params, signature)
    return commands


def has_placeholder(commands: list[str], key: str) -> bool:
    return any("{" + key + "}" in command for command in commands)


def fill_placeholders(
    params: Mapping[str, Any], signature: Signature, point: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `params` with a sweep's values in place of `{KEY}` in every command."""
    texts = {"{" + key + "}": _as_argument(value) for key, value in point.items()}
    return _map_commands(lambda command: _fill(command, texts), params, signature)


def ranks_per_node(commands: list[str], nodes: int) -> int:
    """Return the most processes that any command asks its launcher for on a node, or else 1."""
    counts = [1]
    for command in commands:
        for match in _RANKS_OPTION.finditer(command):
            # accelerate's --num_processes counts all nodes, and the other options count one.
            is_over_all_nodes = match["option"].endswith("processes")
            counts.append(int(match["count"]) // (nodes if is_over_all_nodes else 1))
    return max(counts)


def _map_commands(
    change: Callable[[str], str], params: Mapping[str, Any], signature: Signature
) -> dict[str, Any]:
    """Return a copy of `params` with `change` applied to each command line in it."""
    changed = dict(params)
    for name, value in params.items():
        if signature.has(name, "Command"):
            changed[name] = _map_texts(change, value, prefix="")
        elif signature.has(name, "Model"):
            changed[name] = _map_texts(change, value, prefix=f"{SCRIPT}:")
    return changed


def _map_texts(change: Callable[[str], str], value: Any, prefix: str) -> Any:
    """Apply `change` to each text within `value` that starts with `prefix`, keeping the prefix."""
    if isinstance(value, dict):
        return {key: _map_texts(change, item, prefix) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, item, prefix) for item in value]
    if isinstance(value, str) and value.startswith(prefix):
        return prefix + change(value.removeprefix(prefix))
    return value


def _as_argument(value: Any) -> str:
    """Spell a value as the config does, so that 2.10 does not become 2.1."""
    return value.text if isinstance(value, YamlNumber) else str(value)


def _fill(command: str, texts: Mapping[str, str]) -> str:
    """Replace the placeholders. A value stays within its word, even if it has spaces or quotes."""
    used = {name: text for name, text in texts.items() if name in command}
    if not used:
        return command
    placeholder = re.compile("|".join(map(re.escape, used)))

    def fill(text: str) -> str:
        return placeholder.sub(lambda match: used[match[0]], text)

    needs_quotes = any(shlex.quote(text) != text for text in used.values())
    if not needs_quotes:
        return fill(command)
    try:
        split_command(command)  # only to see whether it raises
    except ValueError:
        return command  # the check of the parameters says what is wrong with it
    return shlex.join(fill(word) for word in shlex.split(command))
