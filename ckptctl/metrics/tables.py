"""The scalars of a CSV that a trainer logs to: a column for each metric, most cells empty."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise

from ckptctl import csvfile, userfiles
from ckptctl.errors import InputError
from ckptctl.metrics.events import Scalar
from ckptctl.model import File
from ckptctl.storage import Storage

LIMIT = 256 << 20
_STEP = "step"


def scalars(storage: Storage, file: File, order: int) -> Iterator[Scalar]:
    """It has no times. In their place, numbers that rise by line and by the file's `order`."""
    content = userfiles.read_text(storage, file.path, "metrics file", LIMIT)
    table = csvfile.read(content, file.path, lambda cells: _STEP in map(str.lower, cells))
    header = [_STEP if cell.lower() == _STEP else cell for cell in table.header.cells]
    marks = {"," if table.decimal_commas else "."}
    if _STEP not in header:
        return
    latest: dict[str, float] = {}
    for row, following in pairwise(chain(table.rows, [None])):
        assert row is not None
        cells = {name: cell for name, cell in zip(header, row.cells, strict=True) if cell}
        may_be_cut = following is None and not content.endswith(("\n", "\r"))
        numbers = {}
        for name, cell in cells.items():
            try:
                numbers[name] = float(csvfile.number(cell, marks) or cell)
            except ValueError:
                if name == _STEP and not may_be_cut:
                    raise InputError(
                        f"{file.path}, line {row.line}: the step is {cell!r:.40}, not a number. "
                        "Correct or remove that line."
                    ) from None
        if may_be_cut and (name := [*cells][-1]) in numbers:
            with suppress(KeyError):
                if _looks_cut(cells[name], numbers[name], latest[name]):
                    del numbers[name]
        latest |= numbers
        if (step := numbers.pop(_STEP, 0.5)).is_integer() and abs(step) < 1 << 63:
            time = order * 1e9 + row.line
            yield from ((name, int(step), time, value) for name, value in numbers.items())


def _looks_cut(cell: str, value: float, previous: float) -> bool:
    """The trainer prints float32 values in full, and the start of one is seldom another."""
    return cell.endswith(".") or not value or (_is_float32(previous) and not _is_float32(value))


def _is_float32(value: float) -> bool:
    return abs(value) < 3e38 and struct.unpack("f", struct.pack("f", value))[0] == value
