"""The small interface behind which every trainer's files sit."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ckptctl.formats.logs import Logging
from ckptctl.model import (
    Checkpoint,
    Cut,
    Depth,
    Edit,
    File,
    Listed,
    Moment,
    Problem,
    Repair,
    Role,
    Run,
    Save,
    Verdict,
)
from ckptctl.storage import Listing, Storage, Tree

if TYPE_CHECKING:
    from ckptctl.containers.arrays import Array
    from ckptctl.formats.described.description import Description
    from ckptctl.formats.trail import Trail


class PlainSeries(NamedTuple):
    """A rank whose directory holds the saves that it lists, each with the same files."""

    path: str
    rank: int
    names: Sequence[str]  # oldest first. Steps and timestamps rise, and the last is the pointer's
    steps: tuple[int, ...]
    timestamps: Sequence[float]
    suffixes: tuple[str, ...]  # after a save's name, in the order of `Save.files`


class NotAlike(Exception):
    """Leaving `Options.twins` out could change the result, so the run must be scanned in full."""


@dataclass(frozen=True)
class Options:
    """What the user says about a run, and how deep to look."""

    depth: Depth = Depth.index
    world_size: int | None = None
    rank_pattern: re.Pattern[str] | None = None
    step_pattern: re.Pattern[str] | None = None
    resume_only: bool = False  # only the resume point is wanted: list as little as possible
    for_prune: bool = False  # a deletion is planned: look everywhere for reasons to keep
    fork: bool = False  # thousands of small files may be read in forked processes
    # Saves that `repair --to` put on one branch, each with its time then, in whole seconds.
    in_order: frozenset[tuple[str, int]] = frozenset()
    layouts: tuple[Description, ...] = ()
    formats: frozenset[str] | None = None  # those that a command may choose or change
    packages: bool = True  # ask installed packages' formats too, which are slow to find
    twins: tuple[PlainSeries, ...] = ()  # ranks to leave out of `Run.series`, as others are alike
    in_full: int | None = None  # saves below this many usable ones may be `skimmed`


@dataclass(frozen=True)
class RunLocation:
    """Where a run is, before its files are read. Small enough to send to a worker."""

    path: str
    format: str
    members: tuple[str, ...] = ()  # names of the subdirectories that belong to the run
    state_file: str | None = None  # the file that the user named
    part_of: str | None = None  # the larger run, when the user named one rank or one save
    # What shows that it is this trainer's: files that it wrote, saves' names, or only its pointer.
    # Or else our own records, once all of it has been archived.
    basis: Literal["files", "names", "pointer", "records"] = field(default="files", compare=False)
    # Members that hold no saves of the run, and that the format reports itself: not `unread`.
    reported: tuple[str, ...] = field(default=(), compare=False)
    newly_found: bool = field(default=False, compare=False)  # the first release saw no run here

    @property
    def top(self) -> str:
        return self.part_of or self.path


class Choice(NamedTuple):
    site: RunLocation | None  # None where the user must choose
    note: str = ""


class Part(NamedTuple):
    """A share of one save's bytes that can be checked alone, in any process."""

    key: str  # the same on every look at the same files, and stored in records of damage
    bytes: int
    spec: Any = None  # the format's own, picklable


