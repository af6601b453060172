"""What a scan finds, in terms that fit every trainer. Paths are absolute paths or URLs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "info"]
Presence = Literal["present", "swept", "pruned"]
# The model; what only a resume needs; both, or not known; configuration and the trainer's notes.
Role = Literal["weights", "resume", "mixed", "side"]
STRIPPED = ".ckptctl-stripped-"  # and a format's name: the empty file that marks such a save
ARCHIVED = "data in an archive tier"  # as `Save.unjudged`


class Depth(IntEnum):
    """How much of a save a check reads."""

    state = 0
    files = 1
    index = 2
    data = 3


class File(NamedTuple):
    """One file as a listing saw it. A tuple, since a run can have a million."""

    path: str
    size: int
    mtime: float
    version: str  # changes whenever the content may have


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a save is not whole."""

    message: str  # names the file relative to the save's parent: "ckpt-5.index is empty"
    depth: Depth = Depth.files  # the shallowest check that sees it
    unfinished: bool = False  # the completion marker is absent, as it is during a save
    ranks: tuple[int, ...] = ()  # in a save that holds several ranks, the ones affected
    spares_weights: bool = False  # the weights passed the same check
    loads_anyway: bool = field(default=False, compare=False)  # the trainer resumes without it
    part: str | None = field(default=None, compare=False)  # the key of the data that failed
    unreachable: bool = False  # a link leads nowhere, so the save may be whole on an absent disk
    unjudged: bool = False  # no damage: `message` names what a reader had to give up on


class Verdict(NamedTuple):
    """The result of reading one save."""

    depth: Depth
    problem: Problem | None = None
    fingerprint: str | None = None  # equal for equal content, whatever the name


class Save(NamedTuple):
    """What one writer saved at one step: a file, a set of files or a directory."""

    path: str  # what the trainer is given to load it
    series: int  # position in `Run.series`
    rank: int | None
    step: int | None
    files: tuple[File, ...] = ()  # the trainer's own, completion marker first: deletion order
    entry: str | None = None  # as the state file spells it
    timestamp: float | None = None  # recorded by the trainer; never a file's time
    listed: bool = True  # true too where there is no list
    presence: Presence = "present"
    problem: Problem | None = None
    outside: bool = False  # listed here, but another directory's save
    hold: str | None = None  # why the format forbids deleting it
    directories: tuple[str, ...] = ()  # removed with it once empty, deepest first
    user_files: tuple[File, ...] = ()  # in it, and not written by the trainer
    roles: tuple[Role, ...] = ()  # of `files`, in order; with none given, all are `mixed`
    weights_only: bool = False  # it has no optimizer state at all, and that is no damage
    unjudged: str | None = None  # what in it cannot be told whole from broken: "DeepSpeed state"
    hold_is_guess: bool = False  # `hold` is a precaution, which the user may lift
    like_export: bool = False  # it may be an exported model that is only named like a save
    has_model: bool = True  # false where no file is even named like its weights
    extra_rank: bool = False  # past `--world-size`: judged with the others, and never deleted
    no_optimizer: bool = False  # it is known to have no such state, whether or not it should
    also_checked: tuple[File, ...] = ()  # state that a check reads, though the trainer does not
    job: int | None = None  # which one wrote it, where several share the directory
    opt_in: str | None = None  # the first release left such saves; `--formats` must name this
    stripped: bool = False  # `weights_only` by a strip, which a kill may have left unfinished
    by_repair: bool = False  # a repair's `Copy`, so its time shows nothing of the job
    skimmed: bool = False  # only its marker was looked up, so no more is in `files`

    @property
    def whole(self) -> bool:
        """No check has found a fault."""
        return self.problem is None and self.presence == "present"

    @property
    def weights_whole(self) -> bool:
        unharmed = self.problem is None or self.problem.spares_weights
        return self.presence == "present" and self.has_model and unharmed

    @property
    def bytes(self) -> int:
        total = 0
        for file in self.files:  # several times faster than `sum` for two files
            total += file.size
        return total

    def as_stripped(self) -> Save:
        """Without the resume state that a strip has yet to take."""
        left = [n for n, role in enumerate(self.roles) if role != "resume"]
        files, roles = (self.files[n] for n in left), (self.roles[n] for n in left)
        return self._replace(files=tuple(files), roles=tuple(roles)) if left else self

    @property
    def checked_bytes(self) -> int:
        return self.bytes + sum(file.size for file in self.also_checked)

    @property
    def mtime(self) -> float | None:
        """Of the trainer's last write: a strip must not make a save look new."""
        times = [file.mtime for file in self.files if file.size or STRIPPED not in file.path]
        return max(times, default=None)


