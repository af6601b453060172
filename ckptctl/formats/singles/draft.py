"""A run of file saves while it is being judged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckptctl import text
from ckptctl.formats.base import Options
from ckptctl.model import Checkpoint, Cut, File, Finding, Leftover, Moment, Problem, Role, Save
from ckptctl.storage import Listing, Tree

HOLDS_MODEL = ("weights", "mixed")


@dataclass(eq=False)
class FileSave:
    """One file, or several that go together. A format fills in what it knows."""

    path: str  # the file that the trainer is given, even if that one is missing
    step: int | None
    phase: str = ""  # names its series, where a directory has several: each one's last save stays
    files: dict[File, Role] = field(default_factory=dict)  # in the order of deletion
    directories: tuple[str, ...] = ()  # removed with it once empty, deepest first
    user_files: tuple[File, ...] = ()
    problem: Problem | None = None
    weights_harmed: bool = False
    weights_only: bool = False  # it lacks the optimizer state that a resume needs
    no_optimizer: bool = False
    unjudged: str | None = None
    hold: str | None = None
    hold_is_guess: bool = False
    like_export: bool = False
    barred: str | None = None  # why a resume must pass it over
    last_resort: bool = False
    repeats: bool = False  # as in `Checkpoint`, like the next
    irregular: bool = False
    cut: bool = False
    job: int | None = None
    timestamp: float | None = None  # recorded by the trainer
    branched: bool = False  # on one side of a suspected rollback
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return text.printable(text.name(self.path))

    @property
    def time(self) -> float | None:
        return max((file.mtime for file in self.files), default=None)

    def add(self, listing: Listing, name: str, role: Role = "mixed") -> None:
        """Add a file that the save needs. The first is deleted first, so it must be missed."""
        label, weights = text.printable(name), role in HOLDS_MODEL
        if name in listing.links:
            self.keep(f"{label} is a symbolic link")
        if name in listing.files:
            file = listing.files[name]
            self.files[file] = role
            if not file.size:
                self.fail(f"{label} is empty", weights)
        elif name in listing.links:
            self.weights_harmed |= weights
            message = f"{label} is a link to something that is not there"
            self.problem = Problem(message, unreachable=True)
        else:
            self.fail(f"{label} is missing", weights, unfinished=True)

    def fail(self, message: str, weights: bool = True, unfinished: bool = False) -> None:
        """The first fault found is the one reported."""
        self.weights_harmed |= weights
        self.problem = self.problem or Problem(message, unfinished=unfinished)

    def keep(self, reason: str, guess: bool = False) -> None:
        """A reason that is certain replaces a guess, so that no option lifts it."""
        if not self.hold or (self.hold_is_guess and not guess):
            self.hold, self.hold_is_guess = reason, guess

    def checkpoint(self, damage: bool = True) -> Checkpoint:
        fault = self.problem if damage else None
        has_model = any(role in HOLDS_MODEL for role in self.files.values())
        save = Save(
            self.path,
            0,
            None,
            self.step,
            tuple(self.files),
            timestamp=self.timestamp,
            problem=fault and replace(fault, spares_weights=has_model and not self.weights_harmed),
            hold=self.hold,
            directories=self.directories,
            user_files=self.user_files,
            roles=tuple(self.files.values()),
            weights_only=self.weights_only,
            unjudged=self.unjudged,
            hold_is_guess=self.hold_is_guess,
            like_export=self.like_export,
            has_model=has_model,
            no_optimizer=self.no_optimizer,
            job=self.job,
        )
        return Checkpoint(
            self.step,
            (save,),
            phase=self.phase,
            time=(time := self.time),
            estimated=time is not None,
            abandoned=self.cut,
            cut=self.cut,
            barred=self.barred,
            last_resort=self.last_resort,
            metrics=self.metrics,
            repeats=self.repeats,
            irregular=self.irregular,
        )


@dataclass
class Draft:
    tree: Tree
    path: str
    options: Options
    cut: Mapping[str, Cut] = field(default_factory=dict)
    past: Sequence[Moment] = ()  # the saves that were pruned
    saves: list[FileSave] = field(default_factory=list)  # oldest first: the last whole one resumes
    pointer: str | None = None  # the save that the trainer itself would load, if it picks one
    pointer_fault: str | None = None
    findings: list[Finding] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    needs_repair: str | None = None
    over_limit: str | None = None
    side_by_side: bool = False  # as in `Run`
    detail: object = None  # becomes `Run.detail`

    @property
    def listing(self) -> Listing:
        return self.tree.list(self.path)
