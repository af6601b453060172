"""`du`: the total, the largest rows with bars, and the savings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckptctl import text
from ckptctl.analysis.usage import Kinds, RunUsage, summed
from ckptctl.views import usage_words
from ckptctl.views.terminal.screen import Piece, Screen

if TYPE_CHECKING:
    from ckptctl.api.du import Usage

_ROWS = 10
_COPIES = 2
_BAR = 20
# Shapes differ as well as colours, for a pipe. Kinds that look alike lie side by side.
_LOOKS = {
    "weights": ("█", "blue"),
    "resume": ("▒", "yellow"),
    "mixed": ("▓", "cyan"),
    "side": ("░", "dim"),
    "trash": ("░", "red"),
    "leftover": ("░", "red"),
    "unread": ("░", "magenta"),
    "other": ("░", "dim"),
}


class _Row(NamedTuple):
    name: str
    kinds: Kinds
    cells: Sequence[str] = ()
    remark: str = ""

    @property
    def bytes(self) -> int:
        return sum(self.kinds.values())


def _bar(kinds: Kinds, largest: int) -> list[Piece]:
    pieces: list[Piece] = []
    total = drawn = 0
    for kind, size in kinds.items():
        total += size
        end = round(_BAR * total / largest) if largest else 0
        pieces.append((_LOOKS[kind][0] * (end - drawn), _LOOKS[kind][1]))
        drawn = end
    return [*pieces, " " * (_BAR - drawn)]


def _remark(run: RunUsage) -> str:
    parts = [f"copy of {run.duplicate_of}"] if run.duplicate_of else []
    parts += [f"{text.size(run.shared_bytes)} more in hard links"] if run.shared_bytes else []
    return f"  ({'; '.join(parts)})" if parts else ""


def _rows(usage: Usage, by: str) -> Iterator[_Row]:
    if by == "kind":
        for kind, size in sorted(usage.kinds.items(), key=lambda pair: -pair[1]):
            if size:
                meaning = f": {usage_words.MEANINGS[kind]}"
                yield _Row(usage_words.KINDS[kind], {kind: size}, remark=meaning)
    elif by == "run":
        for run in usage.runs:
            cells = (run.format, run.owner or "", usage_words.idle(run.idle_seconds))
            yield _Row(run.path, run.kinds, cells, _remark(run))
        for share in usage.outside:
            model = usage.models.get(share.name or "")
            remark = f"  (exported {model})" if model else "  (in no run)"
            yield _Row(share.name or "", share.kinds, remark=remark)
    else:
        for share in usage.owners if by == "owner" else usage.ages:
            yield _Row(share.name or "(this store tells no owner)", share.kinds)


def _table(screen: Screen, usage: Usage, by: str, show_all: bool) -> None:
    rows = [*_rows(usage, by)]
    if by == "run":
        rows.sort(key=lambda row: -row.bytes)
    largest = max(row.bytes for row in rows)
    if not show_all and len(rows) > _ROWS + 1:
        rest = rows[_ROWS:]
        rows[_ROWS:] = [_Row(f"{len(rest):,} more", summed(r.kinds for r in rest), (), " (--all)")]
    heads = ("format", "owner", "idle") if by == "run" and usage.runs else ()
    widths = {
        n: max(len(head), *(len(row.cells[n]) for row in rows if row.cells), 0)
        for n, head in enumerate(heads)
        if any(row.cells and row.cells[n] for row in rows)
    }

    def columns(cells: Sequence[str]) -> str:
        return "".join(f"{cells[n] if cells else '':{width}}  " for n, width in widths.items())

    screen.line((f"  {'size':>8}  {'':>4}  {'':{_BAR}}  {columns(heads)}{by}", "dim"))
    for row in rows:
        share = usage_words.percent(row.bytes, usage.bytes)
        screen.line(
            f"  {text.size(row.bytes):>8}  ",
            (f"{share:>4}  ", "dim"),
            *_bar(row.kinds if row.bytes <= largest else {}, largest),
            f"  {columns(row.cells)}",
            row.name,
            (row.remark, "dim"),
        )


def _legend(screen: Screen, usage: Usage) -> None:
    kinds = sorted(((k, n) for k, n in usage.kinds.items() if n), key=lambda pair: -pair[1])
    across = max(1, min(3, screen.width // 32))
    for start in range(0, len(kinds), across):
        pieces: list[Piece] = []
        for kind, size in kinds[start : start + across]:
            pieces += [f"  {text.size(size):>8} ", _LOOKS[kind], f" {usage_words.KINDS[kind]:18}"]
        screen.line(*pieces)


def _savings(screen: Screen, usage: Usage, show_all: bool) -> None:
    copies = [saving for saving in usage.savings if saving.kind == "duplicate"]
    hidden = [] if show_all else copies[_COPIES:]
    screen.line()
    overlap = " They overlap." if usage.savings[1:] else ""
    screen.line(("Safe savings.", "bold"), f" Each command only shows its plan.{overlap}")
    for saving in (saving for saving in usage.savings if saving not in hidden):
        size = (f"  {text.size(saving.bytes):>8}  ", "bold green")
        screen.item([size], usage_words.saving(saving, usage))
        screen.line(" " * 12, (saving.command, "cyan"))
    if hidden:
        size = (f"  {text.size(sum(saving.bytes for saving in hidden)):>8}  ", "bold green")
        screen.line(size, f"The same for {text.count(len(hidden), 'more run')} (--all)")


def show(usage: Usage, by: str, show_all: bool) -> None:
    screen = Screen()
    total = f"{'At least ' * bool(usage.failures)}{text.size(usage.bytes)}"
    facts = f"{text.count(len(usage.runs), 'run')}, {text.count(usage.files, 'file')}"
    screen.line((total, "bold"), f" in {text.some(usage.paths, 2)}: {facts}.")
    if usage.failures:
        paths = text.some([failure.path for failure in usage.failures], 2)
        screen.line((f"Not counted, as it could not be listed: {paths}", "yellow"))
    for caveat in usage_words.caveats(usage):
        screen.line(caveat)
    if not usage.bytes:
        return
    screen.line()
    _table(screen, usage, by, show_all)
    if by != "kind":
        screen.line()
        _legend(screen, usage)
    if usage.savings:
        _savings(screen, usage, show_all)
