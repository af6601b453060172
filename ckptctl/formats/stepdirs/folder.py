"""One step's directory as the listing shows it, and what a format makes of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.formats.stepdirs.checks import problem
from ckptctl.model import File, Problem, Save
from ckptctl.storage import Listing, Tree


class Piece(NamedTuple):
    """Something that a job may or may not save, so that only other saves show it is missing."""

    scope: str  # only saves that have this scope are expected to have the piece
    label: str


class Folder:
    """Names are relative to the directory. A format fills in the second group of fields."""

    def __init__(
        self, tree: Tree, path: str, step: int | None, is_own_directory: Callable[[str], bool]
    ) -> None:
        self.path, self.step, self.name = path, step, text.printable(text.name(path))
        self.names: dict[str, Listing] = {}
        self.directories: list[str] = []  # parents first
        self.links: list[str] = []
        self._own_directory = is_own_directory
        self._files: dict[str, File] = {}
        self._survey(tree)

        self.own: list[str] = []  # what the trainer wrote, completion marker first
        self.needed: list[str] = []  # what a resume reads
        self.finished = False  # the marker is there
        self.problem: Problem | None = None
        self.ranks: tuple[int, ...] = ()
        self.pieces: set[Piece] = set()
        self.scopes: set[str] = set()
        self.hold: str | None = None
        self.barred: str | None = None
        self.cut = False
        self.branched = False  # on one side of a suspected rollback
        self.metrics: dict[str, float] = {}

    def _survey(self, tree: Tree) -> None:
        stack = [("", False)]
        while stack:
            prefix, linked = stack.pop()
            listing = tree.list(f"{self.path}/{prefix}"[:-1])
            self.names.update((prefix + name, listing) for name in listing.files)
            self.links += [prefix + name for name in listing.links]
            for name in sorted(listing.dirs):
                below, link = prefix + name, name in listing.links
                # One link is read through, where the trainer would: a role on another disk.
                if name == ".ckptctl" or (link and (linked or not self._own_directory(below))):
                    continue
                self.directories.append(below)
                stack.append((below + "/", linked or link))

    def file(self, name: str) -> File:
        if name not in self._files:
            self._files[name] = self.names[name].files[text.name(name)]
        return self._files[name]

    def claim(self, names: Iterable[str], marker: str) -> None:
        self.own = sorted(names, key=lambda name: (name != marker, name))
        self.finished = marker in self.names

    def fail(self, name: str, what: str, unfinished: bool = False) -> None:
        """The first fault found is the one reported."""
        self.problem = self.problem or replace(
            problem(self.path, name, what), unfinished=unfinished
        )

    def need_marker(self, marker: str) -> None:
        if not self.names:
            self.problem = Problem(f"{self.name} is an empty directory", unfinished=True)
        elif not self.finished:
            self.fail(marker, "is missing", unfinished=True)

    def need(self, names: Sequence[str], ranks: Sequence[int] = ()) -> None:
        """These must be there and not be empty. `ranks`, if given, is each one's rank."""
        missing = [i for i, name in enumerate(names) if name not in self.names]
        self.needed += [name for name in names if name in self.names]
        if missing and not self.problem:
            more = (
                f" and {text.count(len(missing) - 1, 'other file')} are" if missing[1:] else " is"
            )
            affected = tuple(sorted({ranks[i] for i in missing})) if ranks else ()
            message = f"{self.name}/{names[missing[0]]}{more} missing"
            self.problem = Problem(message, ranks=affected)
        for name in names:
            if name in self.names and not self.file(name).size:
                self.fail(name, "is empty")

    def keep(self, reason: str) -> None:
        self.hold = self.hold or reason

    @property
    def time(self) -> float | None:
        """Only files that a resume reads count: people edit a config or add notes later."""
        return max((self.file(name).mtime for name in self.needed or self.own), default=None)

    @property
    def user_files(self) -> list[str]:
        own = {*self.own, *self.directories}
        return sorted(name for name in {*self.names, *self.links} if name not in own)

    @property
    def own_directories(self) -> list[str]:
        """Deepest first."""
        return [name for name in reversed(self.directories) if self._own_directory(name)]

    @property
    def foreign(self) -> bool:
        """Nothing of the trainer's is here, not even an empty directory, and something else is."""
        if self.own:
            return False
        parents = {
            name.rpartition("/")[0] for name in (*self.names, *self.links, *self.directories)
        }
        return bool(parents) and all(name in parents for name in self.own_directories)

    def keep_if_linked(self, is_link: bool) -> None:
        if is_link:
            self.keep("it is a symbolic link")
        elif self.links:
            for name in sorted({*self.own, *self.own_directories}.intersection(self.links)):
                self.keep(f"its {text.printable(name)} is a symbolic link")

    def save(self, damage: bool = True) -> Save:
        return Save(
            self.path,
            0,
            None,
            self.step,
            tuple(self.file(name) for name in self.own),
            problem=self.problem if damage else None,
            hold=self.hold,
            directories=(*(f"{self.path}/{name}" for name in self.own_directories), self.path),
            user_files=tuple(File(f"{self.path}/{name}", 0, 0, "") for name in self.user_files),
        )
