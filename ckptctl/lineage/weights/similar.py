"""`similar` evidence: the save that a full fine-tune most likely began from. Always a guess.

The nearest save is often the wrong one: a sibling's, a twin's, or the neighbour of one that was
deleted. So it must also fit how both runs move. docs/evidence.md gives each threshold's reason.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, get_args

from ckptctl.lineage.graph import Edge
from ckptctl.lineage.weights import overlap, space
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.samples import Precision, rounded
from ckptctl.lineage.weights.scene import Scene

_FARTHEST = 0.25  # of the weights' own size
_WIDEST = 16  # saves in a range
# Margins: one that needs no other support; the same beside a missing save; the least of all.
_CLEAR, _CLEAR_BY_A_GAP, _THIN = 3.0, 6.0, 1.1
_RIVAL = 2.0  # times the distance
_SHORTEST, _LONGEST = 0.4, 6.0  # the way to the child's first save, over that on to its next
_OFF_THE_SAVE = 0.15  # of the way to another save
_LONE_SAVE = 4  # its step, over that of the child's first save
_SLOWING, _STOPPING = 0.8, 0.5  # a stride, over the one before
_GENERATIONS = 8
# Cosines.
_ONWARD = 0.25
_ALONGSIDE = 0.8
_SAME_START = 0.3
_BETWEEN, _BEFORE, _BEYOND = 0.45, -0.15, -0.2


class Fit(NamedTuple):
    parent: Line
    distance: float  # over the size of the child's weights
    nearest: int
    doubt: str = ""  # why it is no answer
    positions: Sequence[int] = ()
    margin: float | None = None
    onward: float | None = None
    frozen: bool = False


def _possible(scene: Scene) -> range:
    """The nearest save, and those from which a little drift toward it explains as much."""

    def fits(position: int) -> bool:
        near = 0 <= position <= scene.last and abs(position - scene.nearest) <= _WIDEST
        return near and scene.lean(position, scene.nearest)[0] < _SAME_START

    low = high = scene.nearest
    while fits(low - 1):
        low -= 1
    while fits(high + 1):
        high += 1
    return range(low, high + 1)


def _twin(scene: Scene) -> str:
    child, step = scene.child, scene.parent.step(scene.nearest)
    in_step = step is not None and child.step(0) == step and scene.onward is None
    if in_step or not (scene.distance or child.is_model):
        return "may be a copy, or one seed trained twice"
    return ""


def _wrong_pace(scene: Scene) -> str:
    child = scene.child
    if child.second is None or not scene.stride:
        return ""
    first, second = child.step(0) or 1, child.step(child.second)
    # A noisy walk goes as far as the root of its strides. A rate that decays goes farther than all.
    strides = first / max(second - first, 1) if second else 1.0
    least = _SHORTEST * min(strides, strides**0.5)
    most = _LONGEST * max(strides, 1) ** 1.5 if second else math.inf
    fits = least <= scene.distance / scene.stride <= most
    return "" if fits else "moves at a pace that does not fit a start there"


def _off_the_path(scene: Scene, span: range) -> str:
    """Where the child points, if that is to no sampled save."""
    last = scene.last

    def name(position: int) -> str:
        step = scene.parent.step(position)
        return "the final model" if step is None else f"step {step}"

    for at, toward in ((span[0], span[0] - 1), (span[-1], span[-1] + 1)):
        if 0 <= toward <= last:
            leaning, part = scene.lean(at, toward)
            if leaning > _BETWEEN and part > _OFF_THE_SAVE:
                return f"lies between {name(min(at, toward))} and {name(max(at, toward))}"
    if last and span[0] == 0 and scene.lean(0, last)[0] < _BEFORE:
        return f"lies before {name(0)}"
    if last and span[0] == last:
        leaning, part = scene.lean(last, last - 1)
        if leaning < _BEYOND and part < -_OFF_THE_SAVE:
            return f"lies beyond {name(last)}"
    return ""


def _may_have_gone_on(scene: Scene) -> bool:
    """Whether a save after the last, deleted unseen, would look the same as the last.

    A rate that decays to nothing ends on a stride that is suddenly shorter. One that does not decay
    leaves a stride so long that the child's own motion tells.
    """
    end = scene.slowing(scene.last)
    if end < min(_STOPPING, _SLOWING * scene.slowing(scene.last - 1)):
        return False
    return end < _SLOWING or scene.onward is None


def _unsupported(scene: Scene, span: range, margin: float) -> str:
    parent, onward = scene.parent, scene.onward
    away = "" if onward is None or onward >= _ONWARD else "does not move away from it"
    if parent.starts_untrained and span[0] == 0:
        return "may only share its starting point"
    if not scene.last and onward is not None and 0 in scene.child.after_gaps:
        return "its own first saves are gone, and one of them may be the parent"
    if not scene.last and 0 < (parent.step(0) or 0) < _LONE_SAVE * (scene.child.step(0) or 0):
        return "may only share its parent"  # a lone save, of a job that had hardly begun
    if not scene.last:
        return "nothing shows which came first" if onward is None else away
    if len(span) > min(max(3, len(parent.saves) // 2), _WIDEST):
        return "is about as far from many of its saves"
    if not parent.after_gaps.isdisjoint(range(span[0], span[-1] + 2)):
        return "" if margin >= _CLEAR_BY_A_GAP else "may come from a save that was never sampled"
    # No step shows that a later save than the last is gone, so there a margin is not enough.
    least = _ONWARD if span[-1] == scene.last else _BEFORE
    if margin >= _CLEAR and (onward is None or onward > least):
        return ""
    # A sibling that has hardly moved is as near as the parent that both came from.
    if scene.gap(0, span[0]) < scene.distance:
        return "may only share its parent"
    if span[-1] == scene.last and _may_have_gone_on(scene):
        return "may come from a later save that was never sampled"
    if onward is not None:
        return away
    inside = min(map(abs, scene.lean(span[0], max(span[0] - 1, 0)))) < _OFF_THE_SAVE
    clear = inside and (scene.margin(span) or 0.0) >= _THIN
    return "" if clear else "is not clearly nearer to one save"


def _sibling(scene: Scene) -> str:
    child = scene.child
    if max(map(scene.alongside, {0, scene.nearest})) > _ALONGSIDE:
        return "moves alongside it, as a run on the same batches does"
    # In a narrower type a small change is lost, so that nothing shows what is frozen.
    if child.second is None or child.sample(0).precision != "float32":
        return ""
    samples = child.sample(0), child.sample(child.second), scene.parent.sample(scene.nearest)
    for ours, later, theirs in zip(*map(scene.axes.of, samples), strict=True):
        if ours == later and all(ours != rounded(theirs, kind) for kind in get_args(Precision)):
            return "has frozen layers that are not that save's"
    return ""


def _froze_first_save(child: Line, parent: Line) -> bool:
    """It has matrices of the parent's first save, which the parent trained on at once.

    That is no proof: the parent may have begun with them frozen, from the same model as the child.
    """
    ours, theirs = child.sample(0), parent.sample(0)
    if parent.second is None or parent.starts_untrained or child.step(0) == parent.step(0):
        return False
    if all(ours.heads().isdisjoint(theirs.cast(to).heads()) for to in overlap.casts_in(ours)):
        return False
    shared, second = overlap.between(ours, theirs), parent.sample(parent.second)
    return not shared.same and any(overlap.trained(second, theirs, pair) for pair in shared.pairs)


def fit(child: Line, parent: Line) -> Fit | None:
    """None for strangers."""
    axes = space.common(child.sample(0).layout, parent.sample(0).layout)
    scene = Scene(child, parent, axes)
    if not (alike := space.alike(child.sample(0), parent.sample(scene.nearest))):
        return None
    if alike is not axes:
        scene = Scene(child, parent, alike)
    found = Fit(parent, scene.distance / math.hypot(*scene.here), scene.nearest)
    if _froze_first_save(child, parent):
        return found._replace(nearest=0, positions=[0], onward=1.0, frozen=True)
    if found.distance > _FARTHEST:
        return found._replace(doubt="is too far from it: perhaps one seed, trained twice")
    if doubt := _twin(scene):
        return found._replace(doubt=doubt)
    # Most lines are siblings that end here. The longest is worth a more telling doubt.
    if (doubt := _wrong_pace(scene)) and len(parent.saves) <= len(child.saves):
        return found._replace(doubt=doubt)
    span, margin = _possible(scene), scene.margin(range(scene.nearest, scene.nearest + 1))
    doubt = (
        _off_the_path(scene, span)
        or doubt
        or _unsupported(scene, span, margin or 0.0)
        or _sibling(scene)
    )
    return found._replace(doubt=doubt, positions=span, margin=margin, onward=scene.onward)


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
        near = {other.parent.run for other in own if other.distance < _RIVAL * one.distance}
        copies = {other.parent.run for other in own if other.distance == one.distance}
        explained = (any(descends(run, copy) for copy in copies) for run in near - copies)
        if one.doubt or one.parent.saves[1:] or all(explained):
            return one
        return one._replace(doubt="other relatives are about as near")

    found = {}
    for child, own in fits.items():
        own = [among_rivals(one, own) for one in own]
        unexplained = [one for one in own if not descends(one.parent.run, child.run)]
        if best := _best(own):
            found[child] = Guess([_edge(child, one) for one in best])
        elif unexplained:
            # Not the nearest, which is often a sibling: the one with the longest record.
            likely = min(unexplained, key=lambda one: (-len(one.parent.saves), one.distance))
            found[child] = Guess([], f"is related to {likely.parent.run}, but {likely.doubt}")
    return found


def _edge(child: Line, one: Fit) -> Edge:
    note = f"the nearest save: the weights differ by {one.distance:.1%}"
    if one.frozen:
        note = "some matrices are unchanged; no earlier save shows that the parent trained them"
    elif len(one.parent.saves) == 1:
        note = f"the child moves away from these weights, and differs by {one.distance:.1%}"
    margin = one.margin and round(one.margin, 2)
    return one.parent.edge(
        child, one.positions, "similar", note, likeliest=one.nearest, margin=margin
    )
