"""`similar` evidence: the save that a full fine-tune most likely began from. Always a guess.

The nearest save is often the wrong one: a sibling's, a twin's, or the neighbour of one that was
deleted. So it must also fit how both runs move. docs/evidence.md gives each threshold's reason.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple, get_args

from ckptctl.lineage.graph import Edge
from ckptctl.lineage.weights import space
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.samples import Precision, angle, cosine, rounded
from ckptctl.lineage.weights.space import Point

_FARTHEST = 0.25  # of the weights' own size. Two runs of one seed are farther apart
_CLEAR = 3.0  # a margin that needs no other support
_CLEAR_BY_A_GAP = 6.0  # beside a save that was never sampled
_THIN = 1.3
_TRAVEL = 1.0
_RIVAL = 2.0
_GENERATIONS = 8
_SHORTEST, _LONGEST = 0.4, 6.0  # the way to the child's first save, over that to its second
_ONWARD = 0.25  # cosines, as are the next four
_PARALLEL = 0.8
_SAME_START = 0.3
_BETWEEN = 0.45
_BEFORE, _AFTER = -0.15, -0.35
_OFF_THE_SAVE = 0.15  # of the way to the next save
_MOST_MARGIN = 999.0


class Fit(NamedTuple):
    parent: Line
    distance: float  # over the size of the child's weights
    nearest: int
    doubt: str = ""  # why it is no answer
    positions: Sequence[int] = ()
    margin: float | None = None
    onward: float | None = None


def _minus(a: Point, b: Point) -> list[float]:
    return [*map(float.__sub__, a, b)]


class _Scene:
    """A child's first save, beside the path of a possible parent."""

    def __init__(self, child: Line, parent: Line, axes: space.Axes) -> None:
        self.child, self.parent, self.axes = child, parent, axes
        self.here = space.point(child.sample(0), axes)
        self.path = [space.point(one.sample, axes) for one in parent.saves]
        self.far = [math.dist(self.here, point) for point in self.path]
        self.nearest = self.far.index(min(self.far))
        self.distance = self.far[self.nearest]
        later = (one for one in child.saves[1:] if one.entry.step != child.step(0))
        later = (one for one in later if one.sample.raw != child.sample(0).raw)
        self.second = next((one for one in later if space.has(one.sample, axes)), None)

    def lean(self, at: int, toward: int) -> tuple[float, float]:
        """Seen from one save: the cosine between the child and another, and the part of the way."""
        gap = math.dist(self.path[at], self.path[toward])
        leaning = angle(self.far[at], gap, self.far[toward])
        return leaning, leaning * self.far[at] / gap if gap else 0.0

    def possible(self) -> range:
        """The nearest save, and those from which a little drift toward it explains as much."""
        low = high = self.nearest
        while low and self.lean(low - 1, self.nearest)[0] < _SAME_START:
            low -= 1
        while high + 1 < len(self.path) and self.lean(high + 1, self.nearest)[0] < _SAME_START:
            high += 1
        return range(low, high + 1)

    def margin(self, besides: Sequence[int]) -> float | None:
        own = self.path[self.nearest]
        others = [d for n, d in enumerate(self.far) if n not in besides and self.path[n] != own]
        return min(min(others) / (self.distance or 1e-30), _MOST_MARGIN) if others else None

    def missing_before(self, position: int) -> bool:
        """Whether the steps show that a save just before this one was never sampled."""
        steps = [one.entry.step for one in self.parent.saves]
        if position >= len(steps) or (step := steps[position]) is None:
            return False
        rises = [b - a for a, b in pairwise(n for n in steps if n is not None) if a < b]
        rise = step - (steps[position - 1] or 0 if position else 0)
        return rise > 1.5 * median_low(rises) if rises else True

    def off_the_path(self, span: range) -> str:
        """Where the child points, if that is to no sampled save."""
        last, name = len(self.path) - 1, self._name
        for at, toward in ((span[0], span[0] - 1), (span[-1], span[-1] + 1)):
            if 0 <= toward <= last:
                leaning, part = self.lean(at, toward)
                if leaning > _BETWEEN and part > _OFF_THE_SAVE:
                    return f"lies between {name(min(at, toward))} and {name(max(at, toward))}"
        if last and span[0] == 0 and self.lean(0, last)[0] < _BEFORE:
            return f"lies before {name(0)}"
        if last and span[0] == last:
            leaning, part = self.lean(last, last - 1)
            if leaning < _AFTER and part < -_OFF_THE_SAVE:
                return f"lies beyond {name(last)}"
        return ""

    def froze_others(self) -> bool:
        """What the child never changes is its parent's, or a cast of that."""
        if self.second is None:
            return False
        for axis in self.axes:
            ours, later, theirs = (
                space.raw(sample, *axis)
                for sample in (
                    self.child.sample(0),
                    self.second.sample,
                    self.parent.sample(self.nearest),
                )
            )
            if (
                ours == later
                and ours not in (rounded(theirs, kind) for kind in get_args(Precision))
                and self.child.sample(0).precision == "float32"
            ):
                return True
        return False

    def _name(self, position: int) -> str:
        step = self.parent.step(position)
        return "the final model" if step is None else f"step {step}"

    def motion(self) -> tuple[float, str] | None:
        """How straight the child moves away from the nearest save, and any doubt of that start."""
        if self.second is None:
            return None
        there, start = space.point(self.second.sample, self.axes), self.path[self.nearest]
        stride = math.dist(self.here, there)
        first, second = self.child.step(0), self.second.entry.step
        if not stride or first is None:
            return None
        onward = -angle(self.distance, stride, math.dist(there, start))
        # In strides. A noisy walk covers the root of that, and a decaying rate more than all.
        strides = max(first, 1) / (second - first) if second else 1.0
        least, most = _SHORTEST * min(strides, strides**0.5), _LONGEST * max(strides, 1) ** 1.5
        if not least <= self.distance / stride <= (most if second else math.inf):
            return onward, "moves at a pace that does not fit a start there"
        if self.path[1:]:
            ours, theirs = _minus(there, self.here), _minus(self.path[1], self.path[0])
            if cosine(ours, theirs) > _PARALLEL:
                return onward, "moves alongside it, as a sibling does"
        return onward, ""


