"""`lineage scan`."""

from __future__ import annotations

from collections.abc import Sequence

from ckptctl import text
from ckptctl.api.lineage_scan import Scanned
from ckptctl.lineage.graph import Edge, Node
from ckptctl.views import lineage_words
from ckptctl.views.terminal.screen import Piece, Screen

_SHOWN = 30


def _row(edge: Edge) -> Sequence[Piece]:
    is_run = edge.possible_steps or edge.final_model
    source = lineage_words.source(edge, Node(edge.parent)) if is_run else ""
    how = (lineage_words.evidence(edge), "yellow" if edge.guess else "green")
    return (edge.child, "bold"), edge.parent, source, how


def _more(screen: Screen, count: int, limit: int | None) -> None:
    if limit and count > limit:
        screen.line((f"  {count - limit:,} more: --all", "dim"))


def show(result: Scanned, paths: Sequence[str], show_all: bool) -> None:
    screen, limit = Screen(), None if show_all else _SHOWN
    places = f"{text.count(result.runs, 'run')} and {text.count(result.models, 'exported model')}"
    before = f", {result.unchanged:,} unchanged" if result.unchanged else ""
    screen.line(f"Scanned {places}: {text.count(result.sampled, 'new sample')}{before}.")
    if result.edges:
        screen.line()
        screen.table([("child", "parent", "from", "evidence"), *map(_row, result.edges[:limit])])
        _more(screen, len(result.edges), limit)
    else:
        screen.line("The weights show no descent.")
    if result.unknown:
        screen.line()
        screen.line(("Parent unknown", "bold"))
        for run, reason in result.unknown[:limit]:
            screen.item(["  "], (run, "bold"), f" {reason}")
        _more(screen, len(result.unknown), limit)
    reasons: dict[str, list[str]] = {}
    for path, reason in result.skipped:
        reasons.setdefault(reason, []).append(path)
    if reasons:
        screen.line()
        screen.line(("Cannot be sampled", "bold"))
        for reason, own in [*reasons.items()][:limit]:
            more = "" if show_all or not own[1:] else f" and {len(own) - 1:,} more"
            for path in own if show_all else own[:1]:
                screen.item(["  "], path, f"{more}: {reason}")
        _more(screen, len(reasons), limit)
    screen.line()
    if result.unknown or any(edge.guess for edge in result.edges):
        screen.line(
            ("To confirm or correct a guess: ckptctl lineage link CHILD PARENT@STEP", "dim")
        )
    screen.next(f"ckptctl lineage show {text.quote(paths[0])}")
