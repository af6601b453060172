"""Where the bytes are, as values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SAVES = ("weights", "resume", "mixed", "side")
KINDS = (*SAVES, "trash", "leftover", "unread", "other")
_DAY = 86400
IDLE_DAYS = 90
NO_ARCHIVE = '"${ARCHIVE:?}"'  # in a command, where the user has named none
# A file's age is the first of these that it is under.
AGES = {
    "under a day": _DAY,
    "1-7 days": 7 * _DAY,
    "7-30 days": 30 * _DAY,
    "30-90 days": IDLE_DAYS * _DAY,
    "90-365 days": 365 * _DAY,
    "over a year": float("inf"),
}

Kinds = Mapping[str, int]


def summed(parts: Iterable[Kinds]) -> dict[str, int]:
    """With every kind, in order."""
    total = Counter[str]()
    for part in parts:
        total.update(part)
    return {kind: total[kind] for kind in KINDS}


class Share(NamedTuple):
    """The bytes of one owner, one age, or one directory that is in no run."""

    name: str | None  # None where the store tells no owner
    kinds: Kinds

    @property
    def bytes(self) -> int:
        return sum(self.kinds.values())

    def to_json(self, key: str) -> dict[str, Any]:
        return {key: self.name, "bytes": self.bytes, "kinds": dict(self.kinds)}


@dataclass(frozen=True)
class RunUsage:
    path: str
    format: str
    owner: str | None  # of its directory
    kinds: Kinds  # less the runs inside it
    idle_seconds: float | None  # since any file under it was written
    checkpoints: int | None  # None if it was not read
    shared_bytes: int  # hard links to files that are counted elsewhere
    duplicate_of: str | None
    frees: Mapping[str, int | None]  # by fate; None where that command would leave the run alone

    @property
    def bytes(self) -> int:
        return sum(self.kinds.values())

    @property
    def idle(self) -> bool:
        return (self.idle_seconds or 0) > IDLE_DAYS * _DAY

    def to_json(self) -> dict[str, Any]:
        derived = {"bytes": self.bytes, "kinds": dict(self.kinds), "frees": dict(self.frees)}
        return {**vars(self), **derived}


class Saving(NamedTuple):
    """What one command would free. Savings overlap, so they do not add up."""

    kind: str  # prune, strip, archive, idle, retire, duplicate or trash
    bytes: int
    runs: tuple[str, ...]
    command: str  # it only shows its plan
    refused: int = 0  # the runs and directories that it would leave alone, with an error

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "runs": [*self.runs]}


@dataclass(frozen=True)
class Space:
    paths: tuple[str, ...]
    files: int
    runs: tuple[RunUsage, ...]  # the largest first, as are the others but `ages`
    outside: tuple[Share, ...]  # directories, less any runs in them
    owners: tuple[Share, ...]  # by each file's owner, as a quota counts
    ages: tuple[Share, ...]
    savings: tuple[Saving, ...]
    by_rules: bool  # the fates follow the user's keep rules
    linked_outside_bytes: int  # counted, and also held by a hard link that is not
    free_bytes: int | None
    models: Mapping[str, str] = field(
        default_factory=dict, kw_only=True
    )  # in `outside`, with kinds

    @property
    def kinds(self) -> dict[str, int]:
        return summed(age.kinds for age in self.ages)

    @property
    def bytes(self) -> int:
        return sum(age.bytes for age in self.ages)