class Format(ABC):
    """Damage is a Problem or a Finding. Only storage's own errors are raised."""

    name: str
    resumes_highest = False  # the trainer has no pointer, and loads the highest step that is there
    names_tell_roles = False  # so that `du` can count a very large run from its listing
    check_can_keep = True  # `check_index` may find a save unjudged or unfinished, not just broken
    logging = Logging()

    @abstractmethod
    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        """The run whose top is the directory `path`. Asked of every directory, so be quick."""

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        """The run for a path that the user named, if it is a state file or a part of a run."""
        return None

    def newest_launch(self, tree: Tree, sites: Sequence[RunLocation], options: Options) -> Choice:
        """The run to resume, if these are the launches of one job, each in its own directory."""
        return Choice(None)

    def is_later_launch(self, path: str, other: str) -> bool:
        """Whether a job that was resumed from the run `path` might save in `other`, by names."""
        return False

    def may_share_model(self, tree: Tree, run: Run, other: Run) -> bool:
        """False if the last saves of two launches show different models."""
        return True

    def is_scratch(self, tree: Tree, parent: Listing, name: str) -> bool:
        """Whether a subdirectory holds this trainer's files and yet no run."""
        return False

    def may_be_series(self, name: str) -> bool:
        """Whether a run in a directory of this name could be one series of a larger run."""
        return False

    def not_own(self, names: Iterable[str]) -> Iterable[str]:
        """Of the files in a run's own directories, those that are no part of this format."""
        return names

    def role_by_name(self, name: str) -> Role | None:
        """Where `names_tell_roles`, that of a file in a run's own directories. None: not ours."""
        return None

    def is_final_model(self, name: str) -> bool:
        """Whether a job that ends writes weights under this name, from the top of its run."""
        return False

    @abstractmethod
    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        """The run, judged as far as state files and the listing allow (`state`: no damage).

        `past` holds what prunes have removed, whose absence must not change how the rest is read.
        """

    def rank_series(self, site: RunLocation, options: Options) -> Sequence[tuple[int, str]]:
        """In order, the ranks that may be `Options.twins`, each with its series' directory."""
        return ()

    def plain_series(
        self, tree: Tree, rank: int, directory: str, options: Options
    ) -> PlainSeries | None:
        return None

    def peek(self, tree: Tree, site: RunLocation, options: Options) -> Run | None:
        """A cheap `load` that is right about the trainer's own pick only, or None."""
        return None

    @abstractmethod
    def check_index(self, storage: Storage, save: Save) -> Verdict:
        """Check a save that passed the listing, reading only indexes and headers."""

    @abstractmethod
    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        """Split a save that passed `check_index` into parts of bounded size, the weights first."""

    @abstractmethod
    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        """Stream one part, telling `progress` of each number of bytes read."""

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        """What a check of this depth cannot see in such a save. One text for all of a kind."""
        return None

    def arrays(self, storage: Storage, save: Save) -> Sequence[Array] | None:
        """Every float tensor of the files that hold the model. None: it cannot be sampled."""
        from ckptctl.containers.arrays import CannotSample

        try:
            return self.find_arrays(storage, save)
        except CannotSample:
            return None

    def find_arrays(
        self, storage: Storage, save: Save, most_files: int | None = None, quick: bool = False
    ) -> Sequence[Array]:
        """`arrays`, or CannotSample with the reason.

        A sample opens at most `most_files` headers. With `quick`, each may cost three reads and
        a few milliseconds, so a long one gives only some of its tensors, and those maybe rough.
        """
        from ckptctl.formats import weight_files

        return weight_files.arrays(storage, self.model_files(save), most_files, quick)

    def model_files(self, save: Save) -> Sequence[File]:
        """Those in which `find_arrays` looks."""
        roles = zip(save.files, save.roles or ("mixed",) * len(save.files), strict=True)
        return [file for file, role in roles if role in ("weights", "mixed")]

    def trail(self, storage: Storage, run: Run, steps: Collection[int]) -> Trail | None:
        """For a trainer whose saves carry the job's history. `steps`: of all that it saved."""
        return None

    def after_prune(self, run: Run, gone: Collection[str]) -> Sequence[Edit]:
        """The state files without the saves at these paths."""
        return ()

    def listed(self, run: Run, saves: Collection[str]) -> Sequence[Listed]:
        """The entries that `after_prune` would drop for the saves at these paths."""
        return ()

    def relist(self, content: bytes | None, entries: Sequence[Listed], point: bool) -> bytes | None:
        """One state file with these entries too. `point`: its pointer moves to the newest."""
        return content

    def loads_highest(self, run: Run) -> bool:
        """`resumes_highest`, for formats in which it differs from run to run."""
        return self.resumes_highest

    def may_hold_model(self, storage: Storage, checkpoint: Checkpoint) -> bool:
        """False for a whole checkpoint that has only such things as positions in the data."""
        return True

    def with_weights(self, storage: Storage, save: Save, state: Sequence[File]) -> Iterable[File]:
        """Of a save's `resume` files, those that may hold weights, and so outlast a strip."""
        return ()

    def has_master_weights(self, path: str) -> bool:
        """Whether in mixed precision such a `resume` file has the weights in fp32."""
        return False

    def stripped_mark(self) -> str | None:
        """The name of the file that a strip is to leave in a save's directory."""
        return None

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        """What makes the trainer forget these saves. None if it is known to have got past them."""
        return None

    @abstractmethod
    def repair(self, run: Run, target: Checkpoint) -> Repair:
        """Empty when the trainer would load `target`, and no later save is in its way."""
