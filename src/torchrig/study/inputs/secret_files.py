"""Finds the secrets that a file holds, by their names and by the formats of known services.

Python, YAML and JSON are parsed, since a value often stands on another line than its name.

Where a name is weak evidence, the value must also pass `is_mixed`: it must be one long word with
both letters and digits, as a key is.
"""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from torchrig.core import secret_rules
from torchrig.core.secret_rules import is_mixed, is_secret, variable_name
from torchrig.study.config import secret_formats

# Beyond this a file is data, in which a word such as "password" means nothing.
SMALL_BYTES = 2**20
EXEMPTION = "pragma: allowlist secret"  # detect-secrets' comment for a line that holds none
_LARGEST_PARSED_BYTES = 2**16
_PIECE_BYTES = 2**22
_LONGEST_SECRET = 4096
_MADE_FOR_SECRETS = re.compile(r"\.?(secrets?|credentials?|netrc|pgpass|git-credentials|kaggle)")

_Named = Iterator[tuple[str, str]]  # names and their values


def secrets_in(file: Path) -> dict[str, str]:
    """Map each secret value in a file to its name. A binary file is searched if it is small.

    Known formats and URLs are sought in text of any size, and telling names only in small text.
    """
    is_small = file.stat().st_size <= SMALL_BYTES
    secrets: dict[str, str] = {}
    for text in _pieces(file, is_small):
        named = [
            *_spans(text, secret_formats.find(text)),
            *_spans(text, secret_rules.find_in_urls(text)),
        ]
        if is_small and "\0" not in text:
            named += _by_names(file, text)
        exempt_lines = "\n".join(re.findall(f".*{EXEMPTION}", text)) if EXEMPTION in text else ""
        for name, value in named:
            if value not in exempt_lines:
                secrets[value] = variable_name(name)
    return secrets


def where(file: Path, secrets: dict[str, str]) -> str:
    """Name a file's first secret and its line, without its value."""
    with file.open(errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            for value, name in secrets.items():
                if value in line:
                    return f"{name}, on line {number}"
    return min(secrets.values())  # no single line holds a value, so only a name can be given


def _by_names(file: Path, text: str) -> _Named:
    """Find the values that stand under a secret's name, as in `password: ...`.

    A Python file that does not parse is searched as plain text.
    """
    yield from _by_file_name(file, text)
    if file.suffix == ".py":
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            yield from _in_python(text)
            return
    yield from _spans(text, secret_rules.find(text))
    if file.suffix in (".json", ".yaml", ".yml") and len(text) <= _LARGEST_PARSED_BYTES:
        with contextlib.suppress(yaml.YAMLError, RecursionError):
            for document in yaml.compose_all(text.replace("\t", " "), yaml.BaseLoader):
                yield from _in_mapping(document, key="", outer_key="", seen=set())


def _by_file_name(file: Path, text: str) -> _Named:
    """Find the secrets that a file's name gives away.

    A file such as `hf_token.txt` holds nothing but its secret. In one such as `secrets.yaml`, any
    word that looks like a key is a secret, whatever name it stands under.
    """
    is_one_word = re.fullmatch(r"[\w+/=.-]+", text.strip())
    if is_one_word:
        if is_secret(file.stem, text.strip(), in_command=True):
            yield file.stem, text.strip()
    elif _MADE_FOR_SECRETS.fullmatch(file.stem.lower()):
        for word in re.findall(r"[\w+/.-]{8,}", text):
            if is_mixed(word):
                yield file.stem, word


def _in_mapping(node: Any, key: str, outer_key: str, seen: set[int]) -> _Named:
    """Find the secrets in a YAML node that stands under `key`, which stands under `outer_key`.

    The outer key may name a group, such as `tokens`. `seen` keeps an alias from being followed
    again and again.
    """
    if isinstance(node, yaml.ScalarNode):
        value = node.value.strip()
        is_in_group = is_mixed(value) and is_secret(outer_key.removesuffix("s"), value)
        if is_in_group or (not value.isdigit() and is_secret(key, value)):
            yield key, value
    elif id(node) not in seen:
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                yield from _in_mapping(item, key, key, seen)
            return
        items = {str(name.value): item for name, item in node.value}
        if "name" in items and "value" in items:  # as Kubernetes lists variables
            items[str(items["name"].value)] = items["value"]
        for name, item in items.items():
            yield from _in_mapping(item, name, key, seen)


def _in_python(source: str) -> _Named:
    """Find the secrets that Python code gives a name to, and those in its comments and strings."""
    with warnings.catch_warnings(action="ignore"):  # of the user's invalid escapes
        tree = ast.parse(source)

    texts = re.findall("#.*", source)  # the comments, and then every string
    for node in ast.walk(tree):
        texts += _literal(node)
        for name, expression in _named_expressions(node):
            for text in _possible_values(expression):
                if is_secret(name, text):
                    yield name, text

    for text in texts:  # such as a shell's command
        for name, value in _spans(text, secret_rules.find(text)):
            if is_mixed(value):
                yield name, value


def _possible_values(expression: ast.expr) -> list[str]:
    """Return a string literal's text, or else the strings within that look like keys.

    In `KEY = os.getenv("KEY") or "..."`, only the last string does.
    """
    if _literal(expression):
        return _literal(expression)
    strings = [text for node in ast.walk(expression) for text in _literal(node)]
    return [text for text in strings if is_mixed(text)]


def _named_expressions(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield each expression to which this node gives a name, with that name."""
    match node:
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target, value=value):
            if value:
                yield ast.unparse(target), value
        case ast.keyword(arg=str(name), value=value):
            yield name, value
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                for name in _literal(key):
                    yield name, value
        case ast.arguments(args=arguments, defaults=defaults):
            for argument, default in zip(reversed(arguments), reversed(defaults), strict=False):
                yield argument.arg, default
        case ast.Call(args=[ast.Constant(str(name)), *others], keywords=keywords):
            # As in `os.environ.setdefault(NAME, ...)` and `add_argument(NAME, default=...)`.
            defaults = [keyword.value for keyword in keywords if keyword.arg == "default"]
            for candidate in [*others, *defaults]:
                if any(map(is_mixed, _literal(candidate))):
                    yield name, candidate


def _literal(node: ast.AST | None) -> list[str]:
    """Return a list with the node's text if it is a string literal, and otherwise an empty one."""
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def _spans(text: str, secrets: Iterable[secret_rules.Secret]) -> _Named:
    """Turn the secrets' positions in `text` into their names and values."""
    return ((secret.name, text[secret.start : secret.end]) for secret in secrets)


def _pieces(file: Path, is_small: bool) -> Iterator[str]:
    """Yield a file's text in pieces that overlap, so that no secret is cut in two.

    A large binary file yields nothing.
    """
    with file.open("rb") as stream:
        piece = stream.read(_PIECE_BYTES)
        is_binary = b"\0" in piece[:8192]
        if is_binary and not is_small:
            return
        encoding = "utf-16" if piece.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        while piece:
            yield piece.decode(encoding, errors="replace")
            more = stream.read(_PIECE_BYTES)
            if not more:
                break
            piece = piece[-_LONGEST_SECRET:] + more
