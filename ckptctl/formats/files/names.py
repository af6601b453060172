"""What one file's name says: its step, its series, and which part of a save it is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from ckptctl.formats.files import words
from ckptctl.formats.naming import name_numbers, steps
from ckptctl.formats.naming.name_numbers import Kind, Number

# What says that the number counts saves: the user, a word such as `epoch` before it or after it,
# a habit such as `ckpt_3` or Keras's `03-0.25`, or nothing.
Basis = Literal["user", "label", "label after", "habit", "bare"]

SHARD_INDEX = ".weights.json"

_LONGEST = 255
_FLAGS = re.ASCII | re.IGNORECASE
_SUFFIX = re.compile(
    r"\.(?:weights\.(?:h5|json)|(?:pth?|ckpt)\.tar|h5|hdf5|(?!nan|inf|best|last|final)[a-z]+)\Z",
    _FLAGS,
)
KERAS_SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.h5", SHARD_INDEX, "")
_LABEL = re.compile(
    r"(?:(?:global|train)[-_]?)?(?:step|iteration|iter|itr|it|updates?|epoch|episode|ep|batch"
    r"|(?<![a-z])(?:e|ba?|s))[-_=.: ]?\Z",
    _FLAGS,
)
_LABEL_AFTER = re.compile(r"[-_]?(?:(?P<epoch>epoch)|steps?|iters?|iterations?)(?![a-z])", _FLAGS)
_AMOUNT = re.compile(
    r"[-_]?(?:epoch|step|iteration|iter|layer|fold|seed|rank|shard|shot|bit)s?(?![a-z])", _FLAGS
)
_MORE_STEPS = re.compile(r"(?<![a-z])(?:it|updates?)[-_=]?\Z", _FLAGS)
_SHORT_EPOCH = re.compile(r"(?<![a-z])e[-_=]?\Z", _FLAGS)
_IN_EPOCH = re.compile(r"[-_.]?(?:(?P<batch>batch|ba?)|s)[-_=]?", _FLAGS)
_SIDE = re.compile(r"(?<=[GD])_[ABXY]{1,2}(?![A-Za-z0-9])")  # CycleGAN's `G_A` and `G_B`
_OF = re.compile(r"[-_]?of[-_]?", _FLAGS)
_SCORE = re.compile(r"-?\d+\.\d{2,}(?:e-\d+)?|nan|inf", _FLAGS)

_MEASURED = re.compile(r"-?(?!0\.0+[1-9]\Z)\d+\.\d{3,}|nan|inf", _FLAGS)  # unlike 0.75 or 0.001


@dataclass(frozen=True, slots=True)
class Reading:
    name: str
    basis: Basis
    epoch: int | None
    step: int | None  # or the number that has no label
    batch: int | None
    spans: tuple[tuple[int, int], ...]  # where those of the three that it has are in the name
    digits: str  # of the step, or else of the epoch, as written
    before: str  # the word in front of them
    job: tuple[str, ...]  # the words and numbers that tell one series from another
    pattern: str  # the name less all that changes from save to save
    parts: frozenset[str]
    piece: tuple[int, ...]  # its rank or shard
    pieces: int | None  # how many of those its name says that there are
    special: frozenset[str]  # `best`, `last`
    says_model: bool
    scores: tuple[float, ...]
    metrics: tuple[tuple[str, float], ...]  # those of its scores that have a name

    @property
    def place(self) -> tuple[int, ...]:
        return tuple(n for n in (self.epoch, self.step, self.batch) if n is not None)

    @property
    def number(self) -> int:
        return int(self.digits)

    @property
    def padded(self) -> bool:
        return _is_padded(self.digits)

    def counts_like(self, other: Reading) -> bool:
        return (self.epoch is None, self.step is None) == (other.epoch is None, other.step is None)

    def at(self, place: Sequence[int]) -> str:
        """The name of the same file in another save, if it has no score."""
        name = self.name
        for (start, end), number in sorted(zip(self.spans, place, strict=False), reverse=True):
            width = end - start if _is_padded(name[start:end]) else 0
            name = f"{name[:start]}{number:0{width}}{name[end:]}"
        return name


def split_suffix(name: str) -> tuple[str, str]:
    match = _SUFFIX.search(name)
    return (name[: match.start()], match[0].lower()) if match else (name, "")


def has_other_suffix(name: str) -> bool:
    suffix = name.rpartition(".")[2].lower()
    return suffix in words.OTHER_SUFFIXES and not name.endswith(SHARD_INDEX)


@lru_cache(maxsize=10_000)  # detection and loading both ask
def read(
    name: str, step_pattern: re.Pattern[str] | None = None, in_pieces: bool = True
) -> Reading | None:
    """None for a name that says that the file is something else.

    `in_pieces`: `rank4` is a piece of a save, and not a setting.
    """
    stem, suffix = split_suffix(name)
    if len(name) > _LONGEST or name.startswith(".") or has_other_suffix(name):
        return None
    numbers, end = name_numbers.split(stem)
    texts = [*(number.before for number in numbers), end]
    columns, basis = _columns(numbers, texts, suffix)
    spans = [*_spans(numbers)]
    every = [word for text in texts for word in words.of(text)]
    no_save = (words.INPUT | words.DATA if _is_data(every) else words.INPUT).intersection(every)
    if step_pattern and (span := steps.span_of(name, step_pattern)) and span in spans:
        column = spans.index(span)
        # A pattern that was meant for the saves also matches the folds and features beside them.
        against = no_save | _not_a_step(*texts[column : column + 2])
        if all(word in step_pattern.pattern.lower() for word in against):
            columns, basis = {"step": column}, "user"
    if basis != "user" and no_save:
        return None
    metrics = dict(_metrics(numbers, min(columns.values(), default=-1)))

    job, pattern, piece, pieces = list[str](), "", list[int](), None
    for column, text in enumerate(texts):
        value = numbers[column].text if column < len(numbers) else ""
        changes = column in metrics or column in columns.values()
        pattern += text
        if column - 1 in columns.values() and (after := _LABEL_AFTER.match(text)):
            text = text[after.end() :]
        own = words.of(_SIDE.sub("", _LABEL.sub("", text) if column in columns.values() else text))
        if column in metrics:
            own = [word for word in own if word not in words.METRIC]
        elif value.isdigit() and not changes:
            if _OF.fullmatch(text) and piece:
                own, pieces, changes = [], int(value), True
            elif in_pieces and _is_piece(own, texts[column + 1]):
                own, changes = [word for word in own if word not in words.PIECE], True
                piece.append(int(value))
        pattern += "#" if changes else value
        job += [word for word in own if word not in words.OF_ANY_JOB]
        job += [value] if value and not changes else []

    found = {what: int(numbers[column].text) for what, column in columns.items()}
    lead = columns.get("step", columns.get("epoch"))
    return Reading(
        name,
        basis,
        found.get("epoch"),
        found.get("step"),
        found.get("batch"),
        tuple(spans[columns[what]] for what in ("epoch", "step", "batch") if what in columns),
        "" if lead is None else numbers[lead].text,
        "" if lead is None else "".join(words.of(texts[lead])[-1:]),
        tuple(job),
        pattern + name[len(stem) :],
        words.PARTS.intersection(every),
        tuple(piece),
        pieces,
        _special(every, bool(numbers)),
        _says_model(every, texts[min(columns.values(), default=-1)]),
        tuple(value for _, value in metrics.values()),
        tuple(metric for metric in metrics.values() if metric[0]),
    )


def _is_padded(digits: str) -> bool:
    return len(digits) > 1 and digits[0] == "0"


def _is_piece(before: Sequence[str], after: str) -> bool:
    return bool(_OF.fullmatch(after) or words.PIECE.intersection(before[-1:]))


def _not_a_step(before: str, after: str) -> frozenset[str]:
    """The words around a number that say that it is something else."""
    if _OF.fullmatch(before) or _OF.fullmatch(after):
        return frozenset(["of"])
    return (words.IDENTITY | words.PIECE).intersection(words.of(before)[-1:])


def _is_data(every: Sequence[str]) -> bool:
    """`model_outputs` are data, and `data_model` is a model."""
    telling = words.DATA | words.CHECKPOINT | {"model", "net"}
    return next((word in words.DATA for word in reversed(every) if word in telling), False)


def _says_model(every: Sequence[str], lead: str) -> bool:
    """Whether the name vouches for any tensors. `attention_weights` does not."""
    before = words.of(_LABEL.sub("", lead))[-1:]
    if words.CHECKPOINT.intersection(every) or every[:1] == before == ["weights"]:
        return True
    return not (words.MAIN_PARTS | {"model", "net", "discriminator"}).isdisjoint(before)


def _special(every: Sequence[str], numbered: bool) -> frozenset[str]:
    found = words.SPECIAL.intersection(every)
    if not (found or numbered) and words.CHECKPOINT.intersection(every):
        return frozenset(["last"])  # `checkpoint.pth.tar`
    return found


def _spans(numbers: Sequence[Number]) -> Iterator[tuple[int, int]]:
    end = 0
    for number in numbers:
        end += len(number.before) + len(number.text)
        yield end - len(number.text), end


def _columns(
    numbers: Sequence[Number], texts: Sequence[str], suffix: str
) -> tuple[dict[str, int], Basis]:
    """Which of the numbers are the epoch, the step and the batch."""
    found: dict[str, int] = {}
    basis: Basis = "label"
    name, plain = name_numbers.Name(tuple(numbers), texts[-1]), []
    for column, (before, digits, kind) in enumerate(numbers):
        after, is_last = texts[column + 1], column + 1 == len(numbers)
        if not digits.isdigit() or words.NOT_COUNTING.search(before) or name.has_unit(column):
            continue
        follows = _IN_EPOCH.fullmatch(before) if found.get("epoch") == column - 1 else None
        label = _LABEL_AFTER.match(after) if not before[-1:].isalpha() and is_last else None
        if kind is Kind.STEP or kind is Kind.EPOCH:
            found["step" if kind is Kind.STEP else "epoch"] = column
        elif kind is not Kind.PLAIN:
            continue
        elif follows:
            found["batch" if follows["batch"] else "step"] = column
        elif _MORE_STEPS.search(before):
            found["step"] = column
        elif label and (label["epoch"] or len(digits) > 2):
            basis = basis if found else "label after"
            found["epoch" if label["epoch"] else "step"] = column
        elif _SHORT_EPOCH.search(before) and not is_last and _IN_EPOCH.fullmatch(after):
            found["epoch"] = column
        else:
            plain.append(column)
    if found or not plain:
        return found, basis if found else "bare"
    # The 50 in `resnet50_7` is the model's.
    apart = [column for column in plain if not texts[column][-1:].isalpha()]
    column = (apart or plain)[-1]
    after = texts[column + 1]
    # In `ckpt_500_rank0`, the word belongs to the number after it.
    ends = column + 1 == len(numbers) or not _AMOUNT.fullmatch(after.rstrip("-_="))
    if _OF.fullmatch(texts[column]) or (_AMOUNT.match(after) and ends):
        return {}, "bare"
    *_, owner, before = "", "", *words.of(texts[column])
    if before in words.IDENTITY:
        return {}, "bare"
    if owner in words.IDENTITY or after[:1].isalpha():  # `fold_ckpt_3`, `ckpt_7b`, `ckpt_256px`
        return {"step": column}, "bare"
    habit = before in words.CHECKPOINT or _is_scored(numbers, column, before, suffix)
    return {"step": column}, "habit" if habit else "bare"


def _is_scored(numbers: Sequence[Number], column: int, before: str, suffix: str) -> bool:
    """Keras's `{epoch:02d}-{val_loss:.2f}`. Folds and seeds have scores too, but are not padded."""
    digits, after = numbers[column].text, numbers[column + 1 : column + 2]
    if not (after and _SCORE.fullmatch(after[0].text)) or _is_setting(after[0]):
        return False
    is_keras = suffix in KERAS_SUFFIXES and len(digits) > 1
    documented = is_keras and (before in ("weights", "improvement") or after[0].before == "-")
    return documented or (_is_padded(digits) and (is_keras or len(digits) > 2))


