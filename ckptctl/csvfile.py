"""CSV as people and spreadsheets save it: any separator, a title above, decimal commas."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import InputError

_SEPARATORS = ",;\t|"
_SAMPLE = 60  # rows that are searched for the header
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_TOTALS = ("total", "totals", "grand total")

_SPACES = " '\u2019\u00a0\u2009\u202f"  # between thousands, under either decimal mark
_NUMBER = r"[-+\u2212]?(?=%(mark)s?\d)(\d*|[1-9]\d{0,2}([%(group)s]\d{3})+)(%(mark)s\d*)?"
_EXPONENT = r"([eE][-+\u2212]?\d+)?"
# By decimal mark: what a number looks like, and what makes it plain.
_SPELLINGS = {
    mark: (
        re.compile(_NUMBER % {"mark": re.escape(mark), "group": group + _SPACES} + _EXPONENT),
        str.maketrans(f"{mark}\u2212", ".-", group + _SPACES),
    )
    for mark, group in (".,", ",.")
}
# Two whole numbers, as in a list of GPUs. Not `0,05`, nor `0,5`, which is likelier a half.
_PAIR = re.compile(r"0,1|[1-9]\d*,(0|[1-9]\d*)")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    separator: str
    header: Row
    rows: Iterator[Row]  # each as wide as the header
    decimal_commas: bool  # its first rows show that it was saved with them


def _rows(content: str, separator: str) -> Iterator[Row]:
    """Those that are not empty. Lazy, since a file of metrics can have millions."""
    ended = False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from (f"{line[1]}\n" for line in _LINE.finditer(content) if line[0])
        ended = True

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    start = 1
    for raw in reader:
        if ended and reader.line_num > start:  # a live job may be part-way through its last line
            raise csv.Error(f"the quote that opens on line {start} never closes")
        cells = [cell.strip() for cell in raw]
        if any(cells):
            yield Row(start, cells)
        start = reader.line_num + 1


def _sample(content: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # it comes again if this separator is chosen
        rows.extend(islice(_rows(content, separator), _SAMPLE))
    return rows


def _width(rows: Sequence[Row]) -> int:
    """The commonest number of cells."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (width > 1, widths[width], width), default=0)


def _fit(rows: Sequence[Row]) -> tuple[int, int]:
    """The right separator splits the most lines alike: another may occur inside the cells."""
    width = _width(rows)
    return (sum(len(row.cells) == width for row in rows) if width > 1 else 0), width


def _header_by_shape(rows: Sequence[Row]) -> int:
    """Titles and notes above it fill fewer cells than the rows do."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    most = max(filled, default=0)
    enough = min(_width(rows), 0.75 * most)
    fitting = (
        n
        for n, count in enumerate(filled)
        if count == most or (count >= enough and not rows[n].cells[0].startswith("#"))
    )
    return next(fitting, 0)


def _is_note(cells: Sequence[str], width: int) -> bool:
    if any(cells[1:]):
        return False
    return cells[0].startswith(("#", "```")) or (len(cells) == 1 < width and " " in cells[0])


def _body(rows: Iterator[Row], header: Row, separator: str, where: str) -> Iterator[Row]:
    width = len(header.cells)
    for row, following in pairwise(chain(rows, [None])):
        assert row is not None
        line, cells = row
        is_total = following is None and cells[0].lower() in _TOTALS
        if cells == header.cells or is_total or _is_note(cells, width):
            continue
        if any(cells[width:]):
            if cells[0].startswith("# "):
                continue
            raise InputError(
                f"{where}, line {line}, has more cells than the header on line {header.line}: "
                f"{len(cells)}, not {width}. Put quotes round the values that hold {separator!r}."
            )
        yield row if len(cells) == width else Row(line, (cells + [""] * width)[:width])


def _rows_or_refusal(content: str, separator: str, where: str) -> Iterator[Row]:
    try:
        yield from _rows(content, separator)
    except csv.Error as error:
        raise InputError(f"{where} cannot be read as CSV: {error}. Export it again.") from None


def read(
    content: str, where: str, is_header: Callable[[list[str]], bool] = lambda _: False
) -> Table:
    """The header is the first row that `is_header` knows, or else is told by its shape."""
    content = text.uncoloured(content)
    samples = {separator: _sample(content, separator) for separator in _SEPARATORS}
    ranked = sorted(samples, key=lambda separator: _fit(samples[separator]), reverse=True)
    known = ((s, n) for s in ranked for n, row in enumerate(samples[s]) if is_header(row.cells))
    separator, at = next(known, None) or (ranked[0], _header_by_shape(samples[ranked[0]]))
    rows = islice(_rows_or_refusal(content, separator, where), at, None)
    header = next(rows, Row(1, []))
    cells = (cell for row in samples[separator][at + 1 :] for cell in row.cells)
    commas = decimal_marks(cell for cell in cells if not may_be_a_list(cell)) == {","}
    return Table(separator, header, _body(rows, header, separator, where), commas)


def may_be_a_list(cell: str) -> bool:
    return bool(_PAIR.fullmatch(cell))


def readings(cell: str) -> dict[str, str]:
    """The number, spelled plainly, under each decimal mark that fits. `1,234` has two."""
    return {
        mark: cell.translate(edits)
        for mark, (form, edits) in _SPELLINGS.items()
        if form.fullmatch(cell)
    }


def _is_plain(cell: str, marks: set[str]) -> bool:
    """A quick answer for nearly every cell of a file that a program wrote."""
    return (cell.replace(".", "", 1) if marks == {"."} else cell).isdecimal()


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell proves: `0,5` and `1.234,5` prove the comma, `1,234` nothing."""
    marks: set[str] = set()
    for cell in cells:
        if not _is_plain(cell, marks) and len(found := readings(cell)) == 1:
            marks.update(found)
    return marks


def number(cell: str, marks: set[str]) -> str | None:
    """Spelled plainly, given its column's `decimal_marks`. None for text, and where in doubt."""
    if _is_plain(cell, marks):
        return cell
    found = readings(cell)
    if len({*found.values()}) == 1:
        return found.popitem()[1]
    if len(marks) == 1:
        return found.get(*marks)
    # With nothing to say otherwise, `1.234` is what programs write.
    return None if marks or "," in cell else found.get(".")
