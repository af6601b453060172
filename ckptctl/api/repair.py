"""`repair`, `undo` and `empty-trash`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import locking, trash
from ckptctl.changes import repair as repairing
from ckptctl.changes import undo as undoing
from ckptctl.changes.common import LockedRun
from ckptctl.errors import InputError, NoUsableCheckpoint, StorageError, Unfinished
from ckptctl.formats import registry
from ckptctl.model import Depth, Run
from ckptctl.records import DIRECTORY
from ckptctl.scan import checks, discover, load
from ckptctl.scan.discover import Found
from ckptctl.session import Path, Session, Settings
from ckptctl.survey import resolving


class _Result:
    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = asdict(self)  # type: ignore[call-overload]
        return {k: [*v] if isinstance(v, tuple) else v for k, v in content.items()}


@dataclass(frozen=True)
class Rewrite:
    path: str
    summary: str


@dataclass(frozen=True)
class Repair(_Result):
    applied: bool
    path: str
    step: int | None
    checked: str
    rewrite: tuple[Rewrite, ...]
    move_aside: tuple[str, ...]
    abandon: tuple[int | None, ...]  # the steps that are cut off
    live: bool


@dataclass(frozen=True)
class Undo(_Result):
    applied: bool
    path: str
    change: str  # "repair" or "prune"
    time: float
    steps: tuple[int | None, ...]
    files: int
    bytes: int
    rewrite: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class EmptyTrash(_Result):
    applied: bool
    paths: tuple[str, ...]
    files: int
    bytes: int


def _at_step(step: int) -> resolving.Pick:
    def pick(run: Run) -> int | None:
        whole = [n for n, c in enumerate(run.checkpoints) if c.step == step and c.consistent]
        return max(whole, key=lambda n: (not run.checkpoints[n].abandoned, n), default=None)

    return pick


def repair(
    path: Path, *, to: int | None = None, apply: bool = False, **settings: Unpack[Settings]
) -> Repair:
    """Make the trainer's own resume load the latest checkpoint, or that of step `to`."""
    with Session(settings) as session:
        depth = session.options.depth
        if apply and depth is Depth.state:
            raise InputError("--check state has not looked at any file, so it can only preview.")
        depth = Depth.index if depth is Depth.files else depth
        with locking.locked(session, session.finder(path).one(), apply) as (found, lock):
            pick = resume.latest if to is None else _at_step(to)
            scan, position = resolving.resolve(session, found, depth, pick)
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
            target = run.checkpoints[resolving.require(session, scan, position)]
            plan = registry.get(run.format).repair(run, target)
            for save in plan.aside:
                if save.step in scan.records.pins or save.user_files:
                    what = "is pinned" if save.step in scan.records.pins else "holds your own files"
                    session.observer.warn(f"{save.path} {what}, and moves aside. Nothing is lost.")
            live = locking.may_be_live(session, scan)
            if lock and live and (plan.edits or plan.aside):
                raise StorageError(
                    f"The job in {run.path} may be live, and would write its old state back. "
                    "Stop it, then pass --stopped."
                )
            if lock:
                job = LockedRun(
                    found.tree.storage, scan, lock, session.now(), session.observer.advance
                )
                repairing.carry_out(job, plan, target)
    return Repair(
        applied=apply,
        path=run.path,
        step=target.step,
        checked=depth.name,
        rewrite=tuple(Rewrite(edit.path, edit.summary) for edit in plan.edits),
        move_aside=tuple(save.path for save in plan.aside),
        abandon=tuple(dict.fromkeys(save.step for save in plan.cut)),
        live=live,
    )


def _scan(session: Session, found: Found) -> load.Scan:
    options = replace(session.options, depth=Depth.files)
    return checks.retry_if_files_vanish(found, options, lambda found: load.scan(found, options))


def undo(path: Path, *, apply: bool = False, **settings: Unpack[Settings]) -> Undo:
    """Take back the last repair or `prune --trash`."""
    with (
        Session(settings) as session,
        locking.locked(session, session.finder(path).one(), apply) as (found, lock),
    ):
        storage, scan = found.tree.storage, _scan(session, found)
        locking.require_records(scan, undoing=True)
        plan = undoing.prepare(storage, scan, apply and locking.may_be_live(session, scan))
        if lock:
            session.observer.start("Moving back", len(plan.moves), "file")
            job = LockedRun(storage, scan, lock, session.now(), session.observer.advance)
            undoing.carry_out(job, plan)
    return Undo(
        applied=apply,
        path=scan.run.path,
        change=plan.change.kind.command.split()[0],
        time=plan.change.time,
        steps=tuple(dict.fromkeys(entry.step for entry in plan.change.saves)),
        files=len(plan.moves),
        bytes=plan.bytes,
        rewrite=tuple(edit.path for edit in plan.edits),
        notes=plan.notes,
    )


def empty_trash(
    path: Path, *, all_runs: bool = False, dry_run: bool = False, **settings: Unpack[Settings]
) -> EmptyTrash:
    """Delete for good what `prune --trash` and `repair` set aside."""
    with Session(settings) as session:
        finder = session.finder(path)
        runs = session.runs([finder]) if all_runs else [finder.one()]
        paths, sizes = [], []
        for found in runs:
            discover.require_whole(found.site)
            storage, root = found.tree.storage, found.site.path
            if not storage.kind(f"{root}/{DIRECTORY}"):
                continue
            with locking.locked(session, found, not dry_run) as (found, lock):
                scan = _scan(session, found)
                locking.require_records(scan)
                plan = trash.prepare(storage, scan)
                if lock:
                    job = LockedRun(storage, scan, lock, session.now(), session.observer.advance)
                    trash.carry_out(job, plan)
            for note in plan.notes:
                session.observer.warn(note)
            if plan.files:
                paths.append(root)
                sizes += [file.size for file in plan.files]
                if storage.keeps_versions(root):
                    session.observer.warn(f"{root} keeps versions: no space is freed yet.")
        for failure in session.failures:
            raise (Unfinished if sizes and not dry_run else StorageError)(failure.message)
        return EmptyTrash(not dry_run, tuple(paths), len(sizes), sum(sizes))
