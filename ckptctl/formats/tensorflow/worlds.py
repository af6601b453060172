"""Jobs whose number of ranks changed, or is not the one that the user gave."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.model import Checkpoint, Finding, Leftover, Moment, Series


def mark_smaller(
    checkpoints: list[Checkpoint], series: Sequence[Series], past: Sequence[Moment]
) -> list[Checkpoint]:
    """Tell the checkpoints of a job that had fewer ranks from those that lost their top ranks.

    The ranks that are lacking must save later. They must also have saved nothing before, or be
    lacking from a neighbouring checkpoint too. One that was pruned may have been such a neighbour.
    """
    if all(checkpoint.complete for checkpoint in checkpoints):
        return checkpoints
    ranks = sorted({one.rank for one in series if one.rank is not None})
    tops = [max((s.rank for s in c.saves if s.rank is not None), default=-1) for c in checkpoints]
    last_full = max((n for n, top in enumerate(tops) if ranks and top == ranks[-1]), default=0)
    pruned_after = {(moment.phase, moment.follows) for moment in past}
    pruned = {(moment.phase, moment.step) for moment in past}
    marked, highest = list(checkpoints), -1
    for n, checkpoint in enumerate(checkpoints[:last_full]):
        top, phase = tops[n], checkpoint.phase
        highest = max(highest, top)
        if checkpoint.mixed or top in (-1, ranks[-1]):
            continue
        if len(checkpoint.saves) != sum((one.rank or 0) <= top for one in series):
            continue
        before = (checkpoints[n - 1].step or 0) if n else 0
        alike = top in (highest, tops[n - 1], tops[n + 1])
        if (
            alike
            or (phase, checkpoint.step) in pruned_after
            or any(p == phase and before < step < (checkpoint.step or 0) for p, step in pruned)
        ):
            marked[n] = replace(checkpoint, smaller_world=True)
    return marked


def beyond(
    checkpoints: Sequence[Checkpoint],
    size: int,
    ranks: set[int],
    leftovers: Iterable[tuple[int | None, Leftover]],
) -> tuple[set[int], list[Finding]]:
    """Which of these ranks, all past `--world-size`, were still saving with the others.

    If one of them took part in the newest checkpoint, the job had not shrunk to that size. Then
    those that got only as far as the checkpoint before were interrupted, and count too.
    """
    current = [c for c in checkpoints if not c.abandoned and not c.barred]
    within = [{s.series for s in c.saves if s.rank not in ranks and s.whole} for c in current]
    writers = set[int]().union(*within)
    if not writers:
        return set(), []
    full = [n for n, have in enumerate(within) if have == writers]
    at = full[-1] if full else max(n for n, have in enumerate(within) if have)
    newest = current[at]
    # An older attempt that went further sorts last too, once the others have dropped its steps.
    since = [c for n, c in enumerate(current[at:], at) if within[n] or _is_later(c, newest)]
    saving = _among(since, ranks)
    written = min(save.mtime or float("inf") for save in newest.saves)
    for rank, leftover in leftovers:
        if rank is not None and any(file.mtime >= written for file in leftover.files):
            saving.add(rank)
    before = _among(current[at - 1 : at], ranks) if at else ranks - _among(checkpoints, ranks)
    if saving:
        saving |= before
        what = "still saving with the others, so they are judged with them"
        hint = "Check the number: it counts the ranks that save, not nodes or Slurm tasks."
    elif before and at:
        what = f"saving until just before {text.steps([newest.step])}, and are left out"
        hint = "That is right if the job shrank there. If not, leave out --world-size."
    else:
        return set(), []
    named = saving or before
    message = (
        f"--world-size is {size}, but there are more ranks ({text.ranges(named)}). "
        f"They were {what}."
    )
    return saving, [Finding("extra-ranks", "warning", message, hint, tuple(sorted(named)))]


def _among(checkpoints: Iterable[Checkpoint], ranks: set[int]) -> set[int]:
    return ranks.intersection(save.rank for c in checkpoints for save in c.saves)


def _is_later(one: Checkpoint, other: Checkpoint) -> bool:
    return one.time is None or other.time is None or one.time >= other.time


def mark_extra(checkpoints: Sequence[Checkpoint], ranks: Collection[int]) -> list[Checkpoint]:
    return [
        replace(c, saves=tuple(save._replace(extra_rank=save.rank in ranks) for save in c.saves))
        for c in checkpoints
    ]
