"""The lineage graph, the run's own attempts, and its provenance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptctl import text
from ckptctl.lineage import graph
from ckptctl.lineage.attempts import Life
from ckptctl.lineage.graph import Edge, Lineage
from ckptctl.views import lineage_words, words

# The nearest are drawn: each run of a sweep would otherwise repeat the whole of it.
_MOST_ANCESTORS, _MOST_DESCENDANTS, _MOST_GUESSES, _MOST_ATTEMPTS = 8, 20, 3, 12
_MOST_ROWS, _MOST_ALONE, _DEEPEST = 200, 30, 8
_KEYS_SHOWN, _MOST_KEYS, _LONGEST_VALUE = 10, 200, 600


class Branch(NamedTuple):
    path: str
    own: bool  # the run that the section is about
    summary: str
    edge: str  # how it comes from the branch that holds it
    note: str
    guess: bool
    children: Sequence[Branch]


class Bar(NamedTuple):
    """One attempt, in percent of the steps that all of them span."""

    steps: str
    start: float
    kept: float
    lost: float
    remark: str


@dataclass(frozen=True)
class Family:
    path: str  # as relatives spell it
    roots: Sequence[Branch]
    more_links: int
    attempts: Sequence[Bar]
    more_attempts: int
    provenance: Sequence[tuple[str, Sequence[str]]]
    folded: Sequence[tuple[str, Sequence[str]]]
    more_keys: int
    command: str


class Row(NamedTuple):
    path: str
    lines: Sequence[str]  # the piece of the tree to draw at each level
    summary: str
    source: str = ""
    evidence: str = ""
    note: str = ""
    guess: bool = False


class Families(NamedTuple):
    """All the runs and models of the page."""

    rows: Sequence[Row]
    alone: Sequence[str]  # the models that are in no family. The page lists the runs elsewhere
    more: int
    confirm: str | None
    legend: str
    command: str


def _rows(lineage: Lineage) -> Iterator[Row]:
    drawn = set()
    for path, edge, lasts in graph.outline(lineage.edges):
        summary = "as above" if path in drawn else lineage_words.summary(lineage.nodes[path])
        drawn.add(path)
        if edge is None:
            yield Row(path, (), summary)
            continue
        lines = ["gap" if last else "stem" for last in lasts[:-1][-_DEEPEST:]]
        lines.append("twig" if lasts[-1] else "twig stem")
        source = lineage_words.source(edge, lineage.nodes[edge.parent])
        why = lineage_words.evidence(edge), lineage_words.detail(edge)
        yield Row(path, lines, summary, source, *why, edge.guess)


def draw_all(lineage: Lineage) -> Families | None:
    rows = [*_rows(lineage)]
    alone = [path for path in lineage.unrelated if lineage.nodes[path].kind != "run"]
    if not (rows or alone):
        return None
    return Families(
        rows[:_MOST_ROWS],
        alone[:_MOST_ALONE],
        more=len(rows[_MOST_ROWS:]) + len(alone[_MOST_ALONE:]),
        confirm=lineage_words.confirmation(lineage),
        legend=lineage_words.legend(lineage),
        command=f"ckptctl lineage show {text.quote(lineage.run)} --all",
    )


def _nearest(run: str, edges: Sequence[Edge], up: bool) -> list[Edge]:
    """Copies of one checkpoint all resemble one another, so a guess must bring a new run."""
    certain = {edge.parent if up else edge.child for edge in edges if not edge.guess}
    shown, guesses, chosen = {run}, 0, []
    for edge in edges:
        near, far = (edge.child, edge.parent) if up else (edge.parent, edge.child)
        idle = far in shown or (near != run and far in certain) or guesses == _MOST_GUESSES
        if near in shown and not (edge.guess and idle):
            chosen.append(edge)
            shown.add(far)
            guesses += edge.guess
    return chosen[: _MOST_ANCESTORS if up else _MOST_DESCENDANTS]


def _label(lineage: Lineage, edge: Edge) -> str:
    step = lineage_words.source(edge, lineage.nodes[edge.parent])
    return f"from {step}: " * bool(step) + lineage_words.evidence(edge)


def _forest(lineage: Lineage, edges: Sequence[Edge]) -> list[Branch]:
    """Parents first. A run with two parents is drawn under each, and opened once."""
    below: dict[str, list[Edge]] = {}
    for edge in edges:
        below.setdefault(edge.parent, []).append(edge)

    def branch(path: str, edge: Edge | None = None) -> Branch:
        children = [branch(own.child, own) for own in below.pop(path, [])]
        how = ("", "", False)
        if edge:
            how = _label(lineage, edge), lineage_words.detail(edge), edge.guess
        summary = lineage_words.summary(lineage.nodes[path])
        return Branch(path, path == lineage.run, summary, *how, children)

    children = {edge.child for edge in edges}
    # Guesses can form a ring, which has no root: it is entered anywhere.
    return [branch(path) for path in sorted(below, key=children.__contains__) if path in below]


def _bars(life: Life) -> list[Bar]:
    origin = min(attempt.first_step for attempt in life.attempts)
    reach = max(attempt.last_step for attempt in life.attempts) - origin or 1
    bars = []
    for n, attempt in enumerate(life.attempts):
        remarks = [lineage_words.began(attempt, life)]
        first = attempt.first_step
        last = kept = attempt.last_step
        for rollback in life.rollbacks:
            if rollback.attempt >= n and life.attempts[rollback.attempt].phase == attempt.phase:
                kept = max(first, min(kept, rollback.to_step or 0))
            if rollback.attempt == n:
                remarks.append(lineage_words.cost(rollback))
        lengths = first - origin, kept - first, last - kept
        start, stays, lost = (round(100 * steps / reach, 1) for steps in lengths)
        bars.append(
            Bar(words.span(first, last), start, stays, lost, "; ".join(filter(None, remarks)))
        )
    return bars


def _values(value: object) -> list[str]:
    lines = lineage_words.values(value)
    more = [f"and {len(lines) - 20:,} more"] if len(lines) > 20 else []
    return [w if len(w) <= _LONGEST_VALUE else f"{w[:_LONGEST_VALUE]}…" for w in lines[:20]] + more


def draw(lineage: Lineage) -> Family:
    near = _nearest(lineage.run, lineage.ancestors, up=True)
    near += _nearest(lineage.run, lineage.descendants, up=False)
    life = lineage.nodes[lineage.run].life
    bars = _bars(life) if len(life.attempts) > 1 else []
    known = [(key, value) for key, value in lineage.provenance.items() if value != ""]
    rows = [(key, _values(value)) for key, value in known[:_MOST_KEYS]]
    return Family(
        path=lineage.run,
        roots=_forest(lineage, list(dict.fromkeys(near))),
        more_links=len(lineage.ancestors) + len(lineage.descendants) - len(near),
        attempts=bars[-_MOST_ATTEMPTS:],
        more_attempts=len(bars[:-_MOST_ATTEMPTS]),
        provenance=rows[:_KEYS_SHOWN],
        folded=rows[_KEYS_SHOWN:],
        more_keys=len(known) - len(rows),
        command=f"ckptctl lineage show {text.quote(lineage.run)} --all",
    )
