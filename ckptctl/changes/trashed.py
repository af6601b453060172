"""What one change has in the trash, and what stands where it came from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ckptctl.model import File
from ckptctl.records.journal import Change, Entry
from ckptctl.storage import Missing, Storage, Tree


class Trash:
    """Paths are relative, to the run and to the change's trash alike."""

    def __init__(self, storage: Storage, root: str, change: Change) -> None:
        self.root, self.change, self.path = root, change, change.trash(root)
        self.entries = {entry.path: entry for entry in change.saves if entry.target is None}
        self.files: dict[str, File | None] = {}  # None for a link, or a save that moves whole
        self.storage, self._tree = storage, Tree(storage)
        self._tree.preload(self.path)
        saves = self.entries.keys() & set(change.directories)
        whole = [path for path in saves if storage.must_move_whole(f"{self.path}/{path}")]
        self.files |= dict.fromkeys(whole)
        inside = tuple(f"{self.path}/{path}/" for path in whole)
        for listing in self._tree.walk(self.path, pass_closed=bool(whole)):
            if f"{listing.path}/".startswith(inside):
                continue
            for name in {*listing.files, *listing.links}:
                file = None if name in listing.links else listing.files[name]
                self.files[f"{listing.path}/{name}"[len(self.path) + 1 :]] = file

    def owner(self, path: str) -> Entry | None:
        """The save that a file or directory is part of: its prefix, or a directory above it."""
        path = self.change.owners.get(path, path)
        entry = self.entries.get(path) or self.entries.get(path.rpartition(".")[0])
        while entry is None and (path := path.rpartition("/")[0]):
            entry = self.entries.get(path)
        return entry

    def occupied(self) -> Iterator[tuple[str, str]]:
        """Each file that cannot simply go back, with the path in the run that is in its way."""
        for path in sorted(self.files):
            directory, names = self.root, path.split("/")
            for left, name in enumerate(names, 1 - len(names)):
                listing, directory = self._tree.list(directory), f"{directory}/{name}"
                is_directory = name in listing.dirs and name not in listing.links
                if left and is_directory:
                    continue
                if is_directory or name in listing.files or name in listing.links:
                    yield path, directory
                break

    def half_moved(self, path: str) -> bool:
        """A store moves by a copy and a delete, so a kill can leave a file in both places."""
        storage, copy = self.storage, self.files[path]
        with suppress(Missing):
            home = self._tree.stat(f"{self.root}/{path}")
            if copy and home and copy.size == home.size and self.change.unfinished:
                lag = (copy.mtime - home.mtime) * (1 if self.change.stage == "started" else -1)
                return storage.remote and (lag > 0 or (lag == 0 and storage.swaps))
        return False

    def clashes(self) -> Iterator[tuple[str, str]]:
        return (found for found in self.occupied() if not self.half_moved(found[0]))
