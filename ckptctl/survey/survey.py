"""Scan runs in full, analyse them and tell the index: the work behind the reading commands."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import cadence, findings, resume, timeline
from ckptctl.analysis.cadence import Cadence
from ckptctl.database import changes, scans
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import InputError, StorageError
from ckptctl.formats.base import Options, RunLocation
from ckptctl.lineage import evidence, secrets
from ckptctl.lineage.selection import Selection, manifest_findings
from ckptctl.model import Depth, Finding
from ckptctl.records import log
from ckptctl.scan import archived, around, checks, corruption, data, load, nan_search
from ckptctl.scan.discover import Found, nothing_in
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.load import Result, Scan
from ckptctl.session import Failure, Paths, Session, as_list
from ckptctl.storage import Storage, Tree
from ckptctl.survey import diverged, passed_over, resolving

_SAVE_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True)
class AnalysedRun:
    storage: Storage
    scan: Scan
    latest: int | None  # a position in `scan.run.checkpoints`
    cadence: Cadence
    findings: tuple[Finding, ...]
    live: bool


class _Task(NamedTuple):
    storage: Storage
    site: RunLocation
    options: Options
    known: Mapping[str, Result]
    exclusion: Exclusion


def _scan(task: _Task, tree: Tree | None = None) -> Scan | StorageError:
    storage, site, options, known, exclusion = task
    try:
        if tree is None and storage.kind(site.path) is None:
            raise StorageError(f"A worker cannot see {site.path}. Mount it on every worker.")
        tree = tree or Tree(storage)
        scan = checks.everything(Found(site, tree), options, known, options.depth < Depth.data)
        scan = nan_search.for_audit(storage, scan)
        return replace(
            scan, passed_over=around.in_run(tree, scan.site, scan.run, options, exclusion)
        )
    except StorageError as error:
        return error


def _scans(session: Session, found: Iterable[Found]) -> Iterator[tuple[Storage, Scan, IndexedRun]]:
    memories: dict[RunLocation, IndexedRun] = {}
    spread = bool(session.settings.get("scheduler"))
    options = replace(session.options, fork=False) if spread else session.options

    def task(item: Found) -> _Task:
        memory = memories[item.site] = session.recall(item.site)
        known = {} if session.options.depth is Depth.data else memory.results()
        return _Task(item.tree.storage, item.site, options, known, session.exclusion(item.site))

    outcomes: Iterable[tuple[_Task, Scan | StorageError]]
    if spread:
        outcomes = session.workers().run(_scan, map(task, found))
    else:
        outcomes = ((own := task(item), _scan(own, item.tree)) for item in found)
    for done, outcome in outcomes:
        memory = memories.pop(done.site)
        if isinstance(outcome, StorageError):
            session.failures.append(Failure.of(done.site.path, outcome))
        else:
            yield done.storage, outcome, memory


def _verify(
    session: Session, storage: Storage, scan: Scan, step: int | None, memory: IndexedRun
) -> Scan:
    run, observer = scan.run, session.observer
    everything = checks.whole_saves(run)
    saves = [save for save in everything if step is None or save.step == step]
    # What an earlier verify found in the other saves still stands.
    if step is not None:
        others = [save for save in everything if save.step != step]
        scan = corruption.recall(storage, checks.judged(scan, others, deeper(scan, memory)), others)
    done = session.try_index(scans.verified, run.path, session.now()) or set()
    done = {key for key in done if key[0] not in scan.damage}  # it may have been found since
    if done:
        observer.warn(f"Going on with an interrupted verify of {run.path}.")
    unsaved: list[data.Key] = []
    saved_at = 0.0

    def passed(keys: Sequence[data.Key], last: bool = False) -> None:
        nonlocal saved_at
        unsaved.extend(keys)
        if unsaved and (last or session.now() - saved_at > _SAVE_PROGRESS_SECONDS):
            session.try_index(scans.add_verified, run.path, unsaved, session.now())
            unsaved.clear()
            saved_at = session.now()

    observer.start(f"Verifying {run.path}", sum(save.checked_bytes for save in saves), "B")
    workers = session.workers(storage.remote)
    try:
        scan = data.verify(storage, scan, saves, workers, observer.advance, done, passed)
    finally:
        passed((), last=True)
    resolving.record_damage(session, storage, scan, saves)
    return scan


def _about_the_scan(scan: Scan) -> Iterator[Finding]:
    run = scan.run
    if scan.site.part_of:
        message = f"This is only a part of the run {scan.site.part_of}."
        yield Finding(
            "part-of-run", "info", message, f"ckptctl audit {text.quote(scan.site.part_of)}"
        )
    if scan.records_error:
        hint = "Until then nothing here can be pruned or repaired."
        yield Finding("bad-record", "warning", scan.records_error, hint)
    for change in scan.changes:
        if what := change.unfinished:
            message = f"A ckptctl {what} is under way here, or was interrupted."
            yield Finding("unfinished", "warning", message, change.ways_out(run.path))
    yield from archived.findings(scan)
    yield from passed_over.findings(scan)
    yield from manifest_findings(scan)
    limits = (checks.unchecked(run.format, c, scan.depth) for c in run.checkpoints)
    for limit in dict.fromkeys(filter(None, limits)):
        yield Finding("unchecked", "info", limit)


def analyse(
    session: Session,
    storage: Storage,
    scan: Scan,
    memory: IndexedRun,
    max_age: tuple[float, bool] | None = None,
    changed: bool = False,
) -> AnalysedRun:
    """Also stores the result in the index. `changed`: the journal has grown since the scan."""
    scan = nan_search.for_audit(storage, scan)
    run, now = scan.run, session.now()
    inherit = memory.is_of(scan)
    line = timeline.whole_life(run, [*scan.history, *(memory.history if inherit else ())])
    measured = cadence.measure(run, line)
    live = not session.stopped and bool(timeline.is_live(run, line, now))
    doubt = resolving.doubt(session, run)
    given = findings.Circumstances(now, live, doubt, max_age, storage.free_bytes(run.path))
    retired = archived.retired(scan)
    own = findings.collect(run, measured, given) if run.series else []
    own += diverged.findings(storage, scan)
    if retired:  # that it cannot resume is no fault, and nor is a pointer to what has gone
        own = archived.about_what_stayed(scan, retired, own)
    found = findings.ordered([*own, *_about_the_scan(scan)])
    latest = None if doubt or retired else resume.latest(run)
    # A run with no checkpoints to show, as when its state file is unreadable, keeps its past.
    if not scan.site.part_of and (run.checkpoints or retired or not memory.saves):
        session.try_index(scans.store, scan, latest, measured, found, memory, inherit)
        if scan.records.lineage:  # so that a link holds though its parent could not be written
            evidence.index_links(session, storage, run.path, scan.records.lineage)
    if not scan.site.part_of and not scan.records_error:
        _index_log(session, storage, scan, changed)
    return AnalysedRun(storage, scan, latest, measured, found, live)


def _index_log(session: Session, storage: Storage, scan: Scan, changed: bool) -> None:
    root, known = scan.run.path, None if changed else scan.records.changes
    try:
        entries, damaged = (
            log.read(storage, root, secrets.in_text, known)
            if changed or scan.records.logged
            else ([], [])
        )
    except StorageError:  # `log` reports what it cannot read
        return
    if not damaged:
        session.try_index(changes.store, root, entries)


def none_selected(found: int) -> str:
    return f"--where selects none of the {text.count(found, 'run')} here."


def surveys(
    session: Session,
    paths: Paths,
    max_age: tuple[float, bool] | None = None,
    step: int | None = None,
    where: Sequence[str] = (),
    shows_unread: bool = False,
) -> Iterator[AnalysedRun]:
    """One run at a time. Raises when there is none to show; else see `session.failures`.

    Unread files outside the runs get a note, unless the caller shows them itself.
    """
    finders = [session.finder(path) for path in as_list(paths)]
    if not finders:
        raise InputError("No path was given. Name a run, a folder of runs or a state file.")
    session.observer.start("Scanning", None, "run")
    selection, unselected = Selection(session, where), []

    def selected() -> Iterator[Found]:
        for found in session.runs(finders):
            if selection.accepts(found.tree.storage, found.site):
                yield found
            else:
                unselected.append(found.site.path)
        selection.close()

    scanned = _scans(session, selected())
    first = list(islice(scanned, 1))
    if first and first[0][1].run.over_limit:
        first += islice(scanned, 1)
        if len(first) == 1:
            raise InputError(first[0][1].run.over_limit)
    if not first and unselected:
        return session.observer.warn(none_selected(len(unselected)))
    if not first:
        if session.failures:
            raise StorageError(session.failures[0].message)
        raise nothing_in(finders)

    verified: list[tuple[str, str | None]] = []
    for storage, scan, memory in chain((first.pop(0) for _ in range(len(first))), scanned):
        run = scan.run
        if session.options.depth is Depth.data:
            own = [s.path for c in run.checkpoints if c.step == step for s in c.saves]
            if step is not None and not own:
                continue
            try:
                scan = _verify(session, storage, scan, step, memory)
            except StorageError as error:
                session.failures.append(Failure.of(run.path, error))
                continue
            verified += [(run.path, None)] if step is None else [(run.path, path) for path in own]
        else:
            session.observer.advance(1)
        yield analyse(session, storage, scan, memory, max_age)
    for finding in () if shows_unread else passed_over.outside_runs(session):
        session.observer.warn(finding.message)
    # Bytes rot with no change of size or time, so a finished verify leaves nothing to skip.
    if verified:
        session.try_index(scans.clear_verified, verified)


def remember_removal(
    session: Session, storage: Storage, scan: Scan, memory: IndexedRun, gone: Collection[str]
) -> None:
    """Tell the index of a prune without a second scan. It keeps the fingerprints of what went."""
    saves = checks.whole_saves(scan.run)
    scan = checks.judged(scan, saves, deeper(scan, memory))
    pruned = {
        save.path: save._replace(presence="pruned", problem=None, files=())
        for checkpoint in scan.run.checkpoints
        for save in checkpoint.saves
        if save.path in gone
    }
    ended = [
        replace(c, stage="finished") if c.stage == "started" and c.kind.removes_saves else c
        for c in scan.records.changes
    ]
    records = replace(scan.records, changes=tuple(ended))
    run = load.with_saves(scan.run, pruned)
    analyse(session, storage, replace(scan, run=run, records=records), memory, changed=bool(gone))


def deeper(scan: Scan, memory: IndexedRun) -> dict[str, Result]:
    """What the index knows of the same files from a deeper check than this scan's."""
    least = min((result.verdict.depth for result in scan.results.values()), default=Depth.files)
    return {
        path: known
        for path, known in memory.results(least).items()
        if (now := scan.results.get(path))
        and now.signature == known.signature
        and now.verdict.depth < known.verdict.depth
    }
