"""Whether a number with no label counts saves, going by what the files record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise
from math import gcd

from ckptctl import text
from ckptctl.formats.files import words
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.names import Reading
from ckptctl.formats.files.recorded import UPDATES

Pairs = Sequence[tuple[int, int]]  # the number in each name, and a count that the file records

_SAMPLE = 6
_SKIPPED = 0.01  # mixed precision skips a few updates


def _sample(readings: Sequence[Reading]) -> list[Reading]:
    """One file for each number: the ends, and some between."""
    own = [*{reading.number: reading for reading in readings}.values()]
    if len(own) <= _SAMPLE:
        return own
    return [own[0], own[len(own) // 3], own[2 * len(own) // 3], *own[-3:]]


def _counts(directory: Directory, readings: Sequence[Reading]) -> dict[str, Pairs]:
    counts = defaultdict(list)
    sample = _sample(readings)
    found = directory.tree.storage.each(directory.recorded, sample)
    for reading, recorded in zip(sample, found, strict=True):
        for key, value in recorded.counters.items() if recorded else ():
            counts[key].append((reading.number, value))
    return dict(counts)


def _are_identities(directory: Directory, readings: Sequence[Reading]) -> bool:
    """The files say that the number is their fold, seed or rank."""
    found = [(r.number, own) for r in _sample(readings) if (own := directory.recorded(r))]
    return len(found) > 1 and all(number in own.identities for number, own in found)


def are_equal(pairs: Pairs) -> bool:
    """A job may count from 0 in one place and from 1 in the other."""
    return {value - number for number, value in pairs} in ({0}, {1}, {-1})


def in_proportion(pairs: Pairs) -> bool:
    if any(a[1] >= b[1] for a, b in pairwise(pairs)):
        return False
    for start in (0, 1):
        rates = [value / (number + start) for number, value in pairs if number + start]
        slack = _SKIPPED if len(pairs) > 2 else 0
        if len(rates) == len(pairs) and max(rates) <= min(rates) * (1 + slack):
            return True
    return False


def _is_constant(pairs: Pairs) -> bool:
    return len(pairs) > 1 and len({value for _, value in pairs}) == 1


def stand_still(directory: Directory, readings: Sequence[Reading]) -> bool:
    """Whether the files record one and the same step."""
    own = [pairs for key, pairs in _counts(directory, readings).items() if "epoch" not in key]
    return bool(own) and all(map(_is_constant, own))


def are_out_of_line(directory: Directory, readings: Sequence[Reading]) -> bool:
    """Whether the files record counts, and none is in proportion to the number."""
    own = [pairs for pairs in _counts(directory, readings).values() if pairs[1:]]
    return bool(own) and not any(map(in_proportion, own))


def record_their_step(directory: Directory, readings: Sequence[Reading]) -> bool:
    """Whether the files confirm that the 500 in `ep5_s500` is a step."""
    own = (pairs for key, pairs in _counts(directory, readings).items() if "epoch" not in key)
    return readings[0].step is not None and any(pairs[1:] and are_equal(pairs) for pairs in own)


def _may_be_in_proportion(reading: Reading) -> bool:
    """One optimizer can train `skill_1`, then `skill_2`."""
    return not reading.before or reading.before in words.MODEL | words.PARTS or not reading.job


def counts_saves(directory: Directory, readings: Sequence[Reading], paired: bool) -> bool | None:
    """None if the files record no count. `paired`: they come with an optimizer or the like."""
    if _are_identities(directory, readings):
        return False
    counts, first = _counts(directory, readings), readings[0]
    if len({reading.number for reading in readings}) == 1:
        return _counts_one(first, counts, paired)
    # More data gives more updates in as many epochs.
    alike = any("epoch" in k and _is_constant(own) and own[0][1] > 1 for k, own in counts.items())
    for key, pairs in counts.items():
        # One stranger among them is left out later.
        for some in combinations(pairs, len(pairs) - (len(pairs) > 3)):
            if key != UPDATES and are_equal(some) and (some[1:] or some[0][0] > 1):
                return True
            may_be = _may_be_in_proportion(first) and (not alike or are_equal(some))
            if some[1:] and may_be and in_proportion(some):
                return True
    if any(pairs[1:] for pairs in counts.values()):
        return False
    # The others are damaged. That must not hide the one that is whole.
    whole = [reading for reading in _sample(readings) if directory.recorded(reading)]
    return _counts_one(whole[0], counts, paired) if len(whole) == 1 else None


def _counts_one(reading: Reading, counts: dict[str, Pairs], paired: bool) -> bool | None:
    """One file shows little, but a prune never deletes it, and may have left it."""
    for key, [(number, value)] in counts.items():
        if key != UPDATES and are_equal([(number, value)]) and (number > 1 or reading.padded):
            return True
        if (reading.padded or (paired and number > 1)) and number and value and not value % number:
            return True
    return None


def looks_like_keras(directory: Directory, readings: Sequence[Reading]) -> bool:
    """As `model-{epoch:02d}.h5` does. Keras counts from 1, and pads its shards to five digits."""
    first = readings[0]
    records = filter(None, map(directory.recorded, _sample(readings)))
    plain = first.padded and first.number > 0 and len(first.digits) < 5 and not first.job
    return plain and any(record.keras for record in records)


def is_refuted(directory: Directory, readings: Sequence[Reading]) -> bool:
    """For `ckpt_0` to `ckpt_3`, which may be folds, ranks, or slots that are written in turn."""
    if gcd(*(reading.number for reading in readings)) > 1:
        return _are_identities(directory, readings)
    counts = _counts(directory, readings)
    if any(key != UPDATES and are_equal(pairs) for key, pairs in counts.items() if pairs[1:]):
        return False
    if _are_identities(directory, readings) or text.name(directory.path).lower() in words.MANY:
        return True
    # A restart may set one count back, and a copy of a save repeats one.
    rises = [[a[1] < b[1] for a, b in pairwise(pairs)] for pairs in counts.values() if pairs[1:]]
    return bool(rises) and not any(own.count(False) <= (len(own) > 4) for own in rises)


def is_stranger(directory: Directory, readings: Sequence[Reading], reading: Reading) -> bool:
    """Whether a file's own count is at odds with its name, as the others' is not."""
    own = directory.recorded(reading)
    if own is None:
        return False
    agreed = False
    for key, pairs in _counts(directory, readings).items():
        others = [pair for pair in pairs if pair[0] != reading.number]
        for some in combinations(others, max(2, len(others) - 1)):
            test = are_equal if are_equal(some) else in_proportion
            if test(some):
                agreed = True
                count = own.counters.get(key)
                if count is not None and test(sorted([*some, (reading.number, count)])):
                    return False
    return agreed
