"""Bring archived checkpoints back. It overwrites nothing, and leaves the archive as it is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptctl import records, text
from ckptctl.changes import destination, packing
from ckptctl.changes.common import LockedRun, content, contents
from ckptctl.errors import InputError, StorageError
from ckptctl.formats import registry
from ckptctl.model import Checkpoint, File
from ckptctl.records.receipts import Parcel, Receipt, Stored
from ckptctl.records.shelf import Shelved
from ckptctl.scan.load import Scan
from ckptctl.storage import Conflict, Storage
from ckptctl.storage.transfer import BadSource, Order, Transfer


class Wanted(NamedTuple):
    parcel: Parcel
    receipt: Receipt

    @property
    def step(self) -> int | None:
        return self.parcel.what.step


@dataclass
class Source:
    """One place in an archive, as it is now."""

    storage: Storage
    place: str
    files: Mapping[str, File] = field(init=False)

    def __post_init__(self) -> None:
        found = contents(self.storage, self.place)[0]
        self.files = {file.path[len(self.place) + 1 :]: file for file in found}

    def fault(self, needed: Iterable[Stored]) -> str | None:
        if not self.files:
            return f"there is nothing at {self.place}. If the archive has moved, pass --from"
        for one in needed:
            file = self.files.get(one.path)
            if file is None or file.size != one.size:
                fault = "is missing" if file is None else f"has {file.size:,} of {one.size:,} bytes"
                return f"{self.place}/{one.path} {fault}. Put it back from a backup of the archive"
        return None


class Sources:
    def __init__(self, url: str | None, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._open: dict[str, Source] = {}

    def of(self, receipt: Receipt) -> Source:
        url = self._url or receipt.place
        if url not in self._open:
            options = dict(self._options)
            if not self._url and not destination.address(url, options):
                options = destination.address(url, receipt.address) | options
            self._open[url] = Source(*destination.connect(url, options, "--from-option"))
        return self._open[url]


def _is_mark(path: str, format: str) -> bool:
    """Of a strip, which a full copy of the same save takes back."""
    return text.name(path) == registry.get(format).stripped_mark()


def _content(one: Wanted) -> set[tuple[str, str]]:
    files = one.parcel.files
    return {(f.path, f.sha256) for f in files if not _is_mark(f.path, one.receipt.format)}


def unmark(job: LockedRun, parcels: Sequence[Parcel]) -> None:
    """Call once they have all their files."""
    mark = registry.get(job.scan.run.format).stripped_mark()
    for parcel in parcels if mark else ():
        for name in {f"{save}/{mark}" for save in parcel.saves} - {f.path for f in parcel.files}:
            records.files.remove(job.storage, job.root, f"{job.root}/{name}")


def choose(root: str, held: Sequence[Receipt], steps: Sequence[int]) -> list[Wanted]:
    """Newest first, so that a run can resume before all of it is back."""
    found: dict[str, Wanted] = {}
    for new in (Wanted(parcel, receipt) for receipt in held for parcel in receipt.parcels):
        name = new.parcel.what.path
        old = found.get(name)
        # What a kill or a strip left of a checkpoint can follow it into the archive.
        if not old or not _content(new) < _content(old):
            found[name] = new
    if not found:
        raise InputError(f"Nothing of {root} is on record as archived. See: ckptctl log {root}")
    have = sorted({one.step for one in found.values() if one.step is not None})
    for step in set(steps).difference(have):
        raise InputError(f"Step {step} of {root} is not archived. There: {text.steps(have)}.")
    chosen = [one for one in found.values() if not steps or one.step in steps]
    return sorted(chosen, key=lambda one: (one.parcel.what.time or 0, one.step or 0), reverse=True)


def lacking(storage: Storage, scan: Scan, parcel: Parcel) -> list[Stored] | None:
    """The files that the run lacks. None if a save of the same name has been written since."""
    root, files = scan.run.path, parcel.files
    paths, names = {f"{root}/{p}" for p in parcel.saves}, {f"{root}/{f.path}" for f in files}
    here = storage.each(storage.stat, [f"{root}/{one.path}" for one in files])
    pairs = [(one, file) for one, file in zip(files, here, strict=True) if file]
    saves = (save for c in scan.run.checkpoints for save in c.saves if save.path in paths)
    strangers = (file.path for save in saves for file in save.files if file.path not in names)
    if not all(_is_mark(path, scan.run.format) for path in strangers):
        return None
    if any(one.size != file.size for one, file in pairs):
        return None
    unsure = [(one, f) for one, f in pairs if not one.like.dates(f.mtime)]
    digests = Transfer(storage, storage).digests(storage, [file for _, file in unsure])
    if any(one.sha256 != digest for (one, _), digest in zip(unsure, digests, strict=True)):
        return None
    return [one for one, file in zip(files, here, strict=True) if not file]


def overtakes(parcel: Parcel, latest: Checkpoint | Shelved) -> bool:
    """Whether a trainer that loads its highest or newest save would take it for the latest."""
    what = parcel.what
    if what.phase == latest.phase and what.step is not None and latest.step is not None:
        return what.step > latest.step
    return (what.time or 0) > (latest.time or 0)


def fetch(job: LockedRun, source: Source, parcel: Parcel, needed: Sequence[Stored]) -> None:
    """All of a checkpoint, or none of it."""
    markers = {one.path for one in parcel.markers}
    new = [name for name in parcel.directories if not job.storage.kind(f"{job.root}/{name}")]
    try:
        packing.make_directories(job.storage, job.root, parcel.directories)
        # Markers last, so that a kill leaves nothing that looks whole and is not.
        _copy(job, source, [one for one in needed if one.path not in markers])
        _copy(job, source, [one for one in needed if one.path in markers])
    except (StorageError, KeyboardInterrupt) as error:
        if not isinstance(error, Conflict):  # then the trainer is writing there
            with suppress(StorageError):
                _take_back(job, needed, new)
        raise


def _copy(job: LockedRun, source: Source, files: Sequence[Stored]) -> None:
    transfer = Transfer(source.storage, job.storage, packing.renewing(job.lock, job.progress))
    orders = [Order(source.files[f.path], f"{job.root}/{f.path}", f.like, f.sha256) for f in files]
    transfer.copy(job.root, orders)


def _take_back(job: LockedRun, files: Sequence[Stored], directories: Sequence[str]) -> None:
    """Only copies that are known by their bytes to be ours."""
    storage = job.storage
    found = [(one, storage.stat(f"{job.root}/{one.path}")) for one in files]
    here = [(one, file) for one, file in found if file and file.size == one.size]
    digests = Transfer(storage, storage).digests(storage, [file for _, file in here])
    ours = [file for (one, file), sha in zip(here, digests, strict=True) if one.sha256 == sha]
    storage.delete(job.root, ours)
    for name in sorted(directories, reverse=True):
        storage.remove_directory(job.root, f"{job.root}/{name}")


def others(
    storage: Storage, root: str, held: Iterable[Receipt], under: Sequence[str] | None
) -> list[Receipt]:
    """Each receipt with only those of the user's files that are no longer in the run."""
    found, seen = [], set[str]()
    for receipt in reversed([*held]):
        own = [one for one in receipt.others if one.path not in seen]
        if under is not None:
            own = [one for one in own if not {*under}.isdisjoint(text.ancestry(one.path))]
        seen.update(one.path for one in own)
        here = storage.each(storage.kind, [f"{root}/{one.path}" for one in own])
        if gone := tuple(one for one, kind in zip(own, here, strict=True) if kind is None):
            found.append(receipt._replace(others=gone))
    return found


