"""Follow the evidence from one run to its ancestors and descendants."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ckptctl import records
from ckptctl.analysis import cadence, timeline
from ckptctl.errors import CkptctlError
from ckptctl.formats.base import Options, RunLocation
from ckptctl.lineage import attempts, evidence, graph
from ckptctl.lineage.content import RunFingerprints
from ckptctl.lineage.graph import Edge, Node, State
from ckptctl.model import Depth, Run
from ckptctl.records.links import Link
from ckptctl.scan import archived, checks, load, models
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage, Tree

_NOT_THERE = "not found"


@dataclass(frozen=True)
class Relative:
    node: Node
    edges: list[Edge]
    weights: RunFingerprints
    steps: dict[int | None, State]  # what became of each


def _steps(scan: Scan | None, weights: RunFingerprints) -> dict[int | None, State]:
    if scan is None:
        return {save.step: "pruned" for save in weights.checkpoints if save.status == "pruned"}
    states: dict[int | None, State] = {
        save.step: "pruned" if save.status == "pruned" else "swept" for save in weights.checkpoints
    }
    pruned = (e for change in scan.changes if change.kind.removes_saves for e in change.saves)
    states.update({entry.step: "pruned" for entry in pruned})
    states.update({one.what.step: "archived" for one in archived.away(scan)})
    for checkpoint in scan.run.checkpoints:
        save = checkpoint.saves[0]
        if save.presence == "present" and (save.files or scan.depth is Depth.state):
            states[checkpoint.step] = "present"
        else:
            states.setdefault(checkpoint.step, "swept" if save.presence == "swept" else "gone")
    return states


class Family:
    """Looks at each relative once, and no deeper than its listing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._evidence = evidence.Evidence(session)
        self.recorded = self._evidence.recorded
        self.models: set[str] = set()  # named alone, one of these might pass for a lone save
        self._relatives: dict[str, Relative] = {}
        # Those of the paths that the user named.
        self._stores = {f.path.partition("://")[0]: f.storage for f in session.finders}

    def add(
        self, storage: Storage, root: str, scan: Scan | None, own: Iterable[Link] = ()
    ) -> Relative:
        """A run or a model that the user named. A run has been scanned."""
        if "://" in root:
            self._stores[root.partition("://")[0]] = storage
        relative = self._relatives[evidence.real(root)] = self._relative(storage, root, scan, own)
        return relative

    def relative(self, path: str) -> Relative:
        if path not in self._relatives:
            try:
                self._relatives[path] = self._read(path)
            except CkptctlError as error:
                self._session.observer.warn(f"{path} could not be looked at: {error}")
                self._relatives[path] = self._relative(None, path, None, (), "could not be read")
        return self._relatives[path]

    def _read(self, path: str) -> Relative:
        session, storage = self._session, self._stores.get(path.partition("://")[0])
        if kind := self.recorded.outside(path):
            nothing = self._evidence.remembered(path)
            return Relative(Node(path, kind=kind), self.recorded.edges(path), nothing, {})
        if storage is None:
            # Anyone can write a URL in a state file or a record: go only where the user has.
            if not path.startswith("/") and path not in self._evidence.indexed:
                return self._relative(None, path, None, (), "on another store; index it to follow")
            storage = session.open(path)[0]
        if storage.kind(path) != "dir":
            return self._relative(None, path, None, (), _NOT_THERE)
        # The user's world size and patterns describe the run that they named.
        options = Options(Depth.files)
        sites = Finder(storage, path, options).at_top
        if not sites or path in self.models:
            return self._relative(storage, path, None, records.read(storage, path).lineage)
        found = Found(sites[0], Tree(storage))
        scan = checks.retry_if_files_vanish(found, options, lambda found: load.scan(found, options))
        if scan.records_error:
            session.observer.warn(f"{scan.records_error} Its links are not shown.")
        return self._relative(storage, path, scan, ())

    def _life(self, path: str, scan: Scan | None) -> attempts.Life:
        spelled = self._evidence.indexed.get(evidence.real(path))
        site = scan.site if scan and not spelled else RunLocation(*spelled or (path, ""))
        memory = self._session.recall(site)
        if scan is None:
            run, line = Run(path, "", (), ()), list(memory.history)
        else:
            past = memory.history if memory.is_of(scan) else ()
            run, line = scan.run, timeline.whole_life(scan.run, [*scan.history, *past])
        return attempts.life(run, cadence.measure(run, line))

    def _relative(
        self,
        storage: Storage | None,
        path: str,
        scan: Scan | None,
        own: Iterable[Link],
        absent: str | None = None,
    ) -> Relative:
        known = self._evidence
        weights = known.fingerprints(scan) if scan else known.remembered(path)
        matches = known.content_matches(storage, weights)
        edges = [
            *known.declared(storage, path, scan.records.lineage if scan else own),
            *known.listed_parents(storage, path, scan),
            *known.listing_children(path, [s.path for s in scan.run.series] if scan else [path]),
            *(evidence.content_edge(match) for match in matches if not known.is_refuted(match)),
            *self.recorded.edges(evidence.real(path)),
            *known.sampled(evidence.real(path)),
        ]
        model = models.at(storage, storage.list(path)) if storage and not scan else None
        node = Node(
            evidence.real(path), self._life(path, scan), absent, model.kind if model else "run"
        )
        steps: dict[int | None, State] = {None: "present"} if model else _steps(scan, weights)
        return Relative(node, graph.merged(edges), weights, steps)

    def _with_state(self, edge: Edge) -> Edge:
        parent = self.relative(edge.parent)
        absent = parent.node.absent
        otherwise: State = "missing" if absent == _NOT_THERE else "unknown" if absent else "gone"
        states = [parent.steps.get(step, otherwise) for step in edge.steps or [edge.step]]
        state, note = "present" if "present" in states else states[0], edge.note
        if parent.node.kind in ("hub", "path"):
            state = "unknown"
        elif edge.final_model and self.recorded.places.holds_model(edge.parent):
            state = "present"
        now = {save.fingerprint for save in parent.weights.saves if save.step == edge.step}
        if edge.fingerprint and now and not now & {None, edge.fingerprint}:
            note = "the parent has saved this step again since, with other content"
        return replace(edge, state=state, note=note)

    def around(self, members: Sequence[str]) -> list[Edge]:
        """The edges among these, their ancestors and their descendants."""
        found: dict[Edge, None] = {}
        for up in (True, False):
            seen, pending = {*members}, deque(members)
            while pending:
                path = pending.popleft()
                for edge in self.relative(path).edges:
                    near, far = (edge.child, edge.parent) if up else (edge.parent, edge.child)
                    if near == path and self._stands(edge):
                        found[edge] = None
                        pending += {far} - seen
                        seen.add(far)
        once = {(edge.parent, edge.child, edge.step): edge for edge in reversed(found)}
        return sorted(map(self._with_state, once.values()), key=graph.order)

    def _stands(self, edge: Edge) -> bool:
        """A guess at a parent gives way to what is known of the child, from any side."""
        return not edge.gives_way or edge in self.relative(edge.child).edges

    def walk(
        self, start: str, up: bool, follow: Callable[[Edge], bool] = lambda _: True
    ) -> list[Edge]:
        """Nearest first. Guesses can form a ring, so no edge leads back to the start."""
        found, seen, pending = [], {start}, deque([start])
        while pending:
            path = pending.popleft()
            for edge in self.relative(path).edges:
                near, far = (edge.child, edge.parent) if up else (edge.parent, edge.child)
                if near != path or far == start or not (follow(edge) and self._stands(edge)):
                    continue
                found.append(self._with_state(edge))
                if far not in seen:
                    seen.add(far)
                    pending.append(far)
        return found
