"""Why an undo would not finish, or would harm what has been saved since."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import inf
from typing import NamedTuple

from ckptctl import text
from ckptctl.changes.returning import later_repairs, may_concern
from ckptctl.changes.trashed import Trash
from ckptctl.formats import registry
from ckptctl.model import Save
from ckptctl.records.journal import Change, Entry
from ckptctl.scan.load import Scan


class Obstacle(NamedTuple):
    path: str  # of the save or file that cannot come back, relative to the run
    why: str
    for_owner: bool = False  # only this user's rights are in the way


def saves_present(scan: Scan) -> dict[str, Save]:
    saves = (save for checkpoint in scan.run.checkpoints for save in checkpoint.saves)
    return {s.path.removeprefix(f"{scan.run.path}/"): s for s in saves if s.files}


def _phases(scan: Scan) -> dict[str, str]:
    """Each save's series, in a run that has several side by side. Steps compare only within one."""
    run = scan.run
    own = ((save, c.phase) for c in run.checkpoints if run.side_by_side for save in c.saves)
    return {save.path.removeprefix(f"{run.path}/"): phase for save, phase in own}


def taken_since(scan: Scan, change: Change) -> Iterator[tuple[Change, Entry]]:
    """The later changes that took a save which this one cut off, or the rest of one it moved."""
    own = {entry.path: entry for entry in change.saves}
    for later in reversed(scan.changes[scan.changes.index(change) + 1 :]):
        for entry in () if later.kind.brings_back else later.saves:
            old = own.get(entry.path)
            if old and entry.target and not old.target and change.kind.removes_saves:
                continue  # a cut takes no file, and an earlier try at this undo may have made it
            if old and (old.target or (entry.mtime or 0) <= (old.mtime or 0)):
                yield later, old


def superseded_by(scan: Scan, change: Change) -> Change | None:
    """The last repair that went on from the state files or the cuts of this one."""
    edited, cut = {e.path for e in change.edits}, {e.path for e in change.saves if e.target}
    for later in reversed(later_repairs(scan, change)):
        if edited.intersection(e.path for e in later.edits) or cut.intersection(later.lifts):
            return later
    return None


def saved_since(scan: Scan, change: Change) -> Save | None:
    """A save of the branch that began at this repair, where no state file would show it."""
    if not registry.loads_highest(scan.run) and not change.kind.starts_afresh:
        return None
    own, phases = {entry.path for entry in change.saves}, _phases(scan)
    for path, save in reversed(saves_present(scan).items()):
        if change.phases and phases.get(path) not in change.phases.values():
            continue
        if change.kind.starts_afresh:
            new = True
        elif change.resume_step is not None:  # it left nothing above that step
            new = (save.step or 0) > change.resume_step and not _was_left(scan, change, save)
        else:  # the first release did not record the step
            new = (save.mtime or 0) > change.time
        if new and path not in own:
            return save
    return None


def _was_left(scan: Scan, change: Change, save: Save) -> bool:
    """A repair leaves what the trainer passes over: another job's saves, and weights alone."""
    passed_over = save.weights_only or save.job != scan.run.checkpoints[-1].saves[0].job
    return passed_over and (save.mtime or 0) < change.time


def _beyond(scan: Scan, change: Change) -> Iterator[tuple[Save, bool]]:
    """The saves past a repair's target that it does not know, and whether it cut off that name."""
    root, checkpoints = scan.run.path, scan.run.checkpoints
    cut = {f"{root}/{e.path}": f"{root}/{e.target}" for e in change.saves if e.target}
    targets, step = set(cut.values()), change.resume_step
    there = (n for n, c in enumerate(checkpoints) if any(s.path in targets for s in c.saves))
    at = max(there, default=None)  # the target may have been pruned
    for n, checkpoint in reversed([*enumerate(checkpoints)]) if cut else ():
        if at is None or checkpoint.phase == checkpoints[at].phase:
            above = step is not None and (checkpoint.step or 0) > step
        else:  # steps begin again with each phase
            above = n > at
        for save in checkpoint.saves:
            known = save.path in scan.cuts or save.path in scan.taken_up
            if save.files and not known and (above or save.path in cut):
                yield save, save.path in cut


def gone_on_to(scan: Scan, change: Change) -> Save | None:
    """A save of the new branch that a pointer names, where the state file is as it once was."""
    if change.unfinished:  # the pointer may be the old one still, or again
        return None
    pointed = {series.pointer for series in scan.run.series}
    return next((save for save, _ in _beyond(scan, change) if save.path in pointed), None)


def written_since(scan: Scan, change: Change) -> list[Save]:
    """The saves that changed after this repair, though no state file did.

    A job that died before it moved its pointer may have replaced only some files of a save, or
    only one rank's save. A restore from a backup looks the same.
    """
    return [s for s, cut in _beyond(scan, change) if cut or (s.mtime or 0) > change.time]


