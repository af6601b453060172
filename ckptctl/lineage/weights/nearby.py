"""A few lines worth a close look for each child, out of thousands, by short sketches."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import repeat
from operator import truediv

from ckptctl.lineage.weights import space
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.samples import Layout
from ckptctl.lineage.weights.space import Axes, Point

_EACH = 4  # lines, by each of three measures


class _Group:
    """Lines that can be compared with a child on the same axes."""

    def __init__(self, lines: Sequence[Line], axes: Axes) -> None:
        self.axes = axes
        self.lines: list[Line] = []  # one for each of `points`
        self.points: list[Point] = []
        self.lengths: list[float] = []
        self.models = [line for line in lines if len(line.saves) == 1]
        self.model_points = [space.sketch(line.sample(0), axes) for line in self.models]
        for line in (line for line in lines if line.saves[1:]):
            points = [
                space.sketch(one.sample, axes)
                for one in line.saves
                if one.sample.layout is line.sample(0).layout
            ]
            self.lines += [line] * len(points)
            self.points += points
            self.lengths += [math.dist(points[0], points[-1]) or 1e-30] * len(points)


def _least(scores: Sequence[float], lines: Sequence[Line], child: Line) -> list[tuple[float, Line]]:
    found: dict[Line, float] = {}
    count = 4 * _EACH
    while len(found) < _EACH and count < 4 * len(scores) + 4 * _EACH:
        for n in heapq.nsmallest(count, range(len(scores)), key=scores.__getitem__):
            if lines[n] is not child:
                found.setdefault(lines[n], scores[n])
        count *= 8
    return [(score, line) for line, score in found.items()][:_EACH]


class Nearby:
    def __init__(self, lines: Sequence[Line]) -> None:
        self._by_layout: dict[Layout, list[Line]] = {}
        for line in lines:
            self._by_layout.setdefault(line.sample(0).layout, []).append(line)
        self._groups: dict[tuple[Layout, Axes], _Group] = {}

    def lines(self, child: Line) -> list[Line]:
        """The nearest runs and models. And since a crowd of siblings may be nearer than the
        parent, the runs that are near for the length of their own path.
        """
        sample = child.sample(0)
        sketches: dict[Axes, Point] = {}
        ranks: list[list[tuple[float, Line]]] = [[], [], []]
        for layout, lines in self._by_layout.items():
            if not (axes := space.common(sample.layout, layout)):
                continue
            if (layout, axes) not in self._groups:
                self._groups[layout, axes] = _Group(lines, axes)
            if axes not in sketches:
                sketches[axes] = space.sketch(sample, axes)
            group, here = self._groups[layout, axes], repeat(sketches[axes])
            distances = [*map(math.dist, here, group.points)]
            ranks[0] += _least(distances, group.lines, child)
            ranks[1] += _least([*map(truediv, distances, group.lengths)], group.lines, child)
            ranks[2] += _least([*map(math.dist, here, group.model_points)], group.models, child)
        best = (pair for own in ranks for pair in sorted(own, key=lambda pair: pair[0])[:_EACH])
        return [*dict.fromkeys(line for _, line in best)]
