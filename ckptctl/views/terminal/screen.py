"""Lines and tables on stdout. Every string passes through here as text, never as markup."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ckptctl import text

Piece = str | tuple[str, str]  # text, or text and style

SEVERITY = {"error": "bold red", "warning": "yellow", "info": "dim"}
_ASCII = str.maketrans("✓✗■▪□·▲○▁▂▃▄▅▆▇█│├└─▒▓░", "+X#w_.^o__--==##|++-+=.")


def ago(time: float | None, estimated: bool = False) -> str:
    import pendulum

    if time is None:
        return ""
    try:
        then = pendulum.from_timestamp(time)
    except (ValueError, OverflowError, OSError):
        return ""
    if then.diff().in_minutes() < 1:
        return "just now"
    return ("about " if estimated and then.is_past() else "") + then.diff_for_humans()


def short(message: str) -> str:
    """Paths under the working directory as they would be typed there."""
    try:
        here = os.getcwd()
    except OSError:
        return message
    if here == "/":
        return message
    # Not where the rest would read as an option, a home directory or part of a condition's sign.
    return re.sub(rf"(?<![^\s'(=]){re.escape(here)}/(?![-~=<>\s])", "", message)


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, emoji=False, markup=False)
        self.width = min(self._console.width, 120) if self._console.is_terminal else 100

    def _text(self, pieces: Sequence[Piece]) -> Text:
        line = Text()
        for piece in pieces:
            content, style = (piece, "") if isinstance(piece, str) else piece
            if self._console.options.ascii_only:
                content = content.translate(_ASCII)
            line.append(text.printable(short(content)), style)
        return line

    def line(self, *pieces: Piece) -> None:
        line = self._text(pieces)
        line.rstrip()
        self._console.print(line, soft_wrap=True)

    def item(self, head: Sequence[Piece], *body: Piece) -> None:
        """A line that wraps under its own start on a terminal, and stays whole for `grep`."""
        lead = self._text(head)
        room = self.width - lead.cell_len
        if not self._console.is_terminal or room < 30:
            return self.line(*head, *body)
        for part in self._text(body).wrap(self._console, room):
            part.rstrip()
            self._console.print(lead + part, soft_wrap=True)
            lead = Text(" " * lead.cell_len)

    def table(self, rows: Sequence[Sequence[Piece]], right: Collection[int] = ()) -> None:
        """The first row is the header. Nothing is ever cut to fit: a path must stay usable."""
        cells = [[self._text([cell]) for cell in row] for row in rows]
        widths = [max(cell_len(row[n].plain) for row in cells) for n in range(len(cells[0]))]
        lines = []
        for row in cells:
            for n, cell in enumerate(row):
                cell.align("right" if n in right else "left", widths[n])
            lines.append(Text("  ") + Text("  ").join(row))
            lines[-1].rstrip()
        lines[0].stylize("dim")
        self._console.print(Text("\n").join(lines), soft_wrap=True)

    def next(self, command: str) -> None:
        self.line(("Next: ", "bold"), (command, "cyan"))
