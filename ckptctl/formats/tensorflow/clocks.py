"""Put the series' times on one clock, so that a gap between them means another attempt."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

from ckptctl.formats.tensorflow.tracks import Track

SHARE = 0.9  # of an interval: intervals themselves vary a little
_AGREE = 0.02  # of an interval: too close to be chance
FLOOR = 1.0  # seconds; no job restarts faster
_UNKNOWN_INTERVAL = 300.0  # with no two saves to measure by, a longer silence is a restart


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


def pace(series: Sequence[Sequence[tuple[int | None, float]]], most: float = math.inf) -> Pace:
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
        if samples > 1000 and len(intervals) > 1:
            break
    return Pace(min(intervals, default=min(most, _UNKNOWN_INTERVAL)), min(rates, default=None))


def pace_of(tracks: Sequence[Track]) -> Pace:
    timed = [
        [(i.step, i.time) for i in t.items if i.ordered and i.time is not None] for t in tracks
    ]
    # No interval is longer than the time from a manager's start to its save.
    lives = (own[0][1] - t.origin for t, own in zip(tracks, timed, strict=True) if own and t.origin)
    return pace(timed, min((life for life in lives if life > 0), default=math.inf))


def offsets(
    own: Mapping[Hashable, float],
    reference: Mapping[Hashable, float],
    apart: float,
    lone_is_offset: bool = False,
) -> tuple[float, dict[Hashable, float]]:
    """How far one series' clock leads the reference: usually, and at saves where that differs.

    A difference that holds from save to save is a clock. One that appears at a save is another
    attempt, and is left in.
    """
    keys = [key for key in own if key in reference]
    deltas = [own[key] - reference[key] for key in keys]
    if len(deltas) < 2:
        return (deltas[0] if deltas and lone_is_offset and abs(deltas[0]) >= apart else 0.0), {}
    if max(deltas) - min(deltas) < apart:
        return median(deltas[:-1]), {}

    breaks = [i for i in range(1, len(deltas)) if abs(deltas[i] - deltas[i - 1]) >= apart]
    spans = [range(a, b) for a, b in pairwise([0, *breaks, len(deltas)])]
    steady = [span for span in spans if len(span) > 1]
    if steady:
        guess = median([deltas[i] for i in steady[0]])
    else:
        # The oldest is what later attempts resumed from, unless another shows the clocks agree.
        guess = next((delta for delta in deltas if abs(delta) < _AGREE * apart), deltas[0])
    usual = median([delta for delta in deltas if abs(delta - guess) < apart] or [guess])

    special: dict[Hashable, float] = {}
    for span in steady:
        values = [deltas[i] for i in span]
        level = median(values)
        if max(values) - min(values) >= 2 * apart and (span is steady[0] or len(span) > 4):
            # Writers that never wait for each other drift apart a little at every save.
            special.update({keys[i]: deltas[max(i - 1, span.start)] for i in span})
        elif abs(level - usual) >= apart:
            # Two attempts cannot overlap in time, nor agree to the second by chance.
            lasted = abs(own[keys[span[-1]]] - own[keys[span[0]]])
            if lasted > abs(level - usual) or abs(level) < _AGREE * apart:
                special.update({keys[i]: level for i in span})
    return usual, special
