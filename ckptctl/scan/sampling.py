"""Whether a checkpoint's weights are NaN, from a few kilobytes of them.

A screen reads a little of one tensor of each kind, within a fixed number of reads. Only if that
shows NaN, or nothing, are tensors judged: by their exact type, and all along their length.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, Literal, NamedTuple, cast

from ckptctl.containers import tensor_names
from ckptctl.containers.arrays import ROUGH, Array, CannotSample, NoFloats, ends_first
from ckptctl.formats import registry
from ckptctl.model import ARCHIVED, Checkpoint
from ckptctl.storage import Archived, Storage

MOST_READS = 20  # of a checkpoint that shows no NaN
_FILES, _ALL_FILES = 3, 64  # opened for a sample, and for a thorough one
_TENSORS, _ALL_TENSORS = 48, 256
_WINDOW, _WINDOWS = 1024, 17  # bytes in one, and how many cover a tensor
_SOME = 1 / 8  # a share of NaN that is no stray value
_NUMBERS = re.compile(r"[0-9]{1,9}")
_TUNED = re.compile(r"lora|adapter|prompt|prefix|classifier|head|score", re.IGNORECASE)


class Sample(NamedTuple):
    state: Literal["finite", "nan", "unknown"]
    reason: str = ""  # for `unknown`, what follows "cannot be sampled: "
    tensor: str = ""  # for `nan`, one that is. Safe to print


class _Counted:
    """A storage that counts its reads."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self.reads = storage, 0

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        self.reads += 1
        return self._storage.read(path, start, end)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


def sample(storage: Storage, format: str, checkpoint: Checkpoint, thorough: bool = False) -> Sample:
    """`thorough` looks at more tensors and ranks. Only storage's own errors are raised."""
    counted = _Counted(storage)

    def find(quick: bool) -> tuple[list[Array], str]:
        files = _ALL_FILES if thorough else _FILES
        return _find(cast(Storage, counted), format, checkpoint, files, quick)

    try:
        suspects: list[Array] = []
        if not thorough:
            found, fault = find(quick=True)
            if any(map(_may_be_weight, found)) and not (suspects := _screen(found, counted)):
                return Sample("unknown", fault) if fault else Sample("finite")
            if suspects and suspects[0].dtype != ROUGH and (dead := _dead_matrix(suspects)):
                return Sample("nan", tensor=dead.label)
        found, fault = find(quick=False)
        if not any(map(_may_be_weight, found)):
            return Sample("unknown", fault or str(NoFloats()))
        if dead := _judge(found, _ALL_TENSORS if thorough else _TENSORS):
            return Sample("nan", tensor=dead.label)
        return Sample("unknown", fault) if fault else Sample("finite")
    except CannotSample as error:
        return Sample("unknown", str(error))
    except Archived:
        return Sample("unknown", f"it has {ARCHIVED}")


