"""Which of the saves that repairs cut off are still abandoned.

A cut ends when the trainer saves under that name again, or when the job goes back to that branch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from heapq import merge
from typing import NamedTuple

from ckptctl.model import Run, Save
from ckptctl.records import cuts, journal
from ckptctl.records.journal import Change, Entry
from ckptctl.scan.homes import Home
from ckptctl.storage import Storage


class Recorded(NamedTuple):
    entry: Entry
    sample: cuts.Sample | None  # the first release took none
    target: str  # the save that its branch forks from
    target_mtime: float | None
    home: str
    change: str
    unfinished: bool
    earlier: Recorded | None = None  # of another save of this name, which an undo can bring back

    @property
    def branch(self) -> tuple[str, str, str]:
        return self.home, self.change, self.target


Cuts = Mapping[str, Recorded]  # by path, each branch in save order


def recorded(homes: Iterable[Home], format: str) -> Cuts:
    """What the records say, each later repair overruling the earlier ones."""
    journals = [[(h, c) for c in journal.in_force(h.records.changes, format)] for h in homes]
    found: dict[str, Recorded] = {}
    for home, change in merge(*journals, key=lambda pair: pair[1].time):
        for entry in change.saves:
            if entry.target is not None and _may_overrule(home, entry.path, found):
                earlier = found.pop(path := home.locate(entry.path), None)
                found[path] = _of(home, change, entry)._replace(earlier=earlier)
        if lifts := {home.locate(p) for p in change.lifts if _may_overrule(home, p, found)}:
            found = _without(found, lifts)
    return found


def _may_overrule(home: Home, relative: str, found: Cuts) -> bool:
    """A run above has saves of the same names, so it overrules only its own records."""
    if not home.shared or relative.startswith(home.prefix):
        return True
    cut = found.get(home.locate(relative))
    return cut is None or cut.home == home.path


def _of(home: Home, change: Change, entry: Entry) -> Recorded:
    target, sample = home.locate(entry.target or ""), change.samples.get(entry.path)
    unfinished = change.stage == "started"
    return Recorded(entry, sample, target, entry.target_mtime, home.path, change.name, unfinished)


def _without(found: Cuts, lifted: Collection[str]) -> dict[str, Recorded]:
    """The rest of a branch now forks from the last save that was lifted."""
    rest, forks = {}, {}
    for path, cut in found.items():
        if path in lifted:
            forks[cut.branch] = (path, cut.entry.mtime)
        else:
            target, mtime = forks.get(cut.branch, (cut.target, cut.target_mtime))
            rest[path] = cut._replace(target=target, target_mtime=mtime)
    return rest


def behind(found: Cuts, paths: Iterable[str]) -> set[str]:
    """Of these saves and their ancestors, the ones that are cut off."""
    parents, last = {}, dict[tuple[str, str, str], str]()
    for path, cut in found.items():
        parents[path] = last.get(cut.branch, cut.target)
        if not (cut.sample and cut.sample.abandoned):
            last[cut.branch] = path
    line = set()
    for path in paths:
        while path in found and path not in line:
            line.add(path)
            path = parents[path]
    return line


class _Judge:
    def __init__(self, storage: Storage, run: Run) -> None:
        self.storage = storage
        self.saves = {s.path: s for c in run.checkpoints for s in c.saves}
        self.pointers = [series.pointer for series in run.series]
        self.reached = [self.saves[p].step if p in self.saves else None for p in self.pointers]
        self.furthest = max((step for step in self.reached if step is not None), default=None)
        self.witness = cache(partial(cuts.witness, storage))

    def passed(self, save: Save, cut: Recorded) -> bool | None:
        """Whether the job has got as far as this step again. None if no pointer tells."""
        pointer = self.pointers[save.series]
        step = self.reached[save.series] if pointer else self.furthest
        return None if step is None else pointer != cut.target and step >= (save.step or 0)

    def cut_of(self, save: Save, last: Recorded) -> Recorded | None:
        """The record of this very save, of all that have had its name."""
        if self.is_same(save, last):
            return last
        cut, undated = last.earlier, last.earlier and self._may_be_same(save, last)
        while cut and not ((undated or save.mtime == cut.entry.mtime) and self.is_same(save, cut)):
            cut = cut.earlier
        return cut

    def is_same(self, save: Save, cut: Recorded) -> bool:
        """Whether this is the save that was cut off, and not a later one of its name."""
        then, sample = cut.entry, cut.sample
        if save.timestamp is not None and then.timestamp is not None:
            return save.timestamp == then.timestamp
        if not save.files or save.mtime == then.mtime:
            return True
        if not self._may_be_same(save, cut):
            return False
        return not (sample and cuts.differs(self.storage, save, sample))

    def _may_be_same(self, save: Save, cut: Recorded) -> bool:
        """Equal content is not enough: a deterministic job writes the same bytes again."""
        sample = cut.sample
        if sample and self.witness(cut.home) != sample.witness:
            return True
        lost_files = sample is None or not save.whole or save.weights_only
        if lost_files and (save.mtime or 0) < (cut.entry.mtime or 0):
            return True
        # The saves alone were touched or copied, unless the job went back behind the target.
        target, passed = self.saves.get(cut.target), self.passed(save, cut)
        touched = target is not None and target.mtime not in (None, cut.target_mtime)
        return touched and (passed is False if sample else not passed)

    def is_in_use(self, save: Save, cut: Recorded) -> bool:
        """The trainer has it still, or again: the repair was killed, or overruled by hand."""
        if save.entry is not None or save.path == self.pointers[save.series]:
            return True
        has_pointer = self.pointers[save.series] is not None
        return cut.unfinished and save.listed and has_pointer and bool(self.passed(save, cut))


def judge(storage: Storage, run: Run, found: Cuts) -> tuple[Cuts, frozenset[str]]:
    """The cuts that hold, and the saves that the job went on from though a record has them cut.

    `run` was loaded with no cut.
    """
    if not found:
        return {}, frozenset()
    judge = _Judge(storage, run)
    there = [judge.saves[path] for path in found if path in judge.saves]
    own = storage.each(lambda save: judge.cut_of(save, found[save.path]), there)
    judged = {save.path: cut for save, cut in zip(there, own, strict=True)}
    rewritten = {path for path, cut in judged.items() if cut is None}
    found = {path: judged.get(path) or cut for path, cut in found.items()}
    used = [s.path for s in there if s.path not in rewritten and judge.is_in_use(s, found[s.path])]
    taken_up = behind(found, used) - rewritten
    rest = _without(found, taken_up)
    return {p: cut for p, cut in rest.items() if p not in rewritten}, frozenset(taken_up)
