"""Copy a run's checkpoints to its place in an archive, and say what was copied."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ckptctl import text
from ckptctl.changes.common import LockedRun, contents
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.model import Checkpoint, File, Save
from ckptctl.records import DIRECTORY, receipts
from ckptctl.records.lock import Lock
from ckptctl.records.receipts import Parcel, Stored
from ckptctl.records.shelf import Shelved
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.load import Scan
from ckptctl.storage import Archived, Conflict, Missing, Storage, Tree, is_denied, uploads
from ckptctl.storage.transfer import BadSource, Order, Transfer
from ckptctl.storage.uploads import Traits


def renewing(lock: Lock, progress: Callable[[int], None]) -> Callable[[int], None]:
    """One file can take longer to copy than a lock lasts."""
    turn = threading.Lock()

    def advance(amount: int) -> None:
        with turn:
            lock.confirm()
        progress(amount)

    return advance


def make_directories(storage: Storage, root: str, directories: Mapping[str, Traits]) -> None:
    """Parents first. A store that has no directories gets none."""
    for name in sorted(directories):
        uploads.make_directory(storage, root, f"{root}/{name}", directories[name])


def other_files(storage: Storage, scan: Scan, exclusion: Exclusion) -> list[File]:
    """All that is in the run and in no save: logs, configuration, pointers, a final model."""
    run, tree = scan.run, Tree(storage)
    saves = [save for checkpoint in run.checkpoints for save in checkpoint.saves]
    taken = {file.path for save in saves for file in save.files}
    taken |= {one.state for one in registry.get(run.format).listed(run, {s.path for s in saves})}
    taken |= {save.path for save in saves if save.directories and save.files}
    taken |= {*scan.passed_over.runs}
    tree.preload(run.path)
    found = []
    for listing in tree.walk(run.path, pass_closed=True):
        for name in (name for name in listing.files if name not in listing.links):
            path = f"{listing.path}/{name}"
            if f"/{DIRECTORY}" in path[len(run.path) :] or uploads.is_staged(path):
                continue
            if taken.isdisjoint(text.ancestry(path)) and not exclusion.covers(path):
                found.append(listing.files[name])
    return found


class Packer:
    def __init__(self, job: LockedRun, target: Storage, place: str, read_back: bool) -> None:
        self._job, self._target, self.place = job, target, place
        progress = renewing(job.lock, job.progress)
        self._transfer = Transfer(job.storage, target, progress, read_back)
        self._stored: dict[str, Stored] = {}  # by the original's path
        self.passed_by: list[str] = []  # others' files that could not be copied

    def _copy(self, files: Iterable[File]) -> None:
        job = self._job
        orders = [
            Order(file, f"{self.place}/{job.relative(path)}", self._traits(path, file.mtime))
            for path, file in {f.path: f for f in files if f.path not in self._stored}.items()
        ]
        for (file, _, like, _), digest in zip(
            orders, self._transfer.copy(self.place, orders), strict=True
        ):
            self._stored[file.path] = Stored(job.relative(file.path), file.size, digest, like)

    def _traits(self, path: str, mtime: float = 0.0) -> Traits:
        return uploads.traits(self._job.storage, path, mtime)

    def _directories(self, files: Iterable[File], more: Iterable[str] = ()) -> dict[str, Traits]:
        job = self._job
        names = {job.relative(f.path).rpartition("/")[0] for f in files}
        names |= {job.relative(path) for path in more if path != job.root}
        above = {path for name in names for path in text.ancestry(name)}
        found = {name: self._traits(f"{job.root}/{name}") for name in sorted(above)}
        make_directories(self._target, self.place, found)
        return found

    def fits(self, checkpoints: Sequence[Checkpoint]) -> bool:
        """Whether each name is free, or has the same bytes already. It writes nothing."""
        there = {file.path for file in contents(self._target, self.place)[0]}
        saves = [save for c in checkpoints for save in c.saves]
        files = (file for save in saves for file in save.files)
        again = [f for f in files if f"{self.place}/{self._job.relative(f.path)}" in there]
        if again and self._would_mix(saves):
            return False
        try:
            self._copy(again)
        except Conflict:
            return False
        return True

    def _would_mix(self, saves: Sequence[Save]) -> bool:
        """A save that is there gains no file: not another attempt's, nor the mark of a strip."""
        relative, held = self._job.relative, dict[str, set[str]]()
        with suppress(Archived):
            for parcel in (p for r in receipts.read(self._target, self.place) for p in r.parcels):
                names = {one.path for one in parcel.files}
                held |= {path: names for path in parcel.saves if names > held.get(path, set())}
        known = ((held.get(relative(save.path)), save.files) for save in saves)
        return any(relative(f.path) not in old for old, files in known if old for f in files)

    def is_intact(self, checkpoint: Checkpoint) -> bool:
        """Whether its files are still those of the plan."""
        storage = self._job.storage
        files = [f for save in checkpoint.saves for f in save.files if f.path not in self._stored]
        now = storage.each(storage.stat, [file.path for file in files])
        return all(new and new[:3] == old[:3] for old, new in zip(files, now, strict=True))

    def pack(self, checkpoints: Sequence[Checkpoint]) -> Iterator[Parcel]:
        """When this yields, every file of the trainer's is there, and has been checked."""
        job, saves = self._job, [save for c in checkpoints for save in c.saves if save.files]
        directories = [
            self._directories(
                (file for save in c.saves for file in save.files if file.path not in self._stored),
                (path for save in c.saves if save.files for path in save.directories),
            )
            for c in checkpoints
        ]
        # Markers last, so that a kill leaves nothing there that looks whole and is not.
        self._copy(file for save in saves for file in save.files[1:])
        self._copy(save.files[0] for save in saves)
        run = job.scan.run
        position = {
            save.path: n for n, c in enumerate(checkpoints) for save in c.saves if save.files
        }
        listed = registry.get(run.format).listed(run, position)
        for n, c in enumerate(checkpoints):
            own = [save for save in c.saves if save.files]
            if not own:
                continue
            # The same name on a second try, when a kill has taken that save's files.
            first = job.relative(next(save for save in c.saves if save.presence != "swept").path)
            yield Parcel(
                Shelved(first, c.step, c.phase, c.time, c.estimated, c.bytes),
                tuple(job.relative(save.path) for save in own),
                tuple(self._stored[save.files[0].path] for save in own),
                tuple(self._stored[file.path] for save in own for file in save.files[1:]),
                directories[n],
                tuple(
                    one._replace(state=job.relative(one.state), save=job.relative(one.save))
                    for one in listed
                    if position[one.save] == n
                ),
            )

    def add(self, files: Sequence[File]) -> tuple[tuple[Stored, ...], dict[str, Traits]]:
        """Files that stay in the run as well, so one that cannot be copied stops nothing."""
        directories = self._directories(files)
        if not self._try(files):
            self.passed_by += [file.path for file in files if not self._try([file])]
        stored = (self._stored.get(file.path) for file in files)
        return tuple(filter(None, stored)), directories

    def _try(self, files: Sequence[File]) -> bool:
        try:
            self._copy(files)
        except (Conflict, BadSource, Missing):
            return False
        except StorageError as error:
            if not is_denied(error):
                raise
            return False
        return True
