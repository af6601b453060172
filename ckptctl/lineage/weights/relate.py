"""All the edges that the samples show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptctl.database.connection import Index, IndexUnusable
from ckptctl.lineage.graph import Edge
from ckptctl.lineage.weights import equal, lines, merges, nearby, similar, stored
from ckptctl.lineage.weights.stored import Stored


class Relations(NamedTuple):
    edges: list[Edge]
    doubts: dict[str, str]  # why a run or model that has relatives gets no parent


def _without_rings(edges: Sequence[Edge]) -> list[Edge]:
    """A guess that would make a run its own ancestor goes. Proofs come first."""
    parents: dict[str, set[str]] = {}
    found: dict[tuple[object, ...], Edge] = {}
    for edge in sorted(edges, key=lambda edge: edge.evidence != "weights"):
        above, pending = {edge.parent}, [edge.parent]
        while pending and edge.evidence == "similar":
            new = parents.get(pending.pop(), set()) - above
            above |= new
            pending += new
        if edge.child not in above:
            parents.setdefault(edge.child, set()).add(edge.parent)
            found.setdefault((edge.parent, edge.child, edge.possible_steps), edge)
    return [*found.values()]


def relate(samples: Iterable[Stored]) -> Relations:
    everyone = lines.of(samples)
    makers, adapters = equal.Makers(everyone), merges.Adapters(everyone)
    proven = {line: makers.parents(line) for line in everyone if line.may_be_child}
    # An export stands for its source, which is the one to name and to keep.
    exports = {line for line, own in proven.items() if own.whole and len(line.saves) == 1}
    near = nearby.Nearby([line for line in everyone if line not in exports])
    edges, open_cases = [], {}
    for child, (own, whole, _) in proven.items():
        merging = adapters and child.step(0) is None
        if not whole and (merging or not own):
            fits = [fit for line in near.lines(child) if (fit := similar.fit(child, line))]
            bases = [(fit.parent, fit.nearest) for fit in sorted(fits, key=lambda f: f.distance)]
            merged = adapters.merged(child, bases) if merging else []
            own = [*own, *(e for e in merged if all(e.parent != o.parent for o in own))]
            if not own:
                open_cases[child] = fits
        edges += own
    guesses = similar.choose(open_cases, edges)
    edges += [edge for guess in guesses.values() for edge in guess.edges]
    doubts = {
        child.run: one.doubt for own in (guesses, proven) for child, one in own.items() if one.doubt
    }
    edges = _without_rings(edges)
    placed = {edge.child for edge in edges}
    return Relations(edges, {run: why for run, why in doubts.items() if run not in placed})


def afresh(index: Index, store: bool = True) -> Relations:
    samples = stored.samples(index)
    found = relate(samples)
    if store:
        with suppress(IndexUnusable):  # someone else's index: the next command does this again
            stored.set_edges(index, found.edges, [one.entry for one in samples])
    return found


def edges_by_run(index: Index, store: bool) -> dict[str, list[Edge]]:
    """Each under both of its ends."""
    known = stored.edges(index)
    found: dict[str, list[Edge]] = {}
    for edge in afresh(index, store).edges if known is None else known:
        for end in (edge.parent, edge.child):
            found.setdefault(end, []).append(edge)
    return found
