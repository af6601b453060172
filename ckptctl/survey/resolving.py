"""Find one run's resume point, reading no more than its candidates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint
from ckptctl.model import Depth, Run, Save
from ckptctl.scan import checks, load
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage

Pick = Callable[[Run], int | None]


def doubt(session: Session, run: Run) -> str | None:
    return resume.world_doubt(run) if session.options.world_size is None else None


def check_until_usable(
    session: Session, storage: Storage, scan: Scan, depth: Depth, pick: Pick = resume.latest
) -> tuple[Scan, int | None]:
    def read_data(scan: Scan, saves: Sequence[Save]) -> Scan:
        from ckptctl.scan import data

        observer = session.observer
        observer.start(
            f"Verifying {text.steps(s.step for s in saves)}", sum(s.bytes for s in saves), "B"
        )
        return data.verify(storage, scan, saves, session.workers(storage.remote), observer.advance)

    return checks.check_until_usable(storage, scan, pick, depth, read_data)


def resolve(
    session: Session, found: Found, depth: Depth, pick: Pick = resume.latest
) -> tuple[Scan, int | None]:
    def once(found: Found) -> tuple[Scan, int | None]:
        scan = load.scan(found, replace(session.options, depth=depth))
        return check_until_usable(session, found.tree.storage, scan, depth, pick)

    return checks.retry_if_files_vanish(found, session.options, once)


def require(session: Session, scan: Scan, position: int | None) -> int:
    """The position, or the error that says why there is none to trust."""
    run = scan.run
    if run.over_limit:
        raise InputError(run.over_limit)
    if unsure := doubt(session, run):
        raise NoUsableCheckpoint(f"{run.path}: {unsure}")
    if position is not None:
        return position
    skipped = tuple(resume.skipped(run, None))
    if not run.checkpoints and not any(f.code == "bad-state" for f in run.findings):
        if run.ranks or not run.leftovers:
            raise NoUsableCheckpoint(f"{run.path} has no save for this --world-size. Check it.")
        raise NothingSaved(f"No save was ever finished in {run.path}.")
    if not run.checkpoints:
        cause = run.needs_repair or ""
    elif not any(save.files for c in run.checkpoints for save in c.saves) and scan.depth:
        cause = "Saves are listed, and none has any file here (--check state reads the list alone)."
    elif run.absent_ranks:
        cause = f"There are no saves from {text.writers(run.absent_ranks)}; see --world-size."
    else:
        cause = f"For the causes: ckptctl audit {text.quote(run.path)}"
    raise NoUsableCheckpoint(f"No checkpoint in {run.path} can be resumed from. {cause}", skipped)
