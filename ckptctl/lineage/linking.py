"""Write and remove the two records of a declared link, in the order that keeps the parent safe."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.errors import InputError, NothingSaved, StorageError, Unfinished
from ckptctl.lineage import evidence, indexed_runs, run_paths
from ckptctl.lineage.evidence import MODEL_STEP, real
from ckptctl.lineage.family import Family
from ckptctl.lineage.run_paths import RunDirectory
from ckptctl.model import Save
from ckptctl.records import links
from ckptctl.records.links import Link, Role
from ckptctl.records.lock import Busy, Lock
from ckptctl.scan import discover, homes
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Path, Session


class NewLink(ExitStack):
    """The two ends of a link. Call `lock`, scan the parent, then `refuse_cycle` and `write`."""

    def __init__(self, session: Session, child: Path, parent: Path, step: int | None) -> None:
        super().__init__()
        self._session = session
        path, step = run_paths.with_step(session, parent, step)
        finder = session.finder(path)
        if model := run_paths.model_at(finder):
            if step is not None:
                raise InputError(f"{path} is an exported model, with no steps. Leave out @{step}.")
            self.parent, step = RunDirectory(finder.storage, finder.path, None, model), MODEL_STEP
        else:
            found = finder.one()
            self.parent = RunDirectory(found.tree.storage, found.site.path, found)
        if step is None:
            raise InputError(
                f"Name the parent's step, as in {text.quote(path)}@STEP. "
                f"See: ckptctl ls {text.quote(self.parent.root)}"
            )
        self.step = step
        self.child = run_paths.for_writing(session, child)
        if self.child.real == self.parent.real:
            raise InputError(
                f"{self.child.real} cannot descend from itself: that is a cycle. Name two runs."
            )
        self.unwritable: StorageError | None = None  # why the parent cannot hold its record

    def lock(self) -> Found | None:
        """Returns the parent as it is under the lock, if it is a run."""
        wait = self._session.lock_wait
        self.enter_context(Lock(self.child.storage, self.child.root, wait))
        try:
            self.enter_context(Lock(self.parent.storage, self.parent.root, wait))
        except Busy:  # a prune may be deleting this very step
            raise
        except StorageError as error:
            self.unwritable = error
        found = self.parent.found
        return found and discover.again(self.parent.storage, found.site, self._session.options)

    def refuse_cycle(self, child_scan: Scan | None, parent_scan: Scan | None) -> None:
        family, child, parent = Family(self._session), self.child, self.parent
        family.add(child.storage, child.root, child_scan, links.read(child.storage, child.root))
        family.add(parent.storage, parent.root, parent_scan, self._parent_records(parent_scan))
        ours, theirs = child.real, parent.real
        # The user's word outranks what is inferred. Both ends are asked: one may lack its record.
        up = family.walk(theirs, True, lambda edge: edge.is_written)
        down = family.walk(ours, False, lambda edge: edge.is_written)
        if any(edge.parent == ours for edge in up) or any(edge.child == theirs for edge in down):
            raise InputError(
                f"{theirs} already descends from {ours}, so this link would make a cycle. "
                f"The child comes first. See: ckptctl lineage show {text.quote(theirs)}"
            )

    def _parent_records(self, scan: Scan | None) -> Sequence[Link]:
        return scan.records.lineage if scan else links.read(self.parent.storage, self.parent.root)

    def write(self, scan: Scan | None) -> None:
        """`scan` is the parent's. Its record goes first, since that is what protects the step."""
        session, child, parent, step = self._session, self.child, self.parent, self.step
        ours, theirs = child.real, parent.real
        result = scan.results.get(_save_of(session, scan, step).path) if scan else None
        records = self._parent_records(scan)
        # Linking again mends the records after one run has moved, under the id that they have.
        old = [
            r for r in links.read(child.storage, child.root) if _is_to(child, r, "parent", theirs)
        ]
        old += [r for r in records if _is_to(parent, r, "child", ours)]
        same = next((record for record in old if record.step == step), None)
        id, time = (same.id, same.time) if same else (os.urandom(6).hex(), session.now())
        content = same.fingerprint if same else result.verdict.fingerprint if result else None
        # A copy of the child carries the original's id, and needs a record of its own.
        taken = (r for r in records if r.id == id and not _orphaned(parent, r))
        if same and any(not _is_to(parent, r, "child", ours) for r in taken):
            links.remove(child.storage, child.root, same)
            id = os.urandom(6).hex()
        try:
            if self.unwritable is None:
                down = Link(id, "child", step, ours, links.way(theirs, ours), content, time)
                links.write(parent.storage, parent.root, down)
        except StorageError as error:
            self.unwritable = error
        try:
            up = Link(id, "parent", step, theirs, links.way(ours, theirs), content, time)
            links.write(child.storage, child.root, up)
        except StorageError as error:
            if self.unwritable:
                raise
            raise Unfinished(f"{error} Only the parent has the link: run this again.") from error
        # The index may know the child by the name that it had before it moved.
        mended = [r for r in records if r.id == id and _orphaned(parent, r)]
        if was := [indexed_runs.DeclaredLink(r.absolute, theirs, step) for r in mended]:
            session.try_index(indexed_runs.drop, was)
        evidence.index_links(session, child.storage, ours, links.read(child.storage, child.root))
        if self.unwritable and scan:
            session.observer.warn(
                f"The parent cannot be written: {self.unwritable} A prune elsewhere will not know "
                f"of this link. Ask its owner to run: ckptctl pin {text.quote(theirs)} {step}"
            )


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


