"""The names under which files are written before they take their own."""

from __future__ import annotations

import os

SUFFIX = ".ckptctl-tmp"


def temporary_name(name: str) -> str:
    """Unique, so that no writer can rename another's half-written file into place."""
    return f".{name[:50]}.{os.urandom(6).hex()}{SUFFIX}"


def is_temporary(candidate: str, name: str) -> bool:
    return candidate.endswith(SUFFIX) and candidate.rsplit(".", 2)[0] == f".{name[:50]}"
