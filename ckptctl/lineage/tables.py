"""A table of trials, from CSV as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from ckptctl.errors import InputError
from ckptctl.lineage import secrets, values

MOST_ROWS = 200_000
_SAMPLE = 60
_GROUPING = " '\u00a0\u202f"
_NUMBER = r"[-+\u2212]?(\d+|[1-9]\d{0,2}([%s]\d{3})+)(%s\d+)?([eE][-+]?\d+)?"
_DECIMAL_POINT = re.compile(_NUMBER % (f",{_GROUPING}", r"\."))
_DECIMAL_COMMA = re.compile(_NUMBER % (f".{_GROUPING}", ","))
_MAYBE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Line = tuple[int, list[str]]


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: tuple[Row, ...]


def _lines(content: str, separator: str, strict: bool = False) -> Iterator[Line]:
    stream = io.StringIO(content, newline=None)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    start = 1
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if strict and reader.line_num > start and raw[-1].endswith("\n"):
            raise csv.Error(f"the quote that opens on line {start} never closes")
        if any(cells):
            yield start, cells
        start = reader.line_num + 1


def _width(lines: Sequence[Line]) -> int:
    """The commonest number of cells."""
    widths = Counter(len(cells) for _, cells in lines)
    return max(widths, key=lambda width: (width > 1, widths[width], width), default=0)


def _separator(content: str) -> str:
    """The one that splits the most lines alike: another may occur inside the cells."""

    def fit(separator: str) -> tuple[int, int]:
        lines = list(islice(_lines(content, separator), _SAMPLE))
        width = _width(lines)
        return (sum(len(cells) == width for _, cells in lines) if width > 1 else 0), width

    return max(",;\t|", key=fit)


def _header(lines: Sequence[Line]) -> int:
    """Its position: titles and notes above it fill fewer cells than the rows do."""
    filled = [sum(map(bool, cells)) for _, cells in lines[:_SAMPLE]]
    enough = min(_width(lines[:_SAMPLE]), 0.75 * max(filled))
    return next(
        n
        for n, count in enumerate(filled)
        if count == max(filled) or (count >= enough and lines[n][1][0][:1] != "#")
    )


def _columns(line: int, header: Sequence[str], where: str) -> dict[int, str]:
    columns = {n: name for n, name in enumerate(header) if name}
    if all(values.number(name) is not None for name in columns.values()):
        raise InputError(f"{where}, line {line}, is no header. Add a line that names the columns.")
    for name, times in Counter(map(values.plain, columns.values())).items():
        if times > 1:
            raise InputError(
                f"{where}, line {line}: {times} columns are named {secrets.in_text(name)[:60]!r}. "
                "Rename all but one, or add a header if this is none."
            )
    return columns


def _tidy_numbers(rows: Sequence[Row], column: str, separator: str) -> None:
    """`0,7` and `1,234.5` become plain. `1,234` stays text unless its column explains the comma."""
    cells = [row.cells[column] for row in rows if not values.is_empty(row.cells[column])]
    if all(map(_DECIMAL_POINT.fullmatch, cells)) and any("." in cell for cell in cells):
        edits = str.maketrans("", "", f",{_GROUPING}")
    # In a comma-separated file, "0,1" is as likely a list of GPUs.
    elif (
        separator != ","
        and all(map(_DECIMAL_COMMA.fullmatch, cells))
        and any("," in cell and not _MAYBE_GROUPED.fullmatch(cell) for cell in cells)
    ):
        edits = str.maketrans(",", ".", f".{_GROUPING}")
    else:
        return
    for row in rows:
        row.cells[column] = row.cells[column].translate(edits)


def _is_note(cells: Sequence[str], width: int) -> bool:
    if any(cells[1:]):
        return False
    return cells[0].startswith(("#", "```")) or (len(cells) == 1 < width and " " in cells[0])


def parse(content: str, where: str) -> Table:
    """Secrets are masked."""
    content = values.uncoloured(content)
    if content.lstrip()[:1] == "{" or re.match(r"\s*\[\s*\{", content):
        raise InputError(f"{where} is JSON. Export the trials as CSV, one row for each.")
    try:
        separator = _separator(content)
        lines = list(islice(_lines(content, separator, strict=True), MOST_ROWS + _SAMPLE))
    except csv.Error as error:
        raise InputError(f"{where} cannot be read as CSV: {error}. Export it again.") from None
    if not lines:
        raise InputError(f"{where} is empty. Check that it is the right file.")
    at = _header(lines)
    first, header = lines[at]
    columns, rows = _columns(first, header, where), []
    masked = cache(secrets.masked)  # most cells repeat
    for line, cells in lines[at + 1 :]:
        total = line == lines[-1][0] and cells[0].lower() in ("total", "totals", "grand total")
        if cells == header or total or _is_note(cells, len(header)):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{where}, line {line}, has {len(cells)} cells, and the header on line {first} "
                f"has {len(header)}. Quote the values that hold {separator!r}."
            )
        cells += [""] * (len(header) - len(cells))
        rows.append(Row(line, {name: masked(cells[n], name) for n, name in columns.items()}))
    if not rows:
        raise InputError(f"{where} has no row below its header on line {first}. Check the file.")
    if len(rows) > MOST_ROWS:
        raise InputError(f"{where} has more rows than the limit of {MOST_ROWS:,}. Split it.")
    names = tuple(columns.values())
    for name in names:
        _tidy_numbers(rows, name, separator)
    return Table(names, tuple(rows))
