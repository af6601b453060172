"""The scalars of a TensorBoard event file, streamed.

A record is its length (8 bytes), a checksum of that, an `Event`, and a checksum of that.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c

from ckptctl.metrics.generated.event_pb2 import Event, Tensor
from ckptctl.model import File
from ckptctl.storage import Storage

Scalar = tuple[str, int, float, float]  # tag, step, wall time, value

CHUNK = 4 << 20
RECORD_LIMIT = 4 << 20  # larger ones hold images or graphs, and are not read
SEARCH_LIMIT = 32 << 20  # bytes of a file that are searched for a record after damage
TAG_LIMIT = 20_000
_LONGEST_TAG = 500
# The profiler's stub, and tables that are named after the file that they were exported from.
_NO_EVENTS = ("-empty", ".csv", ".tsv", ".txt", ".json", ".jsonl")
_HEAD, _FOOT = struct.Struct("<QI"), struct.Struct("<I")
_LENGTH = re.compile(rb"(?=(?!\0\0\0)...\0{5})", re.DOTALL)
_BFLOAT16, _HALF = 14, 19
# By TensorFlow's number for the type: its bytes, and the field that lists such values.
_TYPES = {
    1: (struct.Struct("<f"), "float_val"),
    2: (struct.Struct("<d"), "double_val"),
    3: (struct.Struct("<i"), "int_val"),
    9: (struct.Struct("<q"), "int64_val"),
    _BFLOAT16: (struct.Struct("<H"), "half_val"),
    _HALF: (struct.Struct("<H"), "half_val"),
}


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.startswith(".") and not name.lower().endswith(_NO_EVENTS)


def checksum(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class EventReader:
    """Iterate over it once. A cut tail is no damage: the job may be writing it."""

    def __init__(self, storage: Storage, file: File) -> None:
        self._storage, self._file = storage, file
        self.started: float | None = None  # the time of its first event, of any kind
        self.damaged = 0  # places at which a checksum failed. What follows them is still read
        self.too_many_tags = False
        self._searched = 0

    def __iter__(self) -> Iterator[Scalar]:
        tags: dict[bytes, str] = {}  # empty for one that holds no scalars
        parse = Event.FromString
        for record in self._records():
            try:
                event = parse(record)
            except DecodeError:
                self.damaged += 1
                continue
            if not math.isfinite(time := event.wall_time):
                continue
            if self.started is None:
                self.started = time
            # For speed: iterating a field ends in an exception, and `WhichOneof` looks up names.
            for value in event.summary.value[:]:
                number: float | None = value.simple_value
                kind = "simple_value" if number else value.WhichOneof("kind")
                if kind is None:
                    continue
                if (tag := tags.get(raw := value.tag)) is None:
                    if len(tags) == TAG_LIMIT or len(raw) > _LONGEST_TAG:
                        self.too_many_tags = True
                        continue
                    is_scalar = value.metadata.plugin.name in (b"", b"scalars")
                    tag = tags[raw] = raw.decode(errors="replace") if is_scalar else ""
                if kind == "tensor":
                    number = _number(value.tensor)
                if tag and number is not None:
                    yield tag, event.step, time, number

    def _read(self, start: int, size: int) -> bytes:
        end = min(start + size, self._file.size)
        return self._storage.read(self._file.path, start, end) if start < end else b""

    def _records(self) -> Iterator[bytes]:
        heads: dict[int, int] = {}  # few lengths occur, so their checksums are remembered
        base, at, held = 0, 0, b""  # `held` begins at `base` in the file, and `at` is in `held`
        while True:
            if at + 12 > len(held):
                # After a large record, others are likely.
                size = CHUNK if at <= len(held) else 64 << 10
                base, at, held = base + at, 0, self._read(base + at, size)
                if len(held) < 12:
                    return
            length, crc = _HEAD.unpack_from(held, at)
            if heads.get(length) != crc:
                if checksum(held[at : at + 8]) != crc:
                    if (found := self._search(base + at, held[at : at + (64 << 10)])) is None:
                        return
                    at = found - base
                    continue
                if length < 4096:
                    heads[length] = crc
            end = at + 12 + length
            if length <= RECORD_LIMIT:
                if end + 4 > len(held):
                    held = held[at:] + self._read(base + len(held), max(CHUNK, length + 16))
                    base, end, at = base + at, end - at, 0
                if end + 4 > len(held):
                    return
                if checksum(record := held[at + 12 : end]) == _FOOT.unpack_from(held, end)[0]:
                    yield record
                else:
                    self.damaged += 1
            at = end + 4

    def _search(self, start: int, held: bytes) -> int | None:
        """Where the next record begins. Zeros to the end are a cut tail, as a crash leaves it."""
        zeros = True
        while len(held) >= 12 and self._searched < SEARCH_LIMIT:
            if held.count(0) < len(held):
                zeros = False
                for at in (match.start() for match in _LENGTH.finditer(held, 0, len(held) - 4)):
                    if checksum(held[at : at + 8]) == _FOOT.unpack_from(held, at + 8)[0]:
                        self.damaged += 1
                        self._searched += max(at, 4096)
                        return start + at
            self._searched += len(held)
            start += len(held) - 11
            held = self._read(start, 1 << 20)
        self.damaged += not zeros or self._searched >= SEARCH_LIMIT
        return None


def _number(tensor: Tensor) -> float | None:
    if (dtype := tensor.dtype) not in _TYPES:
        return None
    if (dimensions := tensor.shape.dimensions) and any(d.size != 1 for d in dimensions):
        return None
    layout, field = _TYPES[dtype]
    content = tensor.content
    values = layout.unpack(content) if len(content) == layout.size else getattr(tensor, field)
    if len(values) != 1:
        return None
    if dtype not in (_BFLOAT16, _HALF):
        return float(values[0])
    bits = (values[0] & 0xFFFF).to_bytes(2, "little")
    code, raw = ("<e", bits) if dtype == _HALF else ("<f", b"\0\0" + bits)
    return float(struct.unpack(code, raw)[0])
