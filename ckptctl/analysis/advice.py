"""The save interval that loses least, after Young (1974) and Daly (2006)."""

from __future__ import annotations

import math
from statistics import median
from typing import NamedTuple

from ckptctl.analysis.cadence import Cadence


class Advice(NamedTuple):
    seconds: float
    steps: int
    save_seconds: float  # as the user gave it
    interruptions: int
    working_seconds: float
    loss_now: float | None  # a share of the working time; None where the interval is unknown
    loss_advised: float


def _rate_after_drift(cadence: Cadence) -> float | None:
    """The advice is for the steps to come, so an earlier speed does not count."""
    if not cadence.drift:
        return None
    move, stalled = cadence.drift[-1], {(stall.phase, stall.before) for stall in cadence.stalls}
    since = (i for i in cadence.intervals if i.phase == move.phase and i.before >= move.to_step)
    return median([i.per_step for i in since if (i.phase, i.before) not in stalled] or [0.0])


def advise(cadence: Cadence, save_seconds: float) -> Advice | None:
    """None with no interruption to go by, or no known speed."""
    rate, working = cadence.seconds_per_step, cadence.working_seconds
    if not cadence.interruptions or not rate or working <= 0:
        return None
    mean = working / cadence.interruptions
    period = cadence.period
    if present := _rate_after_drift(cadence):
        rate, period = present, cadence.save_steps and cadence.save_steps * present

    def loss(interval: float) -> float:
        """Each interval costs one save, and each interruption half an interval's work."""
        return min(1.0, save_seconds / interval + interval / (2 * mean))

    # Where a save takes half the mean or more the formula fails, and Daly takes the mean itself.
    best = min(math.sqrt(2 * save_seconds * mean), mean)
    steps = max(1, round(best / rate))
    now = loss(period) if period else None
    advised = loss(max(best, rate))
    return Advice(best, steps, save_seconds, cadence.interruptions, working, now, advised)
