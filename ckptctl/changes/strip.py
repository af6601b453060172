"""Record the plan, take each save's resume state, mark it as stripped, record the end."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from ckptctl import text
from ckptctl.changes import prune, resume_state
from ckptctl.changes.common import LockedRun, begun, remove_directories
from ckptctl.changes.fates import Fate, Outcome
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.model import Depth, Save
from ckptctl.records import journal
from ckptctl.records.journal import Change, Kind
from ckptctl.retention import gate, stripping
from ckptctl.retention.protections import Stops
from ckptctl.scan import checks, discover
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import DiskFull, Storage, directory_times
from ckptctl.survey import survey

_FP32 = (
    "{} optimizer's files hold the only fp32 weights, and 16-bit ones stay. To keep the fp32 "
    "weights, export them first (DeepSpeed has zero_to_fp32.py), or use ckptctl archive."
)
_LOOK_NEW = (
    "Only its owner can keep a directory's time, so the stripped saves now look the newest. If the "
    "job goes on with the Trainer's save_total_limit, that deletes resumable saves before them."
)


@dataclass(frozen=True)
class Stripping(Fate):
    name = "strip"
    doing = "Stripping"
    trash: bool = False
    estimate: bool = False  # read no weights; such a plan only tells what could be freed

    def plan(
        self, session: Session, storage: Storage, scan: Scan, grounds: gate.Grounds
    ) -> gate.PrunePlan:
        chosen = gate.decide(grounds, Stops.STRIP, stripping.last_optimizers)
        saves = [save for n in chosen.remove for save in scan.run.checkpoints[n].saves]
        found = storage.each(lambda save: resume_state.files(storage, scan.run.format, save), saves)
        state = {save.path: files for save, files in zip(saves, found, strict=True)}
        views = [grounds.verified.run] if grounds.verified else []
        plan = gate.strip(chosen, state, views)
        if self.estimate or scan.depth is Depth.state or not plan.remove:
            return plan
        saves = [save for n in plan.remove for save in scan.run.checkpoints[n].saves]
        checked = resume_state.checked(session, storage, scan, saves)
        return gate.strip(chosen, state, [*views, checked.run])

    def stopped_by(self, kind: Kind) -> bool:
        return super().stopped_by(kind) or kind.strips_saves

    def notes(self, storage: Storage, scan: Scan, plan: gate.PrunePlan, several: bool) -> list[str]:
        notes = super().notes(storage, scan, plan, several)
        if several:  # a folder's table shows no reasons
            reasons = {reason for own in plan.keep.values() for reason in own}
            whole = (stripping.SHARED_FILES, stripping.ONLY_WEIGHTS)
            notes += [f"A save stays whole if {reason}." for reason in whole if reason in reasons]
        ends = () if self.estimate or scan.depth is Depth.state else plan.remove
        for n in {*ends[:1], *ends[-1:]}:
            if resume_state.loses_fp32(storage, scan, scan.run.checkpoints[n], plan.going(n)):
                return [
                    _FP32.format(f"In some {scan.run.format} runs, the" if several else "The"),
                    *notes,
                ]
        return notes

    def carry_out(self, job: LockedRun, plan: gate.PrunePlan, live: bool) -> Outcome:
        assert not self.estimate
        return carry_out(job, plan, self.trash)

    def remember(
        self, session: Session, storage: Storage, scan: Scan, memory: IndexedRun, outcome: Outcome
    ) -> None:
        """The saves are still there, with other files, so it takes a second look."""
        if not outcome.gone:
            survey.analyse(session, storage, scan, memory)
            return
        with suppress(StorageError):  # the change is done, and the next audit tells the index
            found = discover.again(storage, scan.site, session.options)
            again = checks.everything(found, session.options, scan.results)
            survey.analyse(session, storage, again, memory, changed=True)


class _Stripper(prune.Remover):
    """Its units are saves with only the files and directories that go."""

    def __init__(self, job: LockedRun, trash: str | None) -> None:
        super().__init__(job, trash)
        self.whole = {save.path: save for c in job.scan.run.checkpoints for save in c.saves}
        self.mark = registry.get(job.scan.run.format).stripped_mark()

    def remove(self, units: Sequence[Sequence[Save]]) -> None:  # type: ignore[override]
        with self.keeping_times(save.path for unit in units for save in unit):
            self._strip(units)

    @contextmanager
    def keeping_times(self, saves: Iterable[str]) -> Iterator[None]:
        """Or the Trainer's rotation would take them for the newest, and delete resumable ones."""
        with directory_times.kept(self.job.storage, self.job.root, saves) as refused:
            yield
        if refused and _LOOK_NEW not in self.outcome.notes:
            self.outcome.notes.append(_LOOK_NEW)

    def _strip(self, units: Sequence[Sequence[Save]]) -> None:
        job, saves = self.job, list[Save]()
        files = [file for unit in units for save in unit for file in self.whole[save.path].files]
        changed = job.storage.changed(job.root, files) | self._lost(units)
        for unit in units:
            if any(file.path in changed for save in unit for file in self.whole[save.path].files):
                self.outcome.changed.update(save.path for save in unit)
            else:
                saves += unit
        # From its first file on, the record accounts for whatever a save lacks.
        self.take([save.files[0] for save in saves])
        saves = [save for save in saves if save.files[0].path not in self.failed]
        unmarked = self.leave_marks(saves, room_needed=False)
        rest = [file for save in saves for file in save.files[1:]]
        self.take([file for file in rest if not resume_state.describes_others(file)])
        saves = [save for save in saves if self._took_all(save)]
        self.take([f for s in saves for f in s.files[1:] if resume_state.describes_others(f)])
        self.leave_marks(unmarked)
        for save in filter(self._took_all, saves):
            remove_directories(job, save.directories)
            self.outcome.gone.add(save.path)

    def _took_all(self, save: Save) -> bool:
        return not any(file.path in self.failed for file in save.files)

    def _lost(self, units: Sequence[Sequence[Save]]) -> set[str]:
        """Weights that have gone since they were checked. The optimizer may have another copy."""
        saves = [self.whole[save.path] for unit in units for save in unit]
        roles = ("weights", "mixed")
        paths = [f.path for save in saves for r in roles for f in stripping.with_role(save, r)]
        storage = self.job.storage
        directories = sorted({path.rpartition("/")[0] for path in paths})
        listed = dict(zip(directories, storage.each(storage.list, directories), strict=True))
        return {p for p in paths if text.name(p) not in listed[p.rpartition("/")[0]].files}

    def leave_marks(self, saves: Sequence[Save], room_needed: bool = True) -> list[Save]:
        """Returns those for which a full disk had no room yet."""
        job = self.job

        def write(save: Save) -> bool:
            path, whole = f"{save.path}/{self.mark}", self.whole[save.path]
            # One that is older than the save is an earlier strip's.
            marked = any(f.path == path and f.mtime >= (whole.mtime or 0) for f in whole.files)
            try:
                if self.mark and not marked:
                    job.storage.mark(job.root, path, b"")
            except DiskFull:
                if room_needed:
                    raise
                return False
            return True

        done = job.storage.each(write, saves)
        return [save for save, ok in zip(saves, done, strict=True) if not ok]


