"""Runs to their audits, with no more work than what has changed since the last one needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptctl.analysis.limits import MaxAge
from ckptctl.database import twin_rows
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import StorageError
from ckptctl.formats.base import NotAlike
from ckptctl.model import Depth
from ckptctl.scan import overlap, twins, watching
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.scan.twins import Twins
from ckptctl.scan.watching import Watch
from ckptctl.session import Failure, Paths, Session
from ckptctl.storage import Tree
from ckptctl.survey import reuse, search, survey
from ckptctl.survey.reuse import Kept
from ckptctl.survey.summary import RunAudit, summarise
from ckptctl.survey.survey import AnalysedRun, Task


class _Look(NamedTuple):
    found: Found
    key: str | None
    kept: Kept | None


class _Work(NamedTuple):
    """For a run that has changed."""

    watch: Watch
    task: Task
    memory: IndexedRun
    analysed: AnalysedRun | None = None  # already, less its twins


class _Scanned(NamedTuple):
    look: _Look
    work: _Work | None
    scan: Scan | None


def audits(
    session: Session,
    paths: Paths,
    max_age: MaxAge | None = None,
    where: Sequence[str] = (),
    shows_unread: bool = False,
) -> Iterator[RunAudit]:
    """What `summarise` makes of each of `surveys`."""
    if session.settings.get("scheduler") or session.options.depth is Depth.data:
        surveys = survey.surveys(session, paths, max_age, None, where, shows_unread)
        yield from map(summarise, surveys)
        return

    def over_limit(one: _Scanned) -> str | None:
        return one.scan.run.over_limit if one.scan else None

    each = partial(_scans, session, max_age)
    for look, work, scan in search.each_run(session, paths, where, shows_unread, each, over_limit):
        session.observer.advance(1)
        storage = look.found.tree.storage
        if work and scan:
            yield _new(session, look.key, work, scan, max_age)
        elif look.key and look.kept:
            yield reuse.as_of_now(session, storage, look.key, look.kept, max_age)


def _scans(session: Session, max_age: MaxAge | None, found: Iterable[Found]) -> Iterator[_Scanned]:
    def look(item: Found) -> _Look:
        key = reuse.key(session, item.site)
        return _Look(item, key, reuse.recall(session, item.site, key) if key else None)

    def holds(look: _Look, tree: Tree) -> bool:
        return look.kept is not None and watching.unchanged(tree, look.kept.answers)

    def scan(todo: tuple[_Look, _Work | None], _: Tree) -> Scan | StorageError | None:
        if (work := todo[1]) is None:
            return None
        return work.analysed.scan if work.analysed else survey.scan_run(work.task, work.watch.tree)

    looks = overlap.scans(holds, ((look(item), item.tree) for item in found), session.failures)
    todo = (
        ((own, None if same else _prepare(session, own.found, max_age)), own.found.tree)
        for own, same in looks
    )
    for (own, work), outcome in overlap.scans(scan, todo, session.failures):
        if isinstance(outcome, StorageError):
            session.failures.append(Failure.of(own.found.site.path, outcome))
        else:
            yield _Scanned(own, work, outcome)


def _prepare(session: Session, found: Found, max_age: MaxAge | None) -> _Work:
    site, watch, alike = found.site, Watch(found.tree), Twins()
    task = Task(watch.tree.storage, site, session.options, {}, session.exclusion(site))
    if twins.are_likely(found, task.options):
        # After a failure the full scan looks again, and says what is wrong.
        with suppress(NotAlike, StorageError):
            stamps = session.try_index(twin_rows.stamps, site) or twin_rows.Stamps()
            alike = twins.find(Found(site, watch.tree), task.options, stamps.rows)
            return _less_twins(session, watch, task, alike, stamps, max_age)
    memory = session.recall(site)
    known = twins.results([*alike.left_out, *alike.stand_ins])
    for path, result in memory.results().items():
        if path not in known or known[path].signature == result.signature:
            known[path] = result
    return _Work(watch, task._replace(known=known), memory)


def _less_twins(
    session: Session,
    watch: Watch,
    task: Task,
    alike: Twins,
    stamps: twin_rows.Stamps,
    max_age: MaxAge | None,
) -> _Work:
    memory = session.try_index(twin_rows.recall, task.site, stamps, alike.left_out)
    if memory is None and stamps.rows:
        raise NotAlike
    memory = memory or IndexedRun(task.site.path, twins=alike.left_out)
    known = memory.results()
    twins.require_new(alike, known)
    options = replace(task.options, twins=tuple(twin.series for twin in alike.left_out))
    known |= twins.results(alike.stand_ins)
    scan = survey.scan_run(task._replace(options=options, known=known), watch.tree)
    if isinstance(scan, StorageError):
        raise scan
    analysed = survey.judge(session, task.storage, twins.counted(scan, alike), memory, max_age)
    twins.require_unnamed(alike, analysed.latest, analysed.findings)
    if stamps.rows and stamps.phase != scan.run.checkpoints[-1].phase:
        raise NotAlike
    return _Work(watch, task, memory, analysed)


def _new(
    session: Session, key: str | None, work: _Work, scan: Scan, max_age: MaxAge | None
) -> RunAudit:
    analysed = work.analysed or survey.judge(session, work.task.storage, scan, work.memory, max_age)
    audit = summarise(analysed)
    survey.index_records(session, analysed, work.memory)
    answers = work.watch.answers() if key else None
    entry = reuse.entry(key, analysed, audit, answers) if key and answers else None
    survey.index_scan(session, analysed, work.memory, entry)
    return audit
