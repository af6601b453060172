"""From the files of one series to its saves, each with what it lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ckptctl import text
from ckptctl.formats.files import proof, saved_models, sizes, words
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.names import Reading
from ckptctl.formats.files.series import Part, Series
from ckptctl.formats.singles.draft import FileSave
from ckptctl.formats.stepdirs.times import LONG


class _Slot(NamedTuple):
    part: Part
    piece: tuple[int, ...]


Row = dict[_Slot, Reading]  # the files of one save


class Saved(NamedTuple):
    save: FileSave
    readings: Sequence[Reading]


def of(directory: Directory, series: Series, phase: str, thorough: bool) -> list[Saved]:
    """Oldest first. `thorough`: a deletion is planned, so every file's own word is heard."""
    rows, by_epoch, rival = _in_order(directory, _rows(directory, series))
    slots = {slot: reading for row in rows for slot, reading in row.items()}
    slots = dict(sorted(slots.items(), key=lambda s: (series.index(s[0].part), s[0].piece)))
    last_with = {slot: at for at, row in enumerate(rows) for slot in row}
    found = []
    for at, row in enumerate(rows):
        lead = next(iter(row.values()))
        names = {s: row[s].name if s in row else r.at(lead.place) for s, r in slots.items()}
        path = f"{directory.path}/{next(iter(names.values()))}"
        save = FileSave(path, lead.epoch if by_epoch else lead.number, phase)
        for n, (slot, name) in enumerate(names.items()):
            if slot in row or not n or _is_due(rows, at, slot):
                directory.add(save, name, "resume" if slot.part.for_resume else "mixed")
            else:
                _go_without(save, rows, at, slot, name, last_with[slot] > at)
        _count_pieces(save, row)
        if next(iter(slots)) not in row and any(not s.part.for_resume for s in row):
            save.keep("it has lost a file, and the others hold weights", guess=True)
        if row is rival:
            save.keep("it may be the newest: its step and its epoch disagree", guess=True)
        for reading in row.values():
            save.metrics |= reading.metrics
            save.irregular |= bool(reading.scores)  # such jobs often save only on a better score
            if thorough and not saved_models.is_foreign(save):
                _hear(directory, save, reading, series[0])
        if not saved_models.is_foreign(save):
            found.append(Saved(save, [*row.values()]))
    for one, other in pairwise(found):
        if one.readings[0].place == other.readings[0].place:
            one.save.keep(f"{other.save.name} has the same step")
            other.save.keep(f"{one.save.name} has the same step")
    sample = series[0].sample
    if sample and sample[1].keras and sample[0].name.endswith((".h5", ".hdf5")):
        sizes.compare([saved.save for saved in found if saved.save.files])
    if thorough:
        _keep_other_models(directory, found)
    if thorough and sample and sample[1].keras and sample[0].name not in directory.shards:
        whole = (s.save for s in found if not s.save.problem and directory.recorded(s.readings[0]))
        sizes.keep_other_models([*whole])
    return found


def _keep_other_models(directory: Directory, found: Sequence[Saved]) -> None:
    """A later save replaces an earlier one only if it holds the same model."""
    later: set[tuple[str, int]] = set()
    for save, readings in reversed(found):
        records = ((reading.pattern, directory.recorded(reading)) for reading in readings)
        own = {(pattern, record.shapes) for pattern, record in records if record and record.shapes}
        if {pattern for pattern, _ in own - later} & {pattern for pattern, _ in later}:
            save.keep("no later save has weights of the same names and shapes", guess=True)
        later |= own


def _rows(directory: Directory, series: Series) -> list[Row]:
    """A job that comes to a step again, with another loss in the name, leaves two saves."""
    places: dict[tuple[int, ...], dict[_Slot, list[Reading]]] = defaultdict(dict)
    for part in series:
        for reading in _without_strangers(directory, part):
            places[reading.place].setdefault(_Slot(part, reading.piece), []).append(reading)
    rows = []
    for _, slots in sorted(places.items()):
        for own in (own for own in slots.values() if own[1:]):
            own.sort(key=directory.time)
        for back in range(max(map(len, slots.values())), 0, -1):
            rows.append({slot: own[-back] for slot, own in slots.items() if len(own) >= back})
    return rows


