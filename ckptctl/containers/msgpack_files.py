"""Whether a file is one whole MessagePack value. Strings and arrays of bytes are skipped unread."""

from __future__ import annotations

from ckptctl.containers.reading import Damage, TooLarge
from ckptctl.containers.zstd_frames import Read

MOST_VALUES = 2_000_000

# By first byte: the bytes that follow it, and no length among them.
_FIXED = {0xC0: 0, 0xC2: 0, 0xC3: 0, 0xCA: 4, 0xCB: 8}
_FIXED |= {first + n: 1 << n for first in (0xCC, 0xD0) for n in range(4)}
_FIXED |= {0xD4 + n: 1 + (1 << n) for n in range(5)}
# The width of a length, and the bytes between it and the data.
_SIZED = {first + n: (1 << n, first == 0xC7) for first in (0xC4, 0xC7, 0xD9) for n in range(3)}
# The width of a count, and the values for each.
_NESTED = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}
_CUT = "is truncated: its MessagePack data ends early"


def check(read: Read, size: int) -> None:
    at, pending, seen = 0, 1, 0

    def number(width: int) -> int:
        nonlocal at
        at += width
        if at > size:
            raise Damage(_CUT)
        return int.from_bytes(read(at - width, at))

    while pending:
        if (seen := seen + 1) > MOST_VALUES:
            raise TooLarge(f"a MessagePack file of more than {MOST_VALUES:,} values")
        first, pending = number(1), pending - 1
        if 0x80 <= first < 0xA0:
            pending += (first & 15) * (2 if first < 0x90 else 1)
        elif 0xA0 <= first < 0xC0:
            at += first & 31
        elif first in _FIXED:
            at += _FIXED[first]
        elif first in _SIZED:
            length = number(_SIZED[first][0])
            at += length + _SIZED[first][1]
        elif first in _NESTED:
            pending += number(_NESTED[first][0]) * _NESTED[first][1]
        elif first == 0xC1:
            raise Damage("is corrupt: it is not MessagePack data")
        if at + pending > size:
            raise Damage(_CUT)
    if at < size:
        raise Damage("is corrupt: bytes follow the end of its MessagePack data")
