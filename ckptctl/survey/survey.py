"""Scan runs in full, analyse them and tell the index: the work behind the reading commands."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import cadence, findings, resume, timeline
from ckptctl.analysis.cadence import Cadence
from ckptctl.analysis.limits import Judged, MaxAge, Newest
from ckptctl.database import changes, scans
from ckptctl.database.audits import Entry
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import StorageError
from ckptctl.formats.base import Options, RunLocation
from ckptctl.lineage import evidence, recorded, secrets
from ckptctl.lineage.selection import manifest_findings
from ckptctl.model import Depth, Finding
from ckptctl.records import log
from ckptctl.scan import archived, around, checks, corruption, data, load, nan_search, overlap
from ckptctl.scan.discover import Found
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.load import Result, Scan
from ckptctl.session import Failure, Paths, Session
from ckptctl.storage import Storage, Tree
from ckptctl.survey import diverged, passed_over, resolving, search, speed

_SAVE_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True)
class AnalysedRun:
    storage: Storage
    scan: Scan
    latest: int | None  # a position in `scan.run.checkpoints`
    cadence: Cadence
    findings: tuple[Finding, ...]
    live: bool
    judged: Judged
    now: float
    continues: bool  # it is the job that the index saw here before
    speed: Cadence  # `cadence`, with the times of event files where those are better
    origins: recorded.Origins


class Task(NamedTuple):
    storage: Storage
    site: RunLocation
    options: Options
    known: Mapping[str, Result]
    exclusion: Exclusion


def scan_run(task: Task, tree: Tree | None = None) -> Scan | StorageError:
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

    def task(item: Found) -> Task:
        memory = memories[item.site] = session.recall(item.site)
        known = {} if session.options.depth is Depth.data else memory.results()
        return Task(item.tree.storage, item.site, options, known, session.exclusion(item.site))

    outcomes: Iterable[tuple[Task, Scan | StorageError]]
    if spread:
        outcomes = session.workers().run(scan_run, map(task, found))
    else:
        pairs = ((task(item), item.tree) for item in found)
        outcomes = overlap.scans(scan_run, pairs, session.failures, options.depth < Depth.data)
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
    max_age: MaxAge | None = None,
    changed: bool = False,
    events: speed.Reach = "none",
) -> AnalysedRun:
    """Also stores the result in the index. `changed`: the journal has grown since the scan."""
    analysed = judge(session, storage, scan, memory, max_age, events)
    index_records(session, analysed, memory, changed)
    index_scan(session, analysed, memory)
    return analysed


def judge(
    session: Session,
    storage: Storage,
    scan: Scan,
    memory: IndexedRun,
    max_age: MaxAge | None,
    events: speed.Reach = "small",
) -> AnalysedRun:
    scan = nan_search.for_audit(storage, scan)
    run, now = scan.run, session.now()
    inherit = memory.is_of(scan)
    line = timeline.whole_life(run, [*scan.history, *(memory.history if inherit else ())])
    measured = cadence.measure(run, line)
    live = not session.stopped and bool(timeline.is_live(run, line, now))
    doubt = resolving.doubt(session, run)
    given = findings.Circumstances(now, live, doubt)
    retired = archived.retired(scan)
    timed, unjudged = speed.measure(storage, scan, measured, session.options, events)
    own = [*findings.collect(run, timed, given), *unjudged] if run.series else []
    own += diverged.findings(storage, scan)
    if retired:  # that it cannot resume is no fault, and nor is a pointer to what has gone
        own = archived.about_what_stayed(scan, retired, own)
    latest = None if doubt or retired else resume.latest(run)
    chosen = resume.latest(run) if run.series and not retired else None
    newest = None if chosen is None else Newest.of(run.path, run.checkpoints[chosen], measured)
    judged = Judged(tuple(own), newest, tuple(_about_the_scan(scan)))
    found = judged.at(now, max_age, storage.free_bytes(run.path))
    origins = recorded.of_run(storage, scan, line)
    return AnalysedRun(
        storage, scan, latest, measured, found, live, judged, now, inherit, timed, origins
    )


def _belongs_in_index(scan: Scan, memory: IndexedRun) -> bool:
    """A run with no checkpoints to show, as when its state file is unreadable, keeps its past."""
    shows = scan.run.checkpoints or archived.retired(scan) or not memory.saves
    return bool(shows) and not scan.site.part_of


def index_records(
    session: Session, run: AnalysedRun, memory: IndexedRun, changed: bool = False
) -> None:
    scan = run.scan
    # So that a link holds though its parent could not be written.
    if scan.records.lineage and _belongs_in_index(scan, memory):
        evidence.index_links(session, run.storage, scan.run.path, scan.records.lineage)
    if not scan.site.part_of and not scan.records_error:
        _index_log(session, run.storage, scan, changed)


def index_scan(
    session: Session, run: AnalysedRun, memory: IndexedRun, entry: Entry | None = None
) -> None:
    if _belongs_in_index(run.scan, memory):
        recorded.remember_run(session, run.scan, run.origins)
        result = run.scan, run.latest, run.speed, run.findings
        session.try_index(scans.store, *result, memory, run.continues, entry)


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


def surveys(
    session: Session,
    paths: Paths,
    max_age: MaxAge | None = None,
    step: int | None = None,
    where: Sequence[str] = (),
    shows_unread: bool = False,
    events: speed.Reach = "small",
) -> Iterator[AnalysedRun]:
    """As `search.each_run`, with each run analysed in full."""
    scanned = search.each_run(
        session, paths, where, shows_unread, partial(_scans, session), lambda s: s[1].run.over_limit
    )
    verified: list[tuple[str, str | None]] = []
    for storage, scan, memory in scanned:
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
        yield analyse(session, storage, scan, memory, max_age, events=events)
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
