"""`du`: where the bytes are, and what would free them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from ckptctl.analysis.usage import Space
from ckptctl.errors import InputError, StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import RunLocation
from ckptctl.model import Depth
from ckptctl.records import DIRECTORY
from ckptctl.retention.policy import Policy
from ckptctl.scan import suspects
from ckptctl.scan.discover import Finder, Found
from ckptctl.session import Failure, Path, Paths, Session, Settings, as_list
from ckptctl.storage import is_denied
from ckptctl.survey.tally import Holder, Tally

_MANY_FILES = 50_000


@dataclass(frozen=True)
class Usage(Space):
    failures: tuple[Failure, ...] = ()  # what could not be listed, and is not in the total

    def to_json(self) -> dict[str, Any]:
        return {
            "bytes": self.bytes,
            "kinds": self.kinds,
            "files": self.files,
            "linked_outside_bytes": self.linked_outside_bytes,
            "free_bytes": self.free_bytes,
            "runs": [run.to_json() for run in self.runs],
            "outside": [
                {**share.to_json("path"), "model": self.models.get(share.name or "")}
                for share in self.outside
            ],
            "owners": [share.to_json("owner") for share in self.owners],
            "ages": [share.to_json("age") for share in self.ages],
            "savings": [saving.to_json() for saving in self.savings],
            "failures": [failure._asdict() for failure in self.failures],
        }


class _NoRuns(Finder):
    """For a PATH in which something closed hides what run it is. The rest can still be counted."""

    def _resolve(self) -> list[RunLocation]:
        return []


def _finders(session: Session, paths: Sequence[str]) -> list[Finder]:
    """Less any path that lies in another."""
    if not paths:
        raise InputError("No path was given. Name a run or a folder.")
    found: dict[str, Finder] = {}
    for path in paths:
        try:
            finder = session.finder(path)
        except StorageError as error:
            if not is_denied(error):
                raise
            finder = _NoRuns(*session.open(path), session.options, session.exclude)
            session.observer.warn(f"Any saves in {finder.path} count as other files. {error}")
        found.setdefault(f"{finder.storage.real(finder.path).rstrip('/')}/", finder)
    return [
        finder
        for real, finder in found.items()
        if not any(real != other and real.startswith(other) for other in found)
    ]


def _by_names(session: Session, finder: Finder) -> Space | None:
    """One very large run, if its names tell the kinds. A plan takes two more looks at each."""
    if len(finder.at_top) != 1 or finder.at_top[0].path != finder.path:
        return None
    site, format = finder.at_top[0], registry.get(finder.at_top[0].format)
    if not format.names_tell_roles or site.state_file or site.part_of:
        return None
    try:
        found = next(finder.walk())
        if not isinstance(found, Found):
            return None
        listings = [found.tree.list(f"{site.path}/{name}") for name in site.members]
        top = found.tree.list(site.path)
    except StorageError:
        return None
    if sum(len(listing.files) for listing in (top, *listings)) < _MANY_FILES:
        return None
    if {*top.dirs} - {*site.members, DIRECTORY} or top.links or any(one.dirs for one in listings):
        return None
    for listing in (top, *listings):
        if any(suspects.is_save(name) is not False for name in format.not_own(listing.files)):
            return None
    tally = Tally(session, lambda _: None)
    run = Holder(site.path, finder.storage, site, role_of=format.role_by_name)
    for _ in tally.count(finder, [run], outside=True):
        session.observer.warn(
            f"To be quick, {site.path} was counted from its listing, and no saving was planned. "
            "For those, add --check files, or a rule such as --keep-last 3."
        )
    return tally.space([finder], (), by_rules=False)


def du(
    paths: Paths,
    policy: Policy | Path | Sequence[Policy | Path] | None = None,
    *,
    where: Sequence[str] = (),
    to: Path | None = None,
    **settings: Unpack[Settings],
) -> Usage:
    """Count every regular file under `paths`, a hard-linked one once. Changes nothing.

    With `policy`, as for `prune`, the savings follow those rules. With `where`, only the runs
    that it selects are counted. With `to`, idle runs would be archived there.
    What cannot be listed goes to `failures`.
    """
    one = isinstance(policy, Policy | str | os.PathLike)
    rules: Any = [] if policy is None else [policy] if one else policy
    quick = not (rules or where or to or "check" in settings)
    # The user's own rules get the very plan of their command, which reads each save's index.
    settings.setdefault("check", "index" if rules else "files")
    with Session(settings, for_prune=True) as session:
        if session.options.depth not in (Depth.files, Depth.index):
            raise InputError("du takes --check files or --check index.")
        finders = _finders(session, as_list(paths))
        space = _by_names(session, finders[0]) if quick and len(finders) == 1 else None
        if space is None:
            from ckptctl.changes.accounting import Accounting

            conditions = [where] if isinstance(where, str) else where
            url = None if to is None else os.fspath(to)
            space = Accounting(session, finders, rules, conditions, url).space()
        return Usage(**vars(space), failures=tuple(session.failures))
