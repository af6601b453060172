"""A bucket's keys as directories."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ckptctl.model import File
from ckptctl.storage.base import Listing
from ckptctl.storage.client import plain


class Entry(NamedTuple):
    """An object. A key that ends in a slash is a directory: a marker or a common prefix."""

    key: str
    size: int = 0
    mtime: float = 0.0
    version: str = ""
    archived: bool | None = False  # None: a listing cannot tell

    def file(self, path: str) -> File:
        return File(path, self.size, self.mtime, self.version)


def as_directories(path: str, entries: Iterable[tuple[str, Entry]]) -> dict[str, Listing]:
    """Each entry comes after its name relative to `path`."""
    tree: dict[str, tuple[dict[str, File], set[str]]] = {path: ({}, set())}
    cold: dict[tuple[str, bool | None], set[str]] = {}
    for relative, entry in entries:
        parent, slash, name = relative.rpartition("/")
        at = f"{path}/{parent}" if slash else path
        if at not in tree:
            above = path
            for part in parent.split("/"):
                if not plain(part):  # no path leads to a key such as a//b
                    break
                tree[above][1].add(part)
                above = f"{above}/{part}"
                tree.setdefault(above, ({}, set()))
        if at in tree and name not in ("", ".", ".."):
            tree[at][0][name] = entry.file(f"{at}/{name}")
            if entry.archived is not False:
                cold.setdefault((at, entry.archived), set()).add(name)
    for files, dirs in tree.values():
        for name in dirs & files.keys():
            if not files[name].size:  # some tools write a marker with no slash
                del files[name]
    return {
        at: Listing(at, files, dirs, {}, cold.get((at, True), ()), cold.get((at, None), ()))
        for at, (files, dirs) in tree.items()
    }
