"""What a check of every byte found: one file for each corrupt save."""

from __future__ import annotations

import hashlib
import os
from typing import Any, NamedTuple

from ckptctl.model import Depth, Problem
from ckptctl.records import files, pins, room
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "damage"
NAN = ":nan:"  # with a format, in place of a part: NaN that only a thorough sample shows


class Damage(NamedTuple):
    name: str  # of the record
    save: str  # relative to the directory that holds the record
    signature: str  # of the save's files; while it holds, nothing need be read again
    problem: Problem  # with the part that failed

    @property
    def is_nan(self) -> bool:
        """It judges no save. Later saves have NaN in the same place, so it is about them all."""
        return (self.problem.part or "").startswith(NAN)


def name_for(save: str, part: str) -> str:
    """A later save of that name must not replace the record of one that was moved."""
    return hashlib.sha256(os.fsencode(f"{save}\0{part}")).hexdigest()[:16]


def _decode(name: str, content: dict[str, Any]) -> Damage:
    problem = Problem(
        typed(content["message"], str),
        Depth.data,
        ranks=tuple(typed(rank, int) for rank in content["ranks"]),
        spares_weights=typed(content["spares_weights"], bool),
        part=typed(content["part"], str),
    )
    return Damage(name, typed(content["save"], str), typed(content["signature"], str), problem)


def read(storage: Storage, root: str) -> tuple[Damage, ...]:
    return tuple(files.read_all(storage, root, FOLDER, _decode))


def write(storage: Storage, root: str, damage: Damage, now: float) -> None:
    room.require(storage, root)  # it is the one record that is written with no lock
    problem = damage.problem
    content = {
        "save": damage.save,
        "signature": damage.signature,
        "part": problem.part,
        "message": problem.message,
        "ranks": problem.ranks,
        "spares_weights": problem.spares_weights,
        "time": now,
    }
    # The first release never looks here, and would prune down to the corrupt save.
    files.write(storage, root, pins.FOLDER, files.BAR + damage.name, {"version": 2})
    files.write(storage, root, FOLDER, damage.name, content)


def remove(storage: Storage, root: str, damage: Damage) -> None:
    files.remove(storage, root, files.path(root, pins.FOLDER, f"{files.BAR}{damage.name}.json"))
    files.remove(storage, root, files.path(root, FOLDER, f"{damage.name}.json"))
