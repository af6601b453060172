"""One run's part of the page, small enough to keep for every run of a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis.cadence import Cadence
from ckptctl.lineage.graph import Lineage
from ckptctl.model import Depth, Finding, Run
from ckptctl.views.html import family, maps, speed
from ckptctl.views.html.retention import Timeline

_MESSAGES_SHOWN = 4
_MOST_MESSAGES = 200
_SLOW_SHOWN = 8


class Group(NamedTuple):
    """Findings of one kind that share their advice."""

    severity: str
    code: str
    shown: Sequence[str]
    folded: Sequence[str]
    left_out: int
    hint: str


class Lag(NamedTuple):
    who: str
    usual: float
    longest: float
    percent: float  # of the slowest, for its bar
    slow: bool


class Resume(NamedTuple):
    name: str
    has_step: bool
    path: str
    time: float | None
    estimated: bool


@dataclass(frozen=True)
class Section:
    path: str
    anchor: str
    facts: Sequence[str]
    checked: Depth
    resume: Resume | None
    pointer: str | None  # what the trainer would try, where its series agree
    errors: int
    warnings: int
    bytes: int | None
    stalls: int
    stalled_seconds: float | None  # None where times are unknown
    stalled_percent: float
    findings: Sequence[Group]
    pins: Mapping[int, str]
    map: maps.Map | None
    speed: speed.Charts | None
    pace: str
    lags: Sequence[Lag]
    skew: str
    plan: Timeline | None
    refusal: str | None  # why there is no plan
    family: family.Family

    @property
    def level(self) -> str:
        return "error" if self.errors else "warning" if self.warnings else "ok"

    @property
    def codes(self) -> list[str]:
        """Of the findings that the verdict counts."""
        return list(dict.fromkeys(g.code for g in self.findings if g.severity == self.level))

    @property
    def urgency(self) -> tuple[object, ...]:
        """Sorts the worst first."""
        worst = (not self.errors, bool(self.resume), -self.errors, not self.warnings)
        return (*worst, -(self.stalled_seconds or 0), -self.warnings, self.path.split("/"))


def _groups(findings: Sequence[Finding]) -> list[Group]:
    alike: dict[tuple[str, str, str], list[str]] = {}
    for f in findings:
        alike.setdefault((f.severity, f.code, f.hint), []).append(f.message)
    groups = []
    for (severity, code, hint), messages in alike.items():
        shown = _MESSAGES_SHOWN + (len(messages) == _MESSAGES_SHOWN + 1)
        folded, left_out = messages[shown:_MOST_MESSAGES], len(messages[_MOST_MESSAGES:])
        # The page already shows what `drift` would.
        hint = "" if hint.startswith("ckptctl drift ") else hint
        groups.append(Group(severity, code, messages[:shown], folded, left_out, hint))
    return groups


def _pointer(run: Run) -> str | None:
    targets = {series.pointer for series in run.series}
    named = [c for c in run.checkpoints if any(save.path in targets for save in c.saves)]
    return maps.title(named) if len(named) == 1 else None


def _pace(cadence: Cadence) -> str:
    if not cadence.seconds_per_step:
        return "Speed is unknown: there are no steps with usable times."
    every = cadence.step_interval
    grid = f"every {text.count(every, 'step').replace(',', '')}" if every else "on no fixed grid"
    usual = f", {text.duration(cadence.save_seconds)} apart" if cadence.save_seconds else ""
    source = " Times are estimated from the files." if cadence.estimated else ""
    return f"Usually {cadence.seconds_per_step:.4g} s per step. Saves come {grid}{usual}.{source}"


def _skew(cadence: Cadence) -> tuple[list[Lag], str]:
    slow = cadence.slow
    if not slow:
        if not cadence.skew:
            return [], ""
        worst = text.duration(max(skew.max_seconds for skew in cadence.skew))
        return [], f"No rank is usually slow; the longest lag was {worst}."
    named = {skew.rank for skew in slow}
    # A slow host delays all its ranks alike, so equal lags share a row.
    alike = [[*own] for _, own in groupby(slow, lambda skew: text.duration(skew.median_seconds))]
    rows = [(own, True) for own in alike[:_SLOW_SHOWN]]
    rows.append(([skew for own in alike[_SLOW_SHOWN:] for skew in own], True))
    rows.append(([skew for skew in cadence.skew if skew.rank not in named], False))
    lags = []
    for own, is_slow in (row for row in rows if row[0]):
        who = text.writers(skew.rank for skew in own)
        if len(who) > 20 or not is_slow:
            who = text.count(len(own), "series" if is_slow else "other")
        usual = max(0.0, median(skew.median_seconds for skew in own))
        longest = max(0.0, *(skew.max_seconds for skew in own))
        lags.append(Lag(who, usual, longest, round(100 * usual / slow[0].median_seconds), is_slow))
    behind = text.duration(slow[0].median_seconds)
    up_to = "up to " if len(alike) > 1 else ""
    return lags, f"{text.writers(named).capitalize()} usually finished {up_to}{behind} late."


def draw(
    run: Run,
    latest: int | None,
    cadence: Cadence,
    findings: Sequence[Finding],
    *,
    checked: Depth,
    live: bool,
    pins: Mapping[int, str],
    plan: Timeline | str | None,
    lineage: Lineage,
) -> Section:
    resume = None
    if latest is not None:
        c = run.checkpoints[latest]
        resume = Resume(maps.step_name(c), c.step is not None, c.saves[0].path, c.time, c.estimated)
    count = text.count(sum(not c.gone for c in run.checkpoints), "checkpoint")
    facts = [run.format, text.writers(run.ranks), count, "live" if live else ""]
    lags, skew = _skew(cadence)
    key = f"{run.format} {run.path}".encode(errors="backslashreplace")
    return Section(
        path=run.path,
        anchor=f"run-{hashlib.sha256(key).hexdigest()[:10]}",
        facts=[*filter(None, facts)],
        checked=checked,
        resume=resume,
        pointer=_pointer(run),
        errors=sum(finding.severity == "error" for finding in findings),
        warnings=sum(finding.severity == "warning" for finding in findings),
        bytes=sum(c.bytes for c in run.checkpoints) if checked > Depth.state else None,
        stalls=len(cadence.stalls),
        stalled_seconds=cadence.stalled_seconds if cadence.intervals else None,
        stalled_percent=100 * cadence.stalled_seconds / (cadence.elapsed_seconds or 1),
        findings=_groups(findings),
        pins=pins,
        map=maps.draw(run, latest),
        speed=speed.draw(cadence),
        pace=_pace(cadence),
        lags=lags,
        skew=skew,
        plan=plan if isinstance(plan, Timeline) else None,
        refusal=plan if isinstance(plan, str) else None,
        family=family.draw(lineage),
    )
