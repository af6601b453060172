"""`audit`, `verify` and `index`: what is wrong, across ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Unpack

from ckptctl.errors import InputError, NoUsableCheckpoint
from ckptctl.lineage import indexed_records
from ckptctl.model import Finding
from ckptctl.scan.unread import Unread, sizes
from ckptctl.session import Failure, Paths, Session, Settings, as_list
from ckptctl.survey import exported, passed_over
from ckptctl.survey.audits import audits
from ckptctl.survey.exported import ExportedModel
from ckptctl.survey.summary import RunAudit as RunAudit
from ckptctl.survey.summary import max_age_limit, only_step, summarise


@dataclass(frozen=True)
class Audit:
    runs: tuple[RunAudit, ...]
    failures: tuple[Failure, ...] = ()  # what could not be read
    unread: tuple[Unread, ...] = ()  # in the runs and outside them
    _outside: tuple[Finding, ...] = field(default=(), repr=False)  # of what is in no run
    models: tuple[ExportedModel, ...] = ()  # in the runs and outside them

    @property
    def ok(self) -> bool:
        """Everything was read, and no finding is an error."""
        errors = any(run.count("error") for run in self.runs)
        return not (self.failures or errors or any(model.findings for model in self.models))

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [run.to_json() for run in self.runs],
            "failures": [failure._asdict() for failure in self.failures],
            "unread": [item._asdict() for item in self.unread],
            "models": [model.to_json() for model in self.models],
        }


def _add_missing_bases(session: Session, runs: list[RunAudit]) -> list[ExportedModel]:
    """To these runs' findings. Returns the models that are in no run, with theirs."""
    if not any(r._adapters for r in runs) and not any(
        f.passed_over.models for f in session.finders
    ):
        return []
    from ckptctl.lineage.recorded import Recorded

    known = Recorded(session)
    known.show({run.path: () for run in runs})
    for n, run in ((n, run) for n, run in enumerate(runs) if run._adapters):
        findings = exported.with_missing_bases(run.findings, known, run._adapters)
        runs[n] = replace(run, findings=findings)
    return exported.outside_runs(session, known)


def _result(session: Session, runs: list[RunAudit]) -> Audit:
    if session.settings.get("scheduler"):  # they arrive as they finish
        runs.sort(key=lambda run: run.path.split("/"))
    unread = passed_over.unknown(session, (file for run in runs for file in run._unread))
    models = _add_missing_bases(session, runs)
    outside = (*(f for model in models for f in model.findings), *passed_over.outside_runs(session))
    models += [model for run in runs for model in run._models]
    return Audit(tuple(runs), tuple(session.failures), sizes(unread), outside, tuple(models))


def audit(
    paths: Paths,
    *,
    max_age: str | timedelta | None = None,
    where: Sequence[str] = (),
    **settings: Unpack[Settings],
) -> Audit:
    """Find what is wrong. `max_age` is a duration, or save intervals such as "3x"."""
    limit = max_age_limit(max_age)
    with Session(settings) as session:
        try:
            return _result(session, [*audits(session, paths, limit, where, shows_unread=True)])
        except NoUsableCheckpoint:  # an adapter with no base matters more than that no run is here
            if (result := _result(session, [])).ok:
                raise
            return result


def verify(paths: Paths, *, step: int | None = None, **settings: Unpack[Settings]) -> Audit:
    """Check every byte, or with `step` those of one checkpoint. Goes on where it was stopped."""
    from ckptctl.survey.survey import surveys

    with Session({**settings, "check": "data"}) as session:
        runs = [summarise(s) for s in surveys(session, paths, step=step, shows_unread=step is None)]
        if step is None:
            return _result(session, runs)
        if not runs and not session.failures:
            raise InputError(f"No run found has step {step}. `ckptctl ls` shows the steps.")
        return _result(session, [only_step(run, step) for run in runs])


def index(paths: Paths, **settings: Unpack[Settings]) -> Audit:
    """Scan into the index. Unlike the other commands, fails if it cannot be written."""
    with Session(settings) as session:
        session.needs_index = True
        session.index()
        try:
            return _result(session, [*audits(session, paths)])
        except NoUsableCheckpoint:
            if not (result := _result(session, [])).models:
                raise
            return result


def forget(paths: Paths, **settings: Unpack[Settings]) -> list[str]:
    """Drop the runs at or under these paths from the index, and return them. Changes no run."""
    from ckptctl.database import changes, samples, scans

    with Session(settings) as session:
        places = [session.open(path) for path in as_list(paths)]
        # Samples go by real paths.
        tops = tuple(f"{top.rstrip('/')}/" for s, path in places for top in (path, s.real(path)))
        known = scans.paths(session.index())
        known += sorted(
            {*changes.runs(session.index()), *samples.runs(session.index())}.difference(known)
        )
        known += sorted({*indexed_records.holders(session.index())}.difference(known))
        dropped = [path for path in known if f"{path}/".startswith(tops)]
        scans.forget(session.index(), dropped)
        return dropped
