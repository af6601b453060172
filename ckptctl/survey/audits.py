"""Runs to their audits, with no more work than what has changed since the last one needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ckptctl.analysis.limits import MaxAge
from ckptctl.errors import StorageError
from ckptctl.model import Depth
from ckptctl.scan import overlap, watching
from ckptctl.scan.discover import Found
from ckptctl.session import Failure, Paths, Session
from ckptctl.storage import Tree
from ckptctl.survey import reuse, search
from ckptctl.survey.reuse import Kept
from ckptctl.survey.summary import RunAudit, summarise

if TYPE_CHECKING:
    from ckptctl.survey.rescan import Rescan


class _Look(NamedTuple):
    found: Found
    key: str | None
    kept: Kept | None
    rescan: Rescan | None = None  # once it is known to have changed


def in_full(
    session: Session,
    paths: Paths,
    max_age: MaxAge | None = None,
    where: Sequence[str] = (),
    shows_unread: bool = False,
) -> Iterator[RunAudit]:
    from ckptctl.survey.survey import surveys

    return map(summarise, surveys(session, paths, max_age, None, where, shows_unread))


def audits(
    session: Session,
    paths: Paths,
    max_age: MaxAge | None = None,
    where: Sequence[str] = (),
    shows_unread: bool = False,
) -> Iterator[RunAudit]:
    """What `in_full` would give."""
    if session.settings.get("scheduler") or session.options.depth is Depth.data:
        yield from in_full(session, paths, max_age, where, shows_unread)
        return

    def over_limit(look: _Look) -> str | None:
        return look.rescan.scan.run.over_limit if look.rescan else None

    each = partial(_looks, session, max_age)
    for found, key, kept, rescan in search.each_run(
        session, paths, where, shows_unread, each, over_limit
    ):
        session.observer.advance(1)
        if rescan:
            yield rescan.finish()
        elif key and kept:
            yield reuse.as_of_now(session, found.tree.storage, key, kept, max_age)


def _looks(session: Session, max_age: MaxAge | None, found: Iterable[Found]) -> Iterator[_Look]:
    """The index is used on this thread alone, before each of two turns at storage."""

    def recall(item: Found) -> tuple[_Look, Tree]:
        key = reuse.key(session, item.site)
        return _Look(item, key, reuse.recall(session, item.site, key)), item.tree

    def holds(look: _Look, tree: Tree) -> bool:
        kept = look.kept
        in_time = kept is not None and kept.since <= session.now() < kept.until
        return bool(in_time and kept and watching.unchanged(tree, kept.answers, fork))

    def prepare(look: _Look, is_unchanged: bool) -> tuple[_Look, Tree]:
        if not is_unchanged:
            from ckptctl.survey.rescan import Rescan  # with it comes all of the analysis

            look = look._replace(rescan=Rescan(session, look.found, look.key, max_age))
        return look, look.found.tree

    def scan(look: _Look, _: Tree) -> StorageError | None:
        return look.rescan.read() if look.rescan else None

    fork = session.options.fork
    looks = overlap.scans(holds, map(recall, found), session.failures)
    for look, error in overlap.scans(scan, (prepare(*own) for own in looks), session.failures):
        if error:
            session.failures.append(Failure.of(look.found.site.path, error))
        else:
            yield look
