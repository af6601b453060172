"""Whether a tag's steps count what the saves' numbers do, and from which start."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import gcd
from statistics import median
from typing import NamedTuple

from ckptctl.formats.logs import Axis
from ckptctl.metrics.tracks import Track

OFFSETS = (-1, 0, 1)  # that a save's number may have from its step in the log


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


def offsets(axis: Axis, own: Sequence[Track], every: Sequence[Track], saves: Saves) -> list[int]:
    """What a save's number less its step here may be, the likeliest first. Raises Mismatch."""
    if any(track.erratic for track in own):
        raise Mismatch("has steps that begin again and again")
    if not saves.numbers:
        raise Mismatch("is logged by steps that the saves' names do not give")
    if (not axis.sure or _lags_far(own, saves)) and not _keeps_pace(own, saves):
        end = max(track.last for track in own)
        raise Mismatch(
            f"is logged up to step {end} and the saves are numbered up to {saves.numbers[-1]}, "
            "so they may count different things"
        )
    return _from_logs(own, every, saves) if axis.offset is None else [axis.offset]


def _lags_far(own: Sequence[Track], saves: Saves) -> bool:
    """A script can override a trainer's step. Such a tag lags far behind, though still logged."""
    track = max(own, key=lambda track: track.time)
    lately = track.end - track.time <= (track.end - track.start) / max(4, track.steps)
    return lately and track.steps > 1 and 2 * max(t.last for t in own) < saves.numbers[-1]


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


def _from_logs(own: Sequence[Track], every: Sequence[Track], saves: Saves) -> list[int]:
    """Scripts often log epoch 0 and save it as epoch 1, or log epoch 1 and save it as epoch 0."""
    logged = {step for track in own for step in track.at}
    hits = [offset for offset in OFFSETS if any(n - offset in logged for n in saves.numbers)]
    if hits == [-1] and not all(n + 1 in logged for n in saves.numbers):
        return [0]  # a chance meeting of two schedules
    if len(hits) <= 1:
        return hits or [0]
    beside, votes = companions(own, every), _by_time(own, saves)
    first, lead = min(t.first for t in beside), saves.numbers[-1] - max(t.last for t in beside)
    if saves.named_by_epoch or min(saves.gaps) == 1:
        likely = _by_ends(saves, first, lead)
    elif saves.numbers[0] == 0 or first == 1:  # steps, for which a script has one counter
        likely = [0]
    else:
        likely = [1] if votes == {1} or (lead == 1 and votes != {0}) else [0]
    if len(votes) == 1:
        # Times alone overrule nothing: a slow save lies close to the next entry too.
        if (vote := votes.pop()) not in likely:
            likely.append(vote)
        elif vote in (likely[0], max(likely), lead):
            return [vote]
    return [offset for offset in likely if offset in hits] or [0]


def _by_ends(saves: Saves, first: int, lead: int) -> list[int]:
    """For epochs. `lead`: of the newest save over the log's end, which a kill may shift by one."""
    oldest = saves.numbers[0]
    even = len({*saves.gaps}) == 1
    # Every fifth of the epochs that are counted from 0 is 4, 9, 14, or begins with 0.
    from_one = even and oldest > 0 and gcd(*saves.numbers) > 1
    if first == 1 and oldest == 0:
        return [-1, 0] if lead < 0 else [0, -1]
    if first == 1:
        return [0] if lead >= 0 or from_one else [0, -1]
    if oldest == 0:
        return [0, lead] if lead in (-1, 1) else [0]
    if lead == 1:  # or the oldest saves are gone, and the log's last line is not flushed
        return [1] if oldest == 1 or from_one else [1, 0]
    return [1, 0] if from_one else [0, 1, -1] if lead < 0 else [0, 1]


def _by_time(own: Sequence[Track], saves: Saves) -> set[int]:
    """Where an epoch takes far longer than a save, the save lies close to its own entry."""
    votes = set[int]()
    for save in saves.present:
        for track in own if save.time is not None else ():
            times = {o: e.time for o in OFFSETS if (e := track.at.get(save.number - o))}
            length = min((a - b for a, b in pairwise(times.values())), default=0)
            near = (o for o, time in times.items() if abs((save.time or 0) - time) < length / 5)
            votes.update(near if length >= 1 else ())
    return votes
