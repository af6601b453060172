"""Saves that jobs make besides those on their grid: at the start, at a stop, at epochs' ends."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from statistics import median_low

from ckptctl.analysis.timeline import usual_interval


def warm_up(steps: Sequence[int]) -> set[int]:
    """A first save at 0 or 1 that is off the later grid, and saves at 1, 2, 4, 8 and so on."""
    doubling = next((n for n, s in enumerate(steps) if s < 0 or s & (s - 1)), len(steps))
    if len({b - a for a, b in pairwise(steps[:doubling])}) > 3:
        return {*steps[:doubling]}
    first = [step for step in steps[:2] if step <= 1]
    later = steps[len(first) :]
    every = usual_interval(later) or (later[0] if later and later[0] % 10 == 0 else 1)
    return {*first} if every > 2 and any((later[0] - step) % every for step in first) else set()


def second_schedule(steps: Sequence[int]) -> set[int]:
    """Saves off the grid that are regular themselves: at each epoch's end, or by the clock."""
    # Between two saves of the denser schedule lies at most one of the other.
    rises = [(a, b - a) for n, a in enumerate(steps) for b in steps[n + 1 : n + 3]]
    beats = Counter((rise, a % rise) for a, rise in rises)
    every, beat = min(beats, key=lambda own: (-beats[own], own), default=(1, 0))
    rest = [step for step in steps if step % every != beat]
    if beats[every, beat] < 2 or not 1 < len(rest) < len(steps) / 2:
        return set()
    other = _regular(rest, steps, every)
    # The rounder interval is the one that someone chose, though epochs be shorter.
    chosen = math.gcd(*other)
    exact = usual_interval(sorted(step for step in steps if chosen and step % chosen == 0))
    if chosen == exact and chosen % 10 == 0 and every % 10:
        return {step for step in steps if step % every == beat and step % chosen}
    return other


def _regular(rest: Sequence[int], steps: Sequence[int], every: int) -> set[int]:
    """Those of `rest` that recur from the first of `steps` to the last."""
    rises = [b - a for a, b in pairwise(rest)]
    saved, best = set(steps), set[int]()
    # Epochs count from step 0, and their saves may be named one step early or late.
    for length in {*(rise for rise, _ in Counter(rises).most_common(3)), rest[0]}:
        for beat in (0, 1, -1) if length > every / 2 and length % every else ():
            start = max(steps[0], 2)
            due = range(start + (beat - start) % length, steps[-1] + 1, length)
            own = {step for step in rest if step in due}
            if len(own) > max(1, len(best)) and sum(s in due for s in saved) >= 0.8 * len(due):
                best = own
    by_clock = len({step % every for step in rest}) > 1 and median_low(rises) > every
    if by_clock and recurs(rest, steps[0], steps[-1]):
        return best if len(best) >= 0.7 * len(rest) else set(rest)
    return best


def recurs(steps: Sequence[int], first: int, last: int) -> bool:
    """Whether three or more steps lie about evenly from `first` to `last`."""
    rises = [b - a for a, b in pairwise(steps)]
    usual = median_low(rises or [0])
    fitting = sum(min(abs(r - usual), abs(r - 2 * usual)) <= 0.1 * usual for r in rises)
    even = fitting >= max(2, 0.7 * len(rises))
    return even and max(steps[0] - first, last - steps[-1]) <= 1.1 * usual


def restarts(steps: Sequence[int]) -> set[int]:
    """Saves that follow another within a step or a few, as when a job saves as it starts again."""
    rises = [b - a for a, b in pairwise(steps)]
    rows = [(rise, len([*same])) for rise, same in groupby(rises)]
    lasting = {rise for rise, length in rows if length > 2}
    found, at = set[int](), 0
    for n, (rise, length) in enumerate(rows):
        beside = max(other for other, _ in rows[max(0, n - 1) : n + 2])
        slight = rise == 1 or 100 * rise <= steps[at]
        if slight and rise not in lasting and beside > rise * (10 if rise * length == 1 else 50):
            found.update(steps[at + 1 : at + length + 1])
        at += length
    return found


def thinned(steps: Sequence[int]) -> int:
    """How many saves precede the last few, where only every so many of the older were kept."""
    rises = [b - a for a, b in pairwise(steps)]
    older = next((n + 1 for n in reversed(range(len(rises))) if rises[n] != rises[-1]), 0)
    kept = {*rises[: older - 1]}
    if older < 3 or len(kept) > 1 or any(rise % rises[-1] for rise in rises):
        return 0
    off = [step for step in steps[older:] if (step - steps[0]) % min(kept)]
    # One of them may be a stop. Saves that go on from the old grid show a new interval.
    return older if len(off) > 1 and rises[older - 1] < min(kept) else 0


def is_round(step: int, interval: int) -> bool:
    """Rounder than the grid, as a step that someone set is, and a signal's hardly ever."""
    power = 100 if interval % 10 else max(100, 10 ** len(str(interval)))
    return step % power in (0, power - 1) and step > 0
