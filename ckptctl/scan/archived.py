"""What a run's records say is in an archive, and not here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ckptctl import text
from ckptctl.errors import NoUsableCheckpoint, StorageError
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import Checkpoint, Depth, Finding, Save
from ckptctl.records import DIRECTORY, journal, receipts
from ckptctl.records.journal import Change
from ckptctl.records.shelf import Shelved
from ckptctl.storage import Storage, Tree

if TYPE_CHECKING:
    from ckptctl.scan.load import Scan

STATUS = "archived"


class Retired(NoUsableCheckpoint):
    """The run's resume point is in an archive. Changes to a folder pass it by."""


class Away(NamedTuple):
    what: Shelved
    place: str
    change: Change


def _shelved(changes: list[Change]) -> Iterator[Away]:
    for change in changes:
        if change.shelf:
            went = {entry.path for entry in change.saves}
            held = (one for one in change.shelf.checkpoints if one.path in went)
            yield from (Away(one, change.shelf.place, change) for one in held)


def _present(scan: Scan) -> set[str]:
    root, checkpoints = f"{scan.run.path}/", scan.run.checkpoints
    saves = (save for c in checkpoints for save in c.saves if _is_here(scan, save))
    return {save.path.removeprefix(root) for save in saves}


def _is_here(scan: Scan, save: Save) -> bool:
    """A pointer that names what has gone makes a save with no files."""
    return save.presence == "present" and (bool(save.files) or scan.depth is Depth.state)


def away(scan: Scan) -> list[Away]:
    """In the order of their saving."""
    found: dict[str, Away] = {}
    for one in _shelved(scan.changes):
        earlier = found.get(one.what.path)
        if not earlier or not _is_left_of(one, earlier):
            found[one.what.path] = one
    here = _present(scan) if found else ()
    return sorted((one for path, one in found.items() if path not in here), key=_order)


def _is_left_of(one: Away, earlier: Away) -> bool:
    """What a kill or a strip left of a checkpoint can follow it into the archive."""
    anew = one.place != earlier.place and (one.what.time or 0) > (earlier.what.time or 0)
    return one.what.bytes < earlier.what.bytes and not anew


def _order(one: Away) -> tuple[float, float]:
    what = one.what
    return (0 if what.estimated else what.time or 0), what.step or 0


def _is_before(one: Shelved, checkpoint: Checkpoint) -> bool:
    dated = one.time is not None and checkpoint.time is not None
    if one.phase == checkpoint.phase and (not dated or one.estimated or checkpoint.estimated):
        return checkpoint.step is None or (one.step or 0) <= checkpoint.step
    return not dated or (one.time or 0) <= (checkpoint.time or 0)


def merged(scan: Scan) -> Iterator[int | Away]:
    """The run's checkpoints, by position, with the archived ones in their places."""
    waiting, root = away(scan)[::-1], f"{scan.run.path}/"
    paths = {root + one.what.path for one in waiting}
    for position, checkpoint in enumerate(scan.run.checkpoints):
        named = paths and any(save.path in paths for save in checkpoint.saves)
        if named and not any(_is_here(scan, save) for save in checkpoint.saves):
            continue
        while waiting and _is_before(waiting[-1].what, checkpoint):
            yield waiting.pop()
        yield position
    yield from reversed(waiting)


def retired(scan: Scan) -> Away | None:
    """The resume point, if --whole-run took it and the job has not gone on without it."""
    changes = scan.changes
    last = next((c for c in reversed(changes) if c.shelf and c.shelf.resume), None)
    if last is None or last.shelf is None:
        return None
    point = next((one for one in _shelved([last]) if one.what.path == last.shelf.resume), None)
    old = {*last.shelf.stayed} - {entry.path for entry in last.saves if not last.unfinished}
    for change in changes[changes.index(last) + 1 :]:
        back = {entry.path for entry in change.saves if change.kind.brings_back}
        if change.kind.sets_resume_point or (last.shelf.resume in back and not change.unfinished):
            return None
        old |= back
    root = f"{scan.run.path}/"
    for checkpoint in (c for c in scan.run.checkpoints if c.consistent):
        paths = {save.path.removeprefix(root) for save in checkpoint.saves}
        if last.shelf.resume in paths or paths.isdisjoint(old):
            return None
    return point


