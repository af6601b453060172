"""Runs and the evidence between them, as `lineage show` and the report give it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ckptctl.lineage.attempts import Life

EvidenceKind = Literal["declared", "listed", "content"]
State = Literal["present", "pruned", "archived", "swept", "gone", "missing", "unknown"]

_STRENGTH = ("declared", "listed", "content")


@dataclass(frozen=True)
class Edge:
    parent: str
    child: str
    step: int | None  # the parent's
    evidence: EvidenceKind
    guess: bool = False  # which of the two came first is not proven
    note: str = ""
    also: tuple[EvidenceKind, ...] = ()  # weaker evidence for the same step
    state: State = "unknown"  # of the parent's checkpoint
    fingerprint: str | None = None

    @property
    def pruned(self) -> bool:
        """The parent is there and this checkpoint is not."""
        return self.state in ("pruned", "archived", "swept", "gone")

    def to_json(self, run: str) -> dict[str, Any]:
        content = {"run": run, **vars(self), "also": [*self.also], "pruned": self.pruned}
        del content["fingerprint"]
        return content


@dataclass(frozen=True)
class Node:
    path: str
    life: Life = field(default_factory=Life)
    absent: str | None = None  # why it could not be looked at


@dataclass(frozen=True)
class Lineage:
    run: str
    step: int | None
    ancestors: tuple[Edge, ...]  # nearest first
    descendants: tuple[Edge, ...]
    nodes: Mapping[str, Node]  # the run itself, and each relative
    provenance: Mapping[str, Any]
    checked: str

    def to_json(self) -> dict[str, Any]:
        return {
            "run": self.run,
            "step": self.step,
            "checked": self.checked,
            "ancestors": [edge.to_json(edge.parent) for edge in self.ancestors],
            "descendants": [edge.to_json(edge.child) for edge in self.descendants],
            **self.nodes[self.run].life.to_json(),
            "provenance": dict(self.provenance),
            "relatives": [
                {"run": node.path, "absent": node.absent, **node.life.to_json()}
                for node in self.nodes.values()
                if node.path != self.run
            ],
        }


def merged(edges: Iterable[Edge]) -> list[Edge]:
    """One edge for each parent, step and child. A record overrules content that disagrees."""
    found: dict[tuple[str, str, int | None], Edge] = {}
    recorded = set()
    for edge in sorted(edges, key=lambda edge: _STRENGTH.index(edge.evidence)):
        if edge.evidence != "content":
            recorded.add((edge.parent, edge.child))
        elif (edge.child, edge.parent) in recorded:
            continue
        key = (edge.parent, edge.child, edge.step)
        first = found.setdefault(key, edge)
        if edge.evidence not in (first.evidence, *first.also):
            found[key] = replace(first, also=(*first.also, edge.evidence))
    return sorted(found.values(), key=lambda edge: (edge.step or 0, edge.parent, edge.child))
