"""Which checkpoint a job should resume from, and why not a newer one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis.timeline import series_intervals
from ckptctl.model import Checkpoint, Run, Save


class Skipped(NamedTuple):
    step: int | None
    reason: str


def latest(run: Run) -> int | None:
    """The position of the newest consistent checkpoint that is neither abandoned nor NaN."""
    fallback, nan = None, None
    for position in reversed(range(len(run.checkpoints))):
        checkpoint = run.checkpoints[position]
        if checkpoint.abandoned or checkpoint.barred:
            continue
        nan = nan or (checkpoint if checkpoint.diverged else None)
        if not checkpoint.consistent or (nan and not _stands_in(run, checkpoint, nan)):
            continue
        if checkpoint.unjudged and not is_trainers_pick(run, checkpoint):
            continue
        if not checkpoint.last_resort:
            return position
        fallback = position if fallback is None else fallback
    return fallback


def _stands_in(run: Run, checkpoint: Checkpoint, nan: Checkpoint) -> bool:
    """Before a NaN save, only a sample can vouch for one. Another fold's is another model."""
    other_model = run.side_by_side and checkpoint.phase != nan.phase
    return not (checkpoint.diverged or checkpoint.unsampleable or other_model)


def is_trainers_pick(run: Run, checkpoint: Checkpoint) -> bool:
    return all(run.series[save.series].pointer == save.path for save in checkpoint.saves)


def status(checkpoint: Checkpoint) -> str:
    """One word for `ls`, the index and the maps."""
    presence = {save.presence for save in checkpoint.saves}
    if "pruned" in presence:
        return "pruned"
    if presence == {"swept"}:
        return "swept"
    if checkpoint.abandoned:
        return "abandoned"
    if any(save.problem for save in checkpoint.saves):
        return "broken"
    if checkpoint.diverged:
        return "diverged"
    if checkpoint.unjudged:
        return "unjudged"
    if checkpoint.weights_only:
        return "weights-only"
    return "consistent" if checkpoint.complete and "swept" not in presence else "incomplete"


def lacking(run: Run, checkpoint: Checkpoint) -> list[int | None]:
    """The ranks (None: the shared series) that have no save of it."""
    have = {save.series for save in checkpoint.saves if save.presence == "present"}
    return [*(s.rank for n, s in enumerate(run.series) if n not in have), *run.absent_ranks]


def damage(run: Run, saves: Sequence[Save]) -> str:
    """The first problem among broken saves, and whom it affects."""
    first = saves[0]
    assert first.problem is not None
    more = f" (and {text.count(len(saves) - 1, 'more save')})" if len(saves) > 1 else ""
    owner = f"rank {first.rank}: " if first.rank is not None and len(run.series) > 1 else ""
    return f"{owner}{first.problem.message}{more}"


def why_not(run: Run, checkpoint: Checkpoint) -> str:
    if checkpoint.cut:
        return "abandoned by a repair"
    if checkpoint.mixed:
        return f"{text.writers(lacking(run, checkpoint))} saved this step in another attempt"
    if checkpoint.abandoned:
        return "abandoned by a rollback"
    if broken := [save for save in checkpoint.saves if save.problem]:
        return damage(run, broken)
    if checkpoint.diverged:
        between = "its" if checkpoint.sampled else "it lies between saves whose"
        return f"{between} weights have diverged to NaN"
    if checkpoint.weights_only:
        return "it holds the weights and no optimizer state"
    if not checkpoint.consistent:
        return f"no save from {text.writers(lacking(run, checkpoint))}"
    if checkpoint.barred:
        return checkpoint.barred
    if checkpoint.unjudged:
        return f"it holds {checkpoint.unjudged}, which ckptctl cannot judge"
    if not (unlisted := [save.rank for save in checkpoint.saves if not save.listed]):
        if checkpoint.unsampleable:
            return (
                f"later weights are NaN, and its own cannot be sampled: {checkpoint.unsampleable}"
            )
        if any(c.diverged for c in run.checkpoints):
            return "it is of another series than the newest saves, whose weights are NaN"
    return f"not listed by {text.writers(unlisted)}: the job stopped before it wrote that state"


def skipped(run: Run, chosen: int | None) -> list[Skipped]:
    """Newest first: what was saved after the chosen checkpoint, or has a higher step."""
    found: dict[tuple[str, int | None], Skipped] = {}
    best = None if chosen is None else run.checkpoints[chosen]
    for position in reversed(range(len(run.checkpoints))):
        checkpoint = run.checkpoints[position]
        if best is not None and chosen is not None and position <= chosen:
            higher = checkpoint.phase == best.phase and (checkpoint.step or 0) > (best.step or 0)
            if not (higher and checkpoint.abandoned):
                continue
        if not checkpoint.gone:
            key = (checkpoint.phase, checkpoint.step)
            found.setdefault(key, Skipped(checkpoint.step, why_not(run, checkpoint)))
    return list(found.values())


def shrunk_world(run: Run) -> int | None:
    """The likely new world size, if the top ranks stopped while the others saved twice more."""
    if len(run.ranks) < 2:
        return None
    saved = [{s.rank for s in c.saves if s.listed} for c in run.checkpoints if not c.abandoned]
    later = 0
    for ranks in reversed(saved):
        if run.ranks[-1] in ranks:
            break
        later += 1
    tails = [ranks - {None} for ranks in saved[len(saved) - later :]]
    tails = [ranks for ranks in tails if ranks]
    if len(tails) < 2:
        return None
    # The last of them may have been cut short, and the first may be the old world's crash.
    size = max(rank for ranks in tails[-2:] for rank in ranks if rank is not None) + 1
    intervals = series_intervals(run)
    by_rank = {series.rank: intervals[n] for n, series in enumerate(run.series)}
    top, low = by_rank[run.ranks[-1]], by_rank[run.ranks[0]]
    return size if len(tails) >= 2 * (top // low if top and low else 1) else None


def world_doubt(run: Run) -> str | None:
    size = shrunk_world(run)
    if size is None:
        return None
    stopped = text.writers(rank for rank in run.ranks if rank >= size).capitalize()
    return (
        f"{stopped} stopped saving while the others went on, so the world may have shrunk. "
        f"Pass --world-size {size} if it did, or --world-size {run.ranks[-1] + 1} if not."
    )
