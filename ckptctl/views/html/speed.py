"""The chart of time per step, as the positions that `templates/speed.html` draws.

The axis is linear and fits the ordinary intervals, and stalls run off its top with a label. A
logarithmic axis that held a stall of 140 intervals would flatten a drift of 10% to nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import pace
from ckptctl.analysis.cadence import Cadence
from ckptctl.views import speed_words

_WIDTHS = {"wide": 960, "narrow": 380}  # two drawings, since scaled text is unreadable
_MOST_POINTS = 300
_MOST_MARKS = 150
_LANES, _LANE, LETTER = 3, 17, 7.3  # rows of labels above the plot; pixels
_HEIGHT, _RIGHT = 145, 22  # of the plot, and the margin beside it
_ON_THE_LINE = ("off-cadence", "gap")  # labelled below it; the others above the plot


class _Event(NamedTuple):
    kind: str
    x: float
    label: str
    brief: str  # the label on a narrow window
    tip: str
    weight: float = math.inf  # the heaviest get a label when there is no room for all
    start: float = 0.0  # of a drift


@dataclass
class _Plot:
    """Stretches lie end to end, so a step that was trained twice has two places."""

    lines: list[list[tuple[float, float]]] = field(default_factory=list)
    stretches: list[tuple[int, int, float]] = field(default_factory=list)  # first, last, shift
    events: list[_Event] = field(default_factory=list)
    length: float = 0.0


class Tick(NamedTuple):
    at: float
    label: str


class Mark(NamedTuple):
    kind: str
    start: float  # of a drift
    x: float
    tip: str


class Label(NamedTuple):
    kind: str
    words: str
    x: float
    y: float
    leader: tuple[float, float, float] | None  # x, and the two ends of a line to its mark


class Drawing(NamedTuple):
    """In pixels from the plot's top left corner."""

    box: tuple[float, float, float, float]  # with the margins: left, top, width, height
    width: float
    height: float
    usual: float
    steps: Sequence[Tick]
    speeds: Sequence[Tick]
    lines: Sequence[Sequence[tuple[float, float]]]
    marks: Sequence[Mark]
    labels: Sequence[Label]


class Charts(NamedTuple):
    drawings: dict[str, Drawing]
    usual: str
    kinds: Sequence[str]  # for the legend
    unlabelled: bool


def _events(beat: pace.Beat, shift: float, usual: float) -> Iterator[_Event]:
    step, span = beat.moment.step, beat.interval
    x = step + shift
    if span and beat.stall_seconds:
        lost = text.duration(beat.stall_seconds)
        times = span.per_step / usual
        tip = f"Stall: steps {span.after} to {step} took {lost} more, {times:,.1f}× the usual time"
        yield _Event("stall", x, f"stall {lost} at {step}", lost, tip, beat.stall_seconds)
    if move := beat.drift:
        label = f"drift {move.percent:+.0f}%"
        tip = f"Drift: {move.percent:+.0f}% from step {move.from_step} to {step}"
        yield _Event("drift", x, label, label, tip, start=move.from_step + shift)
    if beat.off_cadence:
        tip = f"Off-cadence save at step {(own := beat.off_step)}"
        yield _Event("off-cadence", x, f"off-cadence {own}", str(own), tip, 1)
    if beat.missing:
        tip = f"Gap: {text.count(beat.missing, 'save')} missing before step {step}"
        yield _Event("gap", x, f"gap before {step}", "gap", tip, 0.5)


def _lay_out(cadence: Cadence, usual: float) -> _Plot:
    plot = _Plot()
    stretches = pace.drawn(cadence)
    trained = sum(own[-1].moment.step - own[0].moment.step for own in stretches)
    pause = trained * min(0.04, 0.3 / len(stretches))
    each = math.ceil(len(cadence.intervals) / _MOST_POINTS)
    for number, beats in enumerate(stretches):
        first, last = beats[0].moment, beats[-1].moment
        if number:
            again = first.phase == stretches[number - 1][0].moment.phase
            label = f"back to {first.step}" if again else "new phase"
            plot.events.append(_Event("restart", plot.length + pause / 2, label, label, label, 2))
            plot.length += pause
        shift = plot.length - first.step
        plot.stretches.append((first.step, last.step, shift))
        plot.length += last.step - first.step
        plot.events += [event for beat in beats for event in _events(beat, shift, usual)]
        steady = [beat.interval for beat in beats if beat.interval and not beat.stall_seconds]
        groups = [steady[n : n + each] for n in range(0, len(steady), each)]
        points = [(own[-1].before + shift, fmean(i.per_step for i in own)) for own in groups]
        if points:
            plot.lines.append([(steady[0].after + shift, points[0][1]), *points])
    return plot


