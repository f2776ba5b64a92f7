"""Recognises the keys of known services by their formats, even without a label like `API_KEY=`."""

import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from torchrig.core.secret_rules import Secret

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
_FURTHER_FORMATS = (  # which detect-secrets lacks
    r"hf_[A-Za-z0-9]{34}\b",
    r"github_pat_\w{60,}",
    r"sk-(?:ant|proj)-[\w-]{20,}",
    r"AIza[\w-]{35}",
    r"wandb_v1_\w{40,}",
    r"PRIVATE KEY-----(?:\s|\\n)+(?P<value>[A-Za-z0-9+/]{40,})",
)
# Loading the detectors takes a tenth of a second. Any text with a key in it matches this pattern.
_WORTH_A_LOOK = re.compile(
    r"[A-Za-z0-9]{16}|AIza|SG\.|_pat_|_v1_|gh\w_|pypi-|xox|sk-|gl\w+-|PRIVATE KEY|Key="
)


def find(text: str) -> Iterator[Secret]:
    if not _WORTH_A_LOOK.search(text):
        return
    for pattern in _patterns():
        for match in pattern.finditer(text):
            # The secret is the pattern's group `value` if it has one, and else the whole match.
            start, end = match.span("value" if "value" in pattern.groupindex else 0)
            yield Secret("KEY", start, end)


@cache
def _patterns() -> list[re.Pattern[str]]:
    patterns = [re.compile(pattern) for pattern in _FURTHER_FORMATS]
    for module, detector in _DETECTORS.items():
        patterns += getattr(import_module(f"detect_secrets.plugins.{module}"), detector).denylist
    return patterns
