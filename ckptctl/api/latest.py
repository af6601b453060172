"""`latest`: the checkpoint to resume from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from ckptctl import text
from ckptctl.analysis import pointers, resume
from ckptctl.analysis.resume import Skipped
from ckptctl.errors import InputError
from ckptctl.model import Depth
from ckptctl.scan import checks
from ckptctl.scan.unread import Unread, sizes
from ckptctl.session import Path, Session, Settings
from ckptctl.survey import diverged, passed_over, resolving, skimming


@dataclass(frozen=True)
class Latest:
    step: int | None
    path: str  # the shared series' prefix, else the lowest rank's, or that of the rank asked for
    ranks: Mapping[int, str]
    checked: str
    skipped: tuple[Skipped, ...]
    unread: tuple[Unread, ...] = ()  # files that may be newer saves
    sampled: bool = False  # its weights were sampled, and are not NaN

    def to_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "path": self.path,
            "ranks": {str(rank): path for rank, path in self.ranks.items()},
            "checked": self.checked,
            "skipped": [item._asdict() for item in self.skipped],
            "unread": [item._asdict() for item in self.unread],
            "sampled": self.sampled,
        }


def latest(path: Path, *, rank: int | None = None, **settings: Unpack[Settings]) -> Latest:
    """The newest consistent checkpoint that is not abandoned, and whose weights are not NaN.

    Raises NothingSaved when a fresh start is right, and NoUsableCheckpoint when it is not.
    """
    with Session(settings, resume_only=True) as session:
        found = session.one(path)
        depth = session.options.depth
        scan, chosen = (
            resolving.shortcut(session, found)
            or skimming.resolve(session, found)
            or resolving.resolve(session, found, depth)
        )
        position = resolving.require(session, scan, chosen)
        run = scan.run
        checkpoint = run.checkpoints[position]
        newer = sizes(passed_over.newer(session, scan, checkpoint))
        remarks = [f for f in run.findings if f.severity != "info"]
        remarks += pointers.findings(run, position, (), True)
        remarks += filter(None, [diverged.at_the_end(found.tree.storage, scan, position)])
        for finding in remarks:
            session.observer.warn(finding.aside)
        if depth >= Depth.index and resolving.lacks_model(found.tree.storage, scan, position):
            session.observer.warn(
                "The ranks have saved once, and no save holds a model. If the job was killed "
                f"before it saved one: ckptctl repair {text.quote(run.path)} --allow-fresh-start"
            )
        if scan.records_error:
            session.observer.warn(scan.records_error)
        if limit := checks.unchecked(run.format, checkpoint, depth):
            session.observer.warn(limit)
        if depth is Depth.data and checkpoint.unsampleable:  # at every start, it would be noise
            session.observer.warn(diverged.unsampled(checkpoint.unsampleable))

    first = checkpoint.saves[0].path
    ranks = dict.fromkeys(checkpoint.ranks, first)
    ranks |= {s.rank: s.path for s in reversed(checkpoint.saves) if s.rank is not None}
    if rank is not None and rank not in ranks:
        has = text.writers(ranks) or "no ranks"
        raise InputError(f"{run.path} has no rank {rank}: it has {has}. Check --rank.")
    skipped = tuple(resume.skipped(run, position))
    answer = first if rank is None else ranks[rank]
    return Latest(checkpoint.step, answer, ranks, depth.name, skipped, newer, checkpoint.sampled)
