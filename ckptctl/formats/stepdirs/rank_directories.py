"""Megatron's `mp_rank_TT[_PPP][_EEE]`: a directory for each tensor, pipeline and expert rank."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product

LIMIT = 100_000  # ranks; a larger grid is no job's
PATTERN = r"mp_rank_[0-9]{2,3}(?:_[0-9]{3}){0,2}"
_NAME = re.compile(PATTERN)

Place = tuple[int, ...]


def place(directory: str) -> Place | None:
    if not _NAME.fullmatch(directory):
        return None
    numbers = tuple(int(digits) for digits in directory.split("_")[2:])
    return numbers if name(numbers) == directory else None


def name(place: Place) -> str:
    return f"mp_rank_{place[0]:02d}" + "".join(f"_{number:03d}" for number in place[1:])


def sizes(places: Collection[Place]) -> list[int]:
    """The least grid that holds them. Of two spellings, that of the most directories."""
    lengths = [len(place) for place in places]
    axes = max(sorted({*lengths}), key=lengths.count)
    alike = (place for place in places if len(place) == axes)
    found = [max(numbers) + 1 for numbers in zip(*alike, strict=True)]
    return [found[0], *(max(size, 2) for size in found[1:])]  # an axis of one rank is not named


def grid(sizes: Sequence[int]) -> Iterable[Place] | None:
    return product(*map(range, sizes)) if math.prod(sizes) <= LIMIT else None
