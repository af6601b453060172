"""What is kept of a log file: a bounded summary of each metric, whatever the file's size."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from ckptctl.metrics import names
from ckptctl.metrics.events import Scalar
from ckptctl.metrics.places import LogFile

Point = tuple[int, float, float]  # step, wall time, value

POINTS = 1000
MOST_RESTARTS = 100  # in one file. A tag that goes back more often counts within something
_MOST_DETAILED = 64  # tags of one file


class Logged(NamedTuple):
    time: float
    value: float
    clash: bool = False  # the step was logged again at once, with another value


@dataclass(eq=False, slots=True)
class Track:
    """One tag in one file, for as long as its steps do not go back."""

    log: LogFile
    tag: str
    first: int
    last: int
    time: float  # of its last value
    detailed: bool  # it has `at` and `points`
    start: float  # when the attempt that wrote it began, and ended, as far as the file shows
    end: float = 0.0
    steps: int = 1  # how many were logged
    erratic: bool = False
    nan_since: float | None = None  # it was finite, and has been NaN more than once from then on
    at: dict[int, Logged] = field(default_factory=dict)  # the steps that were asked for
    _fresh: list[Point] = field(default_factory=list)
    _packed: Sequence[float] = ()

    @property
    def split(self) -> str:
        return names.split_of(self.log.folder)

    @property
    def name(self) -> str:
        return f"{self.split}/{self.tag}" if self.split else self.tag

    @property
    def key(self) -> names.Key:
        return names.key(self.tag, self.split)

    @property
    def interval(self) -> float:
        return (self.last - self.first) / max(1, self.steps - 1)

    @property
    def points(self) -> list[Point]:
        packed = self._packed
        return [*zip(map(int, packed[::3]), packed[1::3], packed[2::3], strict=True)]

    def close(self, end: float) -> None:
        self.end = end
        self._packed = array("d", [number for point in thinned(self._fresh) for number in point])
        self._fresh = []


def thinned(points: list[Point], most: int = POINTS) -> list[Point]:
    """The first and the last, and of each stretch of steps the lowest, the highest and a NaN."""
    if len(points) <= most:
        return points
    first, value = points[0][0], itemgetter(2)
    width = (points[-1][0] - first) // max(1, (most - 2) // 3) + 1
    kept = [points[0]]
    for _, group in groupby(points[1:-1], lambda point: (point[0] - first) // width):
        finite, chosen = [*group], []
        if not math.isfinite(sum(map(value, finite))):
            chosen = [point for point in finite if not math.isfinite(point[2])][:1]
            finite = [point for point in finite if math.isfinite(point[2])]
        chosen += {min(finite, key=value), max(finite, key=value)} if finite else ()
        kept += sorted(chosen)
    return [*kept, points[-1]]


def summarize(
    log: LogFile, scalars: Iterable[Scalar], steps: Container[int], asked: Callable[[str], bool]
) -> list[Track]:
    """`steps` and `asked`: the steps and the tags whose values are wanted."""
    tracks: list[Track] = []
    current: dict[str, Track] = {}
    restarts: dict[str, int] = {}
    first_nan: dict[Track, float] = {}
    detailed = 0
    for tag, step, time, value in scalars:
        if (track := current.get(tag)) is None:
            wanted = detailed < _MOST_DETAILED and asked(tag)
            detailed += wanted
            start = tracks[0].start if tracks else time
            tracks.append(track := Track(log, tag, step, step, time, wanted, start))
            current[tag] = track
        elif step > track.last:
            track.last = step
            track.steps += 1
        elif step < track.last:
            restarts[tag] = restarts.get(tag, 0) + 1
            if restarts[tag] > MOST_RESTARTS or len(tracks) > 50_000:
                track.erratic = True
                continue
            track.close(track.time)
            tracks.append(track := Track(log, tag, step, step, time, track.detailed, time))
            current[tag] = track
        if value == value:
            if first_nan and first_nan.pop(track, None) is not None:
                track.nan_since = None
        elif track in first_nan:
            track.nan_since = first_nan[track] if first_nan[track] > -math.inf else None
        else:
            first_nan[track] = time if step > track.first else -math.inf
        track.time = time
        if track.detailed:
            if step in steps:
                old = track.at.get(step)
                clash = old is not None and (old.clash or not same(old.value, value))
                track.at[step] = Logged(time, value, clash)
            track._fresh.append((step, time, value))
            if len(track._fresh) > 8 * POINTS:
                track._fresh = thinned(track._fresh)
    end = max((track.time for track in tracks), default=0.0)
    # A tag that is not logged again after a restart in this file ended before that restart.
    for track in current.values():
        track.close(track.time if restarts else end)
    return tracks


def same(one: float, other: float) -> bool:
    """A job that repeats its steps exactly logs the same values, but for rounding."""
    return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
