"""Record the plan, delete, rewrite the state files, record the end."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

from ckptctl import text
from ckptctl.changes.common import LockedRun, begun, remove_directories
from ckptctl.changes.fates import Fate, Outcome
from ckptctl.errors import StorageError, Unfinished
from ckptctl.formats import registry
from ckptctl.model import Edit, File, Leftover, Save
from ckptctl.records import journal
from ckptctl.records.journal import Change
from ckptctl.retention import gate
from ckptctl.retention.protections import Stops
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Conflict, DiskFull, Missing, Storage

Unit = Sequence[Save | Leftover]  # what goes together or not at all
_NUMBER = re.compile(r"[0-9a-f]{16,}|[0-9]+")  # or a hash


@dataclass(frozen=True)
class Removal(Fate):
    name = "prune"
    doing = "Pruning"
    trash: bool = False

    def plan(
        self, session: Session, storage: Storage, scan: Scan, grounds: gate.Grounds
    ) -> gate.PrunePlan:
        return gate.prune(*grounds)

    def carry_out(self, job: LockedRun, plan: gate.PrunePlan, live: bool) -> Outcome:
        return carry_out(job, plan, self.trash, live)


class Remover:
    def __init__(self, job: LockedRun, trash: str | None) -> None:
        self.job, self.trash = job, trash
        self.outcome = Outcome()
        self.failed: dict[str, str] = {}
        self.touched = False

    def take(self, files: Sequence[File]) -> None:
        job = self.job
        job.lock.confirm()
        if self.trash is None:
            failed = job.storage.delete(job.root, files) if files else {}
        else:
            causes = job.storage.each(self._move, files)
            failed = {f.path: cause for f, cause in zip(files, causes, strict=True) if cause}
        self.failed |= failed
        self.touched |= len(failed) < len(files)
        job.progress(len(files))

    def _move(self, file: File) -> str | None:
        job = self.job
        try:
            job.storage.move(job.root, file.path, f"{self.trash}/{job.relative(file.path)}")
        except Missing as error:
            return str(error) if job.storage.stat(file.path) else None
        except StorageError as error:
            return str(error)
        return None

    def remove(self, units: Sequence[Unit]) -> None:
        job = self.job
        files = [file for unit in units for item in unit for file in item.files]
        changed = job.storage.changed(job.root, files)
        items: list[Save | Leftover] = []
        for unit in units:
            if changed and any(file.path in changed for item in unit for file in item.files):
                self.outcome.changed.update(item.path for item in unit)
            else:
                items += unit
        # Markers first, so that a kill leaves nothing that looks whole and is not.
        self.take([item.files[0] for item in items if item.files])
        items = [item for item in items if not item.files or item.files[0].path not in self.failed]
        rest = [item.files[1:] for item in items]
        for files in [[*chain(*rest)]] if job.storage.remote else rounds(rest):
            self.take(files)
        for item in items:
            if not self.failed or not any(file.path in self.failed for file in item.files):
                remove_directories(job, item.directories)
                self.outcome.gone.add(item.path)

    def require_all_went(self, begun_before: bool) -> None:
        for path, cause in self.failed.items():
            error = Unfinished if self.touched or begun_before else StorageError
            raise error(
                f"{text.count(len(self.failed), 'file')} could not be removed, such as {path}: "
                f"{cause.rstrip('.')}. Fix that, then run the same command again."
            )


def rounds(saves: Sequence[Sequence[File]]) -> list[list[File]]:
    """The files that may go at once, on threads, and leave each save's own order as it is.

    Neighbours whose names differ only in numbers, such as ranks' shards, are in no order.
    """
    found: list[list[File]] = [[]]
    for files in saves:
        alike = (group for _, group in groupby(files, lambda file: _NUMBER.sub("0", file.path)))
        for turn, group in enumerate(alike if len(files) > 1 else [files]):
            if turn == len(found):
                found.append([])
            found[turn] += group
    return found


def batches(job: LockedRun, units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
    """Oldest first. They start small, so that an early kill or refusal touches little."""
    most = 2000 if job.storage.remote else 20000
    batch, files, limit = list[Unit](), 0, 1
    for unit in units:
        batch.append(unit)
        files += sum(len(item.files) for item in unit)
        if files >= limit:
            yield batch
            batch, files, limit = [], 0, min(most, 2 * files)
    if batch:
        yield batch


def carry_out(job: LockedRun, plan: gate.PrunePlan, trash: bool, live: bool) -> Outcome:
    gate.require(plan, job.scan.run, Stops.PRUNE)
    run = job.scan.run
    units: list[Unit] = [plan.going(n).saves for n in plan.remove]
    units += [(leftover,) for leftover in plan.leftovers]
    saves = [save for n in plan.remove for save in plan.going(n).saves]
    # Entries that outlived their files: a killed prune's, or written back by a live trainer.
    stale = {
        s.path for c in run.checkpoints for s in c.saves if s.presence == "pruned" and not s.files
    }
    stale -= {series.pointer for series in run.series}
    unfinished = [c for c in journal.removals(job.scan.changes) if c.stage == "started"]
    change = job.open_change(journal.PRUNE_TO_TRASH if trash else journal.PRUNE)
    remover = Remover(job, change.trash(job.root) if trash else None)
    outcome = remover.outcome
    if not units and not unfinished:
        rewrite(job, state_edits(job, stale, live, outcome), outcome)
        return outcome

    # What a trainer's rotation left of a step is a leftover, and the only trace of that step.
    rotation_remnants = {leftover.path for leftover in plan.leftovers}
    saves += [c.saves[0] for c in run.checkpoints if c.saves[0].path in rotation_remnants]
    adopted = change
    change = job.with_saves(change, [job.entry(save, moved=trash) for save in saves])
    change = job.signed(change, job.freed)
    units = record_making_room(job, change, units, remover)
    with begun("prune", job.root):
        for batch in batches(job, units):
            remover.remove(batch)
        if remover.failed and not remover.touched and not adopted.saves:
            journal.discard(job.storage, job.root, change)
        else:
            edits = state_edits(job, stale | outcome.gone, live, outcome)
            if trash and edits:
                change = job.with_edits(change, edits)
                job.record(change)
            rewrite(job, edits, outcome)
            if not remover.failed:
                finish(job, change, unfinished, outcome)
    remover.require_all_went(begun_before=bool(adopted.saves))
    return outcome


def record_making_room(
    job: LockedRun, change: Change, units: list[Unit], remover: Remover
) -> list[Unit]:
    """On a full disk the oldest planned checkpoints go first. Returns the units still to go."""
    for taken in range(len(units) + 1):
        try:
            job.record(change)
            return units[taken:]
        except StorageError as error:
            can_free = isinstance(error, DiskFull) and not remover.trash and taken < len(units)
            if not can_free and not remover.touched:
                raise
            with begun(change.kind.command.split()[0], job.root):
                if not can_free:
                    raise
                remover.remove([units[taken]])
    raise AssertionError("the last round returns or raises")


def state_edits(job: LockedRun, gone: set[str], live: bool, outcome: Outcome) -> list[Edit]:
    edits = registry.get(job.scan.run.format).after_prune(job.scan.run, gone)
    if edits and live and not job.storage.swaps:
        outcome.notes.append(
            "The job is live, so its state files were left as they are: it would write the old "
            "lists back. Pass --stopped once it has ended."
        )
        return []
    linked = [edit.path for edit in edits if edit.path in job.scan.links]
    outcome.notes += [f"{path} is a symbolic link, so it was left as it is." for path in linked]
    tried = [edit.path for edit in edits if edit.path not in linked]
    causes = job.storage.each(partial(job.storage.try_rewrite, job.root), tried)
    theirs = {path: why for path, why in zip(tried, causes, strict=True) if why}
    if theirs:
        outcome.notes.append(
            f"{text.count(len(theirs), 'state file')} of another user or group stayed unchanged, "
            f"such as {min(theirs)}: {theirs[min(theirs)]}. The entries that remain show as pruned."
        )
    left = {*theirs, *linked}
    return [edit for edit in edits if edit.path not in left]


def rewrite(job: LockedRun, edits: Sequence[Edit], outcome: Outcome) -> None:
    def one(edit: Edit) -> bool:
        try:
            job.storage.replace(job.root, edit.path, edit.before, edit.after)
        except Conflict:
            return False
        return True

    with begun("prune", job.root):
        job.lock.confirm()
        if lost := job.storage.each(one, edits).count(False):
            outcome.notes.append(
                f"{text.count(lost, 'state file')} changed meanwhile and stayed as the trainer "
                "wrote it. The entries that remain show as pruned."
            )


def finish(job: LockedRun, change: Change, unfinished: Sequence[Change], outcome: Outcome) -> None:
    """A finished record holds only what really went: a newer pin may have spared some."""
    spared = {
        job.relative(save.path): (checkpoint.phase, checkpoint.step)
        for checkpoint in job.scan.run.checkpoints
        for save in checkpoint.saves
        if save.presence == "present" and save.path not in outcome.gone
    }
    left = (item.path for item in job.scan.run.leftovers if item.path not in outcome.gone)
    stayed = {*spared, *map(job.relative, left)}
    for record in (*(c for c in unfinished if c.name != change.name), change):
        saves = tuple(entry for entry in record.saves if entry.path not in spared)
        steps = {entry.step for entry in saves}
        moments = tuple(moment for moment in record.moments if moment.step in steps)
        sizes = record.sizes and {p: size for p, size in record.sizes.items() if p not in stayed}
        job.record(replace(record, stage="finished", saves=saves, moments=moments, sizes=sizes))
