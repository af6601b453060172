"""The rank-by-step map as a few SVG paths, so that its size follows the damage, not the cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import overview, resume
from ckptctl.model import Checkpoint, Run
from ckptctl.views import words

_MOST_COLUMNS = 200
_MOST_ROWS = 256
_ROW_EACH = 8  # up to this many ranks, equal neighbours are not merged
_LABEL_EACH = 24  # up to this many rows, each has its own label
_ROW_HEIGHT, _CELL_WIDTH = 20, 38
_WIDTHS = {"wide": 570, "narrow": 260}  # the least that the cells get, in pixels
_FEW_COLUMNS = 16


class Band(NamedTuple):
    """Rows of one height."""

    labels: Sequence[tuple[str, float]]  # each with the pixels that it spans
    rows: int
    height: float
    paths: dict[str, str]  # by state, in units of cells

    @property
    def dense(self) -> bool:
        return self.height < self.rows * _ROW_HEIGHT


class Tick(NamedTuple):
    percent: float
    label: str


@dataclass(frozen=True)
class Map:
    columns: int
    bands: Sequence[Band]
    tips: Sequence[str]  # for each column
    ticks: dict[str, list[Tick]]
    marker: Tick | None  # the resume point
    states: Sequence[str]  # for the legend
    note: str = ""

    @property
    def fineness(self) -> str:
        """Where cells are too thin for a shape: nowhere, on a phone, or everywhere."""
        if self.columns <= _FEW_COLUMNS:
            return "few"
        return (
            "many" if self.columns <= 40 else "many fine" if self.columns <= 110 else "many finest"
        )


def columns(count: int) -> list[slice]:
    return overview.columns(count, _MOST_COLUMNS)


def paths(rows: Sequence[str], names: dict[str, str]) -> dict[str, str]:
    """One stroke, a row thick, for each stretch of equal cells."""
    strokes: dict[str, list[str]] = {name: [] for name in names.values()}
    for y, row in enumerate(rows):
        x = 0
        pens: dict[str, int] = {}
        for cell, group in groupby(row):
            width = len(list(group))
            if cell in names:
                move = f"m{x - pens[cell]} 0" if cell in pens else f"M{x} {y}.5"
                strokes[names[cell]].append(f"{move}h{width}")
                pens[cell] = x + width
            x += width
    return {name: "".join(own) for name, own in strokes.items() if own}


def band(rows: Sequence[tuple[str, str]], names: dict[str, str] = words.CELLS) -> Band:
    labels = [(label, _ROW_HEIGHT) for label, _ in rows]
    return Band(labels, len(rows), len(rows) * _ROW_HEIGHT, paths([c for _, c in rows], names))


def _dense(rows: Sequence[tuple[int | None, str]]) -> Band:
    groups = [rows[span] for span in overview.shares(len(rows), _MOST_ROWS)]
    height = 2 if len(groups) > 128 else 4 if len(groups) > 48 else 8
    each = 32 // height
    labels = [
        (f"rank {groups[n][0][0]}", height * len(groups[n : n + each]))
        for n in range(0, len(groups), each)
    ]
    cells = [overview.merged(cells for _, cells in group) for group in groups]
    return Band(labels, len(groups), height * len(groups), paths(cells, words.CELLS))


def step_name(checkpoint: Checkpoint) -> str:
    return words.step_or_name(checkpoint.step, checkpoint.saves[0].path)


def ticks(run: Run, spans: Sequence[slice]) -> dict[str, list[Tick]]:
    """As many as fit each width. The columns are saves, so the steps need not be round."""
    names = [step_name(run.checkpoints[span][-1]) for span in spans]
    names[0] = step_name(run.checkpoints[0])
    names = [name if len(name) <= 14 else f"…{name[-13:]}" for name in names]
    last, found = len(spans) - 1, {}
    for layout, width in _WIDTHS.items():
        cell = min(_CELL_WIDTH, width / len(spans))
        # The end labels of a long map are pushed inwards, and need more room.
        need = (8 * max(map(len, names)) + 6) * (1.5 if len(spans) > _FEW_COLUMNS else 1)
        stride = math.ceil(need / cell)
        picks = [*range(0, last - stride + 1, stride), last]
        found[layout] = [Tick(round(100 * (n + 0.5) / len(spans), 2), names[n]) for n in picks]
    return found


def title(group: Sequence[Checkpoint]) -> str:
    if len(group) > 1:
        return f"{len(group)} checkpoints, {step_name(group[0])} to {step_name(group[-1])}"
    return words.checkpoint(group[0].step, group[0].saves[0].path)


def _tip(run: Run, group: Sequence[Checkpoint]) -> str:
    status = ", ".join(dict.fromkeys(words.status(resume.status(c)) for c in group))
    if len(group) == 1 and status in ("broken", "diverged", "incomplete", "unjudged"):
        status += f"; {resume.why_not(run, group[0])}"
    return f"{title(group)}: {status}"


def draw(run: Run, latest: int | None) -> Map | None:
    drawn = overview.draw(run, latest)
    if not drawn.steps or not drawn.rows:
        return None
    spans = columns(len(drawn.steps))
    notes = []
    rows = list(drawn.rows)
    if len(spans) < len(drawn.steps):
        rows = [
            row._replace(cells="".join(overview.worst(row.cells[s]) for s in spans)) for row in rows
        ]
        notes.append("Older checkpoints share columns, which show the worst of them.")
    shared = [row.cells for row in rows if row.ranks == (None,)]
    ranked = [row for row in rows if row.ranks != (None,)]
    each = [(rank, row.cells) for row in ranked for rank in row.ranks]
    top = [("shared" if ranked else "saves", cells) for cells in shared]
    if len(each) <= _ROW_EACH:
        bands = [band(top + [(f"rank {rank}", cells) for rank, cells in each])]
    elif len(ranked) <= _LABEL_EACH:
        bands = [band(top + [(text.writers(row.ranks), row.cells) for row in ranked])]
    else:
        bands = [
            band([*top, ("worst rank", overview.merged(row.cells for row in ranked))]),
            _dense(each),
        ]
        if len(each) > _MOST_ROWS:
            notes.append("Neighbouring ranks share rows, which show the worst of them.")
    marker = None
    if latest is not None:
        column = next(n for n, span in enumerate(spans) if latest < span.stop)
        marker = Tick(
            round(100 * (column + 0.5) / len(spans), 2), step_name(run.checkpoints[latest])
        )
    used = {state for own in bands for state in own.paths}
    return Map(
        columns=len(spans),
        bands=bands,
        tips=[_tip(run, run.checkpoints[span]) for span in spans],
        ticks=ticks(run, spans),
        marker=marker,
        states=[word for word in words.CELLS.values() if word in used],
        note=" ".join(notes),
    )
