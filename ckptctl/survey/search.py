"""From the paths that a reading command was given to its scanned runs, or to why there is none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from ckptctl import text
from ckptctl.errors import InputError, StorageError
from ckptctl.scan.discover import Found, nothing_in
from ckptctl.session import Paths, Session, as_list
from ckptctl.survey import exported, passed_over

T = TypeVar("T")


def none_selected(found: int) -> str:
    return f"--where selects none of the {text.count(found, 'run')} here."


def each_run(
    session: Session,
    paths: Paths,
    where: Sequence[str],
    shows_unread: bool,
    scan_each: Callable[[Iterable[Found]], Iterator[T]],
    over_limit: Callable[[T], str | None],
) -> Iterator[T]:
    """One run at a time. Raises when there is none to show; else see `session.failures`.

    Unread files outside the runs get a note, unless the caller shows them itself.
    """
    finders = [session.finder(path) for path in as_list(paths)]
    if not finders:
        raise InputError("No path was given. Name a run, a folder of runs or a state file.")
    session.observer.start("Scanning", None, "run")
    found, unselected = session.runs(finders), list[str]()
    scanned = scan_each(_selected(session, found, where, unselected) if where else found)
    first = list(islice(scanned, 1))
    if first and (refusal := over_limit(first[0])):
        first += islice(scanned, 1)
        if len(first) == 1:
            raise InputError(refusal)
    if not first:
        exported.remember(session, finders)
    if not first and unselected:
        return session.observer.warn(none_selected(len(unselected)))
    if not first:
        if session.failures:
            raise StorageError(session.failures[0].message)
        raise nothing_in(finders)
    while first:
        yield first.pop(0)
    yield from scanned
    exported.remember(session, finders)
    for finding in () if shows_unread else passed_over.outside_runs(session):
        session.observer.warn(finding.message)


def _selected(
    session: Session, runs: Iterable[Found], where: Sequence[str], unselected: list[str]
) -> Iterator[Found]:
    from ckptctl.lineage.selection import Selection

    selection = Selection(session, where)
    for found in runs:
        if selection.accepts(found.tree.storage, found.site):
            yield found
        else:
            unselected.append(found.site.path)
    selection.close()
