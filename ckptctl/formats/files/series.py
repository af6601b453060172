"""Which files form a series: those of one job, and those that are saved together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from ckptctl.containers.signatures import SAVE_SUFFIXES
from ckptctl.formats.files import names, proof, spacing, words
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.names import Reading, split_suffix
from ckptctl.formats.files.recorded import Recorded
from ckptctl.formats.naming import name_numbers

_TRIES = 8  # files that are opened to find one that is whole
_BARE_LIMIT = 50  # with more kinds of numbered name than this, a directory holds data


@dataclass(eq=False)
class Part:
    """The files that one line of a job's code writes, such as every `optim_N.pt`."""

    readings: list[Reading]  # in order
    directory: Directory
    guessed: bool = False  # only the look of its numbers says that they count saves

    @property
    def first(self) -> Reading:
        return self.readings[0]

    @cached_property
    def places(self) -> set[tuple[int, ...]]:
        return {reading.place for reading in self.readings}

    @cached_property
    def sample(self) -> tuple[Reading, Recorded] | None:
        """The newest file that can be read."""
        tried = (*self.readings[:-_TRIES:-1], self.first)
        return next(((r, found) for r in tried if (found := self.directory.recorded(r))), None)

    @property
    def holds_state(self) -> bool:
        return self.sample is not None and self.directory.holds_state(self.sample[0])

    @cached_property
    def for_resume(self) -> bool:
        """By its name, unless a model is in it too, as in `model_and_optimizer_5.pt`."""
        if words.RESUME_PARTS.isdisjoint(self.first.parts):
            return False
        return self.sample is None or not self.sample[1].model

    @property
    def is_optimizer(self) -> bool:
        return self.for_resume and not words.OPTIMIZER.isdisjoint(self.first.parts)

    @property
    def is_whole_model(self) -> bool:
        return not self.for_resume and words.WEIGHT_PARTS.isdisjoint(self.first.parts)

    @property
    def order(self) -> tuple[int, str]:
        """The part that a job is given comes first."""
        kinds = (words.AVERAGE_PARTS, words.HELPER_PARTS, words.MODEL_PARTS, words.MAIN_PARTS)
        rank = next((4 - n for n, kind in enumerate(kinds) if kind & self.first.parts), 0)
        return 5 if self.for_resume else rank, self.first.pattern


Series = list[Part]  # the main part first


def find(directory: Directory, readings: Iterable[Reading]) -> list[Series]:
    alike = defaultdict(list)
    for reading in _with_one_job(_with_true_pieces(directory, readings)):
        alike[reading.pattern].append(reading)
    parts = [Part(sorted(own, key=lambda r: r.place), directory) for own in alike.values()]
    if sum(part.first.basis == "bare" for part in parts) > _BARE_LIMIT:
        parts = [part for part in parts if part.first.basis != "bare"]
    directory.tree.storage.each(lambda part: part.sample, parts)
    jobs = defaultdict(list)
    for part in sorted(filter(_may_be_state, parts), key=lambda part: part.order):
        jobs[part.first.job, _counting(part)].append(part)
    found = [series for own in jobs.values() for series in _split(own)]
    for (job, counting), own in jobs.items():  # `vae_epoch3.pt` and `optimizer_epoch3.pt`
        owners = [s for s in found if _counting(s[0]) == counting and s[0].places & own[0].places]
        if not job and own[0].for_resume and len(owners) == 1:
            owners[0] += own
    sure = [series for series in found if _is_series(directory, series)]
    return [s for s in found if s in sure or _may_be_left(directory, s, alone=not sure)]


def _counting(part: Part) -> tuple[bool, ...]:
    first = part.first
    return first.basis.startswith("label"), first.epoch is None, first.step is None


def _may_be_state(part: Part) -> bool:
    """One that is damaged throughout still belongs with the other parts of its saves."""
    if part.sample is None:
        return split_suffix(part.first.name)[1].endswith((*SAVE_SUFFIXES, ".weights.json"))
    named = part.for_resume or (bool(part.first.parts) and part.sample[1].tensors)
    return part.holds_state or (named and not part.sample[1].foreign)


def _split(parts: Sequence[Part]) -> Iterator[Series]:
    """Two whole models are two jobs' work, and so are parts that did not end together."""
    found: list[Series] = []
    for part in parts:
        owners = [s for s in found if not part.is_whole_model and _go_together(s[0], part)]
        if owners:
            max(owners, key=lambda series: len(series[0].places & part.places)).append(part)
        elif not part.for_resume:
            found.append([part])
    return iter(found)


