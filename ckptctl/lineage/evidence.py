"""Gather one run's direct parents and children: from its records, its lists and the index.

Runs go by their real paths here, so that one with two names is not its own relative.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

from ckptctl import text
from ckptctl.errors import CkptctlError, StorageError
from ckptctl.lineage import content, indexed_runs
from ckptctl.lineage.content import ContentMatch, RunFingerprints, SaveContent
from ckptctl.lineage.graph import Edge
from ckptctl.lineage.indexed_runs import DeclaredLink, ListedSave
from ckptctl.lineage.recorded import Recorded
from ckptctl.model import Run
from ckptctl.records import links
from ckptctl.records.links import Link
from ckptctl.scan.discover import Finder
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.storage.local import LocalStorage

if TYPE_CHECKING:
    from ckptctl.lineage.moved import Held

MODEL_STEP = 0  # in the record of a link to an exported model, which has no steps


def real(path: str) -> str:
    """Asks no remote store, where there are no links."""
    return LocalStorage().real(path) if path.startswith("/") else path


def is_missing(storage: Storage, root: str, path: str) -> bool:
    """Whether another run is known not to be there. `storage` holds `root`."""
    with suppress(StorageError):
        return links.same_store(root, path) and storage.kind(path) is None
    return False


def declared_edges(storage: Storage, root: str, records: Iterable[Link]) -> list[Edge]:
    found = []
    for link in records:
        # Through `storage` where it can tell, so that a kept audit sees a link change.
        places = links.locate(storage, root, link), root
        ends = [real(p) if storage.remote or p[0] != "/" else storage.real(p) for p in places]
        parent, child = ends if link.role == "parent" else ends[::-1]
        found.append(Edge(parent, child, link.step, "declared", fingerprint=link.fingerprint))
    return found


def index_links(session: Session, storage: Storage, root: str, records: Iterable[Link]) -> None:
    """Tell the index of a run's declared parents."""
    edges = declared_edges(storage, root, (link for link in records if link.role == "parent"))
    session.try_index(
        indexed_runs.set_parents, real(root), [(e.parent, e.step or 0) for e in edges]
    )


