"""`lineage scan`: sample weights into the index, and say what they show."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from ckptctl.errors import NothingSaved, NoUsableCheckpoint
from ckptctl.lineage import graph, indexed_runs, sampling
from ckptctl.lineage.graph import Edge
from ckptctl.lineage.recorded import Recorded
from ckptctl.lineage.sampling import Skipped
from ckptctl.lineage.weights import relate
from ckptctl.session import Failure, Paths, Session, Settings
from ckptctl.survey import passed_over
from ckptctl.survey.survey import surveys


class Unknown(NamedTuple):
    run: str  # or a model: it has relatives, and none that can be named as its parent
    reason: str


@dataclass(frozen=True)
class Scanned:
    runs: int
    models: int  # outside runs
    sampled: int  # checkpoints and models that were read
    unchanged: int  # sampled before, and not read again
    skipped: tuple[Skipped, ...]
    edges: tuple[Edge, ...]  # `weights` and `similar`, with an end among what was scanned
    unknown: tuple[Unknown, ...]
    failures: tuple[Failure, ...]

    def to_json(self) -> dict[str, Any]:
        keys = ("parent", "child", "step", "steps", "evidence", "guess", "margin", "note")
        edges = (edge.to_json(edge.parent) for edge in self.edges)
        return {
            **vars(self),
            "edges": [{key: edge[key] for key in keys} for edge in edges],
            "skipped": [one._asdict() for one in self.skipped],
            "unknown": [one._asdict() for one in self.unknown],
            "failures": [one._asdict() for one in self.failures],
        }


def _sample_runs(session: Session, paths: Paths, done: sampling.Sampled) -> None:
    wholes = []
    for survey in surveys(session, paths, shows_unread=True):
        scan = survey.scan
        if scan.site.part_of:  # one save shows little without those before it
            wholes.append(scan.site.part_of)
        else:
            sampling.update(session, survey.storage, scan, scan.passed_over.models, done)
    if wholes:
        _sample_runs(session, dict.fromkeys(wholes), done)


def _sample(session: Session, paths: Paths) -> sampling.Sampled:
    done = sampling.Sampled()
    try:
        _sample_runs(session, paths, done)
    except (NothingSaved, NoUsableCheckpoint):
        if not any(finder.passed_over.models for finder in session.finders):
            raise
    for finder in session.finders:
        sampling.update(session, finder.storage, None, finder.passed_over.models, done)
        sampling.note_the_gone(session.index(), finder.storage, finder.path, done.seen)
    for finding in passed_over.outside_runs(session):
        session.observer.warn(finding.message)
    return done


def _written(session: Session, runs: Iterable[str]) -> list[Edge]:
    """What was linked or recorded takes the place of a guess, here as in `show`."""
    links, recorded = indexed_runs.declared(session.index()), Recorded(session)
    return [
        *(Edge(link.parent, link.child, link.step, "declared") for link in links),
        *(edge for run in runs for edge in recorded.edges(run) if not edge.guess),
    ]


def scan(paths: Paths, **settings: Unpack[Settings]) -> Scanned:
    """Sample the runs and exported models under these paths, and relate all that the index has.

    Fails if the index cannot be written.
    """
    with Session({**settings, "check": "index"}) as session:
        session.needs_index = True
        session.index()
        done = _sample(session, paths)
        session.observer.start("Comparing", None, "run")
        found, seen = relate.afresh(session.index()), {run for run, _ in done.seen}
        written = _written(session, seen)
        unplaced = seen.difference(edge.child for edge in written)
        edges = [
            edge
            for edge in graph.merged([*written, *found.edges])
            if edge.evidence not in graph.WRITTEN and seen & {edge.parent, edge.child}
        ]
        unknown = (Unknown(*one) for one in found.doubts.items() if one[0] in unplaced)
        runs = sum(bool(format) for _, format in done.seen)
        return Scanned(
            runs=runs,
            models=len(done.seen) - runs,
            sampled=done.read,
            unchanged=done.known,
            skipped=tuple(done.skipped),
            edges=tuple(sorted(edges, key=lambda edge: edge.child)),
            unknown=tuple(sorted(unknown)),
            failures=tuple(session.failures),
        )
