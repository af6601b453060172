"""`pin` and `unpin`."""

from __future__ import annotations

from typing import Unpack

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import authors, locking, logbook
from ckptctl.errors import InputError
from ckptctl.lineage import secrets
from ckptctl.records import pins
from ckptctl.records.events import Event
from ckptctl.records.lock import Lock
from ckptctl.scan import checks, homes, load
from ckptctl.session import Path, Session, Settings
from ckptctl.storage import Storage


def pin(path: Path, step: int, *, why: str = "", **settings: Unpack[Settings]) -> str:
    """Protect every checkpoint of this step from `prune`. Returns the run's path."""
    # Under the lock, so that a pin which succeeds was not overtaken by a prune.
    with (
        Session(settings) as session,
        locking.locked(session, session.one(path)) as (found, _),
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
        author = authors.current(session)
        # The first time stays: by it the pin is known to be of a save that has moved since.
        old = scan.records.pins.get(step, pins.Pin("", (), author.time))
        saves = [save.path.removeprefix(f"{run.path}/") for c in there for save in c.saves]
        new = old._replace(why=why or old.why, saves=tuple(dict.fromkeys([*old.saves, *saves])))
        event = Event("pin", author, (step,), why=secrets.in_text(new.why))
        pins.add(found.tree.storage, run.path, step, new)
        logbook.enter_done(session, found.tree.storage, run.path, event)
        if not any(checkpoint.consistent for checkpoint in there):
            session.observer.warn(f"Step {step} is not whole: {resume.why_not(run, there[-1])}.")
        session.observer.warn(
            "Only ckptctl obeys a pin. It cannot stop the trainer's own rotation (max_to_keep, "
            "save_total_limit): copy the checkpoint elsewhere if the job will go on."
        )
        if len(run.series) == 1 and (folder := saves[0].rpartition("/")[0]):
            session.observer.warn(
                f"The pin is kept in {run.path}. If you move or copy {folder}/ without the rest, "
                "pin the step again there."
            )
        return run.path


def unpin(path: Path, step: int, **settings: Unpack[Settings]) -> bool:
    """Remove a pin, and say whether there was one."""
    with Session(settings) as session:
        finder = session.finder(path)
        storage, named = finder.storage, finder.path
        is_run = [site.part_of for site in finder.at_top] == [None]
        if not is_run and storage.kind(named) == "dir" and step in pins.read(storage, named):
            return _remove(session, storage, named, step)  # it was a run when it was pinned
        site, tree = finder.one()
        removed = [
            _remove(session, storage, p, step) for p in (site.path, *homes.inside(tree, site))
        ]
        for home in homes.around(tree, site, session.options):
            if step in home.records.pins:
                session.observer.warn(
                    f"A pin in {home.path} still keeps step {step}, here and perhaps beside this "
                    f"run. To remove it: ckptctl unpin {text.quote(home.path)} {step}"
                )
        return any(removed)


def _remove(session: Session, storage: Storage, root: str, step: int) -> bool:
    with Lock(storage, root, session.lock_wait):
        old = pins.read(storage, root).get(step)
        if old is None:
            return False
        event = Event("unpin", authors.current(session), (step,), why=secrets.in_text(old.why))
        with logbook.entered(session, storage, root, event):
            return pins.remove(storage, root, step)
