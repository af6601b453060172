"""On an object store, list the directories of a search before it comes to them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from ckptctl.errors import StorageError
from ckptctl.model import Run
from ckptctl.storage import Storage, Tree
from ckptctl.storage.threads import WIDTH

MOST_FILES = 100_000  # in the listing of a whole folder
PAGE = 1000  # files that one request lists
FRESH_SECONDS = 60.0
_FEW = 4  # directories: fewer are as quickly listed one by one


class Lookahead:
    """One flat listing of the folder. Where that is too large, one of each directory, several
    at once. What is too large again is left to the search, so memory is bounded."""

    def __init__(self, storage: Storage, resume_only: bool) -> None:
        self._storage, self._worthwhile = storage, storage.lists_flat and not resume_only
        self._folder: Tree | None = None
        self._next: dict[str, Tree | None] = {}  # None: it is too large

    def expect(self, tree: Tree, folder: str) -> None:
        """It gives up once it has cost as many requests as the subdirectories would."""
        inside = len(tree.list(folder).dirs) if self._worthwhile and tree.has(folder) else 0
        if inside >= _FEW:
            self._folder = self._flat(folder, min(MOST_FILES, 2 * PAGE * inside))

    def tree(self, path: str, parent: Tree | None, following: Iterable[str]) -> Tree:
        """For the search to go on with at `path`. `following` are those that it will want next."""
        if not self._worthwhile:
            return Tree(self._storage)
        if self._folder and not _is_fresh(self._folder):
            self._folder = None
        for source in (self._folder, parent):
            if source and _is_fresh(source) and source.has(path):
                return source.branch(path)
        if path not in self._next or ((own := self._next[path]) and not _is_fresh(own)):
            # Those that wait while the search goes deeper are dropped, and listed again.
            self._next = {p: own for p, own in self._next.items() if own is None}
            paths = [path, *(p for p in islice(following, WIDTH - 1) if p not in self._next)]
            trees = self._storage.each(lambda at: self._flat(at, 2 * PAGE), paths)
            self._next.update(zip(paths, trees, strict=True))
        return self._next.pop(path) or Tree(self._storage)

    def _flat(self, path: str, most: int) -> Tree | None:
        with suppress(StorageError):  # the search meets it again, and knows what it means
            return Tree.ahead(self._storage, path, most)
        return None


def _is_fresh(tree: Tree) -> bool:
    return tree.age is not None and tree.age < FRESH_SECONDS


def may_mislead(tree: Tree, run: Run) -> bool:
    """A listing that is older than the pointer can lack a save, or show one half written."""
    if tree.age is None:
        return False
    saves = (save for checkpoint in run.checkpoints for save in checkpoint.saves)
    return any(series.pointer_fault for series in run.series) or any(s.problem for s in saves)
