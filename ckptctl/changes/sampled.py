"""Sample what a change relies on, whatever the --check. Nothing here is presumed or remembered."""

from __future__ import annotations

from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import divergence, resume
from ckptctl.errors import StorageError
from ckptctl.model import Depth, Run
from ckptctl.retention import gate
from ckptctl.retention.facts import Facts
from ckptctl.retention.gate import Grounds
from ckptctl.scan import checks, nan_search
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import diverged, resolving


def newest(
    session: Session,
    storage: Storage,
    scan: Scan,
    latest: int | None,
    pick: resolving.Pick = resume.latest,
) -> tuple[Scan, int | None]:
    """The end of each phase, job and branch; and if any is NaN, every checkpoint."""
    if scan.depth is Depth.state:  # which can only preview
        return scan, latest
    ends = divergence.ends(scan.run)
    scan = nan_search.of_every_rank(storage, scan, ends)
    known = scan.run.checkpoints
    for n in (n for n in ends if known[n].unsampleable == nan_search.DENIED):
        raise StorageError(
            f"You may not read the weights of {known[n].saves[0].path}, so it is not known whether "
            "they are NaN. Have a user with that right run this. Nothing was changed."
        )
    # Where the last tells nothing, the one before it may.
    scan = nan_search.these(storage, scan, (n - 1 for n in ends if n and known[n].unsampleable))
    if not divergence.found(scan.run):
        return scan, latest
    if scan.suspect_rank:
        session.observer.warn(
            f"Only some ranks of {scan.run.path} are NaN, which latest and audit may miss until "
            f"you run: ckptctl verify {text.quote(scan.run.path)}"
        )
    unread = [save for save in checks.whole_saves(scan.run) if save.path not in scan.results]
    scan = nan_search.everything(storage, checks.indexes(storage, scan, unread))
    depth = max(Depth.index, session.options.depth)
    scan, latest = resolving.check_until_usable(session, storage, scan, depth, pick)
    return _with_ruin(storage, scan), latest


def _with_ruin(storage: Storage, scan: Scan) -> Scan:
    """The save that the user is advised to go back to must stay, however far back it lies."""
    if (n := diverged.before_ruin(storage, scan, resume.latest(scan.run))) is None:
        return scan
    checkpoints = [*scan.run.checkpoints]
    checkpoints[n] = replace(checkpoints[n], before_ruin=True)
    return replace(scan, run=replace(scan.run, checkpoints=tuple(checkpoints)))


def counted(storage: Storage, scan: Scan, grounds: Grounds) -> tuple[Scan, Grounds]:
    """What the rules would count or pick as best; and if any is NaN, every checkpoint."""
    if scan.depth is Depth.state:
        return scan, grounds
    facts, policies, allowed, verified, unverified = grounds
    scan = nan_search.these(storage, scan, gate.relied_on(grounds))
    if divergence.found(scan.run):
        scan = nan_search.everything(storage, scan)

    def told(view: Facts | None) -> Facts | None:
        if view is None:
            return None
        run = _with_samples(view.run, scan.run)
        latest = resume.latest(run)
        return replace(view, run=run, latest=view.latest if latest is None else latest)

    facts = replace(facts, run=scan.run)
    return scan, Grounds(facts, policies, allowed, told(verified), told(unverified))


def notes(storage: Storage, scan: Scan) -> list[str]:
    """Under cron, this may be the first that anyone hears of it."""
    if not divergence.found(scan.run):
        return []
    finding = diverged.at_the_end(storage, scan, resume.latest(scan.run))
    return [f"{scan.run.path} has diverged. {finding.aside}"] if finding else []


def _with_samples(run: Run, sampled: Run) -> Run:
    checkpoints = (
        replace(c, diverged=other.diverged, sampled=other.sampled, unsampleable=other.unsampleable)
        for c, other in zip(run.checkpoints, sampled.checkpoints, strict=True)
    )
    return replace(run, checkpoints=tuple(checkpoints))
