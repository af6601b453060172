"""A job's speed by the times in its event files, which survive a copy and outlast its saves."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median, median_low

from ckptctl.analysis import launches, schedule, timing
from ckptctl.analysis.cadence import Cadence
from ckptctl.analysis.launches import Job, Restart
from ckptctl.analysis.timing import Interval, Stall

_SPANS, _LEAST_SPAN = 100, 0.5  # how many a job is averaged into, and their seconds at least
_NEAR = 5
_CONVERTED = 100  # times faster than the saves say


def measure(
    saved: Cadence, job: Job, evaluations: Sequence[float], ended: Collection[int]
) -> Cadence | None:
    """`saved` is the cadence by the saves alone. `ended`: the steps at which a job was finished."""
    phase = saved.moments[0].phase if saved.moments else ""
    logged_steps = job.steps[0], job.steps[-1]
    job = launches.with_saves(job, saved.moments) if saved.intervals else job
    points = pairwise(zip(job.steps, job.times, strict=True))
    spans = [Interval(a, b, t1 - t0, phase).plus(start=t0) for (a, t0), (b, t1) in points]
    restarts: dict[int, list[Restart]] = {}
    for restart in job.restarts:
        if (at := bisect_right(job.times, restart.stopped) - 1) < len(spans):
            restarts.setdefault(at, []).append(restart)
    spans = _less_routine(spans, restarts, saved, evaluations)
    stalled = _stalled(spans, restarts, saved.step_interval)
    steady = [span for n, span in enumerate(spans) if n not in stalled]
    rate = _rate(steady)
    # A log that was converted from another, after the job, has the times of the conversion.
    if not rate or _CONVERTED * rate < (saved.seconds_per_step or 0):
        return None

    size = max((job.steps[-1] - job.steps[0]) / _SPANS, _LEAST_SPAN / rate)
    stalls, intervals, ordinary = [], [], []

    def planned(span: Interval) -> bool:
        return any(span.after <= step < span.before for step in ended)

    # Where few steps are logged, a quick restart shows only in the files' names.
    quick = (n for n in restarts if n not in stalled and not planned(spans[n]))
    interruptions = sum(restart.new_process for n in quick for restart in restarts[n])
    for is_stall, group in groupby(range(len(spans)), stalled.__contains__):
        places = [*group]
        own = spans[places[0] : places[-1] + 1]
        if not is_stall:
            ordinary += (averaged := [*_averaged(own, size)])
            intervals += averaged
            continue
        intervals.append(whole := _joined(own))
        again = [restart for n in places for restart in restarts.get(n, ())]
        start = again[0].stopped if places[0] in restarts else whole.start
        end = again[-1].started if places[-1] in restarts else whole.start + whole.seconds
        excess, repeated = sum(stalled[n] for n in places), sum(r.repeated for r in again)
        stall = Stall(whole.after, whole.before, excess, phase)
        stalls.append(stall.plus(start=start, end=end, repeated=repeated))
        interruptions += max(1, len(again)) - (not repeated and planned(whole))
    ordinary = [span for span in ordinary if span.per_step > 0]
    rate = _rate(ordinary) or rate
    pace = sum(span.seconds for span in steady) / sum(span.before - span.after for span in steady)
    times = {m.step: time for m in saved.moments if (time := job.time_of(m.step)) is not None}
    return replace(
        saved,
        seconds_per_step=rate,
        estimated=False,
        intervals=tuple(intervals),
        stalls=tuple(stalls),
        drift=tuple(move for move in timing.drift(ordinary) if _matters(move, ordinary)),
        period=saved.save_steps and saved.save_steps * pace,
        interruptions=interruptions,
        unknown=None,
        event_files=tuple(dict.fromkeys(job.files)),
        logged_steps=logged_steps,
        save_times=times,
    )


def since(job: Cadence, time: float) -> Cadence:
    """Less the stalls and drift up to `time`, which another run shows. Advice rests on it all."""
    intervals = tuple(span for span in job.intervals if span.start + span.seconds > time + 1e-3)
    if len(intervals) == len(job.intervals) or not intervals or not job.logged_steps:
        return job
    first = intervals[0].after
    own = replace(
        job,
        intervals=intervals,
        stalls=tuple(stall for stall in job.stalls if stall.after >= first),
        drift=tuple(move for move in job.drift if move.to_step > first),
        logged_steps=(first, job.logged_steps[1]),
    )
    return replace(own, earlier_work=job.working_seconds - own.working_seconds)


def _matters(move: timing.Drift, spans: Sequence[Interval]) -> bool:
    """In a job of a few seconds, a passing load on the machine looks like a lasting change."""
    since = sum(span.seconds - span.routine for span in spans if span.before >= move.to_step)
    return abs(since * move.percent / (100 + move.percent)) > 2 * timing.LEAST_STALL


def _rate(spans: Sequence[Interval]) -> float:
    return median(span.per_step for span in spans) if spans else 0.0


def _joined(spans: Sequence[Interval]) -> Interval:
    seconds, routine = sum(s.seconds for s in spans), sum(s.routine for s in spans)
    whole = Interval(spans[0].after, spans[-1].before, seconds, spans[0].phase)
    return whole.plus(start=spans[0].start, routine=routine)


def _averaged(spans: Sequence[Interval], size: float) -> Iterator[Interval]:
    start = 0
    for n, span in enumerate(spans):
        full = span.before - spans[start].after >= size <= 2 * (spans[-1].before - span.before)
        if full or n == len(spans) - 1:
            yield _joined(spans[start : n + 1])
            start = n + 1


def _stalled(
    spans: Sequence[Interval], restarts: dict[int, list[Restart]], every: int | None
) -> dict[int, float]:
    """Each stall's excess, by its place in `spans`."""
    usual = [span for n, span in enumerate(spans) if n not in restarts]
    rate = _rate(usual)
    # As between saves, a pause counts from a fifth of their interval. A new file shows a restart.
    interval = every or (spans[-1].before - spans[0].after) / 20
    least = min(timing.ALWAYS_A_STALL, 0.2 * interval * rate)
    excess = {stall.before: stall.excess_seconds for stall in timing.stalls(spans, usual)}
    found = {}
    for n, span in enumerate(spans):
        if span.before in excess and (n in restarts or excess[span.before] > least):
            found[n] = excess[span.before]
        elif any(restart.repeated for restart in restarts.get(n, ())):
            found[n] = max(0.0, (span.per_step - rate) * (span.before - span.after))
    return found


