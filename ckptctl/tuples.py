"""Callers unpack the tuples that were released, so those cannot grow."""

from __future__ import annotations

from copy import copy
from typing import Self


class Extras:
    """Further fields, read by name alone, as in `os.stat_result`. `_replace` drops them."""

    def plus(self, **extras: object) -> Self:
        vars(new := copy(self)).update(extras)
        return new
