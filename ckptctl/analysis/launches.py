"""From each launch's logged steps to the one line of work that a run's saves came from."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ckptctl.model import Moment

UNTHINNED = 6  # points at the start of a launch
# After the time come the host and process, then how many files that process had opened.
_WRITER = re.compile(r"tfevents\.[0-9]+\.([^/]+\.[0-9]+)\.([0-9]{1,9})(?:\.v2)?$")


class Launch(NamedTuple):
    """The steps that one process logged, rising, and when."""

    file: str
    steps: Sequence[int]
    times: Sequence[float]


class Restart(NamedTuple):
    stopped: float  # the time of the last event before it
    started: float  # and of the first after it
    repeated: int  # steps, of those that were logged
    new_process: bool  # by the files' names. A script may also open a new file as it goes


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


def _by_new_process(before: str, after: str) -> bool:
    """In containers every launch may have the same host and process id."""
    old, new = _WRITER.search(before), _WRITER.search(after)
    return bool(
        old and new and before != after and (old[1] != new[1] or int(new[2]) <= int(old[2]))
    )


def _starts_anew(job: Job, launch: Launch, first_save: int) -> bool:
    """A job with no save to resume from starts again soon. After a trial, people take longer."""
    reached, stopped = job.last
    retried = reached <= first_save and launch.times[0] - stopped < stopped - job.times[0]
    return launch.steps[0] <= min(job.steps[0], stride(launch.steps)) and not retried


def jobs(launches: Iterable[Launch], first_save: int) -> list[Job]:
    """Oldest first."""
    found: list[Job] = []
    for launch in sorted(launches, key=lambda launch: launch.times[0]):
        steps, times = launch.steps, launch.times
        job = found[-1] if found else None
        start = 0
        if job and times[0] <= job.last[1]:  # another rank's, or a copy: take what it adds
            start = max(bisect_right(times, job.last[1]), bisect_right(steps, job.last[0]))
            if start == len(steps):
                continue
        elif not job or _starts_anew(job, launch, first_save):
            found.append(job := Job())
        else:
            reached, stopped = job.last
            every = min(stride(steps), stride(job.steps)) if job.steps[1:] else stride(steps)
            repeated = reached - steps[0] + every if steps[0] <= reached else 0
            new_process = _by_new_process(job.files[-1], launch.file)
            job.restarts.append(Restart(stopped, times[0], repeated, new_process))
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


def covers_some(job: Job, saves: Sequence[int], sure: bool) -> bool:
    """Whether it logged the steps between any two of the saves."""
    every = stride(job.steps)
    inside = {step for step in saves if job.steps[0] - every <= step <= job.steps[-1] + every}
    return sure and len(inside) > 1 and covers(job, [*inside], sure)


def with_saves(job: Job, saves: Sequence[Moment]) -> Job:
    """With the saves before and after the log, if those within it show their times to be true."""
    dated = sorted((save.step, save.time) for save in saves if save.time is not None)
    errors = [abs(time - at) for step, time in dated if (at := job.time_of(step)) is not None]
    spans = [abs(b - a) for (_, a), (_, b) in pairwise(dated)]
    if not errors or not spans or median_low(errors) > median_low(spans) / 2:
        return job
    steps, times, every = [*job.steps], [*job.times], stride(job.steps)
    for step, time in dated:
        if step > max(steps[-1], job.steps[-1] + every) and time > times[-1]:
            steps.append(step)
            times.append(time)
    for step, time in reversed(dated):
        if step < min(steps[0], job.steps[0] - every) and time < times[0]:
            steps.insert(0, step)
            times.insert(0, time)
    return replace(job, steps=steps, times=times)
