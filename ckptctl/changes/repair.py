"""Record the old state, then point the trainer at one checkpoint. No save is deleted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import authors, branches, facts, fresh_start, locking, sampled, unfinished
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.common import LockedRun, begun, contents, remove_directories, require_movable
from ckptctl.errors import InputError, NoUsableCheckpoint, StorageError
from ckptctl.formats import registry
from ckptctl.model import Depth, Repair, Run
from ckptctl.records import files, journal
from ckptctl.records.lock import Lock
from ckptctl.retention import diverged as nan_saves
from ckptctl.retention import gate
from ckptctl.scan import archived, checks
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Path, Session
from ckptctl.storage import DiskFull, Missing, Storage, is_temporary
from ckptctl.survey import diverged, resolving

_ABOUT_THE_TARGET = ("extra-ranks", "less-saved", "mixed-attempts", "mixed-jobs")


def _at_step(step: int) -> resolving.Pick:
    def pick(run: Run) -> int | None:
        known = run.checkpoints
        whole = [n for n, c in enumerate(known) if c.step == step and c.consistent]
        best = max(whole, key=lambda n: (not known[n].abandoned, n), default=None)
        if best is None or not (known[best].diverged and known[best].sampled):
            return best
        # Another phase's save of that step is meant only if it is the one that `latest` names.
        return latest if (latest := resume.latest(run)) in whole else None

    return pick


def _target(session: Session, found: Found, to: int | None) -> tuple[Scan, int | None]:
    pick = resume.latest if to is None else _at_step(to)
    scan, position = resolving.resolve(session, found, facts.trusted_depth(session), pick)
    scan, position = sampled.newest(session, found.tree.storage, scan, position, pick)
    run = scan.run
    locking.require_records(scan)
    if to is not None and position is None and not run.over_limit:
        there = [c for c in run.checkpoints if c.step == to and not c.gone]
        if not there:
            ls = f"ckptctl ls {text.quote(run.path)}"
            raise InputError(f"{run.path} has no checkpoint of step {to}. See: {ls}")
        reason = resume.why_not(run, replace(there[-1], abandoned=False, cut=False))
        raise NoUsableCheckpoint(
            f"Step {to} of {run.path} cannot be resumed from: {reason}. Choose another."
        )
    return scan, position


@contextmanager
def _locked(session: Session, path: Path, apply: bool) -> Iterator[tuple[Found, Lock | None]]:
    """Every rank of a job may be here at once, and one may be moving the run's only save away."""
    storage, root = session.open(path)
    try:
        found = session.one(path)
    except (Missing, NoUsableCheckpoint):
        if not (apply and session.lock_wait and storage.kind(files.path(root))):
            raise
        with Lock(storage, root, session.lock_wait):
            found = session.finder(path).one()
    with locking.locked(session, found, apply) as (found, lock):
        if lock and not registry.detect(found.tree, found.site.path, session.options):
            session.finder(path).one()  # says why there is no run now
        yield found, lock


def _with_branch(run: Run, position: int, wanted: Repair) -> Repair:
    """A step that the user names ends the right branch, even if the trainer would load it."""
    if not (wanted.aside or registry.loads_highest(run)):
        later = (c for c in run.checkpoints[position + 1 :] if not c.cut)
        cut = (save for c in later for save in c.saves if save.files and not save.outside)
        wanted = replace(wanted, cut=tuple(cut))
    if any(finding.code == "rollback" for finding in run.findings):
        wanted = replace(wanted, in_order=run.checkpoints[: position + 1])
    return wanted


def _mind_divergence(
    session: Session, storage: Storage, scan: Scan, position: int, named: bool
) -> None:
    """Going back is a person's choice: unchanged, the job would most likely diverge again."""
    latest = resume.latest(scan.run)
    if not (finding := diverged.at_the_end(storage, scan, latest)):
        return
    if not named:
        raise NoUsableCheckpoint(
            f"The job in {scan.run.path} has diverged, and nothing was changed. {finding.aside}"
        )
    if position == latest:
        session.observer.warn(finding.message)


