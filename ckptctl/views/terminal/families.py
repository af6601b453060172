"""`lineage show FOLDER`: every run and model in it, each under its parent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckptctl import text
from ckptctl.lineage import graph
from ckptctl.lineage.graph import Lineage
from ckptctl.views import lineage_words, words
from ckptctl.views.terminal.screen import Piece, Screen

_ROWS, _ALONE, _DEEPEST = 60, 10, 12


def _rows(lineage: Lineage, show_all: bool) -> Iterator[Sequence[Piece]]:
    drawn = set()
    for path, edge, lasts in graph.outline(lineage.edges):
        name, node = path.removeprefix(f"{lineage.folder}/"), lineage.nodes[path]
        what = "as above" if path in drawn else lineage_words.summary(node)
        drawn.add(path)
        if edge is None:
            yield (name, "bold"), (what, "dim"), "", ""
            continue
        stems = "".join("   " if last else "│  " for last in lasts[:-1][-_DEEPEST:])
        twig = ("└" if lasts[-1] else "├") + ("? " if edge.guess else "─ ")
        why = lineage_words.evidence(edge)
        # These two say little alone: the weights may be a cast, or a few frozen layers.
        telling = edge.evidence in ("recorded", "weights") and not edge.guess
        if (show_all or telling) and (detail := lineage_words.detail(edge)):
            why += f": {detail}"
        yield (
            (stems + twig + name, "yellow" if edge.guess else ""),
            (what, "dim"),
            lineage_words.source(edge, lineage.nodes[edge.parent]),
            (why, "yellow" if edge.guess or edge.pruned else "green"),
        )


def show(lineage: Lineage, show_all: bool) -> None:
    screen, folder = Screen(), lineage.folder or ""
    facts = f": {lineage_words.census(lineage)}."
    screen.line(
        (folder, "bold"), facts, (f" {words.checked(lineage.checked).capitalize()}.", "dim")
    )
    if rows := [*_rows(lineage, show_all)]:
        screen.line()
        screen.table(
            [
                ("run or model", "holds", "comes from", "evidence"),
                *(rows if show_all else rows[:_ROWS]),
            ]
        )
        if rows[_ROWS:] and not show_all:
            screen.line((f"  {len(rows) - _ROWS:,} more: --all", "dim"))
    if alone := [path.removeprefix(f"{folder}/") for path in lineage.unrelated]:
        screen.line()
        screen.item(["No known relatives: "], text.some(alone, len(alone) if show_all else _ALONE))
    if command := lineage_words.confirmation(lineage):
        screen.line()
        legend = lineage_words.legend(lineage)
        screen.line(("? marks a guess.", "yellow"), legend, " To confirm or correct one:")
        screen.line((f"  {command}", "cyan"))
    if lineage.checked in ("state", "files"):
        screen.line()
        screen.line(("At this --check no weights were sampled.", "dim"))
