"""The progress bar, on a terminal's stderr only."""

from __future__ import annotations

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from ckptctl import text


class _Amount(ProgressColumn):
    def render(self, task: Task) -> Text:
        unit, done = task.fields["unit"], int(task.completed)
        if unit == "B":
            speed = f", {text.size(task.speed)}/s" if task.speed else ""
            return Text(f"{text.size(done)} of {text.size(task.total or 0)}{speed}")
        total = text.count(done if task.total is None else int(task.total), unit)
        return Text(total if task.total is None else f"{done:,} of {total}")


class Bar:
    def __init__(self) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            _Amount(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", unit="run", visible=False)
        self._progress.start()

    def start(self, what: str, total: int | None, unit: str) -> None:
        what = text.printable(what)
        self._progress.remove_task(self._task)
        short = what if len(what) <= 36 else f"{what[:10]}...{what[-23:]}"
        self._task = self._progress.add_task(short, total=total, unit=unit)

    def advance(self, amount: int) -> None:
        self._progress.advance(self._task, amount)

    def say(self, message: str) -> None:
        self._progress.console.print(Text(text.printable(message)), soft_wrap=True)

    def close(self) -> None:
        self._progress.stop()