class Evidence:
    """One command's view of the index, read once however many runs ask."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._fingerprints: dict[int, RunFingerprints] = {}
        self._holders: dict[frozenset[str], content.Holders] = {}
        self._digests: dict[str, dict[int | None, set[str]]] = {}
        self._real = cache(real)
        self.recorded = Recorded(session)

    @cached_property
    def _ids(self) -> dict[tuple[str, str], int]:
        return self._session.try_index(indexed_runs.run_ids) or {}

    @cached_property
    def _declared(self) -> list[DeclaredLink]:
        return self._session.try_index(indexed_runs.declared) or []

    @cached_property
    def _listed(self) -> dict[str, list[ListedSave]]:
        """By the directory of the save."""
        found: dict[str, list[ListedSave]] = {}
        for item in self._session.try_index(indexed_runs.listed) or ():
            found.setdefault(item.path.rpartition("/")[0], []).append(item)
        by_real: dict[str, list[ListedSave]] = {}
        for directory, items in found.items():
            by_real.setdefault(real(directory), []).extend(items)
        return by_real

    @cached_property
    def _sampled(self) -> dict[str, list[Edge]]:
        from ckptctl.lineage.weights import relate

        store = not self._session.options.for_prune  # a preview writes nothing
        return self._session.try_index(relate.edges_by_run, store) or {}

    @cached_property
    def indexed(self) -> dict[str, tuple[str, str]]:
        """Each run's path and format as the index spells them, by real path."""
        return {real(path): (path, format) for path, format in self._ids}

    def _of_indexed_run(self, run_id: int, path: str) -> RunFingerprints:
        if run_id not in self._fingerprints:
            found = self._session.try_index(indexed_runs.fingerprints, run_id, path)
            self._fingerprints[run_id] = found or RunFingerprints(path, run_id, ())
        return self._fingerprints[run_id]

    def remembered(self, path: str, format: str | None = None) -> RunFingerprints:
        key = (path, format or "")
        run_id = self._ids.get(key) or self._ids.get(key := self.indexed.get(real(path), key))
        return (
            RunFingerprints(path, math.inf, ())
            if run_id is None
            else self._of_indexed_run(run_id, key[0])
        )

    def fingerprints(self, scan: Scan) -> RunFingerprints:
        """The run as it is now, and what only the index remembers of it."""
        run = scan.run
        before = self.remembered(run.path, run.format)
        paths = (run.path + save.path[len(before.path) :] for save in before.saves)
        seen = {path: s._replace(path=path) for path, s in zip(paths, before.saves, strict=True)}
        shared = any(series.rank is None for series in run.series)
        for checkpoint in run.checkpoints:
            for save in checkpoint.saves[:1] if shared else checkpoint.saves:
                if save.outside:
                    continue
                known = scan.results.get(save.path)
                old = seen[save.path].fingerprint if save.path in seen else None
                seen[save.path] = SaveContent(
                    save.path,
                    checkpoint.phase,
                    save.step,
                    save.rank,
                    save.timestamp,
                    "whole" if save.presence == "present" else save.presence,
                    (known.verdict.fingerprint if known else None) or old,
                )
        return RunFingerprints(run.path, before.order, seen.values())

    def content_matches(self, storage: Storage | None, own: RunFingerprints) -> list[ContentMatch]:
        """Only runs that were indexed when the command began count, so a plan is its preview."""
        if not self._ids:
            return []
        prints = frozenset(part for key in own.positions for part in key.split("+"))
        if prints not in self._holders:
            found = self._session.try_index(indexed_runs.holding, prints) or {}
            newest = max(self._ids.values())
            runs = (self._of_indexed_run(*run) for run in found.items() if run[0] <= newest)
            self._holders[prints] = content.Holders(runs)
        root = real(own.path)
        others = self._holders[prints].besides(own, lambda path: self._real(path) == root)

        def moved_here(other: RunFingerprints) -> bool:
            same = other.positions.keys() <= own.positions.keys() and len(other.positions) >= min(
                2, len(own.positions)
            )
            return same and storage is not None and is_missing(storage, root, other.path)

        matches = content.relatives(own, others)
        return [m for m in matches if not moved_here(m.child if m.parent is own else m.parent)]

    def digests(self, run: str, step: int | None) -> set[str]:
        """Of the samples of one step, if it has any."""
        from ckptctl.lineage.weights import stored

        if run not in self._digests:
            self._digests[run] = self._session.try_index(stored.digests, self._real(run)) or {}
        return self._digests[run].get(step, set())

    def is_refuted(self, match: ContentMatch) -> bool:
        """Safetensors have no checksums, so saves with one fingerprint can differ in every weight.

        For what is shown. A change keeps the save all the same, since no sample frees one.
        """
        ours = self.digests(match.parent.path, match.parent_save.step)
        theirs = self.digests(match.child.path, match.child_save.step)
        return bool(match.guess and ours and theirs and ours.isdisjoint(theirs))

    def sampled(self, path: str) -> list[Edge]:
        """The `weights` and `similar` edges that have this run or model at either end."""
        return self._sampled.get(path, [])

    @cached_property
    def _held(self) -> Held:
        from ckptctl.lineage.moved import Held

        edges = (e for path, own in self._sampled.items() for e in own if e.parent == path)
        return Held(self._session, edges)

    def sampled_children(self, storage: Storage, run: Run) -> list[Edge]:
        """With those found before the run was moved or copied, since only a scan follows that."""
        if not self._sampled:
            return []
        root = storage.real(run.path)
        own = (edge for edge in self.sampled(root) if edge.parent == root)
        return [*own, *self._held.carried_to(storage, run)]

    def declared(self, storage: Storage | None, root: str, records: Iterable[Link]) -> list[Edge]:
        """The run's own records, and links to it that only the other run could record."""
        found = declared_edges(storage, root, records) if storage else []
        own, root = {(edge.child, edge.parent, edge.step) for edge in found}, real(root)
        for link in self._declared:
            if link in own or root not in (link.parent, link.child):
                continue
            if storage is None or (link.parent == root and _still_recorded(storage, link)):
                found.append(Edge(link.parent, link.child, link.step, "declared"))
        return [replace(edge, step=None) if self._is_to_model(edge) else edge for edge in found]

    def _is_to_model(self, edge: Edge) -> bool:
        places = self.recorded.places
        is_model = edge.step == MODEL_STEP and places.holds_model(edge.parent)
        return bool(is_model) and not places.is_run(edge.parent)

    def listing_children(self, root: str, directories: Iterable[str]) -> list[Edge]:
        """The runs that list, or listed, saves in these directories."""
        by_run: dict[str, list[ListedSave]] = {}
        for directory in dict.fromkeys(map(real, directories)):
            for item in self._listed.get(directory, ()):
                by_run.setdefault(real(item.run), []).append(item)
        by_run.pop(real(root), None)
        return [_listed_edge(real(root), child, items) for child, items in by_run.items()]

    def listed_parents(
        self, storage: Storage | None, root: str, scan: Scan | None
    ) -> Iterator[Edge]:
        """The runs whose saves this one lists, or listed."""
        root = real(root)
        items = [i for own in self._listed.values() for i in own if real(i.run) == root]
        for checkpoint in scan.run.checkpoints if scan else ():
            items += [
                ListedSave(root, s.path, s.step, s.rank) for s in checkpoint.saves if s.outside
            ]
        # One series tells as much as all of them.
        lowest = min((item.rank for item in items), key=lambda r: (r is not None, r), default=None)
        by_directory: dict[str, list[ListedSave]] = {}
        for item in (item for item in items if item.rank == lowest):
            by_directory.setdefault(item.path.rpartition("/")[0], []).append(item)
        for parent, own in by_directory.items():
            if storage and links.same_store(root, parent):
                with suppress(CkptctlError):
                    sites = Finder(storage, parent, self._session.options).at_top
                    parent = next((site.part_of for site in sites if site.part_of), parent)
            if real(parent) != root:
                yield _listed_edge(real(parent), root, own)


def _still_recorded(storage: Storage, link: DeclaredLink) -> bool:
    """False once the child's own records show that it was unlinked."""
    with suppress(StorageError):
        if links.same_store(link.parent, link.child) and storage.kind(link.child):
            edges = declared_edges(storage, link.child, links.read(storage, link.child))
            return any((edge.parent, edge.step) == (link.parent, link.step) for edge in edges)
    return True


def _listed_edge(parent: str, child: str, items: Iterable[ListedSave]) -> Edge:
    """A job goes on from the last save that it inherited."""
    steps = sorted({item.step for item in items if item.step is not None})
    note = f"the child's state file names {text.steps(steps)}"
    return Edge(parent, child, steps[-1] if steps else None, "listed", note=note)


def content_edge(match: ContentMatch) -> Edge:
    parent, child = real(match.parent.path), real(match.child.path)
    return Edge(parent, child, match.parent_save.step, "content", match.guess, match.note)
