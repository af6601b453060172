"""Find the runs at or under a path."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint, StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.records import DIRECTORY
from ckptctl.scan.exclusion import Exclusion
from ckptctl.storage import Listing, Storage, Tree

_SKIPPED = {DIRECTORY, ".git", ".snapshot", ".snapshots", ".zfs", "lost+found"}
_UNKNOWN_SAVE = re.compile(
    r".*\.(ckpt|pt|pth|safetensors|keras|h5|hdf5|distcp|msgpack)|_CHECKPOINT_METADATA"
)


class Found(NamedTuple):
    site: RunLocation
    tree: Tree  # the listings made on the way, so that none is made twice


class Unreadable(NamedTuple):
    path: str
    error: StorageError


class Finder:
    def __init__(
        self, storage: Storage, path: str, options: Options, exclude: Sequence[str] = ()
    ) -> None:
        self.storage, self.path, self.options = storage, path, options
        self.exclusion = Exclusion(exclude, path)
        self.links: dict[str, str] = {}  # every symbolic link met
        self.unknown_save: str | None = None  # a file that may be another trainer's checkpoint
        self._tree = Tree(storage)
        self._named = self._resolve()
        self.at_top = [self._named] if self._named else registry.detect(self._tree, path, options)

    def _resolve(self) -> RunLocation | None:
        kind = self.storage.kind(self.path)
        if kind is None:
            raise InputError(
                f"{self.path} does not exist. Check the spelling and the mount; "
                "for a job that has yet to start, create it first."
            )
        if kind == "file" and self.storage.stat(self.path) is None:
            raise InputError(f"{self.path} is not a regular file. Name a run or its state file.")
        # A link with another name can still lead into a larger run.
        spellings = [self.path, *([self.storage.real(self.path)] if kind == "dir" else [])]
        for path in dict.fromkeys(spellings):
            site = registry.detect_named(self._tree, path, kind == "file", self.options)
            if site and (path == self.path or site.part_of):
                return site
        return None

    def walk(self) -> Iterator[Found | Unreadable]:
        """Parents first, in name order. Only one run's listings are held at a time."""
        if self._named:
            yield Found(self._named, self._tree)
            return
        top = self.storage.real(self.path)
        seen: set[str] = set()
        # Links wait until last, so that a run with two names goes by its real one.
        pending, linked = [self.path], list[str]()
        while pending or linked:
            path = pending.pop() if pending else linked.pop(0)
            real = self.storage.real(path)
            if real in seen or (real != top and f"{top}/".startswith(f"{real.rstrip('/')}/")):
                continue
            seen.add(real)
            tree = self._tree if path == self.path else Tree(self.storage)
            try:
                sites = (
                    self.at_top if path == self.path else registry.detect(tree, path, self.options)
                )
                listing = tree.list(path)
                members = {name for site in sites for name in site.members}
                below = self._below(tree, listing, members)
            except StorageError as error:
                yield Unreadable(path, error)
                continue
            for site in sites:
                yield Found(site, tree)
            seen.update(self.storage.real(f"{path}/{name}") for name in members)
            self.links.update(tree.links())
            if not sites and self.unknown_save is None:
                name = next(filter(_UNKNOWN_SAVE.fullmatch, listing.files), None)
                self.unknown_save = name and f"{path}/{name}"
            base = path.rstrip("/")
            pending += [f"{base}/{name}" for name in reversed(below) if name not in listing.links]
            linked += [f"{base}/{name}" for name in below if name in listing.links]

    def _below(self, tree: Tree, listing: Listing, members: set[str]) -> list[str]:
        return [
            name
            for name in sorted(listing.dirs)
            if name not in members
            and name not in _SKIPPED
            and not self.exclusion.matches(f"{listing.path}/{name}")
            and not registry.is_scratch(tree, listing, name)
        ]

    def one(self) -> Found:
        """The run that the path is, or the only one that it holds."""
        found = [Found(site, self._tree) for site in self.at_top]
        if not found:
            for item in self.walk():
                if isinstance(item, Unreadable):
                    raise item.error
                found.append(item if not found else item._replace(tree=self._tree))
        if not found:
            raise self.nothing()
        if len(found) > 1:
            names = text.some([f"{item.site.path} ({item.site.format})" for item in found], 10)
            raise InputError(f"{self.path} holds {len(found)} runs; name one of them: {names}.")
        require_whole(found[0].site)
        return found[0]

    def nothing(self) -> NothingSaved | NoUsableCheckpoint:
        if self.unknown_save:
            return NoUsableCheckpoint(
                f"{self.path} holds no run that ckptctl reads, but {self.unknown_save} may be a "
                "checkpoint in another format. Look at it before you start afresh."
            )
        return NothingSaved(f"Nothing has been saved in {self.path}.")


def require_whole(site: RunLocation) -> None:
    if site.part_of:
        raise InputError(
            f"{site.path} is only a part of the run {site.part_of}. "
            "Name that run: its parts resume and are pruned together."
        )


def again(storage: Storage, site: RunLocation, options: Options) -> Found:
    """The same run as storage has it now: it may have gained a rank or a save."""
    tree = Tree(storage)
    if site.state_file is None and site.part_of is None:
        fresh = registry.detect(tree, site.path, options)
        site = next((other for other in fresh if other.format == site.format), site)
    return Found(site, tree)
