"""`log`: what was changed, when, by whom and why."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, Unpack

from ckptctl import units
from ckptctl.database import changes as indexed
from ckptctl.errors import InputError, StorageError
from ckptctl.lineage import secrets
from ckptctl.records import log as logs
from ckptctl.records.log import LogEntry
from ckptctl.scan import homes
from ckptctl.scan.discover import Finder
from ckptctl.session import Failure, Paths, Session, Settings, as_list


@dataclass(frozen=True)
class Log:
    changes: tuple[LogEntry, ...]  # oldest first
    failures: tuple[Failure, ...] = ()  # the records and directories that could not be read

    def to_json(self) -> dict[str, Any]:
        return {
            "changes": [entry.to_json() for entry in self.changes],
            "failures": [failure._asdict() for failure in self.failures],
        }


def _homes(session: Session, finder: Finder) -> Iterator[str]:
    """Each directory that may have a log. Its saves may be gone, or its run's boundary moved."""
    for site, tree in session.runs([finder]):
        yield site.top
        try:
            yield from homes.inside(tree, site)
            yield from (up.path for up in homes.above(tree, site, session.options) if not up.shared)
        except StorageError as error:
            session.failures.append(Failure.of(site.path, error))
    yield from finder.with_records


def log(
    paths: Paths, *, since: str | timedelta | date | None = None, **settings: Unpack[Settings]
) -> Log:
    """Each prune, repair, undo, pin, unpin and emptied trash of the runs at or under the paths.

    `since` is a duration such as "7d", or a date or time, in UTC unless it names a zone.
    """
    with Session(settings) as session:
        start = None if since is None else units.moment(since, session.now(), "--since")
        finders = [session.finder(path) for path in as_list(paths)]
        if not finders:
            raise InputError("No path was given. Name a run or a folder of runs.")
        found: dict[str, list[LogEntry]] = {}
        for finder in finders:
            storage = finder.storage
            for root in _homes(session, finder):
                if (real := storage.real(root)) in found:
                    continue
                try:
                    found[real], damaged = logs.read(storage, root, secrets.in_text)
                except StorageError as error:
                    found[real], damaged = [], [error]
                session.failures += [Failure.of(root, error) for error in damaged]
                if not damaged:
                    session.try_index(indexed.store, root, found[real])
        # Each run keeps its own order, which holds even where its hosts' clocks differ.
        merged = heapq.merge(*found.values(), key=lambda entry: entry.time)
        shown = (entry for entry in merged if start is None or entry.last_time >= start)
        return Log(tuple(shown), tuple(session.failures))
