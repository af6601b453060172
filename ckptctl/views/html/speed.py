"""Seconds per step, drawn by pygal as inline SVG that the page's own styles colour.

The axis is linear and fits the ordinary intervals, and stalls run off its top with a label. A
logarithmic axis that held a stall of 140 intervals would flatten a drift of 10% to nothing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pygal
from markupsafe import Markup
from pygal.etree import etree

from ckptctl import text
from ckptctl.analysis import pace
from ckptctl.analysis.cadence import Cadence

_WIDTHS = {"wide": 960, "narrow": 380}  # two drawings, since scaled text is unreadable
_MOST_POINTS = 300
_MOST_MARKS = 150
_LANES, _LANE, _LETTER = 3, 17, 7.3  # rows of labels above the plot; pixels
_DIGITS = re.compile(r"(\.\d)\d+")
_ON_THE_LINE = ("off-cadence", "gap")  # labelled below it; the others above the plot
_GLYPHS = {
    "stall": "m0-5 5.5 9h-11z",
    "off-cadence": "m0-6 6 6-6 6-6-6z",
    "gap": "m-4-4h8v8h-8z",
}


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


class Charts(NamedTuple):
    drawings: dict[str, Markup]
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
        tip = f"Off-cadence save at step {step}"
        yield _Event("off-cadence", x, f"off-cadence {step}", str(step), tip, 1)
    if beat.missing:
        tip = f"Gap: {text.count(beat.missing, 'save')} missing before step {step}"
        yield _Event("gap", x, f"gap before {step}", "gap", tip, 0.5)


def _lay_out(cadence: Cadence, usual: float) -> _Plot:
    plot = _Plot()
    stretches = pace.stretches(cadence)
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


def _round(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is at least this."""
    power: float = 10 ** math.floor(math.log10(least))
    return next(n * power for n in (1, 2, 5, 10) if n * power >= least)


