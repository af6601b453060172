"""Free the trash for good."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckptctl import text
from ckptctl.changes.common import LockedRun, begun, contents, remove_directories
from ckptctl.errors import StorageError, Unfinished
from ckptctl.model import File
from ckptctl.records import files, journal
from ckptctl.records.journal import Change
from ckptctl.scan.load import Scan
from ckptctl.storage import DiskFull, Storage


@dataclass(frozen=True)
class Emptying:
    files: tuple[File, ...]
    directories: tuple[str, ...]
    changes: tuple[Change, ...]  # that can no longer be undone afterwards
    notes: tuple[str, ...]


def prepare(storage: Storage, scan: Scan) -> Emptying:
    """A repair moves whole directories aside, so the trash can hold what must stay."""
    root, records = scan.run.path, scan.records
    found, _, directories = contents(storage, files.path(root, journal.TRASH))
    protected = {*records.pins, *(link.step for link in records.lineage if link.role == "child")}
    closing, notes = [], []
    for change in records.changes:
        trash = change.trash(root)
        if change.stage in ("started", "finished") and (
            change.kind is journal.PRUNE_TO_TRASH or change.directories
        ):
            if steps := protected.intersection(entry.step for entry in change.saves):
                notes.append(f"{trash} stays: {text.steps(sorted(steps))} is pinned or a parent.")
                found = [file for file in found if not file.path.startswith(f"{trash}/")]
                directories = [d for d in directories if not f"{d}/".startswith(f"{trash}/")]
                continue
            closing.append(change)
        theirs = tuple(f"{trash}/{path}/" for path in change.user_files)
        if spared := {file.path for file in found if theirs and f"{file.path}/".startswith(theirs)}:
            notes.append(f"Files that the trainer did not write stay, such as {min(spared)}.")
            found = [file for file in found if file.path not in spared]
    return Emptying(tuple(found), tuple(directories), tuple(closing), tuple(notes))


def carry_out(job: LockedRun, emptying: Emptying) -> None:
    storage, root = job.storage, job.root
    changes = job.scan.records.changes
    for change in changes:
        if change.stage == "undoing" or (change.kind, change.stage) == (journal.REPAIR, "started"):
            again = "undo" if change.stage == "undoing" else "repair"
            raise StorageError(
                f"An earlier {again} of {root} did not finish, and its trash is still needed. "
                f"Finish it first: ckptctl {again} {text.quote(root)} --apply"
            )
    found, directories, held = emptying.files, emptying.directories, list(emptying.changes)
    markers = {f"{c.trash(root)}/{entry.marker}" for c in held for entry in c.saves}

    def close() -> None:
        while held:
            change = held[0]
            # What a killed `prune --trash` left in the run is now the remains of a plain prune.
            if change.stage == "started":
                job.record(replace(change, kind=journal.PRUNE, edits=()))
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
        raise Unfinished(f"Cannot delete {path}: {cause}. Mend that, then run the command again.")
