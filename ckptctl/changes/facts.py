"""Read what the gate needs to know of one run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl.analysis import resume
from ckptctl.changes import claims, locking
from ckptctl.database.scans import IndexedRun
from ckptctl.model import Depth, Run
from ckptctl.retention.facts import Claims, Facts, Trashed
from ckptctl.scan import checks, corruption, load
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import resolving


def trusted_depth(session: Session) -> Depth:
    """A resume point that a change relies on has its index read."""
    return Depth.index if session.options.depth is Depth.files else session.options.depth


def read(
    session: Session, found: Found, defer: checks.Defer | None = None
) -> tuple[Scan, int | None]:
    """The run and its resume point, from storage alone."""

    def once(found: Found) -> tuple[Scan, int | None]:
        scan = checks.everything(found, session.options, {}, defer=defer)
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
        recorded=[one for change in scan.changes for one in change.diverged],
    )


def as_verified(facts: Facts, scan: Scan, memory: IndexedRun) -> Facts | None:
    """The facts with the damage that the index remembers of an earlier verify, if there is any."""
    saves, known = checks.whole_saves(scan.run), memory.results(beyond=Depth.index)
    corrupt = {
        save.path: result
        for save in saves
        if (result := known.get(save.path))
        and result.verdict.problem
        and result.signature == load.signature(save)
    }
    return _with_run(facts, checks.judged(scan, saves, corrupt).run) if corrupt else None


def as_unverified(facts: Facts) -> Facts | None:
    """The facts as they seem where no data has been read, if that is any different."""
    run = corruption.overlooked(facts.run)
    return _with_run(facts, run) if run else None


def _with_run(facts: Facts, run: Run) -> Facts:
    return replace(facts, run=run, latest=resume.latest(run))


def record_damage(session: Session, storage: Storage, scan: Scan) -> None:
    """What a change found with --check data holds for the next, which may read less."""
    if session.options.depth is Depth.data:
        saves = [save for checkpoint in scan.run.checkpoints for save in checkpoint.saves]
        resolving.record_damage(session, storage, scan, saves)
