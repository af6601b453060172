"""From each launch's logged steps to the one line of work that a run's saves came from."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

UNTHINNED = 6  # points at the start of a launch


class Launch(NamedTuple):
    """The steps that one process logged, rising, and when."""

    file: str
    steps: Sequence[int]
    times: Sequence[float]


class Restart(NamedTuple):
    stopped: float  # the time of the last event before it
    started: float  # and of the first after it
    repeated: int  # steps, of those that were logged


@dataclass
class Job:
    """Steps and times both rise. Work that a restart undid is left out, and its time stays."""

    steps: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    restarts: list[Restart] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    last: tuple[int, float] = (0, 0.0)  # the last event, undone or not

    def time_of(self, step: int) -> float | None:
        """Between two logged steps, in proportion."""
        at = bisect_left(self.steps, step)
        if at == len(self.steps) or step < self.steps[0]:
            return None
        if self.steps[at] == step:
            return self.times[at]
        share = (step - self.steps[at - 1]) / (self.steps[at] - self.steps[at - 1])
        return self.times[at - 1] + share * (self.times[at] - self.times[at - 1])


def stride(steps: Sequence[int]) -> int:
    """How often steps are logged, by the first few: the rest of a long log may be thinned."""
    return median_low([b - a for a, b in pairwise(steps[:UNTHINNED])] or [1])


def jobs(launches: Iterable[Launch], first_save: int) -> list[Job]:
    """Oldest first. To start from nothing is a new job, unless there was no save to resume from."""
    found: list[Job] = []
    for launch in sorted(launches, key=lambda launch: launch.times[0]):
        steps, times = launch.steps, launch.times
        job = found[-1] if found else None
        start = 0
        if job and times[0] <= job.last[1]:  # another rank's, or a copy: take what it adds
            start = max(bisect_right(times, job.last[1]), bisect_right(steps, job.last[0]))
            if start == len(steps):
                continue
        elif not job or (steps[0] <= min(job.steps[0], stride(steps)) and job.last[0] > first_save):
            found.append(job := Job())
        else:
            reached, stopped = job.last
            every = min(stride(steps), stride(job.steps)) if job.steps[1:] else stride(steps)
            repeated = reached - steps[0] + every if steps[0] <= reached else 0
            job.restarts.append(Restart(stopped, times[0], repeated))
            kept = max(1, bisect_left(job.steps, steps[0]))
            del job.steps[kept:], job.times[kept:]
            start = bisect_right(steps, job.steps[-1])
        job.steps += steps[start:]
        job.times += times[start:]
        job.files.append(launch.file)
        job.last = steps[-1], times[-1]
    return found


def resumed(launches: Sequence[Launch]) -> bool:
    """Whether the earliest of them began with work already done."""
    first = min(launches, key=lambda launch: launch.times[0])
    return first.steps[0] > stride(first.steps)


def goes_on(before: Sequence[Launch], after: Sequence[Launch]) -> bool:
    """Whether the launches of one directory take up where those of another stopped.

    A resume from the newest of regular saves redoes less than half of what was done.
    """
    first = min(after, key=lambda launch: launch.times[0])
    last = max(before, key=lambda launch: launch.times[-1])
    every = stride(first.steps)
    start, reached = first.steps[0] - every, last.steps[-1]
    return last.times[-1] < first.times[0] and reached / 2 <= start <= reached + every


def covers(job: Job, saves: Sequence[int], sure: bool) -> bool:
    """Whether it logged most of the steps between the first save and the last.

    Where the script numbers both, a log that runs far past the saves counts something else.
    """
    if len(job.steps) < 2 or job.times[-1] <= job.times[0] or not saves:
        return len(job.steps) > 1 and job.times[-1] > job.times[0] and sure
    every, low, high = stride(job.steps), min(saves), max(saves)
    first, last = job.steps[0] - every, job.steps[-1] + every
    overlap = min(last, high) - max(first, low)
    return overlap >= (high - low) / 2 and (sure or job.steps[-1] <= 2 * high + every)
