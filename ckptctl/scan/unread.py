"""What may be a save and is not read: files of other formats, and paths that lead nowhere."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, takewhile
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import signatures
from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.records import DIRECTORY, journal
from ckptctl.scan import models, suspects
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.models import Model
from ckptctl.scan.suspects import Owner
from ckptctl.storage import Listing, Missing, Storage, is_denied

SNAPSHOTS = (".snapshot", ".snapshots")
NOT_SEARCHED = {DIRECTORY, ".git", *SNAPSHOTS, ".zfs", "lost+found"}
UNREAD_HINT = "Such files are never resumed from or deleted. If they are not saves, pass --exclude."
UNREACHABLE_HINT = "Check the mount and the permissions. If it holds no save, pass --exclude."
_SAMPLE = 4  # of files whose names differ only in digits, this many from each end are opened
_LIKELY_OPENED = 100  # in one directory; further likely files are taken for saves unopened


class Unread(NamedTuple):
    """A file that may be a save, in no format that is read."""

    path: str
    bytes: int


class Unreachable(NamedTuple):
    """A dangling link, or a path closed to this user, that could hold saves."""

    path: str
    cause: str
    named_like_saves: bool

    @property
    def error(self) -> StorageError:
        return StorageError(f"{self.message} {UNREACHABLE_HINT}")

    @property
    def message(self) -> str:
        return f"{self.path} could hold saves, and {self.cause}."


class PassedOver(NamedTuple):
    unread: tuple[File, ...] = ()
    unreachable: tuple[Unreachable, ...] = ()
    lost: tuple[tuple[str, str], ...] = ()  # links such as `best`, each with its absent target
    final_model: tuple[File, ...] = ()  # what a finished job exported beside its saves
    runs: tuple[str, ...] = ()  # other runs, whose files a quick search took for unread
    unsearched: int = 0  # directories that a quick search had no room for
    models: tuple[Model, ...] = ()  # their weights are `unread` too: a job may resume from any
    event_files: bool = False  # one of TensorBoard's was seen
    adapters: tuple[str, ...] = ()  # each directory met that has an adapter's configuration
    left_out: tuple[str, ...] = ()  # the directories that --exclude kept the search from

    @property
    def unknown(self) -> tuple[File, ...]:
        """What is worth the warning `unread`."""
        return models.others(self.unread, self.models)


def sizes(files: Iterable[File]) -> tuple[Unread, ...]:
    return tuple(sorted({Unread(file.path, file.size) for file in files}))


def describe(files: Collection[File], top: str = "") -> str:
    """`3 files (1.2 GB) that may be saves, such as last.ckpt`: the newest is named."""
    newest = max(files, key=lambda file: (file.mtime, file.size, file.path))
    name = newest.path.removeprefix(f"{top}/") if top else newest.path
    size = text.size(sum(file.size for file in files))
    if len(files) == 1:
        return f"{name} ({size}), which may be a save"
    where = _by_directory(files, top) if top else ""
    return f"{len(files):,} files ({size}) that may be saves, such as {name}{where}"


def _by_directory(files: Collection[File], top: str) -> str:
    """Where the files part ways, the largest directory first."""
    folders = [file.path.removeprefix(f"{top}/").split("/")[:-1] for file in files]
    shared = takewhile(lambda names: len({*names}) == 1, zip(*folders, strict=False))
    depth, totals = len([*shared]) + 1, Counter[str]()
    for parts, file in zip(folders, files, strict=True):
        if len(parts) >= depth:
            totals["/".join(parts[:depth])] += file.size
    named = [f"{name} ({text.size(size)})" for name, size in totals.most_common()]
    return f"; in {text.some(named, 10)}" if named[1:] else ""


class Search:
    """Collects from the directories at or under `top`."""

    def __init__(self, storage: Storage, top: str, exclusion: Exclusion, in_run: bool) -> None:
        self.storage, self.exclusion, self.in_run = storage, exclusion, in_run
        self.top, self.real_top = top, storage.real(top).rstrip("/")
        self.unread: dict[str, File] = {}
        self.unreachable: dict[str, Unreachable] = {}
        self.lost: dict[str, str] = {}
        self._event_files = False
        self._adapters, self._left_out = list[str](), list[str]()
        self._models: dict[str, Model] = {}
        self._pruned: dict[str, set[str]] = {}

    def is_met(self, target: str) -> bool:
        """Whether a link leads to something that the search meets under its own name."""
        below = target.removeprefix(self.real_top)
        return below != target and below[:1] in ("", "/") and "/." not in below

    def was_pruned(self, path: str) -> bool:
        """Whether a path is among the user's things that a prune left of a save."""
        root = path
        while len(root := root.rpartition("/")[0]) >= len(self.top):
            if root not in self._pruned:
                try:
                    changes = journal.removals(journal.read(self.storage, root))
                except StorageError:
                    changes = []  # the run reports it
                self._pruned[root] = {f"{root}/{save.path}" for c in changes for save in c.saves}
            if not self._pruned[root].isdisjoint(text.ancestry(path)):
                return True
        return False

    def files(self, listing: Listing, names: Iterable[str], owner: Owner) -> None:
        base = listing.path.rstrip("/")
        if DIRECTORY not in base.split("/") and (model := models.at(self.storage, listing)):
            self._models[base] = model
        unsure: dict[tuple[bool, str], list[File]] = {}
        for name in names:
            self._event_files |= "tfevents" in name
            trace = name in suspects.TRACES and owner != "software" and not self.in_run
            by_name, path = trace or suspects.is_save(name, owner), f"{base}/{name}"
            if by_name is False or self.exclusion.matches(path):
                continue
            if name in listing.links and self.is_met(listing.links[name]):
                continue
            try:
                file = listing.files[name]
            except Missing:
                continue
            except StorageError as error:
                self.closed(path, owner, error)
                continue
            verdict = by_name or suspects.by_size(name, file.size, owner)
            if verdict:
                self.unread[path] = file
            elif verdict is None:
                likely = suspects.is_likely(name, file.size, owner)
                unsure.setdefault((likely, re.sub(r"\d+", "0", name)), []).append(file)
        for key in [key for key in unsure if key[0]][_LIKELY_OPENED:]:
            self.unread.update((file.path, file) for file in unsure.pop(key))
        groups = [(likely, sorted(group)) for (likely, _), group in unsure.items()]
        found = self.storage.each(lambda group: self._any_save(*group), groups)
        for _, group in compress(groups, found):
            self.unread.update((file.path, file) for file in group)

    def _any_save(self, likely: bool, files: list[File]) -> bool:
        for file in dict.fromkeys(files[:_SAMPLE] + files[-_SAMPLE:]):
            try:
                head = self.storage.read(file.path, 0, signatures.HEAD_BYTES)
            except Missing:
                continue
            except StorageError:
                return True  # not knowing is no proof
            if signatures.may_hold_tensors(head):
                return True
            if likely and not (signatures.is_text(head) or signatures.is_program(head)):
                return True
        return False

    def dangling(self, listing: Listing, names: Iterable[str], owner: Owner) -> None:
        for name in names:
            path, target = f"{listing.path.rstrip('/')}/{name}", listing.links[name]
            holds = suspects.link_holds_saves(name, target, owner)
            if holds is False or self.exclusion.matches(path) or self.storage.kind(path):
                continue
            # A link such as `best` outlives its save, or a move of the run. No mount is missing.
            alias, beside = suspects.is_alias(name), text.name(target) in listing.dirs
            is_loop = target == f"{self.storage.real(listing.path)}/{name}"
            if alias and beside:
                continue
            if self.is_met(target) and (alias or is_loop):
                if self.in_run and not is_loop:
                    self.lost[path] = target
                if not self.in_run and (holds or suspects.is_save(text.name(target))):
                    self.unread[path] = File(path, 0, 0.0, "")
            elif not self.was_pruned(listing.path):
                cause = f"is a link to {target}, which is not there"
                self.unreachable[path] = Unreachable(path, cause, bool(holds) and not alias)

    def closed(self, path: str, owner: Owner, error: StorageError) -> None:
        if not is_denied(error):
            raise error
        holds = suspects.holds_saves(text.name(path), owner)
        if holds is not False and not self.was_pruned(path):
            self.unreachable[path] = Unreachable(path, "you may not read it", bool(holds))

    def below(self, listing: Listing) -> Iterator[str]:
        if models.has_adapter(listing):
            self._adapters.append(listing.path)
        for name in sorted({*listing.dirs} - NOT_SEARCHED):
            if self.exclusion.matches(path := f"{listing.path.rstrip('/')}/{name}"):
                self._left_out.append(path)
            else:
                yield name

    def result(self) -> PassedOver:
        return PassedOver(
            tuple(sorted(self.unread.values())),
            tuple(sorted(self.unreachable.values())),
            tuple(sorted(self.lost.items())),
            models=self.models(),
            event_files=self._event_files,
            adapters=tuple(self._adapters),
            left_out=tuple(self._left_out),
        )

    def models(self) -> tuple[Model, ...]:
        """Less those whose weights are a run's, or are left out of the search."""
        found = (m for m in self._models.values() if any(f.path in self.unread for f in m.weights))
        return tuple(sorted(found))
