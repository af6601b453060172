"""Jobs that went on in another directory and turned to NaN there, too soon to keep their own.

Their last finite saves are then in the run that they were resumed from, which looks healthy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ckptctl.analysis import divergence
from ckptctl.errors import CkptctlError
from ckptctl.formats import registry
from ckptctl.formats.base import RunLocation
from ckptctl.formats.trail import Trail
from ckptctl.lineage.graph import Edge
from ckptctl.model import Depth, Divergence, Run
from ckptctl.retention import diverged
from ckptctl.retention.facts import Trashed
from ckptctl.scan import checks, load, nan_search
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage, Tree


def _steps(run: Run) -> list[int]:
    return [c.step for c in run.checkpoints if c.step is not None]


def _trail(storage: Storage, scan: Scan) -> Trail | None:
    steps = [*_steps(scan.run), *(moment.step for moment in scan.history)]
    return registry.get(scan.run.format).trail(storage, scan.run, steps)


class _Early(NamedTuple):
    run: Run
    nan: Divergence
    histories: frozenset[str]  # digests of its own, at each point where it may have taken over

    def forks(self, other: Trail) -> list[int]:
        """The other's steps that have the longest of these histories.

        Lineage asks more. A copied first save or a directory in between leave the saves as needed.
        """
        first = self.nan.first or 0
        shared = [
            (s, digest) for s, digest in other.saves if s < first and digest in self.histories
        ]
        return [step for step, digest in shared if digest == shared[-1][1]]


def _histories(trail: Trail | None) -> frozenset[str]:
    if trail is None:
        return frozenset()
    return frozenset([*(mark.digest for mark in trail.before), *(d for _, d in trail.saves)])


class _Candidate(NamedTuple):
    storage: Storage
    path: str
    site: RunLocation | None = None  # None if no search went there
    lowest: int | None = None  # of its steps


class Successors:
    """Show it each run under the user's paths. One is read only if it may follow another."""

    def __init__(self, session: Session) -> None:
        self._options = replace(session.options, depth=Depth.index)
        self._runs: list[_Candidate] = []
        self._left: dict[str, dict[int, _Early | None]] = {}  # by format and place. None: unread

    def add(self, found: Found, run: Run) -> None:
        if run.checkpoints:
            lowest = min(_steps(run), default=None)
            self._runs.append(_Candidate(found.tree.storage, run.path, found.site, lowest))

    def add_excluded(self, finder: Finder) -> None:
        """A prune refuses a run that is all NaN, and advises --exclude."""
        for path in finder.passed_over.left_out:
            self._runs += (_Candidate(finder.storage, p) for p in (path, f"{path}/checkpoints"))

    def _diverged_early(self, other: _Candidate, format: str) -> _Early | None:
        storage, tree = other.storage, Tree(other.storage)

        def read(found: Found) -> Scan:
            scan = load.scan(found, self._options)
            scan = nan_search.of_every_rank(storage, scan, divergence.ends(scan.run))
            if not divergence.found(scan.run):
                return scan
            scan = checks.indexes(storage, scan, checks.whole_saves(scan.run))
            return nan_search.everything(storage, scan)

        try:
            if not (
                site := other.site or registry.get(format).detect(tree, other.path, self._options)
            ):
                return None
            scan = checks.retry_if_files_vanish(Found(site, tree), self._options, read)
        except CkptctlError:  # its own turn reports that
            return None
        recorded = (one for change in scan.changes for one in change.diverged)
        for one in diverged.in_force(scan.run, recorded):
            if one.first is not None and len(one.finite) < divergence.KEPT:
                return _Early(scan.run, one, _histories(_trail(storage, scan)))
        return None

    def of(
        self, storage: Storage, scan: Scan, declared: Iterable[Edge], trash: Sequence[Trashed]
    ) -> Iterator[tuple[str, Divergence]]:
        """Each one's path and its NaN, with the last finite saves that this run has of it."""
        run, format = scan.run, registry.get(scan.run.format)
        if scan.depth is Depth.state or not (steps := _steps(run)):
            return
        lowest = min([*steps, *(s for trashed in trash for s in trashed.steps if s is not None)])
        root, own = storage.real(run.path), cache(lambda: _trail(storage, scan))
        linked = {edge.child: edge for edge in declared if edge.parent == root}
        if run.format not in self._left:
            sites = enumerate(other.site for other in self._runs)
            alike = (n for n, site in sites if not site or site.format == run.format)
            self._left[run.format] = dict.fromkeys(alike)
        left = self._left[run.format]
        for n in [*left]:
            if (other := self._runs[n]).lowest is not None and other.lowest <= lowest:
                continue
            link = linked.get(other.storage.real(other.path)) if linked else None
            launch = format.is_later_launch(run.path, other.path)
            if other.path == run.path or not (link or launch or own()):
                continue
            if not (child := left[n] or self._diverged_early(other, run.format)):
                del left[n]
                continue
            left[n] = child
            forks = [*link.possible_steps] if link else []
            if ours := own():
                forks += child.forks(ours)
            if launch and format.may_share_model(Tree(storage), run, child.run):
                forks = forks or [min(_steps(child.run), default=0) - 1]
            for fork in forks:
                for held in divergence.inherited(run, fork, child.nan):
                    yield other.path, held
