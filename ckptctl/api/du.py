"""`du`: where the bytes are, and what would free them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from ckptctl.analysis.usage import AGES, IDLE_DAYS, RunUsage, Share, Space, summed
from ckptctl.changes import facts
from ckptctl.changes.policies import PolicySource
from ckptctl.changes.savings import Savings
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import InputError, StorageError
from ckptctl.lineage.selection import Selection
from ckptctl.model import Depth
from ckptctl.retention.policy import Policy
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Failure, Paths, Session, Settings, as_list
from ckptctl.storage import Tree, is_denied, sizes
from ckptctl.survey import survey
from ckptctl.survey.duplicates import Duplicates
from ckptctl.survey.tally import Holder, Tally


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
            "outside": [share.to_json("path") for share in self.outside],
            "owners": [share.to_json("owner") for share in self.owners],
            "ages": [share.to_json("age") for share in self.ages],
            "savings": [saving.to_json() for saving in self.savings],
            "failures": [failure._asdict() for failure in self.failures],
        }


def _finders(session: Session, paths: Sequence[str]) -> list[Finder]:
    """Less any path that lies in another."""
    if not paths:
        raise InputError("No path was given. Name a run or a folder.")
    found: dict[str, Finder] = {}
    for path in paths:
        try:
            finder = session.finder(path)
            found.setdefault(f"{finder.storage.real(finder.path).rstrip('/')}/", finder)
        except StorageError as error:
            if not (paths[1:] and is_denied(error)):
                raise
            session.failures.append(Failure.of(session.open(path)[1], error))
    return [
        finder
        for real, finder in found.items()
        if not any(real != other and real.startswith(other) for other in found)
    ]


def _shares(parts: Mapping[str | None, Counter[str]]) -> tuple[Share, ...]:
    shares = (Share(name, summed([kinds])) for name, kinds in parts.items())
    return tuple(sorted((s for s in shares if s.bytes), key=lambda s: (-s.bytes, s.name or "")))


def _kinds(holder: Holder) -> Counter[str]:
    kinds = Counter[str]()
    for (kind, _, _), size in holder.cells.items():
        kinds[kind] += size
    return kinds


class _Count:
    def __init__(
        self, session: Session, paths: Paths, rules: Sequence[PolicySource], where: Sequence[str]
    ) -> None:
        self.session, self.where, self.now = session, where, session.now()
        selection = Selection(session, where)
        self.finders = _finders(session, as_list(paths))
        session.observer.start("Counting", None, "run")
        closed = len(session.failures)
        self.savings = Savings(session, self.finders, rules, where)
        # The search for runs fails at more than the count does, as at a link that leads nowhere.
        self.unsearched = session.failures[closed:]
        del session.failures[closed:]
        self.runs = {finder: [*self._runs(finder, selection)] for finder in self.finders}
        selection.close()
        every = [run for own in self.runs.values() for run in own]
        if where and not any(run.counted for run in every):
            session.observer.warn(survey.none_selected(len(every)))
        self._latest: dict[Holder, int | None] = {}
        self.tally, self.duplicates = Tally(session, self._read), Duplicates()

    def _runs(self, finder: Finder, selection: Selection) -> Iterable[Holder]:
        storage, top = finder.storage, finder.storage.real(finder.path).rstrip("/")
        for site in (site for own, site in self.savings.neighbours.runs if own is finder):
            below = site.path.removeprefix(finder.path.rstrip("/"))
            if site in finder.at_top or storage.real(site.path) == top + below:
                yield Holder(site.path, storage, site, selection.accepts(storage, site))
            else:
                self.session.observer.warn(
                    f"{site.path} is behind a symbolic link; name it to count it."
                )

    def _read(self, run: Holder) -> Scan | None:
        assert run.site
        if not run.counted:
            return None
        try:
            scan, self._latest[run] = facts.read(self.session, Found(run.site, Tree(run.storage)))
        except StorageError as error:
            self.unsearched.append(Failure.of(run.path, error))
            return None
        return scan

    def _idle(self, run: Holder) -> float | None:
        unknown = run.written is None or run.partial
        return None if unknown else round(max(0.0, self.now - (run.written or 0)), 3)

    def _memory(self, scan: Scan) -> IndexedRun:
        return self.session.recall(scan.site)

    def result(self) -> Usage:
        session, savings = self.session, self.savings
        several = sum(map(len, self.runs.values())) > 1
        seen: dict[Holder, tuple[int, Mapping[str, int | None]]] = {}
        for finder, own in self.runs.items():
            for run in self.tally.count(finder, own, outside=not self.where):
                session.observer.advance(1)
                if run.counted:
                    seen[run] = 0, {}
                if not (scan := run.scan):
                    continue
                idle = (self._idle(run) or 0) > IDLE_DAYS * 86400
                frees = savings.add(run.storage, scan, self._latest[run], self._memory(scan), idle)
                seen[run] = sum(not c.gone for c in scan.run.checkpoints), frees
                if _kinds(run)["trash"]:
                    savings.add_trash(finder, scan)
                if several and run.shared <= sum(run.cells.values()):
                    self.duplicates.add(run.storage, scan.run)
        originals = self.duplicates.originals()
        for run in (run for run in seen if run.path in originals):
            if scan := self._read(run):
                savings.add_copy(run.storage, scan, self._latest[run], self._memory(scan))
        closed = {failure.path for failure in session.failures}
        for failure in (f for f in dict.fromkeys(self.unsearched) if f.path not in closed):
            session.observer.warn(f"{failure.message} Any saves there may count as other files.")

        runs = [
            RunUsage(
                path=run.path,
                format=run.site.format,
                owner=sizes.owner(run.storage, run.path),
                kinds=summed([_kinds(run)]),
                idle_seconds=self._idle(run),
                checkpoints=checkpoints,
                shared_bytes=run.shared,
                duplicate_of=originals.get(run.path),
                frees=frees,
            )
            for run, (checkpoints, frees) in seen.items()
            if run.site
        ]
        owners: dict[str | None, Counter[str]] = {}
        ages = [Counter[str]() for _ in AGES]
        for holder in (*seen, *self.tally.outside):
            for (kind, uid, age), size in holder.cells.items():
                owners.setdefault(sizes.user_name(uid), Counter())[kind] += size
                ages[age][kind] += size
        only = self.finders[0] if len(self.finders) == 1 else None
        return Usage(
            paths=tuple(finder.path for finder in self.finders),
            files=self.tally.files,
            runs=tuple(sorted(runs, key=lambda run: (-run.bytes, run.path))),
            outside=_shares({holder.path: _kinds(holder) for holder in self.tally.outside}),
            owners=_shares(owners),
            ages=tuple(Share(name, summed([own])) for name, own in zip(AGES, ages, strict=True)),
            savings=savings.found(),
            by_rules=savings.by_rules,
            linked_outside_bytes=self.tally.linked_outside,
            free_bytes=only.storage.free_bytes(only.path) if only else None,
            failures=tuple(session.failures),
        )


def du(
    paths: Paths,
    policy: PolicySource | Sequence[PolicySource] | None = None,
    *,
    where: Sequence[str] = (),
    **settings: Unpack[Settings],
) -> Usage:
    """Count every regular file under `paths`, a hard-linked one once. Changes nothing.

    With `policy`, as for `prune`, the savings follow those rules. With `where`, only the runs
    that it selects are counted. What cannot be listed goes to `failures`.
    """
    one = isinstance(policy, Policy | str | os.PathLike)
    rules: Any = [] if policy is None else [policy] if one else policy
    # The user's own rules get the very plan of their command, which reads each save's index.
    settings.setdefault("check", "index" if rules else "files")
    with Session(settings, for_prune=True) as session:
        if session.options.depth not in (Depth.files, Depth.index):
            raise InputError("du takes --check files or --check index.")
        return _Count(session, paths, rules, [where] if isinstance(where, str) else where).result()
