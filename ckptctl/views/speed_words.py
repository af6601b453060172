"""What the terminal and the HTML page say about a job's speed, so that both say the same."""

from __future__ import annotations

import posixpath
from datetime import UTC, datetime, tzinfo

from ckptctl import text
from ckptctl.analysis.advice import Advice
from ckptctl.analysis.cadence import Cadence
from ckptctl.analysis.timing import LEAST_STALL, Stall


def time_unit(seconds: float) -> tuple[float, str]:
    """The unit in which a step of this length reads best, and that unit in seconds."""
    for least, length, name in ((86400, 86400, "days"), (7200, 3600, "h"), (300, 60, "min")):
        if seconds >= least:
            return length, name
    return (1, "s") if seconds >= 0.01 else (0.001, "ms")


def in_unit(number: float, unit: str) -> str:
    words = f"{number:,.0f}" if 1000 <= number < 1e9 else f"{number:.4g}"
    return "1 day" if (words, unit) == ("1", "days") else f"{words} {unit}"


def per_step(seconds: float) -> str:
    length, unit = time_unit(seconds)
    return f"{in_unit(seconds / length, unit)} per step"


def pace(cadence: Cadence) -> str:
    """How often the job saves and how fast it trains, as far as that is known."""
    parts = []
    if cadence.step_interval or len(cadence.moments) > 2:
        every = cadence.step_interval
        apart = f", {text.duration(cadence.period)} apart" if cadence.period else ""
        when = f"every {every} steps" if every else "at irregular steps"
        parts.append(f"Saves come {'at every step' if every == 1 else when}{apart}.")
    if cadence.seconds_per_step:
        origin = ", estimated from file times" if cadence.estimated else ""
        if any(span.routine >= LEAST_STALL for span in cadence.intervals):
            origin = ", less saves and evaluations"
        parts.append(f"Usually {per_step(cadence.seconds_per_step)}{origin}.")
    return " ".join(parts)


def stalls(cadence: Cadence) -> str:
    if not cadence.stalls:
        return ""
    share = 100 * cadence.stalled_seconds / cadence.elapsed_seconds
    return (
        f"{text.count(len(cadence.stalls), 'stall')} took {text.duration(cadence.stalled_seconds)}"
        f" of {text.duration(cadence.elapsed_seconds)}"
        f" ({f'{share:.0f}%' if share >= 1 else 'under 1%'})."
    )


def skew(cadence: Cadence) -> str:
    if slow := cadence.slow:
        lags = [text.duration(own.median_seconds) for own in slow]
        who = text.writers(own.rank for own in slow).capitalize()
        up_to = "up to " if len(set(lags)) > 1 else ""
        return f"{who} usually finished saving {up_to}{lags[0]} after the rest."
    if not cadence.skew:
        return ""
    worst = text.duration(max(own.max_seconds for own in cadence.skew))
    return f"No rank is usually late with its save; the longest lag was {worst}."


def no_speed(cadence: Cadence) -> str:
    return f"Speed is unknown: {cadence.unknown}."


def _unlogged(cadence: Cadence, first: int, last: int) -> str:
    start, end = cadence.intervals[0].after, cadence.intervals[-1].before
    if (start, end) != (first, last):
        by_files = any(moment.estimated for moment in cadence.moments)
        own = "file times" if by_files else "the trainer's timestamps"
        return f"Where the log is silent, {own} stand in. "
    unknown = [m.step for m in cadence.moments if not first <= m.step <= last]
    if sum(step < first for step in unknown) > 1 or sum(step > last for step in unknown) > 1:
        return (
            f"The log misses {text.count(len(unknown), 'save')}, so a stall there would not show. "
        )
    return ""


def source(cadence: Cadence) -> str:
    """Where the times come from, or why not from event files."""
    if cadence.logged_steps:
        files, (first, last) = cadence.event_files, cadence.logged_steps
        folder = posixpath.commonprefix([*files]).rpartition("/")[0]
        where = f"{text.count(len(files), 'event file')} in {folder}"
        return f"{_unlogged(cadence, first, last)}Times of steps {first} to {last} are from {where}"
    if cadence.no_events:
        return f"TensorBoard event files would give true times, but {cadence.no_events}."
    return "Times are those that the trainer recorded." if cadence.source == "trainer" else ""


def dates(stall: Stall, zone: tzinfo | None = None) -> str:
    """`2024-08-19 14:02:11 to 16:40:03 UTC`. With no zone given, in this machine's."""
    try:
        start, end = (
            datetime.fromtimestamp(time, UTC).astimezone(zone) for time in (stall.start, stall.end)
        )
    except (ValueError, OverflowError, OSError):
        return "at an impossible date"
    own_zone = "" if start.tzname() == end.tzname() else f" {start:%Z}"
    own_day = "" if start.date() == end.date() else f"{end:%Y-%m-%d} "
    return f"{start:%Y-%m-%d %H:%M:%S}{own_zone} to {own_day}{end:%H:%M:%S %Z}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def advice(cadence: Cadence, given: Advice | None) -> list[str]:
    """The verdict, then what it rests on."""
    if given is None:
        if not cadence.seconds_per_step:
            return ["No advice on the save interval, as the speed is unknown."]
        worked = text.duration(cadence.working_seconds)
        return [f"No advice on the save interval: {worked} of work show no interruption to go by."]
    steps = "at every step" if given.steps == 1 else f"every {given.steps} steps"
    then = "saves and redone work would then take"
    loss = f"With {text.duration(given.save_seconds)} a save, {then} {_percent(given.loss_advised)}"
    now = "" if given.loss_now is None else f", against {_percent(given.loss_now)} now"
    few = given.interruptions < 10
    lines = [
        f"Save about every {text.duration(given.seconds)}, or {steps}.",
        f"{loss} of the working time{now}.",
        f"This rests on {'only ' if few else ''}{text.count(given.interruptions, 'interruption')} "
        f"in {text.duration(given.working_seconds)} of work"
        f"{', by file times' if cadence.estimated else ''}"
        f"{', so take it as a rough guide' if few else ''}.",
    ]
    if cadence.period and given.save_seconds >= cadence.period:
        lines.append(f"Check --save-time: saves are only {text.duration(cadence.period)} apart.")
    return lines
