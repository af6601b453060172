"""Enter in a run's log what the journal does not hold: an undo, an emptying, a pin, an unpin."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptctl.errors import StorageError
from ckptctl.records import events
from ckptctl.records.events import Event
from ckptctl.session import Session
from ckptctl.storage import DiskFull, Storage


@contextmanager
def entered(session: Session, storage: Storage, root: str, event: Event) -> Iterator[None]:
    """Call under the lock. The entry comes first, so that a kill hides nothing that was done."""
    event = event._replace(name=events.new_name(storage, root, event.kind))
    with suppress(DiskFull):  # what follows may make room
        events.write(storage, root, event)
    try:
        yield
    except StorageError:  # which says that nothing was changed
        with suppress(StorageError):
            events.discard(storage, root, event)
        raise
    enter_done(session, storage, root, event)


def enter_done(session: Session, storage: Storage, root: str, event: Event) -> None:
    """The change has been made, so a log that cannot be written no longer fails the command."""
    try:
        name = event.name or events.new_name(storage, root, event.kind)
        events.write(storage, root, event._replace(name=name, finished=True))
    except StorageError as error:
        session.observer.warn(f"The {event.kind} is done, but the log does not say so. {error}")