def _go_together(main: Part, part: Part) -> bool:
    if not main.places & part.places:
        return False
    if part.for_resume or words.AVERAGE_PARTS & part.first.parts:
        return True
    last = max(main.places & part.places)
    return sum(place > last for place in main.places | part.places) < 2


def _is_series(directory: Directory, series: Series) -> bool:
    if not any(part.holds_state for part in series):
        return False
    basis = series[0].first.basis
    if basis == "habit":
        return not any(proof.is_refuted(directory, part.readings) for part in series)
    if basis != "bare":
        return True
    verdicts = []
    for part in series:
        verdicts.append(proof.counts_saves(directory, part.readings, is_paired(series)))
        if verdicts[-1]:
            return True
    if False in verdicts:
        return False
    main = series[0]
    numbers = sorted({reading.number for reading in main.readings})
    if is_paired(series) and numbers[-1] and spacing.is_wide(numbers):
        return True
    spaced = len(numbers) > 1 and spacing.is_wide(numbers) and _names_model(main.first)
    main.guessed = spaced or proof.looks_like_keras(directory, main.readings)
    return main.guessed


def is_paired(series: Series) -> bool:
    return any(p.is_optimizer or words.HELPER_PARTS & p.first.parts for p in series[1:])


def _names_model(reading: Reading) -> bool:
    """As `model_100` does. The number in `model_256px` is something else."""
    unit = reading.name[reading.spans[0][1] :][:1].isalpha()
    return reading.before in words.MODEL | words.MAIN_PARTS and not unit


def _may_be_left(directory: Directory, series: Series, alone: bool) -> bool:
    """What a prune leaves of a series may be too little to show one, and is still read."""
    main = series[0]
    if not (directory.was_changed and main.first.basis == "bare" and main.holds_state):
        return False
    paired, counts = is_paired(series), bool(main.sample and main.sample[1].counters)
    lone = len(main.places) == 1 and counts and _names_model(main.first)
    if alone or paired or lone:
        main.guessed = proof.counts_saves(directory, main.readings, paired) is None
    return main.guessed


def _with_true_pieces(directory: Directory, readings: Iterable[Reading]) -> Iterator[Reading]:
    """`rank4` and `rank8` are LoRA's ranks, and `gpu0` and `gpu1` at other steps are two jobs."""
    alike = defaultdict(list)
    for reading in readings:
        alike[reading.pattern].append(reading)
    for own in alike.values():
        numbers = {reading.piece[-1] for reading in own if reading.piece}
        counted = 0 in numbers or (len(numbers) > 1 and max(numbers) - min(numbers) < len(numbers))
        together = len(numbers) == 1 or len({reading.place for reading in own}) < len(own)
        if not numbers or own[0].pieces or (counted and together):
            yield from own
        else:
            again = (names.read(r.name, directory.step_pattern, in_pieces=False) for r in own)
            yield from filter(None, again)


def _with_one_job(readings: Iterable[Reading]) -> Iterator[Reading]:
    """A time or a second count in each name would make each save a job of its own."""
    alike = defaultdict(list)
    for reading in readings:
        letters = tuple(word for word in reading.job if not word[0].isdigit())
        alike[letters, reading.parts].append(reading)
    for own in alike.values():
        own.sort(key=lambda reading: reading.place)
        column = _changing_column(own)
        for reading in own:
            if column is None:
                yield reading
            else:
                job = reading.job[:column] + reading.job[column + 1 :]
                before, _, after = reading.pattern.rpartition(reading.job[column])
                yield replace(reading, job=job, pattern=f"{before}#{after}")


def _changing_column(own: Sequence[Reading]) -> int | None:
    """Jobs that each left one save do not line up at even steps."""
    if len(own) < 3 or own[0].basis == "bare" or len({len(reading.job) for reading in own}) > 1:
        return None
    gaps = Counter(b.number - a.number for a, b in pairwise(own))
    columns = [n for n in range(len(own[0].job)) if len({reading.job[n] for reading in own}) > 1]
    if len(columns) != 1 or min(gaps) <= 0 or max(gaps.values()) < max(2, len(own) // 2):
        return None
    values = [reading.job[columns[0]] for reading in own]
    if all(map(name_numbers.is_time, values)):
        return columns[0] if all(a < b for a, b in pairwise(values)) else None
    if not all(value.isdigit() and len(value) < 19 for value in values):
        return None
    pairs = [(reading.number, int(value)) for reading, value in zip(own, values, strict=True)]
    # Steps outnumber epochs. Folds and seeds do not.
    many = all(value >= 10 * number for number, value in pairs)
    return columns[0] if many and proof.in_proportion(pairs) else None
