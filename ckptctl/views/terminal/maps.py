"""The rank-by-step map."""

from __future__ import annotations

from itertools import groupby

from ckptctl import text
from ckptctl.analysis import overview
from ckptctl.analysis.overview import Overview
from ckptctl.views.terminal.screen import Piece, Screen

# Worst first, which is what shows when cells are merged.
_LOOKS = {
    overview.BROKEN: ("✗", "bold red", "broken"),
    overview.MISSING: ("□", "yellow", "missing"),
    overview.ABANDONED: ("○", "magenta", "abandoned"),
    overview.WHOLE: ("■", "green", "whole"),
    overview.PRUNED: ("·", "dim", "removed"),
    overview.NONE: (" ", "", ""),
}
_ROWS = 5


def _worst(cells: str) -> str:
    return next(cell for cell in _LOOKS if cell in cells)


def columns(count: int, room: int) -> list[range]:
    """The newest keep a column each; the older share what room is left."""
    if count <= room:
        return [range(n, n + 1) for n in range(count)]
    shared = room - room // 4
    older = count - room // 4
    merged = [range(n * older // shared, (n + 1) * older // shared) for n in range(shared)]
    return merged + [range(n, n + 1) for n in range(older, count)]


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
        merged = "".join(_worst("".join(c)) for c in zip(*(row[1] for row in rest), strict=True))
        rows[_ROWS - 1 :] = [(text.count(sum(row[2] for row in rest), "other rank"), merged, 0)]
    if [row[0] for row in rows] == ["shared"]:
        rows = [("saves", *rows[0][1:])]

    margin = max(len(label) for label, _, _ in rows) + 4
    spans = columns(len(drawn.steps), max(8, min(screen.width - margin - 12, 60)))
    wide = 2 if 2 * len(spans) + margin + 12 <= min(screen.width, 80) else 1
    first, last = ("?" if step is None else str(step) for step in (drawn.steps[0], drawn.steps[-1]))
    span = wide * (len(spans) - 1) + 1
    axis = first if len(spans) == 1 else f"{first} {last:>{max(0, span - len(first) - 1)}}"
    screen.line(("  step".ljust(margin) + axis, "dim"))
    used = set()
    for label, cells, _ in rows:
        shown = [_worst(cells[span.start : span.stop]) for span in spans]
        used.update(shown)
        pieces: list[Piece] = [
            (_LOOKS[cell][0].ljust(wide) * len(list(group)), _LOOKS[cell][1])
            for cell, group in groupby(shown)
        ]
        screen.line(f"  {label}".ljust(margin), *pieces)

    legend = [f"{mark} {name}" for cell, (mark, _, name) in _LOOKS.items() if cell in used and name]
    if drawn.latest is not None:
        column = next(n for n, span in enumerate(spans) if drawn.latest in span)
        screen.line(" " * (margin + wide * column), ("▲ resume", "bold"))
    if len(legend) > 1 or overview.WHOLE not in used:
        screen.line((" " * margin + "   ".join(legend), "dim"))
