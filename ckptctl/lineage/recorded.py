"""`recorded` evidence: what an adapter or a trainer wrote down about where it began."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.trail import Trail
from ckptctl.lineage import bases, indexed_records, indexed_runs, resumes, secrets, spelling
from ckptctl.lineage.bases import Base
from ckptctl.lineage.graph import Edge, NodeKind
from ckptctl.lineage.places import Places
from ckptctl.model import Depth, Moment
from ckptctl.scan import adapters
from ckptctl.scan.adapters import Adapter
from ckptctl.scan.load import Scan
from ckptctl.scan.models import Model
from ckptctl.session import Session
from ckptctl.storage import Storage


class Origins(NamedTuple):
    """What one run's files say."""

    adapters: tuple[Adapter, ...] = ()
    trail: Trail | None = None


def of_run(storage: Storage, scan: Scan, line: Sequence[Moment]) -> Origins:
    """With the adapters exported in its directory. `line` has the saves that are gone too."""
    run, trail = scan.run, None
    exported = of_models(storage, scan.passed_over.models)
    saved = adapters.read(storage, dict.fromkeys(adapters.in_saves(run), run.path))
    if saved or scan.depth >= Depth.index:
        with suppress(StorageError):  # the checks report a file that cannot be read
            trail = registry.get(run.format).trail(storage, run, [moment.step for moment in line])
    output = trail.output if trail else None
    found = [a._replace(output=output) if a.holder == run.path else a for a in (*saved, *exported)]
    return Origins(tuple(found), trail)


def of_models(storage: Storage, models: Iterable[Model]) -> list[Adapter]:
    return adapters.read(storage, {m.path: m.path for m in models if m.kind == "adapter"})


def remember_run(session: Session, scan: Scan, origins: Origins) -> None:
    run, models = scan.run, scan.passed_over.models
    remember_models(session, models, origins.adapters)
    saved = [a for a in origins.adapters if all(a.path != model.path for model in models)]
    # An adapter in an archive will want its base when it comes back.
    if scan.depth > Depth.state and (saved or any(c.weights_whole for c in run.checkpoints)):
        session.try_index(indexed_records.set_adapters, run.path, run.format, saved)
    if origins.trail and origins.trail.saves:
        session.try_index(indexed_records.set_trail, run.path, origins.trail)


def remember_models(session: Session, models: Iterable[Model], found: Iterable[Adapter]) -> None:
    by_path = {adapter.path: [adapter] for adapter in found}
    for path in (model.path for model in models if model.kind == "adapter"):
        own = by_path.get(path, [])
        session.try_index(indexed_records.set_adapters, path, indexed_records.MODEL, own)


def _by_end(edges: Iterable[Edge]) -> dict[str, list[Edge]]:
    found: dict[str, list[Edge]] = {}
    for edge in edges:
        for end in (edge.parent, edge.child):
            found.setdefault(end, []).append(edge)
    return found


