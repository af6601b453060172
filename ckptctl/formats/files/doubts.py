"""Series that are read, but that nothing confirms. A prune keeps them until it is told not to."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import gcd

from ckptctl.formats.files import proof, spacing, words
from ckptctl.formats.files.names import Reading
from ckptctl.formats.files.series import Series, is_paired

_RATES = {float(f"{digit}e-{power}") for digit in (1, 2, 3, 5) for power in range(2, 7)}
_MORE_THAN_FOLDS = 10


def of(series: Series, pruned: Collection[int]) -> str | None:
    """What else the files may be. `pruned` are the steps that a prune has taken."""
    main = series[0]
    if main.first.basis == "user":
        return None
    if not _count_saves(series, pruned):
        return "folds, seeds or other separate models"
    if _may_be_sweep(main.readings) and not proof.record_their_step(main.directory, main.readings):
        return "the results of a sweep"
    records = [part.sample[1] for part in series if part.sample]
    if not any(record.model or record.optimizer or record.counters for record in records):
        return "data, as only their names say that they hold a model"
    if not main.first.says_model and all(r.vague and not r.optimizer for r in records):
        return "data, as they hold no layers and no optimizer"
    return None


def _count_saves(series: Series, pruned: Collection[int]) -> bool:
    """`ckpt_3` may be a fold, and `model_50epoch` all that a job of that length left."""
    first, directory = series[0].first, series[0].directory
    numbers = sorted({*pruned, *(reading.number for reading in series[0].readings)})
    if series[0].guessed:
        return bool(pruned) and is_paired(series) and spacing.is_wide(numbers)
    if first.basis in ("label", "bare") or len(numbers) < 2:
        return True
    if any(proof.counts_saves(directory, part.readings, paired=False) for part in series):
        return True
    if any(proof.stand_still(directory, part.readings) for part in series):
        return False
    if first.basis == "label after":
        return spacing.is_even(numbers)
    # Folds have scores too, and each stops after its own number of updates.
    few = numbers[-1] <= min(len(numbers), _MORE_THAN_FOLDS)
    folds = few and proof.are_out_of_line(directory, series[0].readings)
    if (_has_keras_score(first) and not folds) or spacing.is_wide(numbers):
        return True
    return spacing.is_even(numbers) and min(len(numbers), numbers[-1]) >= _MORE_THAN_FOLDS


def _has_keras_score(reading: Reading) -> bool:
    """As `weights.03-0.02` has."""
    own = reading.padded or reading.before not in words.CHECKPOINT
    return reading.basis == "habit" and bool(reading.scores) and own


def _may_be_sweep(readings: Sequence[Reading]) -> bool:
    """`epoch10_batch32` may give a batch size, `epoch10_s42` a seed, and `epoch7_0.001` a rate."""
    first = readings[0]
    scores = {score for reading in readings for score in reading.scores}
    losses = _has_keras_score(first) and min(scores) >= 0.01  # as `{val_loss:.2f}` gives them
    if len(scores) > 1 and scores <= _RATES and not (first.metrics or losses):
        return True
    if first.epoch is None or (first.batch is None and first.before != "s"):
        return False
    inner, epochs = {r.place[-1] for r in readings}, {r.place[0] for r in readings}
    if len(inner) == 1:
        return False
    regular = gcd(*inner) > 1 or gcd(*(number + 1 for number in inner)) > 1
    in_turn = min(epochs) < 2 or any(epoch + 1 in epochs for epoch in epochs)
    return all(number.bit_count() == 1 for number in inner) or not (regular and in_turn)
