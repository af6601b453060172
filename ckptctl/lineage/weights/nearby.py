"""A few lines worth a close look for each child, out of thousands, by short sketches."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import sub
from statistics import fmean
from typing import NamedTuple

from ckptctl.lineage import spelling
from ckptctl.lineage.weights import space
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.samples import Layout
from ckptctl.lineage.weights.space import Axes, Point

_EACH = 3  # lines, by each of three measures
_FIRST_CUT = 48
_COPIES = 4


class _Near(NamedTuple):
    distance: float
    length: float  # of its own path
    line: Line


class _Group:
    """Lines that can be compared with a child on the same axes, each within a ball."""

    def __init__(self, lines: Sequence[Line], axes: Axes) -> None:
        self._lines = lines
        self._paths = [line.sketches(axes) for line in lines]
        self._centres = [tuple(map(fmean, zip(*path, strict=True))) for path in self._paths]
        pairs = zip(self._centres, self._paths, strict=True)
        self._radii = [max(map(math.dist, repeat(centre), path)) for centre, path in pairs]

    def near(self, here: Point) -> Iterator[_Near]:
        least = [*map(sub, map(math.dist, repeat(here), self._centres), self._radii)]
        for n in heapq.nsmallest(_FIRST_CUT, range(len(least)), key=least.__getitem__):
            distance = min(map(math.dist, repeat(here), self._paths[n]))
            yield _Near(distance, self._radii[n], self._lines[n])


class Nearby:
    def __init__(self, lines: Sequence[Line]) -> None:
        # Models apart from runs, whose balls would crowd them out.
        self._kinds: dict[tuple[Layout, bool], list[Line]] = {}
        # Copies count once, or a few backups would crowd out the parent.
        self._copies: dict[tuple[str, ...], list[Line]] = {}
        for line in lines:
            self._copies.setdefault(line.digests, []).append(line)
        for line, *_ in self._copies.values():
            self._kinds.setdefault((line.sample(0).layout, len(line.saves) > 1), []).append(line)
        self._groups: dict[tuple[Layout, bool, Axes], _Group] = {}

    def lines(self, child: Line) -> list[Line]:
        """The nearest runs and models. And since a crowd of siblings may be nearer than the
        parent, the runs that are near for the length of their own path.
        """
        found: list[_Near] = []
        for (layout, is_run), lines in self._kinds.items():
            if axes := space.common(child.sample(0).layout, layout):
                if (key := (layout, is_run, axes)) not in self._groups:
                    self._groups[key] = _Group(lines, axes)
                found += self._groups[key].near(child.sketches(axes)[0])
        others = sorted((one for one in found if one.line is not child), key=lambda n: n.distance)
        runs, models = [n for n in others if n.length], [n for n in others if not n.length]
        for_length = sorted(runs, key=lambda one: one.distance / one.length)
        best = (*runs[:_EACH], *for_length[:_EACH], *models[:_EACH])
        return [
            copy
            for line in dict.fromkeys(one.line for one in best)
            for copy in self._closest_copies(line, child)
        ]

    def _closest_copies(self, line: Line, child: Line) -> list[Line]:
        """Those that lie nearest to the child on the disk."""
        copies = (copy for copy in self._copies[line.digests] if copy is not child)
        return heapq.nlargest(
            _COPIES, copies, key=lambda c: spelling.shared_start(c.run, child.run)
        )
