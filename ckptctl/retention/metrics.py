"""A metric's value at each step, from CSV or JSON Lines as people save them."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from ckptctl import text
from ckptctl.errors import InputError

_STEP_NAMES = ("step", "global_step", "_step", "steps", "iteration", "iter")
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "none", "null", "-"}
_TITLE_ROWS = 50

Rows = Iterator[tuple[int, object, object]]  # line, step, value


def _plain(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _step_column(names: Sequence[str]) -> str | None:
    by_tail = {_plain(name).rpartition("/")[2]: name for name in reversed(names)}
    by_tail |= {_plain(name): name for name in reversed(names)}
    return next((by_tail[name] for name in _STEP_NAMES if name in by_tail), None)


def _column(names: Sequence[str], column: str, where: str) -> str | None:
    found = [n for n in names if n.strip() == column] or [
        n for n in names if _plain(n) == _plain(column)
    ]
    if len(found) > 1:
        raise InputError(f"{where} has {len(found)} columns named {column!r}. Rename all but one.")
    return found[0] if found else None


def _lacks(where: str, column: str, names: Sequence[str]) -> InputError:
    what = f"column {column!r}" if _step_column(names) else "column named step or global_step"
    has = text.some([name.strip()[:40] for name in names], 12) or "nothing"
    return InputError(f"{where} has no {what}; it has: {has}. Correct --by or the file.")


def _json_rows(lines: Sequence[str], column: str, where: str) -> Rows:
    names: dict[str, None] = {}
    found = False
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            if number == len(lines):  # a live job is part-way through its last line
                break
            raise InputError(f"{where}, line {number}, is not JSON: {error}. Mend it.") from None
        if not isinstance(row, dict):
            raise InputError(f"{where}, line {number}, is not a JSON object. Mend that line.")
        row = {**row["data"], **row} if isinstance(row.get("data"), dict) else row
        names.update(dict.fromkeys(row))
        step, value = _step_column([*row]), _column([*row], column, where)
        if step and value:
            found = True
            yield number, row[step], row[value]
    if not found:
        raise _lacks(where, column, [*names])


def _csv_rows(lines: Sequence[str], column: str, where: str) -> Rows:
    widest: list[str] = []
    for separator in ",;\t|":
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for header in islice(reader, _TITLE_ROWS):
            widest = max(widest, header, key=lambda row: (bool(_step_column(row)), len(row)))
            step, value = _step_column(header), _column(header, column, where)
            if not (step and value):
                continue
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise InputError(
                        f"{where}, line {reader.line_num}, has more cells than the header. "
                        "Quote the values that hold the separator."
                    )
                cells = dict(zip(header, row, strict=False))
                if row != header and not "".join(row[:1]).startswith("#"):
                    yield reader.line_num, cells.get(step), cells.get(value)
            return
    raise _lacks(where, column, widest)


def _number(cell: object, comma_is_decimal: bool) -> float | None:
    """None for an empty cell. Raises ValueError for text."""
    given = re.sub(r"[\s']", "", str(cell)).replace("\u2212", "-").removesuffix("%")
    if given.lower() in _NO_VALUE:
        return None
    if "," in given and comma_is_decimal:
        given = given.replace(".", "").replace(",", ".")
    number = float(given.replace(",", ""))
    return None if math.isnan(number) else number


def _step(cell: object) -> int | None:
    given = re.sub(r"[\s']", "", str(cell))
    if re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", given):  # a step has no fraction
        given = re.sub("[,.]", "", given)
    number = _number(given, comma_is_decimal=True)
    if number is not None and not number.is_integer():
        raise ValueError
    return None if number is None else int(number)


def _comma_is_decimal(cells: Sequence[str], where: str) -> bool:
    commas = [cell.strip() for cell in cells if "," in cell]
    if not commas:
        return False
    if not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in commas):
        return True
    if any("." in cell or cell.count(",") > 1 for cell in cells):
        return False
    raise InputError(
        f"{where}: the comma in {commas[0]!r} may mark decimals or thousands. "
        "Save the numbers with a decimal point and no grouping."
    )


def parse(content: str, column: str, where: str) -> Mapping[int, float]:
    """The last value of each step wins, as after a rollback."""
    lines = re.sub(r"\r\n?", "\n", content).rstrip().split("\n")
    is_json = next((line for line in lines if line.strip()), "").lstrip().startswith("{")
    try:
        rows = list((_json_rows if is_json else _csv_rows)(lines, column, where))
    except csv.Error as error:
        raise InputError(f"{where} cannot be read as CSV: {error}. Export it again.") from None
    decimal = _comma_is_decimal([str(value) for _, _, value in rows], where)
    values = {}
    for line, step_cell, value_cell in rows:
        try:
            step, value = _step(step_cell), _number(value_cell, decimal)
        except ValueError:
            raise InputError(
                f"{where}, line {line}: step {step_cell!r:.40} and {column} {value_cell!r:.40} "
                "must be numbers. Mend or remove that line."
            ) from None
        if step is not None and value is not None:
            values[step] = value
    return values
