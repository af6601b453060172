"""`drift`: the cadence in a line, a small chart, and the events."""

from __future__ import annotations

import math
from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import history, overview
from ckptctl.analysis.cadence import Cadence
from ckptctl.api.drift import Drift, RunDrift
from ckptctl.views import speed_words, words
from ckptctl.views.terminal.audits import show_findings
from ckptctl.views.terminal.screen import Piece, Screen

_BLOCKS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 3


def _chart(screen: Screen, cadence: Cadence) -> None:
    """Stalls run off the top, so that one of them does not flatten all the rest."""
    intervals = cadence.intervals
    if len(intervals) < 3 or not cadence.seconds_per_step:
        return
    stalled = {(stall.phase, stall.after, stall.before) for stall in cadence.stalls}
    values = [
        math.inf if (i.phase, i.after, i.before) in stalled else i.per_step for i in intervals
    ]
    room = min(len(values), screen.width - 16, 64)
    bins = [values[share] for share in overview.shares(len(values), room)]
    heights = [math.inf if math.inf in own else sum(own) / len(own) for own in bins]
    top = max([1.5 * cadence.seconds_per_step, *(h for h in heights if h < math.inf)])
    wide = max(1, min(3, 40 // room))
    length, unit = speed_words.time_unit(cadence.seconds_per_step)
    for row in reversed(range(_HEIGHT)):
        label = (
            speed_words.in_unit(float(f"{top / length:.3g}"), unit)
            if row == _HEIGHT - 1
            else "per step"
            if row
            else "0"
        )
        pieces: list[Piece] = [(f"  {label:>9} │", "dim")]
        for height in heights:
            eighths = round(8 * (min(height / top, 1) * _HEIGHT - row))
            block = (
                "!"
                if height == math.inf and row == _HEIGHT - 1
                else _BLOCKS[max(0, min(8, eighths))]
            )
            pieces.append((block * wide, "bold red" if height == math.inf else "cyan"))
        screen.line(*pieces)
    first, last = str(intervals[0].after), str(intervals[-1].before)
    axis = f"{first} {last:>{max(0, room * wide - len(first) - 1)}}"
    screen.line((f"  {'step':>9}  {axis}{'   ! stall' if stalled else ''}", "dim"))


def _show_run(screen: Screen, run: RunDrift, show_all: bool) -> None:
    cadence = run.cadence
    if cadence.stalls:
        hours = cadence.stalled_seconds / 3600
        screen.line(
            ("! ", "bold yellow"),
            (speed_words.stalls(cadence), "bold"),
            f" That is up to {hours * run.gpus:,.1f} GPU-hours." if run.gpus else "",
            "" if cadence.drift else " No drift.",
        )
    elif cadence.drift:
        screen.line(("! ", "bold yellow"), ("The speed drifted.", "bold"), " No stall.")
    elif cadence.intervals:
        screen.line(
            ("✓ ", "bold green"),
            ("No stall and no drift", "bold"),
            f" in {text.duration(cadence.elapsed_seconds)}.",
        )
    else:
        screen.line((speed_words.no_speed(cadence), "bold"))
    screen.line(f"  {run.path}")
    if steps := [moment.step for moment in cadence.moments]:
        saves = f"{text.count(len(steps), 'save')}, {words.span(steps[0], steps[-1])}."
        screen.item(["  "], f"{saves} {speed_words.pace(cadence)}")
    elif cadence.seconds_per_step:
        screen.item(["  "], speed_words.pace(cadence))
    if source := speed_words.source(cadence):
        screen.item(["  "], source)
    if len(cadence.intervals) > 2:
        screen.line()
        _chart(screen, cadence)
    if events := list(history.of_cadence(run.path, cadence, speed_words.dates)):
        screen.line()
        show_findings(screen, [replace(event, hint="") for event in events], show_all)
    if cadence.skew:
        screen.line()
        screen.item(["  "], speed_words.skew(cadence))


def show(result: Drift, show_all: bool) -> None:
    screen = Screen()
    for number, run in enumerate(result.runs):
        if number:
            screen.line()
        _show_run(screen, run, show_all)
        if result.save_seconds:
            verdict, *grounds = speed_words.advice(run.cadence, run.advice)
            screen.line()
            screen.item(["  "], (verdict, "bold"))
            for line in grounds:
                screen.item(["  "], line)
