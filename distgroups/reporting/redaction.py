"""Commands and source lines as they may be shown to others: without what looks like a password or a token."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Of a flag or a variable: --hub_token and WANDB_API_KEY, but not --tokenizer, --max_tokens or --eos_token.
_SECRET_NAME = r"""
    (?<![\w.-])
    (?![\w.-]*(?:pad|bos|eos|unk|sep|cls|mask|per)[_-]token)
    [\w.-]*(?:token|secret|password|passwd|credentials?|(?:api|access|secret|private|wandb|auth)[_-]?key)
"""
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_VALUE = rf"(?:{_QUOTED}|[^\s,;]+)"
_SECRET_FLAG = re.compile(rf"(?=-){_SECRET_NAME}", re.IGNORECASE | re.VERBOSE)
_BY_THEIR_FORM = (
    re.compile(r"(://)[^/\s@]+(?=@)"),  # a URL's user and password
    re.compile(r"\b(hf_)[A-Za-z0-9]{30,}"),
)
# One word of a command may hold many, as what follows `bash -c` does.
_IN_TEXT = (
    re.compile(rf"({_SECRET_NAME}(?:=|[\"']\s*:\s*)){_VALUE}", re.IGNORECASE | re.VERBOSE),
    re.compile(rf"((?=-){_SECRET_NAME}\s+)(?!--){_VALUE}", re.IGNORECASE | re.VERBOSE),
    *_BY_THEIR_FORM,
)
_IN_CODE = (re.compile(rf"({_SECRET_NAME}[\"'\]]*\s*[=:]\s*){_QUOTED}", re.IGNORECASE | re.VERBOSE), *_BY_THEIR_FORM)
_HIDDEN = "***"


def command_without_secrets(command: Sequence[str]) -> list[str]:
    words = []
    for previous, word in zip(["", *command], command, strict=False):
        is_secret = _SECRET_FLAG.fullmatch(previous) is not None and not word.startswith("--")
        words.append(_HIDDEN if is_secret else without_secrets(word))
    return words


def without_secrets(text: str) -> str:
    return _hide(_IN_TEXT, text)


def code_without_secrets(code: str) -> str:
    return _hide(_IN_CODE, code)


def _hide(secrets: Sequence[re.Pattern[str]], text: str) -> str:
    for secret in secrets:
        text = secret.sub(rf"\g<1>{_HIDDEN}", text)
    return text
