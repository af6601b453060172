"""Why an undo would not finish, or would harm what has been saved since."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ckptctl import text
from ckptctl.changes.trashed import Trash
from ckptctl.formats import registry
from ckptctl.model import Save
from ckptctl.records.journal import Change, Entry
from ckptctl.scan.load import Scan


class Obstacle(NamedTuple):
    path: str  # of the save or file that cannot come back, relative to the run
    why: str


def _present(scan: Scan) -> dict[str, Save]:
    saves = (save for checkpoint in scan.run.checkpoints for save in checkpoint.saves)
    return {s.path.removeprefix(f"{scan.run.path}/"): s for s in saves if s.files}


def taken_since(scan: Scan, change: Change) -> Iterator[tuple[Change, Entry]]:
    """The later changes that took a save which this one cut off, or the rest of one it moved."""
    own = {entry.path: entry for entry in change.saves}
    for later in reversed(scan.changes[scan.changes.index(change) + 1 :]):
        for entry in later.saves:
            old = own.get(entry.path)
            if old and (old.target or (entry.mtime or 0) <= (old.mtime or 0)):
                yield later, old


def saved_since(scan: Scan, change: Change) -> Save | None:
    """A save of the branch that began at this repair, where no state file would show it."""
    if not registry.get(change.format).resumes_highest and not change.kind.starts_afresh:
        return None
    own = {entry.path for entry in change.saves}
    for path, save in reversed(_present(scan).items()):
        if change.kind.starts_afresh:
            new = True
        elif change.resume_step is not None:  # it left nothing above that step
            new = (save.step or 0) > change.resume_step
        else:  # the first release did not record the step
            new = (save.mtime or 0) > change.time
        if new and path not in own:
            return save
    return None


def in_the_way(scan: Scan, trash: Trash) -> Iterator[Obstacle]:
    root, change, present = trash.root, trash.change, _present(scan)
    returning = {entry.path: entry for path in trash.files if (entry := trash.owner(path))}
    # Old files must never be mixed into a save that was written again under the same name.
    # What an interrupted undo has put back on an object store is new too.
    for path, entry in returning.items() if change.stage != "undoing" else ():
        if path in present and (present[path].mtime or 0) > (entry.mtime or 0):
            yield Obstacle(path, f"{root}/{path} has been saved again")
    for path, there in trash.clashes():
        yield Obstacle(path, f"{there} is in the way of {trash.path}/{path}")
    if change.kind.removes_saves:
        yield from _overtaken(scan, trash)
        for path, entry in trash.entries.items() if change.stage == "finished" else ():
            if entry.marker and entry.marker not in trash.files and path not in present:
                yield Obstacle(path, f"{trash.path}/{entry.marker} is gone")


def _overtaken(scan: Scan, trash: Trash) -> Iterator[Obstacle]:
    """The job went back and saved again below a trashed step, which the trainer would prefer."""
    own = {f"{trash.root}/{path}" for path in trash.entries}
    saves = [s for c in scan.run.checkpoints for s in c.saves if s.whole and s.path not in own]
    if not saves or not registry.get(scan.run.format).resumes_highest:
        return
    top = saves[-1]
    for entry in trash.entries.values():
        marker = trash.files.get(entry.marker or "")
        written = max(entry.mtime or 0, marker.mtime) if marker else float("inf")
        if (entry.step or 0) > (top.step or 0) and (top.mtime or 0) > written:
            why = f"the trainer would load {text.name(entry.path)} and not the newer {top.path}"
            yield Obstacle(entry.path, why)
