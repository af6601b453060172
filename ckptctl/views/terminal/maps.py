"""The rank-by-step map."""

from __future__ import annotations

from itertools import groupby

from ckptctl import text
from ckptctl.analysis import overview
from ckptctl.analysis.overview import Overview
from ckptctl.views import words
from ckptctl.views.terminal.screen import Piece, Screen

# By the words of `words.CELLS`, which `ls` prints too.
STYLES = {
    "whole": "green",
    "weights-only": "cyan",
    "unjudged": "yellow",
    "incomplete": "yellow",
    "broken": "bold red",
    "diverged": "red",
    "abandoned": "magenta",
    "archived": "blue",
    "removed": "dim",
}
_MARKS = {
    overview.WHOLE: "■",
    overview.WEIGHTS_ONLY: "▪",
    overview.UNJUDGED: "?",
    overview.MISSING: "□",
    overview.BROKEN: "✗",
    overview.DIVERGED: "N",
    overview.ABANDONED: "○",
    overview.PRUNED: "·",
    overview.NONE: " ",
}
_ROWS = 5


def _label(ranks: list[int | None]) -> str:
    label = "shared" if ranks == [None] else text.writers(ranks)
    return label if len(label) <= 22 else text.count(len(ranks), "rank")


def show(screen: Screen, drawn: Overview, show_all: bool) -> None:
    if not drawn.steps or not drawn.rows:
        return
    alike: dict[tuple[bool, str], list[int | None]] = {}
    for row in drawn.rows:
        alike.setdefault((row.ranks == (None,), row.cells), []).extend(row.ranks)
    rows = [(_label(ranks), cells, len(ranks)) for (_, cells), ranks in alike.items()]
    if len(rows) > _ROWS and not show_all:
        rest = rows[_ROWS - 1 :]
        merged = overview.merged(row[1] for row in rest)
        rows[_ROWS - 1 :] = [(text.count(sum(row[2] for row in rest), "other rank"), merged, 0)]
    if [row[0] for row in rows] == ["shared"]:
        rows = [("saves", *rows[0][1:])]

    margin = max(len(label) for label, _, _ in rows) + 4
    spans = overview.columns(len(drawn.steps), max(8, min(screen.width - margin - 12, 60)))
    wide = 2 if 2 * len(spans) + margin + 12 <= min(screen.width, 80) else 1
    first, last = ("?" if step is None else str(step) for step in (drawn.steps[0], drawn.steps[-1]))
    span = wide * (len(spans) - 1) + 1
    axis = first if len(spans) == 1 else f"{first} {last:>{max(0, span - len(first) - 1)}}"
    screen.line(("  step".ljust(margin) + axis, "dim"))
    used = set()
    for label, cells, _ in rows:
        shown = [overview.worst(cells[span]) for span in spans]
        used.update(shown)
        pieces: list[Piece] = [
            (_MARKS[cell].ljust(wide) * len(list(group)), STYLES[words.CELLS.get(cell, "removed")])
            for cell, group in groupby(shown)
        ]
        screen.line(f"  {label}".ljust(margin), *pieces)

    legend = [f"{_MARKS[cell]} {word}" for cell, word in words.CELLS.items() if cell in used]
    if drawn.latest is not None:
        column = next(n for n, span in enumerate(spans) if drawn.latest < span.stop)
        screen.line(" " * (margin + wide * column), ("▲ resume", "bold"))
    if len(legend) > 1 or overview.WHOLE not in used:
        screen.line((" " * margin + "   ".join(legend), "dim"))
