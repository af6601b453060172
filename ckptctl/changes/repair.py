"""Record the old state, then point the trainer at one checkpoint. No save is deleted."""

from __future__ import annotations

from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import authors, branches, facts, locking
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.common import LockedRun, begun, contents, remove_directories, require_movable
from ckptctl.errors import InputError, NoUsableCheckpoint, StorageError
from ckptctl.formats import registry
from ckptctl.model import Depth, Run
from ckptctl.records import journal
from ckptctl.retention import gate
from ckptctl.scan import checks
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.survey import resolving

_ABOUT_THE_TARGET = ("extra-ranks", "less-saved", "mixed-attempts")


def _at_step(step: int) -> resolving.Pick:
    def pick(run: Run) -> int | None:
        whole = [n for n, c in enumerate(run.checkpoints) if c.step == step and c.consistent]
        return max(whole, key=lambda n: (not run.checkpoints[n].abandoned, n), default=None)

    return pick


def _target(session: Session, found: Found, to: int | None) -> tuple[Scan, int]:
    pick = resume.latest if to is None else _at_step(to)
    scan, position = resolving.resolve(session, found, facts.trusted_depth(session), pick)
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
    return scan, resolving.require(session, scan, position)


def run(session: Session, finder: Finder, to: int | None, apply: bool) -> gate.RepairPlan:
    storage = finder.storage
    with locking.locked(session, finder.one(), apply) as (found, lock):
        scan, position = _target(session, found, to)
        if lock:
            facts.record_damage(session, storage, scan)
        target = scan.run.checkpoints[position]
        for finding in scan.run.findings:
            if finding.code in _ABOUT_THE_TARGET:
                session.observer.warn(finding.aside)
        for step, reason in resume.skipped(scan.run, position)[:3] if to is None else ():
            session.observer.warn(f"Skipped {text.steps([step])}: {reason}.")
        chosen = branches.as_chosen(scan, position)
        wanted = registry.get(chosen.format).repair(chosen, chosen.checkpoints[position])
        wanted = branches.with_lifts(scan, position, wanted)
        if scan.depth > Depth.state:  # the search for the target read only what could resume
            unread = [s for s in wanted.aside if s.weights_whole and s.path not in scan.results]
            scan = checks.indexes(storage, scan, [s for s in unread if s.files])
        neighbours = Neighbours(session, [finder]) if wanted.aside else None
        known = facts.gather(session, storage, scan, position, neighbours)
        plan = gate.repair(known, target, wanted, named=to is not None, stopped=session.stopped)
        for warning in plan.warnings:
            session.observer.warn(warning)
        if lock:
            job = LockedRun(storage, scan, lock, authors.current(session), session.observer.advance)
            carry_out(job, plan)
    return plan


def carry_out(job: LockedRun, plan: gate.RepairPlan) -> None:
    gate.require(plan, job.scan.run)
    storage, root, repair, target = job.storage, job.root, plan.repair, plan.target
    if plan.needs_stop and (repair.edits or repair.aside):
        raise StorageError(
            f"The job in {root} may be live, and would write its old state back or lose the "
            "save that it is writing. Stop it, then pass --stopped."
        )
    change = job.open_change(journal.REPAIR)
    if not (repair.edits or repair.aside or repair.lifts or change in job.scan.changes):
        return
    for path in [*(edit.path for edit in repair.edits), *(save.path for save in repair.aside)]:
        for link in job.scan.links:
            if f"{path}/".startswith(f"{link}/") and link.startswith(f"{root}/"):
                raise StorageError(
                    f"{link} is a symbolic link, and ckptctl changes nothing through one. "
                    "Put the real file or directory in its place, then repair again."
                )

    aside = {save: contents(storage, save.path) for save in repair.aside}
    require_movable(storage, [file.path for files, _, _ in aside.values() for file in files])
    pointed = {save.series: save for save in target.saves}
    entries = [job.entry(save, target=pointed[save.series]) for save in repair.cut]
    entries += [job.entry(save, moved=True) for save in aside]
    directories = [job.relative(d) for _, _, found in aside.values() for d in found]
    change = replace(
        job.with_edits(job.with_saves(change, entries), repair.edits),
        user_files=tuple({*change.user_files, *map(job.relative, plan.never_emptied)}),
        directories=tuple(dict.fromkeys([*change.directories, *directories])),
        resume_step=target.step,
    )
    sizes = {save.path: sum(file.size for file in found[0]) for save, found in aside.items()}
    change = job.signed(branches.noted(job, change, repair), sizes)
    job.record(change)
    with begun("repair", root):
        for edit in repair.edits:
            job.lock.confirm()
            storage.replace(root, edit.path, edit.before, edit.after)
        # Oldest first: until the last has gone, the trainer's own pick stays what it was.
        for save, (files, links, directories) in aside.items():
            # The marker first and the trainer's other files last, so what a kill leaves is a save.
            own = [file.path for file in save.files]
            others = sorted({*(file.path for file in files), *links}.difference(own))
            for path in (*own[:1], *others, *own[1:]):
                job.lock.confirm()
                storage.move(root, path, f"{change.trash(root)}/{job.relative(path)}")
            remove_directories(job, directories)
        job.record(replace(change, stage="finished"))
