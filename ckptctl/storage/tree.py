"""The listings of one look at storage, each made once."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage.base import Listing, Storage, is_denied


class _Ahead(NamedTuple):
    """One flat listing, which the trees of all the runs in it share."""

    top: str
    listings: Mapping[str, Listing]
    time: float
    branch: str  # the part that one tree is for


class Tree:
    def __init__(self, storage: Storage, ahead: _Ahead | None = None) -> None:
        self.storage = storage
        self._listings: dict[str, Listing] = {}
        self._files: dict[str, File | None] = {}
        self._flat: set[str] = set()
        self._ahead = ahead
        if ahead:
            self._flat.add(ahead.branch)
            self._listings = {listing.path: listing for listing in self.walk(ahead.branch)}

    @classmethod
    def ahead(cls, storage: Storage, path: str, most: int) -> Tree | None:
        """All under `path`, listed before it is needed. None if that is `most` files or more."""
        began, listings = time.monotonic(), storage.list_flat(path, most)
        return cls(storage, _Ahead(path, listings, began, path)) if listings else None

    def branch(self, path: str) -> Tree:
        """Of a tree that was listed ahead, the part at and under `path`."""
        assert self._ahead
        return Tree(self.storage, _Ahead(*self._ahead[:3], path))

    @property
    def age(self) -> float | None:
        """The seconds since it was listed ahead, if it was. A live job may have gone on since."""
        return None if self._ahead is None else time.monotonic() - self._ahead.time

    def list(self, path: str) -> Listing:
        if path not in self._listings:
            if self._ahead and f"{path}/".startswith(f"{self._ahead.top}/"):
                return self._ahead.listings.get(path) or Listing(path, {})
            self.refresh(path)
        return self._listings[path]

    def list_if_open(self, path: str) -> Listing:
        """A directory that is closed to this user shows nothing."""
        try:
            return self.list(path)
        except StorageError as error:
            if not is_denied(error):
                raise
            return Listing(path, {})

    def has(self, path: str) -> bool:
        return path in self._listings

    def refresh(self, path: str) -> Listing:
        listing = self._listings[path] = self.storage.list(path)
        return listing

    def stat(self, path: str) -> File | None:
        """From the directory's listing if there is one, so as to save a request."""
        directory, _, name = path.rpartition("/")
        if directory in self._listings:
            return self._listings[directory].files.get(name)
        if path not in self._files:
            self._files[path] = self.storage.stat(path)
        return self._files[path]

    def preload(self, path: str) -> None:
        """Everything under `path` is about to be needed: list it flat where that is cheaper."""
        if self._flat.isdisjoint(text.ancestry(path)):
            self._flat.add(path)
            self._listings.update(self.storage.list_tree(path))

    def walk(self, path: str, pass_closed: bool = False) -> Iterator[Listing]:
        """`path` and the directories below it, parents first, following no link.

        `pass_closed` leaves out those below it that are closed to this user.
        """
        stack = [path]
        while stack:
            at = stack.pop()
            try:
                if pass_closed and not self.storage.remote:
                    self.storage.kind(f"{at}/.")  # one can be listed, and yet not entered
                listing = self.list(at)
            except StorageError as error:
                if pass_closed and at != path and is_denied(error):
                    continue
                raise
            yield listing
            below = sorted((d for d in listing.dirs if d not in listing.links), reverse=True)
            stack += [f"{listing.path}/{name}" for name in below]

    def _seen(self) -> tuple[Listing, ...]:
        return tuple(self._listings.values())  # another thread may be adding to them

    @property
    def size(self) -> int:
        """How many files have been seen so far."""
        return sum(len(listing.files) for listing in self._seen())

    def archived(self, maybe: bool = False) -> set[str]:
        """Every file seen so far that is in an archive tier, or else those that may be."""
        return {
            f"{listing.path}/{name}"
            for listing in self._seen()
            for name in (listing.maybe_archived if maybe else listing.archived)
        }

    def links(self) -> dict[str, str]:
        """Every symbolic link seen so far, with its real target."""
        return {
            f"{listing.path}/{name}": target
            for listing in self._seen()
            for name, target in listing.links.items()
        }
