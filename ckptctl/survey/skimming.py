"""`latest` on a disk, with one look at each older save where a full scan has one at each file."""

from __future__ import annotations

from dataclasses import replace

from ckptctl.analysis import divergence, resume
from ckptctl.model import Depth, Run
from ckptctl.scan import cuts, load
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Missing
from ckptctl.survey import resolving

_IN_FULL = (1, 4)  # how many of the newest saves are looked at in full, at each try


def resolve(session: Session, found: Found) -> tuple[Scan, int | None] | None:
    """As `resolving.resolve`. None unless the older saves' files can have no bearing on it."""
    options, storage = session.options, found.tree.storage
    if storage.remote or options.depth is Depth.data:  # there a listing has the sizes already
        return None
    try:
        for count in _IN_FULL:
            scan = load.scan(found, replace(options, in_full=count))
            skimmed = any(save.skimmed for c in scan.run.checkpoints for save in c.saves)
            if skimmed and not _is_plain(scan):
                return None
            scan = resolving.look_around(session, found, scan, quick=True)
            scan, position = resolving.check_until_usable(
                session, storage, scan, options.depth, _unless_skimmed
            )
            if divergence.found(scan.run):
                return None
            if position is not None or not skimmed:
                return scan, position
    except Missing:  # the full path looks again
        pass
    return None


def _unless_skimmed(run: Run) -> int | None:
    position = resume.latest(run)
    saves = (save for checkpoint in run.checkpoints[position:] for save in checkpoint.saves)
    return None if any(save.skimmed for save in saves) else position


def _is_plain(scan: Scan) -> bool:
    """Records of repairs and unfinished changes know saves by their files, as most warnings do."""
    if any(change.unfinished or change.in_order for change in scan.changes):
        return False
    if cuts.recorded(scan.homes, scan.run.format):
        return False
    return all(f.severity == "info" or f.code == "rollback" for f in scan.run.findings)
