"""A table of trials: named columns, plain numbers, and no secrets."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from ckptctl import csvfile, text
from ckptctl.errors import InputError
from ckptctl.lineage import secrets, values

MOST_BYTES = 64 << 20
MOST_ROWS = 200_000
_LIST_NAME = re.compile(r"(^|_)(gpus?|devices?|cuda|cpus|ranks|nodes|ids|layers|seeds)(_|$)")


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: tuple[Row, ...]


def _columns(header: csvfile.Row, where: str) -> dict[int, str]:
    columns = {n: name for n, name in enumerate(header.cells) if name}
    if not columns:
        raise InputError(f"{where} is empty. Check that it is the right file.")
    if all(values.number(name) is not None for name in columns.values()):
        raise InputError(f"{where} has no header. Add a first line that names the columns.")
    for name, times in Counter(map(values.plain, columns.values())).items():
        if times > 1:
            raise InputError(
                f"{where}, line {header.line}: {times} columns are named "
                f"{secrets.in_text(name)[:60]!r}. Rename all but one, or add a header above it."
            )
    return columns


def _plain_numbers(cells: Collection[str], decimal_commas: bool) -> dict[str, str]:
    """Each cell spelled plainly, if all are numbers. `128,256,512` is as likely a list."""
    marks = csvfile.decimal_marks(cells) or ({","} if decimal_commas else set())
    found = {cell: plain for cell in cells if (plain := csvfile.number(cell, marks))}
    is_list = any("," in cell for cell in cells) and not any("." in n for n in found.values())
    return found if len(found) == len(cells) and not is_list else {}


def _tidy_numbers(rows: Sequence[Row], column: str, table: csvfile.Table) -> None:
    """`0,7` and `1,234.5` become plain. `1,234` stays text unless the file explains the comma."""
    cells = {cell for row in rows if not values.is_empty(cell := row.cells[column])}
    commas = [cell for cell in cells if "," in cell]
    # Programs write comma-separated files, and "0,1" in them is often a list of GPUs.
    if table.separator == "," and commas:
        if _LIST_NAME.search(values.plain(column)):
            return
        if not table.decimal_commas and all(map(csvfile.may_be_a_list, commas)):
            return
    numbers = _plain_numbers(cells, table.decimal_commas)
    for row in rows if numbers else ():
        row.cells[column] = numbers.get(row.cells[column], row.cells[column])


def parse(content: str, where: str) -> Table:
    if re.match(r"\s*(\[\s*)?\{", text.uncoloured(content)):
        raise InputError(f"{where} is JSON. Export the trials as CSV, one row for each.")
    table = csvfile.read(content, where)
    columns = _columns(table.header, where)
    masked = cache(secrets.masked)  # most cells repeat
    rows = [
        Row(line, {name: masked(cells[n], name) for n, name in columns.items()})
        for line, cells in islice(table.rows, MOST_ROWS + 1)
    ]
    if not rows:
        raise InputError(
            f"{where} has no row below its header on line {table.header.line}. Check the file."
        )
    if len(rows) > MOST_ROWS:
        raise InputError(f"{where} has more rows than the limit of {MOST_ROWS:,}. Split it.")
    names = tuple(columns.values())
    for name in names:
        _tidy_numbers(rows, name, table)
    return Table(names, tuple(rows))
