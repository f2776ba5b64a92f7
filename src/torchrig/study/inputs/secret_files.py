"""Finds the secrets that a file holds, by their names and by the formats of known services."""

import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

from torchrig.core import secret_rules

# Beyond this a file is data, in which a word such as "password" means nothing.
LARGEST_SETTINGS_BYTES = 2**20
_PIECE_BYTES = 2**22
_LONGEST_SECRET = 4096
_DETECTORS = {  # of detect-secrets. Only their patterns are used, so nothing is sent anywhere.
    "aws": "AWSKeyDetector",
    "azure_storage_key": "AzureStorageKeyDetector",
    "github_token": "GitHubTokenDetector",
    "gitlab_token": "GitLabTokenDetector",
    "openai": "OpenAIDetector",
    "private_key": "PrivateKeyDetector",
    "pypi_token": "PypiTokenDetector",
    "sendgrid": "SendGridDetector",
    "slack": "SlackDetector",
    "stripe": "StripeDetector",
}
_FORMATS_THAT_IT_LACKS = (
    r"hf_[A-Za-z]{34}\b",
    r"github_pat_\w{60,}",
    r"sk-(?:ant|proj)-[\w-]{40,}",
    r"AIza[\w-]{35}",
    r"wandb_v1_\w{40,}",
    r"PRIVATE KEY-----(?:\s|\\n)+(?P<value>[A-Za-z0-9+/]{40,})",
)
_MADE_FOR_SECRETS = re.compile(r"\.?(secrets?|credentials?|netrc|pgpass|git-credentials|kaggle)")


def secrets_in(file: Path) -> dict[str, str]:
    """Map each secret value in a file to its name. A binary file is searched if it is small."""
    is_small = file.stat().st_size <= LARGEST_SETTINGS_BYTES
    secrets: dict[str, str] = {}
    for text in _pieces(file, is_small):
        is_named = is_small and "\0" not in text
        by_rules = secret_rules.in_urls(text)
        if is_named:
            by_rules = secret_rules.find(text, is_python=file.suffix == ".py")
            secrets |= _by_file_name(file, text)
        secrets |= {text[secret.start : secret.end]: secret.name for secret in by_rules}
        for pattern in _formats():
            for match in pattern.finditer(text):
                secrets.setdefault(match.groupdict().get("value") or match[0], "KEY")
    return secrets


def _by_file_name(file: Path, text: str) -> dict[str, str]:
    """`hf_token.txt` holds nothing but its secret, and `secrets.yaml` may call its own anything."""
    name = secret_rules.variable_name(file.stem)
    if len(text.split()) == 1 and re.fullmatch(r"[\w+/=.-]+", text.strip()):
        is_secret = secret_rules.is_secret(name, text.strip(), in_command=True)
        return {text.strip(): name} if is_secret else {}
    if not _MADE_FOR_SECRETS.fullmatch(file.stem.lower()):
        return {}
    words = re.findall(r"[\w+/.-]{8,}", text)
    return {word: name for word in words if secret_rules.is_secret("token", word)}


def _pieces(file: Path, is_small: bool) -> Iterator[str]:
    """The pieces overlap, so that no secret is cut in two."""
    with file.open("rb") as stream:
        piece = stream.read(_PIECE_BYTES)
        if b"\0" in piece[:8192] and not is_small:
            return
        encoding = "utf-16" if piece.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        while piece:
            yield piece.decode(encoding, errors="replace")
            more = stream.read(_PIECE_BYTES)
            piece = more and piece[-_LONGEST_SECRET:] + more


@cache
def _formats() -> list[re.Pattern[str]]:
    patterns = [re.compile(pattern) for pattern in _FORMATS_THAT_IT_LACKS]
    for module, detector in _DETECTORS.items():
        patterns += getattr(import_module(f"detect_secrets.plugins.{module}"), detector).denylist
    return patterns