def _plan(
    session: Session, found: Found, scan: Scan, position: int, named: bool
) -> tuple[Scan, gate.RepairPlan]:
    storage, target = found.tree.storage, scan.run.checkpoints[position]
    for finding in scan.run.findings:
        if finding.code in _ABOUT_THE_TARGET:
            session.observer.warn(finding.aside)
    _mind_divergence(session, storage, scan, position, named)
    for step, reason in () if named else resume.skipped(scan.run, position)[:3]:
        session.observer.warn(f"Skipped {text.steps([step])}: {reason}.")
    # To the trainer a NaN save is as good as any, so the format must get it out of the way too.
    chosen = nan_saves.overlooked(branches.as_chosen(scan, position))
    wanted = registry.get(chosen.format).repair(chosen, chosen.checkpoints[position])
    if named:
        wanted = _with_branch(chosen, position, wanted)
    if wanted.note:
        session.observer.warn(wanted.note)
    wanted = branches.with_lifts(scan, position, wanted)
    if scan.depth > Depth.state:  # the search for the target read only what could resume
        unread = [s for s in wanted.aside if s.weights_whole and s.path not in scan.results]
        scan = checks.indexes(storage, scan, [s for s in unread if s.files])
    neighbours = Neighbours(session, session.finders[-1:]) if wanted.aside else None
    known = facts.gather(session, storage, scan, position, neighbours)
    return scan, gate.repair(known, target, wanted, named, session.stopped)


def _require_rights(session: Session, storage: Storage, plan: gate.RepairPlan, apply: bool) -> None:
    """One who cannot write to the run at all may still see the plan."""

    def closed(path: str) -> bool:
        return not storage.may_change(path) and storage.may_change(path.rpartition("/")[0])

    def refuse(path: str, why: str) -> NoReturn:
        raise StorageError(
            f"The repair has to change {path}: {why}. "
            "Have a user with those rights run it. Nothing was changed."
        )

    for save in plan.repair.aside:
        if save.directories and closed(save.path):
            refuse(save.path, "only its owner or root can")
    for path in (edit.path for edit in plan.repair.edits):
        if apply and (why := storage.try_rewrite(plan.run.path, path)):
            refuse(path, why)
        if not apply and closed(path):  # a guess, since a preview writes nothing
            session.observer.warn(f"{path} is another user's, so --apply may be refused.")


def run(
    session: Session, path: Path, to: int | None, apply: bool, allow_fresh_start: bool
) -> gate.RepairPlan:
    with _locked(session, path, apply) as (found, lock):
        storage = found.tree.storage
        scan, position = _target(session, found, to)
        if lock:
            facts.record_damage(session, storage, scan)
        fresh = None
        if to is None:
            fresh = fresh_start.plan(session, found, scan, position, allow_fresh_start)
        named = to is not None
        scan, plan = fresh or _plan(
            session, found, scan, resolving.require(session, scan, position, named), named
        )
        _require_rights(session, storage, plan, apply)
        for warning in plan.warnings:
            session.observer.warn(warning)
        if lock:
            job = LockedRun(storage, scan, lock, authors.current(session), session.observer.advance)
            carry_out(job, plan)
    return plan


def drop_partial_copies(job: LockedRun, change: journal.Change) -> None:
    """A kill in mid-copy leaves a hidden file, which can be as large as a save."""
    if change.copies and change.unfinished:
        hidden = job.storage.list(job.root, ".").files.items()
        partial = [f for name, f in hidden if any(is_temporary(name, n) for n, _ in change.copies)]
        job.storage.delete(job.root, partial)


