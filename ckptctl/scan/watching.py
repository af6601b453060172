"""Note what a scan asks of storage, so that a later look can tell that the answers are the same.

No format has to say what its result rests on: a state file, a record in the directory above and a
save in another run are all covered, and a log that no one read may grow.
"""

from __future__ import annotations

import marshal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from hashlib import blake2b
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar, cast

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.scan import forking
from ckptctl.storage import Listing, Storage, Tree, is_denied
from ckptctl.storage.base import LazyFiles, Stamp

T = TypeVar("T")

# A file that changes twice within one tick of its disk's clock keeps its version. In nanoseconds:
_TICK = 10**7
_COARSE_TICK = 2 * 10**9  # where times are whole seconds, as on Lustre
_FILES_PER_READ = 10  # to stat so many takes as long as to check one save
_DENIED = "denied"
_QUESTIONS = ("kind", "real", "directory_time", "is_archived")


class Answer(NamedTuple):
    question: str  # "list", "stat", or one of `_QUESTIONS`
    path: str
    digest: str
    files: str = ""  # for "list": a 1 for each of the sorted names whose file was looked at


def digest(value: Any) -> str:
    """For plain values. Version 2 of `marshal` does not depend on which objects are shared."""
    return blake2b(marshal.dumps(value, 2), digest_size=16).hexdigest()


def _of_listing(listing: Listing, names: Sequence[str], stamps: Sequence[Stamp]) -> str:
    others = (listing.dirs, listing.links.items(), listing.archived)
    return digest(["/".join(names), [sorted(own) for own in others], stamps])


def _ask(tree: Tree, answer: Answer) -> str | None:
    question, path, _, looked_at = answer
    try:
        if question == "list":
            names = sorted((listing := tree.list(path)).files)
            wanted = compress(names, looked_at.replace("0", "\0").encode())
            return _of_listing(listing, names, listing.stamps([*wanted]))
        if question == "stat":
            return digest((file := tree.stat(path)) and file[1:])
        return digest(getattr(tree.storage, question)(path)) if question in _QUESTIONS else None
    except StorageError as error:
        return _DENIED if is_denied(error) else None


def unchanged(tree: Tree, answers: Sequence[Answer], fork: bool = False) -> bool:
    changed: list[Answer] = []

    def holds(answer: Answer) -> bool:
        if not changed and _ask(tree, answer) != answer.digest:
            changed.append(answer)
        return not changed

    # The top comes first, where a new save shows. The rest costs a fraction of reading the saves.
    work = sum(len(answer.files) for answer in answers) // _FILES_PER_READ
    first, rest = answers[:1], answers[1:]
    return all(map(holds, first)) and all(forking.each(tree.storage, holds, rest, fork, work))


class _Proof:
    """Whether the same answers would prove the same content."""

    def __init__(self, storage: Storage) -> None:
        self.holds = True
        self._settled = "" if storage.remote else str(time.time_ns() - _COARSE_TICK)

    def spoil(self) -> None:
        self.holds = False

    def unless_it_fails(self, call: Callable[..., T], *args: Any) -> T:
        try:
            return call(*args)
        except StorageError:
            self.spoil()
            raise

    def trust(self, mtime: float, version: str) -> None:
        """Make sure that any write from now on gives this file another version."""
        if version.isdigit() and self._settled:  # a disk's: the change time in nanoseconds
            if version >= self._settled:
                age = time.time_ns() - int(version)
                if age < (_COARSE_TICK if version.endswith("0" * 9) else -_TICK):
                    self.spoil()
                elif age < _TICK:
                    time.sleep((_TICK - age) / 1e9)
        elif not version or version == str(mtime):  # as over SFTP, where a writer can put it back
            self.spoil()


class _Files(LazyFiles):
    """Each file as it was first seen, which is before it was read."""

    def __init__(self, proof: _Proof, listing: Listing) -> None:
        self._proof, self.listing, self._all = proof, listing, listing.files
        self._files: dict[str, File] = {}
        self._stamps: dict[str, Stamp] = {}

    def __getitem__(self, name: str) -> File:
        if (file := self._files.get(name)) is None:
            file = self._files[name] = self._proof.unless_it_fails(self._all.__getitem__, name)
            self._proof.trust(file.mtime, file.version)
        return file

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def stamps(self, names: Sequence[str]) -> list[Stamp]:
        stamps = self._proof.unless_it_fails(self.listing.stamps, names)
        if stamps:
            self._proof.trust(*max(stamps, key=itemgetter(2))[1:])
        self._stamps = dict(zip(names, stamps, strict=True)) | self._stamps
        return stamps

    def answer(self) -> Answer:
        seen = self._stamps | {name: file[1:] for name, file in self._files.items()}
        names = sorted(self._all)
        flags = "".join(["1" if name in seen else "0" for name in names]).rstrip("0")
        stamps = [*filter(None, map(seen.get, names))]
        return Answer("list", self.listing.path, _of_listing(self.listing, names, stamps), flags)

    @property
    def is_untouched(self) -> bool:
        return not (self._stamps or self._files)


