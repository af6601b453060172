"""A metric's value at each step, from CSV, JSON or JSON Lines as people save them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from ckptctl import csvfile, text
from ckptctl.errors import InputError

_STEP_NAMES = ("step", "global_step", "_step", "steps", "iteration", "iter")
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "none", "null", "-"}
_PERCENT = re.compile(r"\s*%$")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.])\d{3}")
_COMMENT = re.compile(r"^[ \t]*(?:#|//|```).*", re.MULTILINE)
_SPACE = re.compile(r"[\s,]*")
# Not a CSV whose title or first column is in brackets, such as `[run 3]`.
_JSON = re.compile(r'(?:\s*+(?:#|//|```)[^\r\n]*+)*+\s*(?:\{|\[\s*(?:[{\["]|\]?\s*\Z|#|//))')

Rows = Iterator[tuple[int, str, str]]  # line, step, value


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


def _json_values(content: str, where: str) -> Iterator[tuple[int, object]]:
    """Each with its line: values one after another, or the items of an array, one at a time."""
    ended = content.endswith(("}\n", "}\r\n"))
    content = _COMMENT.sub("", re.sub(r"\r\n?", "\n", content)).rstrip()
    decoder, line, at, in_array = json.JSONDecoder(), 1, 0, False
    while (gap := _SPACE.match(content, at)) and (start := gap.end()) < len(content):
        line += content.count("\n", at, start)
        if content[start] == ("]" if in_array else "["):
            at, in_array = start + 1, not in_array
            continue
        try:
            value, at = decoder.raw_decode(content, start)
        except (ValueError, RecursionError) as error:
            # A brace after the fault shows that the line went on, unless it is in a cut string.
            rest = "" if "Unterminated" in str(error) else content[getattr(error, "pos", start) :]
            if not (in_array or ended or {*"{}"} & {*rest}) and content.find("\n", start) < 0:
                return  # a live job is part-way through its last line
            raise InputError(f"{where}, line {line}, is not JSON: {error}. Correct it.") from None
        # A trainer_state.json holds its rows in one list.
        history = value.get("log_history") if isinstance(value, dict) else None
        yield from ((line, row) for row in (history if isinstance(history, list) else [value]))
        line += content.count("\n", start, at)
    if in_array:
        raise InputError(f"{where} is truncated: its JSON array never closes. Export it again.")


def _json_rows(content: str, column: str, where: str) -> Rows:
    names: dict[str, None] = {}
    found = False
    for number, row in _json_values(content, where):
        if not isinstance(row, dict):
            raise InputError(f"{where}, line {number}, is not a JSON object. Correct it.")
        row = {**row["data"], **row} if isinstance(row.get("data"), dict) else row
        names.update(dict.fromkeys(row))
        step, value = _step_column([*row]), _column([*row], column, where)
        if step and value:
            found = True
            yield number, str(row[step]).strip(), str(row[value]).strip()
    if not found:
        raise _lacks(where, column, [*names])


def _csv_rows(content: str, column: str, where: str) -> tuple[Rows, bool]:
    """And whether the file was saved with decimal commas."""

    def columns(names: Sequence[str]) -> tuple[str | None, str | None]:
        return _step_column(names), _column(names, column, where)

    table = csvfile.read(content, where, lambda names: all(columns(names)))
    step, value = columns(table.header.cells)
    if not (step and value):
        raise _lacks(where, column, table.header.cells)
    at = {name: n for n, name in enumerate(table.header.cells)}
    rows = ((line, c[at[step]], c[at[value]]) for line, c in table.rows if not c[0].startswith("#"))
    return rows, table.decimal_commas


def _in_doubt(cell: str) -> ValueError:
    return ValueError(
        f"the {'comma' if ',' in cell else 'point'} in {cell!r} may mark decimals or thousands. "
        "Save the numbers with a decimal point and nothing between thousands."
    )


def _number(cell: str, marks: set[str], name: str) -> float:
    plain = csvfile.number(cell, marks)
    if plain is None and csvfile.readings(cell):
        raise _in_doubt(cell)
    try:
        return float(plain or cell.replace("\u2212", "-"))  # `inf` too
    except ValueError:
        raise ValueError(
            f"{name} is {cell!r:.40}, not a number. Correct or remove that line."
        ) from None


def _step_marks(steps: Sequence[str], value_marks: set[str]) -> set[str]:
    """A step has no fraction, so `1.500` is 1500, unless all may be padded as `500.000` is."""
    if marks := csvfile.decimal_marks(steps):
        return marks
    grouped = [match for match in map(_GROUPED.fullmatch, steps) if match]
    if not grouped:
        return set()
    mark = grouped[0][1]
    if mark in value_marks and all(step.endswith(f"{mark}000") for step in steps):
        return {".", ","}
    return {".", ","} - {mark}


def _value_marks(values: Sequence[str], decimal_commas: bool) -> set[str]:
    """Beside `0,5`, `1.234` is as likely a value that a spreadsheet failed to convert."""
    marks = csvfile.decimal_marks(values) or ({","} if decimal_commas else set())
    if marks == {","}:
        dotted = [value for value in values if "." in value]
        if dotted and not csvfile.decimal_marks(dotted):
            marks.add(".")
    return marks


def parse(content: str, column: str, where: str) -> Mapping[int, float]:
    """The last value of each step wins, as after a rollback."""
    if _JSON.match(content):
        found, decimal_commas = _json_rows(content, column, where), False
    else:
        found, decimal_commas = _csv_rows(content, column, where)
    rows = [
        (line, step, value)
        for line, step, value in found
        if step.lower() not in _NO_VALUE and value.lower() not in _NO_VALUE
    ]
    if len(units := {value.endswith("%"): line for line, _, value in rows}) > 1:
        raise InputError(
            f"{where}: {column} is a percentage on line {units[True]} and not on line "
            f"{units[False]}. Write all its values one way."
        )
    if True in units:
        rows = [(line, step, _PERCENT.sub("", value)) for line, step, value in rows]
    value_marks = _value_marks([value for _, _, value in rows], decimal_commas)
    step_marks = _step_marks([step for _, step, _ in rows], value_marks)
    values = {}
    for line, step_cell, value_cell in rows:
        try:
            step = _number(step_cell, step_marks, "the step")
            value = _number(value_cell, value_marks, column)
            if not step.is_integer():
                raise ValueError(f"step {step_cell} is not a whole number. Correct that line.")
        except ValueError as error:
            raise InputError(f"{where}, line {line}: {error}") from None
        if not math.isnan(value):
            values[int(step)] = value
    return values
