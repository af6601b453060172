"""`ls`: checkpoints, or the indexed runs."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ckptctl import text
from ckptctl.api.listing import CheckpointRow, Listing
from ckptctl.views import words
from ckptctl.views.terminal import maps
from ckptctl.views.terminal.screen import Piece, Screen, ago

_ROWS = 30


def _row(row: CheckpointRow, sized: bool, scored: bool) -> Sequence[Piece]:
    unlisted = not all(save.listed for save in row.saves)
    tags = {
        "resume point": row.latest,
        "best": row.best,
        "pinned": row.pinned,
        "unlisted": unlisted,
    }
    status = words.status(row.status)
    why = words.REMOVED_BY.get(row.status, row.reason or "").removeprefix(f"{status} ")
    notes = [*(tag for tag, on in tags.items() if on), *filter(None, [why])]
    return (
        "" if row.step is None else str(row.step),
        text.name(row.saves[0].path),
        (status, maps.STYLES[status]),
        text.size(row.bytes) if sized and row.bytes else "",
        *([("" if row.metric is None else f"{row.metric:.6g}", "bold" * row.best)] * scored),
        ago(row.time, row.estimated),
        (", ".join(notes), "bold" if row.latest or row.best else ""),
    )


def show(result: Listing, show_all: bool) -> None:
    screen = Screen()
    for number, run in enumerate(result.runs):
        if number:
            screen.line()
        sized, rows = run.checked != "state", run.checkpoints
        there = [row for row in rows if row.status not in (*words.REMOVED_BY, "archived")]
        size = sum(row.bytes for row in rows if row.status != "archived")
        facts = words.facts(run.format, run.ranks, len(there), size, run.checked)
        screen.line((run.path, "bold"), (f"  {', '.join(facts)}", "dim"))
        # A pipe gets every row; a terminal the newest, and whatever stands out.
        older = 0 if show_all or not sys.stdout.isatty() else max(0, len(rows) - _ROWS)
        shown = [r for n, r in enumerate(rows) if n >= older or r.latest or r.pinned or r.best]
        if len(shown) < len(rows):
            screen.line((f"  {len(rows) - len(shown):,} older ones: --all", "dim"))
        metric = [run.metric.name] if run.metric else []
        header = ("step", "name", "status", "size", *metric, "saved", "")
        table = [header, *(_row(row, sized, bool(metric)) for row in shown)]
        screen.table(table, right=(0, 3, 3 + len(metric)))
        if run.metric:
            best = "highest" if run.metric.highest else "lowest"
            screen.line((f"  {metric[0]} is from {run.metric.source}. The {best} is best.", "dim"))


def show_indexed(runs: Sequence[Mapping[str, Any]]) -> None:
    screen = Screen()
    if not runs:
        screen.line("The index holds no runs.")
        return screen.next("ckptctl index PATH")
    rows: list[Sequence[Piece]] = [
        ("run", "format", "resume", "saved", "size", "errors", "warnings")
    ]
    for run in runs:
        rows.append(
            (
                run["path"],
                run["format"],
                "" if run["latest_step"] is None else str(run["latest_step"]),
                ago(run["latest_time"]),
                "" if run["bytes"] is None else text.size(run["bytes"]),
                (str(run["errors"]), "bold red" if run["errors"] else ""),
                str(run["warnings"]),
            )
        )
    screen.table(rows, right=(2, 4, 5, 6))
