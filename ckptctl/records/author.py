"""Who ran a command that changed a run."""

from __future__ import annotations

from typing import Any, NamedTuple

from ckptctl.records.files import typed


class Author(NamedTuple):
    time: float
    user: str
    host: str
    command: str  # with its secrets masked
    rules: tuple[str, ...] = ()  # of a prune, as they applied to this run


def decode(content: dict[str, Any]) -> Author:
    return Author(
        typed(content["time"], int, float),
        typed(content["user"], str),
        typed(content["host"], str),
        typed(content["command"], str),
        tuple(typed(rule, str) for rule in typed(content["rules"], list)),
    )
