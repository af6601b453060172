"""One record for each prune or repair: written before it starts, and again when it ends."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ckptctl.model import Cut, Edit, Moment
from ckptctl.records import files
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "changes"
TRASH = "trash"

Kind = Literal["prune", "trash", "repair"]
Stage = Literal["started", "finished", "undoing", "undone", "emptied"]


class Entry(NamedTuple):
    """One save that a change removed, moved or cut off its list."""

    path: str  # relative to the run, like every path in a record
    step: int | None
    timestamp: float | None
    mtime: float | None
    marker: str | None = None  # of a save that was moved: the file that goes back last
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
    user_files: tuple[str, ...] = ()  # moved with a save, and not the trainer's: never deleted

    def trash(self, root: str) -> str:
        return files.path(root, TRASH, self.name)


def new_name(changes: Iterable[Change], kind: Kind) -> str:
    numbers = (change.name.partition("-")[0] for change in changes)
    return f"{max((int(n) for n in numbers if n.isdecimal()), default=0) + 1:08}-{kind}"


def _text(data: bytes | None) -> str | None:
    return None if data is None else b64encode(data).decode()


def _bytes(text: str | None) -> bytes | None:
    return None if text is None else b64decode(text, validate=True)


def write(storage: Storage, root: str, change: Change) -> None:
    content = {
        "kind": change.kind,
        "stage": change.stage,
        "time": change.time,
        "format": change.format,
        "saves": change.saves,
        "moments": change.moments,
        "edits": [[edit.path, _text(edit.before), _text(edit.after)] for edit in change.edits],
        "directories": change.directories,
        "strangers": change.user_files,
    }
    files.write(storage, root, FOLDER, change.name, content)


def discard(storage: Storage, root: str, change: Change) -> None:
    files.remove(storage, root, files.path(root, FOLDER, f"{change.name}.json"))


def _number(value: Any) -> Any:
    return typed(value, int, float, None)


def _decode(name: str, content: dict[str, Any]) -> Change:
    if content["kind"] not in ("prune", "trash", "repair"):
        raise ValueError(f"unknown kind {content['kind']!r}")
    if content["stage"] not in ("started", "finished", "undoing", "undone", "emptied"):
        raise ValueError(f"unknown stage {content['stage']!r}")
    return Change(
        name,
        content["kind"],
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
    )


def read(storage: Storage, root: str) -> tuple[Change, ...]:
    return tuple(files.read_all(storage, root, FOLDER, _decode))


def in_force(changes: Iterable[Change], format: str) -> list[Change]:
    return [c for c in changes if c.format == format and c.stage != "undone"]


def cuts(root: str, changes: Iterable[Change]) -> dict[str, Cut]:
    return {
        f"{root}/{entry.path}": Cut(
            entry.timestamp, entry.mtime, f"{root}/{entry.target}", entry.target_mtime
        )
        for c in changes
        for entry in c.saves
        if entry.target is not None
    }
