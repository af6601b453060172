"""The bytes that a change frees. Every size that a command reports or records is counted here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from ckptctl import text
from ckptctl.model import File
from ckptctl.storage import Storage, sizes


class Freed:
    """One for each command. Ask it before the files go.

    A file with several hard links counts once, with the last of them, and only if all go.
    """

    def __init__(self) -> None:
        self._going: dict[tuple[int, int], set[str]] = {}  # the names that go, of each inode
        self.held = 0  # of the last count, the bytes that other links keep on the disk

    def count(self, storage: Storage, going: Mapping[str, Sequence[File]]) -> dict[str, int]:
        """For each of the things that go, by its path."""
        local, seen = sizes.has_hard_links(storage), set[str]()
        counts = dict.fromkeys(going, 0)
        linked: dict[sizes.Inode, tuple[str, File]] = {}
        paths = [file.path for files in going.values() for file in files] if local else []
        real_directory = cache(storage.real)
        inodes = iter(storage.each(sizes.inode, paths))
        for path, files in going.items():
            for file in files:
                inode = next(inodes, None)
                if file.path in seen:
                    continue
                seen.add(file.path)
                if inode and inode.links > 1:
                    directory, _, name = file.path.rpartition("/")
                    real = f"{real_directory(directory)}/{name}"
                    self._going.setdefault(inode[:2], set()).add(real)
                    linked[inode] = path, file
                elif inode or not local:
                    counts[path] += file.size
        self.held = 0

        def all_go(inode: sizes.Inode) -> bool:
            # An earlier run's names are still there in a preview, and gone in a real change.
            names = [*self._going[inode[:2]]]
            there = storage.each(sizes.inode, names) if len(names) >= inode.links else ()
            return there.count(inode) == inode.links

        for (path, file), goes in zip(
            linked.values(), storage.each(all_go, [*linked]), strict=True
        ):
            if goes:
                counts[path] += file.size
            else:
                self.held += file.size
        return counts

    def notes(self) -> list[str]:
        """On the last count."""
        if not self.held:
            return []
        return [f"{text.size(self.held)} more is not counted, since other hard links hold it."]
