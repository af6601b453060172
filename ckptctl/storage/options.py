"""Storage options from the command line, and keeping their secrets out of messages."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptctl.errors import InputError

_SECRET = re.compile(
    r"(^|_)key(_id)?$|secret|token|passw|passphrase|credential|connection_str", re.I
)
_NAME = re.compile(r"(name|user|account|project|profile|host|_id)$", re.I)
_KEY = re.compile(r"[A-Za-z_][\w-]*(\.[A-Za-z_][\w-]*)*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_SIGNED = re.compile(r"(?i)\b(sig|[\w-]*(?:signature|token|credential|accountkey))=[^\s&;'\"]+")
_USERINFO = re.compile(r"(://[^/\s:@]*):[^/\s]*@")
_CLOUDS = ("AWS_", "AZURE_", "FSSPEC_")


def parse_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` arguments into fsspec options. `a.b=1` sets `b` inside `a`."""
    options: dict[str, Any] = {}
    for position, pair in enumerate(pairs, 1):
        key, equals, text = pair.partition("=")
        if not equals or not _KEY.fullmatch(key):
            # Not quoted back: it may be a secret that lost its name.
            raise InputError(f"--storage-option number {position} is not KEY=VALUE.")
        *parents, name = key.split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise InputError(f"--storage-option {key}: {parent} already has a plain value.")
        value = _value(name, text)
        if isinstance(value, dict) and isinstance(level.get(name), dict):
            level[name].update(value)
        else:
            level[name] = value
    return options


def _value(name: str, text: str) -> object:
    secret = _SECRET.search(name)
    if name.startswith("exclude_"):  # Azure's switches, such as exclude_cli_credential
        return _WORDS.get(text.lower(), text)
    if secret and not (name == "token" and text.startswith("{")):  # a GCS service account
        return text
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(
                f"--storage-option {name} is not valid JSON. Check the shell's quoting."
            ) from None
    if _NAME.search(name):
        return text
    if _NUMBER.fullmatch(text):
        return float(text) if "." in text else int(text)
    return _WORDS.get(text.lower(), text)


def _secrets(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str | int) and _SECRET.search(str(name)):
            yield str(value)


def redact(text: str, options: Mapping[str, object]) -> str:
    """A library's message on one line, less any credential that it quotes."""
    environment = {name: value for name, value in os.environ.items() if name.startswith(_CLOUDS)}
    for secret in sorted({*_secrets(options), *_secrets(environment)}, key=len, reverse=True):
        if len(secret) >= 4:  # a shorter one would blank out ordinary words
            text = text.replace(secret, "***")
    text = _USERINFO.sub(r"\1:***@", _SIGNED.sub(r"\1=***", text))
    return " ".join(text.split())[:400]
