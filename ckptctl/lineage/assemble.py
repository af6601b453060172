"""Put one run's relatives and provenance together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, proxy

from ckptctl import records, text
from ckptctl.errors import InputError, NothingSaved
from ckptctl.lineage import indexed_runs, indexed_trials
from ckptctl.lineage.evidence import real
from ckptctl.lineage.family import Family
from ckptctl.lineage.graph import Lineage, Node
from ckptctl.lineage.joins import RowMatcher
from ckptctl.lineage.recorded import Origins
from ckptctl.scan.adapters import Adapter
from ckptctl.scan.load import Scan
from ckptctl.scan.models import Model
from ckptctl.session import Session
from ckptctl.storage import Storage

# A report asks about many runs, which share their relatives. The first item tells a stale entry.
_shared: WeakKeyDictionary[Session, tuple[int | None, Family, RowMatcher | None]] = (
    WeakKeyDictionary()
)


@dataclass
class Members:
    """What a command has seen under its paths."""

    runs: dict[str, Origins] = field(default_factory=dict)
    models: list[Model] = field(default_factory=list)
    adapters: list[Adapter] = field(default_factory=list)  # of the models in no run

    def family(self, session: Session) -> Family:
        """One that knows them all, with or without the index."""
        family = Family(session)
        family.models = {real(model.path) for model in self.models}
        family.recorded.show(dict.fromkeys(model.path for model in self.models), self.adapters)
        for path, origins in self.runs.items():
            family.recorded.show({path: ()}, *origins)
        return family


def of_folder(session: Session, folder: str, members: Members, run: str | None = None) -> Lineage:
    """`run` is the one that the folder stands for in other commands, if there is one."""
    family = members.family(session)
    paths = sorted({*map(real, members.runs), *family.models})
    edges, top = family.around(paths), real(folder)
    ends = (end for edge in edges for end in (edge.parent, edge.child))
    nodes = {path: family.relative(path).node for path in (*paths, *ends)}
    if run:
        attached = records.read(session.open(run)[0], run).provenance
        own = _lineage(session, family, real(run), None, _provenance(session, run, attached))
    else:
        nodes.setdefault(top, Node(top, kind="folder"))
        inside = {*paths}
        ancestors = tuple(edge for edge in edges if edge.parent not in inside)
        descendants = tuple(edge for edge in edges if edge.parent in inside)
        own = Lineage(top, None, ancestors, descendants, nodes, {}, session.options.depth.name)
    return replace(own, nodes=nodes, folder=top, members=tuple(paths), edges=tuple(edges))


def of_scan(
    session: Session, storage: Storage, scan: Scan, origins: Origins, step: int | None
) -> Lineage:
    root, family = scan.run.path, _known(session)[0]
    if _shared[session][0] is None:  # there is no index to have told
        family = Members({root: origins}).family(session)
    relative = family.add(storage, root, scan)
    if (
        step is not None
        and step not in relative.steps
        and all(step not in e.possible_steps for e in relative.edges)
    ):
        raise InputError(
            f"{root} has no checkpoint of step {step}. See: ckptctl ls {text.quote(root)}"
        )
    values = _provenance(session, root, scan.records.provenance)
    return _lineage(session, family, relative.node.path, step, values)


def of_records(
    session: Session, storage: Storage, root: str, members: Members, step: int | None
) -> Lineage:
    """For a model, or a directory where nothing has been saved yet."""
    kept, family = records.read(storage, root), members.family(session)
    relative = family.add(storage, root, None, kept.lineage)
    if members.models and step is not None:
        raise InputError(f"{root} is an exported model, which has no steps. Leave out @{step}.")
    if not (members.models or relative.edges or kept.provenance):
        raise NothingSaved(f"{root} holds no run that ckptctl reads, and no lineage.")
    values = _provenance(session, root, kept.provenance)
    return _lineage(session, family, relative.node.path, step, values)


def _known(session: Session) -> tuple[Family, RowMatcher | None]:
    written = session.try_index(indexed_runs.writes)
    if session not in _shared or _shared[session][0] != written:
        matcher = session.try_index(indexed_trials.matcher)
        _shared[session] = written, Family(proxy(session)), matcher
    return _shared[session][1:]


def _provenance(session: Session, root: str, attached: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest and the trial rows as one. Where they disagree, a key lists every value."""
    matcher = _known(session)[1]
    hits = matcher.hits(root, real(root)) if matcher else []
    rows = (session.try_index(indexed_trials.one, hit.source, hit.line) for hit in hits)
    found: dict[str, list[Any]] = {key: [value] for key, value in attached.items()}
    for key, cell in (item for row in rows if row for item in row.cells.items()):
        if cell not in map(str, found.setdefault(key, [])):
            found[key].append(cell)
    return {key: own if own[1:] else own[0] for key, own in found.items()}


def _lineage(
    session: Session, family: Family, root: str, step: int | None, values: Mapping[str, Any]
) -> Lineage:
    ancestors = family.walk(root, up=True)
    descendants = family.walk(
        root, False, lambda e: e.parent != root or step in (None, *e.possible_steps)
    )
    paths = [root, *(e.parent for e in ancestors), *(e.child for e in descendants)]
    nodes = {path: family.relative(path).node for path in paths}
    checked = session.options.depth.name
    return Lineage(root, step, tuple(ancestors), tuple(descendants), nodes, values, checked)
