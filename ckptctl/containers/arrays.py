"""Where the values of a float tensor lie, whatever the container, and ranged reads of them."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from ckptctl.containers.reading import Damage

WIDTHS = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
ROUGH = "rough"  # as a dtype: bytes of unknown type, of which only "may be NaN" can be told
MOST_DIMENSIONS = 16
LONGEST_RUN = 1 << 20  # values in one call
_CODES = {"float64": "d", "float32": "f", "float16": "e"}
_GAP, _SPAN = 4 << 10, 256 << 10  # bytes that a read may skip at a time, and cover in all

Shape = tuple[int, ...]


class CannotSample(Exception):
    """Why a save's values are out of reach. It follows "cannot be sampled: "."""


class Array(NamedTuple):
    """A float tensor, or the block of one that a file holds."""

    name: str  # as the save has it, with nested keys joined by "."
    dtype: str  # one of WIDTHS
    shape: Shape  # of the whole tensor
    origin: Shape  # where this block begins in it
    extent: Shape  # this block's shape
    weight: bool | None  # True: named like a parameter. False: optimizer or other state
    fetch: Callable[[int, int], bytes]  # the bytes in [start, end)
    offset: int  # of the first value, for `fetch`
    strides: Shape | None = None  # in values. None: row-major and packed
    order: Literal["<", ">"] = "<"

    @property
    def size(self) -> int:
        """The number of values in this block."""
        return math.prod(self.extent)

    def read(self, first: int, count: int) -> list[float]:
        """A run of the block's values in row-major order, cut at its end.

        Raises CannotSample if the file does not have them. Storage's own errors go through.
        """
        count = min(count, self.size - first, LONGEST_RUN)
        if first < 0 or count <= 0:
            return []
        width = WIDTHS.get(self.dtype, 8)
        try:
            if self.strides is None:
                start = self.offset + first * width
                raw = self.fetch(start, start + count * width)
            else:
                raw = self._gather(range(first, first + count), self.strides, width)
        except Damage as damage:
            raise CannotSample(f"a file of it {damage}") from None
        return _decode(raw, self.dtype, self.order)

    def _gather(self, run: range, strides: Shape, width: int) -> bytes:
        """Only the view's own values: what lies between them may be anything."""
        places = [
            self.offset + width * sum(map(int.__mul__, _position(at, self.extent), strides))
            for at in run
        ]
        found = {}
        for group in _neighbours(sorted({*places})):
            raw = self.fetch(group[0], group[-1] + width)
            found |= {at: raw[at - group[0] : at - group[0] + width] for at in group}
        return b"".join(found[at] for at in places)

    def as_stored(self) -> Array:
        """The same values in the file's order, in which a transposed one takes one read."""
        if self.strides is None:
            return self
        pairs = sorted(zip(self.strides, self.extent, strict=True), reverse=True)
        extent = tuple(length if stride else 1 for stride, length in pairs)
        strides = unless_packed(tuple(stride for stride, _ in pairs), extent)
        return self._replace(extent=extent, strides=strides)


class Whole(NamedTuple):
    """One tensor, from however many blocks."""

    name: str
    dtype: str
    shape: Shape
    weight: bool | None
    blocks: Sequence[Array]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, first: int, count: int) -> list[float]:
        """As `Array.read`. The same values however the tensor was split."""
        found: list[float] = []
        end = min(first + min(count, LONGEST_RUN), self.size)
        while 0 <= (at := first + len(found)) < end:
            position = _position(at, self.shape)
            for block in self.blocks:
                inside = [p - o for p, o in zip(position, block.origin, strict=True)]
                if all(0 <= p < length for p, length in zip(inside, block.extent, strict=True)):
                    break
            else:
                raise CannotSample("a part of a tensor is in none of its files")
            start, run = 0, 1
            for p, length in zip(inside, block.extent, strict=True):
                start = start * length + p
            # The block's order is the tensor's, up to the innermost dimension that was split.
            for length, full in zip(block.extent[::-1], self.shape[::-1], strict=True):
                run *= length
                if length != full:
                    break
            found += block.read(start, min(run - start % run, end - at))
        return found


def wholes(arrays: Iterable[Array]) -> dict[str, Whole]:
    """Each tensor by name. One that lacks a block, or whose blocks disagree, is left out."""
    named: dict[str, dict[Shape, Array]] = {}
    for array in arrays:
        named.setdefault(array.name, {}).setdefault(array.origin, array)  # replicas count once
    found = {}
    for name, placed in named.items():
        first, *_ = blocks = [*placed.values()]
        agree = all(block.shape == first.shape for block in blocks)
        if agree and sum(block.size for block in blocks) == math.prod(first.shape):
            found[name] = Whole(name, first.dtype, first.shape, first.weight, blocks)
    return found


def as_shape(value: object) -> Shape | None:
    """Numbers from a file as a shape, if they can be one."""
    if not isinstance(value, list | tuple) or len(value) > MOST_DIMENSIONS:
        return None
    return tuple(value) if all(type(n) is int and 0 <= n < 1 << 48 for n in value) else None


def fits(shape: Shape, origin: Shape, extent: Shape) -> bool:
    """Whether the block has values, and lies within the tensor."""
    return len(shape) == len(origin) == len(extent) and all(
        0 < length <= full - start
        for full, start, length in zip(shape, origin, extent, strict=True)
    )


def unless_packed(strides: Shape, extent: Shape) -> Shape | None:
    expected = 1
    for stride, length in zip(strides[::-1], extent[::-1], strict=True):
        if length > 1 and stride != expected:
            return strides
        expected *= length
    return None


def _position(at: int, shape: Shape) -> list[int]:
    position = []
    for length in shape[::-1]:
        at, place = divmod(at, length)
        position.append(place)
    return position[::-1]


def _neighbours(places: Sequence[int]) -> Iterator[list[int]]:
    group = [places[0]]
    for at in places[1:]:
        if at - group[-1] > _GAP or at - group[0] > _SPAN:
            yield group
            group = []
        group.append(at)
    yield group


def _decode(raw: bytes, dtype: str, order: str) -> list[float]:
    if dtype == ROUGH:
        # Eight bytes at a time. In every float type, a NaN begins as one of float16 does.
        tops = struct.unpack(f"<{len(raw) // 2}H", raw)[3::4]
        return [math.nan if top & 0x7FFF > 0x7C00 else 0.0 for top in tops]
    if dtype == "bfloat16":  # the upper half of a float32
        wide, high = bytearray(2 * len(raw)), 2 if order == "<" else 0
        wide[high::4], wide[high + 1 :: 4] = raw[::2], raw[1::2]
        raw, dtype = bytes(wide), "float32"
    return [*struct.unpack(f"{order}{len(raw) // WIDTHS[dtype]}{_CODES[dtype]}", raw)]
