"""Know a sampled parent again in a run that has been moved or copied, before any scan there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckptctl import text
from ckptctl.lineage import evidence, sampling
from ckptctl.lineage.graph import Edge
from ckptctl.lineage.sampling import Skipped, Source
from ckptctl.lineage.weights import stored
from ckptctl.lineage.weights.stored import Entry
from ckptctl.model import Run
from ckptctl.session import Session
from ckptctl.storage import Storage


class Held:
    """The sampled saves that have children."""

    def __init__(self, session: Session, edges: Iterable[Edge]) -> None:
        self._session = session
        self._children: dict[tuple[str, int | None], list[Edge]] = {}
        for edge in edges:
            for step in edge.possible_steps:
                self._children.setdefault((edge.parent, step), []).append(edge)
        entries = session.try_index(stored.with_steps) or []
        self._current = {(e.location, e.signature) for e in entries if e.status == "present"}
        self._by_name: dict[str, list[Entry]] = {}
        for entry in (entry for entry in entries if (entry.run, entry.step) in self._children):
            self._by_name.setdefault(entry.path, []).append(entry)
        self._missing: dict[tuple[str, str], bool] = {}

    def carried_to(self, storage: Storage, run: Run) -> Iterator[Edge]:
        """From a run that is gone, or has this one's name. If it is still there, on a guess."""
        root, found = storage.real(run.path), dict[Edge, None]()
        for source in sampling.of_run(run, root):
            if (source.entry.location, source.entry.signature) in self._current:
                continue
            others = [
                entry
                for entry in self._by_name.get(source.entry.path, ())
                if entry.run != root
                and (text.name(entry.run) == text.name(root) or self._gone(storage, root, entry))
            ]
            for entry, sure in self._alike(storage, source, others):
                doubt = not (sure and self._gone(storage, root, entry))
                for edge in self._children[entry.run, entry.step]:
                    found[replace(edge, parent=root, guess=edge.guess or doubt)] = None
        return iter(found)

    def _gone(self, storage: Storage, root: str, entry: Entry) -> bool:
        key = root.rpartition("://")[0], entry.run
        if key not in self._missing:
            self._missing[key] = evidence.is_missing(storage, root, entry.run)
        return self._missing[key]

    def _alike(
        self, storage: Storage, source: Source, others: list[Entry]
    ) -> Iterator[tuple[Entry, bool]]:
        """Those that this save may be, and whether it is. Without its file times, it is sampled."""
        new = None
        for entry in others:
            if entry.signature == source.entry.signature:
                yield entry, True
            elif source.whole:
                new = new or sampling.sample_of(storage, source)
                if isinstance(new, Skipped):
                    yield entry, False
                elif self._session.try_index(sampling.same_weights, entry, new):
                    yield entry, True
