"""The strings and numbers in a pickle, in order. Nothing in it is imported, built or called."""

from __future__ import annotations

import pickletools
from collections.abc import Iterator

from ckptctl.containers.reading import Damage

OTHER = object()  # stands for anything that is not a string, a number or None

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {"SHORT_BINUNICODE", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1"}
_GETS = {"BINGET", "LONG_BINGET"}
_PUTS = {"BINPUT", "LONG_BINPUT"}


def values(raw: bytes) -> Iterator[object]:
    """An attribute shows as its name followed by its value, which is all that callers need."""
    if not raw.startswith(b"\x80"):
        raise Damage("is corrupt: it is not a pickle")
    strings: dict[object, object] = {}  # a repeated string is written as its place in the memo
    memoized = 0
    last: object = OTHER
    try:
        for opcode, argument, _ in pickletools.genops(raw):
            name = opcode.name
            if name == "MEMOIZE" or name in _PUTS:
                if isinstance(last, str):
                    strings[memoized if argument is None else argument] = last
                    last = OTHER
                memoized += 1
            elif name in _GETS:
                last = OTHER
                yield strings.get(argument, OTHER)
            elif name != "FRAME":
                last = argument if name in _LITERALS else _CONSTANTS.get(name, OTHER)
                yield last
    except (ValueError, DeprecationWarning):  # the warning: a bad escape, under -W error
        raise Damage("is truncated or corrupt: its pickle does not parse") from None