def carry_out(job: LockedRun, plan: gate.PrunePlan, trash: bool) -> Outcome:
    gate.require(plan, job.scan.run, Stops.STRIP)
    unfinished = [c for c in job.scan.changes if c.kind.strips_saves and c.stage == "started"]
    if not plan.remove and not unfinished:
        return Outcome()
    change = adopted = job.open_change(journal.STRIP_TO_TRASH if trash else journal.STRIP)
    stripper = _Stripper(job, change.trash(job.root) if trash else None)
    units: list[prune.Unit] = [plan.going(n).saves for n in plan.remove]
    if units:
        change = _with_plan(job, change, plan, stripper)
        units = prune.record_making_room(job, change, units, stripper)
    with begun("strip", job.root):
        for batch in prune.batches(job, units):
            stripper.remove(batch)  # type: ignore[arg-type]
        if not stripper.failed:
            others = [c for c in unfinished if c.name != change.name]
            for record in (*others, change) if change.saves else others:
                _finish(job, record, stripper)
        elif not stripper.touched and not adopted.saves:
            journal.discard(job.storage, job.root, change)
    stripper.require_all_went(begun_before=bool(adopted.saves))
    return stripper.outcome


def _with_plan(job: LockedRun, change: Change, plan: gate.PrunePlan, stripper: _Stripper) -> Change:
    saves = [save for n in plan.remove for save in plan.going(n).saves]
    entries = (
        job.entry(stripper.whole[save.path])._replace(marker=job.relative(save.files[0].path))
        for save in saves
    )
    directories = [job.relative(path) for save in saves for path in save.directories]
    # No moments: those are of checkpoints that have left the run.
    change = replace(
        job.with_saves(change, entries),
        moments=(),
        directories=tuple(dict.fromkeys([*change.directories, *directories])),
    )
    return job.signed(change, job.freed)


def _finish(job: LockedRun, change: Change, stripper: _Stripper) -> None:
    """A finished record holds only what was really stripped: a newer pin may have spared some."""
    entries, stripped = [], dict[str, Save]()
    for entry in change.saves:
        save = stripper.whole.get(f"{job.root}/{entry.path}")
        done = save is None or save.path in stripper.outcome.gone
        if done or not (save and any(job.relative(f.path) == entry.marker for f in save.files)):
            entries.append(entry)
            stripped |= {entry.path: save} if save and save.stripped else {}
    # A kill may have come between a save's last file and the rest of the work on it.
    rest = [save for save in stripped.values() if save.path not in stripper.outcome.gone]
    emptied = (d for d in change.directories if not stripped.keys().isdisjoint(text.ancestry(d)))
    with stripper.keeping_times(save.path for save in rest):
        stripper.leave_marks(rest)
        remove_directories(job, [f"{job.root}/{path}" for path in sorted(emptied, reverse=True)])
    job.record(replace(change.only(entries), stage="finished"))
