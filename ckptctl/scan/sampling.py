"""Whether a checkpoint's weights are NaN, from a few kilobytes of them.

A screen reads a little of one tensor of each kind, within a fixed number of reads. Only if that
shows NaN, or nothing, are tensors judged: by their exact type, and all along their length.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import Any, Literal, NamedTuple, cast

from ckptctl.containers import tensor_names
from ckptctl.containers.arrays import ROUGH, Array, CannotSample, NoFloats, ends_first
from ckptctl.formats import registry
from ckptctl.model import ARCHIVED, Checkpoint, Save
from ckptctl.scan import sample_plan
from ckptctl.scan.sample_plan import Window, is_matrix, is_named_matrix, may_be_weight
from ckptctl.storage import Archived, Storage

MOST_READS = 20  # of a checkpoint that shows no NaN
IN_A_TIER = f"it has {ARCHIVED}"
_FILES, _ALL_FILES = 3, 64  # opened for a sample, and for a thorough one
_TENSORS, _ALL_TENSORS = 48, 256
_MOST_WINDOWS = 96  # in a small file they take no reads
_SOME = 1 / 8  # a share of NaN that is no stray value


class Sample(NamedTuple):
    state: Literal["finite", "nan", "unknown"]
    reason: str = ""  # for `unknown`, what follows "cannot be sampled: "
    tensor: str = ""  # for `nan`, one that is. Safe to print


class _Counted:
    """A storage that counts its reads."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.reads: list[str] = []  # threads can add to a list

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        self.reads.append(path)
        return self._storage.read(path, start, end)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


def sample(storage: Storage, format: str, checkpoint: Checkpoint, thorough: bool = False) -> Sample:
    """`thorough` looks at more tensors and ranks. Only storage's own errors are raised."""
    try:
        dead, fault = _look(_Counted(storage), format, checkpoint, thorough)
    except CannotSample as error:
        return Sample("unknown", str(error))
    except Archived:
        return Sample("unknown", IN_A_TIER)
    if dead:
        return Sample("nan", tensor=dead.label)
    return Sample("unknown", fault) if fault else Sample("finite")


def _look(
    counted: _Counted, format: str, checkpoint: Checkpoint, thorough: bool
) -> tuple[Array | None, str]:
    """A tensor which shows that the weights are NaN, and why some could not be looked at."""
    storage, suspect = cast(Storage, counted), None
    files, count = (_ALL_FILES, _ALL_TENSORS) if thorough else (_FILES, _TENSORS)
    found, fault = _find(storage, format, checkpoint, files, quick=not thorough)
    if not thorough:
        if (fault or any(map(may_be_weight, found))) and not (suspect := _screen(found, counted)):
            return None, fault
        if suspect and suspect.dtype != ROUGH and _dead_matrix([suspect]):
            return suspect, fault
        found, fault = _find(storage, format, checkpoint, files, quick=False)
    if not any(map(may_be_weight, found)):
        return None, fault or str(NoFloats())
    return _judge(found, sample_plan.to_judge(found, suspect, count)), fault


def any_rank_suspect(storage: Storage, format: str, checkpoint: Checkpoint) -> bool:
    """Whether one window of any rank's save shows NaN, where `sample` leaves some ranks out."""
    saves = [save for save in checkpoint.saves if save.files]

    def suspect(at: int) -> bool:
        with suppress(CannotSample, Archived):
            found = registry.get(format).find_arrays(storage, saves[at], 1, True)
            for array in sample_plan.tensors([array.as_stored() for array in found], 1):
                return _share(next(sample_plan.windows(array)).read()) >= _SOME
        return False

    # No more than a thorough sample would go on to judge.
    chosen = [*islice(ends_first(len(saves)), _ALL_FILES)]
    return len(saves) > _FILES and any(storage.each(suspect, chosen))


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

    def find(save: Save) -> tuple[Sequence[Array], str]:
        try:
            return registry.get(format).find_arrays(storage, save, files // len(chosen), quick), ""
        except NoFloats:  # a rank may save only its place in the data
            return (), ""
        except CannotSample as error:
            return (), str(error)

    results = storage.each(find, chosen)
    found = [array.as_stored() for arrays, _ in results for array in arrays]
    return found, next((fault for _, fault in results if fault), "")


def _share(values: Sequence[float]) -> float:
    return sum(map(math.isnan, values)) / max(1, len(values))


def _screen(found: Sequence[Array], counted: _Counted) -> Array | None:
    """The first tensor to show some NaN, if any does before the reads are spent."""
    each = map(sample_plan.windows, sample_plan.tensors(found, _TENSORS))
    windows = [*islice(filter(None, chain.from_iterable(zip_longest(*each))), _MOST_WINDOWS)]
    # One window shows most NaN saves. The others go together, as each read may be a request.
    starts = [window for window in windows if not window.first]
    for waiting in map(deque, (starts[:1], starts[1:], windows[len(starts) :])):
        while batch := _affordable(waiting, MOST_READS - len(counted.reads)):
            for window, values in zip(batch, counted.each(Window.read, batch), strict=True):
                if _share(values) >= _SOME:
                    return window.array
    return None


def _affordable(waiting: deque[Window], reads: int) -> list[Window]:
    batch = []
    while waiting and (reads := reads - waiting[0].array.first_reads) >= 0:
        batch.append(waiting.popleft())
    return batch


def _is_nan(array: Array) -> bool:
    """Mostly, or in a table, in more rows than a few odd ones."""
    table = is_named_matrix(array) and array.dtype != ROUGH and tensor_names.has_table(array.name)
    values: list[float] = []
    for done, window in enumerate(sample_plan.windows(array), 1):
        values += window.read()
        if done == 3 and _share(values) in ((1,) if table else (0, 1)):
            break
    share, rows = _share(values), max(array.shape[:1], default=1)
    return share > 0.5 or (table and share >= _SOME and share * rows >= 2)


def _dead_matrix(found: Iterable[Array]) -> Array | None:
    """One NaN matrix of weights makes every output NaN, however much else is frozen."""
    return next((a for a in found if is_named_matrix(a) and _is_nan(a)), None)


def _judge(found: Sequence[Array], plan: Sequence[Array]) -> Array | None:
    """A tensor which shows that the weights are NaN, if they are."""
    if dead := _dead_matrix(plan):
        return dead
    others = [array for array in plan if not is_named_matrix(array)]
    spoiled = [*filter(_is_nan, others)]
    vectors = [array for array in spoiled if array.weight]
    if len({array.name for array in vectors}) > 1:  # each rank may hold the same one
        return vectors[0]
    # With no telling name it may be a buffer, unless the optimizer's state for it is NaN too.
    slots = {slot.shape: slot for slot in sample_plan.slots(found)}
    for array in spoiled:
        if array.shape in slots and _is_nan(slots[array.shape]):
            return array
    voters = [array for array in others if array.weight or is_matrix(array)] or others
    against = [array for array in spoiled if any(array is voter for voter in voters)]
    return against[0] if len(others) == len(plan) and 2 * len(against) > len(voters) else None
