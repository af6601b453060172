"""The grid of steps that a job saves on, and the saves that depart from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from ckptctl.analysis import schedule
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
    halves = [n for n, (a, b) in enumerate(pairwise(rises)) if a + b == usual]
    paired, slack = {*halves, *(n + 1 for n in halves)}, max(0.05 * usual, usual > 1)
    near = sum(0 < abs(r - usual) <= slack for n, r in enumerate(rises) if n not in paired)
    # People choose round intervals, so it takes more to doubt one.
    if near >= (1 if usual % 10 else max(2, 0.15 * len(rises))):
        return False
    explained = sum(r in settled or r == usual or (usual > 1 and r % usual == 0) for r in rises)
    return (times > 1 or bool(halves)) and explained + 2 * len(halves) >= 0.5 * len(rises)


def find(
    stretches: Sequence[Sequence[Moment]],
    saved: Collection[tuple[str, int]],
    ended: Mapping[tuple[str, int], bool],
) -> Grid:
    """`saved` holds every (phase, step) that any series has or had.

    `ended` says whether a job ended with a save, where that is known.
    """
    grid = Grid()
    stretches = [_on_one_schedule(stretch) for stretch in stretches]
    for phase, group in groupby(stretches, lambda stretch: stretch[0].phase):
        kin = [s for s in stretches if s[0].phase == phase]
        usual, grid.interval = _usual(kin, ended), None
        steps = {step for name, step in saved if name == phase}
        for stretch in group if usual else ():
            own = Grid(grid.interval)
            every = grid.interval = _walk(own, stretch, usual, steps)
            grid.gaps += own.gaps
            grid.changes += own.changes
            # Where nothing says otherwise, a job has ended with its last save, or at a round step.
            # One that it then started from, with the next step on a grid, was an end too.
            last = {stretch[-1].step, *(change.step - 1 for change in own.changes)}
            last |= {step - 1 for step in steps.difference(own.off_cadence)}
            grid.off_cadence += [
                step
                for step in own.off_cadence
                if not ended.get((phase, step), step in last or schedule.is_round(step, every))
            ]
    if grid.interval is None and len(stretches) > 1 and len(stretches[-1]) == 1:
        grid.interval = find(stretches[:-1], saved, ended).interval
    grid.off_cadence = list(dict.fromkeys(grid.off_cadence))
    return grid


def _on_one_schedule(stretch: Sequence[Moment]) -> list[Moment]:
    steps = [moment.step for moment in stretch]
    other = schedule.warm_up(steps)
    other |= schedule.second_schedule([step for step in steps if step not in other])
    left: list[Moment] = []
    before = None
    for moment in stretch:
        joined = before and before.step in other and _adjacent(before, moment)
        before = moment._replace(follows=before.follows) if before and joined else moment
        if moment.step not in other:
            left.append(before)
    if older := schedule.thinned([moment.step for moment in left]):
        left[: older + 1] = [moment._replace(follows=None) for moment in left[: older + 1]]
    return left or [stretch[-1]]


def _usual(kin: Sequence[Sequence[Moment]], ended: Mapping[tuple[str, int], bool]) -> int:
    """The interval of one phase, or 0 where it has no grid."""
    pairs = [pair for stretch in kin for pair in pairwise(stretch)]
    pairs = [pair for pair in pairs if _adjacent(*pair)] or pairs
    again = {step for s in kin for step in schedule.restarts([moment.step for moment in s])}
    stops = {a.step for a, b in pairs if b.step in again}
    pairs = [(a, b) for a, b in pairs if b.step not in again]
    # A stop may come a step short of the grid, and would look like the jitter of a clock.
    whole = {b.step - a.step for a, b in pairs if a.step not in again or b.step not in stops}
    pairs = [(a, b) for a, b in pairs if b.step not in stops or b.step - a.step + 1 not in whole]
    seen = {b.step - a.step for a, b in pairs if a.step not in again}
    # After a restart, a job counts either from the step that it loaded or from its first save.
    rises = [b.step - a.step + (a.step in again and b.step - a.step + 1 in seen) for a, b in pairs]
    if not rises or len(rises) <= len(again) or (again and len(set(rises)) == len(rises)):
        return 0
    (a, b), earlier = pairs[-1], rises[:-1]
    choices = [rises]
    # A job's last save comes early, and would pass for the interval of a finer grid.
    if not earlier and _ends_early(a.step, b.step, ended.get((b.phase, b.step), False)):
        return 0
    shown = earlier[1:] or (earlier and a.step % earlier[0] == 0 and a.step > earlier[0])
    if shown and rises[-1] < min(earlier):
        choices.insert(0, earlier)
    counts = Counter(next(filter(_has_grid, choices), ()))
    return min(counts, key=lambda r: (-counts[r], -_fits(r, kin), r), default=0)


def _ends_early(first: int, last: int, ended: bool) -> bool:
    """Whether the only two saves are one of the grid and the job's end, not one interval apart."""
    rise = last - first
    if first % rise:
        return ended or first % 10 == 0 or (rise % 10 > 0 and first % rise not in (1, rise - 1))
    return ended and 10 * rise < first and first % 10 ** len(str(rise)) == 0


def _fits(interval: int, stretches: Sequence[Sequence[Moment]]) -> int:
    """How many saves fall on the interval's best grid, weighted against tiny intervals."""
    beats = Counter(moment.step % interval for stretch in stretches for moment in stretch)
    most = max(beats.values())
    return most * interval if most > 2 else 0


def _adjacent(a: Moment, b: Moment) -> bool:
    """Whether it is known that no save, since swept, came between them."""
    return b.follows is not None and b.follows <= a.step


def _walk(grid: Grid, line: Sequence[Moment], usual: int, saved: set[int]) -> int:
    """Returns the interval in force at the end."""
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
    return interval


def is_due(step: int, steps: Sequence[int]) -> bool:
    """Whether a series that lists `steps` would be expected to save `step`."""
    interval = usual_interval(steps)
    if interval is None:
        return True
    below = [own for own in steps if own < step][-2:]
    return any((step - own) % interval == 0 for own in below)
