"""Zstandard data: where its frames end, and decompression into a buffer of a known size."""

from __future__ import annotations

from collections.abc import Callable

import cramjam

from ckptctl.containers.reading import Damage

Read = Callable[[int, int], bytes]

_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOCK = 128 << 10
_RAW, _REPEATED, _COMPRESSED = range(3)


def most_decoded(read: Read, start: int, end: int) -> int:
    """The most that these bytes can decode to. Reads only the header of each block."""

    def number(at: int, length: int) -> int:
        if at + length > end:
            raise Damage("is truncated: its compressed data ends early")
        return int.from_bytes(read(at, at + length), "little")

    at, total = start, 0
    while at == start or at < end:
        head = number(at, 5).to_bytes(5, "little")
        if head[:4] != _MAGIC:
            raise Damage("is corrupt: it is not the zstd data that it should be")
        flags = head[4]
        single = flags >> 5 & 1
        at += 5 + (1 - single) + (0, 1, 2, 4)[flags & 3] + (single, 2, 4, 8)[flags >> 6]
        last = 0
        while not last:
            header = number(at, 3)
            last, kind, size = header & 1, header >> 1 & 3, header >> 3
            # No writer leaves an empty block in mid-frame. A hole of zeros looks like many.
            if kind > _COMPRESSED or size > _BLOCK or not (size or last):
                raise Damage("is corrupt: a block of its compressed data is invalid")
            at += 3 + (1 if kind == _REPEATED else size)
            total += _BLOCK if kind == _COMPRESSED else size
        at += flags & 4  # the length of the checksum, if there is one
        number(at, 0)
    return total


def decode(data: bytes, room: int) -> bytearray | None:
    """None if the data is invalid, or needs more room."""
    out = bytearray(room)
    try:
        del out[cramjam.zstd.decompress_into(data, out) :]
    except cramjam.DecompressionError:
        return None
    return out
