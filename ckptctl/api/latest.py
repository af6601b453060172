"""`latest`: the checkpoint to resume from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from ckptctl import text
from ckptctl.analysis import pointers, resume
from ckptctl.analysis.resume import Skipped
from ckptctl.errors import InputError
from ckptctl.formats import registry
from ckptctl.model import Depth, Run
from ckptctl.records import DIRECTORY
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Scan
from ckptctl.session import Path, Session, Settings
from ckptctl.storage import Missing
from ckptctl.survey import resolving


@dataclass(frozen=True)
class Latest:
    step: int | None
    path: str  # the shared series' prefix, else the lowest rank's, or that of the rank asked for
    ranks: Mapping[int, str]
    checked: str
    skipped: tuple[Skipped, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "path": self.path,
            "ranks": {str(rank): path for rank, path in self.ranks.items()},
            "checked": self.checked,
            "skipped": [item._asdict() for item in self.skipped],
        }


def _trainers_pick(run: Run) -> int | None:
    last = len(run.checkpoints) - 1
    return last if resume.latest(run) == last else None


def _shortcut(session: Session, found: Found) -> tuple[Scan, int | None] | None:
    """When every pointer names one whole checkpoint, no other save need be looked at."""
    options, (site, tree) = session.options, found
    if options.depth is Depth.data:  # listing is nothing beside reading the bytes twice
        return None
    try:
        run = registry.get(site.format).peek(tree, site, options)
        if run is None or not run.checkpoints:
            return None
        # Where saves were pruned, it takes the records to tell a slow writer from a restart.
        times = [save.timestamp or 0 for save in run.checkpoints[-1].saves]
        if DIRECTORY in tree.list(site.path).dirs and max(times) - min(times) >= 1:
            return None
        scan = Scan(site, run, options.depth)
        settled = resolving.check_until_usable(
            session, tree.storage, scan, options.depth, _trainers_pick
        )
    except Missing:
        return None
    return None if settled[1] is None else settled


def latest(path: Path, *, rank: int | None = None, **settings: Unpack[Settings]) -> Latest:
    """The newest consistent checkpoint that is not abandoned.

    Raises NothingSaved when a fresh start is right, and NoUsableCheckpoint when it is not.
    """
    with Session(settings, resume_only=True) as session:
        found = session.finder(path).one()
        depth = session.options.depth
        scan, chosen = _shortcut(session, found) or resolving.resolve(session, found, depth)
        position = resolving.require(session, scan, chosen)
        run = scan.run
        checkpoint = run.checkpoints[position]
        remarks = [f for f in run.findings if f.severity != "info"]
        remarks += pointers.findings(run, position, (), True)
        for finding in remarks:
            session.observer.warn(finding.aside)
        if scan.records_error:
            session.observer.warn(scan.records_error)
        if limit := registry.get(run.format).unchecked(checkpoint.saves[0], depth):
            session.observer.warn(limit)

    first = checkpoint.saves[0].path
    ranks = dict.fromkeys(checkpoint.ranks, first)
    ranks |= {s.rank: s.path for s in reversed(checkpoint.saves) if s.rank is not None}
    if rank is not None and rank not in ranks:
        has = text.writers(ranks) or "no ranks"
        raise InputError(f"{run.path} has no rank {rank}: it has {has}. Check --rank.")
    skipped = tuple(resume.skipped(run, position))
    return Latest(
        checkpoint.step, first if rank is None else ranks[rank], ranks, depth.name, skipped
    )
