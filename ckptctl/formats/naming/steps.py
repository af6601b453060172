"""The step in each save's name. No step is better than a wrong one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from math import gcd

from ckptctl.formats.naming import name_numbers
from ckptctl.formats.naming.name_numbers import MAX_DIGITS, Kind, Name, split

Reading = tuple[str, int | None]

_LONGEST_NAME = 1024  # no filesystem or object store has longer ones
_VOLATILE = (Kind.STEP, Kind.EPOCH, Kind.METRIC, Kind.FRACTION)
_SAVE_WORD = re.compile(
    r"(?<![a-z])(?:(?P<checkpoint>cp|ckpt|checkpoint)|weights)[-_.]?\Z", re.IGNORECASE
)
_SCORE = re.compile(r"-?\d+\.\d\d+|nan|inf")
_STEPS_AFTER = re.compile(r"[-_]?(?:steps|iters|iterations)(?![a-z])", re.IGNORECASE)


def read_steps(
    names: Sequence[str], pattern: re.Pattern[str] | None = None, habits: bool = True
) -> list[Reading]:
    """The stem and the step of each name of one series: listed ones first, in save order.

    The stem is the name less its step and the numbers that change with it, such as a loss.
    `habits`: trust `ckpt_9` and `70-8.25`, and not `step2k`, unlike the first release.
    """
    if pattern is not None:
        return [_by_pattern(name, pattern) for name in names]
    tails: dict[str, dict[str, str]] = {}
    for name in names:
        head, dash, tail = name.rpartition("-")
        if dash and tail.isdigit() and tail.isascii() and len(tail) <= MAX_DIGITS:
            tails.setdefault(head, {})[name] = tail
    counters = {
        head: steps
        for head, group in tails.items()
        if len(head) <= _LONGEST_NAME and (steps := _counters(head, group))
    }
    found: dict[str, Reading] = {}
    for family in _families(counters):
        for head, stem in _counter_stems(family, counters).items():
            found.update({name: (stem, step) for name, step in counters[head].items()})
    for family in _families(n for n in names if n not in found and len(n) <= _LONGEST_NAME):
        found.update(_without_counter(family, habits))
    return [found.get(name) or (name, None) for name in names]


def span_of(name: str, pattern: re.Pattern[str]) -> tuple[int, int] | None:
    """Where the user's pattern finds a step."""
    match = pattern.search(name) if len(name) <= _LONGEST_NAME else None
    group = "step" if "step" in pattern.groupindex else min(1, pattern.groups)
    digits = (match[group] if match else None) or ""
    if not (match and digits.isascii() and digits.isdigit() and len(digits) <= MAX_DIGITS):
        return None
    return match.span(group)


def _by_pattern(name: str, pattern: re.Pattern[str]) -> Reading:
    if not (span := span_of(name, pattern)):
        return name, None
    before, digits, after = split(name[: span[0]]), name[span[0] : span[1]], split(name[span[1] :])
    step = name_numbers.Number(before.end, digits, Kind.STEP)
    whole = Name((*before.numbers, step, *after.numbers), after.end)
    return whole.without(whole.columns(*_VOLATILE)), int(digits)


def _families(names: Iterable[str]) -> Iterable[dict[str, Name]]:
    families: dict[object, dict[str, Name]] = {}
    for name in names:
        parts = split(name)
        families.setdefault(parts.shape, {})[name] = parts
    return families.values()


def _counters(head: str, tails: Mapping[str, str]) -> dict[str, int]:
    """Those of the names `head-N` in which N is TensorFlow's counter."""
    steps = {name: int(tail) for name, tail in tails.items()}
    parts, label = split(head), name_numbers.label(f"{head}-")
    if label is not Kind.PLAIN and label is not Kind.STEP:
        better = (Kind.STEP,) if label is Kind.EPOCH else (Kind.STEP, Kind.EPOCH)
        if parts.columns(*better):
            return {}
        if name_numbers.IDENTITY.search(head[-24:]):
            # `model-rank-3` is a rank, but `low_rank-5000` is a step.
            values = set(steps.values())
            if max(values) < 100 or {0, 1} <= values or head.lower().endswith("seed"):
                return {}
    doubtful = name_numbers.not_counters(head, tails)
    if doubtful:
        # A counter passes through numbers that look like dates, and has neighbours that do not.
        sure = [step for name, step in steps.items() if name not in doubtful]
        reach = 2 * max(sure, default=-1)
        return {n: step for n, step in steps.items() if n not in doubtful or step <= reach}
    return steps


