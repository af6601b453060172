"""`repair`, `undo` and `empty-trash`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Unpack

from ckptctl import text, units
from ckptctl.changes import facts, refusals, trash
from ckptctl.changes import repair as repairing
from ckptctl.changes import undo as undoing
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.consent import Consent
from ckptctl.changes.freed import Freed
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint, StorageError, Unfinished
from ckptctl.model import Depth
from ckptctl.records import DIRECTORY
from ckptctl.scan import discover
from ckptctl.scan.discover import Found
from ckptctl.session import Failure, Path, Session, Settings
from ckptctl.storage import Tree


class _Result:
    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = asdict(self)  # type: ignore[call-overload]
        return {k: [*v] if isinstance(v, tuple) else v for k, v in content.items()}


@dataclass(frozen=True)
class Rewrite:
    path: str
    summary: str


@dataclass(frozen=True)
class Repair(_Result):
    applied: bool
    path: str
    step: int | None
    checked: str
    rewrite: tuple[Rewrite, ...]
    move_aside: tuple[str, ...]
    abandon: tuple[int | None, ...]  # the steps that are cut off
    live: bool
    in_order: tuple[int | None, ...] = ()  # the steps taken as one branch, against their times
    create: tuple[Rewrite, ...] = ()  # new files, by which the trainer finds the step


@dataclass(frozen=True)
class Undo(_Result):
    applied: bool
    path: str
    change: str  # "repair" or "prune"
    time: float
    steps: tuple[int | None, ...]
    files: int
    bytes: int
    rewrite: tuple[str, ...]
    notes: tuple[str, ...]
    id: str = ""  # the change's, as `log` shows it
    gave_up: str | None = None  # the unfinished command that was given up, in place of an undo


@dataclass(frozen=True)
class EmptyTrash(_Result):
    applied: bool
    paths: tuple[str, ...]
    files: int
    bytes: int
    changes: tuple[trash.Emptied, ...] = ()

    def to_json(self) -> dict[str, Any]:
        changes = [{**one._asdict(), "steps": [*one.steps]} for one in self.changes]
        return {**super().to_json(), "changes": changes}


class StartedAfresh(NothingSaved):
    """No save was ever finished. `result` says what moved aside, or would."""

    def __init__(self, result: Repair) -> None:
        what = text.some([path.removeprefix(f"{result.path}/") for path in result.move_aside])
        if result.applied:
            done = f"Moved {what} into .ckptctl/trash."
        else:
            done = f"Nothing was changed: add --apply to move {what} into .ckptctl/trash."
        super().__init__(f"No save was ever finished in {result.path}. {done}")
        self.result = result

    def __reduce__(self) -> tuple[type, tuple[Repair]]:
        return type(self), (self.result,)


def repair(
    path: Path,
    *,
    to: int | None = None,
    allow_fresh_start: bool = False,
    apply: bool = False,
    **settings: Unpack[Settings],
) -> Repair:
    """Make the trainer's own resume load the latest checkpoint, or that of step `to`.

    With `allow_fresh_start`, a first save that was never finished moves aside, and NothingSaved
    is raised as it is for an empty directory.
    """
    if allow_fresh_start and to is not None:
        raise InputError("--to names a step to resume from: leave out --allow-fresh-start.")
    with Session(settings) as session:
        if apply and session.options.depth is Depth.state:
            raise InputError("--check state has not looked at any file, so it can only preview.")
        plan = repairing.run(session, path, to, apply, allow_fresh_start)
    result = Repair(
        applied=apply,
        path=plan.run.path,
        step=plan.target.step if plan.target else None,
        checked=facts.trusted_depth(session).name,
        rewrite=tuple(Rewrite(edit.path, edit.summary) for edit in plan.repair.edits),
        move_aside=tuple(save.path for save in plan.repair.aside),
        abandon=tuple(dict.fromkeys(save.step for save in plan.repair.cut)),
        live=plan.needs_stop,
        in_order=tuple(checkpoint.step for checkpoint in plan.repair.in_order),
        create=tuple(
            Rewrite(path, f"a copy of {text.name(source.path)} ({text.size(source.size)})")
            for source, path, _ in plan.repair.copies
        ),
    )
    if plan.target is None:
        raise StartedAfresh(result)
    return result


def undo(
    path: Path,
    *,
    id: str | None = None,
    partial: bool = False,
    give_up: bool = False,
    include_doubtful: bool = False,
    apply: bool = False,
    **settings: Unpack[Settings],
) -> Undo:
    """Take back the last repair or `prune --trash`, or the one that `log` shows under `id`.

    `partial` leaves in the trash what cannot come back. `give_up` moves nothing, and only closes
    the record of an unfinished change. `include_doubtful` is your word that saves which changed
    after a repair were restored, copied or touched, and not written by a job.
    """
    if partial and give_up:
        raise InputError("--give-up moves nothing, so --partial cannot go with it. Give one.")
    with Session(settings) as session:
        finder, name = session.finder(path), None if id is None else str(id)
        root, plan = undoing.run(session, finder, name, apply, partial, give_up, include_doubtful)
    return Undo(
        applied=apply,
        path=root,
        change=plan.change.kind.command.split()[0],
        time=plan.change.time,
        steps=plan.steps,
        files=len(plan.moves),
        bytes=plan.bytes,
        rewrite=tuple(edit.path for edit in plan.edits),
        notes=plan.notes,
        id=plan.change.name,
        gave_up=plan.change.unfinished if give_up else None,
    )


def empty_trash(
    path: Path,
    *,
    all_runs: bool = False,
    older_than: str | timedelta | None = None,
    dry_run: bool = False,
    **settings: Unpack[Settings],
) -> EmptyTrash:
    """Delete for good what `prune --trash` and `repair` set aside.

    In a folder, a run that is refused does not stop the others: the error comes at the end.
    """
    age = None if older_than is None else units.seconds(older_than, "--older-than")
    # Whether a whole checkpoint is left is never taken from less than its index.
    with Session({**settings, "check": "index"}, for_prune=True) as session:
        finder = session.finder(path)
        try:
            storage, only = finder.storage, None if all_runs else finder.one("--all-runs").site
        except (NothingSaved, NoUsableCheckpoint):  # the trash can outlive the last save
            storage, only = finder.storage, undoing.find(finder).site
        neighbours = Neighbours(session, [finder])
        if only:
            session.failures.clear()  # they are no part of that run
        emptied: list[trash.Emptied] = []
        consent, freed = Consent(neighbours.runs, session.options), Freed()
        for site in [only] if only else [site for _, site in neighbours.runs]:
            discover.require_whole(site)
            root, found = site.path, Found(site, Tree(storage))
            try:
                if not storage.kind(f"{root}/{DIRECTORY}"):
                    continue
                if not (only or consent.allows(site)):
                    continue
                formats = None if only else consent.opted_in(site)
                plan, own = trash.run(session, found, neighbours, not dry_run, age, formats, freed)
            except (StorageError, Unfinished) as error:
                if only or isinstance(error.__context__, KeyboardInterrupt):
                    raise
                session.failures.append(Failure.of(root, error))
                continue
            emptied += own
            for note in plan.notes:
                session.observer.warn(note)
            if own and storage.keeps_versions(root):
                session.observer.warn(f"{root} keeps versions: no space is freed yet.")
        if left := consent.note():
            session.observer.warn(left)
        paths = tuple(dict.fromkeys(one.run for one in emptied))
        files, size = sum(one.files for one in emptied), sum(one.bytes for one in emptied)
        if session.failures:
            lines = refusals.lines(session.failures, policy=False)
            if emptied:
                verb = "can go from" if dry_run else "went from"
                lines.append(
                    f"{text.count(files, 'file')} ({text.size(size)}) {verb} the other runs."
                )
            changed = (emptied and not dry_run) or not all(f.refused for f in session.failures)
            raise (Unfinished if changed else StorageError)(" ".join(lines))
        return EmptyTrash(not dry_run, paths, files, size, tuple(emptied))
