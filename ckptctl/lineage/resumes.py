"""Which job was resumed from which, by the histories that they share. No file's time is used.

One seed run twice has equal histories too, so those alone prove nothing. The parent saved the step
at which they part, and the child has no save up to there, with no other reason for that.
Where the files fit a twin or a copy as well, the edge is a guess: a reason to keep the save, and
seldom ancestry.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptctl import text
from ckptctl.formats.trail import Mark, Trail
from ckptctl.lineage import spelling
from ckptctl.lineage.graph import Edge

_RIVALS = 4  # of the runs that fit equally, those nearest on the disk


class _Fork(NamedTuple):
    parent: str
    step: int
    mark: Mark


def edges(trails: Mapping[str, Trail]) -> Iterator[Edge]:
    saved: dict[str, list[tuple[str, int]]] = {}
    for run, trail in trails.items():
        for step, digest in trail.saves:
            saved.setdefault(digest, []).append((run, step))
    resumed: set[str] = set()
    for child, trail in sorted(trails.items(), key=lambda item: item[1].first):
        for mark in reversed(trail.before):  # the longest that it shares with any other
            last = min(mark.last, trail.first - 1)
            holders = saved.get(mark.digest, ())
            forks = [_Fork(run, step, mark) for run, step in holders if mark.first <= step <= last]
            if forks:
                forks = [f for f in forks if f.parent in resumed or _trained(trails[f.parent], f)]
                for edge in _edge(child, trails, forks):
                    resumed |= set() if edge.guess else {child}
                    yield edge
                break


def _edge(child: str, trails: Mapping[str, Trail], forks: list[_Fork]) -> Iterator[Edge]:
    own = trails[child]
    named = [fork for fork in forks if _names(own.resumed, fork)]
    parted = [fork for fork in forks if _parts(own, trails[fork.parent], fork)]
    likely = [fork for fork in parted if _follows(own, fork)]
    forks = named or likely or (parted if own.rotated else [])
    # Of a run and its copies, take the one that has the name under which it was trained.
    if len({trails[fork.parent].output for fork in forks}) == 1:
        forks = [fork for fork in forks if _is_original(fork.parent, trails)] or forks
    parents = sorted({fork.parent for fork in forks})
    for parent in heapq.nlargest(_RIVALS, parents, key=lambda p: spelling.shared_start(p, child)):
        steps, theirs = tuple(f.step for f in forks if f.parent == parent), trails[parent]
        doubt, fits = "", False
        if not (named or likely):
            # Only the child's arguments, which are lost, could rule out rotation.
            fits = len(forks) == 1 and own.output is None and _comes_next(own, theirs, steps[0])
            doubt = "a resume, or one seed run twice"
        elif not named and theirs.output == own.output and theirs.saves[-1][0] in steps:
            doubt = "a resume, or a copy of its own earlier save"
        elif parents[1:]:
            doubt = "another run has that history too"
        step, steps = (None, steps) if steps[1:] else (steps[0], ())
        note = doubt or "resumed from it, by their shared history"
        yield Edge(
            parent, child, step, "recorded", bool(doubt), note, steps=steps, likely_resume=fits
        )


def _names(resumed: str | None, fork: _Fork) -> bool:
    *_, run, save = ("", "", *spelling.parse(resumed or ".").names)
    return run == text.name(fork.parent) and spelling.step(save) == fork.step


def _is_original(run: str, trails: Mapping[str, Trail]) -> bool:
    return spelling.tail(run, spelling.parse(trails[run].output or ".").names) > 0


def _trained(parent: Trail, fork: _Fork) -> bool:
    """Otherwise it may be the child, begun with a copy of a save that the other has since lost."""
    return not parent.first == fork.step < parent.saves[-1][0] or fork.step == parent.interval


def _parts(child: Trail, parent: Trail, fork: _Fork) -> bool:
    """What both went on to record alike shows no parting: a twin, or a copy of the later saves."""
    later = {digest for _, digest in child.saves} - {fork.mark.digest}
    return not any(digest in later for _, digest in parent.saves)


def _comes_next(child: Trail, parent: Trail, step: int) -> bool:
    """As `_follows`, with the interval that the saves show."""
    later = [own for own, _ in child.saves if own > child.first]
    theirs = [own for own, _ in parent.saves if own > step]
    interval = later[0] - child.first if later else theirs[0] - step if theirs else 0
    return child.first - step <= interval <= step


def _follows(child: Trail, fork: _Fork) -> bool:
    step, interval = fork.step, child.interval or 0
    follows = child.first <= step + interval
    if fork.mark.timed:
        return follows or child.rotated or not interval
    return follows and interval <= step and not child.rotated
