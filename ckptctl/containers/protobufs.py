"""A binary protocol buffer against the lengths of its outermost fields."""

from __future__ import annotations

from ckptctl.containers.reading import Damage, Reader
from ckptctl.model import File
from ckptctl.storage import Storage

FIELD_LIMIT = 10_000  # later ones are not looked at
_NUMBER, _BYTES = 0, 2
_WIDTHS = {1: 8, 5: 4}
_BROKEN = "is truncated or corrupt: its fields do not end where it does"


def check(storage: Storage, file: File) -> None:
    reader, at = Reader(storage, file.path, file.size, ahead=16 << 10), 0
    for _ in range(FIELD_LIMIT):
        if at == file.size:
            return
        tag, at = _varint(reader, at)
        if tag >> 3 == 0 or tag & 7 not in (_NUMBER, _BYTES, *_WIDTHS):
            raise Damage(_BROKEN)
        length, at = (_WIDTHS[tag & 7], at) if tag & 7 in _WIDTHS else _varint(reader, at)
        at += 0 if tag & 7 == _NUMBER else length
        if at > file.size:
            raise Damage(_BROKEN)


def _varint(reader: Reader, at: int) -> tuple[int, int]:
    value = 0
    for n, byte in enumerate(reader.read(at, min(at + 10, reader.end))):
        value |= (byte & 0x7F) << 7 * n
        if byte < 0x80:
            return value, at + n + 1
    raise Damage(_BROKEN)
