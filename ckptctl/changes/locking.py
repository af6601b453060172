"""What the commands that write in a run share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ckptctl.analysis import timeline
from ckptctl.errors import StorageError
from ckptctl.records.lock import Lock
from ckptctl.scan import checks, discover
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.survey import survey


@contextmanager
def locked(
    session: Session, found: Found, apply: bool = True
) -> Iterator[tuple[Found, Lock | None]]:
    """A change is planned under the lock, from storage as it is then. A preview takes none."""
    if not apply:
        yield found, None
        return
    storage = found.tree.storage
    with Lock(storage, found.site.path, session.lock_wait) as lock:
        yield discover.again(storage, found.site, session.options), lock


def require_records(scan: Scan, undoing: bool = False) -> None:
    if scan.records_error:
        raise StorageError(f"{scan.records_error} Nothing was changed.")
    for change in scan.changes:
        if change.stage == "undoing" and not undoing:
            root = scan.run.path
            raise StorageError(f"An undo in {root} did not finish. {change.ways_out(root)}")


def may_be_live(session: Session, scan: Scan) -> bool:
    """A recent save with no interval to judge it by counts as live here."""
    if session.stopped:
        return False
    line = timeline.whole_life(scan.run, scan.history)
    return timeline.is_live(scan.run, line, session.now()) is not False


def scan_and_index(session: Session, found: Found) -> Scan:
    """A run whose records are about to change, which must therefore be readable."""
    memory = session.recall(found.site)
    scan = checks.everything(found, session.options, memory.results())
    require_records(scan)
    survey.analyse(session, found.tree.storage, scan, memory)
    return scan
