"""The numbers in a save's name, and what the words around each say that it is."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

MAX_DIGITS = 18  # a step is an int64
SEPARATORS = "-_=.:, "


class Kind(Enum):
    STEP = auto()
    EPOCH = auto()
    METRIC = auto()  # labelled as a loss or a score
    FRACTION = auto()  # a metric or a hyper-parameter
    TIME = auto()
    FIXED = auto()  # part of the name: a rank, a phase, a version
    PLAIN = auto()


class Number(NamedTuple):
    before: str  # the text since the previous number
    text: str
    kind: Kind


class Name(NamedTuple):
    numbers: tuple[Number, ...]
    end: str

    @property
    def shape(self) -> tuple[object, ...]:
        """Equal for names that one format string gave to one writer."""
        fixed = [(n.before, n.text if n.kind is Kind.FIXED else n.kind) for n in self.numbers]
        return (*fixed, self.end)

    def columns(self, *kinds: Kind) -> list[int]:
        return [column for column, number in enumerate(self.numbers) if number.kind in kinds]

    def has_unit(self, column: int) -> bool:
        """As in `step2k`, which is not step 2, and may have been rounded."""
        later = self.numbers[column + 1 :]
        return bool(_UNIT.match(later[0].before + "0" if later else self.end))

    def without(self, columns: Collection[int]) -> str:
        """The name less these numbers, each with the separator that led to it."""
        text = ""
        for column, (before, number, _) in enumerate(self.numbers):
            if column not in columns:
                text += before + number
            else:
                text += before[:-1] if before[-1:] in SEPARATORS else before
        text += self.end
        leading = 0 in columns and not self.numbers[0].before
        return text.lstrip(SEPARATORS) if leading else text


_FLAGS = re.ASCII | re.IGNORECASE
_YEAR, _MONTH, _DAY = r"20[1-3]\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_HOUR, _SIXTY = r"(?:[01]\d|2[0-3])", r"[0-5]\d"
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_ANY_MONTH, _ANY_DAY = rf"(?:{_MONTH}|[1-9]|{_MONTH_NAME})", rf"(?:{_DAY}|[1-9])"
_DATE = (
    rf"(?:{_YEAR}[-_.]{_ANY_MONTH}[-_.]{_ANY_DAY}|{_YEAR}{_MONTH}{_DAY}"
    rf"|(?:{_DAY}|(?<![a-z]){_MONTH_NAME})[-_.](?:{_DAY}|{_MONTH_NAME})[-_.]{_YEAR})"
)
_CLOCK = rf"{_HOUR}[-_:.h]?{_SIXTY}(?:[-_:.m]?{_SIXTY}(?:\.\d{{1,6}})?)?"
_UNIX = r"(?:1[2-9]|2[01])\d{8}(?:\d{3}|\d{6}|\.\d+)?"
_TIME = rf"(?:{_DATE}(?:[-_T ]?{_CLOCK})?|{_UNIX}|{_HOUR}:{_SIXTY}(?::{_SIXTY})?)(?!\d)"
_FRACTION = (
    r"(?:(?<=[-_=])-)?(?:\d+(?:\.\d+)?e-\d\d?(?!\d)|\d+(?:\.\d+)+|(?<![a-z])(?:nan|inf)(?![a-z]))"
)
_NUMBER = re.compile(rf"(?P<time>{_TIME})|(?P<fraction>{_FRACTION})|\d+", _FLAGS)
_WHOLE_TIME = re.compile(_TIME, _FLAGS)
_PART_OF_TIME = re.compile(rf"(?<!\d)(?:{_YEAR}-{_MONTH}|{_DATE}-{_HOUR})\Z", _FLAGS)
_OPEN_END = re.compile(
    rf"{_YEAR}.{{0,13}}\Z|\de\Z|(?:\d|{_MONTH_NAME})[-_.]\d\d\Z|{_MONTH_NAME}\Z", _FLAGS
)
_UNIT = re.compile(r"[km](?![a-z0-9])", _FLAGS)
_UNFILLED = re.compile(r"(?:\{\w*:|%)\Z")  # the width in `{epoch:04d}` or `%04d`


def _label(endings: str, words: str) -> re.Pattern[str]:
    """Long labels may end a longer word, as in `globalstep`. Short ones must stand alone."""
    return re.compile(rf"(?:{endings}|(?<![a-z])(?:{words}))[-_=.: ]?\Z", _FLAGS)


# Labels that win even over the dash of TensorFlow's counter.
_IDENTITY = "worker|(?<!multi[-_])task|shard|replica|fold|seed|trial|lr|bs|batch_?size"
IDENTITY = _label("rank", _IDENTITY)
_SETTING = "p|phase|stage|v|version|run|exp|gpu|node|dim|layers?|hidden|units|size|top|k"
_LABELS = {
    Kind.STEP: _label("step|iteration", "iter|itr"),
    Kind.EPOCH: _label("epoch|episode", "ep"),
    Kind.METRIC: _label(
        "loss|accuracy|score|reward|error", "acc|val|err|auc|bleu|ppl|wer|mse|mae|psnr|iou|map"
    ),
    Kind.FIXED: _label("rank", f"{_IDENTITY}|{_SETTING}"),
}


@lru_cache(maxsize=1024)
def label(text: str) -> Kind:
    """What a whole number that follows `text` is."""
    return next((kind for kind, words in _LABELS.items() if words.search(text[-24:])), Kind.PLAIN)


def split(name: str) -> Name:
    numbers: list[Number] = []
    position = 0
    for match in _NUMBER.finditer(name):
        before, text = name[position : match.start()], match[0]
        position = match.end()
        kind = label(before)
        # In `100epoch_64` the label belongs to the number before it.
        if numbers and numbers[-1].kind is Kind.PLAIN and re.fullmatch(r"[a-zA-Z]+[-_]", before):
            kind = Kind.PLAIN if kind in (Kind.STEP, Kind.EPOCH) else kind
        if match["fraction"]:
            kind = Kind.METRIC if kind is Kind.METRIC else Kind.FRACTION
        elif match["time"] and not (kind is Kind.STEP and text.isdigit()):
            kind = Kind.TIME
        elif len(text) > MAX_DIGITS or _UNFILLED.search(before[-24:]):
            kind = Kind.FIXED
        numbers.append(Number(before, text, kind))
    return Name(tuple(numbers), name[position:])


def is_time(text: str) -> bool:
    return bool(_WHOLE_TIME.fullmatch(text))


def not_counters(head: str, tails: Mapping[str, str]) -> set[str]:
    """Those of the names `head-N` that end in a date, a time or an exponent."""
    # Splitting is slow, and only a long N, or one that continues the head, can be such.
    longest = 6 if _OPEN_END.search(head[-24:]) else 0
    return {
        name
        for name, tail in tails.items()
        if (len(tail) <= longest or (len(tail) >= 8 and _WHOLE_TIME.fullmatch(tail)))
        and _is_not_counter(head, tail)
    }


def _is_not_counter(head: str, digits: str) -> bool:
    last = split(f"{head}-{digits}").numbers[-1]
    if last.kind is Kind.FRACTION:  # not the `3e-10` that ends a hash
        return not last.before[-1:].isalpha() or label(last.before) is not Kind.PLAIN
    if last.text == digits:
        return last.kind is Kind.TIME or bool(_PART_OF_TIME.search(f"{head[-24:]}-{digits}"))
    return not (len(digits) == 4 and int(digits) % 500 == 0)  # more often a step than 15:00
