"""A cadence save by save, with each event beside the save that it concerns."""

from __future__ import annotations

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from ckptctl.analysis import timeline, timing
from ckptctl.analysis.cadence import Cadence
from ckptctl.model import Moment


class Beat(NamedTuple):
    moment: Moment
    interval: timing.Interval | None  # the one that ends here, where its times can be trusted
    stall_seconds: float = 0.0
    off_step: int | None = None  # of an off-cadence save
    missing: int = 0  # saves that were due just before it
    drift: timing.Drift | None = None  # a move that ends here
    new_interval: int | None = None

    @property
    def off_cadence(self) -> bool:
        return self.off_step is not None


def stretches(cadence: Cadence) -> list[list[Beat]]:
    """Split at each rollback and phase. Steps can recur there, so each event is placed once."""
    if cadence.event_files:
        return [_placed(cadence, _logged_saves(cadence))] if cadence.moments else []
    beats: list[Beat] = []
    starts = []
    for stretch in timeline.stretches(cadence.moments):
        ending = {interval.before: interval for interval in timing.intervals(stretch)}
        starts.append(len(beats))
        beats += [Beat(moment, ending.get(moment.step)) for moment in stretch]
    at_step: dict[int, list[int]] = {}
    for n, beat in enumerate(beats):
        at_step.setdefault(beat.moment.step, []).append(n)

    def timed(step: int, phase: str) -> list[tuple[timing.Interval, int]]:
        pairs = ((beats[n].interval, n) for n in at_step.get(step, ()))
        return [(interval, n) for interval, n in pairs if interval and interval.phase == phase]

    for stall in sorted(cadence.stalls, key=lambda stall: -stall.excess_seconds):
        free = [
            (interval.seconds, n)
            for interval, n in timed(stall.before, stall.phase)
            if interval.after == stall.after and not beats[n].stall_seconds
        ]
        for _, n in sorted(free)[-1:]:
            beats[n] = beats[n]._replace(stall_seconds=stall.excess_seconds)
    for move in cadence.drift:
        ends = [(i.per_step * move.percent, n) for i, n in timed(move.to_step, move.phase)]
        for _, n in sorted(ends)[-1:]:
            beats[n] = beats[n]._replace(drift=move)
    for gap in cadence.gaps:
        own = [n for n in at_step.get(gap.before, ()) if not beats[n].missing]
        exact = [n for n in own if n and beats[n - 1].moment.step == gap.after]
        for n in (exact or own)[:1]:
            beats[n] = beats[n]._replace(missing=gap.missing)
    for step in cadence.off_cadence:
        for n in [n for n in at_step.get(step, ()) if not beats[n].off_cadence][:1]:
            beats[n] = beats[n]._replace(off_step=step)
    for change in cadence.changes:
        for n in at_step.get(change.step, [])[-1:]:
            beats[n] = beats[n]._replace(new_interval=change.new)
    return [beats[a:b] for a, b in zip(starts, [*starts[1:], len(beats)], strict=False)]


def drawn(cadence: Cadence) -> list[list[Beat]]:
    """As `stretches`, but with event files at their finer grain, and not save by save."""
    if not cadence.event_files:
        return stretches(cadence)
    first = cadence.intervals[0]
    beats = [Beat(Moment(i.phase, i.before, i.start + i.seconds), i) for i in cadence.intervals]
    return [_placed(cadence, [Beat(Moment(first.phase, first.after, first.start), None), *beats])]


def _logged_saves(cadence: Cadence) -> list[Beat]:
    """The first save's interval begins with the log, and a save past its end has no time."""
    first, saves = cadence.intervals[0], sorted({moment.step for moment in cadence.moments})
    line = [Moment(first.phase, step, cadence.save_times.get(step)) for step in saves]
    beats = []
    for a, b in pairwise([Moment(first.phase, first.after, first.start), *line]):
        interval = None
        if a.time is not None and b.time is not None and a.step < b.step:
            interval = timing.Interval(a.step, b.step, b.time - a.time, a.phase).plus(start=a.time)
        beats.append(Beat(b, interval))
    return beats


def _placed(cadence: Cadence, beats: list[Beat]) -> list[Beat]:
    """Each event goes to the first beat at or after its step."""
    steps = [beat.moment.step for beat in beats]

    def places(step: int) -> range:
        at = bisect_left(steps, step)
        return range(at, min(at + 1, len(steps)))

    for stall in cadence.stalls:
        for n in places(stall.before):
            total = beats[n].stall_seconds + stall.excess_seconds
            beats[n] = beats[n]._replace(stall_seconds=total)
    for move in cadence.drift:
        for n in places(move.to_step):
            beats[n] = beats[n]._replace(drift=move)
    for gap in cadence.gaps:
        for n in places(gap.before):
            beats[n] = beats[n]._replace(missing=beats[n].missing + gap.missing)
    for step in cadence.off_cadence:
        for n in places(step):
            beats[n] = beats[n]._replace(off_step=step)
    for change in cadence.changes:
        for n in places(change.step):
            beats[n] = beats[n]._replace(new_interval=change.new)
    return beats
