"""One step's directory as the listing shows it, and what a format makes of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ckptctl import text
from ckptctl.containers.signatures import SAVE_SUFFIXES
from ckptctl.errors import StorageError
from ckptctl.formats.stepdirs.checks import problem
from ckptctl.model import ARCHIVED, STRIPPED, File, Finding, Problem, Role, Save
from ckptctl.storage import Listing, Missing, Tree, is_denied

FEW_FILES = 16  # a save with no more is always looked at in full


class Names(Protocol):
    """What a trainer's file names say."""

    def role(self, name: str) -> Role | None: ...
    def holds_model(self, name: str) -> bool: ...
    def is_own_directory(self, name: str) -> bool: ...


class Piece(NamedTuple):
    """Something that a job may or may not save, so that only other saves show it is missing."""

    scope: str  # only saves that have this scope are expected to have the piece
    label: str
    optimizer: bool = False
    weights: bool = False  # for a label that is no file's name


class Folder:
    """Names are relative to the directory. A format fills in the second group of fields."""

    def __init__(
        self, tree: Tree, path: str, step: int | None, trainer: Names, skim: bool = False
    ) -> None:
        self.path, self.step, self.name = path, step, text.printable(text.name(path))
        self.names: dict[str, Listing] = {}
        self.directories: list[str] = []  # parents first
        self.links: list[str] = []
        self.dangling: list[str] = []  # links to nothing, where a resume would read
        self.closed: list[str] = []  # the user's directories that could not be listed
        self._trainer = trainer
        self._files: dict[str, File] = {}
        self._survey(tree)
        # Its files are taken not to be empty, and to be dated by its marker and one of each role.
        self.skimmed = skim and len(self.names) > FEW_FILES

        self.own: list[str] = []  # what the trainer wrote, completion marker first
        self.needed: list[str] = []  # what a resume reads
        self.also_checked: list[str] = []
        self.roles: dict[str, Role] = {}  # where a name alone does not tell; set before `need`
        self.finished = False  # the marker is there
        self.problem: Problem | None = None
        self.weights_harmed = False
        self.optimizer: bool | None = None  # whether it has any such state, where that is known
        self.optimizer_expected = False
        self.weights_only = False
        self.stripped = False  # it has the mark of a strip, and no optimizer
        self.unjudged: str | None = None
        self.ranks: tuple[int, ...] = ()
        self.pieces: set[Piece] = set()
        self.scopes: set[str] = set()
        self.hold: str | None = None
        self.hold_is_guess = False
        self.like_export = False
        self.barred: str | None = None
        self.cut = False
        self.job: int | None = None
        self.opt_in: str | None = None
        self.branched = False  # on one side of a suspected rollback
        self.timestamp: float | None = None  # recorded by the trainer
        self.timed = True  # false where its time says nothing of the job
        self.metrics: dict[str, float] = {}
        self.irregular = False  # as in `Checkpoint`, like the next
        self.ended: bool | None = None
        self.findings: list[Finding] = []  # faults that do not stop a resume

    def _survey(self, tree: Tree) -> None:
        is_own, stack = self._trainer.is_own_directory, [("", False)]
        while stack:
            prefix, linked = stack.pop()
            try:
                listing = tree.list(f"{self.path}/{prefix}"[:-1])
            except StorageError as error:
                may_be_outage = tree.storage.remote and not is_denied(error)
                if not prefix or is_own(prefix[:-1]) or may_be_outage:
                    raise
                self.directories.remove(prefix[:-1])
                self.closed.append(prefix[:-1])
                continue
            self.names.update((prefix + name, listing) for name in listing.files)
            for name in listing.links:
                self.links.append(below := prefix + name)
                read = is_own(below) or self._trainer.role(below) not in (None, "side")
                if read and name not in listing.files and name not in listing.dirs:
                    self.dangling.append(below)
            for name in sorted(listing.dirs):
                below, link = prefix + name, name in listing.links
                # One link is read through, where the trainer would: a role on another disk.
                if name == ".ckptctl" or (link and (linked or not is_own(below))):
                    continue
                self.directories.append(below)
                stack.append((below + "/", linked or link))

    def file(self, name: str) -> File:
        if name not in self._files:
            self._files[name] = self.names[name].files[text.name(name)]
        return self._files[name]

    def holds_model(self, name: str) -> bool:
        role = self.roles.get(name)
        return role in ("weights", "mixed") if role else self._trainer.holds_model(name)

    def claim(self, names: Iterable[str], marker: str) -> None:
        self.own = sorted(names, key=lambda name: (name != marker, name))
        self.finished = marker in self.names

    def fail(self, name: str, what: str, unfinished: bool = False) -> None:
        """The first fault found is the one reported."""
        self.weights_harmed |= self.holds_model(name)
        self.problem = self.problem or replace(
            problem(self.path, name, what), unfinished=unfinished
        )

    def fail_for_link(self, name: str) -> None:
        """Whatever else seems to be missing may be behind it, so this is the fault reported."""
        self.weights_harmed |= self.holds_model(name)
        fault = problem(self.path, name, "is a link to something that is not there")
        self.problem = replace(fault, unreachable=True)

    def lack(self, piece: Piece, why: str) -> None:
        named = not piece.optimizer and self.holds_model(piece.label)
        self.weights_harmed |= named or piece.weights
        self.problem = Problem(f"{self.name} has no {piece.label}, {why}")

    def need_marker(self, marker: str) -> None:
        if not self.names:
            self.problem = Problem(f"{self.name} is an empty directory", unfinished=True)
        elif not self.finished:
            self.fail(marker, "is missing", unfinished=True)

    def need(self, names: Sequence[str], ranks: Sequence[int] = ()) -> None:
        """These must be there and not be empty. `ranks`, if given, is each one's rank."""
        missing = [i for i, name in enumerate(names) if name not in self.names]
        self.needed += [name for name in names if name in self.names]
        self.weights_harmed |= any(self.holds_model(names[i]) for i in missing)
        if missing and not self.problem:
            more = (
                f" and {text.count(len(missing) - 1, 'other file')} are" if missing[1:] else " is"
            )
            affected = tuple(sorted({ranks[i] for i in missing})) if ranks else ()
            message = f"{self.name}/{names[missing[0]]}{more} missing"
            self.problem = Problem(message, ranks=affected)
        for name in () if self.skimmed else names:
            if name in self.names and not self.file(name).size:
                self.fail(name, "is empty")

    def check_too(self, names: Iterable[str]) -> None:
        for name in names:
            self.also_checked.append(name)
            if not (self.skimmed or name.endswith(".distcp")) and not self.file(name).size:
                fault = replace(problem(self.path, name, "is empty"), loads_anyway=True)
                self.problem = self.problem or fault

    def keep(self, reason: str, guess: bool = False) -> None:
        """A reason that is certain replaces a guess, so that no option lifts it."""
        if not self.hold or (self.hold_is_guess and not guess):
            self.hold, self.hold_is_guess = reason, guess

    def leave_unjudged(self, what: str) -> None:
        self.unjudged = what if what == ARCHIVED else self.unjudged or what

    @property
    def usable(self) -> bool:
        return not (self.problem or self.weights_only)

    @property
    def has_model(self) -> bool:
        return any(map(self.holds_model, (*self.own, *self.also_checked)))

    @property
    def weights_whole(self) -> bool:
        return self.has_model and not self.weights_harmed

    @property
    def other_state(self) -> list[str]:
        """The user's files that are named like saved tensors."""
        return [n for n in self.user_files if n.endswith(SAVE_SUFFIXES) and n in self.names]

    @property
    def time(self) -> float | None:
        return self._time(self.skimmed)

    def was_written_until(self, moment: float) -> bool:
        """Exact even if it is skimmed: the files that were passed over can only be later."""
        return moment <= (self.time or 0) or moment <= (self._time(skim=False) or 0)

    def _time(self, skim: bool) -> float | None:
        """Only files that a resume reads count: people edit a config or add notes later."""
        if self.timestamp is not None or not self.timed:
            return self.timestamp
        names = self.needed or [name for name in self.own if not name.startswith(STRIPPED)]
        if skim:
            # A job that saves the step again may be killed before it comes to the marker.
            marker = [name for name in self.own[:1] if name in names]
            firsts = {self._trainer.role(n): n for n in reversed(names) if n not in marker}
            names = [*marker, *firsts.values()]
        return max((self.file(name).mtime for name in names), default=None)

    @property
    def user_files(self) -> list[str]:
        own = {*self.own, *self.directories}
        return sorted(name for name in {*self.names, *self.links, *self.closed} if name not in own)

    @property
    def own_directories(self) -> list[str]:
        """Deepest first."""
        return [name for name in reversed(self.directories) if self._trainer.is_own_directory(name)]

    @property
    def foreign(self) -> bool:
        """Nothing of the trainer's is here, not even an empty directory, and something else is."""
        if self.own or self.dangling:
            return False
        inside = (*self.names, *self.links, *self.directories, *self.closed)
        parents = {name.rpartition("/")[0] for name in inside}
        return bool(parents) and all(name in parents for name in self.own_directories)

    def keep_if_linked(self, is_link: bool) -> None:
        if is_link:
            self.keep("it is a symbolic link")
        elif self.links:
            own = {*self.own, *self.own_directories, *self.dangling}
            for name in sorted(own.intersection(self.links)):
                self.keep(f"its {text.printable(name)} is a symbolic link")

    def save(self, damage: bool = True, sized: bool = True) -> Save:
        """`sized`: look up every file, and not only those on which a resume point depends."""
        trainer, fault = self._trainer, self.problem if damage else None
        skimmed = self.skimmed and not sized
        own = self.own[:1] if skimmed else self.own
        return Save(
            self.path,
            0,
            None,
            self.step,
            tuple(self.file(name) for name in own),
            timestamp=self.timestamp,
            problem=fault and replace(fault, spares_weights=self.weights_whole),
            hold=self.hold,
            directories=(*(f"{self.path}/{name}" for name in self.own_directories), self.path),
            user_files=tuple(self._user_file(name, sized) for name in self.user_files),
            roles=tuple([self.roles.get(name) or trainer.role(name) or "side" for name in own]),
            weights_only=self.weights_only,
            unjudged=self.unjudged,
            hold_is_guess=self.hold_is_guess,
            like_export=self.like_export,
            has_model=self.has_model,
            no_optimizer=self.optimizer is False,
            also_checked=tuple(self.file(name) for name in sorted({*self.also_checked})),
            job=self.job,
            opt_in=self.opt_in,
            stripped=self.stripped and self.weights_only,
            skimmed=skimmed,
        )

    def _user_file(self, name: str, sized: bool) -> File:
        if name in self.names and (sized or name.endswith(SAVE_SUFFIXES)):
            try:
                return self.file(name)
            except StorageError as error:
                if not (isinstance(error, Missing) or is_denied(error)):
                    raise
        return File(f"{self.path}/{name}", 0, 0, "")
