"""Whole numbers and float tensors in an HDF5 file. Only the layout that h5py writes by default."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Sequence

from ckptctl.containers import arrays
from ckptctl.containers.arrays import Array, Fetch
from ckptctl.containers.hdf5 import SIGNATURE
from ckptctl.containers.reading import Damage, Reader, TooLarge

READ_LIMIT = 20_000  # structures: enough for groups of about 10,000 members
_ROOT_HEADER = 64  # where a version 0 superblock has the address of the root group's header
_SPACE, _TYPE, _LAYOUT, _CONTINUED, _GROUP = 0x01, 0x03, 0x08, 0x10, 0x11
_FLOAT, _OPAQUE = 1, 5
_NAME = 64
_WALK_LIMIT = 500_000
# By a value's bytes, and the bits of its mantissa.
_FLOATS = {(2, 10): "float16", (2, 7): "bfloat16", (4, 23): "float32", (8, 52): "float64"}


def integer(reader: Reader, start: int, path: Sequence[re.Pattern[bytes]]) -> int | None:
    """The first integer scalar at a path that fits, in the HDF5 file that begins at `start`."""
    try:
        file = _File(reader, start, READ_LIMIT)
        return file.find(file.root(), path)
    except Damage:
        return None


def floats(reader: Reader, start: int, fetch: Fetch) -> list[Array]:
    """The float datasets of the HDF5 file that begins at `start`."""
    file = _File(reader, start, _WALK_LIMIT)
    found, pending, seen = [], [("", file.root())], set()
    while pending:
        name, header = pending.pop()
        if header in seen:
            continue
        seen.add(header)
        messages = file.messages(header)
        if _GROUP in messages:
            inner = [(n.decode(errors="replace"), at) for n, at in file.members(messages[_GROUP])]
            pending += [(f"{name[-300:]}/{n}", at) for n, at in sorted(inner, reverse=True)]
        elif place := file.dataset(messages):
            dtype, shape, at = place
            found.append(arrays.plain(name[1:].removesuffix(":0"), dtype, shape, fetch, start + at))
    return found


class _File:
    def __init__(self, reader: Reader, start: int, limit: int) -> None:
        self._reader, self._start, self._left = reader, start, limit

    def root(self) -> int:
        if self.unpack("QB4xBB", 0) != (int.from_bytes(SIGNATURE, "little"), 0, 8, 8):
            raise Damage("is not in the HDF5 layout that h5py writes by default")
        return self.address(_ROOT_HEADER)

    def unpack(self, layout: str, at: int) -> tuple[int, ...]:
        self._left -= 1
        if self._left < 0:  # its structures may form a ring
            raise TooLarge("has groups past the limit")
        at += self._start
        layout = f"<{layout}"
        return struct.unpack(layout, self._reader.read(at, at + struct.calcsize(layout)))

    def address(self, at: int) -> int:
        return self.unpack("Q", at)[0]

    def messages(self, header: int) -> dict[int, int]:
        """Where each kind of message in an object's header has its content."""
        version, size = self.unpack("B7xI", header)
        found, blocks = {}, [(header + 16, size)] if version == 1 else []
        while blocks:
            at, size = blocks.pop()
            end = at + size
            while at + 8 <= end:
                kind, length = self.unpack("HH", at)
                found[kind] = at + 8
                if kind == _CONTINUED:
                    blocks.append((self.address(at + 8), self.address(at + 16)))
                at += 8 + length
        return found

    def members(self, group: int) -> Iterator[tuple[bytes, int]]:
        """Each name with its header. A tree leads to tables of them, and a heap has the names."""
        tree, heap = self.unpack("QQ", group)
        names, nodes = self.address(heap + 24), [tree]
        while nodes:
            node = nodes.pop()
            magic, count = self.unpack("I2xH", node)
            if magic == int.from_bytes(b"TREE", "little"):
                nodes += [self.address(node + 32 + 16 * n) for n in range(count)]
                continue
            for name, header in [self.unpack("QQ", node + 8 + 40 * n) for n in range(count)]:
                at = self._start + names + name
                raw = self._reader.read(at, min(at + _NAME, self._reader.end))
                yield raw.partition(b"\0")[0], header

    def find(self, header: int, path: Sequence[re.Pattern[bytes]]) -> int | None:
        messages = self.messages(header)
        if not path:
            return self._scalar(messages)
        for name, inner in self.members(messages[_GROUP]) if _GROUP in messages else ():
            if path[0].fullmatch(name) and (value := self.find(inner, path[1:])) is not None:
                return value
        return None

    def dataset(self, messages: dict[int, int]) -> tuple[str, tuple[int, ...], int] | None:
        """The type, shape and address of one that holds little-endian floats."""
        if not messages.keys() >= {_SPACE, _TYPE, _LAYOUT}:
            return None
        kind, flags, width = self.unpack("BB2xI", messages[_TYPE])
        if kind & 0xF == _OPAQUE and width == 2:  # Keras marks these as bfloat16 in an attribute
            dtype: str | None = "bfloat16"
        elif kind & 0xF == _FLOAT and not flags & 1:
            dtype = _FLOATS.get((width, self.unpack("15xB", messages[_TYPE])[0]))
        else:
            return None
        version, dimensions = self.unpack("BB", messages[_SPACE])
        shape = arrays.as_shape(self.unpack(f"8x{dimensions}Q", messages[_SPACE]))
        if not dtype or version != 1 or shape is None or not all(shape):
            return None
        version, storage, at, size = self.unpack("BBQQ", messages[_LAYOUT])
        if (version, storage) != (3, 1):
            raise Damage("has chunked or compressed datasets, whose values have no fixed place")
        if size != math.prod(shape) * width or self._start + at + size > self._reader.end:
            raise Damage("is truncated or corrupt: a dataset lies outside it")
        return dtype, shape, at

    def _scalar(self, messages: dict[int, int]) -> int | None:
        if not messages.keys() >= {_SPACE, _TYPE, _LAYOUT}:
            return None
        [dimensions] = self.unpack("xB", messages[_SPACE])
        kind, flags, width = self.unpack("BB2xI", messages[_TYPE])
        version, storage, at = self.unpack("BBQ", messages[_LAYOUT])
        is_integer = kind & 0xF == 0 and not flags & 1 and width in (4, 8)  # little-endian
        if dimensions or not is_integer or (version, storage) != (3, 1):
            return None
        return self.unpack("q" if width == 8 else "i", at)[0]