def fetch_others(job: LockedRun, source: Source, receipt: Receipt) -> list[str]:
    """Returns those that the archive no longer has as they were."""
    above = {path for one in receipt.others for path in text.ancestry(one.path)}
    needed = {name: like for name, like in receipt.directories.items() if name in above}
    packing.make_directories(job.storage, job.root, needed)

    def copied(files: Sequence[Stored]) -> bool:
        with suppress(BadSource, Conflict):
            if all(one.path in source.files for one in files):
                _copy(job, source, files)
                return True
        return False

    if copied(receipt.others):
        return []
    return [f"{source.place}/{one.path}" for one in receipt.others if not copied([one])]


def state_edits(
    storage: Storage, scan: Scan, parcels: Sequence[Parcel]
) -> dict[str, tuple[bytes | None, bytes]]:
    """By name, each state file that lacks an entry of these checkpoints: as it is, and with it."""
    format, root = registry.get(scan.run.format), scan.run.path
    groups = destination.by_state_file([one for p in reversed(parcels) for one in p.listed])
    contents = storage.each(lambda name: content(storage, root, name), [*groups])
    edits = {}
    for name, before in zip(groups, contents, strict=True):
        after = format.relist(before, groups[name], point=False)
        if after is not None and after != before:
            edits[name] = before, after
    return edits


def relist(job: LockedRun, parcels: Sequence[Parcel], live: bool) -> list[str]:
    """Returns notes on the state files that stayed as they were."""
    storage, root = job.storage, job.root
    edits = state_edits(storage, job.scan, parcels)
    if edits and live and not storage.swaps:
        return [
            "The job is live, so its state files do not list what came back. The files can be "
            "loaded; to list them, restore again with --stopped once it has ended."
        ]

    def one(name: str) -> str | None:
        path = f"{root}/{name}"
        why = "it is a symbolic link" if path in job.scan.links else storage.try_rewrite(root, path)
        try:
            if not why:
                storage.replace(root, path, *edits[name])
        except Conflict:
            why = "it changed meanwhile, so restore again"
        return why and f"{path} does not list what came back: {why}."

    job.lock.confirm()
    return [*filter(None, storage.each(one, [*edits]))][:3]
