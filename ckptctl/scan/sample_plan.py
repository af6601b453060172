"""Which of a checkpoint's tensors to sample, and where in them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from ckptctl.containers import tensor_names
from ckptctl.containers.arrays import ROUGH, Array, ends_first

_WINDOW, _WINDOWS = 1024, 17  # bytes in one, and how many cover a tensor
_NUMBERS = re.compile(r"[0-9]{1,9}")
_TUNED = re.compile(r"lora|adapter|prompt|prefix|classifier|head|score", re.IGNORECASE)


class Window(NamedTuple):
    """A run of values that lie together in a file."""

    array: Array
    first: int
    length: int

    def read(self) -> list[float]:
        return self.array.read(self.first, self.length)


def may_be_weight(array: Array) -> bool:
    """One number with no telling name is more likely a loss."""
    return bool(array.weight) or (array.weight is None and array.size > 1)


def is_matrix(array: Array) -> bool:
    return len(array.shape) > 1 or array.dtype == ROUGH or tensor_names.is_flat(array.name)


def is_named_matrix(array: Array) -> bool:
    return bool(array.weight) and is_matrix(array)


def slots(found: Iterable[Array]) -> list[Array]:
    return [a for a in found if a.weight is False and a.size > 1 and tensor_names.is_slot(a.name)]


def _in_turn(*queues: Iterable[Array]) -> Iterator[Array]:
    """One from each, then the next from each, and none twice."""
    seen = set()
    for array in chain.from_iterable(zip_longest(*queues)):
        if array is not None and id(array) not in seen:
            seen.add(id(array))
            yield array


def _by_kind(found: Iterable[Array]) -> Iterator[Array]:
    """One of each kind before a second of any. A kind is the same tensor in every layer.

    Where most of a model is frozen, what is trained is in its last layers, or small, or named so.
    """
    kinds: dict[tuple[str, int], list[Array]] = {}
    nameless: deque[Array] = deque(maxlen=2)  # the last, which an optimizer would have saved
    for array in found:
        nameless += () if array.name else (array,)
        kinds.setdefault((_NUMBERS.sub("", array.name), array.size), []).append(array)
    for kind in kinds.values():
        kind.sort(key=lambda array: [*map(int, _NUMBERS.findall(array.name))])
    listed = [[kind[-1 - at] for at in ends_first(len(kind))] for kind in kinds.values()]
    by_size = sorted(listed, key=lambda kind: -kind[0].size)
    tuned = [kind for kind in by_size[::-1] if _TUNED.search(kind[0].name)]
    # Without names, the last of a size is likely the optimizer's and the first the model's.
    ends = [[*kind[1:2], *kind[:1]] for kind in by_size[:2] if not kind[0].name]
    firsts = (
        [kind[0] for kind in order] for order in (by_size, tuned, listed[::-1], by_size[::-1])
    )
    leading = [*_in_turn(chain(nameless, *ends), *firsts)]
    return _in_turn(chain(leading, _in_turn(*by_size)))


def tensors(found: Sequence[Array], count: int) -> list[Array]:
    """Mostly matrices. An optimizer's slots show that something was trained to NaN."""
    weights, state = [array for array in found if may_be_weight(array)], slots(found)
    if any(map(is_named_matrix, weights)):
        # Beside those, a tensor with no telling name is a buffer unless it may have a slot.
        trained = {slot.shape for slot in state}
        weights = [array for array in weights if array.weight or array.shape in trained]
    matrices = _by_kind(filter(is_matrix, weights))
    vectors = _by_kind(array for array in weights if not is_matrix(array))
    return [*islice(_in_turn(*[matrices] * 5, vectors, state[-2:]), count)]


def to_judge(found: Sequence[Array], suspect: Array | None, count: int) -> list[Array]:
    """What may be weights, starting with those that the screen's suspect points to."""
    alike = _alike(found, suspect, count) if suspect else ()
    return [a for a in _in_turn(chain(alike, tensors(found, count))) if a.weight is not False]


def _alike(found: Sequence[Array], suspect: Array, count: int) -> list[Array]:
    """The weights that a rough tensor may be, or of which it may be a slot."""
    if suspect.name:  # a rough size may be only near the true one
        suspect = next((array for array in found if array.name == suspect.name), suspect)
    sizes = {suspect.size * suspect.width // width for width in (suspect.width, 2, 4)}
    same = [a for a in found if a.weight and a.size in sizes]
    same.sort(key=lambda array: array.name != suspect.name)
    return [same[at] for at in islice(ends_first(len(same)), count)]


def windows(array: Array) -> Iterator[Window]:
    """The first, the last, and then those between."""
    length = _WINDOW // array.width
    if array.strides:  # within one row
        length = min(array.extent[-1], max(1, length // max(1, array.strides[-1])))
    runs = array.size // length if array.strides else -(-array.size // length)
    count = min(runs, _WINDOWS)
    for at in ends_first(count):
        first = at * (runs - 1) // max(1, count - 1) * length
        if array.strides:
            first -= max(0, first % array.extent[-1] + length - array.extent[-1])
        yield Window(array, first, length)