def _less_routine(
    spans: Sequence[Interval],
    restarts: Collection[int],
    saved: Cadence,
    evaluations: Sequence[float],
) -> list[Interval]:
    """The log falls silent at each save and evaluation. That is no stall, if it is as usual."""
    steps, every = sorted({moment.step for moment in saved.moments}), saved.step_interval
    beat = median_low([step % every for step in steps]) if every else 0

    def occasion(span: Interval) -> tuple[bool, bool]:
        due = bool(every and (beat - span.after) % every < span.before - span.after)
        saves = due or bisect_left(steps, span.after) < bisect_left(steps, span.before)
        # Keras logs an epoch's training just before its validation, when both are over.
        start, end = span.start + 0.5, span.start + span.seconds + 0.5
        return saves, bisect_left(evaluations, start) < bisect_left(evaluations, end)

    kinds = [occasion(span) for span in spans]
    plain = [n for n, kind in enumerate(kinds) if not any(kind) and n not in restarts]
    if len(plain) < len(spans) / 4:  # nearly all spans have it, so it is part of the usual speed
        return [*spans]
    rates = [spans[n].per_step for n in plain]
    rate = median(rates)

    def excess(n: int) -> float:
        at, span = bisect_left(plain, n), spans[n]
        near = median(rates[max(0, at - _NEAR) : at + _NEAR])
        return max(0.0, span.seconds - near * (span.before - span.after))

    # Saves that have left no trace, and evaluations that log nothing, show by their regularity.
    slow = (n for n, span in enumerate(spans) if span.per_step > 1.5 * rate and n not in restarts)
    pauses = {n: own for n in slow if (own := excess(n)) > timing.LEAST_STALL}
    middle = median_low(pauses.values() or [0.0])
    alike = {n: own for n, own in pauses.items() if middle / 2 <= own <= 2 * middle}
    regular = schedule.recurs([spans[n].after for n in alike], spans[0].after, spans[-1].before)
    if regular:
        long = {*pauses, *restarts}
        kinds = [(n in alike or (own[0] and n in long), own[1]) for n, own in enumerate(kinds)]
    result = [*spans]
    for saves, evaluates in {*kinds} - {(False, False)}:
        places = [n for n, kind in enumerate(kinds) if kind == (saves, evaluates)]
        lengths = [excess(n) for n in places if n not in restarts]
        usual = median_low(lengths) if len(lengths) > (not evaluates) else 0.0
        usual = max(usual, middle) if regular and saves else usual
        for n in places:
            own = excess(n)
            result[n] = spans[n].plus(routine=own if own <= 2 * usual else usual)
    return result
