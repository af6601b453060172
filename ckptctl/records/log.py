"""A run's log: its journal, its events and its pins, told as one list."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckptctl.errors import StorageError
from ckptctl.records import events, files, journal, pins
from ckptctl.records.author import Author
from ckptctl.records.events import Event
from ckptctl.records.files import typed
from ckptctl.records.journal import Change
from ckptctl.storage import Storage


@dataclass(frozen=True, kw_only=True)
class LogEntry:
    """None stands for what the record does not say, as in those of the first release."""

    id: str
    run: str
    kind: str  # the command's name
    status: str  # finished, unfinished, undone or emptied
    time: float
    user: str | None = None
    host: str | None = None
    command: str | None = None
    rules: tuple[str, ...] = ()
    steps: tuple[int | None, ...]
    bytes: int | None
    trash: bool = False  # what it took went to the trash
    resume_step: int | None = None
    of: tuple[str, ...] = ()
    why: str = ""
    to: str | None = None  # where an archive put it
    continued: tuple[Author, ...] = ()  # who went on with it after a kill

    @property
    def last_time(self) -> float:
        return max([self.time, *(one.time for one in self.continued)])

    def to_json(self) -> dict[str, Any]:
        content = {k: [*v] if isinstance(v, tuple) else v for k, v in vars(self).items()}
        continued = [{**one._asdict(), "rules": [*one.rules]} for one in self.continued]
        return {**content, "continued": continued}


def _of_change(root: str, change: Change) -> LogEntry:
    # One that the first release began has no word of its author, whoever went on with it.
    first = [one for one in change.authors[:1] if one.time == change.time]
    return LogEntry(
        id=change.name,
        run=root,
        kind=change.kind.command.split()[0],
        status="unfinished" if change.unfinished else change.stage,
        **(first[0]._asdict() if first else {"time": change.time}),
        steps=change.steps,
        bytes=sum(change.sizes.values()) if first and change.sizes is not None else None,
        trash=change.kind.can_be_undone,
        resume_step=change.resume_step,
        to=change.shelf.place if change.shelf else None,
        continued=change.authors[len(first) :],
    )


def _of_event(root: str, event: Event) -> LogEntry:
    return LogEntry(
        id=event.name,
        run=root,
        kind=event.kind,
        status="finished" if event.finished else "unfinished",
        **event.author._asdict(),
        steps=event.steps,
        bytes=event.bytes,
        of=event.of,
        why=event.why,
    )


def _with_pins(entries: Sequence[LogEntry], held: Sequence[LogEntry]) -> Iterator[LogEntry]:
    """A pin that no event tells of has no number, so its time places it."""
    told = {(entry.steps, entry.time) for entry in entries if entry.kind == "pin"}
    untold = sorted((p for p in held if (p.steps, p.time) not in told), key=lambda p: -p.time)
    for entry in entries:
        while untold and untold[-1].time < entry.time:
            yield untold.pop()
        yield entry
    yield from reversed(untold)


def read(
    storage: Storage, root: str, mask: Callable[[str], str], changes: Sequence[Change] | None = None
) -> tuple[list[LogEntry], list[StorageError]]:
    """Oldest first, and why any record was left out. `changes` spares reading the journal again."""
    present, damaged = storage.list(files.path(root)).dirs, list[StorageError]()

    def pin(name: str, content: dict[str, Any]) -> LogEntry:
        return LogEntry(
            id=f"pin-{name}",
            run=root,
            kind="pin",
            status="finished",
            time=typed(content["time"], int, float),
            steps=(typed(content["step"], int),),
            bytes=None,
            why=mask(typed(content["why"], str)),  # a pin keeps it as it was typed
        )

    if changes is None:
        changes = journal.read(storage, root, damaged) if journal.FOLDER in present else ()
    entries = [_of_change(root, change) for change in changes]
    if events.FOLDER in present:
        entries += [_of_event(root, event) for event in events.read(storage, root, damaged)]
    entries.sort(key=lambda entry: (journal.number(entry.id), entry.time))
    held = []
    if pins.FOLDER in present:
        held = files.read_all(storage, root, pins.FOLDER, pin, damaged=damaged)
    return [*_with_pins(entries, held)], damaged
