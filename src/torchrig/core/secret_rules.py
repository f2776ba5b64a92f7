"""Recognises secrets in text by what they are called: assignments, flags and passwords in URLs.

Training code is full of tokens and keys that are no secrets, such as `--tokens 512`, `eos_token`
and `sort_key`. So a name is judged by its last words, and a doubtful one by its value too.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

PLACEHOLDER = re.compile(r"\{secret:(\w+)\}")
_PASSWORD = re.compile(r"(password|passwd|passphrase|secret|apikey|accesskey|authtoken)$")
# Before these words, `pass`, `key` and `token` certainly mean a secret.
_OWNERS = {
    *("access", "account", "admin", "api", "app", "auth", "aws", "azure", "bearer", "bot"),
    *("client", "comet", "database", "db", "face", "gh", "github", "gitlab", "hf", "hub"),
    *("huggingface", "kaggle", "license", "mysql", "neptune", "oauth", "openai", "private"),
    *("redis", "refresh", "secret", "service", "session", "slack", "smtp", "subscription", "wandb"),
}
_KINDS_OF_TEXT_TOKEN = {
    *("audio", "bos", "class", "cls", "end", "eod", "eos", "eot", "first", "image", "initializer"),
    *("last", "mask", "next", "pad", "padding", "per", "placeholder", "sep", "special", "start"),
    *("stop", "unk", "video"),
}
_VARIANTS = {"dev", "prod", "production", "read", "staging", "test", "value", "write"}
# Switches, stand-ins for a value, and the names of files.
_NO_SECRET = re.compile(
    r"true|false|none|null|nil|auto|yes|no|on|off|str|string|empty"
    r"|\$\{?[A-Z_][A-Z0-9_]*\}?|\$[({].*|\{[\w.:]*\}?|<.*>|%\(?\w*\)?s|[x*.]+|your[-_ ].*"
    r"|(~|\.\.?)/.*|/[\w.-]+/[\w./-]*[a-z]\.\w+|.*\.(json|txt|pem|ya?ml|py|env)",
    re.IGNORECASE,
)

_NAME = r"(?<![\w.-])[+-]{0,2}(?P<name>[A-Za-z_][\w.-]{1,80})"
_QUOTED = r"""[bru]?(?:"(?P<double>(?:[^"\\\n]|\\.)*)"|'(?P<single>[^'\n]*)')"""
_VALUE = rf"""(?:{_QUOTED}|(?P<bare>[^\s"'`]+))"""
# Each is a lookahead, since one may lie within another: `--env=HF_TOKEN=...`.
_ASSIGNMENT = re.compile(
    rf"""(?={_NAME}(?P<sign>["']?\]?(?:: *(?:str|Optional\[str\]))?[ \t]*[=:][ \t]*){_VALUE})"""
)
_FLAG = re.compile(rf"(?=(?<!\S)-{_NAME.partition(')')[2]}[ \t]+(?!-){_VALUE})")
_DEFAULT = re.compile(rf"""(?=["']{_NAME}["'], *(?:type=str, *)?(?:default=)?{_QUOTED})""")
_NETRC = re.compile(r"\b(?:machine|login)\s+\S+\s+password\s+(\S+)")
_BEARER = re.compile(r"\b(?:Bearer|Authorization: (?:Basic|[Tt]oken)) +([\w.~+/=-]{8,})")
_URL = re.compile(r"://(?P<user>[^\s/:@\"']*)(?::(?P<password>[^\s/\"']+))?@")
_WORTH_A_LOOK = re.compile("pass|pwd|secret|key|token(?!s|iz)|auth|credential")


class Secret(NamedTuple):
    name: str  # as an environment variable would be called
    start: int
    end: int


