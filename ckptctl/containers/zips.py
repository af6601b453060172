"""The zip archives that `torch.save` writes, alone in a file or packed into a shard.

`zipfile` is not used: it reads a directory of any claimed size, and it accepts a cut file that
happens to end in another archive.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers.reading import CHUNK, Damage, Reader, TooLarge, too_large

LOCAL, END = b"PK\x03\x04", b"PK\x05\x06"
_ENTRY = b"PK\x01\x02"
_END = struct.Struct("<4s6xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR, _LOCATOR_SIZE = b"PK\x06\x07", 20
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_TAIL = 16 << 10  # most directories fit, which saves a request
_DIRECTORY_LIMIT = 64 << 20
_WIDE = 0xFFFFFFFF
STORED, _DEFLATED = 0, 8
_BAD_DIRECTORY = "is corrupt: its zip directory does not parse"


class Span(NamedTuple):
    """Where one `torch.save` lies in a file."""

    start: int
    end: int
    certain: bool = True  # false where a job may have stored bytes of its own instead


class Member(NamedTuple):
    start: int  # of its header, in the file
    name: bytes
    method: int
    crc: int | None  # None: not to be compared
    packed: int
    size: int


def members(reader: Reader, start: int, end: int) -> list[Member]:
    """The directory of the archive in [start, end), in file order."""
    count, offset, size = _locate(reader, start, end)
    found, at = _listed(reader.read(offset, offset + size), start)
    if not found or at != size or len(found) != count:
        raise Damage(_BAD_DIRECTORY)
    found.sort()
    # Members that overlap would also let a small file take for ever to check.
    for member, limit in zip(found, [*(m.start for m in found[1:]), offset], strict=True):
        if member.start + _LOCAL.size + len(member.name) + member.packed > limit:
            raise Damage(_BAD_DIRECTORY)
    return found


def outer_members(reader: Reader, start: int, end: int) -> list[Member]:
    """The first and the last few hundred of `members`, in two reads however many there are."""
    _, offset, size = _locate(reader, start, end)
    cut = max(offset, min(end - _TAIL, offset + size))
    last = reader.read(cut, offset + size)
    first = reader.read(offset, min(cut, offset + 2 * _TAIL))
    if offset + len(first) == cut:
        return _listed(first + last, start)[0]
    return _listed(first, start)[0] + _listed(last[max(0, last.find(_ENTRY)) :], start)[0]


def _listed(raw: bytes, start: int) -> tuple[list[Member], int]:
    """The entries with which these bytes of a directory begin, and where they end."""
    found, at, size = [], 0, len(raw)
    with suppress(struct.error):
        while at < size:
            magic, method, crc, packed, plain, n, m, k, header = _CENTRAL.unpack_from(raw, at)
            if magic != _ENTRY or method not in (STORED, _DEFLATED):
                break
            extra = at + _CENTRAL.size + n
            plain, packed, header = _widen(raw[extra : extra + m], (plain, packed, header))
            found.append(Member(start + header, raw[extra - n : extra], method, crc, packed, plain))
            at = extra + m + k
    return found, at


def _locate(reader: Reader, start: int, end: int) -> tuple[int, int, int]:
    """The directory's number of members, place in the file and size."""
    base = max(start, end - _TAIL)
    tail = reader.read(base, end)
    at = tail.rfind(END, 0, max(0, len(tail) - _END.size + len(END)))
    if at < 0:
        raise Damage("is truncated")
    _, count, size, offset, _ = _END.unpack_from(tail, at)
    if at >= _LOCATOR_SIZE + _END64.size and tail.startswith(_LOCATOR, at - _LOCATOR_SIZE):
        at -= _LOCATOR_SIZE + _END64.size
        magic, count, size, offset = _END64.unpack_from(tail, at)
        if magic != b"PK\x06\x06":
            raise Damage(_BAD_DIRECTORY)
    if start + offset + size != base + at:
        raise Damage("is truncated or corrupt: its zip directory is not where it says")
    if size > _DIRECTORY_LIMIT:
        raise TooLarge(f"has a zip directory that {too_large(size, _DIRECTORY_LIMIT)}")
    return count, start + offset, size


def _widen(extra: bytes, values: tuple[int, int, int]) -> Sequence[int]:
    """Sizes and offsets past 4 GiB are in an extra field."""
    if _WIDE not in values:
        return values
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(_WIDE)}Q", extra, at + 4))
    return [next(wide) if value == _WIDE else value for value in values]


def has_checksums(found: Sequence[Member]) -> bool:
    """PyTorch can be told to skip them, and then writes zeros."""
    return any(member.crc for member in found)


def data_start(reader: Reader, member: Member) -> int:
    at = member.start + _LOCAL.size
    magic, n, m = _LOCAL.unpack(reader.read(member.start, at))
    if magic != LOCAL or reader.read(at, at + n) != member.name:
        raise Damage(f"is corrupt: the header of {_label(member)} does not match its zip directory")
    return int(at + n + m)


def leading(head: bytes) -> Iterator[tuple[bytes, int]]:
    """The name of each member in an archive's first bytes, and where its content begins.

    By search, since torch writes no sizes there. Content can look like a header too.
    """
    at = 0
    while 0 <= (at := head.find(LOCAL, at)) <= len(head) - _LOCAL.size:
        _, n, m = _LOCAL.unpack_from(head, at)
        at += _LOCAL.size
        yield head[at : at + n], at + n + m


def _label(member: Member) -> str:
    return text.printable(member.name[-80:].decode(errors="replace"))


def content(
    reader: Reader, member: Member, reached: Callable[[int], None] | None = None
) -> Iterator[bytes]:
    """Stream one member. Its checksum is compared after the last chunk."""
    at = data_start(reader, member)
    inflater = zlib.decompressobj(-15) if member.method == _DEFLATED else None
    crc = size = 0
    for chunk in reader.chunks(at, at + member.packed):
        for plain in _inflate(inflater, chunk) if inflater else (chunk,):
            crc, size = zlib.crc32(plain, crc), size + len(plain)
            if size > member.size:
                raise Damage(f"is corrupt: {_label(member)} is longer than its zip directory says")
            yield plain
        at += len(chunk)
        if reached:
            reached(at)
    if size != member.size or member.crc not in (crc, None):
        raise Damage(f"is corrupt: {_label(member)} fails its CRC")


def _inflate(inflater: zlib._Decompress, chunk: bytes) -> Iterator[bytes]:
    try:
        while not inflater.eof and (plain := inflater.decompress(chunk, CHUNK)):
            yield plain
            chunk = inflater.unconsumed_tail
    except zlib.error:
        raise Damage("is corrupt: its compressed data does not unpack") from None
