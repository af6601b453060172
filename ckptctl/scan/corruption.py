"""Keep in the run what a check of every byte found, and judge later scans by it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptctl import text
from ckptctl.analysis import divergence
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options, Part
from ckptctl.model import Depth, Problem, Run, Save
from ckptctl.records import DIRECTORY, damage
from ckptctl.records.damage import Damage
from ckptctl.scan import homes, load, nan_search
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.storage import Archived, Storage, Tree


def first_fault(
    storage: Storage,
    format: str,
    save: Save,
    parts: Iterable[Part],
    progress: Callable[[int], None] = lambda _: None,
) -> Problem | None:
    for part in parts:
        if problem := registry.get(format).check_part(storage, save, part, progress):
            return replace(problem, part=part.key)
    return None


def _still_there(storage: Storage, format: str, save: Save, known: Damage) -> Problem | None:
    """A copy, a `chmod` and a new save all change the signature. The bytes tell them apart."""
    if known.signature == load.signature(save):
        return known.problem
    try:
        parts = registry.get(format).data_parts(storage, save)
        # A part of no bytes stands for an index that can no longer be read.
        failed = (part for part in parts if part.key == known.problem.part or not part.bytes)
        return first_fault(storage, format, save, failed)
    except Archived:
        return known.problem  # only a clean check lifts it


def recall(storage: Storage, scan: Scan, saves: Iterable[Save]) -> Scan:
    """The scan with the recorded damage of these saves, where they still have it."""
    asked = [
        save
        for save in (saves if scan.damage else ())
        if save.path in scan.damage and save.files and (save.whole or save.weights_whole)
    ]
    if not asked:
        return scan

    def one(save: Save) -> Save:
        for known in scan.damage[save.path]:
            if problem := _still_there(storage, scan.run.format, save, known):
                save = save._replace(problem=load.worse(save.problem, problem))
        return save

    judged = {save.path: save for save in storage.each(one, asked)}
    waiting = {path: known for path, known in scan.damage.items() if path not in judged}
    return replace(scan, run=load.with_saves(scan.run, judged), damage=waiting)


def may_be_recorded(found: Found, options: Options, saves: Sequence[Save]) -> bool:
    """Whether a record names one of these saves, for a caller that has listed little."""
    site, tree = found
    own = {path for save in saves for path in (save.path, save.path.rpartition("/")[0])}
    members = (f"{site.path}/{name}" for name in site.members)
    places = [
        path
        for path in (site.path, *(path for path in members if path in own))
        if not tree.has(path) or DIRECTORY in tree.list(path).dirs
    ]
    places += [home.path for home in homes.above(tree, site, options)]
    names = {".", *(text.name(save.path) for save in saves)}
    recorded = tree.storage.each(partial(damage.read, tree.storage), places)
    return any(one.is_nan or text.name(one.save) in names for some in recorded for one in some)


def _emptied(storage: Storage, home: homes.Home, save: str) -> Iterator[str]:
    """Where the trash has only remains of a save of this name, such as the user's own files."""
    for change in home.records.changes:
        trash = change.trash(home.path)
        for entry in change.saves if change.stage == "emptied" else ():
            if entry.path == save and entry.marker:
                with suppress(StorageError):  # a private one may be whole
                    if not storage.kind(f"{trash}/{entry.marker}"):
                        yield f"{trash}/{save}"


def record(storage: Storage, scan: Scan, saves: Iterable[Save], now: float) -> None:
    """Write what was just found in these saves, and lift what it disproves.

    It takes no lock: each save has a file of its own, and a reader checks a stale one.
    """
    root, clean, before = scan.site.top, set[str](), set(scan.records.damage)
    for save in saves:
        signature, verdict = scan.results.get(save.path) or ("", None)
        if verdict is None or verdict.depth < Depth.data:
            continue
        path, problem = homes.relative(root, save.path), verdict.problem
        if problem is None:
            clean.add(save.path)
        elif problem.depth is Depth.data and problem.part:
            found = Damage(damage.name_for(path, problem.part), path, signature, problem)
            if found not in before:
                damage.write(storage, root, found, now)
    if not any(home.records.damage for home in scan.homes):
        return
    tree, passed = Tree(storage), set(map(storage.real, clean))
    for home in scan.homes:
        for old in home.records.damage:
            if old.is_nan or (path := home.locate(old.save)) not in clean:
                continue
            # A clean save of that name says nothing of one that was moved to make room for it.
            others = set(homes.namesakes(tree, home.path, old.save))
            others.difference_update(_emptied(storage, home, old.save))
            if passed.issuperset(map(storage.real, others)):
                damage.remove(storage, home.path, old)
            elif old.signature == scan.results[path][0]:  # only the bytes tell the two apart
                damage.write(storage, home.path, old._replace(signature=""), now)


def record_nan(storage: Storage, scan: Scan, now: float) -> None:
    """After thorough samples: have later commands take them too, while it needs them."""
    run, root, part = scan.run, scan.site.top, damage.NAN + scan.run.format
    before = [old for old in scan.records.damage if old.problem.part == part]
    nan = (c for c in reversed(run.checkpoints) if c.diverged and c.sampled)
    if missed := next((c for c in nan if not nan_search.shows_by_default(storage, run, c)), None):
        if not before:
            save = missed.saves[0]
            problem = Problem("its weights have diverged to NaN", Depth.data, part=part)
            path = homes.relative(root, save.path)
            name = damage.name_for(path, part)
            damage.write(storage, root, Damage(name, path, load.signature(save), problem), now)
    elif all(c.sampled for c in run.checkpoints if divergence.has_weights(c)):
        for old in () if scan.site.part_of else before:
            damage.remove(storage, root, old)


def overlooked(run: Run) -> Run | None:
    """The run as it seems to one who has read no data, if that is any different."""
    saves = {
        save.path: save._replace(problem=None)
        for checkpoint in run.checkpoints
        for save in checkpoint.saves
        if save.problem and save.problem.depth is Depth.data
    }
    return load.with_saves(run, saves) if saves else None
