"""What the gate is told: all that is known of a run, and what the user has allowed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptctl.model import Divergence, File, Run, Save


@dataclass(frozen=True)
class Permissions:
    """The riskier deletions, each of which the user must ask for."""

    unlisted: bool = False
    abandoned: bool = False
    leftovers: bool = False
    doubtful: bool = False
    grace: float = 3600.0
    formats: frozenset[str] | None = None  # the values of `opt_in` that may go. None: all
    diverged: bool = False

    def words(self) -> list[str]:
        """Those that were asked for, as their flags are spelled."""
        flags = {
            "include-unlisted": self.unlisted,
            "include-abandoned": self.abandoned,
            "include-doubtful": self.doubtful,
            "include-diverged": self.diverged,
            "leftovers": self.leftovers,
            f"grace {self.grace:.0f}s": self.grace != Permissions.grace,
        }
        return [flag for flag, given in flags.items() if given]


class Need(NamedTuple):
    """Why the weights in a directory must stay there."""

    reason: str
    guess: bool = False


@dataclass(frozen=True)
class Claims:
    """Reasons to keep that come from outside the run's own files."""

    steps: Mapping[int, Sequence[str]] = field(default_factory=dict)
    paths: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of saves, files, directories
    bases: Mapping[str, Sequence[Need]] = field(default_factory=dict)  # of adapters
    diverged: Sequence[tuple[str, Divergence]] = ()  # runs that went on from this one, to NaN
    guesses: Mapping[int, Sequence[str]] = field(default_factory=dict)  # steps that may be parents


@dataclass(frozen=True)
class Trashed:
    """What one change put in the trash. It stays or goes together, since undo needs all of it."""

    path: str
    files: tuple[File, ...]
    directories: tuple[str, ...]  # deepest first
    format: str | None = None  # of the run that it came from, if a record says
    steps: tuple[int | None, ...] = ()
    origins: tuple[str, ...] = ()  # where its saves, files and directories were
    not_ours: frozenset[str] = frozenset()  # paths of files that are never deleted
    time: float | None = None  # when it was last added to, if a record says
    closed: str | None = None  # a directory of its saves that this user may not change
    opt_in: tuple[str, ...] = ()  # of its saves
    state_only: bool = False  # a strip made it, and the saves' weights are still in place


@dataclass(frozen=True)
class Facts:
    """All that is known of a run when a change is planned."""

    run: Run
    latest: int | None  # the position of the resume point
    now: float
    live: bool
    claims: Claims
    sizes_known: bool = True
    trash: Sequence[Trashed] = ()
    strays: Sequence[Save] = ()  # directories in a repair's way that are no checkpoints
    recorded: Sequence[Divergence] = ()  # by earlier changes