def is_secret(name: str, value: str, *, in_command: bool = False) -> bool:
    """Judge a value by its name. A command's words are few and telling, so less is asked there."""
    words = _words(name)
    if not words or not value or _NO_SECRET.fullmatch(value) or name in ("PWD", "OLDPWD"):
        return False
    if PLACEHOLDER.search(value):
        return False
    last, before = words[-1], words[-2] if words[1:] else ""
    if _PASSWORD.search(last) or last == "pwd" or (last == "pass" and before in _OWNERS):
        return in_command or (len(value) >= 4 and value != variable_name(name))
    if value.lstrip("-").isdigit() and len(value) < 12:
        return False
    if last in ("key", "token") and before in _OWNERS:
        return in_command or (len(value) >= 6 and value != variable_name(name))
    if last == "token" and before not in _KINDS_OF_TEXT_TOKEN:
        return _is_mixed(value) or (in_command and len(value) >= 8)
    if last in ("auth", "authorization", "credential", "credentials"):
        return _is_mixed(value)
    if last in ("key", "pass"):
        return _is_random(value) or (in_command and name.isupper() and _is_mixed(value))
    return bool({"secret", "password", "key", "token"} & {*words}) and _is_random(value, 24)


def variable_name(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)).upper()


def find(text: str, *, is_python: bool = False, in_command: bool = False) -> Iterator[Secret]:
    """In Python, a value without quotes is a variable, and so no secret."""
    text = PLACEHOLDER.sub(lambda match: "*" * len(match[0]), text)
    yield from in_urls(text)
    for match in _BEARER.finditer(text):
        if _is_mixed(match[1]):
            yield Secret("TOKEN", *match.span(1))
    for match in _NETRC.finditer(text):
        yield Secret("PASSWORD", *match.span(1))
    start = 0
    for line in text.splitlines(keepends=True):
        if _WORTH_A_LOOK.search(line.lower()):
            for name, first, last in _named_values(line, is_python, in_command):
                yield Secret(variable_name(name), start + first, start + last)
        start += len(line)


def in_urls(text: str) -> Iterator[Secret]:
    for match in _URL.finditer(text):
        if match["password"] and not _NO_SECRET.fullmatch(match["password"]):
            yield Secret("URL_PASSWORD", *match.span("password"))
        elif _is_mixed(match["user"]) and len(match["user"]) >= 16:
            yield Secret("URL_TOKEN", *match.span("user"))


def _named_values(line: str, is_python: bool, in_command: bool) -> Iterator[tuple[str, int, int]]:
    for pattern in (_ASSIGNMENT, _FLAG, _DEFAULT):
        for match in pattern.finditer(line):
            if not _WORTH_A_LOOK.search((name := match["name"]).lower()):
                continue
            form = next(each for each in ("double", "single", "bare") if match[each] is not None)
            value = match[form]
            if form == "bare":
                value = re.split(r"&(?=\w+=)", value)[0].rstrip(",;)]}\\")
                sign = match.groupdict().get("sign", "")
                is_for_a_shell = pattern is _FLAG or (sign == "=" and name.isupper())
                if is_python and not (is_for_a_shell and _is_mixed(value)):
                    continue
                if sign.startswith(("'", '"')):  # JSON's numbers, as in a vocabulary
                    continue
            if pattern is _DEFAULT and not _is_mixed(value):
                continue
            if is_secret(name, value, in_command=in_command):
                yield name, match.start(form), match.start(form) + len(value)


def _words(name: str) -> list[str]:
    """Split `wandbApiKey` and `WANDB_API_KEY_2` alike, into wandb, api and key."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    while words[1:] and words[-1] in _VARIANTS:
        words.pop()
    return words


def _is_mixed(value: str) -> bool:
    """Whether this is one long word with both letters and digits."""
    is_one_word = re.fullmatch(r"[\w+/=.:~-]{8,}", value)
    return bool(is_one_word and re.search(r"\d", value) and re.search("[A-Za-z]", value))


def _is_random(value: str, shortest: int = 16) -> bool:
    """Whether letters and digits alternate more than they do in a name such as `layer4_conv2`."""
    runs = re.findall(r"[A-Za-z0-9]{12,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}", value)
    changes = sum(len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", run)) for run in runs)
    return len(value) >= shortest and _is_mixed(value) and changes >= 4
