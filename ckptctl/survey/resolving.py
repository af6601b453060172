"""Find one run's resume point, reading no more than its candidates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import divergence, resume
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint, StorageError
from ckptctl.formats import registry
from ckptctl.model import Checkpoint, Depth, Run, Save
from ckptctl.records import DIRECTORY
from ckptctl.records.journal import STRIP_TO_TRASH
from ckptctl.scan import archived, around, checks, corruption, load, nan_search, tiers, unread
from ckptctl.scan.discover import BEFORE_A_FRESH_START, Found, all_gone
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Missing, Storage
from ckptctl.survey import passed_over

Pick = Callable[[Run], int | None]


def doubt(session: Session, run: Run) -> str | None:
    return resume.world_doubt(run) if session.options.world_size is None else None


def check_until_usable(
    session: Session, storage: Storage, scan: Scan, depth: Depth, pick: Pick = resume.latest
) -> tuple[Scan, int | None]:
    """The checkpoint that `pick` settles on has passed the check, and has been sampled."""

    def read_data(scan: Scan, saves: Sequence[Save]) -> Scan:
        from ckptctl.scan import data

        observer = session.observer
        observer.start(
            f"Verifying {text.steps(s.step for s in saves)}",
            sum(s.checked_bytes for s in saves),
            "B",
        )
        return data.verify(storage, scan, saves, session.workers(storage.remote), observer.advance)

    while True:
        scan, position = checks.check_until_usable(storage, scan, pick, depth, read_data)
        if position is None or depth < Depth.index:
            return scan, position
        checkpoint = scan.run.checkpoints[position]
        if checkpoint.unsampleable == nan_search.VANISHED:
            raise Missing(f"Files of {scan.run.path} keep vanishing. Run the command again.")
        if nan_search.tried(checkpoint):
            return scan, position
        scan = nan_search.these(storage, scan, [position])
        if not scan.run.checkpoints[position].diverged:
            continue
        if scan.resume_only:  # it has not looked at the older saves, and gives way to a full scan
            return scan, None
        if depth is Depth.data:
            scan = nan_search.everything(storage, scan)
        else:
            scan = nan_search.back_from(storage, scan, position)


def record_damage(session: Session, storage: Storage, scan: Scan, saves: Sequence[Save]) -> None:
    """A run that cannot be written can still be checked."""
    try:
        corruption.record(storage, scan, saves, session.now())
        corruption.record_nan(storage, scan, session.now())
    except StorageError as error:
        session.observer.warn(
            f"What this check found could not be recorded in {scan.site.top}, so latest, repair "
            f"and prune may not know of it. Run verify as a user who can write there. {error}"
        )


def _trainers_pick(run: Run) -> int | None:
    last = len(run.checkpoints) - 1
    return last if resume.latest(run) == last else None


def shortcut(session: Session, found: Found) -> tuple[Scan, int | None] | None:
    """When every pointer names one whole checkpoint, no other save need be looked at."""
    options, (site, tree) = session.options, found
    if options.depth is Depth.data:  # listing is nothing beside reading the bytes twice
        return None
    try:
        if archived.has_receipts(tree, site):  # the newest save here may not be the job's newest
            return None
        run = registry.get(site.format).peek(tree, site, options)
        if run is None or not run.checkpoints:
            return None
        # Where saves were pruned, it takes the records to tell a slow writer from a restart.
        times = [save.timestamp or 0 for save in run.checkpoints[-1].saves]
        if DIRECTORY in tree.list(site.path).dirs and max(times) - min(times) >= 1:
            return None
        if corruption.may_be_recorded(found, options, run.checkpoints[-1].saves):
            return None
        scan = Scan(site, tiers.marked(run, tree, ask=False), options.depth, resume_only=True)
        scan, position = check_until_usable(
            session, tree.storage, scan, options.depth, _trainers_pick
        )
    except StorageError:  # the full path looks again, and tells a bad record from a bad read
        return None
    if position is None:
        return None
    return look_around(session, found, scan, quick=True, partial=True), position


def look_around(
    session: Session, found: Found, scan: Scan, quick: bool = False, partial: bool = False
) -> Scan:
    """The scan with what it passed over. Proof of an empty run takes a full search."""
    quick = quick and bool(scan.run.checkpoints)
    exclusion = session.exclusion(found.site)
    rest = around.in_run(
        found.tree, found.site, scan.run, session.options, exclusion, quick, partial
    )
    return replace(scan, passed_over=rest)


def resolve(
    session: Session, found: Found, depth: Depth, pick: Pick = resume.latest
) -> tuple[Scan, int | None]:
    def look(found: Found, resume_only: bool) -> tuple[Scan, int | None]:
        scan = load.scan(found, replace(session.options, depth=depth, resume_only=resume_only))
        scan = look_around(session, found, scan, quick=True)
        return check_until_usable(session, found.tree.storage, scan, depth, pick)

    def once(found: Found) -> tuple[Scan, int | None]:
        scan, position = look(found, session.options.resume_only)
        if scan.resume_only and divergence.found(scan.run):
            return look(found, resume_only=False)
        return scan, position

    return checks.retry_if_files_vanish(found, session.options, once)


def lacks_model(storage: Storage, scan: Scan, position: int) -> bool:
    """The ranks have saved once. Nothing shows a shared series until it saves too."""
    run = scan.run
    if len(run.checkpoints) > 1 or scan.history or scan.site.part_of or scan.depth is Depth.state:
        return False
    return not registry.get(run.format).may_hold_model(storage, run.checkpoints[position])


def require(session: Session, scan: Scan, position: int | None, named: bool = False) -> int:
    """The position, or the error that says why there is none to trust. `named`: by the user."""
    run = scan.run
    if run.over_limit:
        raise InputError(run.over_limit)
    if not named:
        archived.require_not_retired(scan)
    if unsure := doubt(session, run):
        raise NoUsableCheckpoint(f"{run.path}: {unsure}")
    for checkpoint in run.checkpoints[(position or 0) :]:
        for problem in (save.problem for save in checkpoint.saves if not checkpoint.abandoned):
            if problem and problem.unreachable:
                raise StorageError(
                    f"{run.path}/{problem.message}. Check the mount, or remove the link."
                )
    if position is not None:
        _mind_the_rest(session, scan, run.checkpoints[position])
        return position
    for item in scan.passed_over.unreachable:
        if item.named_like_saves or not run.checkpoints:
            raise item.error
    others = passed_over.everything(session, scan.passed_over.unread)
    also = f" Not read: {unread.describe(others, run.path)}." if others else ""
    skipped = tuple(resume.skipped(run, None))
    if not run.checkpoints and (hint := archived.hint(scan)):
        raise NoUsableCheckpoint(f"{run.path} has no checkpoint.{also}{hint}")
    if not run.checkpoints and not any(f.code == "bad-state" for f in run.findings):
        if run.ranks or not run.leftovers:
            raise NoUsableCheckpoint(f"{run.path} has no save for this --world-size. Check it.")
        if others:
            message = f"No save was ever finished in {run.path}.{also} {BEFORE_A_FRESH_START}"
            raise NoUsableCheckpoint(message, unread=unread.sizes(others))
        if scan.records_error:
            raise StorageError(scan.records_error)
        if scan.records.show_checkpoints():
            raise NoUsableCheckpoint(all_gone(run.path))
        raise NothingSaved(f"No save was ever finished in {run.path}.")
    if not run.checkpoints:
        cause = run.needs_repair or ""
    elif nan := divergence.passed_over(run, None):
        where = text.steps(checkpoint.step for checkpoint in nan)
        look = f" {divergence.LOOK_ELSEWHERE}" if nan[0] is run.checkpoints[0] else ""
        cause = f"The weights are NaN at {where}.{look} See: ckptctl audit {text.quote(run.path)}"
    elif scan.depth and not any(s.files or s.directories for c in run.checkpoints for s in c.saves):
        cause = "Saves are listed, and none has any file here (--check state reads the list alone)."
    elif run.absent_ranks:
        cause = f"There are no saves from {text.writers(run.absent_ranks)}; see --world-size."
    elif strips := [c for c in scan.changes if c.kind == STRIP_TO_TRASH and c.stage == "finished"]:
        cause = f"The trash has resume state that a strip took: {strips[-1].undo_command(run.path)}"
    else:
        cause = f"For the causes: ckptctl audit {text.quote(run.path)}"
    message = f"No checkpoint in {run.path} can be resumed from.{also} {cause}{archived.hint(scan)}"
    raise NoUsableCheckpoint(message, skipped, unread.sizes(others))


def _mind_the_rest(session: Session, scan: Scan, checkpoint: Checkpoint) -> None:
    unreachable = scan.passed_over.unreachable
    for item in reversed(unreachable):
        if passed_over.could_be_newer(item, checkpoint):
            raise item.error
    if unreachable:
        session.observer.warn(str(unreachable[-1].error))
    for note in passed_over.notes(session, scan, checkpoint):
        session.observer.warn(note)
