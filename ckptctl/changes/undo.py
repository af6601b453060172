"""Take back the last repair or `prune --trash`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckptctl import text
from ckptctl.changes import authors, locking
from ckptctl.changes.common import LockedRun, begun, contents, remove_directories, require_movable
from ckptctl.errors import InputError, StorageError
from ckptctl.formats.base import RunLocation
from ckptctl.model import Depth, Edit
from ckptctl.records import files, journal
from ckptctl.records.journal import Change
from ckptctl.scan import checks, load
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage, Tree
from ckptctl.storage.base import parts_below


@dataclass(frozen=True)
class Undoing:
    change: Change
    moves: tuple[tuple[str, str], ...]  # from the trash, to the run; markers last
    edits: tuple[Edit, ...]
    bytes: int
    notes: tuple[str, ...]


def _content(storage: Storage, path: str) -> bytes | None:
    return storage.read(path) if storage.stat(path) else None


def prepare(storage: Storage, scan: Scan, live: bool) -> Undoing:
    root = scan.run.path
    undoable = [c for c in reversed(scan.changes) if c.kind.can_be_undone]
    # A trash that was spared can be older than one that was emptied.
    spared = (c for c in undoable if c.stage != "emptied" and c.kind.removes_saves)
    change = next(iter(undoable), None)
    if change and change.stage == "emptied":
        change = next(spared, change)
    if change is None or change.stage == "emptied":
        cause = "its trash was emptied" if change else "it has no repair or prune --trash on record"
        raise InputError(f"Nothing can be undone in {root}: {cause}.")
    if live and change.kind.sets_resume_point:
        raise StorageError(f"The job in {root} is live. Stop it, then pass --stopped.")

    since = scan.changes[scan.changes.index(change) + 1 :]
    needed = {entry.path for entry in change.saves if change.kind.sets_resume_point}
    for path in sorted(needed.intersection(entry.path for c in since for entry in c.saves)):
        raise StorageError(
            f"{root}/{path} has been pruned since the repair, and the old state needs it. "
            f"To resume from another checkpoint: ckptctl repair {text.quote(root)} --to STEP"
        )

    edits, left = [], []
    for edit in change.edits:
        path = f"{root}/{edit.path}"
        parts_below(root, path)
        now = _content(storage, path)
        if now == edit.after and (storage.swaps or not live):
            edits.append(Edit(path, edit.after, edit.before))
        elif now != edit.before:
            left.append(path)
    if left and change.kind.sets_resume_point:
        raise StorageError(
            f"{left[0]} has been written since the repair, and undoing would lose its entries. "
            f"To resume from another checkpoint: ckptctl repair {text.quote(root)} --to STEP"
        )
    changed = text.count(len(left), "state file")
    notes = [f"The trainer has rewritten {changed} since, so the saves come back unlisted."]

    trash = change.trash(root)
    found, links, _ = contents(storage, trash)
    require_movable(storage, [file.path for file in found])
    homes = {p: f"{root}/{p.removeprefix(f'{trash}/')}" for p in [*(f.path for f in found), *links]}
    _refuse_clashes(scan, change, set(homes.values()))
    markers = {f"{root}/{entry.marker}" for entry in change.saves}
    moves = sorted(homes.items(), key=lambda move: (move[1] in markers, move[1]))
    size = sum(file.size for file in found)
    return Undoing(change, tuple(moves), tuple(edits), size, tuple(notes if left else ()))


def _refuse_clashes(scan: Scan, change: Change, returning: set[str]) -> None:
    """Old files must never be mixed into a save that was written again under the same name."""
    root = scan.run.path
    taken = {f"{root}/{entry.path}": entry for entry in change.saves if entry.target is None}
    for save in (save for checkpoint in scan.run.checkpoints for save in checkpoint.saves):
        entry = taken.get(save.path)
        # What an interrupted undo has put back on an object store is new too.
        newer = entry and change.stage != "undoing" and (save.mtime or 0) > (entry.mtime or 0)
        if newer and any(path.startswith((f"{save.path}.", f"{save.path}/")) for path in returning):
            raise StorageError(
                f"{save.path} has been saved again, so the old one cannot come back. "
                f"Its files are in {change.trash(root)}; move the new save away to undo."
            )


def _find(finder: Finder) -> Found:
    """A run whose last saves are in its trash is known only by its records."""
    storage, path = finder.storage, finder.path
    if not finder.at_top and storage.kind(files.path(path, journal.TRASH)):
        for change in journal.read(storage, path)[-1:]:
            return Found(RunLocation(path, change.format), Tree(storage))
    return finder.one()


def run(session: Session, finder: Finder, apply: bool) -> tuple[str, Undoing]:
    """The run's path, and what comes back."""
    storage, options = finder.storage, replace(session.options, depth=Depth.files)
    with locking.locked(session, _find(finder), apply) as (found, lock):
        scan = checks.retry_if_files_vanish(found, options, lambda f: load.scan(f, options))
        locking.require_records(scan, undoing=True)
        undoing = prepare(storage, scan, apply and locking.may_be_live(session, scan))
        if lock:
            session.observer.start("Moving back", len(undoing.moves), "file")
            job = LockedRun(storage, scan, lock, authors.current(session), session.observer.advance)
            carry_out(job, undoing)
    return scan.run.path, undoing


def carry_out(job: LockedRun, undoing: Undoing) -> None:
    storage, root, change = job.storage, job.root, undoing.change
    job.record(replace(change, stage="undoing"))
    with begun("undo", root):
        for source, target in undoing.moves:
            job.lock.confirm()
            storage.move(root, source, target)
            job.progress(1)
        for directory in change.directories:
            storage.make_directory(root, f"{root}/{directory}")
        for edit in undoing.edits:
            job.lock.confirm()
            storage.replace(root, edit.path, edit.before, edit.after)
        remove_directories(job, contents(storage, change.trash(root))[2])
        job.record(replace(change, stage="undone"))
