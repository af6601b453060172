"""When a job reached each step, by its event files: one curve of the many that they hold."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis.launches import UNTHINNED, Launch
from ckptctl.formats.logs import Axis
from ckptctl.metrics.events import EventReader
from ckptctl.metrics.places import LogFile
from ckptctl.storage import Storage

_POINTS, _FULL_TAGS, _FEW_POINTS = 20_000, 64, 100  # of each of a file's first tags, and the rest
_FALLS = 3  # a step that falls more often in one file counts within each epoch
_EVALUATION = re.compile(r"(?<![a-z])(eval|evaluation|val|valid|validation|test)(?![a-z])", re.I)


class Curve(NamedTuple):
    tag: str
    sure: bool  # the trainer numbers its steps as it does the saves
    launches: Sequence[Launch]


class _Track:
    """One tag of one file. When it grows long it is thinned, and pauses keep both their ends."""

    def __init__(self, room: int) -> None:
        self.steps, self.times = array("q"), array("d")
        self.room, self.apart, self.count, self.falls = room, 0.0, 0, 0

    def add(self, step: int, time: float) -> None:
        steps, times = self.steps, self.times
        if self.apart and step > steps[-1] > steps[-2] and self.falls <= _FALLS:
            last = times[-1]  # for speed, what becomes of nearly every point of a long log
            if 0 <= time - last < self.apart > last - times[-2] and len(steps) > UNTHINNED:
                steps[-1], times[-1] = step, time
                self.count += 1
                return
        if len(steps) > 1 and times[-2] <= time < times[-1] and steps[-2] < steps[-1] < step:
            del steps[-1], times[-1]  # one time in the future must not hide all that follow
        if time <= 0 or (steps and (step == steps[-1] or time < times[-1])):
            return
        self.count += 1
        self.falls += bool(steps) and step < steps[-1]
        if self.falls > _FALLS:
            return
        self._put(step, time)
        if len(steps) > self.room:
            self.apart = max(2 * self.apart, 4 * (time - times[0]) / self.room, 1e-6)
            self.steps, self.times = array("q"), array("d")
            for point in zip(steps, times, strict=True):
                self._put(*point)

    def _put(self, step: int, time: float) -> None:
        steps, times = self.steps, self.times
        close = len(steps) > UNTHINNED and max(time - times[-1], times[-1] - times[-2]) < self.apart
        if close and steps[-2] < steps[-1] < step:
            steps[-1], times[-1] = step, time
        else:
            steps.append(step)
            times.append(time)

    def launches(self, file: str, offset: int) -> Iterator[Launch]:
        steps = self.steps
        falls = (n for n in range(1, len(steps)) if steps[n] < steps[n - 1])
        for start, end in pairwise([0, *falls, len(steps)]):
            yield Launch(file, [step + offset for step in steps[start:end]], self.times[start:end])


def _tracks(storage: Storage, log: LogFile) -> dict[str, _Track]:
    tracks: dict[str, _Track] = {}
    for tag, step, time, _ in EventReader(storage, log.file):
        if (track := tracks.get(tag)) is None:
            track = tracks[tag] = _Track(_POINTS if len(tracks) < _FULL_TAGS else _FEW_POINTS)
        track.add(step, time)
    return {tag: track for tag, track in tracks.items() if track.count}


def read(
    storage: Storage, logs: Sequence[LogFile], axis_of: Callable[[str, str], Axis | None]
) -> tuple[list[Curve], list[float]]:
    """The curves that may count the saves' steps, best first, and when the job evaluated."""
    curves: dict[tuple[bool, str, bool], list[Launch]] = {}
    counts: dict[tuple[bool, str, bool], int] = {}
    evaluations = set[float]()
    for log in logs:
        reaches = set[tuple[bool, int]]()
        tracks = _tracks(storage, log)
        # Many tags are logged together. One of each length will do, and a loss if there is one.
        for tag in sorted(tracks, key=lambda t: ("loss" not in t.lower(), -tracks[t].count, t)):
            track, axis = tracks[tag], axis_of(log.folder, tag)
            evaluates = bool(_EVALUATION.search(f"{text.name(log.folder)}/{tag}"))
            if evaluates:
                evaluations.update(track.times if len(evaluations) < 10 * _POINTS else ())
            key = evaluates, tag, bool(axis and axis.sure)
            reach = evaluates, track.count.bit_length()
            if axis and track.falls <= _FALLS and (key in curves or reach not in reaches):
                reaches.add(reach)
                counts[key] = counts.get(key, 0) + track.count
                curves.setdefault(key, []).extend(track.launches(log.file.path, axis.offset or 0))
    # The Trainer logs its epoch with everything, even in a process that only evaluates.
    order = sorted(curves, key=lambda k: (k[0], -counts[k] * (1 + ("loss" in k[1].lower())), k))
    return [Curve(key[1], key[2], curves[key]) for key in order], sorted(evaluations)