def in_the_way(scan: Scan, trash: Trash) -> Iterator[Obstacle]:
    root, change, present = trash.root, trash.change, saves_present(scan)
    returning = {entry.path: entry for path in trash.files if (entry := trash.owner(path))}
    # Old files must never be mixed into a save that was written again under the same name.
    # What an interrupted undo has put back on an object store is new too.
    for path, entry in returning.items() if change.stage != "undoing" else ():
        if path in present and (present[path].mtime or 0) > (entry.mtime or 0):
            yield Obstacle(path, f"{root}/{path} has been saved again")
    for path, there in trash.clashes():
        yield Obstacle(path, f"{there} is in the way of {trash.path}/{path}")
    yield from _closed(trash)
    if change.kind.strips_saves:
        yield from _not_for_its_save(scan, trash, present)
    if change.kind.removes_saves:
        yield from _overtaken(scan, trash)
        yield from _given_up(scan, trash)
        for path, entry in trash.entries.items() if change.stage == "finished" else ():
            if entry.marker and entry.marker not in trash.files and path not in present:
                yield Obstacle(path, f"{trash.path}/{entry.marker} is gone")


def _not_for_its_save(scan: Scan, trash: Trash, present: dict[str, Save]) -> Iterator[Obstacle]:
    """Resume state goes back only to the weights that it was taken from."""
    for path, entry in trash.entries.items():
        save = f"{trash.root}/{path}"
        if path not in present:
            yield Obstacle(path, f"{save} has left the run")
        elif save in scan.cuts and trash.storage.remote:  # its new times would pass for a new save
            yield Obstacle(path, f"{scan.cuts[save].change} has abandoned {save} (undo that first)")
        elif trash.change.stage == "finished" and entry.marker not in trash.files:
            yield Obstacle(path, f"{trash.path}/{entry.marker} is gone")


def _closed(trash: Trash) -> Iterator[Obstacle]:
    """A save keeps its rights in the trash, so not everyone who may change the run can move it."""
    storage = trash.storage
    if not storage.may_change(trash.root):
        return  # a reader may still see the plan
    may_change = cache(storage.may_change)
    # The saves' own directories too: one that cannot be listed shows no files.
    places = {path: path for path in trash.entries if path in trash.change.directories}
    places = {path: path.rpartition("/")[0] for path in trash.files} | places
    for path, place in places.items():
        for top in (trash.path, trash.root):
            if not may_change(directory := f"{top}/{place}".rstrip("/")):
                yield Obstacle(path, f"only its owner or root can change {directory}", True)


def _overtaken(scan: Scan, trash: Trash) -> Iterator[Obstacle]:
    """The job went back and saved again below a trashed step, which the trainer would prefer."""
    own = {f"{trash.root}/{path}" for path in trash.entries}
    saves = [s for c in scan.run.checkpoints for s in c.saves if s.whole and s.path not in own]
    if not saves or not registry.loads_highest(scan.run):
        return
    phases = _phases(scan)
    saves.sort(key=lambda save: save.step or 0)
    tops = {phases.get(save.path.removeprefix(f"{trash.root}/")): save for save in saves}
    for entry in trash.entries.values():
        if not (top := tops.get(trash.change.phases.get(entry.path))):
            continue
        marker = trash.files.get(entry.marker or "")
        written = max(entry.mtime or 0, marker.mtime) if marker else float("inf")
        if (entry.step or 0) > (top.step or 0) and (top.mtime or 0) > written:
            why = f"the trainer would load {text.name(entry.path)} and not the newer {top.path}"
            yield Obstacle(entry.path, why)


def _given_up(scan: Scan, trash: Trash) -> Iterator[Obstacle]:
    """A trainer that loads the highest step knows of no cut, so a dead branch must stay away."""
    if not registry.loads_highest(scan.run):
        return
    present, changes = saves_present(scan), scan.records.changes

    def revived(repair: Change) -> int:
        """How far the user has gone back to the old branch. A later repair moved the new one."""
        earlier = changes[changes.index(trash.change) : changes.index(repair)]
        undone = (c for c in earlier if c.stage == "undone" and c.kind.sets_resume_point)
        moved = (e for c in undone for e in c.saves if e.path in present)
        return max((e.step or 0 for e in moved if present[e.path].mtime == e.mtime), default=0)

    for repair in reversed(later_repairs(scan, trash.change)):
        # The first release recorded no step, only the saves above it.
        lowest = min((e.step or 0 for e in repair.saves), default=inf)
        step = lowest if repair.resume_step is None else repair.resume_step
        shared = max(step, revived(repair))
        for entry in trash.entries.values():
            if (entry.step or 0) > shared and may_concern(repair, trash.change, entry):
                why = f"{text.name(entry.path)} is on the branch that {repair.name} gave up"
                yield Obstacle(entry.path, f"{why} (undo that first to return to it)")