def _is_to(place: RunDirectory, record: Link, role: Role, other: str) -> bool:
    return record.role == role and real(links.locate(place.storage, place.root, record)) == other


def _ends(session: Session, path: Path) -> list[RunDirectory]:
    """The run, then those of its series that were once runs with records of their own.

    A run that is gone, or whose boundary has moved, goes by the path that it had.
    """
    storage, root = session.open(path)
    kind, roots = storage.kind(root), [root]
    recorded = kind == "dir" and links.read(storage, root)
    with suppress(NothingSaved, *([InputError] if recorded else [])):
        if kind and (found := run_paths.place(session, path).found):
            own = [root] if recorded else []
            roots = [*own, found.site.path, *homes.inside(found.tree, found.site)]
    return [RunDirectory(storage, place, None) for place in dict.fromkeys(roots)]


def unlink(
    session: Session, child_path: Path, parent_path: Path, step: int | None
) -> tuple[str, str, list[int]]:
    """Returns the child, the parent, and the steps that are no longer linked."""
    path, step = run_paths.with_step(session, parent_path, step)
    children, parents = _ends(session, child_path), _ends(session, path)
    steps = {s for c in children for p in parents for s in _unlink(session, c, p, step)}
    for place in () if steps else (children[0], parents[0]):
        session.finder(place.root)  # a misspelt path is no "not linked"
    return children[0].real, parents[0].real, sorted(steps)


def _unlink(
    session: Session, child: RunDirectory, parent: RunDirectory, step: int | None
) -> set[int]:
    ups, downs = (list(links.read(end.storage, end.root)) for end in (child, parent))
    ours, theirs = child.real, parent.real

    def names(place: RunDirectory, record: Link, role: Role, other: str) -> bool:
        spots = links.places(place.storage, place.root, record)
        gone = other in spots and evidence.is_missing(place.storage, place.root, other)
        return _is_to(place, record, role, other) or (gone and record.role == role)

    ups = [r for r in ups if r.role == "parent" and step in (None, r.step)]
    downs = [r for r in downs if r.role == "child" and step in (None, r.step)]
    ids = {r.id for r in ups if names(child, r, "parent", theirs)}
    # A copy of the child holds the same id, and must not release the original's step.
    going_down = [
        r
        for r in downs
        if names(parent, r, "child", ours) or (r.id in ids and _orphaned(parent, r))
    ]
    ids |= {record.id for record in going_down}
    going_up = [record for record in ups if record.id in ids]
    spellings = {ours, *(r.absolute for r in going_down if _orphaned(parent, r))}
    indexed = [
        row
        for row in session.try_index(indexed_runs.declared) or ()
        if row.child in spellings and row.parent == theirs and step in (None, row.step)
    ]
    # The child goes first: if this is cut short, the step is still protected.
    for done, (place, going) in enumerate(((child, going_up), (parent, going_down))):
        try:
            _remove(place, going, session.lock_wait)
        except StorageError as error:
            if not (done and going_up):
                raise
            message = f"{error} The parent still has the link: run this again."
            raise Unfinished(message) from error
    if indexed:
        session.try_index(indexed_runs.drop, indexed)
    return {r.step for r in (*going_up, *going_down)} | {row.step for row in indexed}


def _orphaned(place: RunDirectory, record: Link) -> bool:
    other = links.locate(place.storage, place.root, record)
    return evidence.is_missing(place.storage, place.root, other)


def _remove(place: RunDirectory, going: list[Link], wait: float) -> None:
    if going:
        with Lock(place.storage, place.root, wait):
            for record in going:
                links.remove(place.storage, place.root, record)
