"""Put the series' times on one clock, so that a gap between them means another attempt."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from statistics import median, median_high, median_low
from typing import NamedTuple

from ckptctl.formats.tensorflow.drafts import SeriesDraft
from ckptctl.model import Moment

SHARE = 0.9  # of an interval: intervals themselves vary a little
_AGREE = 0.02  # of an interval: too close to be chance
FLOOR = 1.0  # seconds; no job restarts faster
_UNKNOWN_INTERVAL = 300.0  # with no two saves to measure by, a longer silence is a restart
_LONGEST_GUESS = 1800.0
_MANY = 6  # saves in one list, enough to trust their usual interval

# A save's phase, its step or what stands for one, whether it is uncut, and its occurrence.
Key = tuple[str, Hashable, bool, int]


class Pace(NamedTuple):
    interval: float
    per_step: float | None

    @property
    def apart(self) -> float:
        """The least time between two attempts' saves of one step."""
        return max(FLOOR, SHARE * self.interval)


def _usual(values: list[float]) -> float:
    """The median of the undisturbed values: restarts only ever add time."""
    values.sort()
    low = values[(len(values) - 1) // 4]
    return median_low([value for value in values if value <= 1.5 * low])


def pace(
    series: Sequence[Sequence[tuple[int | None, float]]], unknown: float = _UNKNOWN_INTERVAL
) -> Pace:
    """From each series' (step, time) pairs. Errs short, which splits rather than joins."""
    intervals, rates, samples = [], [], 0
    for saves in series:
        spans = [
            (t1 - t0, s1 - s0 if s0 is not None and s1 is not None else None)
            for (s0, t0), (s1, t1) in pairwise(saves)
            if t1 > t0 and (s0 is None or s1 is None or s1 > s0)
        ]
        if spans:
            intervals.append(_usual([seconds for seconds, _ in spans]))
        if per_step := [seconds / steps for seconds, steps in spans if steps]:
            rates.append(_usual(per_step))
        samples += len(spans)
        if samples > 1000 and len(intervals) > 2:
            break
    return Pace(min(intervals, default=unknown), min(rates, default=None))


def pace_of(tracks: Sequence[SeriesDraft], past: Sequence[Moment]) -> Pace:
    timed = [
        [(i.step, i.time) for i in t.items if i.ordered and i.time is not None] for t in tracks
    ]
    # No interval is longer than the time from a manager's start to its save.
    lives = (own[0][1] - t.origin for t, own in zip(tracks, timed, strict=True) if own and t.origin)
    life = min((life for life in lives if life > 0), default=None)
    # A prune leaves the survivors far apart, or only one.
    pruned: list[tuple[int | None, float]]
    pruned = [(m.step, m.time) for m in past if m.time is not None and not m.estimated]
    pruned = sorted([*pruned, *timed[0]] if pruned and timed else (), key=lambda pair: pair[1])
    series = [pruned, *timed]
    guess = _UNKNOWN_INTERVAL
    if life is not None:  # a long life with one save left is a job that keeps one, and saves seldom
        lone = max(map(len, series)) == 1
        guess = min(life, max(guess, life / 8 if lone else 0), _LONGEST_GUESS)
    found = pace(series, guess)
    if found.per_step and max(map(len, series)) < _MANY:
        starts = [
            [(0, t.origin), *own[:1]] for t, own in zip(tracks, timed, strict=True) if t.origin
        ]
        if not _borne_out(found.per_step, [*series, *starts]):
            # So few intervals may all hold a restart, which at least doubles them.
            longest = max(t1 - t0 for own in series for (_, t0), (_, t1) in pairwise(own))
            short = min(_UNKNOWN_INTERVAL, found.interval, longest / 2)
            return found._replace(interval=short)
    return found


def _borne_out(per_step: float, series: Sequence[Sequence[tuple[int | None, float]]]) -> bool:
    """Whether the job kept about this pace twice, and was never much faster."""
    rates = [
        (s0, (t1 - t0) / (s1 - s0))
        for saves in series
        for (s0, t0), (s1, t1) in pairwise(saves)
        if s0 is not None and s1 is not None and s1 > s0
    ]
    if any(step == 0 and per_step / 50 < rate < per_step / 1.9 for step, rate in rates):
        return False
    return len({step for step, rate in rates if 0.7 < rate / per_step < 1.7}) > 1


def _typical(values: Sequence[float]) -> float:
    """The middle of the tightest majority, which a slow write and a restart cannot pull."""
    order, size = sorted(values), len(values) // 2 + 1
    start = min(range(len(order) - size + 1), key=lambda n: order[n + size - 1] - order[n])
    return min(
        median_low(order[start : start + size]), median_high(order[start : start + size]), key=abs
    )


class Evidence(NamedTuple):
    """What is known of one clock's lead over another, besides the timestamps of equal steps."""

    expected: float = 0.0  # by when the two managers were made, which is at the same moment
    confirmed: bool = False  # the store's clock, against each one's timestamps, says the same
    lone_is_offset: bool = False  # for series that share a single step
    files_agree: Callable[[Sequence[Key]], bool] = lambda _: False


def _usual_lead(
    deltas: Sequence[float], steady: Sequence[range], oldest: int, apart: float, known: Evidence
) -> float:
    close = apart / 2 if known.confirmed else 5 * _AGREE * apart
    near = [delta for delta in deltas if abs(delta - known.expected) < close]
    # Some filesystems take a file's time from its writer, so three equal leads outweigh a zero.
    outweighed = not near and abs(known.expected) < close and any(len(s) > 2 for s in steady)
    if known.confirmed and not outweighed:
        return known.expected
    if near and len(deltas) > 1:
        return _typical(near)
    if len(deltas) < 2:
        return deltas[0] if deltas and known.lone_is_offset and abs(deltas[0]) >= apart else 0.0
    if steady:
        guess = _typical([deltas[i] for i in steady[0]])
    else:
        guess = next((delta for delta in deltas if abs(delta) < _AGREE * apart), deltas[oldest])
    return _typical([delta for delta in deltas if abs(delta - guess) < apart])


def offsets(
    own: Mapping[Key, float], reference: Mapping[Key, float], apart: float, known: Evidence
) -> tuple[float, dict[Key, float]]:
    """How far one series' clock leads the reference: usually, and at saves where that differs.

    A difference that holds from save to save is a clock. One that appears at a save is another
    attempt, and is left in.
    """
    keys = [key for key in own if key in reference]
    deltas = [own[key] - reference[key] for key in keys]
    if len(deltas) > 2 and max(deltas) - min(deltas) < apart / 2:
        return _typical(deltas), {}

    breaks = [i for i in range(1, len(deltas)) if abs(deltas[i] - deltas[i - 1]) >= apart]
    spans = [range(a, b) for a, b in pairwise([0, *breaks, len(deltas)])]
    steady = [span for span in spans if len(span) > 1]
    # The oldest is what later attempts resumed from. After a rollback the lists differ on which
    # that is, and pairing the highest, which is abandoned, names no wrong checkpoint.
    oldest = 0
    if keys and keys[0] != next(key for key in reference if key in own):
        steps = [key[1] if isinstance(key[1], int) else 0 for key in keys]
        oldest = steps.index(max(steps))
    usual = _usual_lead(deltas, steady, oldest, apart, known)

    special: dict[Key, float] = {}
    for span in steady:
        values = [deltas[i] for i in span]
        level = median(values)
        if max(values) - min(values) >= 2 * apart and len(span) > 4:
            # Writers that never wait for each other drift apart a little at every save.
            special.update({keys[i]: deltas[max(i - 1, span.start)] for i in span})
        elif abs(level - usual) >= apart:
            # Two attempts cannot overlap in time, nor agree to the second by chance.
            lasted = abs(own[keys[span[-1]]] - own[keys[span[0]]])
            agree = abs(level) < _AGREE * apart or known.files_agree([keys[i] for i in span])
            if agree or lasted > abs(level - usual):
                special.update({keys[i]: level for i in span})
    return usual, special
