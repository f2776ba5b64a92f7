"""Recognises secrets in text by what they are called: assignments, flags and passwords in URLs.

Training code is full of tokens and keys that are no secrets, such as `--tokens 512`, `eos_token`
and `sort_key`. So a name is judged by its last words, and a doubtful one by its value too.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

PLACEHOLDER = re.compile(r"\{secret:(\w+)\}")
_PASSWORD = re.compile(r"(password|passwd|passphrase|secret|apikey|accesskey|authtoken|^pwd?)$")
# After one of these words, `pass`, `key` and `token` certainly mean a secret.
_OWNERS = {
    "access", "account", "admin", "api", "app", "auth", "aws", "azure", "bearer", "bot", "client",
    "comet", "database", "db", "face", "gh", "github", "gitlab", "hf", "hub", "huggingface",
    "kaggle", "license", "mysql", "neptune", "oauth", "openai", "private", "redis", "refresh",
    "secret", "service", "session", "slack", "smtp", "subscription", "wandb",
}  # fmt: skip
# After one of these words, `token` means a token of text.
_KINDS_OF_TEXT_TOKEN = {
    "audio", "bos", "class", "cls", "end", "eod", "eos", "eot", "first", "image", "initializer",
    "last", "mask", "next", "pad", "padding", "per", "placeholder", "sep", "special", "start",
    "stop", "trigger", "unk", "video",
}  # fmt: skip
# These are ignored at the end of a name, as in `API_KEY_PROD`.
_IGNORED_ENDINGS = {"dev", "prod", "production", "read", "staging", "test", "value", "write"}
# Values that are no secret, whatever their name.
_NO_SECRET = re.compile(
    # Switches, and the words that examples use.
    r"true|false|none|null|nil|auto|yes|no|on|off|str|string|empty|changeme|password|your[-_ ].*"
    # Stand-ins for a value.
    r"|\$\{?[A-Z_][A-Z0-9_]*\}?|\$[({].*|\{[\w.:]*\}?|\{\{.*|<.*>|%\(?\w*\)?s|[x*.]+|[|>][+-]?"
    # The names of files.
    r"|(~|\.\.?)/.*|/[\w.-]+/[\w./-]*[a-z]\.\w+|.*\.(json|txt|pem|ya?ml|py|env)",
    re.IGNORECASE,
)
_SENTENCE_OR_PATH = re.compile(r".*\s.*|[a-z_]+(/[a-z_.]+)+", re.DOTALL)
_VARIABLE_NAME = re.compile(r"[A-Z]+(_[A-Z]+)+")  # as in `api_key: WANDB_API_KEY`

# The parts of `NAME=VALUE`, `NAME: VALUE` and `--NAME VALUE`. A bare value has no quotes.
_NAME = r"(?P<name>[A-Za-z_][\w.-]{1,80})"
_SIGN = r"""(?P<sign>["']?\]?[ \t]*(?::-|[=:])[ \t]*)"""  # a shell's `${NAME:-VALUE}` too
_BARE = r"""(?P<bare>(?:(?![,;&][\w.-]{1,80}=)[^\s"'`]){1,4096})"""  # up to the next assignment
_VALUE = rf"""(?:"(?P<double>(?:[^"\\\n]|\\.)*)"|'(?P<single>[^'\n]*)'|{_BARE})"""
# Each is a lookahead, since one may lie within another: `--env=HF_TOKEN=...`.
_ASSIGNMENT = re.compile(rf"(?=(?<![\w.-])[+-]{{0,2}}{_NAME}{_SIGN}{_VALUE})")
_FLAG = re.compile(rf"(?=(?<!\S)--?{_NAME}(?P<sign>[ \t]+)(?!-){_VALUE})")
# _ASSIGNMENT and _FLAG are slow, so they run only on lines that hold one of these words.
_WORTH_A_LOOK = re.compile("pass|pw|secret|key|token(?!s|iz)|auth|credential|api|sig")
_URL = re.compile(r"://(?P<user>[^\s/:@\"']*)(?::(?P<password>[^\s/\"']+))?@")
# Secrets that the words around them give away.
_IN_CONTEXT = {
    "PASSWORD": re.compile(
        r"\b(?:(?:machine|login)\s+\S+\s+password\s+|curl .*(?:-u|--user) ['\"]?[\w.@-]+:)"
        r"([^\s'\"]+)"
    ),
    "TOKEN": re.compile(
        r"\b(?:Bearer|Authorization: (?:Basic|[Tt]oken)|wandb login(?: --[\w-]+)*) +['\"]?"
        r"((?=\S*\d)[\w.~+/=-]{8,})"
    ),
}


class Secret(NamedTuple):
    """Where a secret's value lies in a text."""

    name: str  # as an environment variable would be called
    start: int
    end: int


def is_secret(name: str, value: str, *, in_command: bool = False) -> bool:
    """Say whether `value` is a secret. The less certain its name, the more it must look like one.

    `in_command` says that the value is from a command line. A name there is seldom a chance word,
    so the value needs to look less like a secret.
    """
    words = _split_name(name)
    if not words or not value or name in ("PWD", "OLDPWD"):
        return False
    if _NO_SECRET.fullmatch(value) or PLACEHOLDER.search(value):
        return False
    last_word = words[-1]
    previous_word = words[-2] if len(words) > 1 else ""
    has_owner = previous_word in _OWNERS  # as in `hf_token` and `db_pass`

    # A password may be any text.
    if _PASSWORD.search(last_word) or (last_word == "pass" and has_owner):
        return in_command or (len(value) >= 4 and not _VARIABLE_NAME.fullmatch(value))

    # A key or a token is never a sentence, a path or a short number.
    is_short_number = value.lstrip("-").isdigit() and len(value) < 12
    if _SENTENCE_OR_PATH.fullmatch(value) or is_short_number:
        return False
    if last_word in ("key", "token") and has_owner:
        return in_command or (len(value) >= 6 and not _VARIABLE_NAME.fullmatch(value))

    # The remaining names are doubtful, so the value must look generated.
    if last_word == "token" and previous_word not in _KINDS_OF_TEXT_TOKEN:
        return is_mixed(value) or (in_command and len(value) >= 8)
    if last_word in ("auth", "authorization", "credential", "credentials", "sig", "signature"):
        return is_mixed(value)
    if last_word in ("api", "key", "pass"):
        return _is_random(value) or (in_command and name.isupper() and is_mixed(value))

    mentions_a_secret = any(word in ("secret", "password", "key", "token") for word in words)
    return mentions_a_secret and _is_random(value, shortest=24)


def variable_name(name: str) -> str:
    """Spell a name as an environment variable: `--wandb.api-key` becomes WANDB_API_KEY."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)).upper()


def find(text: str, *, in_command: bool = False) -> Iterator[Secret]:
    """Yield the secrets in `text`. Two of them may overlap."""
    # Stars hide the placeholders from the patterns, and leave every position as it is.
    text = PLACEHOLDER.sub(lambda match: "*" * len(match[0]), text)
    yield from find_in_urls(text)

    for name, pattern in _IN_CONTEXT.items():
        for match in pattern.finditer(text):
            if not _NO_SECRET.fullmatch(match[1]):
                yield Secret(name, *match.span(1))

    line_start = 0
    for line in text.splitlines(keepends=True):
        if _WORTH_A_LOOK.search(line.lower()):
            for secret in _in_assignments_and_flags(line, in_command=in_command):
                yield Secret(secret.name, line_start + secret.start, line_start + secret.end)
        line_start += len(line)


def find_in_urls(text: str) -> Iterator[Secret]:
    for match in _URL.finditer(text):
        if match["password"] and not _NO_SECRET.fullmatch(match["password"]):
            yield Secret("URL_PASSWORD", *match.span("password"))
        elif is_mixed(match["user"]) and len(match["user"]) >= 16:
            yield Secret("URL_TOKEN", *match.span("user"))


def _in_assignments_and_flags(line: str, *, in_command: bool) -> Iterator[Secret]:
    for match in (*_ASSIGNMENT.finditer(line), *_FLAG.finditer(line)):
        name = match["name"]
        if not _WORTH_A_LOOK.search(name.lower()):
            continue

        quoting = next(group for group in ("double", "single", "bare") if match[group] is not None)
        value = match[quoting]
        if quoting == "bare":
            value = value.rstrip(",;)]}\\")
            sign = match["sign"]
            # A quoted name with a bare value, as in a vocabulary's `"secret": 3595`.
            is_number_in_json = sign.startswith(("'", '"'))
            is_in_a_sentence = sign.strip() == ":" and _is_prose(line, match.start("name"), value)
            if is_number_in_json or is_in_a_sentence:
                continue

        if is_secret(name, value, in_command=in_command):
            start = match.start(quoting)
            yield Secret(variable_name(name), start, start + len(value))


def _is_prose(line: str, name_start: int, value: str) -> bool:
    """Whether this is like `I have a secret: nobody knows`, where a plain word follows others."""
    follows_words = re.fullmatch("[A-Za-z] ", line[max(0, name_start - 2) : name_start])
    return bool(follows_words) and value.rstrip(".!?").isalpha()


def _split_name(name: str) -> list[str]:
    """Split `wandbApiKey` and `WANDB_API_KEY_2` alike, into wandb, api and key."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    while len(words) > 1 and words[-1] in _IGNORED_ENDINGS:
        words.pop()
    return words


def is_mixed(value: str) -> bool:
    """Whether this is one long word with both letters and digits."""
    is_one_word = re.fullmatch(r"[\w+/=.:~%-]{8,}", value)
    return bool(is_one_word and re.search(r"\d", value) and re.search("[A-Za-z]", value))


def _is_random(value: str, shortest: int = 16) -> bool:
    """Whether letters and digits alternate more than they do in a name such as `layer4_conv2`."""
    # Only long unbroken runs count, and UUIDs.
    runs = re.findall(r"[A-Za-z0-9]{12,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}", value)
    alternations = sum(len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", run)) for run in runs)
    return len(value) >= shortest and is_mixed(value) and alternations >= 4