def _is_setting(number: Number) -> bool:
    return not words.SETTING.isdisjoint(words.of(number.before)[-1:])


def _metrics(numbers: Sequence[Number], first: int) -> Iterator[tuple[int, tuple[str, float]]]:
    """Each score's column, name and value. Any other number is a setting, and names a series."""
    label = ""
    for column, number in enumerate(numbers):
        label += number.before
        if number.text.isdigit() and words.of(label)[-1:] in (["f"], ["top"]):
            label += number.text  # f1, top5
            continue
        if _is_score(number, "".join(words.of(label)[-1:]), column > first):
            named = label.strip(name_numbers.SEPARATORS) if column > first else ""
            yield column, (named, float(number.text))
        label = ""


def _is_score(number: Number, word: str, after_step: bool) -> bool:
    if number.text.count(".") > 1 or number.kind not in (Kind.METRIC, Kind.FRACTION):
        return False
    if number.text.isdigit():  # `loss2` is the second of several
        return after_step and len(number.text) > 1
    if number.kind is Kind.METRIC or not after_step:
        return number.kind is Kind.METRIC
    if not word or word in words.METRIC:
        return bool(word or _SCORE.fullmatch(number.text))
    return word not in words.SETTING and bool(_MEASURED.fullmatch(number.text))
