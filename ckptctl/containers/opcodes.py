"""A pickle's opcodes, and its strings and numbers in order. Nothing is imported, built or called.

`values` keeps no stack, so it suits the pickles that are too large for `pickles.walk`.
"""

from __future__ import annotations

import io
import pickletools
import struct
from collections.abc import Iterator
from typing import Any

from ckptctl.containers.reading import Damage

OTHER = object()  # stands for anything that is not a string, a number or None
BROKEN = "is truncated or corrupt: its pickle does not parse"
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
GETS = {"BINGET", "LONG_BINGET", "GET"}
PUTS = {"BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"}

_LITERALS = {"SHORT_BINUNICODE", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1"}
_BY_CODE = {ord(op.code): (op.name, op.arg and op.arg.name, op.arg) for op in pickletools.opcodes}
_UINT4 = struct.Struct("<I").unpack_from


class RanOut(Damage):
    """The bytes ended before the pickle did."""


def decode(raw: bytes, at: int = 0) -> Iterator[tuple[str, Any]]:
    """Each opcode's name and argument. That of STOP is where the pickle ends.

    The common ones are read here, since `pickletools.genops` takes twice as long.
    """
    stream = io.BytesIO(raw)
    try:
        while True:
            name, kind, descriptor = _BY_CODE[raw[at]]
            at += 1
            if kind is None:
                if name == "STOP":
                    break
                yield name, None
            elif kind == "uint1":
                yield name, raw[at]
                at += 1
            elif kind == "uint4":
                yield name, _UINT4(raw, at)[0]
                at += 4
            elif kind in ("unicodestring1", "unicodestring4"):
                short = kind == "unicodestring1"
                start = at + (1 if short else 4)
                at = start + (raw[at] if short else _UINT4(raw, at)[0])
                if at > len(raw):
                    raise RanOut(BROKEN)
                yield name, raw[start:at].decode("utf-8", "surrogatepass")
            else:
                stream.seek(at)
                yield name, descriptor.reader(stream)  # type: ignore[union-attr]
                at = stream.tell()
    except (IndexError, struct.error):
        raise RanOut(BROKEN) from None
    except (KeyError, ValueError, DeprecationWarning):  # the warning: a bad escape, under -W error
        raise (RanOut if stream.tell() >= len(raw) else Damage)(BROKEN) from None
    yield name, at


def values(raw: bytes) -> Iterator[object]:
    """An attribute shows as its name followed by its value, which is all that callers need."""
    if not raw.startswith(b"\x80"):
        raise Damage("is corrupt: it is not a pickle")
    strings: dict[object, object] = {}  # a repeated string is written as its place in the memo
    memoized = 0
    last: object = OTHER
    for name, argument in decode(raw):
        if name in PUTS:
            if isinstance(last, str) and name != "PUT":
                strings[memoized if argument is None else argument] = last
                last = OTHER
            memoized += 1
        elif name in GETS:
            last = OTHER
            yield strings.get(argument, OTHER)
        elif name != "FRAME":
            last = argument if name in _LITERALS else CONSTANTS.get(name, OTHER)
            yield last
