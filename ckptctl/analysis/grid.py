"""The grid of steps that a job saves on, and the saves that depart from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ckptctl.analysis.timeline import usual_interval
from ckptctl.model import Moment

_STAYS = 3  # equal intervals in a row that make a cadence; an off-cadence save can make two


class Gap(NamedTuple):
    after: int
    before: int
    missing: int


class Change(NamedTuple):
    step: int
    old: int
    new: int  # equal to `old` where the grid only shifted


@dataclass
class Grid:
    interval: int | None = None  # the one in force at the end
    off_cadence: list[int] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


def _has_grid(rises: Sequence[int]) -> bool:
    """False for a job that saves by the clock."""
    counts, most = Counter(rises), 10 * min(rises)
    if len(counts) == 1 or all(r % min(rises) == 0 and r <= most for r in rises):
        return True
    usual, times = counts.most_common(1)[0]
    settled = {
        rise for rise, a, b in zip(rises, rises[1:], rises[2:], strict=False) if rise == a == b
    }
    near = sum(0 < abs(rise - usual) <= 0.05 * usual for rise in rises)
    if near >= max(2, 0.15 * len(rises)):
        return False
    explained = sum(r in settled or r == usual or (usual > 1 and r % usual == 0) for r in rises)
    halves = sum(a + b == usual for a, b in pairwise(rises))
    return (times > 1 or halves > 0) and explained + 2 * halves >= 0.5 * len(rises)


def find(stretches: Sequence[Sequence[Moment]], saved: Collection[tuple[str, int]]) -> Grid:
    """`saved` holds every (phase, step) that any series has or had."""
    grid = Grid()
    for number, stretch in enumerate(stretches):
        phase = stretch[0].phase
        if number == 0 or stretches[number - 1][0].phase != phase:
            grid.interval = None
        kin = [s for s in stretches if s[0].phase == phase]
        known = [b.step - a.step for s in kin for a, b in pairwise(s) if _adjacent(a, b)]
        known = known or [b.step - a.step for s in kin for a, b in pairwise(s)]
        if known and _has_grid(known):
            counts = Counter(known)
            usual = min(counts, key=lambda r: (-counts[r], -_fits(r, kin), r))
            _walk(grid, stretch, usual, {step for name, step in saved if name == phase})
    if grid.interval is None and len(stretches) > 1 and len(stretches[-1]) == 1:
        grid.interval = find(stretches[:-1], saved).interval
    grid.off_cadence = list(dict.fromkeys(grid.off_cadence))
    return grid


def _fits(interval: int, stretches: Sequence[Sequence[Moment]]) -> int:
    """How many saves fall on the interval's best grid, weighted against tiny intervals."""
    beats = Counter(moment.step % interval for stretch in stretches for moment in stretch)
    most = max(beats.values())
    return most * interval if most > 2 else 0


def _adjacent(a: Moment, b: Moment) -> bool:
    """Whether it is known that no save, since swept, came between them."""
    return b.follows is not None and b.follows <= a.step


def _walk(grid: Grid, line: Sequence[Moment], usual: int, saved: set[int]) -> None:
    steps = [moment.step for moment in line]
    rises = [b - a for a, b in pairwise(steps)]
    joined = [_adjacent(a, b) for a, b in pairwise(line)]

    def stays(n: int, length: int = _STAYS) -> bool:
        run = rises[n : n + length]
        return len(run) == length and len(set(run)) == 1 and all(joined[n : n + length])

    start = next((n for n in range(len(rises)) if stays(n)), None)
    interval = grid.interval or (usual if start is None else rises[start])
    if grid.interval is None and start and start > 1 and stays(0, 2) and rises[0] != interval:
        interval = rises[0] if sum(rises[:2]) != interval else interval
    on_grid = next((n for n, rise in enumerate(rises) if rise % interval == 0), None)
    beat = steps[0] % interval
    if on_grid is not None and (on_grid < 2 or not joined[0]):
        beat = steps[on_grid] % interval
        if on_grid == 1 and joined[0]:
            grid.off_cadence.append(steps[0])
    last = steps[0] - (steps[0] - beat) % interval  # the last step of the grid that was reached

    for n, step in enumerate(steps[1:]):
        if rises[n] != interval and stays(n):
            if grid.off_cadence[-1:] == [steps[n]]:
                grid.off_cadence.pop()
            grid.changes.append(Change(steps[n], interval, rises[n]))
            interval, last = rises[n], step
            continue
        if (step - last) % interval:
            ahead = steps[n + 2 : n + 5]
            returns = any((later - last) % interval == 0 for later in ahead)
            if not joined[n]:
                last = step if ahead and not returns else last
                continue
            if ahead and not returns and (ahead[0] - step) % interval == 0:
                if grid.off_cadence[-1:] == [steps[n]] and rises[n] % interval == 0:
                    grid.off_cadence.pop()
                grid.changes.append(Change(step, interval, interval))
                last = step
                continue
            grid.off_cadence.append(step)
        if joined[n]:
            first = steps[n] + interval - (steps[n] - last) % interval
            due = range(first, step, interval)
            missing = len(due) - (sum(s in due for s in saved) if due else 0)
            if missing:
                grid.gaps.append(Gap(steps[n], step, missing))
        last = step - (step - last) % interval
    grid.interval = interval


def is_due(step: int, steps: Sequence[int]) -> bool:
    """Whether a series that lists `steps` would be expected to save `step`."""
    interval = usual_interval(steps)
    if interval is None:
        return True
    below = [own for own in steps if own < step][-2:]
    return any((step - own) % interval == 0 for own in below)
