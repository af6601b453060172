"""Keras closes an HDF5 file when a save is interrupted, so only its size shows what it lacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from ckptctl.formats.singles.draft import FileSave

_HEAP = 4096  # a whole model in HDF5 has its settings as text, which takes this much more or less
_SETTINGS = 256  # in a `.keras` file they are plain text, which changes by a few digits


def compare(saves: Sequence[FileSave]) -> None:
    """One save that is smaller than those before it is unfinished. Two were saved that way."""
    usual: FileSave | None = None
    for size, own in _stretches(saves):
        expected = next(iter(usual.files)).size if usual else 0
        if usual and size + _slack(usual) < expected:
            if not own[1:]:
                own[0].fail(
                    f"{own[0].name} is unfinished: it has {size:,} bytes and {usual.name} has "
                    f"{expected:,}",
                )
                continue
            for save in own[0], own[-1]:  # were one left, it would pass for unfinished
                save.keep("it shows where the job began to save less", guess=True)
        usual = own[-1]


def keep_other_models(saves: Sequence[FileSave]) -> None:
    """The shapes of Keras's weights are not read, but one model's saves are of one size."""
    later: set[int] = set()
    for save in reversed(saves):
        size = next(iter(save.files)).size
        if later and all(abs(size - other) > _slack(save) for other in later):
            save.keep("no later save is of its size, so it may be another model", guess=True)
        later.add(size)


def _slack(save: FileSave) -> int:
    return 0 if ".weights.h5" in save.name else _SETTINGS if save.name.endswith(".keras") else _HEAP


def _stretches(saves: Sequence[FileSave]) -> Iterator[tuple[int, list[FileSave]]]:
    for size, own in groupby(saves, lambda save: next(iter(save.files)).size):
        if whole := [save for save in own if not save.problem]:
            yield size, whole
