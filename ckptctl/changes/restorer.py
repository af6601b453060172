"""One `restore`: decide what may come back, record it, fetch it, and mind the resume point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import restore
from ckptctl.changes.common import LockedRun, begun
from ckptctl.changes.restore import Sources, Wanted
from ckptctl.model import Checkpoint
from ckptctl.records import journal
from ckptctl.records.journal import Change, Entry
from ckptctl.records.receipts import Parcel, Receipt, Stored
from ckptctl.scan import archived
from ckptctl.scan.load import Scan
from ckptctl.storage import Archived, Conflict, Missing, Storage
from ckptctl.storage.transfer import BadSource


@dataclass
class Restoring:
    coming: list[tuple[Wanted, list[Stored]]] = field(default_factory=list)  # with what it lacks
    here: list[Parcel] = field(default_factory=list)  # already, though perhaps not listed
    others: list[Receipt] = field(default_factory=list)
    faults: list[tuple[int | None, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        files = [one for _, needed in self.coming for one in needed]
        return sum(one.size for one in files + [f for r in self.others for f in r.others])

    def refuse(self, wanted: Wanted, why: str) -> None:
        self.faults.append((wanted.step, f"{_name(wanted)} cannot be restored: {why.rstrip('.')}."))


def _name(wanted: Wanted) -> str:
    return wanted.parcel.what.path if wanted.step is None else f"Step {wanted.step}"


def resume_point(scan: Scan) -> Checkpoint | None:
    position = None if archived.retired(scan) else resume.latest(scan.run)
    return None if position is None else scan.run.checkpoints[position]


def plan(
    storage: Storage,
    scan: Scan,
    held: Sequence[Receipt],
    sources: Sources,
    steps: Sequence[int],
    live: bool,
) -> Restoring:
    root, here, found = scan.run.path, resume_point(scan), Restoring()
    away = archived.retired(scan)
    latest = away.what if away else here
    # Beside the resume point that it left with, a checkpoint changes nothing.
    first = away.what.path if away else here and here.saves[0].path.removeprefix(f"{root}/")
    alongside = {c.name for c in scan.changes if c.shelf and first and c.shelf.resume == first}
    ahead = []
    for wanted in restore.choose(root, held, steps):
        parcel = wanted.parcel
        needed = restore.lacking(storage, scan, parcel)
        newer = (
            latest and wanted.receipt.change not in alongside and restore.overtakes(parcel, latest)
        )
        if needed is None:
            why = (
                f"{root}/{parcel.what.path} has been written again, and is never overwritten. "
                f"Move it away first, or read the archived one in {wanted.receipt.place}"
            )
            found.refuse(wanted, why)
        elif not needed:
            found.here.append(parcel)
        elif newer and not steps:
            ahead.append(wanted.step)
        elif newer and live:
            found.refuse(wanted, "the live job could take it for its latest. See --stopped")
        elif fault := sources.of(wanted.receipt).fault(needed):
            found.refuse(wanted, fault)
        else:
            found.coming.append((wanted, needed))
            ahead += [wanted.step] if newer else []
    if ahead and latest:
        what, now = text.steps(ahead[::-1]), text.steps([latest.step])
        found.notes.append(
            f"The trainer may then resume from {what}, and no longer from {now}."
            if steps
            else f"Left in the archive, as it could take the place of the resume point, {now}: "
            f"{what}. Name a step to restore it all the same."
        )
    parcels = [*found.here, *(wanted.parcel for wanted, _ in found.coming)]
    under = [path for parcel in parcels for path in parcel.saves] if steps else None
    found.others = restore.others(storage, root, held, under) if parcels else []
    return found


def carry_out(job: LockedRun, found: Restoring, sources: Sources, live: bool) -> Change | None:
    """Returns the record, which `finish` closes. What failed moves from `coming` to `faults`."""
    unfinished = any(c.kind.brings_back and c.unfinished for c in job.scan.changes)
    relisting = restore.state_edits(job.storage, job.scan, found.here)
    if not (found.coming or found.others or unfinished or relisting):
        return None
    before = job.open_change(journal.RESTORE)
    job.record(_entered(job, before, found))
    with begun("restore", job.root):
        for item in [*found.coming]:
            wanted, needed = item
            try:
                restore.fetch(job, sources.of(wanted.receipt), wanted.parcel, needed)
            except (Archived, BadSource, Conflict, Missing) as error:
                found.coming.remove(item)
                found.refuse(wanted, str(error))
        for receipt in found.others:
            if lost := restore.fetch_others(job, sources.of(receipt), receipt):
                found.notes.append(f"Missing or changed, so not restored: {text.some(lost, 3)}.")
        parcels = [*(wanted.parcel for wanted, _ in found.coming), *found.here]
        restore.unmark(job, parcels)
        found.notes += restore.relist(job, parcels, live)
    return _entered(job, before, found)


def _entered(job: LockedRun, change: Change, found: Restoring) -> Change:
    entries, sizes = {entry.path: entry for entry in change.saves}, {}
    for wanted, needed in reversed(found.coming):
        entries |= {path: Entry(path, wanted.step, None, None) for path in wanted.parcel.saves}
        sizes[wanted.parcel.what.path] = sum(one.size for one in needed)
    return job.signed(replace(change, saves=(*entries.values(),)), sizes)


def finish(job: LockedRun, change: Change, after: Scan) -> None:
    def rolled_back(scan: Scan) -> bool:
        return any(finding.code == "rollback" for finding in scan.run.findings)

    if job.storage.remote and rolled_back(after) and not rolled_back(job.scan):
        # The store gave old saves the present time, which says nothing of their order.
        times = ((c.saves[0].path, int(c.time or 0)) for c in after.run.checkpoints)
        change = replace(change, in_order=tuple((job.relative(p), time) for p, time in times))
    with begun("restore", job.root):
        for earlier in job.scan.changes:
            if earlier.kind.brings_back and earlier.unfinished and earlier.name != change.name:
                job.record(replace(earlier, stage="finished"))
        job.record(replace(change, stage="finished"))