def fit(child: Line, parent: Line) -> Fit | None:
    """None for strangers."""
    axes = space.common(child.sample(0).layout, parent.sample(0).layout)
    if not all(space.has(one.sample, axes) for one in parent.saves):
        return None
    scene = _Scene(child, parent, axes)
    if not (alike := space.alike(child.sample(0), parent.sample(scene.nearest))):
        return None
    if alike != axes:
        scene = _Scene(child, parent, alike)
    span, nearest = scene.possible(), scene.nearest
    onward, astray = scene.motion() or (None, "")
    distance = scene.distance / math.hypot(*scene.here)
    found = Fit(parent, distance, nearest, "", span, scene.margin([nearest]), onward)
    if distance > _FARTHEST:
        doubt = "is too far from it: perhaps one seed, trained twice"
    elif parent.starts_untrained and span[0] == 0:
        doubt = "may only share its starting point"
    elif scene.froze_others():
        doubt = "has frozen layers that are not that save's"
    else:
        doubt = astray
    between = scene.off_the_path(span) if distance <= _FARTHEST else ""
    return found._replace(doubt=between or doubt or _unsupported(scene, found))


def _unsupported(scene: _Scene, found: Fit) -> str:
    span, count, margin = found.positions, len(scene.path), found.margin or 0.0
    onward = found.onward
    if count == 1:
        if onward is None:
            return "has one save, so nothing shows which came first"
        return "" if onward >= _ONWARD else "does not move away from it"
    if len(span) > max(3, count // 2):
        return "is about as far from many of its saves"
    if any(map(scene.missing_before, range(span[0], span[-1] + 2))):
        return "" if margin >= _CLEAR_BY_A_GAP else "may come from a save that was never sampled"
    if margin >= _CLEAR and (onward or 0.0) > _BEFORE:
        return ""
    # A sibling that has hardly moved is as near as the parent that both came from.
    if span[0] == 0 or math.dist(scene.path[0], scene.path[span[0]]) < _TRAVEL * scene.distance:
        return "may only share its parent"
    if onward is not None:
        return "" if onward >= _ONWARD else "does not move away from it"
    inside = abs(scene.lean(span[0], span[0] - 1)[1]) < _OFF_THE_SAVE
    clear = inside and (scene.margin(span) or 0.0) >= _THIN
    return "" if clear else "is not clearly nearer to one save"


def _best(fits: Sequence[Fit]) -> list[Fit]:
    """Several only among copies of one run. A child moves straightest away from its parent."""
    good = [one for one in fits if not one.doubt]
    best = min(good, key=lambda one: (-(one.onward or 0.0), one.distance), default=None)
    return [one for one in good if best and one.distance == best.distance]


class Guess(NamedTuple):
    edges: list[Edge]
    doubt: str = ""  # why there is none


def choose(fits: Mapping[Line, Sequence[Fit]], proven: Iterable[Edge]) -> dict[Line, Guess]:
    """For each child that has relatives."""
    parents = {child.run: best[0].parent.run for child, own in fits.items() if (best := _best(own))}
    parents |= {edge.child: edge.parent for edge in proven}

    def descends(run: str, ancestor: str) -> bool:
        for _ in range(_GENERATIONS):
            run = parents.get(run, run)
            if run == ancestor:
                return True
        return False

    def among_rivals(one: Fit, own: Sequence[Fit]) -> Fit:
        """One save has no path to tell it from a sibling: what else is near must come from it."""
        near = (other.parent.run for other in own if other.distance < _RIVAL * one.distance)
        others = (run for run in near if run != one.parent.run)
        if one.doubt or one.parent.saves[1:] or all(descends(r, one.parent.run) for r in others):
            return one
        return one._replace(doubt="other relatives are about as near")

    found = {}
    for child, own in fits.items():
        if own := [among_rivals(one, own) for one in own]:
            # Not the nearest, which is often a sibling: the one with the longest record.
            likely = min(own, key=lambda one: (-len(one.parent.saves), one.distance))
            edges = [_edge(child, one) for one in _best(own)]
            doubt = f"is related to {likely.parent.run}, but {likely.doubt}"
            found[child] = Guess(edges, "" if edges else doubt)
    return found


def _edge(child: Line, one: Fit) -> Edge:
    note = f"the nearest save: the weights differ by {one.distance:.1%}"
    if len(one.parent.saves) == 1:
        note = f"the child moves away from these weights, and differs by {one.distance:.1%}"
    margin = one.margin and round(one.margin, 2)
    return one.parent.edge(
        child, one.positions, "similar", note, likeliest=one.nearest, margin=margin
    )
