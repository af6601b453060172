"""The chart of a metric over the steps, as the positions that `templates/metric.html` draws.

Across, positions are shares of the width, so one drawing fits every window. The axis fits the
values of a sane job, and those of a ruined one run off its edge.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low
from typing import NamedTuple

from ckptctl import text
from ckptctl.model import Run
from ckptctl.scores import Curve, Scores
from ckptctl.views import words
from ckptctl.views.html.speed import LETTER, Tick, round_up

HEIGHT, WIDTH = 160, 1000  # of the plot: pixels, and the units of its lines
_COLUMNS, _MARK_COLUMNS, _UNDONE_COLUMNS, _MOST_UNDONE = 160, 40, 40, 8
_NARROW = 220  # pixels of plot on a phone
_HUGE = 1e300  # beyond it, differences overflow
_KINDS = ("best", "diverged", "kept", "goes")  # the first hides the others where they crowd


class Mark(NamedTuple):
    kind: str
    percent: float
    y: float
    tip: str


class Band(NamedTuple):
    percent: float
    width: float


@dataclass(frozen=True)
class Chart:
    name: str
    verdict: str
    notes: Sequence[str]
    margin: int  # for the labels of `values`
    values: Sequence[Tick]
    steps: Sequence[Tick]  # at a percentage
    narrow_every: int  # a phone shows only every so many of them
    logarithmic: bool
    line: str
    undone: str  # what a restart trained again
    nan: Sequence[Band]
    beyond: Sequence[Mark]  # where the line leaves the plot
    extreme: str
    marks: Sequence[Mark]
    kinds: Sequence[str]
    crowded: bool


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.4g}"


def _sane(values: Sequence[float], higher: bool) -> list[float]:
    """Less a few spikes, or a stretch that is a thousand times what the job began with."""
    sizes = [abs(value) for value in values if value] or [0.0]
    start = max(sizes[0], median_low(sizes[: max(1, len(sizes) // 10)]))
    wild = [abs(v) for v in values if abs(v) > 3 * start and not (higher and v > 0)]
    if wild and (len(wild) <= 0.05 * len(values) or max(wild) > 1000 * start):
        return [v for v in values if abs(v) <= 3 * start or (higher and v > 0)]
    return [*values]


class _Scale:
    def __init__(self, values: Sequence[float]) -> None:
        low, high = min(values, default=0.0), max(values, default=1.0)
        self.logarithmic = low > 0 and high > 30 * low
        if self.logarithmic:
            self.low, self.high = math.log10(low) - 0.05, math.log10(high) + 0.05
            first, last = math.ceil(self.low), math.floor(self.high)
            ticks = [10.0**n for n in range(first, last + 1, max(1, -((first - last) // 4)))]
            if last - first < 2:
                ticks = [m * 10.0**n for n in range(first - 1, last + 1) for m in (1, 3)]
            labels = [f"{tick:g}" for tick in ticks]
        else:
            pad = 0.06 * max(high - low, 1e-5 * abs(high), 1e-30) if high > low else 0
            pad = pad or 0.1 * abs(high) if abs(high) > 1e-30 else pad or 1.0
            self.low, self.high = low - pad, high + pad
            every = round_up((self.high - self.low) / 5)
            first, last = math.ceil(self.low / every), math.floor(self.high / every)
            ticks = [n * every for n in range(first, last + 1)]
            labels = [f"{tick:.8g}" for tick in ticks]
        pairs = zip(ticks, labels, strict=True)
        self.ticks = [Tick(self.y(tick), label) for tick, label in pairs if not self.side(tick)]

    def _share(self, value: float) -> float:
        if self.logarithmic:
            value = math.log10(value) if value > 0 else -math.inf
        return (value - self.low) / (self.high - self.low)

    def side(self, value: float) -> int:
        """1 above the plot, -1 below it, and 0 in it."""
        share = self._share(value)
        return (share > 1) - (share < 0)

    def y(self, value: float) -> float:
        return HEIGHT * (1 - min(1.0, max(0.0, self._share(value))))


@dataclass(frozen=True)
class _Frame:
    first: int
    last: int
    scale: _Scale

    def share(self, step: float) -> float:
        return (step - self.first) / (self.last - self.first) if self.last > self.first else 0.5

    def column(self, step: int, columns: int) -> int:
        return int(self.share(step) * columns)

    def path(self, curve: Curve, columns: int) -> str:
        """Each column's lowest and highest. The line breaks at a column with only NaN."""
        parts, pen = [], "M"
        for _, group in groupby(curve, lambda point: self.column(point[0], columns)):
            own = [point for point in group if not math.isnan(point[1])]
            ends = {pick(own, key=lambda point: point[1]) for pick in (min, max) if own}
            for step, value in sorted(ends):
                at = f"{WIDTH * self.share(step):.0f} {self.scale.y(value):.0f}"
                parts.append(f"M{at} {at}" if pen == "M" else f" {at}")  # a lone point is a dot
                pen = ""
            pen = pen if own else "M"
        return "".join(parts)

    def nan(self, curve: Curve) -> Iterator[Band]:
        """From halfway to the value before, to halfway to the one after."""
        bands: list[list[float]] = []
        for n in (n for n, (_, value) in enumerate(curve) if math.isnan(value)):
            around = curve[max(0, n - 1)][0], curve[min(n + 1, len(curve) - 1)][0]
            start, end = (100 * self.share((curve[n][0] + step) / 2) for step in around)
            if bands and start - bands[-1][1] < 1:
                bands[-1][1] = end
            else:
                bands.append([start, end])
        return (Band(min(start, 99.5), max(0.5, end - start)) for start, end in bands)

    def steps(self) -> list[Tick]:
        every = int(round_up(max(1.0, (self.last - self.first) / (8 if self.last < 1e9 else 3))))
        steps = range(-(-self.first // every) * every, self.last + 1, every)
        return [Tick(100 * self.share(step), str(step)) for step in steps or [self.first]]


def _surviving(curves: Sequence[Curve]) -> tuple[list[tuple[int, float]], list[Curve]]:
    """The line that the last attempt continues, and the ends that restarts cut off it."""
    line, undone = list[tuple[int, float]](), list[Curve]()
    for curve in filter(None, curves):
        kept = next((n + 1 for n in reversed(range(len(line))) if line[n][0] < curve[0][0]), 0)
        undone += [line[max(0, kept - 1) :]] if line[kept:] else []
        line[kept:] = curve
    return line, undone[-_MOST_UNDONE:]


def draw(
    run: Run, scores: Scores, higher: bool, best: Sequence[int], going: Collection[int]
) -> Chart | None:
    """`best`, winner first, and `going`, which a prune would remove, are positions in the run."""
    saves = [(n, c.step, c) for n, c in enumerate(run.checkpoints) if not c.gone]
    saves = [(n, step, c) for n, step, c in saves if step is not None]
    scored = [(c.step or 0, v) for _, _, c in saves if (v := scores.of(c)) is not None]
    line, undone = _surviving(scores.curves or [sorted(scored)])
    if not line:
        return None
    steps = [step for curve in (line, *undone) for step, _ in curve]
    steps += [step or 0 for _, step, _ in saves]
    values = [value for curve in (line, *undone, scored) for _, value in curve]
    scale = _Scale(_sane([value for value in values if abs(value) < _HUGE], higher))
    frame = _Frame(min(steps), max(steps), scale)

    marks: dict[int, Mark] = {}
    every = []
    for n, step, c in saves:
        value = scores.of(c)
        kind = "best" if n in best else "goes" if n in going else "kept"
        kind = "diverged" if c.diverged else kind
        y = HEIGHT + 9.0 if value is None or math.isnan(value) else scale.y(value)
        said = "no value" if value is None else _number(value)
        fate = ", a prune would remove it" if n in going else "" if kind == "kept" else f", {kind}"
        tip = f"step {step}: {said}{', diverged' if c.diverged and n in going else ''}{fate}"
        every.append((n in best[:1], Mark(kind, 100 * frame.share(step or 0), y, tip)))
    every.sort(key=lambda own: (not own[0], _KINDS.index(own[1].kind)))
    for _, mark in every:
        marks.setdefault(int(mark.percent * (_MARK_COLUMNS / 100 if every[50:] else 1)), mark)

    outside = [(step, v) for step, v in line if not math.isnan(v) and scale.side(v)]
    beyond = {
        frame.column(step, 20): Mark(
            "above" if scale.side(v) > 0 else "below",
            100 * frame.share(step),
            -9 if scale.side(v) > 0 else HEIGHT - 6,
            f"step {step}: {_number(v)}",
        )
        for step, v in sorted(outside, key=lambda point: abs(point[1]))
    }
    verdict = ""
    if best and (value := scores.of(winner := run.checkpoints[best[0]])) is not None:
        where = words.checkpoint(winner.step, winner.saves[0].path)
        verdict = f"Best: {where}, with the {'highest' if higher else 'lowest'}, {_number(value)}."
        verdict += " A prune by these rules would remove it." if best[0] in going else ""
    if diverged := [step for _, step, c in saves if c.diverged and not c.abandoned]:
        verdict = f"{verdict} The weights are NaN at {text.steps(diverged)}.".strip()
    return Chart(
        name=scores.name,
        verdict=verdict,
        notes=scores.notes,
        margin=math.ceil(max((len(tick.label) for tick in scale.ticks), default=0) * LETTER) + 14,
        values=scale.ticks,
        steps=(ticks := frame.steps()),
        narrow_every=math.ceil(len(ticks) * (len(str(frame.last)) * LETTER + 12) / _NARROW),
        logarithmic=scale.logarithmic,
        line=frame.path(line, _COLUMNS),
        undone="".join(frame.path(curve, _UNDONE_COLUMNS) for curve in undone),
        nan=[*frame.nan(line)],
        beyond=[*beyond.values()],
        extreme=_number(
            max((v for _, v in outside if math.isfinite(v)), key=abs, default=math.inf)
        ),
        marks=[*reversed(marks.values())],
        kinds=[kind for kind in _KINDS if any(mark.kind == kind for mark in marks.values())],
        crowded=len(marks) < len({step for _, step, _ in saves}),
    )
