"""Who is making this change, where, and with which command. No secret gets past here."""

from __future__ import annotations

import os
import pwd
import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from ckptctl import text
from ckptctl.lineage import secrets
from ckptctl.records.author import Author
from ckptctl.session import Session

# `prune runs/*` would otherwise write every run's name into every run.
_COMMAND_LIMIT = 2000
_STORE_OPTIONS = ("--storage-option", "--to-option", "--from-option")


def current(session: Session, rules: Iterable[str] = ()) -> Author:
    command = _command(session.command)
    masked = tuple(map(secrets.in_text, rules))
    return Author(session.now(), _user(), socket.gethostname(), command, masked)


def _user() -> str:
    """By the process's id: `su` leaves $USER as it was."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in a container
        return os.environ.get("USER") or f"uid {os.geteuid()}"


@lru_cache(maxsize=1)
def _command(words: tuple[str, ...]) -> str:
    line, half = " ".join(map(text.quote, _masked(words))), _COMMAND_LIMIT // 2
    return line if len(line) <= _COMMAND_LIMIT else f"{line[:half]} ... {line[-half:]}"


def _masked(words: Sequence[str]) -> Iterator[str]:
    for before, word, usual in zip(["", *words], words, secrets.masked([*words]), strict=False):
        name, equals, value = word.partition("=")
        # Each filesystem has its own names for its credentials, so no value is trusted.
        if before in _STORE_OPTIONS:
            yield f"{name}={secrets.MASK}" if equals else secrets.MASK
        elif name in _STORE_OPTIONS and equals:
            yield f"{name}={value.partition('=')[0]}={secrets.MASK}"
        elif usual != secrets.MASK and re.fullmatch(r"[\w.+-]+", name):
            yield f"{name}={secrets.MASK}" if secrets.is_secret(name, value) else usual
        else:
            yield usual
