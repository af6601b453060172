"""The rank-by-step map, small enough to keep for thousands of runs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ckptctl.model import Checkpoint, Run, Save

WHOLE, BROKEN, MISSING, ABANDONED, PRUNED, NONE = "w", "b", "m", "a", "p", " "


class Row(NamedTuple):
    ranks: tuple[int | None, ...]  # neighbours with equal cells share a row; None is shared
    cells: str  # one of the letters above for each column


@dataclass(frozen=True)
class Overview:
    steps: tuple[int | None, ...]  # the columns, in save order
    rows: tuple[Row, ...]
    latest: int | None  # the resume point's column


def _cell(checkpoint: Checkpoint, save: Save, rank: int | None) -> str:
    if save.presence != "present":
        return PRUNED
    if save.problem and (rank is None or not save.problem.ranks or rank in save.problem.ranks):
        return BROKEN
    return ABANDONED if checkpoint.abandoned else WHOLE


def draw(run: Run, latest: int | None) -> Overview:
    columns = run.checkpoints
    lines: list[tuple[int | None, str]] = []
    if run.ranks and all(series.rank is None for series in run.series):
        # Each save holds every rank of its own world.
        worlds = [set(c.ranks or run.ranks) for c in columns]
        for rank in sorted(set().union(*worlds)):
            pairs = zip(columns, worlds, strict=True)
            row = (_cell(c, c.saves[0], rank) if rank in world else NONE for c, world in pairs)
            lines.append((rank, "".join(row)))
    else:
        grid = [[MISSING] * len(columns) for _ in run.series]
        for column, checkpoint in enumerate(columns):
            for save in checkpoint.saves:
                grid[save.series][column] = _cell(checkpoint, save, None)
        for series, cells in zip(run.series, grid, strict=True):
            # Before a series' first save is its own max_to_keep, and no fault.
            lines.append((series.rank, "".join(cells).lstrip(MISSING).rjust(len(cells), NONE)))
        lines += [(rank, MISSING * len(columns)) for rank in run.absent_ranks]
        lines.sort(key=lambda line: -1 if line[0] is None else line[0])
    rows = [
        Row(tuple(rank for rank, _ in group), cells)
        for (_, cells), group in groupby(lines, lambda line: (line[0] is None, line[1]))
    ]
    return Overview(tuple(checkpoint.step for checkpoint in columns), tuple(rows), latest)
