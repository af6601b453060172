"""Jobs that went on in another directory and turned to NaN there, too soon to keep their own.

Their last finite saves are then in the run that they were resumed from, which looks healthy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ckptctl.analysis import divergence
from ckptctl.errors import CkptctlError
from ckptctl.formats import registry
from ckptctl.formats.base import RunLocation
from ckptctl.formats.trail import Trail
from ckptctl.lineage import resumes
from ckptctl.lineage.graph import Edge
from ckptctl.model import Depth, Divergence, Run
from ckptctl.retention import diverged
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
        self._early: dict[tuple[str, str], tuple[Scan, Divergence] | None] = {}

    def add(self, found: Found, run: Run) -> None:
        if run.checkpoints:
            lowest = min(_steps(run), default=None)
            self._runs.append(_Candidate(found.tree.storage, run.path, found.site, lowest))

    def add_excluded(self, finder: Finder) -> None:
        """A prune refuses a run that is all NaN, and advises --exclude."""
        for path in finder.passed_over.left_out:
            self._runs += (_Candidate(finder.storage, p) for p in (path, f"{path}/checkpoints"))

    def _diverged_early(self, other: _Candidate, format: str) -> tuple[Scan, Divergence] | None:
        def read(found: Found) -> Scan:
            return nan_search.for_audit(other.storage, load.scan(found, self._options))

        tree = Tree(other.storage)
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
                return scan, one
        return None

    def of(
        self, storage: Storage, scan: Scan, declared: Iterable[Edge]
    ) -> Iterator[tuple[str, Divergence]]:
        """Each one's path and its NaN, with the last finite saves that this run has of it."""
        run, format = scan.run, registry.get(scan.run.format)
        if scan.depth is Depth.state or (lowest := min(_steps(run), default=None)) is None:
            return
        root, own = storage.real(run.path), cache(lambda: _trail(storage, scan))
        linked = {edge.child: edge for edge in declared if edge.parent == root}
        for other in self._runs:
            if other.site and (other.site.format != run.format or other.path == run.path):
                continue
            if other.lowest is not None and other.lowest <= lowest:
                continue
            link = linked.get(other.storage.real(other.path)) if linked else None
            launch = format.is_later_launch(run.path, other.path)
            if not (link or launch or own()):
                continue
            if (key := (other.path, run.format)) not in self._early:
                self._early[key] = self._diverged_early(other, run.format)
            if not (early := self._early[key]):
                continue
            child, one = early
            forks = [*link.possible_steps] if link else []
            if (ours := own()) and (trail := _trail(other.storage, child)):
                edges = resumes.edges({run.path: ours, other.path: trail})
                forks += (s for e in edges if e.parent == run.path for s in e.possible_steps)
            if launch and format.may_share_model(Tree(storage), run, child.run):
                forks = forks or [min(_steps(child.run), default=0) - 1]
            for fork in forks:
                yield from ((other.path, held) for held in divergence.inherited(run, fork, one))