def _counter_stems(
    family: Mapping[str, Name], counters: Mapping[str, Mapping[str, int]]
) -> dict[str, str]:
    """The stems of heads that differ only in their numbers."""
    first = next(iter(family.values()))
    if len(first.columns(Kind.FIXED)) == len(first.numbers):
        return {head: head for head in family}
    rows = [(parts, step) for head, parts in family.items() for step in counters[head].values()]
    repeats = len({step for _, step in rows}) < len(rows)
    drop = set(first.columns(Kind.METRIC))
    # Several saves under each value, at the same steps, are a sweep over a hyper-parameter.
    if not (repeats and all(len(counters[head]) > 1 for head in family)):
        drop.update(first.columns(Kind.FRACTION))
    if len(rows) == len(family) > 1 and not repeats:  # the time of each save, not of a job
        drop.update(first.columns(Kind.TIME))
    for column in first.columns(Kind.STEP, Kind.EPOCH):
        if _rise_together([(int(parts.numbers[column].text), step) for parts, step in rows]):
            drop.add(column)
    for column in first.columns(Kind.PLAIN):  # the step, written twice
        same = all(int(parts.numbers[column].text) == step for parts, step in rows)
        if same and (len(rows) > 1 or rows[0][1] >= 100):
            drop.add(column)
    return {head: parts.without(drop) for head, parts in family.items()}


def _rise_together(pairs: Collection[tuple[int, int]]) -> bool:
    return all(a[1] < b[1] for a, b in pairwise(sorted(set(pairs))))


def _without_counter(family: Mapping[str, Name], habits: bool) -> dict[str, Reading]:
    rows = list(family.values())
    columns = _step_columns(rows, habits)
    if habits and any(map(rows[0].has_unit, columns)):
        columns = []
    drop = {*columns, *rows[0].columns(*_VOLATILE)}
    if not columns:
        drop = set(rows[0].columns(Kind.METRIC, Kind.FRACTION))
    elif len({parts.numbers[columns[0]].text for parts in rows}) == len(rows):
        drop.update(c for c in rows[0].columns(Kind.TIME) if _all_differ(rows, c))
    return {
        name: (parts.without(drop), int(parts.numbers[columns[0]].text) if columns else None)
        for name, parts in family.items()
    }


def _all_differ(rows: Sequence[Name], column: int) -> bool:
    return len({parts.numbers[column].text for parts in rows}) == len(rows) > 1


def _step_columns(rows: Sequence[Name], habits: bool) -> list[int]:
    """Which of a family's numbers hold the step: none, one, or several that are equal."""
    first = rows[0]
    values = {
        column: [int(parts.numbers[column].text) for parts in rows]
        for column in first.columns(Kind.STEP, Kind.EPOCH, Kind.PLAIN)
    }
    varying = [column for column in values if len(set(values[column])) > 1]
    if labelled := first.columns(Kind.STEP) + first.columns(Kind.EPOCH):
        best, *others = [column for column in labelled if column in varying] or labelled[:1]
        for other in others:
            if not _rise_together(list(zip(values[other], values[best], strict=True))):
                # The step starts again in each epoch, so it orders nothing.
                return [other] if _all_differ(rows, other) else []
        return [best]
    if len(values) == 1:
        [only] = values
        if len(rows) == 1 and _is_keras(first.numbers[only]):
            return [only]
        if habits and all(_is_habit(parts, only) for parts in rows):
            return [only]
    rising = [column for column in varying if _counts(rows, column, values[column])]
    if not rising or any(values[column] != values[rising[0]] for column in rising):
        return []
    # Where other whole numbers vary too, a repeated value is a grid of hyper-parameters.
    return rising if rising == varying or _all_differ(rows, rising[0]) else []


def _is_padded(digits: str) -> bool:
    return digits[0] == "0" and len(digits) > 1


def _is_keras(number: name_numbers.Number) -> bool:
    """As `cp-0003.ckpt` is."""
    return _is_padded(number.text) and bool(_SAVE_WORD.search(number.before))


def _is_habit(parts: Name, column: int) -> bool:
    """Whether the only whole number in a name counts saves, even with no other to rise from."""
    number, after = parts.numbers[column], parts.numbers[column + 1 :]
    padded = _is_padded(number.text)
    # `rl_model_5000_steps`. A smaller number is how many steps a distilled model samples in.
    if not after and len(number.text) > 2 and _STEPS_AFTER.match(parts.end):
        return True
    if word := _SAVE_WORD.search(number.before):
        # `weights_224` may be a size, and `vgg.ckpt2` a second try.
        numbered = word["checkpoint"] and word.start() == 0 and not word[0][-1].isalpha()
        if padded or numbered:
            return True
    # Keras's `{epoch}-{val_loss:.2f}`. A setting follows a word, or has fewer digits.
    scored = len(after) == 1 and after[0].before in ("-", "_") and _SCORE.fullmatch(after[0].text)
    return bool(scored and column == 0 and (word or padded or not number.before))


def _counts(rows: Sequence[Name], column: int, values: Sequence[int]) -> bool:
    """Whether an unlabelled number rises. Unlisted saves have no order, so spacing counts too."""
    distinct = sorted(set(values))
    gaps = Counter(b - a for a, b in pairwise(distinct))
    even = len(distinct) > 2 and (
        2 * max(gaps.values()) > len(distinct) - 1 or gcd(*distinct) % 10 == 0
    )
    before = rows[0].numbers[column].before
    if before[-1:].isalpha() and not _SAVE_WORD.search(before):  # vgg16, vgg19
        return even
    texts = [parts.numbers[column].text for parts in rows]
    padded = any(map(_is_padded, texts))
    if len(values) > 2 and not padded and all(a > b for a, b in pairwise(values)):
        return False
    return even or padded or all(a < b for a, b in pairwise(values))