def about_what_stayed(scan: Scan, point: Away, found: list[Finding]) -> list[Finding]:
    root, stayed = f"{scan.run.path}/", {*(point.change.shelf.stayed if point.change.shelf else ())}
    steps = {c.step for c in scan.run.checkpoints if c.saves[0].path.removeprefix(root) in stayed}
    return [f for f in found if f.code == "broken-save" and steps.intersection(f.steps)]


def _command(root: str, *steps: int | None) -> str:
    return " ".join(
        ["ckptctl restore", text.quote(root), *(f"{s}" for s in steps if s is not None)]
    )


def require_not_retired(scan: Scan) -> None:
    if not (point := retired(scan)):
        return
    root, step = scan.run.path, point.what.step
    usable = (c for c in scan.run.checkpoints if c.consistent and not c.diverged)
    here = [c.step for c in usable if c.step is not None]
    repair = f"ckptctl repair {text.quote(root)} --to"
    instead = f". To go on from step {here[-1]} instead: {repair} {here[-1]}" if here else ""
    raise Retired(
        f"The resume point of {root}, {text.steps([step])}, is archived in {point.place}. "
        f"To bring it back: {_command(root, step)} --apply{instead}"
    )


def hint(scan: Scan) -> str:
    """For the end of a message that no checkpoint here is usable."""
    if not (found := away(scan)):
        return ""
    steps = text.steps(one.what.step for one in found)
    return f" The archive has {steps}: {_command(scan.run.path)}"


def findings(scan: Scan) -> Iterator[Finding]:
    if not (found := away(scan)):
        return
    steps, point = [one.what.step for one in found], retired(scan)
    size = text.size(sum(one.what.bytes for one in found))
    places = text.some([*dict.fromkeys(one.place for one in found)], 2)
    message = f"Archived: {text.steps(steps)}, {size}, in {places}."
    message += " That includes the resume point." if point else ""
    numbers = tuple(step for step in steps if step is not None)
    hint = f"To bring {'them' if found[1:] else 'it'} back: {_command(scan.run.path)}"
    yield Finding("archived", "info", message, hint, steps=numbers)


def has_receipts(tree: Tree, site: RunLocation) -> bool:
    """For a caller that would rather not read the journal."""
    if site.basis == "records":
        return True
    if DIRECTORY not in tree.list(site.path).dirs:
        return False
    return receipts.FOLDER in tree.list(f"{site.path}/{DIRECTORY}").dirs


def _journal(storage: Storage, path: str) -> list[Change]:
    try:
        return [change for change in journal.read(storage, path) if change.shelf and change.saves]
    except StorageError:  # whoever needs those records reports it
        return []


def detect(tree: Tree, path: str, options: Options) -> list[RunLocation]:
    """The runs in a directory, counting one of which only the records are left."""
    sites = registry.detect(tree, path, options)
    sure = any(site.basis == "files" and not known.named(site.format).loose for site in sites)
    if sure or DIRECTORY not in tree.list(path).dirs:
        return sites
    last = _journal(tree.storage, path)[-1:]
    formats = {change.format for change in last} - {site.format for site in sites}
    if not formats or not formats <= {*registry.names(options)}:
        return sites
    # Two trainers name their pointers alike, and the records tell whose this one is.
    others = (site for site in sites if site.basis != "pointer")
    return [*others, RunLocation(path, formats.pop(), basis="records")]


def taken_from(storage: Storage, path: str) -> str | None:
    """Why an empty directory is no fresh start, if a run at or above it archived saves from it."""
    for root in [*text.ancestry(path)][:3]:
        inside = f"{path}/"[len(root) + 1 :]
        for change in reversed(_journal(storage, root)) if not root.endswith(("/", ":")) else ():
            if change.shelf and any(entry.path.startswith(inside) for entry in change.saves):
                return (
                    f"The checkpoints of {path} are archived in {change.shelf.place}. "
                    f"To bring them back: {_command(root)} --apply"
                )
    return None
