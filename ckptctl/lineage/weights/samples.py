"""A sample of a model's weights: a few short runs of values, or spots, from each matrix."""

from __future__ import annotations

import json
import math
import re
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Literal, NamedTuple

SPOT = 32  # values
SPOT_BYTES = 4 * SPOT  # they are kept as float32, which holds the narrower types exactly
BLANK = bytes(SPOT_BYTES)  # in place of a spot that could tell no model from another

Precision = Literal["float32", "float16", "bfloat16"]
Shape = tuple[int, ...]
Role = tuple[Shape, str, int]


class Tensor(NamedTuple):
    name: str
    shape: Shape
    spots: int
    # `vector`: a bias or a norm's scale, too alike among strangers to show more than a difference.
    # `change`: what an adapter adds to the matrix of this name.
    kind: Literal["matrix", "vector", "change"] = "matrix"


def tail(name: str) -> str:
    """A name without the prefix that wrappers add: from its first number, or its last two words."""
    words = re.split(r"[./]", name)
    numbered = (n for n, word in enumerate(words) if re.search(r"(^|[-_])[0-9]+$", word))
    return ".".join(words[min(next(numbered, len(words)), max(len(words) - 2, 0)) :])


class Layout:
    """Which spots a sample has. The saves of a run share one."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = tuple(tensors)
        self.text = json.dumps(self.tensors)
        self.places: list[range] = []  # of each tensor's spots among the sample's
        self.roles: dict[Role, int] = {}  # what a tensor is in another model of the family
        seen: Counter[tuple[Shape, str]] = Counter()
        self.spots = 0
        for n, tensor in enumerate(self.tensors):
            self.places.append(range(self.spots, self.spots + tensor.spots))
            self.spots += tensor.spots
            if tensor.kind != "change":
                key = tensor.shape, tail(tensor.name)
                self.roles[(*key, seen[key])] = n
                seen[key] += 1
        self.names = {(t.name, t.shape): n for n, t in enumerate(self.tensors)}
        self.matrices, self.vectors, self.changes = (
            [n for n, tensor in enumerate(self.tensors) if tensor.kind == kind]
            for kind in ("matrix", "vector", "change")
        )
        # For want of names, a matrix is the first, second or third of its shape.
        self.unnamed: dict[Role, int] = {}
        shapes: Counter[Shape] = Counter()
        for n in self.matrices:
            shape = self.tensors[n].shape
            self.unnamed[shape, "", shapes[shape]] = n
            shapes[shape] += 1


class Sample:
    def __init__(self, layout: Layout, raw: bytes) -> None:
        self.layout, self.raw = layout, raw

    def spots(self, tensor: int) -> list[bytes]:
        raw = self.raw
        return [raw[n * SPOT_BYTES : (n + 1) * SPOT_BYTES] for n in self.layout.places[tensor]]

    def matrix_spots(self) -> list[bytes]:
        """The matrices come first."""
        raw, end = self.raw, self.layout.places[self.layout.matrices[-1]].stop * SPOT_BYTES
        return [raw[at : at + SPOT_BYTES] for at in range(0, end, SPOT_BYTES)]

    def head(self, tensor: int) -> bytes:
        """Its first spot, which every sample of that tensor has."""
        start = self.layout.places[tensor].start * SPOT_BYTES
        return self.raw[start : start + SPOT_BYTES]

    def heads(self) -> frozenset[bytes]:
        return frozenset(map(self.head, self.layout.matrices)) - {BLANK}

    @cached_property
    def precision(self) -> Precision:
        """The narrowest type that holds its matrices. Vectors are often kept wider."""
        raw = b"".join(map(self.head, self.layout.matrices))
        if rounded(raw, "bfloat16") == raw:
            return "bfloat16"
        return "float16" if rounded(raw, "float16") == raw else "float32"

    def cast(self, precision: Precision) -> Sample:
        return self if precision == "float32" else Sample(self.layout, rounded(self.raw, precision))


def pack(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def unpack(raw: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(raw) // 4}f", raw)


@cache
def _in_each_word(word: int, count: int) -> int:
    return int.from_bytes(word.to_bytes(4, "little") * count, "little")


def rounded(raw: bytes, precision: Precision) -> bytes:
    """To the nearest value of that type, and to even in a tie, as torch and TensorFlow cast."""
    count = len(raw) // 4
    if precision == "bfloat16":
        # All the values at once, as one integer. They are finite, so none carries into the next.
        bits = int.from_bytes(raw, "little")
        bits += _in_each_word(0x7FFF, count) + (bits >> 16 & _in_each_word(1, count))
        return (bits & _in_each_word(0xFFFF0000, count)).to_bytes(len(raw), "little")
    if precision == "float32":
        return raw
    values, form = unpack(raw), f"<{count}e"
    try:
        return pack(struct.unpack(form, struct.pack(form, *values)))
    except OverflowError:
        return rounded(pack([v if abs(v) < 65520 else 0.0 for v in values]), precision)


def cosine(a: Sequence[float], b: Sequence[float]) -> float:
    return angle(math.hypot(*a), math.hypot(*b), math.dist(a, b))


def angle(a: float, b: float, opposite: float) -> float:
    """The cosine between two sides of a triangle. `math.dist` is far quicker than a dot product."""
    return (a * a + b * b - opposite * opposite) / (2 * a * b) if a and b else 0.0
