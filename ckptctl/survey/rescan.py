"""Audit a run that has changed, and keep what lets the next audit do less."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from ckptctl.analysis import timeline
from ckptctl.analysis.limits import MaxAge
from ckptctl.database import scans
from ckptctl.database.audits import Entry
from ckptctl.errors import StorageError
from ckptctl.formats.base import NotAlike
from ckptctl.scan import twins
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.scan.twins import Twins
from ckptctl.scan.watching import Watch, digest
from ckptctl.session import Session
from ckptctl.survey import plain, reuse, survey
from ckptctl.survey.reuse import Kept, Stamps
from ckptctl.survey.summary import RunAudit, summarise
from ckptctl.survey.survey import AnalysedRun, Task


class Rescan:
    """Make it, `read`, then `finish`. Only `read` may run on another thread."""

    scan: Scan

    def __init__(
        self, session: Session, found: Found, key: str | None, max_age: MaxAge | None
    ) -> None:
        self._session, self._found, self._key, self._max_age = session, found, key, max_age
        site, self._watch, self._twins = found.site, Watch(found.tree), Twins()
        self._tree, self._stamps = self._watch.tree(), Stamps()
        self._task = Task(self._tree.storage, site, session.options, {}, session.exclusion(site))
        self._analysed: AnalysedRun | None = None
        # After a failure the full scan looks again, and says what is wrong.
        with suppress(NotAlike, StorageError):
            self._less_twins()
            return
        self._memory = session.recall(site)
        read = twins.results([*self._twins.left_out, *self._twins.stand_ins])
        self._task = self._task._replace(known=self._memory.results() | read)

    def _less_twins(self) -> None:
        session, site, options = self._session, self._task.site, self._task.options
        ranks = twins.candidates(site, options)
        version = session.try_index(scans.version)  # first, so that any later write shows
        old = kept.stamps if (kept := reuse.recall(session, site, self._key)) else Stamps()
        alike = twins.look(self._found, self._watch, ranks, options, dict(old.series))
        memory = session.recall(site, skip=twins.stamped(alike))
        self._twins = found = twins.checked(self._found, alike, options, memory.results())
        if (skip := twins.stamped(found.left_out)) != twins.stamped(alike):
            memory = session.recall(site, skip)
        self._memory = replace(memory, stamp=version, twins=found.left_out)

        options = replace(options, twins=tuple(twin.series for twin in found.left_out))
        known = memory.results() | twins.results(found.stand_ins)
        scan = survey.scan_run(self._task._replace(options=options, known=known), self._tree)
        if isinstance(scan, StorageError):
            raise scan
        self.scan = twins.counted(scan, found)
        analysed = self._judge()
        twins.require_unnamed(found, analysed.latest, analysed.findings)
        # What else the rows that were skipped rest on.
        context = digest([scan.run.checkpoints[-1].phase, [c.name for c in scan.changes]])
        if skip and (context != old.context or not analysed.continues):
            raise NotAlike
        series = ((twin.series.rank, twin.stamp) for twin in (*found.left_out, *found.stand_ins))
        self._analysed, self._stamps = analysed, Stamps(tuple(series), context)

    def _judge(self) -> AnalysedRun:
        storage = self._task.storage
        return survey.judge(self._session, storage, self.scan, self._memory, self._max_age)

    def read(self) -> StorageError | None:
        if self._analysed is None:
            outcome = survey.scan_run(self._task, self._tree)
            if isinstance(outcome, StorageError):
                return outcome
            self.scan = outcome
        return None

    def finish(self) -> RunAudit:
        analysed = self._analysed or self._judge()
        audit = summarise(analysed)
        survey.index_records(self._session, analysed, self._memory)
        survey.index_scan(self._session, analysed, self._memory, self._entry(analysed, audit))
        return audit

    def _entry(self, analysed: AnalysedRun, audit: RunAudit) -> Entry | None:
        run, now, answers = analysed.scan.run, analysed.now, self._watch.answers()
        if self._key is None or run.over_limit or not _is_settled(analysed):
            return None
        until = timeline.live_until(run, analysed.cadence.moments) if analysed.live else math.inf
        newest = max((save.timestamp or 0 for c in run.checkpoints for save in c.saves), default=0)
        if answers is None or newest > now:  # a finding about the future shrinks as time passes
            return None
        kept = Kept(audit, analysed.judged, now, until, tuple(answers), self._stamps)
        return Entry(self._key, plain.dumps(kept))


def _is_settled(analysed: AnalysedRun) -> bool:
    """The next audit starts from the history that this one stores, and must find the same life."""
    scan, stored = analysed.scan, analysed.speed.moments
    run = scan.run
    line = timeline.whole_life(run, scan.history)
    has_files = any(c.saves[0].files for c in run.checkpoints)
    if timeline.continues(line, stored, run.origin is not None, has_files):
        line = timeline.whole_life(run, [*scan.history, *stored])
    return [*line] == [*analysed.cadence.moments]
