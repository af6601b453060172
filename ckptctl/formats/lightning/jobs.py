"""Which job wrote each save. A second launch in a directory leaves the first one's files there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ckptctl import text
from ckptctl.formats.lightning import names
from ckptctl.formats.lightning.records import Callback, Record
from ckptctl.formats.lightning.saves import Ckpt
from ckptctl.formats.stepdirs.times import LONG
from ckptctl.model import Finding

_MOST_COMPARED = 50  # jobs that a save is tried against, in a folder of unrelated models


@dataclass(eq=False)
class Job:
    saves: list[Ckpt] = field(default_factory=list)  # newest first, until `split` returns
    lowest: list[Ckpt] = field(default_factory=list)  # its saves of the lowest step so far
    above: list[Ckpt] = field(default_factory=list)  # and of the step before that
    lasts: dict[str, str] = field(default_factory=dict)  # each callback's `last` file

    def add(self, save: Ckpt) -> None:
        if self.lowest and self.lowest[0].place != save.place:
            self.above, self.lowest = self.lowest, []
        self.saves.append(save)
        self.lowest.append(save)
        self.lasts = dict(_lasts(save)) | self.lasts

    def fit(self, save: Ckpt) -> tuple[bool, ...] | None:
        """None if this job cannot have written the save. Otherwise, more is likelier."""
        near = [*self.above[-4:], *self.lowest[-4:]]
        if any(_went_back(save, other) for other in near):
            return None
        if any(_names(other, save) or _names(save, other) for other in near):
            return (True,)
        if any(self.lasts.get(key, last) != last for key, last in _lasts(save)):
            return None
        if any(_are_twins(save, other) for other in near):
            return (True,)
        if any(_disagree(save, other) for other in near):
            return None
        alike = names.version(save.relative) == names.version(near[-1].relative)
        return False, save.written <= near[-1].written + LONG, alike

    @property
    def written(self) -> float:
        own = [save for save in self.saves if save.own]
        return max(save.written for save in own or self.saves)

    @property
    def began(self) -> tuple[int, bool, int]:
        """Greater for a later launch, which takes a higher `-vK`, or else overwrites `last`.

        Its other names count least, since one job's can clash among themselves.
        """
        held = [save.as_last for save in self.saves if save.as_last is not None]
        last = max([*held, *map(names.version, self.lasts.values())], default=0)
        return last, bool(held), max(names.version(save.relative) for save in self.saves)


def _lasts(save: Ckpt) -> Iterator[tuple[str, str]]:
    """NeMo's `last` files are named for their step, and tell nothing of the job."""
    for key, callback in save.callbacks.items():
        if callback.last and names.is_last(callback.last) and not names.has_number(callback.last):
            yield key, callback.last


def _went_back(save: Ckpt, higher: Ckpt) -> bool:
    """A `last` file is rewritten as its job goes on, so no higher step of that job is older."""
    name = save.relative
    is_last = save.own and names.is_last(name) and not names.is_copy(name)
    if not (is_last and higher.place > save.place and save.written > higher.written + LONG):
        return False
    # A copy loses times. If its callback has not saved since, the file is only stale.
    own = ((key, c) for key, c in save.callbacks.items() if c.last == name and c.best)
    return not any(higher.callbacks.get(key) == callback for key, callback in own)


def _names(later: Ckpt, save: Ckpt) -> bool:
    """Whether a callback in one save counts the other among its own."""
    if later.place < save.place:
        return False
    name = save.relative
    for key, callback in later.callbacks.items():
        if name in callback.top or name == callback.best:
            theirs = save.callbacks.get(key)
            scores = {c.scores[name] for c in (callback, theirs) if c and name in c.scores}
            # With no version counter, another job can have taken the name since.
            if len(scores) < 2 and (name in callback.top or later.place == save.place):
                return True
    return False


def _are_twins(one: Ckpt, other: Ckpt) -> bool:
    if not (one.record and other.record and one.record.weights):
        return False
    return one.place == other.place and one.record.weights == other.record.weights


def differ(one: Record, other: Record) -> bool:
    """In the model, or in a hyperparameter that both record."""
    changed = (other.settings.get(key, value) != value for key, value in one.settings.items())
    return one.model != other.model or any(changed)


def _disagree(save: Ckpt, later: Ckpt) -> bool:
    one, other = save.record, later.record
    if not (one and other):
        return False
    if differ(one, other):
        return True
    if save.place == later.place:
        comparable = one.resumable == other.resumable and one.weights and other.weights
        return bool(comparable) and one.weights != other.weights  # weights alone may be an EMA's
    if any(names.hpc_number(s.relative) is not None for s in (save, later)):
        return False  # every launch saves these in one directory, whatever its own
    places = [{callback.dirpath for callback in s.callbacks.values()} for s in (save, later)]
    if all(places) and places[0].isdisjoint(places[1]):
        return True
    pairs = (
        (c, other.callbacks[key]) for key, c in one.callbacks.items() if key in other.callbacks
    )
    return any(_forgets(*pair) for pair in pairs)


