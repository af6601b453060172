"""Runs and the evidence between them, as `lineage show` and the report give it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ckptctl.lineage.attempts import Life

EvidenceKind = Literal["declared", "listed", "recorded", "content", "weights", "similar"]
State = Literal["present", "pruned", "archived", "swept", "gone", "missing", "unknown"]

NodeKind = Literal["run", "folder", "model", "adapter", "SavedModel", "hub", "path"]

_STRENGTH = get_args(EvidenceKind)
# Someone, or a trainer, wrote these down. The others are inferred from the checkpoints.
WRITTEN = ("declared", "listed", "recorded")


@dataclass(frozen=True)
class Edge:
    parent: str
    child: str
    step: int | None  # the parent's; None too for a model, and for the final model of a run
    evidence: EvidenceKind
    guess: bool = False  # which of the two came first is not proven, or which is the parent
    note: str = ""
    also: tuple[EvidenceKind, ...] = ()  # weaker evidence for the same step
    state: State = "unknown"  # of the parent's checkpoint
    fingerprint: str | None = None
    steps: tuple[int, ...] = ()  # where the step is not certain: each that it may be
    margin: float | None = None  # of `similar`: the next best distance over the best
    final_model: bool = False  # it comes from the model at the top of the parent's directory
    likely_resume: bool = False  # a guess from shared history that is good enough to show

    @property
    def possible_steps(self) -> tuple[int, ...]:
        return self.steps or (() if self.step is None else (self.step,))

    @property
    def is_written(self) -> bool:
        return self.evidence in WRITTEN and not self.likely_resume

    @property
    def gives_way(self) -> bool:
        """To what is known of the child, as a guess at its parent does."""
        return self.likely_resume or (self.guess and self.evidence in ("weights", "similar"))

    @property
    def pruned(self) -> bool:
        """The parent is there and this checkpoint is not."""
        return self.state in ("pruned", "archived", "swept", "gone")

    def to_json(self, run: str) -> dict[str, Any]:
        content = {"run": run, **vars(self), "also": [*self.also], "pruned": self.pruned}
        content["steps"] = [*self.possible_steps]
        del content["fingerprint"], content["likely_resume"]
        return content


@dataclass(frozen=True)
class Node:
    path: str
    life: Life = field(default_factory=Life)
    absent: str | None = None  # why it could not be looked at
    kind: NodeKind = "run"


@dataclass(frozen=True)
class Lineage:
    run: str
    step: int | None
    ancestors: tuple[Edge, ...]  # nearest first
    descendants: tuple[Edge, ...]
    nodes: Mapping[str, Node]  # the run itself, and each relative
    provenance: Mapping[str, Any]
    checked: str
    folder: str | None = None  # where the question was about all that a folder holds
    members: tuple[str, ...] = ()  # its runs and models
    edges: tuple[Edge, ...] = ()  # theirs, and all their relatives'

    @property
    def unrelated(self) -> list[str]:
        ends = {end for edge in self.edges for end in (edge.parent, edge.child)}
        return [path for path in self.members if path not in ends]

    def to_json(self) -> dict[str, Any]:
        family = {
            "folder": self.folder,
            "members": [*self.members],
            "edges": [edge.to_json(edge.child) for edge in self.edges],
        }
        return {
            "run": self.run,
            "kind": self.nodes[self.run].kind,
            "step": self.step,
            "checked": self.checked,
            "ancestors": [edge.to_json(edge.parent) for edge in self.ancestors],
            "descendants": [edge.to_json(edge.child) for edge in self.descendants],
            **self.nodes[self.run].life.to_json(),
            "provenance": dict(self.provenance),
            "relatives": [
                {"run": node.path, "kind": node.kind, "absent": node.absent, **node.life.to_json()}
                for node in self.nodes.values()
                if node.path != self.run
            ],
            **(family if self.folder else {}),
        }


def outline(edges: Sequence[Edge]) -> Iterator[tuple[str, Edge | None, tuple[bool, ...]]]:
    """Depth first: each node, the edge to it, and for each level whether it is the last there.

    A node with two parents comes under each, and is opened once.
    """
    below: dict[str, list[Edge]] = {}
    for edge in edges:
        below.setdefault(edge.parent, []).append(edge)
    children = {edge.child for edge in edges}
    # Guesses can form a ring, which has no root: it is entered anywhere.
    for root in sorted(below, key=lambda path: (path in children, path)):
        stack: list[tuple[str, Edge | None, tuple[bool, ...]]] = [(root, None, ())]
        while stack and (stack[-1][1] or root in below):
            path, _, lasts = item = stack.pop()
            yield item
            own = below.pop(path, [])
            stack += [(e.child, e, (*lasts, e is own[-1])) for e in reversed(own)]


def merged(edges: Iterable[Edge]) -> list[Edge]:
    """One edge for each parent, step and child. Stronger evidence overrules what disagrees."""
    found: dict[tuple[str, str], list[Edge]] = {}
    written, placed = set(), set()
    for edge in sorted(edges, key=lambda edge: _STRENGTH.index(edge.evidence)):
        ends, sampled = (edge.parent, edge.child), edge.evidence in ("weights", "similar")
        if edge.parent == edge.child or (not edge.is_written and ends[::-1] in written):
            continue
        if edge.is_written:
            written.add(ends)
        own = found.setdefault(ends, [])
        same = [n for n, e in enumerate(own) if e.step == edge.step or e.step in edge.steps]
        if same and edge.evidence not in (own[same[0]].evidence, *own[same[0]].also):
            own[same[0]] = replace(own[same[0]], also=(*own[same[0]].also, edge.evidence))
        elif not same and not (edge.gives_way and edge.child in placed):
            own.append(edge)
        if not edge.guess and not sampled:
            placed.add(edge.child)
    kept = (edge for own in found.values() for edge in own)
    return sorted(kept, key=order)


def order(edge: Edge) -> tuple[bool, int, str, str]:
    step = edge.step or min(edge.steps, default=0)
    return edge.final_model, step, edge.parent, edge.child
