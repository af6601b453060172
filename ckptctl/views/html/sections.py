"""One run's part of the page, small enough to keep for every run of a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from itertools import groupby
from statistics import median
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis.cadence import Cadence
from ckptctl.analysis.usage import RunUsage
from ckptctl.lineage.graph import Lineage
from ckptctl.model import Depth, Finding, Run
from ckptctl.views import speed_words, words
from ckptctl.views.html import family, maps, speed
from ckptctl.views.html.metric import Chart
from ckptctl.views.html.retention import Timeline

_MESSAGES_SHOWN = 4
_MOST_MESSAGES = 200
_SLOW_SHOWN = 8
_STALLS_SHOWN = 8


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
    path: str
    time: float | None
    estimated: bool


@dataclass(frozen=True)
class Section:
    path: str
    format: str
    anchor: str
    facts: Sequence[str]
    checked: Depth
    verdict: str
    resume: Resume | None
    pointer: str | None  # what the trainer would try, where its series agree
    errors: int
    warnings: int
    bytes: int | None
    stalls: str
    stalled_seconds: float | None  # None where times are unknown
    findings: Sequence[Group]
    pins: Mapping[int, str]
    map: maps.Map | None
    speed: speed.Charts | None
    timed: bool  # its speed is known
    pace: str
    times_from: str
    longest_stalls: Sequence[tuple[str, float, str]]  # steps, seconds lost and dates, in order
    more_stalls: bool
    metric: Chart | None
    no_metric: str | None  # why the one that was asked for is not drawn
    lags: Sequence[Lag]
    skew: str
    plan: Timeline | None
    refusal: str | None  # why there is no plan
    family: family.Family
    usage: RunUsage | None = None

    @property
    def size(self) -> int | None:
        """Of all its files where they were counted, and else of its checkpoints."""
        return self.usage.bytes if self.usage else self.bytes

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
        lost = self.stalled_seconds or 0
        return (*worst, -lost, -self.warnings, -(self.size or 0), self.path.split("/"))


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
    if len(named) != 1:
        return None
    return maps.title(named) if named[0].saves[1:] else text.name(named[0].saves[0].path)


def _lags(cadence: Cadence) -> list[Lag]:
    slow = cadence.slow
    if not slow:
        return []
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
    return lags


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
    metric: Chart | str | None = None,
) -> Section:
    resume = None
    if latest is not None:
        c = run.checkpoints[latest]
        resume = Resume(maps.step_name(c), c.saves[0].path, c.time, c.estimated)
    count, size = sum(not c.gone for c in run.checkpoints), sum(c.bytes for c in run.checkpoints)
    key = f"{run.format} {run.path}".encode(errors="backslashreplace")
    longest = sorted(cadence.stalls, key=lambda stall: -stall.excess_seconds)[:_STALLS_SHOWN]
    return Section(
        path=run.path,
        format=run.format,
        anchor=f"run-{hashlib.sha256(key).hexdigest()[:10]}",
        facts=words.facts(run.format, run.ranks, count, size, checked.name, live),
        checked=checked,
        verdict=words.verdict(None if latest is None else maps.title([run.checkpoints[latest]])),
        resume=resume,
        pointer=_pointer(run),
        errors=sum(finding.severity == "error" for finding in findings),
        warnings=sum(finding.severity == "warning" for finding in findings),
        bytes=size if checked > Depth.state else None,
        stalls=speed_words.stalls(cadence),
        stalled_seconds=cadence.stalled_seconds if cadence.intervals else None,
        findings=_groups(findings),
        pins=pins,
        map=maps.draw(run, latest),
        speed=speed.draw(cadence),
        timed=bool(cadence.seconds_per_step),
        pace=speed_words.pace(cadence)
        if cadence.seconds_per_step
        else speed_words.no_speed(cadence),
        times_from=speed_words.source(cadence),
        longest_stalls=[
            (
                f"{stall.after} to {stall.before}",
                stall.excess_seconds,
                speed_words.dates(stall, UTC),
            )
            for stall in sorted(longest, key=lambda stall: stall.start)
        ],
        more_stalls=len(longest) < len(cadence.stalls),
        metric=metric if isinstance(metric, Chart) else None,
        no_metric=metric if isinstance(metric, str) else None,
        lags=_lags(cadence),
        skew=speed_words.skew(cadence),
        plan=plan if isinstance(plan, Timeline) else None,
        refusal=plan if isinstance(plan, str) else None,
        family=family.draw(lineage),
    )
