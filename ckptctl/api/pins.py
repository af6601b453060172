"""`pin` and `unpin`."""

from __future__ import annotations

from typing import Unpack

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import locking
from ckptctl.errors import InputError
from ckptctl.records import pins
from ckptctl.scan import checks, load
from ckptctl.session import Path, Session, Settings


def pin(path: Path, step: int, *, why: str = "", **settings: Unpack[Settings]) -> str:
    """Protect every checkpoint of this step from `prune`. Returns the run's path."""
    # Under the lock, so that a pin which succeeds was not overtaken by a prune.
    with (
        Session(settings) as session,
        locking.locked(session, session.finder(path).one()) as (found, _),
    ):
        scan = checks.retry_if_files_vanish(
            found, session.options, lambda f: load.scan(f, session.options)
        )
        locking.require_records(scan)
        run = scan.run
        there = [c for c in run.checkpoints if c.step == step and not c.gone]
        if not there:
            raise InputError(
                f"{run.path} has no checkpoint of step {step}. "
                f"See: ckptctl ls {text.quote(run.path)}"
            )
        old = scan.records.pins.get(step, pins.Pin("", ()))
        saves = [c.saves[0].path.removeprefix(f"{run.path}/") for c in there]
        new = pins.Pin(why or old.why, tuple(dict.fromkeys([*old.saves, *saves])))
        pins.add(found.tree.storage, run.path, step, new, session.now())
        if not any(checkpoint.consistent for checkpoint in there):
            session.observer.warn(f"Step {step} is not whole: {resume.why_not(run, there[-1])}.")
        session.observer.warn(
            "Only ckptctl obeys a pin. It cannot stop the trainer's own rotation (max_to_keep, "
            "save_total_limit): copy the checkpoint elsewhere if the job will go on."
        )
        return run.path


def unpin(path: Path, step: int, **settings: Unpack[Settings]) -> bool:
    """Remove a pin, and say whether there was one."""
    with (
        Session(settings) as session,
        locking.locked(session, session.finder(path).one()) as (found, _),
    ):
        storage, root = found.tree.storage, found.site.path
        return step in pins.read(storage, root) and pins.remove(storage, root, step)
