"""`repair`, `undo` and `empty-trash`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Unpack

from ckptctl.changes import facts, trash
from ckptctl.changes import repair as repairing
from ckptctl.changes import undo as undoing
from ckptctl.changes.claims import Neighbours
from ckptctl.errors import InputError, StorageError, Unfinished
from ckptctl.model import Depth
from ckptctl.records import DIRECTORY
from ckptctl.scan import discover
from ckptctl.scan.discover import Found
from ckptctl.session import Path, Session, Settings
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


@dataclass(frozen=True)
class EmptyTrash(_Result):
    applied: bool
    paths: tuple[str, ...]
    files: int
    bytes: int


def repair(
    path: Path, *, to: int | None = None, apply: bool = False, **settings: Unpack[Settings]
) -> Repair:
    """Make the trainer's own resume load the latest checkpoint, or that of step `to`."""
    with Session(settings) as session:
        if apply and session.options.depth is Depth.state:
            raise InputError("--check state has not looked at any file, so it can only preview.")
        plan = repairing.run(session, session.finder(path), to, apply)
    return Repair(
        applied=apply,
        path=plan.run.path,
        step=plan.target.step,
        checked=facts.trusted_depth(session).name,
        rewrite=tuple(Rewrite(edit.path, edit.summary) for edit in plan.repair.edits),
        move_aside=tuple(save.path for save in plan.repair.aside),
        abandon=tuple(dict.fromkeys(save.step for save in plan.repair.cut)),
        live=plan.needs_stop,
    )


def undo(path: Path, *, apply: bool = False, **settings: Unpack[Settings]) -> Undo:
    """Take back the last repair or `prune --trash`."""
    with Session(settings) as session:
        root, plan = undoing.run(session, session.finder(path), apply)
    return Undo(
        applied=apply,
        path=root,
        change=plan.change.kind.command.split()[0],
        time=plan.change.time,
        steps=tuple(dict.fromkeys(entry.step for entry in plan.change.saves)),
        files=len(plan.moves),
        bytes=plan.bytes,
        rewrite=tuple(edit.path for edit in plan.edits),
        notes=plan.notes,
    )


def empty_trash(
    path: Path, *, all_runs: bool = False, dry_run: bool = False, **settings: Unpack[Settings]
) -> EmptyTrash:
    """Delete for good what `prune --trash` and `repair` set aside."""
    # Whether a whole checkpoint is left is never taken from less than its index.
    with Session({**settings, "check": "index"}) as session:
        finder = session.finder(path)
        storage, only = finder.storage, None if all_runs else finder.one().site
        neighbours = Neighbours(session, [finder])
        if only:
            session.failures.clear()  # they are no part of that run
        paths, sizes = [], []
        for site in [only] if only else [site for _, site in neighbours.runs]:
            discover.require_whole(site)
            root = site.path
            if not storage.kind(f"{root}/{DIRECTORY}"):
                continue
            plan = trash.run(session, Found(site, Tree(storage)), neighbours, not dry_run)
            for note in plan.notes:
                session.observer.warn(note)
            if plan.files:
                paths.append(root)
                sizes += [file.size for file in plan.files]
                if storage.keeps_versions(root):
                    session.observer.warn(f"{root} keeps versions: no space is freed yet.")
        for failure in session.failures:
            raise (Unfinished if sizes and not dry_run else StorageError)(failure.message)
        return EmptyTrash(not dry_run, tuple(paths), len(sizes), sum(sizes))
