"""The rank-by-step map, small enough to keep for thousands of runs."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ckptctl.model import Checkpoint, Run, Save

WHOLE, BROKEN, MISSING, ABANDONED, PRUNED, NONE = "w", "b", "m", "a", "p", " "
WEIGHTS_ONLY, UNJUDGED, DIVERGED = "o", "u", "d"
_WORST_FIRST = (BROKEN, DIVERGED, MISSING, UNJUDGED, ABANDONED, WEIGHTS_ONLY, WHOLE, PRUNED, NONE)


class Row(NamedTuple):
    ranks: tuple[int | None, ...]  # neighbours with equal cells share a row; None is shared
    cells: str  # one of the letters above for each column


@dataclass(frozen=True)
class Overview:
    steps: tuple[int | None, ...]  # the columns, in save order
    rows: tuple[Row, ...]
    latest: int | None  # the resume point's column


def _cell(checkpoint: Checkpoint, save: Save, affected: bool = True) -> str:
    """In the order of `resume.status`, so that the map and `ls` agree."""
    if save.presence != "present":
        return PRUNED
    if checkpoint.abandoned:
        return ABANDONED
    if save.problem and affected:
        return BROKEN
    if checkpoint.diverged:
        return DIVERGED
    if save.unjudged:
        return UNJUDGED
    return WEIGHTS_ONLY if save.weights_only and save.whole else WHOLE


def _cells_by_rank(checkpoint: Checkpoint, world: Iterable[int]) -> dict[int, str]:
    save = checkpoint.saves[0]
    named = set(save.problem.ranks if save.problem else ())
    return {rank: _cell(checkpoint, save, not named or rank in named) for rank in world}


def worst(cells: Container[str]) -> str:
    """What shows where several cells share one place."""
    return next(cell for cell in _WORST_FIRST if cell in cells)


def merged(rows: Iterable[str]) -> str:
    return "".join(map(worst, zip(*rows, strict=True)))


def shares(count: int, room: int) -> list[slice]:
    """`count` items dealt evenly to at most `room` places."""
    room = min(room, count)
    return [slice(n * count // room, (n + 1) * count // room) for n in range(room)]


def columns(count: int, room: int) -> list[slice]:
    """The newest checkpoints keep a column each; the older share what room is left."""
    own = min(count, room // 4)
    return shares(count - own, room - own) + [slice(n, n + 1) for n in range(count - own, count)]


def draw(run: Run, latest: int | None) -> Overview:
    checkpoints = run.checkpoints
    lines: list[tuple[int | None, str]] = []
    if run.ranks and all(series.rank is None for series in run.series):
        # Each save holds every rank of its own world.
        by_rank = [_cells_by_rank(c, c.ranks or run.ranks) for c in checkpoints]
        for rank in sorted(set().union(*by_rank)):
            lines.append((rank, "".join(cells.get(rank, NONE) for cells in by_rank)))
    else:
        grid = [[MISSING] * len(checkpoints) for _ in run.series]
        for column, checkpoint in enumerate(checkpoints):
            for save in checkpoint.saves:
                grid[save.series][column] = _cell(checkpoint, save)
        for series, cells in zip(run.series, grid, strict=True):
            # Before a series' first save is its own max_to_keep, and no fault.
            lines.append((series.rank, "".join(cells).lstrip(MISSING).rjust(len(cells), NONE)))
        drawn = dict(lines)
        lines += [(rank, drawn[like]) for rank, like in run.twins.items()]
        lines += [(rank, MISSING * len(checkpoints)) for rank in run.absent_ranks]
        lines.sort(key=lambda line: -1 if line[0] is None else line[0])
    rows = [
        Row(tuple(rank for rank, _ in group), cells)
        for (_, cells), group in groupby(lines, lambda line: (line[0] is None, line[1]))
    ]
    return Overview(tuple(checkpoint.step for checkpoint in checkpoints), tuple(rows), latest)