class Watch:
    """Scan through a `tree()` and its storage, then take the `answers`.

    Nothing here refers back to what holds it: the command line seldom collects cycles.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree, self._storage, self.proof = tree, tree.storage, _Proof(tree.storage)
        self._answers: dict[Answer, None] = {}
        self._listings: list[_Files] = []
        self._directories: dict[str, _Files] = {}
        self._adopted: list[Answer] = []
        self._stated: set[str] = set()

    def tree(self) -> Tree:
        return _Tree(self, self._tree)

    def answers(self) -> list[Answer] | None:
        if not self.proof.holds:
            return None
        adopted = {answer.path for answer in self._adopted if answer.question == "list"}
        own = (f for f in self._listings if not (f.is_untouched and f.listing.path in adopted))
        listed = [*(files.answer() for files in own), *self._adopted]
        return [*dict.fromkeys([*listed, *self._answers])]

    def adopt(self, answers: Sequence[Answer] | None) -> None:
        """Those of another watch on the same tree."""
        self._adopted += answers or ()
        if answers is None:
            self.proof.spoil()

    @contextmanager
    def asking(self, question: str, path: str) -> Iterator[None]:
        """A failure may pass. A closed path stays closed, and can be asked about again."""
        try:
            yield
        except StorageError as error:
            if is_denied(error):
                self._answers[Answer(question, path, _DENIED)] = None
            else:
                self.proof.spoil()
            raise

    def listing(self, source: Callable[[str], Listing], path: str) -> Listing:
        with self.asking("list", path):
            listing = source(path)
        self._listings.append(files := _Files(self.proof, listing))
        self._directories[path] = files
        return replace(listing, files=files)

    def stat(self, source: Callable[[str], File | None], path: str) -> File | None:
        with self.asking("stat", path):
            file = source(path)
        if file:
            self.proof.trust(file.mtime, file.version)
        self._stated.add(path)
        self._answers[Answer("stat", path, digest(file and file[1:]))] = None
        return file

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        directory, _, name = path.rpartition("/")
        files = self._directories.get(directory)
        if files is not None and name in files:
            files[name]
        elif path not in self._stated:
            self.stat(self._storage.stat, path)
        return self.proof.unless_it_fails(self._storage.read, path, start, end)

    def ask(self, question: str, path: str) -> Any:
        with self.asking(question, path):
            answer = getattr(self._storage, question)(path)
        self._answers[Answer(question, path, digest(answer))] = None
        return answer


class _Storage:
    """A storage's ways of reading. Any other method might read too, and so ends the watch."""

    _HARMLESS = ("each", "free_bytes")

    def __init__(self, watch: Watch, storage: Storage) -> None:
        self._watch, self._storage, self.read = watch, storage, watch.read

    def list(self, path: str, prefix: str = "") -> Listing:
        if prefix:
            self._watch.proof.spoil()
            return self._storage.list(path, prefix)
        return self._watch.listing(self._storage.list, path)

    def list_tree(self, path: str) -> dict[str, Listing]:
        found = self._watch.proof.unless_it_fails(self._storage.list_tree, path)
        return {at: self._watch.listing(found.__getitem__, at) for at in found}

    def stat(self, path: str) -> File | None:
        return self._watch.stat(self._storage.stat, path)

    def __getattr__(self, name: str) -> Any:
        if name in _QUESTIONS:
            return lambda path: self._watch.ask(name, path)
        found = getattr(self._storage, name)
        if callable(found) and name not in self._HARMLESS:
            self._watch.proof.spoil()
        return found


class _Tree(Tree):
    """Takes its listings from the search for runs, which has made some already."""

    def __init__(self, watch: Watch, tree: Tree) -> None:
        super().__init__(cast(Storage, _Storage(watch, tree.storage)))
        self._watch, self._tree = watch, tree

    def refresh(self, path: str) -> Listing:
        source = self._tree.refresh if path in self._listings else self._tree.list
        listing = self._listings[path] = self._watch.listing(source, path)
        return listing

    @property
    def age(self) -> float | None:
        return self._tree.age

    def has(self, path: str) -> bool:
        return self._tree.has(path)

    def stat(self, path: str) -> File | None:
        directory, _, name = path.rpartition("/")
        if self.has(directory):
            return self.list(directory).files.get(name)
        return self._watch.stat(self._tree.stat, path)

    def preload(self, path: str) -> None:
        self._tree.preload(path)
