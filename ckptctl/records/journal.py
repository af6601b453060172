"""One record for each prune, strip or repair: written before it starts, and again when it ends."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.model import Divergence, Edit, Moment
from ckptctl.records import author, cuts, files, shelf
from ckptctl.records.author import Author
from ckptctl.records.files import typed
from ckptctl.records.shelf import Shelf
from ckptctl.storage import Storage

FOLDER = "changes"
TRASH = "trash"
VERSION = 2

Stage = Literal["started", "finished", "undoing", "undone", "emptied"]


@dataclass(frozen=True, kw_only=True)
class Kind:
    """What a change does. Ask these fields; never infer them from which kind it is or is not."""

    name: str  # as stored
    command: str  # that makes it, and that finishes it after a kill
    removes_saves: bool  # its saves count as pruned, not as lost
    can_be_undone: bool  # it keeps the old state files, and what it takes goes to the trash
    sets_resume_point: bool  # its edits and moves only make sense together, with the job stopped
    starts_afresh: bool = False  # its trash holds no finished save, and it leaves no save behind
    strips_saves: bool = False  # its saves stay, without their resume state
    brings_back: bool = False  # its saves came from an archive, and it takes none
    # Version 1 is for what the first release reads rightly. It changes no run that has another.
    version: int = VERSION


PRUNE = Kind(
    name="prune",
    command="prune",
    removes_saves=True,
    can_be_undone=False,
    sets_resume_point=False,
    version=1,
)
PRUNE_TO_TRASH = Kind(
    name="trash",
    command="prune --trash",
    removes_saves=True,
    can_be_undone=True,
    sets_resume_point=False,
    version=1,
)
REPAIR = Kind(
    name="repair",
    command="repair",
    removes_saves=False,
    can_be_undone=True,
    sets_resume_point=True,
    version=1,
)
FRESH_START = Kind(
    name="fresh-start",
    command="repair --allow-fresh-start",
    removes_saves=False,
    can_be_undone=True,
    sets_resume_point=True,
    starts_afresh=True,
)
STRIP = Kind(
    name="strip",
    command="strip",
    removes_saves=False,
    can_be_undone=False,
    sets_resume_point=False,
    strips_saves=True,
)
STRIP_TO_TRASH = replace(STRIP, name="strip-trash", command="strip --trash", can_be_undone=True)
ARCHIVE = Kind(
    name="archive",
    command="archive",
    removes_saves=True,
    can_be_undone=False,
    sets_resume_point=False,
)
RESTORE = Kind(
    name="restore",
    command="restore",
    removes_saves=False,
    can_be_undone=False,
    sets_resume_point=False,
    brings_back=True,
)
_KINDS = {kind.name: kind for kind in (PRUNE, PRUNE_TO_TRASH, REPAIR, FRESH_START)}
_KINDS |= {kind.name: kind for kind in (STRIP, STRIP_TO_TRASH, ARCHIVE, RESTORE)}


class Entry(NamedTuple):
    """One save that a change removed, moved or cut off its list."""

    path: str  # relative to the run, like every path in a record
    step: int | None
    timestamp: float | None
    mtime: float | None
    marker: str | None = None  # of a save that was moved or stripped: the file that goes back last
    target: str | None = None  # of a save that was cut off: where its series now points
    target_mtime: float | None = None


@dataclass(frozen=True)
class Change:
    name: str
    kind: Kind
    stage: Stage
    time: float
    format: str
    saves: tuple[Entry, ...] = ()
    moments: tuple[Moment, ...] = ()
    edits: tuple[Edit, ...] = ()  # kept only for a change that can be undone
    directories: tuple[str, ...] = ()  # moved, and to be made again even if empty
    user_files: tuple[str, ...] = ()  # moved, and not the trainer's or not judged: never deleted
    samples: Mapping[str, cuts.Sample] = field(default_factory=dict, hash=False)  # of the cut saves
    lifts: tuple[str, ...] = ()  # saves that were cut off before, and are not from now on
    # The first release neither writes nor keeps the rest.
    authors: tuple[Author, ...] = ()  # who began it, then each who went on with it after a kill
    sizes: Mapping[str, int] | None = field(default=None, hash=False)  # of what went, by path
    resume_step: int | None = None  # that a repair chose
    in_order: tuple[tuple[str, int], ...] = ()  # saves of the branch that the user chose, and when
    copies: tuple[tuple[str, str], ...] = ()  # each file that it made, then its original
    # Each moved file that lies beside its save's path, with that path.
    owners: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The series of each save, in a run that has several side by side.
    phases: Mapping[str, str] = field(default_factory=dict, hash=False)
    opt_in: tuple[str, ...] = ()  # of the saves that it moved, as in `Save`
    shelf: Shelf | None = field(default=None, hash=False)  # where an archive put its saves
    diverged: tuple[Divergence, ...] = ()  # known when it was made, and not yet got past

    @property
    def unfinished(self) -> str | None:
        """The command that is under way, or was interrupted."""
        return {"started": self.kind.command, "undoing": "undo"}.get(self.stage)

    @property
    def version(self) -> int:
        """The first release knows of no lifts, and would take the chosen branch for abandoned."""
        return (
            VERSION if (self.lifts or self.copies) and self.stage != "undone" else self.kind.version
        )

    @property
    def steps(self) -> tuple[int | None, ...]:
        return tuple(dict.fromkeys(entry.step for entry in self.saves))

    @property
    def last_time(self) -> float:
        """When a command last went to work on it."""
        return max([self.time, *(one.time for one in self.authors)])

    def trash(self, root: str) -> str:
        return files.path(root, TRASH, self.name)

    def only(self, saves: Iterable[Entry]) -> Change:
        """The record as it would be had the change taken only these of its saves."""
        saves = tuple(saves)
        steps, spared = {e.step for e in saves}, {e.path for e in {*self.saves} - {*saves}}
        moments = tuple(moment for moment in self.moments if moment.step in steps)
        sizes = self.sizes and {p: size for p, size in self.sizes.items() if p not in spared}
        return replace(self, saves=saves, moments=moments, sizes=sizes)

    def undo_command(self, root: str, *options: str) -> str:
        words = ("ckptctl", "undo", root, "--id", self.name, *options, "--apply")
        return " ".join(map(text.quote, words))

    def ways_out(self, root: str) -> str:
        """What to tell the user of an unfinished change."""
        undo = self.undo_command(root)
        give_up = f"To leave things as they are: {self.undo_command(root, '--give-up')}"
        if self.stage == "undoing":
            return f"To finish it: {undo}. {give_up}"
        back = f"To take it back: {undo}. " if self.kind.can_be_undone else ""
        return f"To finish it, run the same {self.kind.command} again. {back}{give_up}"


def number(name: str) -> int:
    """Its place among the run's changes, which no clock decides."""
    digits = name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


