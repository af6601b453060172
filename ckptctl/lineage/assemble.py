"""Put one run's relatives and provenance together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, proxy

from ckptctl import records, text
from ckptctl.errors import InputError, NothingSaved
from ckptctl.lineage import indexed_runs, indexed_trials
from ckptctl.lineage.evidence import real
from ckptctl.lineage.family import Family, Relative
from ckptctl.lineage.graph import Lineage
from ckptctl.lineage.joins import RowMatcher
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage

# A report asks about many runs, which share their relatives. The first item tells a stale entry.
_shared: WeakKeyDictionary[Session, tuple[int | None, Family, RowMatcher | None]] = (
    WeakKeyDictionary()
)


def of_scan(session: Session, storage: Storage, scan: Scan, step: int | None) -> Lineage:
    root = scan.run.path
    relative = _known(session)[0].add(storage, root, scan)
    if (
        step is not None
        and step not in relative.steps
        and all(e.step != step for e in relative.edges)
    ):
        raise InputError(
            f"{root} has no checkpoint of step {step}. See: ckptctl ls {text.quote(root)}"
        )
    return _lineage(session, relative, step, _provenance(session, root, scan.records.provenance))


def of_records(session: Session, storage: Storage, root: str, step: int | None) -> Lineage:
    """For a directory where nothing has been saved yet."""
    kept = records.read(storage, root)
    relative = _known(session)[0].add(storage, root, None, kept.lineage)
    if not relative.edges and not kept.provenance:
        raise NothingSaved(f"{root} holds no run that ckptctl reads, and no lineage.")
    return _lineage(session, relative, step, _provenance(session, root, kept.provenance))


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
    session: Session, relative: Relative, step: int | None, values: Mapping[str, Any]
) -> Lineage:
    family, root = _known(session)[0], relative.node.path
    ancestors = family.walk(root, up=True)
    descendants = family.walk(root, False, lambda e: e.parent != root or step in (None, e.step))
    paths = [root, *(e.parent for e in ancestors), *(e.child for e in descendants)]
    nodes = {path: family.relative(path).node for path in paths}
    checked = session.options.depth.name
    return Lineage(root, step, tuple(ancestors), tuple(descendants), nodes, values, checked)
