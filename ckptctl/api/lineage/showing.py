"""`lineage show`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack
from weakref import WeakKeyDictionary, proxy

from ckptctl import records, text
from ckptctl.api.lineage import provenance
from ckptctl.errors import InputError, NothingSaved
from ckptctl.lineage import evidence, indexed_runs, indexed_trials, places
from ckptctl.lineage.family import Family, Member
from ckptctl.lineage.graph import Lineage
from ckptctl.scan import checks
from ckptctl.session import Path, Session, Settings
from ckptctl.survey.survey import AnalysedRun, analyse

# A report asks about many runs, which share their relatives.
_shared: WeakKeyDictionary[Session, tuple[object, Family, provenance.Rows]] = WeakKeyDictionary()


def _context(session: Session) -> tuple[Family, provenance.Rows]:
    written = session.try_index(indexed_runs.writes)
    if session not in _shared or _shared[session][0] != written:
        weak, matcher = proxy(session), session.try_index(indexed_trials.matcher)
        _shared[session] = written, Family(weak), provenance.Rows(weak, matcher)
    return _shared[session][1:]


def _lineage(
    session: Session, member: Member, step: int | None, values: Mapping[str, Any]
) -> Lineage:
    family, root = _context(session)[0], member.node.path
    ancestors = family.walk(root, up=True)
    descendants = family.walk(root, False, lambda e: e.parent != root or step in (None, e.step))
    paths = [root, *(e.parent for e in ancestors), *(e.child for e in descendants)]
    nodes = {path: family.member(path).node for path in paths}
    checked = session.options.depth.name
    return Lineage(root, step, tuple(ancestors), tuple(descendants), nodes, values, checked)


def of_survey(session: Session, survey: AnalysedRun, step: int | None = None) -> Lineage:
    """The lineage of a run that has been scanned. It knows only the runs indexed so far."""
    scan, (family, rows) = survey.scan, _context(session)
    root = scan.run.path
    member = family.add(survey.storage, root, scan)
    if step is not None and step not in member.steps and all(e.step != step for e in member.edges):
        raise InputError(
            f"{root} has no checkpoint of step {step}. See: ckptctl ls {text.quote(root)}"
        )
    return _lineage(session, member, step, rows.of_run(root, scan.records.provenance))


def show(run: Path, step: int | None = None, **settings: Unpack[Settings]) -> Lineage:
    """A run's relatives, attempts and provenance. `run` may be `PATH@STEP`."""
    if settings.get("check") == "data":  # no evidence lies in the tensors
        settings["check"] = "index"
    with Session(settings) as session:
        path, step = places.with_step(session, run, step)
        storage, root, found = places.place(session, path)
        if found is None:
            kept = records.read(storage, root)
            family, rows = _context(session)
            member = family.add(storage, root, None, kept.lineage)
            if not member.edges and not kept.provenance:
                raise NothingSaved(f"{root} holds no run that ckptctl reads, and no lineage.")
            return _lineage(session, member, step, rows.of_run(root, kept.provenance))
        memory = session.recall(found.site)
        scan = checks.everything(found, session.options, memory.results())
        if scan.run.over_limit:
            raise InputError(scan.run.over_limit)
        if scan.records_error:
            session.observer.warn(f"{scan.records_error} Its links and manifest are not shown.")
        else:
            evidence.remember(session, storage, root, scan.records.lineage)
        return of_survey(session, analyse(session, storage, scan, memory), step)