def _without_strangers(directory: Directory, part: Part) -> list[Reading]:
    """Where only the files' counts make a series, `model_42.pt` of another job is no part of it."""
    own = [*part.readings]
    if part.first.basis == "bare" and not part.for_resume:
        while own[1:] and proof.is_stranger(directory, part.readings, own[-1]):
            own.pop()
    return own


def _hear(directory: Directory, save: FileSave, reading: Reading, main: Part) -> None:
    found = directory.recorded(reading)
    if found is None:
        return
    save.metrics = {**found.metrics, **save.metrics}
    if reading.pattern != main.first.pattern:
        return
    if found.foreign or not directory.holds_state(reading):
        save.keep(f"{text.printable(reading.name)} does not hold what the other saves do")
    elif reading.basis == "bare" and proof.is_stranger(directory, main.readings, reading):
        save.keep("the step that it records does not fit its name", guess=True)


def _in_order(directory: Directory, rows: list[Row]) -> tuple[list[Row], bool, Row | None]:
    """The rows, whether their epochs are their steps, and a row that may be newer than the last.

    A name may have both an epoch and a step, and either may begin again.
    """
    leads = [next(iter(row.values())) for row in rows]
    if leads[0].epoch is None or leads[0].step is None:
        return rows, False, None
    steps = [step for _, step, *_ in sorted({lead.place for lead in leads})]
    if all(a < b for a, b in pairwise(steps)):
        return rows, False, None
    if len({*steps}) < len(steps):
        return rows, True, None
    order = sorted(range(len(rows)), key=lambda n: leads[n].number)
    if order[-1] == len(rows) - 1:
        return rows, True, None
    if directory.time(leads[order[-1]]) > directory.time(leads[-1]) + LONG:
        return [rows[n] for n in order], False, rows[-1]
    return rows, True, rows[order[-1]]


def _is_due(rows: Sequence[Row], at: int, slot: _Slot) -> bool:
    """Whether a save that lacks this file is damaged."""
    row, part, newest = rows[at], slot.part, at == len(rows) - 1
    had = at > 0 and slot in rows[at - 1]
    if pieces := [other.piece for other in row if other.part is part]:
        return slot.piece < max(pieces) or (had and (newest or slot in rows[at + 1]))
    if words.AVERAGE_PARTS & part.first.parts and not part.for_resume:
        numbers = [next(iter(own.values())).number for own in rows[max(0, at - 2) : at + 1]]
        gaps = {b - a for a, b in pairwise(numbers)}
        regular = at < 2 or (slot in rows[at - 2] and len(gaps) == 1)
        return newest and had and regular
    if part.for_resume or words.HELPER_PARTS & part.first.parts:
        return newest and had  # people delete these from older saves
    return True


def _go_without(
    save: FileSave, rows: Sequence[Row], at: int, slot: _Slot, name: str, later: bool
) -> None:
    part, row = slot.part, rows[at]
    if any(other.part is part for other in row) and not later:  # the job went on with fewer ranks
        if slot in rows[at - 1]:
            save.keep("it shows where the job began to save fewer files", guess=True)
    elif part.is_optimizer and not any(other.part.is_optimizer for other in row):
        save.weights_only = save.no_optimizer = True
    elif part.for_resume or words.AVERAGE_PARTS.isdisjoint(part.first.parts):
        save.barred = save.barred or f"has no {text.printable(name)}, as other saves do"


def _count_pieces(save: FileSave, row: Row) -> None:
    """A shard or a rank that no save has."""
    for part, slots in groupby(row, lambda slot: slot.part):
        own = [row[slot] for slot in slots]
        if len(own[0].piece) == 1:
            numbers = [reading.piece[0] for reading in own]
            expected = own[0].pieces or max(numbers) - min(1, *numbers) + 1
            if len(own) < expected:
                message = f"{save.name} has {len(own)} of its {expected} shards"
                save.fail(message, weights=not part.for_resume, unfinished=True)
