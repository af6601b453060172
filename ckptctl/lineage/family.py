"""Follow the evidence from one run to its ancestors and descendants."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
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
from ckptctl.scan import archived, checks, load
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
        self._relatives: dict[str, Relative] = {}
        self._stores: dict[str, Storage] = {}  # those of the paths that the user named

    def add(
        self, storage: Storage, root: str, scan: Scan | None, own: Iterable[Link] = ()
    ) -> Relative:
        """A run that the user named, and that has been scanned."""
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
        if not sites:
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
        edges = [
            *known.declared(storage, path, scan.records.lineage if scan else own),
            *known.listed_parents(storage, path, scan),
            *known.listing_children(path, [s.path for s in scan.run.series] if scan else [path]),
            *map(evidence.content_edge, known.content_matches(storage, weights)),
            *known.sampled(evidence.real(path)),
        ]
        node = Node(evidence.real(path), self._life(path, scan), absent)
        return Relative(node, graph.merged(edges), weights, _steps(scan, weights))

    def _with_state(self, edge: Edge) -> Edge:
        parent = self.relative(edge.parent)
        absent = parent.node.absent
        otherwise: State = "missing" if absent == _NOT_THERE else "unknown" if absent else "gone"
        state, note = parent.steps.get(edge.step, otherwise), edge.note
        now = {save.fingerprint for save in parent.weights.saves if save.step == edge.step}
        if edge.fingerprint and now and not now & {None, edge.fingerprint}:
            note = "the parent has saved this step again since, with other content"
        return replace(edge, state=state, note=note)

    def walk(
        self, start: str, up: bool, follow: Callable[[Edge], bool] = lambda _: True
    ) -> list[Edge]:
        """Nearest first. Guesses can form a ring, so no edge leads back to the start."""
        found, seen, pending = [], {start}, deque([start])
        while pending:
            path = pending.popleft()
            for edge in self.relative(path).edges:
                near, far = (edge.child, edge.parent) if up else (edge.parent, edge.child)
                if near != path or far == start or not follow(edge):
                    continue
                found.append(self._with_state(edge))
                if far not in seen:
                    seen.add(far)
                    pending.append(far)
        return found