def carry_out(job: LockedRun, plan: gate.RepairPlan) -> None:
    gate.require(plan, job.scan.run)
    storage, root, repair, target = job.storage, job.root, plan.repair, plan.target
    if plan.needs_stop and (repair.edits or repair.aside or repair.cut or repair.copies):
        raise StorageError(
            f"The job in {root} may be live, and would write its old state back or lose the "
            "save that it is writing. Stop it, then pass --stopped."
        )
    change = job.open_change(journal.REPAIR if target else journal.FRESH_START)
    # A later repair supersedes an earlier one, so that one has nothing left to do.
    earlier = [c for c in job.scan.changes if c.kind.sets_resume_point and c.stage == "started"]
    for old in earlier:
        drop_partial_copies(job, old)
        if old is not change:
            unfinished.close(job, old)
    if repair == Repair() and change not in earlier and not archived.retired(job.scan):
        return
    for path in [*(edit.path for edit in repair.edits), *(save.path for save in repair.aside)]:
        for link in text.ancestry(path):
            if link in job.scan.links and link.startswith(f"{root}/"):
                raise StorageError(
                    f"{link} is a symbolic link, and ckptctl changes nothing through one. "
                    "Put the real file or directory in its place, then repair again."
                )

    for copy in repair.copies:
        if (free := storage.free_bytes(root)) is not None and free < copy.source.size:
            raise DiskFull(
                f"The repair has to copy {copy.source.path} ({text.size(copy.source.size)}), and "
                f"the disk has {text.size(free)} free. Nothing was changed. Free some space, or "
                "give your job that path."
            )

    aside = {
        save: contents(storage, save.path) if save.directories else ([*save.files], [], [])
        for save in repair.aside
    }
    require_movable(storage, [file.path for found, _, _ in aside.values() for file in found])
    pointed = {save.series: save for save in (target.saves if target else ())}
    entries = [job.entry(save, target=pointed[save.series]) for save in repair.cut]
    entries += [job.entry(save, moved=True) for save in aside]
    whole = {
        save
        for save in aside
        if storage.must_move_whole(save.path)
        and not storage.kind(f"{change.trash(root)}/{job.relative(save.path)}")
    }
    emptied = ([save.path] if save in whole else found for save, (_, _, found) in aside.items())
    directories = [job.relative(directory) for found in emptied for directory in found]
    in_order = dict(change.in_order)
    in_order |= {job.relative(c.saves[0].path): int(c.time or 0) for c in repair.in_order}
    copies = [(job.relative(copy.path), job.relative(copy.source.path)) for copy in repair.copies]
    change = replace(
        job.with_edits(job.with_saves(change, entries), repair.edits),
        user_files=tuple({*change.user_files, *map(job.relative, plan.never_emptied)}),
        directories=tuple(dict.fromkeys([*change.directories, *directories])),
        resume_step=target.step if target else None,
        in_order=tuple(in_order.items()),
        copies=tuple(dict([*change.copies, *copies]).items()),
    )
    if not target:  # they were never checkpoints, so the next job has no history to take over
        change = replace(change, moments=())
    sizes = {save.path: sum(file.size for file in found[0]) for save, found in aside.items()}
    change = job.signed(branches.noted(job, change, repair), sizes)
    job.record(change)

    def move(paths: list[str]) -> None:
        for path in paths:
            job.lock.confirm()
            storage.move(root, path, f"{change.trash(root)}/{job.relative(path)}")

    with begun("repair", root, f"To take it back: {change.undo_command(root)}"):
        for edit in repair.edits:
            job.lock.confirm()
            storage.replace(root, edit.path, edit.before, edit.after)
        for copy in repair.copies:  # before any move, so that the trainer's pick changes at once
            job.lock.confirm()
            if storage.copy(root, copy.source, copy.path).mtime < copy.newer_than:
                raise StorageError(
                    f"{copy.path} is not the newest file of its kind, since another is dated in "
                    "the future. Correct that file's time first."
                )
        # With no target, every marker goes first: what is left must never pass for a checkpoint.
        first = [] if target else [save for save in aside if save.files]
        move([save.path if save in whole else save.files[0].path for save in first])
        # Oldest first: until the last has gone, the trainer's own pick stays what it was.
        for save, (found, links, directories) in aside.items():
            if save in whole:
                move([save.path])
                continue
            # The marker first and the trainer's other files last, so what a kill leaves is a save.
            own = [file.path for file in save.files]
            others = sorted({*(file.path for file in found), *links}.difference(own))
            move([*(own[:1] if target else ()), *others, *own[1:]])
            remove_directories(job, directories)
        job.record(replace(change, stage="finished"))
