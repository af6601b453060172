"""`lineage link` and `lineage unlink`."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Unpack

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import locking
from ckptctl.errors import InputError, NothingSaved, StorageError, Unfinished
from ckptctl.lineage import evidence, indexed_runs, places
from ckptctl.lineage.evidence import real
from ckptctl.lineage.family import Family
from ckptctl.lineage.places import Place
from ckptctl.model import Save
from ckptctl.records import links
from ckptctl.records.links import Link, Role
from ckptctl.records.lock import Busy, Lock
from ckptctl.scan import checks, discover
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Path, Session, Settings
from ckptctl.survey import survey


@dataclass(frozen=True)
class Linked:
    child: str
    parent: str
    step: int
    protected: bool  # the parent holds the record too, so every machine's prune sees it

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "linked": True}


@dataclass(frozen=True)
class Unlinked:
    child: str
    parent: str
    steps: tuple[int, ...]  # empty if there was no such link

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "steps": [*self.steps], "linked": False}


def _scan(session: Session, found: Found) -> Scan:
    memory = session.recall(found.site)
    scan = checks.everything(found, session.options, memory.results())
    locking.require_records(scan)
    survey.analyse(session, found.tree.storage, scan, memory)
    return scan


def _save_of(session: Session, scan: Scan, step: int) -> Save:
    run = scan.run
    there = [
        c
        for c in run.checkpoints
        if c.step == step and any(save.files and not save.outside for save in c.saves)
    ]
    if not there or all(resume.status(c) == "pruned" for c in there):
        known = sorted({c.step for c in run.checkpoints if c.step is not None and not c.gone})
        has = f"; it has {text.steps(known)}" if known else ""
        raise InputError(
            f"{run.path} has no checkpoint of step {step}{has}. "
            f"See: ckptctl ls {text.quote(run.path)}"
        )
    best = max(reversed(there), key=lambda c: (c.saves[0].whole, not c.abandoned))
    if not best.saves[0].whole:
        session.observer.warn(f"Step {step} is not whole: {resume.why_not(run, best)}.")
    if len(there) > 1:
        session.observer.warn(
            f"{len(there)} checkpoints have step {step}; the link keeps them all."
        )
    return best.saves[0]


def _refuse_cycle(session: Session, child: Place, parent: Place, scan: Scan) -> None:
    family, ours, theirs = Family(session), real(child.root), real(parent.root)
    below = _scan(session, child.found) if child.found else None
    family.add(child.storage, child.root, below, links.read(child.storage, child.root))
    family.add(parent.storage, parent.root, scan)
    # The user's word outranks equal content. Both ends are asked: one may lack its record.
    up = family.walk(theirs, True, lambda edge: edge.evidence != "content")
    down = family.walk(ours, False, lambda edge: edge.evidence != "content")
    if any(edge.parent == ours for edge in up) or any(edge.child == theirs for edge in down):
        raise InputError(
            f"{theirs} already descends from {ours}, so this link would make a cycle. "
            f"The child comes first. See: ckptctl lineage show {text.quote(theirs)}"
        )


def _is_to(place: Place, record: Link, role: Role, other: str) -> bool:
    return record.role == role and real(links.locate(place.storage, place.root, record)) == other


def link(
    child: Path, parent: Path, step: int | None = None, **settings: Unpack[Settings]
) -> Linked:
    """Record in both runs that `child` started from `parent`, which may be `PATH@STEP`."""
    with Session({**settings, "check": "index"}) as session, ExitStack() as locks:
        path, step = places.with_step(session, parent, step)
        found = session.finder(path).one()
        above = Place(found.tree.storage, found.site.path, found)
        if step is None:
            raise InputError(
                f"Name the parent's step, as in {text.quote(path)}@STEP. "
                f"See: ckptctl ls {text.quote(above.root)}"
            )
        below = places.for_writing(session, child)
        ours, theirs = real(below.root), real(above.root)
        if ours == theirs:
            raise InputError(f"{ours} cannot descend from itself: that is a cycle. Name two runs.")
        locks.enter_context(Lock(below.storage, below.root))
        unwritable = None
        try:
            locks.enter_context(Lock(above.storage, above.root))
        except StorageError as error:
            if isinstance(error, Busy):  # a prune may be deleting this very step
                raise
            unwritable = error
        scan = _scan(session, discover.again(above.storage, found.site, session.options))
        save = _save_of(session, scan, step)
        _refuse_cycle(session, below, above, scan)

        # Linking again mends the records after one run has moved, under the id that they have.
        old = [
            r for r in links.read(below.storage, below.root) if _is_to(below, r, "parent", theirs)
        ]
        old += [r for r in scan.records.lineage if _is_to(above, r, "child", ours)]
        same = next((record for record in old if record.step == step), None)
        id, time = (same.id, same.time) if same else (os.urandom(6).hex(), session.now())
        result = scan.results.get(save.path)
        content = same.fingerprint if same else result.verdict.fingerprint if result else None
        # A copy of the child carries the original's id, and needs a record of its own.
        taken = (r for r in scan.records.lineage if r.id == id and not _orphaned(above, r))
        if same and any(not _is_to(above, r, "child", ours) for r in taken):
            links.remove(below.storage, below.root, same)
            id = os.urandom(6).hex()
        try:
            if unwritable is None:
                down = Link(id, "child", step, ours, links.way(theirs, ours), content, time)
                links.write(above.storage, above.root, down)
        except StorageError as error:
            unwritable = error
        try:
            up = Link(id, "parent", step, theirs, links.way(ours, theirs), content, time)
            links.write(below.storage, below.root, up)
        except StorageError as error:
            if unwritable:
                raise
            raise Unfinished(f"{error} Only the parent has the link: run this again.") from error
        # The index may know the child by the name that it had before it moved.
        mended = [r for r in scan.records.lineage if r.id == id and _orphaned(above, r)]
        if was := [indexed_runs.Declared(r.absolute, theirs, step) for r in mended]:
            session.try_index(indexed_runs.drop, was)
        evidence.remember(session, below.storage, ours, links.read(below.storage, below.root))
        if unwritable:
            session.observer.warn(
                f"The parent cannot be written: {unwritable} A prune elsewhere will not know of "
                f"this link. Ask its owner to run: ckptctl pin {text.quote(theirs)} {step}"
            )
        if locking.may_be_live(session, scan):
            session.observer.warn(
                "The parent may still be training. A link binds ckptctl only, and cannot stop "
                "the trainer's own rotation (max_to_keep, save_total_limit)."
            )
        return Linked(ours, theirs, step, unwritable is None)


def _end(session: Session, path: Path) -> tuple[Place, list[Link]]:
    """A run that is gone goes by the path that it had."""
    storage, root = session.open(path)
    if storage.kind(root) is None:
        return Place(storage, root, None), []
    with suppress(NothingSaved):
        root = places.place(session, path).root
    return Place(storage, root, None), list(links.read(storage, root))


def unlink(
    child: Path, parent: Path, step: int | None = None, **settings: Unpack[Settings]
) -> Unlinked:
    """Remove the links between two runs, or the one from this step. Either run may be gone."""
    with Session(settings) as session:
        path, step = places.with_step(session, parent, step)
        (below, ups), (above, downs) = _end(session, child), _end(session, path)
        ours, theirs = real(below.root), real(above.root)

        def names(place: Place, record: Link, role: Role, other: str) -> bool:
            spots = links.places(place.storage, place.root, record)
            gone = other in spots and evidence.is_missing(place.storage, place.root, other)
            return _is_to(place, record, role, other) or (gone and record.role == role)

        ups = [r for r in ups if r.role == "parent" and step in (None, r.step)]
        downs = [r for r in downs if r.role == "child" and step in (None, r.step)]
        ids = {r.id for r in ups if names(below, r, "parent", theirs)}
        # A copy of the child holds the same id, and must not release the original's step.
        going_down = [
            r
            for r in downs
            if names(above, r, "child", ours) or (r.id in ids and _orphaned(above, r))
        ]
        ids |= {record.id for record in going_down}
        going_up = [record for record in ups if record.id in ids]
        spellings = {ours, *(r.absolute for r in going_down if _orphaned(above, r))}
        indexed = [
            row
            for row in session.try_index(indexed_runs.declared) or ()
            if row.child in spellings and row.parent == theirs and step in (None, row.step)
        ]
        # The child goes first: if this is cut short, the step is still protected.
        for done, (place, going) in enumerate(((below, going_up), (above, going_down))):
            try:
                _remove(place, going)
            except StorageError as error:
                if not (done and going_up):
                    raise
                message = f"{error} The parent still has the link: run this again."
                raise Unfinished(message) from error
        if indexed:
            session.try_index(indexed_runs.drop, indexed)
        steps = {r.step for r in (*going_up, *going_down)} | {row.step for row in indexed}
        for place in () if steps else (below, above):
            session.finder(place.root)  # a misspelt path is no "not linked"
        return Unlinked(ours, theirs, tuple(sorted(steps)))


def _orphaned(place: Place, record: Link) -> bool:
    other = links.locate(place.storage, place.root, record)
    return evidence.is_missing(place.storage, place.root, other)


def _remove(place: Place, going: list[Link]) -> None:
    if going:
        with Lock(place.storage, place.root):
            for record in going:
                links.remove(place.storage, place.root, record)
