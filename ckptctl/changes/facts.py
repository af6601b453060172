"""Read what the gate needs to know of one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl.analysis import resume
from ckptctl.changes import claims, locking
from ckptctl.database.scans import IndexedRun
from ckptctl.model import Depth
from ckptctl.retention.protections import Claims, Facts, Trashed
from ckptctl.scan import checks
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import resolving, survey


def trusted_depth(session: Session) -> Depth:
    """A resume point that a change relies on has its index read."""
    return Depth.index if session.options.depth is Depth.files else session.options.depth


def read(session: Session, found: Found) -> tuple[Scan, int | None]:
    """The run and its resume point, from storage alone."""

    def once(found: Found) -> tuple[Scan, int | None]:
        scan = checks.everything(found, session.options, {})
        scan, storage = resolving.look_around(session, found, scan), found.tree.storage
        return resolving.check_until_usable(session, storage, scan, trusted_depth(session))

    return checks.retry_if_files_vanish(found, session.options, once)


def gather(
    session: Session,
    storage: Storage,
    scan: Scan,
    latest: int | None,
    neighbours: claims.Neighbours | None,
    trash: Sequence[Trashed] = (),
) -> Facts:
    """With no `neighbours`, nothing is to be moved or deleted, and no claims are looked for."""
    return Facts(
        scan.run,
        latest,
        session.now(),
        live=locking.may_be_live(session, scan),
        claims=claims.gather(session, storage, scan, neighbours, trash) if neighbours else Claims(),
        sizes_known=scan.depth > Depth.state,
        trash=trash,
    )


def as_verified(facts: Facts, scan: Scan, memory: IndexedRun) -> Facts | None:
    """The facts with the damage that the index remembers of an earlier verify, if there is any."""
    known = survey.deeper(scan, memory)
    corrupt = {path: result for path, result in known.items() if result.verdict.problem}
    if not corrupt:
        return None
    run = checks.judged(scan, checks.whole_saves(scan.run), corrupt).run
    return replace(facts, run=run, latest=resume.latest(run))
