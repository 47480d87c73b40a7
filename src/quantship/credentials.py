"""Recognizing secrets, so that they stay out of specs, logs, messages and reports."""

import os
import re

HIDDEN = "***"
SHORTEST_SECRET = 12  # a shorter value, such as `postgres`, may well be an ordinary word too
_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|AUTH_STRING|(API|ACCESS|SECRET)_KEY)$", re.I)
_FORMS = re.compile(
    r"\b(?:hf|gh[pousr]|github_pat)_\w{30,}|\bglpat-[\w-]{20,}"
    r"|(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,2000}(?=@)"
    r"|(?<=[?&])(?i:(?:x-amz-|x-goog-)?(?:signature|sig|token|security-token))=[^\s&]+"
)


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def secret_values() -> list[str]:
    held = (value for name, value in os.environ.items() if is_secret_name(name))
    return sorted((value for value in held if len(value) >= SHORTEST_SECRET), key=len, reverse=True)


def redact(text: str, values: list[str] | None = None) -> str:
    """Hides the environment's secrets, well-known tokens, and credentials in URLs."""
    for value in secret_values() if values is None else values:
        text = text.replace(value, HIDDEN)
    return _FORMS.sub(HIDDEN, text)
