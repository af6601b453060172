"""One whole number from an HDF5 file, by its path. Only the layout that h5py writes by default."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence

from ckptctl.containers.hdf5 import SIGNATURE
from ckptctl.containers.reading import Damage, Reader, TooLarge

READ_LIMIT = 20_000  # structures: enough for groups of about 10,000 members
_ROOT_HEADER = 64  # where a version 0 superblock has the address of the root group's header
_SPACE, _TYPE, _LAYOUT, _CONTINUED, _GROUP = 0x01, 0x03, 0x08, 0x10, 0x11
_NAME = 64


def integer(reader: Reader, start: int, path: Sequence[re.Pattern[bytes]]) -> int | None:
    """The first integer scalar at a path that fits, in the HDF5 file that begins at `start`."""
    try:
        file = _File(reader, start)
        if file.unpack("QB4xBB", 0) != (int.from_bytes(SIGNATURE, "little"), 0, 8, 8):
            return None
        return file.find(file.address(_ROOT_HEADER), path)
    except Damage:
        return None


class _File:
    def __init__(self, reader: Reader, start: int) -> None:
        self._reader, self._start, self._left = reader, start, READ_LIMIT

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
