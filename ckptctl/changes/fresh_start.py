"""Whether a run holds nothing but a first save that was never finished."""

from __future__ import annotations

from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import facts
from ckptctl.changes.claims import Neighbours
from ckptctl.errors import NoUsableCheckpoint
from ckptctl.formats import registry
from ckptctl.model import Depth, Repair
from ckptctl.retention import gate
from ckptctl.scan import checks, discover, load, unread
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import passed_over, resolving

_MOST_STEPS = 2  # a save can begin while the one before is still being written
_SAME_SAVE = 10.0  # seconds by which a rank may begin its part after the others have ended theirs


def _smaller_world(storage: Storage, scan: Scan) -> int | None:
    """How many ranks saved, if only top ranks lack a save and their directories came later."""
    run, saves = scan.run, scan.run.checkpoints[-1].saves
    size = sum(save.rank is not None for save in saves)
    within = {n for n, series in enumerate(run.series) if (series.rank or 0) < size}
    if not size or within != {s.series for s in saves} or not all(s.whole for s in saves):
        return None
    lacking = {f"{run.path}/{name}" for name in scan.site.members}
    lacking -= {run.series[n].path for n in within}
    saved = max(save.mtime or 0 for save in saves)
    times = (storage.directory_time(path) or 0 for path in lacking)
    return size if max(times, default=0) > saved + _SAME_SAVE else None


def _doubt(session: Session, found: Found, scan: Scan, others: list[str]) -> str | None:
    """A sign that a save was finished here once."""
    run = scan.run
    if others:
        return f"{others[0]} is a run too"
    if scan.records.show_checkpoints(besides={c.step for c in run.checkpoints}):
        return "its records show earlier checkpoints"
    if files := passed_over.everything(session, scan.passed_over.unread):
        return f"these were not read: {unread.describe(files, run.path)}; see --exclude"
    for item in scan.passed_over.unreachable:
        raise item.error
    begun = [c for c in run.checkpoints if c.bytes or c.gone]
    if len(begun) > _MOST_STEPS or any(c.weights_whole or c.gone for c in begun[:-1]):
        return f"the job went on to {text.steps([begun[-1].step])}"
    if session.options.world_size:
        options = replace(session.options, world_size=None, depth=Depth.files)
        plain = load.scan(discover.again(found.tree.storage, found.site, options), options)
        position = resume.latest(plain.run)
        if position is not None and not resolving.lacks_model(found.tree.storage, plain, position):
            return "without --world-size it has a whole checkpoint; check that number"
    if resume.latest(run) is not None:
        return None
    if size := _smaller_world(found.tree.storage, scan):
        step = text.steps([run.checkpoints[-1].step])
        return f"{step} is whole if the job had {text.count(size, 'rank')} then (see --world-size)"
    memory = session.recall(scan.site)
    if memory.last_whole is not None and (
        memory.is_of(scan) or any(c.step == memory.last_whole for c in run.checkpoints)
    ):
        return f"the index has seen step {memory.last_whole} whole (see index --forget)"
    return None


def plan(
    session: Session, found: Found, scan: Scan, position: int | None, allowed: bool
) -> tuple[Scan, gate.RepairPlan] | None:
    """None where a fresh start does not come into question. Raises where it is refused."""
    storage, run = found.tree.storage, scan.run
    if scan.depth is Depth.state or run.over_limit or not run.checkpoints:
        return None
    if run.checkpoints[0].saves[0].path == run.path:  # the path names one save, not a run
        return None
    if position is None:
        if any(checkpoint.consistent or checkpoint.weights_only for checkpoint in run.checkpoints):
            return None
    elif not resolving.lacks_model(storage, scan, position):
        return None

    unchecked = [save for save in checks.whole_saves(run) if save.path not in scan.results]
    scan = resolving.look_around(session, found, checks.indexes(storage, scan, unchecked))
    run, neighbours = scan.run, Neighbours(session, session.finders[-1:])
    sites = (site for _, site in neighbours.runs)
    others = [site.path for site in sites if (site.path, site.format) != (run.path, run.format)]
    others += [failure.path for failure in session.failures]
    edits = registry.get(run.format).start_afresh(run)
    doubt = _doubt(session, found, scan, others)
    if edits is None:
        doubt = doubt or "a save was finished, and damaged later"
    if doubt and (position is not None or not allowed):
        return None

    path, skipped = text.quote(run.path), tuple(resume.skipped(run, position))
    if doubt:
        raise NoUsableCheckpoint(
            f"No checkpoint in {run.path} can be resumed from, and a fresh start may be wrong: "
            f"{doubt}. For the causes: ckptctl audit {path}. To start afresh all the same, move "
            "the directory away.",
            skipped,
        )
    if not allowed:
        what = f"No checkpoint in {run.path} can be resumed from, and none was ever finished."
        if run.absent_ranks:
            what += f" There are no saves from {text.writers(run.absent_ranks)}; see --world-size."
        if position is not None:
            step = run.checkpoints[position].step
            what = (
                f"The ranks of {run.path} have saved once, and no save holds a model. If it is "
                f"saved elsewhere: ckptctl repair {path} --to {step} --apply."
            )
        raise NoUsableCheckpoint(
            f"{what} To set the first save aside and start afresh: "
            f"ckptctl repair {path} --allow-fresh-start --apply",
            skipped,
        )
    aside = tuple(save for checkpoint in run.checkpoints for save in checkpoint.saves)
    known = facts.gather(session, storage, scan, None, neighbours)
    return scan, gate.fresh_start(known, Repair(tuple(edits or ()), aside=aside), session.stopped)