def round_up(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is at least this."""
    power: float = 10 ** math.floor(math.log10(least))
    return next(n * power for n in (1, 2, 5, 10) if n * power >= least)


def _step_ticks(plot: _Plot, scale: float) -> list[Tick]:
    room = max(len(str(last)) for _, last, _ in plot.stretches) * LETTER + 22
    every = int(round_up(max(1.0, room / scale)))
    ticks: list[Tick] = []
    for first, last, shift in plot.stretches:
        for step in range(-(-first // every) * every, last + 1, every) or [first]:
            if not ticks or (step + shift) * scale - ticks[-1].at >= room:
                ticks.append(Tick((step + shift) * scale, str(step)))
    return ticks


def _labels(
    events: Sequence[_Event], scale: float, left: float, right: float, usual: float
) -> list[Label]:
    """Each takes the nearest lane with room for it. One that finds none is left out."""
    lanes_below = max(1, min(_LANES, int(_HEIGHT - usual - 8) // _LANE))
    taken: dict[tuple[bool, int], list[tuple[float, float]]] = {}
    labels = []
    for event in events:
        x = scale * ((event.start + event.x) / 2 if event.kind == "drift" else event.x)
        width, below = len(event.label) * LETTER, event.kind in _ON_THE_LINE
        start = max(0 if below else left, min(x - width / 2, right - width))
        for lane in range(lanes_below if below else _LANES):
            spans = taken.setdefault((below, lane), [])
            if all(start > b + 8 or start + width < a - 8 for a, b in spans):
                spans.append((start, start + width))
                y = usual + 21 + lane * _LANE if below else -11 - lane * _LANE
                leader = (x, y - 11, usual + 6) if below else (x, y + 3, -6)
                middle = start + width / 2
                labels.append(Label(event.kind, event.label, middle, y, leader if lane else None))
                break
    return labels


def _drawing(plot: _Plot, usual: float, full_width: int) -> Drawing:
    highest = max([1.3 * usual, *(1.08 * y for line in plot.lines for _, y in line)])
    length, unit = speed_words.time_unit(usual)
    every = round_up(highest / length / 4)
    top = math.ceil(highest / length / every)

    def y(rate: float) -> float:
        return _HEIGHT * (1 - rate / (top * every * length))

    speeds = [
        Tick(y(n * every * length), speed_words.in_unit(n * every, unit)) for n in range(top + 1)
    ]
    left = -10 - math.ceil(max(len(tick.label) for tick in speeds) * LETTER)
    width = full_width + left - _RIGHT
    scale = width / plot.length
    events = sorted(plot.events, key=lambda event: -event.weight)[:_MOST_MARKS]
    if full_width == _WIDTHS["narrow"]:
        events = [event._replace(label=event.brief) for event in events]
    labels = _labels(events, scale, left, width + _RIGHT, y(usual))
    head = min([-10, *(label.y - 16 for label in labels)])
    return Drawing(
        box=(left, head, full_width, _HEIGHT + 24 - head),
        width=width,
        height=_HEIGHT,
        usual=y(usual),
        steps=_step_ticks(plot, scale),
        speeds=speeds,
        lines=[[(x * scale, y(rate)) for x, rate in line] for line in plot.lines],
        # The heaviest are drawn last, and so on top.
        marks=[Mark(e.kind, e.start * scale, e.x * scale, e.tip) for e in reversed(events)],
        labels=labels,
    )


def draw(cadence: Cadence) -> Charts | None:
    usual = cadence.seconds_per_step
    if not usual or len(cadence.intervals) < 2:
        return None
    plot = _lay_out(cadence, usual)
    drawings = {name: _drawing(plot, usual, width) for name, width in _WIDTHS.items()}
    return Charts(
        drawings,
        speed_words.per_step(usual),
        sorted({event.kind for event in plot.events} - {"restart"}, reverse=True),
        any(len(drawn.labels) < len(plot.events) for drawn in drawings.values()),
    )
