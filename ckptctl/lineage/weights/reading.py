"""Choose the spots of a model and read them.

Where a spot lies depends on its tensor's size alone, and each sample takes the first few of one
sequence. So two samples overlap whatever the names, the sharding and the type.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import TypeVar

from ckptctl import text
from ckptctl.containers.arrays import Array, CannotSample, Whole, wholes
from ckptctl.lineage.weights.samples import BLANK, SPOT, Layout, Sample, Tensor, pack
from ckptctl.storage import Storage

T = TypeVar("T")

# With float64, these come to (512 + 2 * 8 + 8) * 256 B + 8,192 * 8 B = 203 KB.
MOST_MATRICES = 512
NOTHING_TRAINED = "most of its matrices are NaN or constant"
_SPOTS = 96  # shared by the matrices, while that gives each at least one
_MOST_SPOTS = 48  # of one matrix
_EMBEDDING_SPOTS = 8  # of the two largest: a row that no example used shows nothing
_VECTORS = 8
_ADAPTED, _ADAPTER_VALUES = 4, 8192
_LEAST_DISTINCT = 8  # fewer values than this are a mask or a constant
_LARGEST = 1e30
_GOLDEN = (math.sqrt(5) - 1) / 2
_LORA = re.compile(r"(.+)\.lora_A((?:\.\w+)?\.weight)")


@lru_cache(maxsize=256)
def _starts(size: int) -> tuple[int, ...]:
    """However many are taken from the front, they are spread over the tensor."""
    slots = (int(size // SPOT * ((0.2 + n * _GOLDEN) % 1)) for n in range(_MOST_SPOTS))
    return tuple(SPOT * slot for slot in dict.fromkeys(slots))


def _evenly(items: Sequence[T], count: int) -> Sequence[T]:
    return items if len(items) <= count else [items[len(items) * n // count] for n in range(count)]


def _within_budget(matrices: Sequence[Whole]) -> list[Whole]:
    """One of each block and of each matrix outside the blocks, then a second of each, and so on."""
    seen: Counter[str] = Counter()
    rounds: dict[int, list[Whole]] = {}
    for matrix in matrices:
        block = found[0] if (found := re.match(r".*?\d+(?=[./])", matrix.name)) else matrix.name
        rounds.setdefault(seen[block], []).append(matrix)
        seen[block] += 1
    chosen = {matrix.name for matrix in _largest(matrices)}
    for members in rounds.values():
        others = [matrix.name for matrix in members if matrix.name not in chosen]
        chosen.update(_evenly(others, MOST_MATRICES - len(chosen)))
    return [matrix for matrix in matrices if matrix.name in chosen]


def _largest(matrices: Sequence[Whole]) -> list[Whole]:
    return sorted(matrices, key=lambda matrix: -matrix.size)[:2]


def _change(a: Whole, b: Whole, transposed: bool) -> Callable[[int, int], list[float]]:
    """Reads of the product `b @ a`, which nobody stores."""
    rank, inputs = a.shape
    width = b.shape[0] if transposed else inputs

    def read(first: int, count: int) -> list[float]:
        line, start = divmod(first, width)
        if (cut := width - start) < count:
            return read(first, cut) + read(first + cut, count - cut)
        row, rows, column, columns = (
            (start, count, line, 1) if transposed else (line, 1, start, count)
        )
        left = b.read(row * rank, rows * rank)
        right = [a.read(k * inputs + column, columns) for k in range(rank)]
        return [
            sum(left[r * rank + k] * right[k][c] for k in range(rank))
            for r in range(rows)
            for c in range(columns)
        ]

    return read


Source = tuple[Tensor, Callable[[int, int], list[float]]]


def _changes(tensors: dict[str, Whole]) -> Iterator[Source]:
    """What a LoRA adds to a few matrices. Some layers hold their matrix transposed."""
    pairs = [
        (f"{found[1]}.weight", a, b)
        for name, a in tensors.items()
        if (found := _LORA.fullmatch(name))
        and (b := tensors.get(f"{found[1]}.lora_B{found[2]}"))
        and len(a.shape) == len(b.shape) == 2
        and a.shape[0] == b.shape[1]
    ]
    room = _ADAPTER_VALUES
    for name, a, b in _evenly(pairs, _ADAPTED):
        room -= 2 * (SPOT + 5) * a.shape[0]
        shape = b.shape[0], a.shape[1]
        if room >= 0 and min(shape) >= SPOT // 4:
            yield Tensor(name, shape, 1, "change"), _change(a, b, False)
            yield Tensor(name, shape[::-1], 1, "change"), _change(a, b, True)


def _sources(arrays: Iterable[Array]) -> list[Source]:
    found = wholes(array for array in arrays if array.weight is not False)
    tensors = {name: found[name] for name in sorted(found, key=text.natural)}
    matrices: list[Whole] = []
    vectors: list[Whole] = []
    for tensor in (tensor for tensor in tensors.values() if tensor.size >= SPOT):
        (vectors if tensor.size == max(tensor.shape) else matrices).append(tensor)
    if not matrices:
        raise CannotSample(f"it has no matrix of {SPOT} or more floats")
    matrices = _within_budget(matrices)
    share = dict.fromkeys((matrix.name for matrix in matrices), max(_SPOTS // len(matrices), 1))
    for matrix in _largest(matrices):
        share[matrix.name] = max(share[matrix.name], _EMBEDDING_SPOTS)
    return [
        *(
            (Tensor(m.name, m.shape, len(_starts(m.size)[: share[m.name]])), m.read)
            for m in matrices
        ),
        *((Tensor(v.name, v.shape, 1, "vector"), v.read) for v in _evenly(vectors, _VECTORS)),
        *_changes(tensors),
    ]


def _spot(values: Sequence[float]) -> bytes:
    telling = len(values) == SPOT and len({*values}) >= _LEAST_DISTINCT
    return pack(values) if telling and math.hypot(*values) < _LARGEST else BLANK  # NaN fails too


def take(storage: Storage, arrays: Iterable[Array]) -> Sample:
    """Raises CannotSample, and storage's own errors."""
    sources = _sources(arrays)

    def read(source: Source) -> list[bytes]:
        tensor, values = source
        starts = _starts(math.prod(tensor.shape))[: tensor.spots]
        return [_spot(values(start, SPOT)) for start in starts]

    spots = storage.each(read, sources)
    sample = Sample(Layout(tensor for tensor, _ in sources), b"".join(chain(*spots)))
    matrices = sample.layout.matrices
    # What is left beside NaN or zeros is a fixed table, which strangers share.
    if 2 * sum({*spots[n]} != {BLANK} for n in matrices) <= len(matrices):
        raise CannotSample(NOTHING_TRAINED)
    return sample
