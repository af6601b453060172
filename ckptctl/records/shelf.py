"""What the record of an archive adds to a prune's: where the checkpoints went. No secret."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptctl.records.files import typed


class Shelved(NamedTuple):
    """One checkpoint, as `ls` shows it once its files are gone."""

    path: str  # of its first save
    step: int | None
    phase: str
    time: float | None
    estimated: bool
    bytes: int


class Shelf(NamedTuple):
    place: str  # the run's own directory in the archive
    address: Mapping[str, str]  # the options that say which server that is on
    checkpoints: tuple[Shelved, ...] = ()
    resume: str | None = None  # with --whole-run: the first save of the resume point
    stayed: tuple[str, ...] = ()  # and of each other checkpoint that was there


def decode_one(values: Any) -> Shelved:
    path, step, phase, time, estimated, size = values
    return Shelved(
        typed(path, str),
        typed(step, int, None),
        typed(phase, str),
        typed(time, int, float, None),
        bool(estimated),
        typed(size, int),
    )


def decode(content: dict[str, Any]) -> Shelf:
    return Shelf(
        typed(content["place"], str),
        {name: typed(value, str) for name, value in content["address"].items()},
        tuple(map(decode_one, content["checkpoints"])),
        typed(content["resume"], str, None),
        tuple(typed(path, str) for path in content["stayed"]),
    )