class Recorded:
    """What one command has seen, with what the index remembers of other places."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[str, Iterable[str] | None] = {}
        self._adapters: list[Adapter] = []
        self._trails: dict[str, Trail] = {}
        self.searched: set[str] = set()  # real paths. An adapter that is not there is gone

    def show(
        self,
        places: Mapping[str, Iterable[str] | None],
        found: Iterable[Adapter] = (),
        trail: Trail | None = None,
    ) -> None:
        """Runs with their members, or models. Show everything before asking anything."""
        self._known |= {p: own for p, own in places.items() if own or p not in self._known}
        self._adapters += found
        self._trails |= dict.fromkeys(places, trail) if trail else {}

    @cached_property
    def places(self) -> Places:
        session = self._session
        indexed = session.try_index(indexed_runs.run_ids) or {}
        known = dict.fromkeys((path for path, _ in indexed), ()) | self._known
        return Places([(finder.storage, finder.path) for finder in session.finders], known)

    @cached_property
    def adapters(self) -> list[Adapter]:
        real, fresh = self.places.real, self._adapters
        stored = self._session.try_index(indexed_records.adapters) or []
        unread = {real(a.path) for a in fresh if a.fault}
        seen = {real(a.holder) for a in fresh}
        others = [
            a
            for a in stored
            if (a.base and real(a.path) in unread)
            or (real(a.holder) not in seen and self._may_remain(a))
        ]
        told = {real(a.path) for a in others if a.base}
        found = [*(a for a in fresh if not (a.fault and real(a.path) in told)), *others]
        moved = self._moved((a.holder, a.base) for a in found)
        return [*{(real(a.holder), a.base): a for a in found if a.holder not in moved}.values()]

    def _may_remain(self, adapter: Adapter) -> bool:
        places = self.places
        if adapter.fault and places.exists(adapter.path) is False:
            return False
        searched = not self.searched.isdisjoint(text.ancestry(places.real(adapter.path)))
        if not searched or places.exists(adapter.path) is not False:
            return True
        change = places.removal(places.real(adapter.path))
        return bool(change and change.shelf)

    def _moved(self, facts: Iterable[tuple[str, object]]) -> set[str]:
        """The old paths of what the index also knows under a new one."""
        alike: dict[tuple[str, object], set[str]] = {}
        for path, fact in facts:
            alike.setdefault((text.name(path), fact), set()).add(path)
        moved: set[str] = set()
        for paths in (paths for paths in alike.values() if len(paths) > 1):
            gone = {path for path in paths if self.places.exists(path) is False}
            moved |= gone if gone != paths else set()
        return moved

    @cached_property
    def _adapter_runs(self) -> set[str]:
        return {self.places.real(a.holder) for a in self.adapters if a.path != a.holder}

    def base(self, adapter: Adapter) -> Base:
        return bases.resolve(adapter, self.places, self._adapter_runs)

    @cached_property
    def _all_trails(self) -> dict[str, Trail]:
        trails = (self._session.try_index(indexed_records.trails) or {}) | self._trails
        moved = self._moved((path, trail.saves[:1]) for path, trail in trails.items())
        return {self.places.real(p): trail for p, trail in trails.items() if p not in moved}

    @cached_property
    def _resumes_by_end(self) -> dict[str, list[Edge]]:
        return _by_end(resumes.edges(self._all_trails))

    def resumed_from(self, path: str) -> list[Edge]:
        """For what a change keeps: with all the guesses, of which `edges` gives few."""
        own = (edge for edge in self._resumes_by_end.get(path, ()) if edge.parent == path)
        return [*own, *self._moved_with(path)]

    @cached_property
    def _resumes_by_name(self) -> dict[str, list[Edge]]:
        """By the parent's."""
        found: dict[str, list[Edge]] = {}
        for path, edges in self._resumes_by_end.items():
            found.setdefault(text.name(path), []).extend(e for e in edges if e.parent == path)
        return found

    def _moved_with(self, path: str) -> Iterator[Edge]:
        """A change reads no history, so it must know the runs of a folder that has since moved."""
        exists = self.places.exists
        for edge in self._resumes_by_name.get(text.name(path), ()):
            if exists(edge.parent) is False:
                way = posixpath.relpath(edge.child, edge.parent).split("/")
                down = [name for name in way if name != ".."]
                child = "/".join([spelling.without(path, len(way) - len(down)), *down])
                if not {path, child} <= self._all_trails.keys() and exists(child):
                    note = f"the two may be {edge.parent} and {edge.child}, moved"
                    yield replace(edge, parent=path, child=child, guess=True, note=note)

    @cached_property
    def _graph(self) -> tuple[dict[str, list[Edge]], dict[str, NodeKind]]:
        outside: dict[str, NodeKind] = {}
        return _by_end(self._base_edges(outside)), outside

    def edges(self, path: str) -> list[Edge]:
        """Those that have this run or model at either end."""
        shown = (e for e in self._resumes_by_end.get(path, ()) if e.likely_resume or not e.guess)
        return [*self._graph[0].get(path, ()), *shown]

    def outside(self, name: str) -> NodeKind | None:
        """For a base that is only a name, at which nothing is to be looked for."""
        return self._graph[1].get(name)

    def _base_edges(self, outside: dict[str, NodeKind]) -> Iterator[Edge]:
        for adapter in (adapter for adapter in self.adapters if adapter.base):
            base, child = self.base(adapter), self.places.real(adapter.holder)
            given, note = secrets.in_text(adapter.base or ""), "the adapter's base"
            if base.sure:
                spot = self.places.spot(base.sure)
                if not base.sure.endswith(f"/{given.strip('./')}"):
                    note += f", given as {given}"
                final = spot.final_model
                yield Edge(spot.node, child, spot.step, "recorded", note=note, final_model=final)
                continue
            name = base.hub or given
            outside[name] = "hub" if base.hub else "path"
            if candidates := [p for p in base.likely or base.possible if self.places.exists(p)]:
                note += f"; it may be {text.some(candidates, 3)}"
            yield Edge(name, child, None, "recorded", note=note)
