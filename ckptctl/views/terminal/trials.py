"""`lineage attach`, `import` and `trials`."""

from __future__ import annotations

from collections.abc import Sequence

from ckptctl import text
from ckptctl.api.lineage import Attached, Imported, Trials
from ckptctl.errors import InputError
from ckptctl.lineage.values import plain
from ckptctl.views.terminal.screen import Piece, Screen

_SHOWN = 10


def show_attached(result: Attached) -> None:
    screen = Screen()
    screen.line(f"Attached {text.count(len(result.provenance), 'key')} to {result.run}.")
    if result.masked:
        screen.line(f"Masked secrets in: {text.some(result.masked, 8)}.")
    if result.launches > 1:
        screen.line(f"It holds {result.launches} launches, so audit takes no world size from it.")


def show_import(result: Imported) -> None:
    screen = Screen()
    verb = "Imported" if result.changed else "No change to"
    rows = text.count(result.rows, "row")
    screen.line(f"{verb} {rows}, keyed by {result.key}: {result.matched:,} match an indexed run.")
    if not result.unmatched:
        return screen.next("ckptctl lineage trials")
    screen.line(("No indexed run for:", "yellow"))
    shown = result.unmatched[:_SHOWN]
    screen.table([("line", result.key), *((str(row.line), row.key) for row in shown)], right=(0,))
    if len(shown) < len(result.unmatched):
        screen.line((f"  {len(result.unmatched) - len(shown):,} more; --json lists them", "dim"))
    screen.line("Rows join their runs once those are indexed. If they are, see --key and --map.")
    screen.next("ckptctl index FOLDER_OF_RUNS")


def show_forgot(rows: int) -> None:
    Screen().line(f"Dropped {text.count(rows, 'row')} from the index.")


def show(result: Trials, columns: Sequence[str]) -> None:
    screen = Screen()
    if not result.imported:
        screen.line("The index holds no trials.")
        return screen.next("ckptctl lineage import FILE")
    keys = list(dict.fromkeys([*result.keys, *map(plain, columns)]))
    cells = [{plain(k): v for k, v in trial.values.items()} for trial in result.trials]
    for key in keys:
        if cells and not any(key in own for own in cells):
            raise InputError(f"--column: no trial has {key!r}. `--json` shows every column.")
    rows: list[Sequence[Piece]] = [("trial", *keys, "checkpoints", "size", "")]
    for trial, own in zip(result.trials, cells, strict=True):
        runs = len(trial.runs)
        figures = (f"{trial.checkpoints:,}", text.size(trial.bytes)) if runs else ("", "")
        remark = "" if runs == 1 else f"{runs} runs" if runs else "no indexed run"
        rows.append((trial.name, *(own.get(key, "") for key in keys), *figures, (remark, "dim")))
    if result.trials:
        screen.table(rows, right=(len(keys) + 1, len(keys) + 2))
    among = f"{len(result.trials):,} of " if result.keys else ""
    checkpoints = text.count(sum(trial.checkpoints for trial in result.trials), "checkpoint")
    size = text.size(sum(trial.bytes for trial in result.trials))
    screen.line(f"{among}{text.count(result.imported, 'trial')}: {checkpoints}, {size}.")
