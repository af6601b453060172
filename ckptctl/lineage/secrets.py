"""Mask what looks like a secret before it is stored. In doubt, mask."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

MASK = "***"

_ALWAYS = re.compile(
    r"secret(?!ar)|passw(or)?d|passphrase|credential|(api|access|private|account)_?key"
    r"|conn(ection)?_?str|authorization|cookie|webhook"
    r"|(^|_)(pass|pw|auth|creds|sas|sig|signature|pat|dsn|bearer|jwt)(_?\d*)$|._pwd$"
)
_OFTEN = re.compile(r"token(_|\d*$)|(^|_)key(_?\d*|_id)$")
_VOCABULARY = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|prompt|response|sort|metric)_")
_SETTING = re.compile(r"[-+]?\d{1,7}([.,]\d+)?|true|false|none|null|nan", re.IGNORECASE)

_WORD = re.compile(r"[\w.]*")
_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s"'&;]+|["'][^\s]*)"""
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]{1,200})(\\?["']?[ \t]*[=:][ \t]*|[ \t]+(?!-))""")
_AFTER = re.compile(_VALUE)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s]{1,500}(?=@[\w\[])")
_URL_TOKEN = re.compile(r"(https?://)[\w-]{20,}(?=@)")
_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{30,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?<=\bBearer )[\w.~+/=-]+|(?<=: Basic )[\w+/=]+|(?<=\bwandb login )\w{20,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*"
)


@lru_cache(maxsize=4096)
def _suspicion(key: str) -> int:
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)).strip("_").lower()
    if _ALWAYS.search(words):
        return 2
    return int(bool(_OFTEN.search(words)) and not _VOCABULARY.search(words))


def is_secret(key: str, value: object) -> bool:
    """`max_token_len=512` and `eos_token=</s>` are settings, not secrets."""
    level = _suspicion(key)
    if not level or value is None or value == "" or isinstance(value, bool):
        return False
    return level == 2 or not _SETTING.fullmatch(str(value))


def in_text(content: str) -> str:
    """Assignments, flags and URLs inside a command line or any other value."""
    if len(content) < 20 and _WORD.fullmatch(content):  # most cells of a table
        return content
    content = _SHAPES.sub(MASK, content)
    if "@" in content:
        content = _URL_TOKEN.sub(rf"\1{MASK}", _URL_PASSWORD.sub(rf"\1{MASK}", content))
    pieces, done = [], 0
    for named in _NAMED.finditer(content):
        name, copy_only = named[1], not named[2].strip()
        if named.start() < done or (copy_only and name[0] != "-") or not _suspicion(name):
            continue
        value = _AFTER.match(content, named.end())
        if value and is_secret(name, value[0]):
            pieces += [content[done : value.start()], MASK]
            done = value.end()
    return "".join(pieces) + content[done:]


def masked(value: Any, key: str = "") -> Any:
    """A JSON value with its secrets masked, at any depth."""
    if is_secret(key, value):
        return MASK
    if isinstance(value, dict):
        # A container's environment: {"name": "HF_TOKEN", "value": "..."}
        label = str(value.get("name", ""))
        return {in_text(k): masked(v, label if k == "value" else k) for k, v in value.items()}
    if isinstance(value, list):
        # An argument list: ["--token", "..."]
        flags = [
            "",
            *(v if isinstance(v, str) and re.fullmatch(r"-[\w.-]+", v) else "" for v in value),
        ]
        return [masked(item, flag) for item, flag in zip(value, flags, strict=False)]
    return in_text(value) if isinstance(value, str) else value
