"""Where the values of a float tensor lie, whatever the container, and ranged reads of them."""

from __future__ import annotations

import math
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

from ckptctl import text
from ckptctl.containers import tensor_names
from ckptctl.containers.reading import Damage

WIDTHS = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
ROUGH = "rough"  # as a dtype: bytes of unknown type, of which only "may be NaN" can be told
ROUGH_WIDTH = 8  # so that whatever the type, the last two bytes begin a value
MOST_DIMENSIONS = 16
LONGEST_RUN = 1 << 20  # values in one call
_CODES = {"float64": "d", "float32": "f", "float16": "e"}
_GAP, _SPAN = 4 << 10, 256 << 10  # bytes that a read may skip at a time, and cover in all
_FEW, _CLUSTERS = 256, 8
# Infinity and the lowest number, with which masks are filled, in the wider types.
_MASKS = (0x7F80, 0x7F7F, 0x7FF0, 0x7FEF)

T = TypeVar("T")
Shape = tuple[int, ...]
Fetch = Callable[[int, int], bytes]  # the bytes in [start, end), or Damage


class CannotSample(Exception):
    """Why a save's values are out of reach. It follows "cannot be sampled: "."""


class NoFloats(CannotSample):
    """All was read, and none of it is a float tensor. Other saves may hold the model."""

    def __init__(self) -> None:
        super().__init__("it holds no weights in fp16, bf16, fp32 or fp64")


class Array(NamedTuple):
    """A float tensor, or the block of one that a file holds."""

    name: str  # as the save has it, with nested keys joined by "."
    dtype: str  # one of WIDTHS. In a quick look it may be ROUGH
    shape: Shape  # of the whole tensor
    origin: Shape  # where this block begins in it
    extent: Shape  # this block's shape
    weight: bool | None  # True: named like a parameter. False: optimizer or other state
    fetch: Fetch
    offset: int  # of the first value, for `fetch`
    strides: Shape | None = None  # in values. None: row-major and packed
    order: Literal["<", ">"] = "<"
    stored: Fetch | None = None  # where `fetch` may have to reorder the bytes, one that does not
    first_reads: int = 1  # the most that its first kilobyte can take

    @property
    def size(self) -> int:
        """The number of values in this block."""
        return math.prod(self.extent)

    @property
    def width(self) -> int:
        return WIDTHS.get(self.dtype, ROUGH_WIDTH)

    @property
    def label(self) -> str:
        """Its name, fit for a message."""
        return text.printable(self.name[-120:]) or "a tensor"

    def read(self, first: int, count: int) -> list[float]:
        """A run of the block's values in row-major order, cut at its end.

        Raises CannotSample if the file does not have them. Storage's own errors go through.
        """
        try:
            return _decode(self.raw(first, count), self.dtype, self.order)
        except Damage as damage:
            raise CannotSample(f"the file of {self.label} {damage}") from None

    def raw(self, first: int, count: int) -> bytes:
        """The same as bytes, or Damage."""
        count, width = min(count, self.size - first, LONGEST_RUN), self.width
        if first < 0 or count <= 0:
            return b""
        if self.strides is None:
            return self.fetch(self.offset + first * width, self.offset + (first + count) * width)
        return self._gather(range(first, first + count), self.strides, width)

    def _gather(self, run: range, strides: Shape, width: int) -> bytes:
        """Only the view's own values: what lies between them may be anything."""
        places = [
            self.offset + width * sum(map(int.__mul__, _position(at, self.extent), strides))
            for at in run
        ]
        found: dict[int, bytes] = {}
        for group in _neighbours(sorted({*places})):
            raw = self.fetch(group[0], group[-1] + width)
            found |= {at: raw[at - group[0] : at - group[0] + width] for at in group}
        return b"".join(found[at] for at in places)

    def as_stored(self) -> Array:
        """The same values in the file's order, in which a transposed one takes one read."""
        if self.strides is None:
            return self._replace(fetch=self.stored) if self.stored else self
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


def plain(name: str, dtype: str, shape: Shape, fetch: Fetch, offset: int) -> Array:
    """A tensor that is stored in one piece."""
    weight = tensor_names.weight(name)
    return Array(name, dtype, shape, (0,) * len(shape), shape, weight, fetch, offset)


def rough(name: str, size: int, fetch: Fetch, offset: int = 0) -> Array:
    """So many bytes of a tensor whose type and shape would take too long to look up."""
    return plain(name, ROUGH, (size // ROUGH_WIDTH,), fetch, offset)


def few(items: Sequence[T]) -> Sequence[T]:
    """Runs of neighbours from all over, since a fixed stride could miss one kind in every layer."""
    if len(items) <= _FEW:
        return items
    run = _FEW // _CLUSTERS
    starts = (n * (len(items) - run) // (_CLUSTERS - 1) for n in range(_CLUSTERS))
    return [item for start in starts for item in items[start : start + run]]


def ends_first(count: int) -> Iterator[int]:
    """Each position below `count`: the first, the last, and then ever finer ones between."""
    yield from (0, count - 1)[:count]
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += (low, middle), (middle, high)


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
        # In every float type a NaN begins as one of float16 does, and no sane number does.
        tops = [top & 0x7FFF for top in struct.unpack_from(f"<{len(raw) // 2}H", raw)[3::4]]
        return [math.nan if top > 0x7C00 and top not in _MASKS else 0.0 for top in tops]
    if dtype == "bfloat16":  # the upper half of a float32
        wide, high = bytearray(2 * len(raw)), 2 if order == "<" else 0
        wide[high::4], wide[high + 1 :: 4] = raw[::2], raw[1::2]
        raw, dtype = bytes(wide), "float32"
    return [*struct.unpack(f"{order}{len(raw) // WIDTHS[dtype]}{_CODES[dtype]}", raw)]
