"""Read saves' indexes: all of them for an audit, or just enough to find the resume point."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.model import ARCHIVED, Checkpoint, Depth, Problem, Run, Save, Verdict
from ckptctl.scan import corruption, discover, forking, load, lookahead, tiers
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Result, Scan
from ckptctl.storage import Archived, Missing, Storage

T = TypeVar("T")
Defer = Callable[[Scan], Collection[str]]

_LOOKS = 5
VANISHED = Problem("its files vanished while they were read", Depth.files, unfinished=True)


def retry_if_files_vanish(found: Found, options: Options, read: Callable[[Found], T]) -> T:
    """A file that vanishes during a scan means a second look."""
    for _ in range(_LOOKS - 1):
        try:
            return read(found)
        except Missing:
            found = discover.again(found.tree.storage, found.site, options)
    return read(found)


def judged(scan: Scan, saves: Sequence[Save], results: Mapping[str, Result]) -> Scan:
    """The scan with these results taken in."""
    broken = {
        save.path: save._replace(problem=load.worse(save.problem, problem))
        for save in saves
        if save.path in results and (problem := results[save.path].verdict.problem)
    }
    cold = [
        s for s in saves if s.path in broken and results[s.path].verdict.problem == tiers.UNREADABLE
    ]
    broken |= {save.path: tiers.archived(save) for save in cold}
    for save in saves:
        if save.path in broken and (fault := results[save.path].verdict.problem) and fault.unjudged:
            broken[save.path] = save._replace(unjudged=save.unjudged or fault.message)
            cold.append(save)
    results = {**results, **{s.path: Result(load.signature(s), Verdict(Depth.files)) for s in cold}}
    run = load.with_saves(scan.run, broken)
    return replace(scan, run=run, results={**scan.results, **results})


def read_index(storage: Storage, format: str, save: Save) -> Verdict:
    try:
        return registry.get(format).check_index(storage, save)
    except Missing:
        return Verdict(Depth.files, VANISHED)
    except Archived:
        return Verdict(Depth.files, tiers.UNREADABLE)


def unchecked(format: str, checkpoint: Checkpoint, depth: Depth) -> str | None:
    """What a check of this depth cannot see in a checkpoint."""
    if any(save.unjudged == ARCHIVED for save in checkpoint.saves):
        return tiers.NOTE
    first = checkpoint.saves[0]
    return registry.get(format).unchecked(first, depth) if first.whole else None


def indexes(storage: Storage, scan: Scan, saves: Sequence[Save], fork: bool = False) -> Scan:
    read = partial(read_index, storage, scan.run.format)
    pairs = zip(saves, forking.each(storage, read, saves, fork, len(saves)), strict=True)
    return judged(scan, saves, {s.path: Result(load.signature(s), v) for s, v in pairs})


def whole_saves(run: Run) -> list[Save]:
    """The saves in which there is still something to check: all of it, or the weights."""
    return [s for c in run.checkpoints for s in c.saves if s.whole or s.weights_whole]


def _vanished(scan: Scan) -> bool:
    return any(result.verdict.problem == VANISHED for result in scan.results.values())


def everything(
    found: Found,
    options: Options,
    known: Mapping[str, Result],
    recall: bool = True,
    defer: Defer | None = None,
) -> Scan:
    """Scan to the depth `index` at most. `known` spares the reading of what has not changed.

    Without `recall`, the damage that the run's records hold is left for the caller to judge.
    So are the indexes of the saves that `defer` names.
    """
    storage = found.tree.storage

    def once(found: Found, known: Mapping[str, Result]) -> Scan:
        scan = load.scan(found, options)
        if options.depth is Depth.state:
            return scan
        saves = whole_saves(scan.run)
        good = {
            save.path: result
            for save in (saves if known else ())
            if (result := known.get(save.path)) and result.signature == load.signature(save)
        }
        scan = judged(scan, saves, good)
        if options.depth > Depth.files:
            later = defer(scan) if defer else ()
            unread = [save for save in saves if save.path not in good and save.path not in later]
            scan = indexes(storage, scan, unread, options.fork)
        if recall and scan.damage:
            scan = corruption.recall(storage, scan, whole_saves(scan.run))
        return scan

    scan = retry_if_files_vanish(found, options, partial(once, known=known))
    if _vanished(scan) or lookahead.may_mislead(found.tree, scan.run):
        fresh = discover.again(storage, found.site, options)
        read = {p: r for p, r in scan.results.items() if r.verdict.problem != VANISHED}
        scan = retry_if_files_vanish(fresh, options, partial(once, known=read))
    return scan


def check_until_usable(
    storage: Storage,
    scan: Scan,
    pick: Callable[[Run], int | None],
    depth: Depth,
    read_data: Callable[[Scan, Sequence[Save]], Scan],
) -> tuple[Scan, int | None]:
    """Check what `pick` chooses, and let it choose again, until a choice passes."""
    verified: set[int] = set()
    while (position := pick(scan.run)) is not None and depth > Depth.state:
        saves = scan.run.checkpoints[position].saves
        unread = [save for save in saves if save.path not in scan.results]
        if unread and depth >= Depth.index:
            scan = indexes(storage, scan, unread)
        elif (recalled := corruption.recall(storage, scan, saves)) is not scan:
            scan = recalled
        elif depth is Depth.data and position not in verified:
            verified.add(position)
            unread = [s for s in saves if scan.results[s.path].verdict.depth < depth]
            scan = read_data(scan, unread)
        else:
            break
        if _vanished(scan):
            raise Missing(f"Files of {scan.run.path} keep vanishing. Run the command again.")
    return scan, position
