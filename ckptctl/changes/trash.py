"""Free the trash for good."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.changes import authors, facts, locking, logbook, sampled
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.common import LockedRun, begun, contents, remove_directories
from ckptctl.changes.freed import Freed
from ckptctl.errors import StorageError, Unfinished
from ckptctl.model import Depth
from ckptctl.records import DIRECTORY, files, journal
from ckptctl.records.events import Event
from ckptctl.records.journal import Change
from ckptctl.retention import gate
from ckptctl.retention.facts import Trashed
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import DiskFull, Storage
from ckptctl.survey import resolving


def _holds_saves(change: Change) -> bool:
    """Whether an undo would bring back what is in its trash."""
    moved = change.kind.removes_saves or change.kind.starts_afresh or bool(change.directories)
    moved |= change.kind.strips_saves
    return change.kind.can_be_undone and moved and change.stage in ("started", "finished")


def _closed(storage: Storage, root: str, change: Change, trashed: Trashed) -> str | None:
    if not storage.may_change(root):
        return None  # a reader may still see the plan
    # The saves' own directories too: one that cannot be listed shows no files.
    places = {f"{trashed.path}/{entry.path}" for entry in change.saves if entry.target is None}
    places |= {f.path.rpartition("/")[0] for f in trashed.files if f.path not in trashed.not_ours}
    return min((place for place in places if not storage.may_change(place)), default=None)


def _read(storage: Storage, scan: Scan) -> Iterator[Trashed]:
    root, top = scan.run.path, files.path(scan.run.path, journal.TRASH)
    changes = {change.trash(root): change for change in scan.records.changes}
    listing = storage.list(top)
    for path in (f"{top}/{name}" for name in sorted(listing.dirs) if name not in listing.links):
        found, _, directories = contents(storage, path)
        change = changes.get(path)
        # A run that was nested in a save has moved with it, records and all.
        theirs = {f"{path}/{name}" for name in change.user_files} if change else set()
        not_ours = frozenset(
            file.path
            for file in found
            if not theirs.isdisjoint(text.ancestry(file.path))
            or f"/{DIRECTORY}/" in file.path[len(path) :]
        )
        trashed = Trashed(
            path,
            tuple(found),
            tuple(directories),
            not_ours=not_ours,
            time=change.last_time if change else None,
        )
        if change and _holds_saves(change):
            inside = (*directories[:-1], *(file.path for file in found))
            origins = [f"{root}/{entry.path}" for entry in change.saves]
            origins += [root + item[len(path) :] for item in inside]
            trashed = replace(
                trashed,
                format=change.format,
                opt_in=change.opt_in,
                state_only=change.kind.strips_saves,
                steps=change.steps,
                origins=tuple(origins),
                closed=_closed(storage, root, change, trashed),
            )
        yield trashed


class Emptied(NamedTuple):
    """What goes of one change's trash."""

    run: str
    id: str
    steps: tuple[int | None, ...]
    files: int
    bytes: int


def _emptied(
    storage: Storage, scan: Scan, trash: Sequence[Trashed], plan: gate.TrashPlan, freed: Freed
) -> Iterator[Emptied]:
    root, planned = scan.run.path, {file.path for file in plan.files}
    saves = {change.trash(root): change.saves for change in scan.records.changes}
    going = {one.path: [file for file in one.files if file.path in planned] for one in trash}
    for path, size in freed.count(storage, going).items():
        if going[path]:
            # What a repair only cut off its list was never moved.
            steps = {entry.step: 0 for entry in saves.get(path, ()) if entry.target is None}
            yield Emptied(root, text.name(path), (*steps,), len(going[path]), size)


def run(
    session: Session,
    found: Found,
    neighbours: Neighbours,
    apply: bool,
    older_than: float | None,
    formats: frozenset[str] | None,
    freed: Freed | None = None,
) -> tuple[gate.TrashPlan, list[Emptied]]:
    """A preview of several runs passes one `freed`, for the hard links between them."""
    storage = found.tree.storage
    with locking.locked(session, found, apply) as (found, lock):
        if storage.list(files.path(found.site.path, journal.TRASH)).dirs:
            scan, latest = sampled.newest(session, storage, *facts.read(session, found))
        else:  # nothing hangs on whether the saves are whole
            scan, latest = resolving.resolve(session, found, Depth.files)
        locking.require_records(scan)
        _require_finished(scan)
        trash = list(_read(storage, scan))
        known = facts.gather(session, storage, scan, latest, neighbours if trash else None, trash)
        verified = facts.as_verified(known, scan, session.recall(scan.site)) if trash else None
        plan = gate.empty_trash(known, verified, older_than, formats)
        freed = Freed() if lock or freed is None else freed
        emptied = list(_emptied(storage, scan, trash, plan, freed))
        for note in freed.notes():
            session.observer.warn(note)
        if lock:
            job = LockedRun(storage, scan, lock, authors.current(session), session.observer.advance)
            steps = tuple(dict.fromkeys(step for one in emptied for step in one.steps))
            size, ids = sum(one.bytes for one in emptied), tuple(one.id for one in emptied)
            event = Event("empty-trash", job.author, steps, size, ids)
            with logbook.entered(session, storage, job.root, event) if emptied else nullcontext():
                carry_out(job, plan)
    return plan, emptied


def _require_finished(scan: Scan) -> None:
    root = scan.run.path
    for change in scan.records.changes:
        if change.stage == "undoing" or (change.unfinished and change.kind.sets_resume_point):
            raise StorageError(
                f"An earlier {change.unfinished} of {root} did not finish, and its trash is still "
                f"needed. {change.ways_out(root)}"
            )


def carry_out(job: LockedRun, plan: gate.TrashPlan) -> None:
    gate.require(plan, job.scan.run)
    storage, root = job.storage, job.root
    changes = job.scan.records.changes
    found, directories = plan.files, [*plan.directories, files.path(root, journal.TRASH)]
    held = [c for c in changes if _holds_saves(c) and c.trash(root) not in plan.spared]
    markers = {f"{c.trash(root)}/{entry.marker}" for c in held for entry in c.saves}

    def close() -> None:
        while held:
            change = held[0]
            # What a killed `--trash` left in the run is now the remains of a plain prune or strip.
            if change.stage == "started":
                plain = journal.STRIP if change.kind.strips_saves else journal.PRUNE
                job.record(replace(change, kind=plain, edits=()))
            else:
                job.record(replace(change, stage="emptied", edits=()))
            held.pop(0)

    try:
        close()  # first, so that no undo brings back half a save
    except StorageError as error:
        if not isinstance(error, DiskFull):
            raise
    with begun("emptying", root):
        failed = storage.delete(root, [file for file in found if file.path in markers])
        failed |= storage.delete(root, [file for file in found if file.path not in markers])
        remove_directories(job, directories)
        close()
    for path, cause in failed.items():
        raise Unfinished(f"Cannot delete {path}: {cause}. Fix that, then run the command again.")
