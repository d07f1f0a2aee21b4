"""A command as it may be shown to others."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Of a flag or a variable: --hub_token and WANDB_API_KEY, but not --tokenizer, --max_tokens or --eos_token.
_SECRET_NAME = r"""
    (?<![\w.-])
    (?![\w.-]*(?:pad|bos|eos|unk|sep|cls|mask|per)[_-]token)
    [\w.-]*(?:token|secret|password|passwd|credentials?|(?:api|access|secret|private|wandb|auth)[_-]?key)
"""
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s,;]+)"""
_SECRET_FLAG = re.compile(rf"(?=-){_SECRET_NAME}", re.IGNORECASE | re.VERBOSE)
# One word may hold many, as what follows `bash -c` does.
_SECRETS = (
    re.compile(rf"({_SECRET_NAME}(?:=|[\"']\s*:\s*)){_VALUE}", re.IGNORECASE | re.VERBOSE),
    re.compile(rf"((?=-){_SECRET_NAME}\s+)(?!--){_VALUE}", re.IGNORECASE | re.VERBOSE),
    re.compile(r"(://)[^/\s@]+(?=@)"),  # a URL's user and password
    re.compile(r"\b(hf_)[A-Za-z0-9]{30,}"),
)
_HIDDEN = "***"


def command_without_secrets(command: Sequence[str]) -> list[str]:
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        is_secret = _SECRET_FLAG.fullmatch(previous) is not None and not word.startswith("--")
        words.append(_HIDDEN if is_secret else without_secrets(word))
    return words


def without_secrets(text: str) -> str:
    for secret in _SECRETS:
        text = secret.sub(rf"\g<1>{_HIDDEN}", text)
    return text
