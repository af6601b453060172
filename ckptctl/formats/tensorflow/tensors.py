"""Every tensor's bytes against the checksum in the index, streamed in bounded memory."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from google_crc32c import extend

from ckptctl import text
from ckptctl.formats.base import Part
from ckptctl.formats.tensorflow import bundle
from ckptctl.formats.tensorflow.table import Damaged, TooLarge, mask, varint
from ckptctl.model import Depth, Problem, Save
from ckptctl.storage import Storage

PART_BYTES = 256 << 20
LOCAL_READ = 1 << 20  # stays in the CPU's cache, and is enough for the CRC to release the GIL
REMOTE_READ = 16 << 20

_READ_AHEAD = 1 << 16  # on a local disk, for small tensors
_STRING, _VARIANT = 7, 21
_LONGEST_VARINT = 10


class _Tensor(NamedTuple):
    offset: int
    size: int
    crc: int
    dtype: int
    elements: int  # counted for strings and variants only
    key: bytes


class _Span(NamedTuple):
    """Neighbouring tensors of one shard."""

    path: str
    order: Literal["<", ">"]  # the writer's byte order
    tensors: tuple[_Tensor, ...]


class _Mismatch(Exception):
    """A tensor's lengths do not fit its size."""


class _Short(Exception):
    """The shard ends early."""


def data_parts(storage: Storage, save: Save) -> list[Part]:
    """No part when the index is too large to check; one that fails when it is damaged."""
    try:
        return [
            Part(f"{span.path.rpartition('.')[2]}@{span.tensors[0].offset}", _length(span), span)
            for span in _spans(storage, save)
        ]
    except Damaged as error:
        return [Part("index", 0, bundle.index_problem(save, error, Depth.data))]
    except TooLarge:
        return []


def _length(span: _Span) -> int:
    return span.tensors[-1].offset + span.tensors[-1].size - span.tensors[0].offset


def _spans(storage: Storage, save: Save) -> Iterator[_Span]:
    header, entries = bundle.read_index(storage, save)
    order: Literal["<", ">"] = ">" if header.endianness else "<"
    shards: dict[int, list[_Tensor]] = {}
    for key, entry in entries:
        if entry.size and not entry.slices:
            counted = entry.dtype in (_STRING, _VARIANT)
            elements = _elements(key, entry.shape, entry.size) if counted else 0
            tensor = _Tensor(entry.offset, entry.size, entry.crc32c, entry.dtype, elements, key)
            shards.setdefault(entry.shard_id, []).append(tensor)
    for shard, tensors in sorted(shards.items()):
        path = bundle.shard_path(save, shard, header.num_shards)
        group: list[_Tensor] = []
        for tensor in sorted(tensors):
            if group and tensor.offset < group[-1].offset + group[-1].size:
                if tensor[:-1] == group[-1][:-1]:  # the same bytes under a second name
                    continue
                raise Damaged(f"is corrupt: {bundle.describe(tensor.key)} overlaps another")
            if group and tensor.offset + tensor.size - group[0].offset > PART_BYTES:
                yield _Span(path, order, tuple(group))
                group = []
            group.append(tensor)
        yield _Span(path, order, tuple(group))


def _elements(key: bytes, shape: bytes, size: int) -> int:
    try:
        sizes = [d.size for d in bundle.messages().Shape.FromString(shape).dimensions]
    except bundle.decode_error():
        sizes = [-1]
    count = 0 if 0 in sizes else 1
    for length in sizes:
        count *= length
        if not 0 <= count <= size:  # each element takes a byte at least
            raise Damaged(f"is corrupt: the shape of {bundle.describe(key)} is not valid")
    return count


def check_part(
    storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
) -> Problem | None:
    """For a whole part, the numbers given to `progress` add up to `part.bytes`."""
    if isinstance(part.spec, Problem):
        return part.spec
    span: _Span = part.spec
    stream = _Stream(storage, span.path, span.tensors[0].offset, part.bytes, progress)
    for tensor in span.tensors:
        try:
            if _matches(stream, tensor, span.order):
                continue
            fault = f"is corrupt: {bundle.describe(tensor.key)} fails its checksum"
        except _Short:
            fault = f"is truncated inside {bundle.describe(tensor.key)}"
        return Problem(f"{text.name(span.path)} {fault}", Depth.data)
    return None


def _matches(stream: _Stream, tensor: _Tensor, order: str) -> bool:
    stream.position, stream.stop = tensor.offset, tensor.offset + tensor.size
    crc = 0
    try:
        # Lengths are stored as varints, and enter the checksum at a fixed width.
        if tensor.dtype == _STRING:
            for lengths in stream.varints(tensor.elements):
                crc = extend(crc, _string_lengths(lengths, order))
        elif tensor.dtype == _VARIANT:
            for _ in range(tensor.elements):
                [[length]] = stream.varints(1)
                crc = stream.checksum(extend(crc, struct.pack(f"{order}Q", length)), length + 4)
        return mask(stream.checksum(crc, stream.stop - stream.position)) == tensor.crc
    except (_Mismatch, struct.error):
        return False


def _string_lengths(lengths: list[int], order: str) -> bytes:
    if max(lengths) < 1 << 32:
        return struct.pack(f"{order}{len(lengths)}I", *lengths)
    return struct.pack(order + "".join(["Q" if n >> 32 else "I" for n in lengths]), *lengths)


class _Stream:
    """Reads forward through a range of a shard, one buffer at a time."""

    def __init__(
        self, storage: Storage, path: str, start: int, size: int, progress: Callable[[int], None]
    ) -> None:
        self._storage, self._path, self._progress = storage, path, progress
        self._buffer, self._start, self._end = b"", start, start + size
        self._least = REMOTE_READ if storage.remote else _READ_AHEAD
        self._most = REMOTE_READ if storage.remote else LOCAL_READ
        self.position = start
        self.stop = start  # the end of the current tensor

    def _peek(self, wanted: int) -> bytes:
        """From one to `wanted` bytes. A slice that is the whole buffer is not a copy."""
        done = self._start + len(self._buffer)
        if self.position >= done:
            size = min(max(wanted, self._least), self._most, self._end - self.position)
            self._buffer = b""  # so that two are never held
            self._buffer = self._storage.read(self._path, self.position, self.position + size)
            self._start = self.position
            if not self._buffer:
                raise _Short
            self._progress(self._start + len(self._buffer) - done)
        skip = self.position - self._start
        return self._buffer[skip : skip + wanted]

    def checksum(self, crc: int, size: int) -> int:
        end = self.position + size
        if end > self.stop:
            raise _Mismatch
        while self.position < end:
            chunk = self._peek(end - self.position)
            crc = extend(crc, chunk)
            self.position += len(chunk)
        return crc

    def varints(self, count: int) -> Iterator[list[int]]:
        """`count` values, in batches."""
        pending = b""  # the start of one that a batch's end divided
        while count:
            if self.position >= self.stop or len(pending) >= _LONGEST_VARINT:
                raise _Mismatch
            # Each has one byte at least, so this takes nothing that follows them.
            fresh = self._peek(min(count, _READ_AHEAD, self.stop - self.position))
            self.position += len(fresh)
            data, position, values = pending + fresh, 0, []
            if data.isascii():
                position, values = len(data), list(data)
            try:
                while position < len(data):
                    value, position = varint(data, position)
                    values.append(value)
            except IndexError:
                pass
            pending = data[position:]
            count -= len(values)
            if values:
                yield values