def middle_rank(ranks: Sequence[int]) -> int:
    """The one that is sampled with the first and the last save, however many an audit holds."""
    return ranks[len(ranks) // 2] if ranks else -1


def _find(
    storage: Storage, format: str, checkpoint: Checkpoint, files: int, quick: bool
) -> tuple[list[Array], str]:
    """The arrays of the first, the last and some other saves, and why any of those gave none."""
    saves = [save for save in checkpoint.saves if save.files]
    middle = (at for at, save in enumerate(saves) if save.rank == middle_rank(checkpoint.ranks))
    order = [*islice(ends_first(len(saves)), files)]
    chosen = [saves[at] for at in dict.fromkeys([*order[:2], *middle, *order[2:]])][:files]
    found: list[Array] = []
    faults = []
    for save in chosen:
        try:
            found += registry.get(format).find_arrays(storage, save, files // len(chosen), quick)
        except NoFloats:  # a rank may save only its place in the data
            pass
        except CannotSample as error:
            faults.append(str(error))
    return [array.as_stored() for array in found], "".join(faults[:1])


def _may_be_weight(array: Array) -> bool:
    """One number with no telling name is more likely a loss."""
    return bool(array.weight) or (array.weight is None and array.size > 1)


def _is_matrix(array: Array) -> bool:
    return len(array.shape) > 1 or array.dtype == ROUGH or tensor_names.is_flat(array.name)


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
    for array in found:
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
    leading = [*_in_turn(chain.from_iterable(ends), *firsts)]
    return _in_turn(chain(leading, _in_turn(*by_size)))


def _plan(found: Sequence[Array], count: int) -> list[Array]:
    """Mostly matrices. An optimizer's slots show that something was trained to NaN."""
    weights = [array for array in found if _may_be_weight(array)]
    matrices = _by_kind(filter(_is_matrix, weights))
    vectors = _by_kind(array for array in weights if not _is_matrix(array))
    return [*islice(_in_turn(*[matrices] * 5, vectors, _slots(found)[-2:]), count)]


def _slots(found: Iterable[Array]) -> list[Array]:
    return [a for a in found if a.weight is False and a.size > 1 and tensor_names.is_slot(a.name)]


def _windows(array: Array) -> Iterator[list[float]]:
    """Runs of values that take one read each: the first, the last, and then those between."""
    length = _WINDOW // array.width
    if array.strides:  # within one row
        length = min(array.extent[-1], max(1, length // max(1, array.strides[-1])))
    runs = array.size // length if array.strides else -(-array.size // length)
    count = min(runs, _WINDOWS)
    for at in ends_first(count):
        first = at * (runs - 1) // max(1, count - 1) * length
        if array.strides:
            first -= max(0, first % array.extent[-1] + length - array.extent[-1])
        yield array.read(first, length)


def _share(values: Sequence[float]) -> float:
    return sum(map(math.isnan, values)) / max(1, len(values))


def _screen(found: Sequence[Array], counted: _Counted) -> list[Array]:
    """The first tensor to show some NaN, if any does before the reads are spent."""
    readers = [(array, _windows(array)) for array in _plan(found, _TENSORS)]
    for array, windows in islice(readers * _WINDOWS, 4 * _TENSORS):
        if counted.reads + 2 > MOST_READS:  # a zip's member may need its header too
            break
        if _share(next(windows, ())) >= _SOME:
            return [array]
    return []


def _is_nan(array: Array) -> bool:
    """Mostly, or in a table, in more rows than a few odd ones."""
    table = len(array.shape) > 1 and array.weight and tensor_names.is_table(array.name)
    values: list[float] = []
    for done, window in enumerate(_windows(array), 1):
        values += window
        if done == 3 and _share(values) in ((1,) if table else (0, 1)):
            break
    share = _share(values)
    return share > 0.5 or bool(table and share >= _SOME and share * array.shape[0] >= 2)


def _dead_matrix(found: Iterable[Array]) -> Array | None:
    """One NaN matrix of weights makes every output NaN, however much else is frozen."""
    return next((a for a in found if a.weight and _is_matrix(a) and _is_nan(a)), None)


def _judge(found: Sequence[Array], count: int) -> Array | None:
    """A tensor which shows that the weights are NaN, if they are."""
    plan = [array for array in _plan(found, count) if array.weight is not False]
    if dead := _dead_matrix(plan):
        return dead
    named = [a for a in plan if a.weight and _is_matrix(a)]
    others = [a for a in plan if not (a.weight and _is_matrix(a))]
    spoiled = [*filter(_is_nan, others)]
    if len(vectors := [array for array in spoiled if array.weight]) > 1:
        return vectors[0]
    # With no telling name it may be a buffer, unless the optimizer's state for it is NaN too.
    slots = {slot.shape: slot for slot in _slots(found)}
    for array in spoiled:
        if array.shape in slots and _is_nan(slots[array.shape]):
            return array
    voters = [array for array in others if array.weight or _is_matrix(array)] or others
    against = [array for array in spoiled if any(array is voter for voter in voters)]
    return against[0] if not named and 2 * len(against) > len(voters) else None
