"""`audit`, `verify` and `index`: what is wrong, across ranks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any, Unpack

from ckptctl import text, units
from ckptctl.analysis import overview
from ckptctl.analysis.overview import Overview
from ckptctl.database import scans
from ckptctl.errors import InputError
from ckptctl.model import Finding
from ckptctl.session import Failure, Paths, Session, Settings, as_list
from ckptctl.survey.survey import AnalysedRun, surveys


@dataclass(frozen=True)
class ResumePoint:
    step: int | None
    path: str
    time: float | None
    estimated: bool  # `time` comes from the files


@dataclass(frozen=True)
class RunAudit:
    path: str
    format: str
    ranks: tuple[int, ...]
    checked: str
    latest: ResumePoint | None
    findings: tuple[Finding, ...]
    checkpoints: int
    bytes: int
    stalled_seconds: float
    live: bool
    _overview: Overview = field(repr=False)

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        content = {name: value for name, value in vars(self).items() if name[0] != "_"}
        findings = [{**asdict(f), "ranks": [*f.ranks], "steps": [*f.steps]} for f in self.findings]
        latest = self.latest and asdict(self.latest)
        return {**content, "ranks": [*self.ranks], "latest": latest, "findings": findings}


@dataclass(frozen=True)
class Audit:
    runs: tuple[RunAudit, ...]
    failures: tuple[Failure, ...] = ()  # what could not be read

    @property
    def ok(self) -> bool:
        """Everything was read, and no finding is an error."""
        return not self.failures and not any(run.count("error") for run in self.runs)

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [run.to_json() for run in self.runs],
            "failures": [failure._asdict() for failure in self.failures],
        }


def summarise(survey: AnalysedRun) -> RunAudit:
    run, latest = survey.scan.run, None
    if survey.latest is not None:
        best = run.checkpoints[survey.latest]
        latest = ResumePoint(best.step, best.saves[0].path, best.time, best.estimated)
    return RunAudit(
        path=run.path,
        format=run.format,
        ranks=run.ranks,
        checked=survey.scan.depth.name,
        latest=latest,
        findings=survey.findings,
        checkpoints=sum(not checkpoint.gone for checkpoint in run.checkpoints),
        bytes=sum(checkpoint.bytes for checkpoint in run.checkpoints),
        stalled_seconds=survey.cadence.stalled_seconds,
        live=survey.live,
        _overview=overview.draw(run, survey.latest),
    )


def max_age_limit(given: str | timedelta | None) -> tuple[float, bool] | None:
    if given is None:
        return None
    times = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?x", str(given).strip().lower())
    if times and float(times[1]) > 0:
        return float(times[1]), True
    return units.seconds(given, "--max-age"), False


def _result(session: Session, runs: list[RunAudit]) -> Audit:
    if session.settings.get("scheduler"):  # they arrive as they finish
        runs.sort(key=lambda run: run.path.split("/"))
    return Audit(tuple(runs), tuple(session.failures))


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
        return _result(
            session, [summarise(survey) for survey in surveys(session, paths, limit, where=where)]
        )


def verify(paths: Paths, *, step: int | None = None, **settings: Unpack[Settings]) -> Audit:
    """Check every byte, or with `step` those of one checkpoint. Goes on where it was stopped."""
    with Session({**settings, "check": "data"}) as session:
        runs = [summarise(survey) for survey in surveys(session, paths, step=step)]
        if step is None:
            return _result(session, runs)
        if not runs and not session.failures:
            raise InputError(f"No run found has step {step}. `ckptctl ls` shows the steps.")
        return _result(session, [_only(run, step) for run in runs])


def _only(run: RunAudit, step: int) -> RunAudit:
    """The question was about one checkpoint, so other steps' damage is no answer to it."""
    about = (f for f in run.findings if step in f.steps or not f.steps)
    findings = [
        f for f in about if f.code in ("broken-save", "no-data", "missing-rank", "unchecked")
    ]
    columns = [n for n, own in enumerate(run._overview.steps) if own == step]
    short = [
        rank
        for row in run._overview.rows
        if all(row.cells[n] in (overview.MISSING, overview.PRUNED, overview.NONE) for n in columns)
        and any(row.cells[n] != overview.NONE for n in columns)
        for rank in row.ranks
    ]
    if short and not any(finding.severity == "error" for finding in findings):
        message = f"Step {step} has no files from {text.writers(short)}."
        hint, ranks = f"ckptctl ls {text.quote(run.path)}", [r for r in short if r is not None]
        findings.insert(0, Finding("broken-save", "error", message, hint, (*ranks,), (step,)))
    return replace(run, findings=tuple(findings))


def index(paths: Paths, **settings: Unpack[Settings]) -> Audit:
    """Scan into the index. Unlike the other commands, fails if it cannot be written."""
    with Session(settings) as session:
        session.needs_index = True
        session.index()
        return _result(session, [summarise(survey) for survey in surveys(session, paths)])


def forget(paths: Paths, **settings: Unpack[Settings]) -> list[str]:
    """Drop the runs at or under these paths from the index, and return them. Changes no run."""
    with Session(settings) as session:
        tops = tuple(f"{session.open(path)[1].rstrip('/')}/" for path in as_list(paths))
        known = (row["path"] for row in scans.runs(session.index()))
        dropped = [path for path in known if f"{path}/".startswith(tops)]
        scans.forget(session.index(), dropped)
        return dropped
