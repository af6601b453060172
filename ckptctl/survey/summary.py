"""One analysed run, cut down to what `audit`, `verify` and the report say of it."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ckptctl import text, units
from ckptctl.analysis import overview
from ckptctl.analysis.overview import Overview
from ckptctl.model import File, Finding
from ckptctl.scan.adapters import Adapter
from ckptctl.survey.exported import ExportedModel

if TYPE_CHECKING:
    from ckptctl.survey.survey import AnalysedRun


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
    _unread: tuple[File, ...] = field(default=(), repr=False)
    _models: tuple[ExportedModel, ...] = field(default=(), repr=False)
    _adapters: tuple[Adapter, ...] = field(default=(), repr=False)

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        content = {name: value for name, value in vars(self).items() if name[0] != "_"}
        findings = [{**asdict(f), "ranks": [*f.ranks], "steps": [*f.steps]} for f in self.findings]
        latest = self.latest and asdict(self.latest)
        return {**content, "ranks": [*self.ranks], "latest": latest, "findings": findings}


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
        stalled_seconds=survey.speed.stalled_seconds,
        live=survey.live,
        _overview=overview.draw(run, survey.latest),
        _unread=survey.scan.passed_over.unknown,
        _models=tuple(ExportedModel.of(m, run.path) for m in survey.scan.passed_over.models),
        _adapters=survey.origins.adapters,
    )


def max_age_limit(given: str | timedelta | None) -> tuple[float, bool] | None:
    if given is None:
        return None
    times = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?x", str(given).strip().lower())
    if times and float(times[1]) > 0:
        return float(times[1]), True
    return units.seconds(given, "--max-age"), False


def only_step(run: RunAudit, step: int) -> RunAudit:
    """The question was about one checkpoint, so other steps' damage is no answer to it."""
    about = (f for f in run.findings if step in f.steps or not f.steps)
    columns = [n for n, own in enumerate(run._overview.steps) if own == step]
    codes = {"broken-save", "no-data", "missing-rank", "unchecked"}
    if any(row.cells[n] == overview.DIVERGED for row in run._overview.rows for n in columns):
        about = (replace(f, severity="error") if f.code == "diverged" else f for f in about)
        codes.add("diverged")
    findings = [f for f in about if f.code in codes]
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
