"""The geometry of a child's first saves beside the path of a possible parent."""

from __future__ import annotations

import math
from functools import cached_property

from ckptctl.lineage.weights import space
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.samples import angle
from ckptctl.lineage.weights.space import Axes, Point

_MOST_MARGIN = 999.0


class Scene:
    """Positions are those of the parent's saves."""

    def __init__(self, child: Line, parent: Line, axes: Axes) -> None:
        self.child, self.parent, self.axes = child, parent, axes
        self.here = space.point(child.sample(0), axes)
        self.last = len(parent.saves) - 1
        self._far: dict[int, float] = {}
        # The sketches give a save to begin at. Down from there is the nearest.
        here = child.sketches(axes)[0]
        rough = [math.dist(here, sketch) for sketch in parent.sketches(axes)]
        self.nearest, best = -1, rough.index(min(rough))
        while best != self.nearest:
            self.nearest = best
            best = min(range(max(best - 1, 0), min(best + 1, self.last) + 1), key=self.far)
        self.distance = self.far(self.nearest)

    def at(self, position: int) -> Point:
        return space.point(self.parent.sample(position), self.axes)

    def far(self, position: int) -> float:
        if position not in self._far:
            self._far[position] = math.dist(self.here, self.at(position))
        return self._far[position]

    def gap(self, a: int, b: int) -> float:
        return math.dist(self.at(a), self.at(b))

    def lean(self, at: int, toward: int) -> tuple[float, float]:
        """Seen from one save: the cosine between the child and another, and the part of the way."""
        gap = self.gap(at, toward)
        leaning = angle(self.far(at), gap, self.far(toward))
        return leaning, leaning * self.far(at) / gap if gap else 0.0

    def margin(self, besides: range) -> float | None:
        """The distance to the nearest other save, over the least."""
        sides = range(besides.start - 1, -1, -1), range(besides.stop, self.last + 1)
        # A second file of the same save is no other.
        around = (next((n for n in side if self.far(n) != self.distance), None) for side in sides)
        others = [self.far(n) for n in around if n is not None]
        return min(min(others) / (self.distance or 1e-30), _MOST_MARGIN) if others else None

    def slowing(self, position: int) -> float:
        """The parent's stride to this save, over the one before. 1 where that is not known."""
        before = self.gap(position - 2, position - 1) if position > 1 else 0.0
        return self.gap(position - 1, position) / before if before else 1.0

    @cached_property
    def there(self) -> Point | None:
        """The child's next save."""
        second = self.child.second
        return None if second is None else space.point(self.child.sample(second), self.axes)

    @cached_property
    def stride(self) -> float:
        return math.dist(self.here, self.there) if self.there else 0.0

    @cached_property
    def onward(self) -> float | None:
        """The cosine between the way to the child's first save and the way on to its next."""
        if not (self.there and self.stride):
            return None
        return -angle(self.distance, self.stride, math.dist(self.there, self.at(self.nearest)))

    def alongside(self, position: int) -> float:
        """The cosine between the child's first stride, and the parent's from this save."""
        if not (self.there and self.stride and position < self.last):
            return 0.0
        a, b = self.at(position), self.at(position + 1)
        across = self.far(position + 1) ** 2 + math.dist(self.there, a) ** 2
        along = self.far(position) ** 2 + math.dist(self.there, b) ** 2
        return (across - along) / (2 * self.stride * (math.dist(a, b) or math.inf))
