"""Whether a tag's steps count what the saves' numbers do, and from which start."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from ckptctl.formats.logs import Axis
from ckptctl.metrics.tracks import Track


class Saved(NamedTuple):
    """One checkpoint, as it is matched with a log."""

    path: str
    number: int
    time: float | None  # on the log's clock. None where that means nothing
    recorded: bool  # by the trainer, so that no copy has changed it
    alone: bool  # no other job, series or save of the run has a claim on its step


class Mismatch(Exception):
    """Why a tag cannot score these saves, worded to follow its name."""


@dataclass(frozen=True)
class Saves:
    present: Sequence[Saved]
    numbers: Sequence[int]  # in order, with those of the saves that were pruned
    named_by_epoch: bool

    @cached_property
    def gaps(self) -> list[int]:
        return [b - a for a, b in pairwise(self.numbers)] or [*self.numbers]


def is_near(one: int, other: int, slack: float) -> bool:
    """Two tags that end about here count the same thing."""
    return abs(one - other) <= max(slack, min(one, other) / 2)


def companions(own: Sequence[Track], every: Sequence[Track]) -> list[Track]:
    """The tracks of any tag that seems to count what these do."""
    last: dict[str, int] = {}
    for track in every:
        last[track.name] = max(last.get(track.name, track.last), track.last)
    end, slack = max(t.last for t in own), max(1, *(t.interval for t in own))
    beside = {track.name for track in every if is_near(last[track.name], end, slack)}
    return [track for track in every if track.name in beside and not track.erratic]


def offset(axis: Axis, own: Sequence[Track], every: Sequence[Track], saves: Saves) -> int:
    """A save's number less its step in these tracks. Raises Mismatch."""
    if any(track.erratic for track in own):
        raise Mismatch("has steps that begin again and again")
    if not saves.numbers:
        raise Mismatch("is logged by steps that the saves' names do not give")
    if not (_ends_with_log(own, every, saves) if axis.sure else _keeps_pace(own, saves)):
        end = max(track.last for track in own)
        raise Mismatch(
            f"is logged up to step {end} and the saves are numbered up to {saves.numbers[-1]}, "
            "so they may count different things"
        )
    return _from_logs(own, every, saves) if axis.offset is None else axis.offset


def _ends_with_log(own: Sequence[Track], every: Sequence[Track], saves: Saves) -> bool:
    """A script can override a trainer's step. Such a tag lags far behind, though still logged."""
    track = max(own, key=lambda track: track.time)
    ahead = [t for t in every if t.log is track.log and t.last > 2 * (track.last + track.interval)]
    lately = track.end - track.time <= (track.end - track.start) / max(4, track.steps)
    return not (ahead and lately and track.steps > 1 and 2 * track.last < saves.numbers[-1])


def _keeps_pace(own: Sequence[Track], saves: Saves) -> bool:
    """By where the log stood when each save was written, or else by where both end."""
    interval = max(1, *(track.interval for track in own))
    slack = 1.5 * max(interval, min(saves.gaps))
    timed = [save for save in saves.present if save.time is not None]
    votes = []
    for track in own:
        points = track.points
        times = [time for _, time, _ in points]
        near = slack + (track.last - track.first) * (len(points) < track.steps) / 100
        for save in timed:
            if 0 < (at := bisect(times, save.time or 0)) < len(times):
                votes.append(points[at - 1][0] - near <= save.number <= points[at][0] + near)
    if votes and (fits := 2 * sum(votes) > len(votes)) | any(save.recorded for save in timed):
        return fits
    end = max(track.last for track in own)
    return abs(end - saves.numbers[-1]) <= 2 * max(interval, median(saves.gaps))


def _from_logs(own: Sequence[Track], every: Sequence[Track], saves: Saves) -> int:
    """Scripts often log epoch 0 and save it as epoch 1."""
    hits = [any(n - o in track.at for n in saves.numbers for track in own) for o in (0, 1)]
    if not all(hits):
        return int(hits[1])
    beside = companions(own, every)
    if saves.numbers[0] == 0 or min(track.first for track in beside) == 1:
        return 0
    if len(votes := _by_time(own, saves)) == 1:
        return votes.pop()
    newest, ends = saves.numbers[-1], {max(t.last for t in tracks) for tracks in (own, beside)}
    if max(ends) == newest - 1:
        return 1
    if not (saves.named_by_epoch or min(saves.gaps) == 1):
        return 0  # steps, for which a script has one counter
    if max(ends) == newest and newest - 1 not in ends and len({*saves.gaps}) == 1:
        return 0
    raise Mismatch("may be logged under each save's own number or under the one before")


def _by_time(own: Sequence[Track], saves: Saves) -> set[int]:
    """Where an epoch takes far longer than a save, the save lies close to its own entry."""
    votes = set()
    for save in saves.present:
        for track in own if save.time is not None else ():
            entries = [track.at.get(save.number - offset) for offset in (0, 1)]
            if entries[0] and entries[1] and (length := entries[0].time - entries[1].time) >= 1:
                apart = (abs((save.time or 0) - entry.time) for entry in entries if entry)
                votes |= {n for n, seconds in enumerate(apart) if seconds < length / 5}
    return votes