def _forgets(earlier: Callback, later: Callback) -> bool:
    """A callback gives up its best only for better ones."""
    if not (earlier.monitor and later.top) or earlier.best in (None, *later.top):
        return False
    if earlier.best_score is None or later.worst_score is None:
        return False
    if earlier.highest:
        return later.worst_score < earlier.best_score
    return later.worst_score > earlier.best_score


def split(saves: Sequence[Ckpt], pointer: Ckpt | None) -> list[Job]:
    """The jobs, each with its saves oldest first. The one that a resume continues comes last."""
    jobs: list[Job] = []
    known = sorted((s for s in saves if s.record), key=lambda s: s.place, reverse=True)
    for _, group in groupby(known, lambda save: save.place):
        _place([*group], jobs)
    jobs = _by_age(jobs, pointer) if jobs else [Job()]
    lasts = {name: job for job in jobs for name in job.lasts.values()}
    for save in (save for save in saves if not save.record):
        lasts.get(save.relative, jobs[-1]).saves.append(save)
    for job in jobs:
        _sort(job, pointer)
    return jobs


def _place(group: list[Ckpt], jobs: list[Job]) -> None:
    """Give out the saves of one step."""
    before, limit = len(jobs), jobs[0].lowest[0].written if jobs else 0.0
    group.sort(
        key=lambda s: (s.own, s.written <= limit, names.is_last(s.relative), s.written),
        reverse=True,
    )
    for save in group:
        fits = [(fit, job) for job in jobs[:_MOST_COMPARED] if (fit := job.fit(save))]
        if not fits:
            jobs.append(Job())
        (
            max(fits, key=lambda pair: (pair[0], pair[1].lowest[0].place == save.place))[1]
            if fits
            else jobs[-1]
        ).add(save)
    if 0 < before < len(jobs):
        told_apart = len({min(job.lasts.values()) for job in jobs if job.lasts}) == len(jobs)
        for save in () if told_apart else group:
            save.keep("one job ended at this step, and nothing shows which")


def _ended_last(job: Job, jobs: Sequence[Job]) -> bool:
    """Whether all the files of its highest step are the newest, as a trainer leaves them.

    A copy writes files in an order of its own, and with large saves it takes many minutes.
    """
    own = [save for other in jobs for save in other.saves if save.own]
    top = [save for save in job.saves if save.own]
    top = [save for save in top if save.place == top[0].place]
    copies = [save for save in top if names.is_copy(save.relative)]  # a repair chose this job then
    first = min((save.written for save in top), default=job.written)
    first = max([first, *(copy.written for copy in copies)])
    return all(save.written <= first for save in own if save not in top)


def _by_age(jobs: list[Job], pointer: Ckpt | None) -> list[Job]:
    """Lightning itself goes by file times. Where those are a copy's, the names decide."""
    jobs = sorted(jobs, key=lambda job: job.written)
    trained = [job for job in jobs if any(save.own for save in job.saves)] or jobs
    repaired = pointer is not None and names.is_copy(pointer.relative)

    def rank(job: Job) -> tuple[bool | int, ...]:
        picked, resumes = pointer in job.saves, not all(s.weights_only for s in job.saves)
        return picked and repaired, resumes, *job.began, job.saves[0].step or 0, picked

    recent, newest = trained, trained[-1]
    if _ended_last(newest, trained):
        recent = [job for job in trained if job.written >= newest.written - LONG]
    # A higher version began later, whatever its step. At one step, the trainer's own pick stands.
    level = len({job.saves[0].place for job in recent}) == 1
    current = max(recent, key=lambda job: (level and pointer in job.saves, rank(job)))
    return [*(job for job in jobs if job is not current), current]


def _sort(job: Job, pointer: Ckpt | None) -> None:
    """Among the files of one step, a broken one comes last, and before it the trainer's pick."""
    dated = max((s.written for s in job.saves if s.step is not None), default=0.0)

    def order(save: Ckpt) -> tuple[float | str, ...]:
        if save.step is None:
            newest = (save.written >= dated and not save.record) or save is pointer
            return float("inf") if newest else -1, save is pointer, save.written
        epoch = float("inf") if save.problem else save.place[1]
        return save.step, epoch, not save.weights_only, save is pointer, save.own, save.relative

    job.saves.sort(key=order)


def mixed(jobs: Sequence[Job]) -> Finding:
    ends = [next((s for s in reversed(job.saves) if s.record), job.saves[-1]) for job in jobs]
    described = [f"{save.name} ({text.steps([save.step])})" for save in reversed(ends)]
    return Finding(
        "mixed-jobs",
        "warning",
        f"Saves of {len(jobs)} jobs share this directory. They end with "
        f"{text.some(described, 3)}. A resume goes on with the first of these.",
        "Prune keeps each job's last save and its best. To go on with another job, run"
        " `ckptctl repair` with `--to STEP`.",
        steps=tuple(sorted({save.step for save in ends if save.step is not None})),
    )
