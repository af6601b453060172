"""What a repair does to the cuts of earlier ones, and what it records of its own."""

from __future__ import annotations

from dataclasses import replace

from ckptctl.changes.common import LockedRun
from ckptctl.errors import StorageError
from ckptctl.model import Repair, Run, Save
from ckptctl.records import cuts
from ckptctl.records.journal import Change
from ckptctl.scan.cuts import behind
from ckptctl.scan.load import Scan
from ckptctl.storage import is_denied


def _revived(scan: Scan, position: int) -> set[str]:
    return behind(scan.cuts, (save.path for save in scan.run.checkpoints[position].saves))


def as_chosen(scan: Scan, position: int) -> Run:
    """The run with the target, and all that it descends from, abandoned no longer."""
    run, revived = scan.run, _revived(scan, position)
    checkpoints = (
        replace(c, cut=False, abandoned=False) if c.cut and c.saves[0].path in revived else c
        for c in run.checkpoints
    )
    return replace(run, checkpoints=tuple(checkpoints)) if revived else run


def with_lifts(scan: Scan, position: int, wanted: Repair) -> Repair:
    """Going back to a branch lifts its cut, and abandons what was saved in its place."""
    revived, cut = _revived(scan, position), {save.path: save for save in wanted.cut}
    marks = revived | ({scan.cuts[path].target for path in revived} - revived)
    before = scan.run.checkpoints[:position]
    start = next((n for n, c in enumerate(before) if c.saves[0].path in marks), position)
    rivals = (save for c in before[start + 1 :] if not c.cut for save in c.saves)
    cut = {s.path: s for s in rivals if s.files and not s.outside and s.path not in marks} | cut
    lifts = sorted((revived | scan.taken_up) - cut.keys())
    return replace(wanted, cut=tuple(cut.values()), lifts=tuple(lifts))


def noted(job: LockedRun, change: Change, repair: Repair) -> Change:
    """The record with the repair's lifts, and a sample of each save that it cuts off."""
    storage = job.storage
    witness = cuts.need_witness(storage, job.root) if repair.cut else None
    dead = {s.path for c in job.scan.run.checkpoints if c.abandoned for s in c.saves}

    def sample(save: Save) -> cuts.Sample:
        try:
            digests = cuts.digests(storage, save)
        except StorageError as error:
            if not is_denied(error):
                raise
            digests = ()
        return cuts.Sample(digests, save.path in dead, witness)

    paths = [job.relative(save.path) for save in repair.cut]
    samples = dict(zip(paths, storage.each(sample, repair.cut), strict=True))
    lifts = {*change.lifts, *map(job.relative, repair.lifts)} - samples.keys()
    return replace(change, samples={**change.samples, **samples}, lifts=tuple(sorted(lifts)))
