"""One record for each undo, emptying, pin and unpin. Only the log reads them.

They lie apart from the journal since nothing depends on them: the first release, which never looks
here, still reads the run rightly, and a damaged one stops no command.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ckptctl.errors import StorageError
from ckptctl.records import author, files, journal
from ckptctl.records.author import Author
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "log"
VERSION = 2


class Event(NamedTuple):
    kind: str  # the command's name
    author: Author
    steps: tuple[int | None, ...] = ()
    bytes: int = 0
    of: tuple[str, ...] = ()  # the changes that it took back, or whose trash it emptied
    why: str = ""  # a pin's reason
    finished: bool = False
    name: str = ""


def new_name(storage: Storage, root: str, kind: str) -> str:
    """Events and changes are numbered together, so that the log has one order."""
    listings = (storage.list(files.path(root, folder)) for folder in (journal.FOLDER, FOLDER))
    return journal.new_name((name for one in listings for name in (*one.files, *one.links)), kind)


def write(storage: Storage, root: str, event: Event) -> None:
    content = {"version": VERSION, **event._asdict(), "author": event.author._asdict()}
    files.write(storage, root, FOLDER, content.pop("name"), content)


def discard(storage: Storage, root: str, event: Event) -> None:
    files.remove(storage, root, files.path(root, FOLDER, f"{event.name}.json"))


def _decode(name: str, content: dict[str, Any]) -> Event:
    return Event(
        typed(content["kind"], str),
        author.decode(content["author"]),
        tuple(typed(step, int, None) for step in content["steps"]),
        typed(content["bytes"], int),
        tuple(typed(change, str) for change in content["of"]),
        typed(content["why"], str),
        typed(content["finished"], bool),
        name,
    )


def read(storage: Storage, root: str, damaged: list[StorageError]) -> list[Event]:
    return files.read_all(storage, root, FOLDER, _decode, VERSION, damaged)
