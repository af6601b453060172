"""What rising numbers look like. Ranks and folds go up by one, and seeds follow no rule."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import gcd


def is_even(numbers: Sequence[int]) -> bool:
    """A job's first and last saves may be off its beat."""
    inner = numbers[1:-1] if len(numbers) > 4 else numbers
    if len(numbers) == 4 and numbers[3] - numbers[2] < numbers[1] - numbers[0]:
        inner = numbers[:-1]
    gaps = {b - a for a, b in pairwise(inner)}
    return len(gaps) == 1 and (len(inner) > 2 or numbers[0] % min(gaps) == 0)


def is_wide(numbers: Sequence[int]) -> bool:
    """As when a job saves at every so many steps, counted from 0 or from 1."""
    if gcd(*numbers) % 5 == 0 or all(number % 10 == 9 for number in numbers):
        return True
    return len(numbers) > 2 and is_even(numbers) and numbers[2] - numbers[1] > 1
