"""Seconds per step: its usual value, stalls and drift, by medians so that outliers move nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from ckptctl.model import Moment
from ckptctl.tuples import Extras

_WINDOW = 5
LEAST_STALL, ALWAYS_A_STALL = 2.0, 300.0  # seconds
_DRIFT = 0.10 - 1e-3  # an exact 10% must not be lost to jitter


class _Interval(NamedTuple):
    after: int
    before: int
    seconds: float
    phase: str = ""


class Interval(_Interval, Extras):
    start: float = 0.0  # Unix time
    routine: float = 0.0  # of `seconds`, what went on saving and evaluating, where that shows

    @property
    def per_step(self) -> float:
        return (self.seconds - self.routine) / (self.before - self.after)


class _Stall(NamedTuple):
    after: int
    before: int
    excess_seconds: float
    phase: str = ""


class Stall(_Stall, Extras):
    start: float = 0.0  # the job's last sign of life before it, as Unix time
    end: float = 0.0  # and the first after it
    repeated: int = 0  # steps that a restart trained again, where the event files show them


class Drift(NamedTuple):
    from_step: int
    to_step: int
    percent: float
    phase: str = ""


def intervals(stretch: Sequence[Moment]) -> list[Interval]:
    dated = [(moment, moment.time) for moment in stretch if moment.time is not None]
    found = [
        Interval(a.step, b.step, t1 - t0, a.phase).plus(start=t0)
        for (a, t0), (b, t1) in pairwise(dated)
    ]
    backwards = [n for n, interval in enumerate(found) if interval.seconds <= 0]
    if any(moment.estimated for moment in stretch):
        copied = len(backwards) > len(found) / 5 or (found and median(i.seconds for i in found) < 1)
        if copied:
            return []
    # One wrong timestamp spoils the interval on its other side too.
    spoiled = set(backwards)
    for n in backwards:
        beside = [m for m in (n - 1, n + 1) if 0 <= m < len(found)]
        longest = max(beside, key=lambda m: found[m].seconds, default=n)
        if found[longest].seconds > 2 * median(i.seconds for i in found):
            spoiled.add(longest)
    return [interval for n, interval in enumerate(found) if n not in spoiled]


def _spread(values: Sequence[float]) -> float:
    """A standard deviation. Drift widens the first estimate, and frequent stalls the second."""
    middle = median(values)
    around = 1.48 * median([abs(value - middle) for value in values])
    if len(values) < 8:
        return around
    return min(around, 1.05 * median([abs(b - a) for a, b in pairwise(values)]))


def _level(rates: Sequence[float]) -> float:
    """The median of the rates near the fastest, which a cluster of stalls does not move."""
    fast = sorted(rates)[1 if len(rates) == _WINDOW else 0]
    return median([rate for rate in rates if rate <= 1.5 * fast])


def stalls(
    own: Sequence[Interval], phase: Sequence[Interval], starts: Collection[int] = ()
) -> list[Stall]:
    """The stalls among one stretch's intervals; `phase` holds the whole phase's usual ones.

    `starts` are the steps that a job saved as it started again, which is no noise in its speed.
    """
    if not phase or [*own] == [*phase[:1]] == [*phase]:
        return []
    everywhere = sorted(interval.per_step for interval in phase)
    overall = everywhere[(len(everywhere) - 1) // 2]
    noise = _spread([interval.per_step for interval in phase]) if len(phase) > 2 else 0.0
    usual_steps = median([interval.before - interval.after for interval in phase])
    share = 0.2 if len(phase) > 3 else 1.0  # of a usual interval
    rates = [interval.per_step for interval in own]
    found, fastest = [], min(everywhere[0], *rates)
    for n, interval in enumerate(own):
        steps, spent = interval.before - interval.after, interval.seconds - interval.routine
        if spent - fastest * steps <= max(LEAST_STALL, share * fastest * steps):
            continue  # as most are, whatever the speed around them
        sides = [rates[max(0, n - _WINDOW) : n], rates[n + 1 : n + 1 + _WINDOW]]
        # After a lasting slow-down, the slower side is the fair measure.
        rate = max((_level(side) for side in sides if len(side) >= 3), default=overall)
        excess = spent - rate * steps
        scale = max(steps, usual_steps)
        least = max(LEAST_STALL, share * rate * scale, 6 * noise * scale)
        if excess > (min(least, ALWAYS_A_STALL) if interval.before in starts else least):
            stall = Stall(interval.after, interval.before, excess, interval.phase)
            found.append(stall.plus(start=interval.start, end=interval.start + interval.seconds))
    return found


def drift(steady: Sequence[Interval]) -> list[Drift]:
    """Each lasting move of 10% or more, among one stretch's intervals less its stalls."""
    if len(steady) < 6:
        return []
    usual = median([interval.before - interval.after for interval in steady])
    steady = [i for i in steady if i.before - i.after >= usual / 4]  # saving dominates the rest
    rates = [interval.per_step for interval in steady]
    least = 2 if len(rates) >= 10 else 1
    reach = min(25, max(least, len(rates) // 6))
    places = range(least, len(rates) - least)
    radius = {n: min(reach, n, len(rates) - 1 - n) for n in places}
    level = {n: median(rates[n - r : n + r + 1]) for n, r in radius.items()}
    noise = 3 * _spread(rates)

    def moved(a: int, b: int) -> bool:
        return abs(level[b] - level[a]) >= max(_DRIFT * level[a], noise)

    legs: list[list[int]] = []
    low = high = least
    for n in places:
        if not legs:
            low, high = min(low, n, key=level.__getitem__), max(high, n, key=level.__getitem__)
            if moved(low, n) or moved(high, n):
                legs.append([low if moved(low, n) else high, n])
            continue
        start, end = legs[-1]
        if (level[n] - level[end]) * (level[end] - level[start]) > 0:
            legs[-1][1] = n
        elif moved(end, n):
            legs.append([end, n])

    found = []
    for start, end in legs:
        slack = 0.15 * abs(level[end] - level[start])
        last = next(n for n in range(start, end + 1) if abs(level[n] - level[end]) <= slack)
        first = max(n for n in range(start, last) if abs(level[n] - level[start]) <= slack)
        old = median(rates[max(0, start - radius[start]) : min(first, start + radius[start]) + 1])
        new = median(rates[max(last, end - radius[end]) : end + radius[end] + 1])
        if abs(new / old - 1) >= _DRIFT:
            span = steady[first].before, steady[last].before
            found.append(Drift(*span, 100 * (new / old - 1), steady[0].phase))
    return found