def _step_labels(plot: _Plot, width: int) -> list[dict[str, Any]]:
    digits = max(len(str(last)) for _, last, _ in plot.stretches)
    apart = plot.length * (digits * _LETTER + 22) / (width - 70)
    every = int(_round(max(1.0, apart)))
    labels: list[dict[str, Any]] = []
    for first, last, shift in plot.stretches:
        for step in range(-(-first // every) * every, last + 1, every) or [first]:
            if not labels or step + shift - labels[-1]["value"] >= apart:
                labels.append({"value": step + shift, "label": str(step)})
    return labels


def _place(
    events: Sequence[_Event], at: Sequence[float], left: float, right: float, lanes_below: int
) -> dict[int, tuple[int, float]]:
    """A lane and a left edge for each label that fits."""
    taken: dict[tuple[bool, int], list[tuple[float, float]]] = {}
    placed = {}
    for n, event in enumerate(events):
        width, below = len(event.label) * _LETTER, event.kind in _ON_THE_LINE
        start = max(0 if below else left, min(at[n] - width / 2, right - width))
        for lane in range(lanes_below if below else _LANES):
            spans = taken.setdefault((below, lane), [])
            if all(start > b + 8 or start + width < a - 8 for a, b in spans):
                spans.append((start, start + width))
                placed[n] = lane, start
                break
    return placed


def _annotate(chart: Any, events: Sequence[_Event], usual: float) -> tuple[int, bool]:
    """Mark the events. Returns the lanes used, and whether a label had to be left out."""
    view, node, layer = chart.view, chart.svg.node, chart.nodes["overlay"]
    level = view.y(usual)
    node(layer, "path", class_="usual", d=f"M0 {level:.1f}H{view.width:.1f}")
    at = [view.x((e.start + e.x) / 2 if e.kind == "drift" else e.x) for e in events]
    edges = -chart.margin_box.left, view.width + chart.margin_box.right
    placed = _place(events, at, *edges, max(1, min(_LANES, int(view.height - level - 8) // _LANE)))
    for n, event in reversed(list(enumerate(events))):
        group, x = node(layer, class_=f"event {event.kind}"), at[n]
        node(group, "title").text = event.tip
        if event.kind == "drift":
            start = view.x(event.start)
            width = max(2, view.x(event.x) - start)
            node(group, "rect", x=round(start, 1), width=round(width, 1), height=int(view.height))
        elif event.kind not in _ON_THE_LINE:
            foot = view.height if event.kind == "restart" else level
            node(group, "path", class_="stem", d=f"M{x:.1f} 0V{foot:.1f}")
        if glyph := _GLYPHS.get(event.kind):
            y = 0 if event.kind == "stall" else level
            node(group, "path", class_="glyph", d=f"M{x:.1f} {y:.1f}{glyph}")
    labels = node(layer, class_="labels")
    for n, (lane, start) in sorted(placed.items(), key=lambda item: -item[1][0]):
        event, below = events[n], events[n].kind in _ON_THE_LINE
        y = round(level + 21 + lane * _LANE if below else -11 - lane * _LANE)
        if lane:
            ends = f"{y - 11}V{level + 6:.0f}" if below else f"{y + 3}V-6"
            node(labels, "path", class_="leader", d=f"M{at[n]:.1f} {ends}")
        middle = round(start + len(event.label) * _LETTER / 2, 1)
        node(labels, "text", class_=event.kind, x=middle, y=y).text = event.label
    above = [lane + 1 for n, (lane, _) in placed.items() if events[n].kind not in _ON_THE_LINE]
    return max(above, default=0), len(placed) < len(events)


class _Chart(pygal.XY):  # type: ignore[misc]
    def _plot(self) -> None:
        # pygal has no annotations, and its scales exist only while it draws.
        super()._plot()
        self.annotate(self)


def _svg(plot: _Plot, usual: float, width: int) -> tuple[Markup, bool]:
    rates = sorted(y for line in plot.lines for _, y in line)
    highest = max(1.3 * usual, 1.08 * rates[-1] if rates else 0)
    every = _round(highest / 4)
    top = math.ceil(highest / every)
    head, height = _LANES * _LANE + 10, 230
    chart = _Chart(
        width=width,
        height=height,
        margin=6,
        margin_top=head,
        margin_right=22,
        range=(0, top * every),
        xrange=(0, plot.length),
        show_legend=False,
        show_dots=False,
        show_x_guides=True,
        truncate_label=-1,
        no_prefix=True,
        css=(),
        js=(),
    )
    chart.style = pygal.style.Style(label_font_size=12, major_label_font_size=12)
    chart.x_labels = _step_labels(plot, width)
    chart.y_labels = [{"value": n * every, "label": f"{n * every:g} s"} for n in range(top + 1)]
    points = [point for line in plot.lines for point in (*line, (None, None))]
    chart.add("", points[:-1] or [(0, usual)], allow_interruptions=True)
    events = sorted(plot.events, key=lambda event: -event.weight)[:_MOST_MARKS]
    if width == _WIDTHS["narrow"]:
        events = [event._replace(label=event.brief) for event in events]
    outcome: list[tuple[int, bool]] = []
    chart.annotate = lambda drawn: outcome.append(_annotate(drawn, events, usual))
    drawn = ElementTree.fromstring(etree.tostring(chart.render_tree()))
    lanes, unlabelled = outcome[0]

    # Keep the drawing alone: pygal's script and styles would be repeated for every chart.
    unused = (_LANES - lanes) * _LANE
    root = ElementTree.Element("svg", viewBox=f"0 {unused} {width} {height - unused}", role="img")
    root.set("aria-label", f"Seconds per step, usually {usual:.3g}")
    root.extend(child for child in drawn if child.tag.endswith("}g"))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        if element.get("d"):
            element.set("d", _DIGITS.sub(r"\1", element.get("d", "")))
    return Markup(ElementTree.tostring(root, encoding="unicode")), unlabelled


def draw(cadence: Cadence) -> Charts | None:
    usual = cadence.seconds_per_step
    if not usual or len(cadence.intervals) < 2:
        return None
    plot = _lay_out(cadence, usual)
    drawn = {name: _svg(plot, usual, width) for name, width in _WIDTHS.items()}
    return Charts(
        {name: svg for name, (svg, _) in drawn.items()},
        sorted({event.kind for event in plot.events} - {"restart"}, reverse=True),
        any(unlabelled for _, unlabelled in drawn.values()),
    )
