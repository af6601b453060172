"""`--where KEY=VALUE`: a condition holds, fails, or cannot be judged."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from ckptctl import units
from ckptctl.errors import InputError
from ckptctl.lineage import values

_FORM = re.compile(r"([^=!~<>]+)(!=|<=|>=|==|[=~<>])(.*)", re.DOTALL)
_ORDER: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}

# What ckptctl itself knows of any run.
RUN_KEYS = ("run.idle", "run.size", "run.owner", "run.format", "run.path")


def _ordered(cell: str) -> Decimal | datetime | None:
    if (number := values.number(values.folded(cell))) is not None:
        return number
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class Condition(NamedTuple):
    given: str
    key: str
    sign: str
    value: str

    def holds(self, cell: str) -> bool | None:
        """None when the cell has a value that cannot be compared with this one."""
        if values.is_empty(cell):
            return False
        if self.key == "run.path" and self.sign != "~":  # two directories can differ in case alone
            return (cell == self.value) == (self.sign == "=")
        if self.sign == "~":
            return values.folded(self.value) in values.folded(cell)
        ours, theirs = _ordered(self.value), _ordered(cell)
        alike = ours is not None and type(ours) is type(theirs)
        if self.sign in _ORDER:
            return _ORDER[self.sign](theirs, ours) if alike else None
        equal = ours == theirs if alike else values.folded(self.value) == values.folded(cell)
        # "1,024" may well be 1024, and "true" may be 1.
        if not alike and (ours is not None or theirs is not None) and self.sign == "!=":
            return None
        return equal == (self.sign == "=")


def parse(given: str) -> Condition:
    form = _FORM.fullmatch(given)
    if form is None or not form[1].strip() or form[3].lstrip()[:1] in ("=", "~", "<", ">"):
        raise InputError(
            f"--where {given!r} must be KEY=VALUE, or use != ~ < > <= >= in place of =. "
            "Quote it, so that the shell leaves < and > alone."
        )
    sign, value = form[2].replace("==", "="), form[3].strip()
    if values.is_empty(value) and (sign != "~" or not value):
        raise InputError(
            f"--where {given!r} has no value to compare with, and empty or nan cells are never "
            "selected. Check the variable that it came from, or select by another key."
        )
    key = values.plain(form[1])
    if key in ("run.idle", "run.size"):
        if sign not in _ORDER:
            example = "run.idle>90d" if key == "run.idle" else "run.size>500GB"
            raise InputError(f"--where {given!r}: {key} takes < or >, as in '{example}'.")
        read = units.seconds if key == "run.idle" else units.size
        value = str(read(value, f"--where {key}"))
    elif key in RUN_KEYS and sign in _ORDER:
        raise InputError(f"--where {given!r}: {key} takes =, != or ~.")
    if sign in _ORDER and _ordered(value) is None:
        raise InputError(f"--where {given!r}: {sign} needs a number (0.5) or a date (2026-07-17).")
    return Condition(given, key, sign, value)
