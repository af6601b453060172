"""A table of trials, from CSV as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ckptctl.analysis.lineage import secrets, values
from ckptctl.errors import InputError

MOST_ROWS = 200_000
_SAMPLE = 60
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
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
    return next(
        n
        for n, count in enumerate(filled)
        if count == max(filled) or (count > 0.75 * max(filled) and lines[n][1][0][:1] != "#")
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


def _point_decimals(rows: Sequence[Row], columns: Sequence[str], separator: str) -> None:
    """`0,7` becomes `0.7`. `1,234` stays text unless its column shows what the comma means."""
    for column in columns:
        cells = [row.cells[column] for row in rows if not values.is_empty(row.cells[column])]
        commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
        # In a comma-separated file, "0,1" is as likely a list of GPUs.
        if separator == "," or all(map(_MAYBE_GROUPED.fullmatch, commas)):
            continue
        if all(_DECIMAL_COMMA.fullmatch(c) or re.fullmatch(r"[-+]?\d+", c) for c in cells):
            for row in rows:
                row.cells[column] = row.cells[column].replace(".", "").replace(",", ".")


def parse(content: str, where: str) -> Table:
    """Secrets are masked."""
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
    for line, cells in lines[at + 1 :]:
        note = sum(map(bool, cells)) == 1 and (cells[0][:1] == "#" or len(cells) == 1 < len(header))
        if cells == header or (note and (cells[0][:1] == "#" or " " in cells[0])):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{where}, line {line}, has {len(cells)} cells, and the header on line {first} "
                f"has {len(header)}. Quote the values that hold {separator!r}."
            )
        cells += [""] * (len(header) - len(cells))
        rows.append(
            Row(line, {name: secrets.masked(cells[n], name) for n, name in columns.items()})
        )
    if not rows:
        raise InputError(f"{where} has no row below its header on line {first}. Check the file.")
    if len(rows) > MOST_ROWS:
        raise InputError(f"{where} has more rows than the limit of {MOST_ROWS:,}. Split it.")
    names = tuple(columns.values())
    _point_decimals(rows, names, separator)
    return Table(names, tuple(rows))