def new_name(taken: Iterable[str], kind: str) -> str:
    return f"{max(map(number, taken), default=0) + 1:08}-{kind}"


def _text(data: bytes | None) -> str | None:
    return None if data is None else b64encode(data).decode()


def _bytes(encoded: str | None) -> bytes | None:
    return None if encoded is None else b64decode(encoded, validate=True)


def write(storage: Storage, root: str, change: Change) -> None:
    content: dict[str, Any] = {
        "version": change.version,
        "kind": change.kind.name,
        "stage": change.stage,
        "time": change.time,
        "format": change.format,
        "saves": change.saves,
        "moments": change.moments,
        "edits": [[edit.path, _text(edit.before), _text(edit.after)] for edit in change.edits],
        "directories": change.directories,
        "strangers": change.user_files,
        "samples": change.samples,
        "lifts": change.lifts,
        "authors": [one._asdict() for one in change.authors],
        "sizes": change.sizes,
        "resume_step": change.resume_step,
        "in_order": change.in_order,
        **({"copies": change.copies} if change.copies else {}),
    }
    if change.shelf:
        content["shelf"] = change.shelf._asdict()
    if change.diverged:
        content["diverged"] = change.diverged
    if change.opt_in:
        content["opt_in"] = change.opt_in
    if change.owners or change.phases:
        content |= {"owners": change.owners, "phases": change.phases}
    files.write(storage, root, FOLDER, change.name, content)


def discard(storage: Storage, root: str, change: Change) -> None:
    files.remove(storage, root, files.path(root, FOLDER, f"{change.name}.json"))


def _number(value: Any) -> Any:
    return typed(value, int, float, None)


def _divergence(phase: Any, first: Any, last: Any, finite: Any) -> Divergence:
    first, last, *finite = (typed(step, int, None) for step in (first, last, *finite))
    return Divergence(typed(phase, str), first, last, tuple(finite))


def _decode(name: str, content: dict[str, Any]) -> Change:
    if content["kind"] not in _KINDS:
        raise ValueError(f"unknown kind {content['kind']!r}, which a newer ckptctl may read")
    if content["stage"] not in ("started", "finished", "undoing", "undone", "emptied"):
        raise ValueError(f"unknown stage {content['stage']!r}")
    sizes = content.get("sizes")
    return Change(
        name,
        _KINDS[content["kind"]],
        content["stage"],
        typed(content["time"], int, float),
        typed(content["format"], str),
        tuple(
            Entry(
                typed(path, str),
                typed(step, int, None),
                _number(timestamp),
                _number(mtime),
                typed(marker, str, None),
                typed(target, str, None),
                _number(then),
            )
            for path, step, timestamp, mtime, marker, target, then in content["saves"]
        ),
        tuple(
            Moment(typed(phase, str), typed(step, int), _number(t), bool(e), typed(f, int, None))
            for phase, step, t, e, f in content["moments"]
        ),
        tuple(Edit(typed(p, str), _bytes(old), _bytes(new)) for p, old, new in content["edits"]),
        tuple(typed(directory, str) for directory in content["directories"]),
        tuple(typed(path, str) for path in content["strangers"]),
        samples={path: cuts.decode(one) for path, one in content.get("samples", {}).items()},
        lifts=tuple(typed(path, str) for path in content.get("lifts", ())),
        authors=tuple(map(author.decode, content.get("authors", ()))),
        sizes=None if sizes is None else {path: typed(size, int) for path, size in sizes.items()},
        resume_step=typed(content.get("resume_step"), int, None),
        in_order=tuple((typed(p, str), typed(t, int)) for p, t in content.get("in_order", ())),
        copies=tuple((typed(new, str), typed(old, str)) for new, old in content.get("copies", ())),
        shelf=shelf.decode(content["shelf"]) if "shelf" in content else None,
        diverged=tuple(_divergence(*one) for one in content.get("diverged", ())),
        opt_in=tuple(typed(name, str) for name in content.get("opt_in", ())),
        owners={path: typed(save, str) for path, save in content.get("owners", {}).items()},
        phases={path: typed(phase, str) for path, phase in content.get("phases", {}).items()},
    )


def read(
    storage: Storage, root: str, damaged: list[StorageError] | None = None
) -> tuple[Change, ...]:
    return tuple(files.read_all(storage, root, FOLDER, _decode, VERSION, damaged))


def in_force(changes: Iterable[Change], format: str) -> list[Change]:
    return [c for c in changes if c.format == format and c.stage != "undone"]


def removals(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if change.kind.removes_saves]
