"""Jobs whose number of ranks changed, or is not the one that the user gave."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl.model import Checkpoint, Moment, Series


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
