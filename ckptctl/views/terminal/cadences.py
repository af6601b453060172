"""`drift`: the cadence in a line, a small chart, and the events."""

from __future__ import annotations

import math
from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import history
from ckptctl.analysis.cadence import Cadence
from ckptctl.api.listing import Drift, RunDrift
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
    bins = [values[n * len(values) // room : (n + 1) * len(values) // room] for n in range(room)]
    heights = [math.inf if math.inf in own else sum(own) / len(own) for own in bins]
    top = max([1.5 * cadence.seconds_per_step, *(h for h in heights if h < math.inf)])
    wide = max(1, min(3, 40 // room))
    for row in reversed(range(_HEIGHT)):
        label = f"{top:.3g}" if row == _HEIGHT - 1 else "s/step" if row else "0"
        pieces: list[Piece] = [(f"  {label:>8} │", "dim")]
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
    screen.line((f"  {'step':>8}  {axis}{'   ! stall' if stalled else ''}", "dim"))


def _show_run(screen: Screen, run: RunDrift, show_all: bool) -> None:
    cadence = run.cadence
    if cadence.stalls:
        share = 100 * cadence.stalled_seconds / cadence.elapsed_seconds
        stalls = text.count(len(cadence.stalls), "stall")
        hours = cadence.stalled_seconds / 3600
        cost = f", up to {hours * run.gpus:,.1f} GPU-hours" if run.gpus else ""
        screen.line(
            ("! ", "bold yellow"),
            (
                f"{stalls} took {text.duration(cadence.stalled_seconds)}",
                "bold",
            ),
            f" of {text.duration(cadence.elapsed_seconds)} ({share:.0f}%){cost}.",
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
        screen.line(("Speed is unknown", "bold"), ": there are no steps with usable times.")
    screen.line(f"  {run.path}")
    facts = []
    if steps := [moment.step for moment in cadence.moments]:
        facts.append(f"{text.count(len(steps), 'save')} from step {steps[0]} to {steps[-1]}")
    if len(steps) > 1:
        every = cadence.step_interval
        facts.append(
            f"every {text.count(every, 'step').replace(',', '')}" if every else "on no fixed grid"
        )
    if cadence.seconds_per_step:
        source = " (estimated from file times)" if cadence.estimated else ""
        facts.append(f"{cadence.seconds_per_step:.4g} s per step{source}")
    screen.line("  " + ", ".join(facts))
    if len(cadence.intervals) > 2:
        screen.line()
        _chart(screen, cadence)
    if events := list(history.of_cadence(run.path, cadence)):
        screen.line()
        show_findings(screen, [replace(event, hint="") for event in events], show_all)
    if cadence.skew:
        screen.line()
        slow = cadence.slow
        if slow:
            behind = text.duration(slow[0].median_seconds)
            ranks = text.writers(skew.rank for skew in slow)
            screen.item(["  Skew: "], f"{ranks} usually finished up to {behind} after the rest.")
        else:
            worst = text.duration(max(skew.max_seconds for skew in cadence.skew))
            screen.item(["  Skew: "], f"no rank is usually slow; the longest lag was {worst}.")


def show(result: Drift, show_all: bool) -> None:
    screen = Screen()
    for number, run in enumerate(result.runs):
        if number:
            screen.line()
        _show_run(screen, run, show_all)
