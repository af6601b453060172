"""Copy, check, record, and only then delete: a batch at a time, oldest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.changes import locking, packing, prune
from ckptctl.changes.common import LockedRun, begun
from ckptctl.changes.destination import Destination, reworded
from ckptctl.changes.fates import Fate, Outcome
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import InputError, StorageError, Unfinished
from ckptctl.formats.base import RunLocation
from ckptctl.model import Checkpoint, Depth, File
from ckptctl.records import events, journal, receipts
from ckptctl.records.journal import Change
from ckptctl.records.receipts import Receipt
from ckptctl.records.shelf import Shelf
from ckptctl.retention import gate
from ckptctl.retention.facts import Facts
from ckptctl.retention.protections import Protection, Stops
from ckptctl.scan import archived, discover, load
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Archived, DiskFull, Missing, Storage, uploads
from ckptctl.storage.transfer import BadSource

_EITHER = Stops.ARCHIVE | Stops.RETIRE
_BATCH_FILES, _BATCH_BYTES = 2000, 20 << 30


def _further(scan: Scan, facts: Facts) -> Iterator[Protection]:
    root, started = facts.run.path, [c for c in scan.changes if c.shelf and c.unfinished]
    ours = {f"{root}/{entry.path}" for change in started for entry in change.saves}
    linked = {path for link in scan.links for path in text.ancestry(link)}
    for n, c in enumerate(facts.run.checkpoints):
        if c.unjudged:
            yield Protection(n, f"it holds {c.unjudged}, which ckptctl cannot judge", _EITHER)
        if any(save.path in linked for save in c.saves):
            yield Protection(n, "it holds a symbolic link, which an archive cannot", _EITHER)
        if ours.isdisjoint(save.path for save in c.saves):
            if any(save.presence == "pruned" and save.files for save in c.saves):
                yield Protection(n, "an unfinished prune is removing it", _EITHER)
            elif not any(save.files for save in c.saves):
                yield Protection(n, "it has no file to archive", _EITHER)


class Archiving(Fate):
    name = "archive"
    doing = "Archiving"

    def __init__(self, session: Session, destination: Destination, whole_run: bool) -> None:
        self._session, self._destination = session, destination
        self.by_rules = not whole_run
        self.places: dict[str, str] = {}  # by run
        self._others: list[File] = []  # of the run that was planned last

    def choose(self, scan: Scan, grounds: gate.Grounds) -> gate.PrunePlan:
        """What goes, wherever to."""
        if scan.run.over_limit:
            raise InputError(scan.run.over_limit)
        fate = Stops.ARCHIVE if self.by_rules else Stops.RETIRE
        plan = gate.decide(grounds, fate, partial(_further, scan))
        if plan.remove and not self.by_rules and grounds.facts.live:
            raise StorageError(
                f"The job in {scan.run.path} may be live, so --whole-run leaves it alone. If it "
                "has ended, add --stopped; otherwise give a rule such as --keep-last 1 instead."
            )
        return plan

    def plan(
        self, session: Session, storage: Storage, scan: Scan, grounds: gate.Grounds
    ) -> gate.PrunePlan:
        root, options = scan.run.path, session.settings.get("storage_options") or {}
        self._destination.require_outside(storage, root, options)
        plan = self.choose(scan, grounds)
        self._others = []
        if plan.remove:
            self.places[root] = next(self._destination.places(storage, scan))
            if not self.by_rules:
                self._others = packing.other_files(storage, scan, session.exclusion(scan.site))
        return plan

    def work(self, plan: gate.PrunePlan) -> tuple[int, str]:
        saves = [save for n in plan.remove for save in plan.going(n).saves]
        files = [*self._others, *(f for save in saves for f in (*save.files, *save.user_files))]
        return sum(file.size for file in files), "B"

    def notes(self, storage: Storage, scan: Scan, plan: gate.PrunePlan, several: bool) -> list[str]:
        notes = super().notes(storage, scan, plan, several)
        if plan.remove:
            to, place = self._destination.url, self.places[scan.run.path]
            notes.append(
                f"Each run has a directory in {to}." if several else f"In the archive: {place}"
            )
        if self._others:
            amount = text.count(len(self._others), "other file")
            size = text.size(sum(file.size for file in self._others))
            what = "Each run's other files" if several else f"The run's {amount} ({size})"
            notes.append(f"{what}, such as logs and pointers: copied, and left in place too.")
        return notes

    def carry_out(self, job: LockedRun, plan: gate.PrunePlan, live: bool) -> Outcome:
        gate.require(plan, job.scan.run, _EITHER)
        going = [plan.going(n) for n in plan.remove]
        move = _Move(self._session, job, self._destination, plan)
        try:
            if going:
                self.places[job.root] = move.choose_place(going)
                move.everything(going, self._others)
            move.finish(live)
        except StorageError as error:
            if not move.recorded:
                raise type(error)(f"Nothing was archived from {job.root}. {error}") from error
            with begun("archive", job.root):
                raise
        except (KeyboardInterrupt, MemoryError):
            if not move.recorded:
                raise
            with begun("archive", job.root):
                raise
        return move.outcome

    def remember(
        self, session: Session, storage: Storage, scan: Scan, memory: IndexedRun, outcome: Outcome
    ) -> None:
        super().remember(session, storage, scan, memory, outcome)  # which keeps the fingerprints
        if outcome.gone:
            index_afresh(session, storage, scan.site)


def index_afresh(session: Session, storage: Storage, site: RunLocation) -> None:
    with suppress(StorageError):  # the change is made, and the next scan reports this
        locking.scan_and_index(session, discover.again(storage, site, session.options))


def _batches(checkpoints: Sequence[Checkpoint]) -> Iterator[list[Checkpoint]]:
    """They start small, so that space is freed soon and a refusal comes early."""
    batch, files, size, limit = list[Checkpoint](), 0, 0, 1
    for checkpoint in checkpoints:
        batch.append(checkpoint)
        files += sum(len(save.files) for save in checkpoint.saves)
        size += checkpoint.bytes
        if files >= limit or size >= _BATCH_BYTES:
            yield batch
            batch, files, size, limit = [], 0, 0, min(_BATCH_FILES, 4 * files)
    if batch:
        yield batch


class _Move:
    """One run's way into the archive."""

    def __init__(
        self, session: Session, job: LockedRun, destination: Destination, plan: gate.PrunePlan
    ) -> None:
        self._session, self._job, self._destination, self._plan = session, job, destination, plan
        self._remover = prune.Remover(replace(job, progress=lambda _: None), None)
        self.outcome = self._remover.outcome
        self.recorded = False  # or something has gone, on a disk with no room for the record
        self._unfinished = [c for c in job.scan.changes if c.shelf and c.stage == "started"]
        self._change: Change | None = None
        self._waiting: list[Receipt] = []  # for room in the run

    def choose_place(self, going: Sequence[Checkpoint]) -> str:
        job, destination = self._job, self._destination
        read_back = self._session.options.depth is Depth.data
        for place in destination.places(job.storage, job.scan):
            self._packer = packing.Packer(job, destination.storage, place, read_back)
            if self._packer.fits(going):
                break
        destination.prepare(place, uploads.traits(job.storage, job.root))
        change, shelf = job.open_change(journal.ARCHIVE), Shelf(place, destination.address)
        if change.shelf and change.shelf[:2] != shelf[:2]:
            name = events.new_name(job.storage, job.root, change.kind.name)
            change = Change(name, change.kind, "started", job.author.time, change.format)
        self._authors = change.authors  # before this command
        self._change = replace(change, shelf=self._retiring(change.shelf or shelf))
        return place

    def _retiring(self, shelf: Shelf) -> Shelf:
        job, plan, run = self._job, self._plan, self._job.scan.run
        if plan.fate is not Stops.RETIRE or archived.retired(job.scan):
            return shelf
        latest = resume.latest(run)
        point = run.checkpoints[plan.remove[-1] if latest is None else latest]
        # Those that are to go count too, for as long as a kill leaves them here.
        here = (save.path for c in run.checkpoints for save in c.saves[:1] if not c.gone)
        stayed = {*here} - ({point.saves[0].path} if latest in plan.remove else set())
        first = next((save for save in point.saves if save.presence != "swept"), point.saves[0])
        return shelf._replace(
            resume=job.relative(first.path), stayed=tuple(sorted(map(job.relative, stayed)))
        )

    def everything(self, going: Sequence[Checkpoint], others: Sequence[File]) -> None:
        for batch in _batches(going):
            yours = [file for c in batch for save in c.saves for file in save.user_files]
            try:
                batch, receipt = self._copy(batch, [*others, *yours])
            except StorageError as error:
                reworded(error, "--to-option")
                raise
            others = ()
            if self._plan.fate is Stops.RETIRE and going[-1] in batch:
                self._require_still_stopped()
            self._delete(batch, receipt)
            self._remover.require_all_went(begun_before=True)

    def _copy(
        self, batch: list[Checkpoint], others: Sequence[File]
    ) -> tuple[list[Checkpoint], Receipt]:
        job, packer, destination = self._job, self._packer, self._destination
        assert self._change is not None
        while True:
            try:
                parcels = tuple(packer.pack(batch))
                break
            except (BadSource, Missing):  # as when a live trainer's rotation was faster
                if not (late := [c for c in batch if not packer.is_intact(c)]):
                    raise
                self.outcome.changed.update(save.path for c in late for save in c.saves)
                batch = [c for c in batch if c not in late]
        format, place = job.scan.run.format, packer.place
        receipt = Receipt(
            self._change.name, format, job.root, place, destination.address, parcels,
            *packer.add(others),
        )  # fmt: skip
        # In an archive tier it can be written and not read.
        with suppress(Archived):
            receipts.write(destination.storage, place, receipt)
        return batch, receipt

    def _require_still_stopped(self) -> None:
        """A copy can take hours, and a job that was started meanwhile needs its resume point."""
        job, options = self._job, replace(self._session.options, depth=Depth.files)
        before = {save.path: save.mtime for c in job.scan.run.checkpoints for save in c.saves}
        now = load.scan(discover.again(job.storage, job.scan.site, options), options).run
        for save in (save for c in now.checkpoints for save in c.saves if save.files):
            if (save.mtime or 0) > (before.get(save.path) or 0):
                raise StorageError(
                    f"{save.path} was written meanwhile, so the newest checkpoints stay. "
                    "Stop the job first, or give a rule in place of --whole-run."
                )

    def _delete(self, batch: Sequence[Checkpoint], receipt: Receipt) -> None:
        job, change = self._job, self._change
        assert change is not None and change.shelf is not None
        saves = [save for c in batch for save in c.saves]
        known = {one.path: one for one in change.shelf.checkpoints}
        for one in (parcel.what for parcel in receipt.parcels):
            if one.path not in known or one.bytes >= known[one.path].bytes:
                known[one.path] = one
        resume_point = change.shelf.resume
        change = job.with_saves(change, map(job.entry, saves))
        sizes = {save.path: job.freed[save.path] for save in saves}
        change = job.signed(replace(change, authors=self._authors), sizes)
        shelf = change.shelf._replace(checkpoints=(*known.values(),)) if change.shelf else None
        self._change = replace(change, shelf=shelf)
        self._waiting.append(receipt)
        units = [c.saves for c in batch]
        # On a full disk the oldest go first, to make room for the record.
        while not self._record() and units:
            if any(job.relative(save.path) == resume_point for save in units[0]):
                raise DiskFull(self._no_room())  # with neither, the run would pass for a new one
            self._publish(receipt)
            self.recorded = True
            self._remover.remove([units.pop(0)])
        if units:
            self._publish(receipt)
            self._remover.remove(units)

    def _publish(self, receipt: Receipt) -> None:
        listed = [one for parcel in receipt.parcels for one in parcel.listed]
        with suppress(Archived):
            self._destination.publish(receipt.place, receipt.format, self._session.options, listed)

    def _record(self) -> bool:
        job = self._job
        assert self._change is not None
        try:
            while self._waiting:
                receipts.write(job.storage, job.root, self._waiting[0])
                del self._waiting[0]
            job.record(self._change)
        except DiskFull:
            return False
        self.recorded = True
        return True

    def _no_room(self) -> str:
        return (
            f"{self._job.root} has no room for the record of its archive. What was copied is in "
            f"{self._packer.place}, which `ckptctl restore` takes as --from."
        )

    def finish(self, live: bool) -> None:
        job, outcome, run = self._job, self.outcome, self._job.scan.run
        self.recorded |= bool(self._unfinished)
        if self._waiting and not self._record():
            raise Unfinished(self._no_room())
        # A retired run keeps its state files as the trainer left them, for the day it returns.
        if self._plan.fate is not Stops.RETIRE:
            stale = {s.path for c in run.checkpoints for s in c.saves if s.presence == "pruned"}
            stale -= {s.path for c in run.checkpoints for s in c.saves if s.files}
            stale -= {series.pointer for series in run.series}
            prune.rewrite(job, prune.state_edits(job, stale | outcome.gone, live, outcome), outcome)
        if change := self._change or next(reversed(self._unfinished), None):
            prune.finish(job, change, self._unfinished, outcome)
        if self._change and (left := self._packer.passed_by):
            outcome.notes.append(
                f"Not copied, as unreadable, changing or already there with other content: "
                f"{text.some(left, 3)}."
            )
