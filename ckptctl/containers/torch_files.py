"""What a file of `torch.save` holds, from its pickle: a zip, or the format before PyTorch 1.6."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptctl import text
from ckptctl.containers import pickles, zips
from ckptctl.containers.opcodes import BROKEN, RanOut
from ckptctl.containers.pickles import Call, Tensor
from ckptctl.containers.reading import Damage, Reader, Source, TooLarge, too_large
from ckptctl.model import File
from ckptctl.storage import Storage

PICKLE_LIMIT = 64_000_000
OLD_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"  # the first pickle of the old format is this number
_FIRST_READ = 256 << 10
_GLANCE = 1024
_SMALL_MEMBER = 1 << 16
_CODES = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i", "int16": "h"}
_CODES["uint8"] = "B"
_WIDTHS = {dtype: struct.calcsize(code) for dtype, code in _CODES.items()}
_WIDTHS |= {"bfloat16": 2, "int8": 1, "bool": 1, "complex64": 8, "complex128": 16}
_NUMPY_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i"}


@dataclass(frozen=True)
class TorchFile:
    value: object  # as `pickles.walk` gives it
    _reader: Reader
    members: Mapping[str, zips.Member]  # by the key of the numbers that each holds
    starts: Mapping[str, int]  # the same for the old format
    big_endian: bool = False

    def scalar(self, node: object) -> float | None:
        """The value of a number, a NumPy scalar or a tensor of one element."""
        if isinstance(node, int | float) and not isinstance(node, bool):
            return node if isinstance(node, float) or abs(node) < 1 << 63 else None
        if not isinstance(node, Tensor):
            return _numpy_scalar(node)
        if math.prod(node.shape) != 1 or node.dtype not in (*_CODES, "bfloat16"):
            return None
        width = _WIDTHS[node.dtype]
        at, member = node.offset * width, self.members.get(node.key)
        if node.key in self.starts:
            at += self.starts[node.key]
            raw = self._reader.read(at, at + width)
        elif member and max(member.size, member.packed) <= _SMALL_MEMBER:
            raw = b"".join(zips.content(self._reader, member))[at : at + width]
        else:
            return None
        if node.dtype == "bfloat16":
            return _unpack("f", b"\0\0" + raw)
        return _unpack(_CODES[node.dtype], raw)

    def flag(self, node: object) -> bool:
        """Whether it is True, or a boolean tensor of one element that is."""
        if isinstance(node, Tensor) and node.dtype == "bool":
            return bool(self.scalar(replace(node, dtype="uint8")))
        return node is True

    def checksum(self, tensor: Tensor) -> int | None:
        """Of the run of numbers that it lies in, from the zip's directory."""
        member = self.members.get(tensor.key)
        return member.crc if member else None


def first_items(storage: Storage, file: File) -> dict[str, object] | None:
    """The plain items with which a saved dict begins, from one small read, even of a cut file.

    None if the file does not begin as `torch.save` does.
    """
    head = storage.read(file.path, 0, min(file.size, _GLANCE)) if file.size else b""
    if is_old_format(head):
        with suppress(Damage):
            return pickles.first_items(head[_in_a_row(head, 3)[-1].end :])
        return {}
    if not head.startswith(zips.LOCAL):
        return None
    lengths = (int.from_bytes(head[at : at + 2], "little") for at in (26, 28))  # name, extra field
    return pickles.first_items(head[30 + sum(lengths) :])


def is_old_format(head: bytes) -> bool:
    return head.startswith(b"\x80") and OLD_MAGIC in head[:17]  # protocol 4 has a frame first


def read(storage: Source, file: File) -> TorchFile:
    """Raises `TooLarge` for a file that may well be whole, and else `Damage`."""
    if not file.size:
        raise Damage("is empty")
    reader = Reader(storage, file.path, file.size, ahead=_FIRST_READ // 4)
    head = reader.read(0, min(file.size, 32))
    if is_old_format(head):
        return _read_old(reader)
    if not head.startswith(zips.LOCAL):
        raise Damage("is corrupt: it is not what torch.save writes")
    # A reader of its own, so that the start of the file is still at hand for the pickle.
    members = zips.members(Reader(storage, file.path, file.size), 0, file.size)
    named = {m.name.partition(b"/")[2].decode(errors="replace"): m for m in members}
    if not (pickled := named.get("data.pkl")):
        raise Damage("is corrupt: it is not what torch.save writes")
    if pickled.size > PICKLE_LIMIT:
        raise TooLarge(f"has a pickle that {too_large(pickled.size, PICKLE_LIMIT)}")
    if not zips.has_checksums(members):
        named = {name: member._replace(crc=None) for name, member in named.items()}
    value = pickles.walk(b"".join(zips.content(reader, named["data.pkl"])))
    data = {name[5:]: member for name, member in named.items() if name.startswith("data/")}
    order = named.get("byteorder")
    return TorchFile(value, reader, data, {}, order is not None and order.size == len("big"))


def _in_a_row(raw: bytes, count: int) -> list[pickles.Walk]:
    """The last two of so many pickles."""
    walks = [pickles.Walk(raw)]
    for _ in range(count - 1):
        walks = [walks[-1], pickles.Walk(raw, walks[-1].end)]
    return walks


def _read_old(reader: Reader) -> TorchFile:
    """Five pickles, then each run of numbers after its length. That gives the file's size."""
    size = _FIRST_READ
    while True:
        raw = reader.read(0, min(size, reader.end))
        try:
            main, keys = _in_a_row(raw, 5)
            break
        except RanOut:
            if size >= reader.end:
                raise
            if size >= PICKLE_LIMIT:
                limit = text.size(PICKLE_LIMIT)
                raise TooLarge(f"has a pickle past the limit of {limit}") from None
        size = min(size * 16, PICKLE_LIMIT)
    if not isinstance(keys.value, list):
        raise Damage(BROKEN)
    at, starts = keys.end, {}
    for key in keys.value:
        stored = main.stored.get(key) if isinstance(key, str) else None
        if stored is None or stored.dtype not in _WIDTHS:
            break  # nothing after it can be placed
        starts[key] = at + 8
        at += 8 + stored.count * _WIDTHS[stored.dtype]
    if at > reader.end:
        raise Damage("is truncated")
    return TorchFile(main.value, reader, {}, starts)


def _numpy_scalar(node: object) -> float | None:
    match node:
        case Call(name, (Call("numpy.dtype", (str(kind), *_)), raw)) if name.endswith(".scalar"):
            if isinstance(raw, Call) and raw.args and isinstance(raw.args[0], str):
                raw = raw.args[0][:16].encode("latin-1", "replace")  # protocol 2 has no bytes
            if kind in _NUMPY_CODES and isinstance(raw, bytes):
                return _unpack(_NUMPY_CODES[kind], raw)
    return None


def _unpack(code: str, raw: bytes) -> float | None:
    return struct.unpack(f"<{code}", raw)[0] if len(raw) == struct.calcsize(code) else None
