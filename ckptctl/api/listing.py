"""`ls`: a run's checkpoints."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from ckptctl.analysis import resume
from ckptctl.database import scans
from ckptctl.errors import InputError
from ckptctl.formats.base import RunLocation
from ckptctl.lineage.selection import Selection
from ckptctl.model import File
from ckptctl.scan import archived
from ckptctl.scan.unread import Unread, sizes
from ckptctl.session import Failure, Path, Paths, Session, Settings
from ckptctl.survey import passed_over
from ckptctl.survey.remarks import with_remarks
from ckptctl.survey.survey import AnalysedRun, surveys

if TYPE_CHECKING:
    from ckptctl.survey.scoring import Ranking


class SaveRow(NamedTuple):
    entry: str | None
    path: str
    rank: int | None
    timestamp: float | None
    bytes: int
    listed: bool
    problem: str | None


class Metric(NamedTuple):
    name: str  # as the run spells it
    source: str
    highest: bool  # is best


@dataclass(frozen=True)
class CheckpointRow:
    step: int | None
    status: str
    bytes: int
    time: float | None
    estimated: bool
    phase: str
    latest: bool
    pinned: bool
    reason: str | None  # why a resume would pass it over
    saves: tuple[SaveRow, ...]
    archive: str | None = None  # the run's directory in the archive that has it
    metric: float | None = None  # with `by`. NaN too for a value from after a divergence
    best: bool = False


@dataclass(frozen=True)
class RunListing:
    path: str
    format: str
    ranks: tuple[int, ...]
    checked: str
    checkpoints: tuple[CheckpointRow, ...]
    metric: Metric | None = None

    def to_json(self) -> dict[str, Any]:
        rows = [{**vars(c), "saves": [s._asdict() for s in c.saves]} for c in self.checkpoints]
        for row in (row for row in rows if row["metric"] and not math.isfinite(row["metric"])):
            row["metric"] = None  # JSON has no such numbers
        metric = self.metric and self.metric._asdict()
        return {**vars(self), "ranks": [*self.ranks], "checkpoints": rows, "metric": metric}


@dataclass(frozen=True)
class Listing:
    runs: tuple[RunListing, ...]
    failures: tuple[Failure, ...] = ()
    unread: tuple[Unread, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [run.to_json() for run in self.runs],
            "failures": [failure._asdict() for failure in self.failures],
            "unread": [item._asdict() for item in self.unread],
        }


def _archived(survey: AnalysedRun, one: archived.Away) -> CheckpointRow:
    what, root = one.what, survey.scan.run.path
    return CheckpointRow(
        step=what.step,
        status=archived.STATUS,
        bytes=what.bytes,
        time=what.time,
        estimated=what.estimated,
        phase=what.phase,
        latest=False,
        pinned=what.step in survey.scan.pins,
        reason=f"in {one.place}",
        saves=(SaveRow(None, f"{root}/{what.path}", None, None, what.bytes, True, None),),
        archive=one.place,
    )


def _listing(survey: AnalysedRun, ranked: Ranking | None = None) -> RunListing:
    run, rows = survey.scan.run, []
    for position in archived.merged(survey.scan):
        if isinstance(position, archived.Away):
            rows.append(_archived(survey, position))
            continue
        c = run.checkpoints[position]
        after = survey.latest is not None and position > survey.latest
        in_doubt = (c.unsampleable and after) or (c.unjudged and position != survey.latest)
        usable = c.consistent and not (c.abandoned or c.barred or c.diverged or in_doubt)
        status = resume.status(c)
        saves = (
            SaveRow(
                s.entry,
                s.path,
                s.rank,
                s.timestamp,
                s.bytes,
                s.listed,
                s.problem.message if s.problem else None,
            )
            for s in c.saves
        )
        rows.append(
            CheckpointRow(
                step=c.step,
                status=status,
                bytes=c.bytes,
                time=c.time,
                estimated=c.estimated,
                phase=c.phase,
                latest=position == survey.latest,
                pinned=c.step in survey.scan.pins,
                reason=None if usable or status in ("pruned", "swept") else resume.why_not(run, c),
                saves=tuple(saves),
                metric=ranked.scores.of(c) if ranked else None,
                best=bool(ranked and position in ranked.best),
            )
        )
    metric = ranked and Metric(ranked.scores.name, ranked.scores.source, ranked.highest)
    return RunListing(run.path, run.format, run.ranks, survey.scan.depth.name, tuple(rows), metric)


def ls(
    paths: Paths,
    *,
    where: Sequence[str] = (),
    by: str | None = None,
    metrics: Path | None = None,
    **settings: Unpack[Settings],
) -> Listing:
    """Each run's checkpoints, oldest first.

    `by` adds a metric and marks the best, as `Policy(keep_best=1, by=by, metrics=metrics)` would.
    """
    if by == "" or (metrics is not None and by is None):
        raise InputError("Name the metric to show: --by NAME[:max].")
    # Some formats read each save's own record only for a change.
    with Session(settings, for_prune=bool(by)) as session:
        runs, inside, ranker = [], list[File](), None
        if by:
            from ckptctl.survey.scoring import Ranker

            ranker = Ranker(session, by, None if metrics is None else os.fspath(metrics))
        for survey in with_remarks(session, surveys(session, paths, where=where)):
            runs.append(_listing(survey, ranker.rank(survey) if ranker else None))
            inside += survey.scan.passed_over.unknown
        if ranker:
            ranker.finish()
        unread = sizes(passed_over.unknown(session, inside))
        return Listing(tuple(runs), tuple(session.failures), unread)


def indexed_runs(
    *, where: Sequence[str] = (), **settings: Unpack[Settings]
) -> list[dict[str, Any]]:
    """The runs in the index, as their last scan saw them."""
    with Session(settings) as session:
        rows = scans.runs(session.index())
        if where:
            selection = Selection(session, where)
            sites = [
                (session.open(row["path"])[0], RunLocation(row["path"], row["format"]))
                for row in rows
            ]
            rows = [row for row, site in zip(rows, sites, strict=True) if selection.accepts(*site)]
            selection.close()
        for row in rows:
            row["ranks"] = json.loads(row["ranks"])
            row["checkpoints"] = scans.checkpoints(session.index(), row.pop("id"))
            del row["origin"]
        return rows