@dataclass(frozen=True, slots=True)
class Series:
    """One writer: a rank, or the shared series (`rank` None)."""

    path: str  # its directory
    rank: int | None = None
    pointer: str | None = None  # path of the save that the trainer itself would pick
    pointer_fault: str | None = None  # why the trainer would fail to follow its pointer
    clock_offset: float = 0.0  # usual lead of its timestamps over `Checkpoint.time`
    pointer_elsewhere: str | None = None  # where it leads as spelled, if the run was copied
    other_pointers: tuple[str, ...] = ()  # of further state files; read only before a deletion


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The saves of one step and one attempt."""

    step: int | None
    saves: tuple[Save, ...]  # in series order
    complete: bool = True  # every series and rank has a save here
    ranks: tuple[int, ...] = ()  # the ranks that a resume from it needs
    phase: str = ""  # the shared series' name; steps compare only within a phase
    time: float | None = None
    estimated: bool = False  # `time` comes from the files
    abandoned: bool = False
    cut: bool = False  # abandoned on purpose, by a repair
    mixed: bool = False  # other series saved this step in another attempt
    barred: str | None = (
        None  # why a resume must pass it over: "is newer than the trainer's pointer"
    )
    last_resort: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)  # recorded by the trainer
    log_step: int | None = None  # under which its job logged then, where the save records that
    smaller_world: bool = False  # not `complete`, but it has every rank that the job had then
    repeats: bool = False  # another file of the checkpoint before it: the two count as one
    irregular: bool = False  # the trainer may have skipped or removed saves just before it
    twin_saves: int = 0  # whole ones of `Run.twins`, which are not in `saves`
    twin_bytes: int = 0
    ended: bool | None = None  # whether its job had no more steps to do, where it records that
    diverged: bool = False  # a sample of its weights is NaN, or it lies between two such
    sampled: bool = False  # a sample of its own was read
    unsampleable: str | None = None  # why none could be
    before_ruin: bool = False  # the last to resume from before the loss blew up, ahead of a NaN

    @property
    def consistent(self) -> bool:
        """It has all that a resume reads, and no check has found a fault."""
        return self.complete and all(save.whole and not save.weights_only for save in self.saves)

    @property
    def weights_whole(self) -> bool:
        """The model can be loaded from it, whether or not training can resume."""
        written = self.complete or self.smaller_world
        return written and all(save.weights_whole for save in self.saves)

    @property
    def weights_only(self) -> bool:
        return any(save.weights_only and save.whole for save in self.saves)

    @property
    def unjudged(self) -> str | None:
        """What in it ckptctl cannot judge. Then `consistent` says only that no fault shows."""
        return next((save.unjudged for save in self.saves if save.unjudged), None)

    @property
    def bytes(self) -> int:
        """Bytes inside the run."""
        sizes = [file.size for save in self.saves if not save.outside for file in save.files]
        return sum(sizes) + self.twin_bytes

    @property
    def gone(self) -> bool:
        """Only names are left of it."""
        return all(save.presence != "present" for save in self.saves)


@dataclass(frozen=True, slots=True)
class Leftover:
    """Temporary files of an interrupted save."""

    path: str
    files: tuple[File, ...]
    directories: tuple[str, ...] = ()  # deepest first
    archived: bool = False
    opt_in: str | None = None  # as in `Save`
    shows_life: bool = False  # a save may be under way in it, which no recorded time shows yet


@dataclass(frozen=True, slots=True)
class Finding:
    """One event, however many ranks and saves it touches."""

    code: str
    severity: Severity
    message: str
    hint: str = ""
    ranks: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    @property
    def aside(self) -> str:
        """The finding as one line, for commands whose answer is something else."""
        lead = "Next: " if self.hint.startswith("ckptctl ") else ""
        return f"{self.message} {lead}{self.hint}".strip()


@dataclass(frozen=True, slots=True)
class Run:
    """The series of one job."""

    path: str
    format: str
    series: tuple[Series, ...]  # the shared series first, then by rank
    checkpoints: tuple[Checkpoint, ...]  # oldest first
    ranks: tuple[int, ...] = ()
    absent_ranks: tuple[int, ...] = ()  # expected, with no series
    leftovers: tuple[Leftover, ...] = ()
    findings: tuple[Finding, ...] = ()  # those that only the format can see
    needs_repair: str | None = None  # why nothing may be pruned before a repair
    over_limit: str | None = None  # a file was refused unread
    origin: float | None = None  # constant through one job's life, where the trainer has such
    detail: object = None  # the format's own notes, for its edits
    state_files: tuple[str, ...] = ()  # read, though their names do not show whose they are
    side_by_side: bool = False  # its phases are separate series, such as folds, and not stages
    # In an audit alone: ranks left out of `series`, each with a rank there that is like it.
    twins: Mapping[int, int] = field(default_factory=dict)


class Moment(NamedTuple):
    """When a checkpoint was saved. Outlives the checkpoint, in the index and in records."""

    phase: str
    step: int
    time: float | None
    estimated: bool = False
    follows: int | None = None  # the step listed just before it, when that was seen


class Divergence(NamedTuple):
    """A stretch of NaN saves, by their steps. Outlives them, in records."""

    phase: str
    first: int | None
    last: int | None
    finite: tuple[int | None, ...]  # the last few before it, oldest first


class Cut(NamedTuple):
    """A save that a repair took off its list, and that is still abandoned."""

    timestamp: float | None
    target: str  # the save of the same series that its branch forks from


@dataclass(frozen=True, slots=True)
class Edit:
    """Replace a state file's content. None stands for no file."""

    path: str
    before: bytes | None
    after: bytes | None
    summary: str = ""  # for the preview: "pointer 4000 -> 3500"


class Listed(NamedTuple):
    """A save's entry in a state file, which travels with it to an archive and back."""

    state: str  # the file
    save: str
    entry: str  # as it is spelled there
    timestamp: float | None
    origin: float  # as in `Run`, or 0


class Copy(NamedTuple):
    """A second file of a save, for a trainer that loads the newest file of some name."""

    source: File
    path: str
    newer_than: float  # the time of the file that the trainer would load otherwise


@dataclass(frozen=True, slots=True)
class Repair:
    """What makes the trainer's own resume load one checkpoint."""

    edits: tuple[Edit, ...] = ()
    cut: tuple[Save, ...] = ()  # stay in place, recorded as abandoned
    aside: tuple[Save, ...] = ()  # moved, whole, out of the trainer's sight
    in_order: tuple[Checkpoint, ...] = ()  # one branch by the user's word, whatever their times
    lifts: tuple[str, ...] = ()  # paths that an earlier repair cut off, and the job goes on from
    copies: tuple[Copy, ...] = ()
    note: str = field(default="", compare=False)  # what is left for the user to do
