"""A job's recorded history in brief, by which a resume into another directory shows."""

from __future__ import annotations

from typing import NamedTuple


class Mark(NamedTuple):
    """The history up to one of its rows."""

    digest: str
    first: int  # a save of any step from `first` to `last` holds just this much
    last: int
    timed: bool  # it has wall times in it, which no second job would repeat


class Trail(NamedTuple):
    first: int  # the step of the earliest save that is known, present or not
    interval: int | None  # steps between saves, if that is fixed
    rotated: bool  # the trainer may have removed earlier ones
    output: str | None  # its directory, as the job was given it
    resumed: str | None  # the save to resume from, if that was among the job's arguments
    saves: tuple[tuple[int, str], ...]  # each step that it saved, and the history by then
    before: tuple[Mark, ...]  # where it may have taken over
