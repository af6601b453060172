"""`archive` and `restore`: move checkpoints to another store, and bring them back."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Unpack

from ckptctl import text
from ckptctl.api.prune import Prune, RunPrune, grace_seconds, meet
from ckptctl.changes import authors, destination, facts, locking, restorer
from ckptctl.changes.archive import Archiving, index_afresh
from ckptctl.changes.common import LockedRun, begun
from ckptctl.changes.policies import Policies, PolicySource
from ckptctl.changes.restore import Sources
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint, StorageError, Unfinished
from ckptctl.formats import registry
from ckptctl.formats.base import RunLocation
from ckptctl.model import Checkpoint, Depth
from ckptctl.records import receipts
from ckptctl.records.receipts import Receipt
from ckptctl.retention.facts import Permissions
from ckptctl.retention.policy import Policy
from ckptctl.scan import discover
from ckptctl.scan.discover import Found
from ckptctl.session import Path, Paths, Session, Settings, as_list
from ckptctl.storage import Tree


@dataclass(frozen=True)
class RunArchive(RunPrune):
    to: str | None = None  # the run's directory in the archive, if anything goes there

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "to": self.to}


def _options(session: Session, own: Mapping[str, Any], paths: Iterable[str]) -> Mapping[str, Any]:
    """Where the runs are on a disk, --storage-option can only be meant for the archive."""
    if own or any(session.open(path)[0].remote for path in paths):
        return own
    return session.settings.get("storage_options") or {}


def archive(
    paths: Paths,
    policy: PolicySource | Sequence[PolicySource] = (),
    *,
    to: Path | None = None,
    to_options: Mapping[str, object] | None = None,
    whole_run: bool = False,
    apply: bool = False,
    include_unlisted: bool = False,
    include_abandoned: bool = False,
    include_doubtful: bool = False,
    include_diverged: bool = False,
    grace: str | timedelta = "1h",
    where: Sequence[str] = (),
    **settings: Unpack[Settings],
) -> Prune:
    """Plan to move what the policy does not keep to `to`, and with `apply` move it.

    `policy` is as for `prune`; of a file, the [archive] section counts, which may name `to`.
    `whole_run` takes the place of rules, and takes the latest checkpoint too.
    """
    allowed = Permissions(
        unlisted=include_unlisted,
        abandoned=include_abandoned,
        doubtful=include_doubtful,
        diverged=include_diverged,
        grace=grace_seconds(grace),
    )
    given = [policy] if isinstance(policy, Policy | str | os.PathLike) else policy
    if whole_run and any(isinstance(one, Policy) and one.has_rule for one in given):
        raise InputError("--whole-run takes the place of keep rules. Give one or the other.")
    with Session(settings, for_prune=True) as session:
        policies, paths = Policies(session, given, "archive", not whole_run), as_list(paths)
        url, options = policies.destination()
        if to is not None and os.fspath(to) != url:  # the file's credentials are for its own store
            url, options = os.fspath(to), {} if url else options
        if url is None:
            raise InputError("Say where to archive: --to URL, or `to` under [archive] in a policy.")
        if url.lower().startswith("memory://"):
            raise InputError(
                "An archive in memory:// would lose the checkpoints when this command ends. Name a "
                "directory or a store: nothing moves there without --apply."
            )
        there = destination.Destination(
            url, _options(session, {**options, **(to_options or {})}, paths)
        )
        for path in paths:
            there.require_outside(*session.open(path), settings.get("storage_options") or {})
        fate = Archiving(session, there, whole_run)
        result = meet(session, paths, fate, policies, allowed, where, apply)
        runs = (RunArchive(**vars(run), to=fate.places.get(run.path)) for run in result.runs)
        return Prune(result.applied, tuple(runs), result.failures)


class Restored(NamedTuple):
    step: int | None
    bytes: int
    phase: str
    source: str


class Refused(NamedTuple):
    step: int | None
    message: str


@dataclass(frozen=True)
class Restore:
    applied: bool
    path: str
    restore: tuple[Restored, ...]  # oldest first
    other_files: int
    bytes: int
    present: tuple[int | None, ...]  # asked for, and in the run already
    resume_before: int | None
    resume_after: int | None  # None in a preview
    notes: tuple[str, ...]
    failures: tuple[Refused, ...]

    @property
    def exit_code(self) -> int:
        done = self.applied and self.restore
        return 0 if not self.failures else (Unfinished if done else StorageError).exit_code

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "restore": [one._asdict() for one in self.restore],
            "present": [*self.present],
            "notes": [*self.notes],
            "failures": [one._asdict() for one in self.failures],
        }


def _find(session: Session, path: Path, held: Sequence[Receipt]) -> Found:
    """With receipts from the archive itself, an empty directory will do."""
    try:
        return session.one(path)
    except (NothingSaved, NoUsableCheckpoint):
        storage, root = session.open(path)
        if not held:
            raise InputError(
                f"{root} holds no run with a record of an archive. Name the run that was "
                "archived, or pass its directory in the archive as --from."
            ) from None
        if held[-1].format not in registry.names(session.options):
            raise InputError(f"The archive is of a {held[-1].format} run: see --layout.") from None
        return Found(RunLocation(root, held[-1].format, basis="records"), Tree(storage))


def _moved(before: Checkpoint | None, after: Checkpoint | None, root: str) -> list[str]:
    if after is None or (before and before.saves[0].path == after.saves[0].path):
        return []
    if before is None:
        return [f"The resume point is now {text.steps([after.step])}."]
    back = f" To go back: ckptctl repair {text.quote(root)} --to {before.step}"
    return [
        f"The resume point has changed from {text.steps([before.step])} to "
        f"{text.steps([after.step])}.{back * (before.step is not None)}"
    ]


def restore(
    path: Path,
    steps: Iterable[int] = (),
    *,
    apply: bool = False,
    source: Path | None = None,
    source_options: Mapping[str, object] | None = None,
    **settings: Unpack[Settings],
) -> Restore:
    """Plan to bring back these archived steps, or all, and with `apply` bring them back.

    `source` is the run's directory in the archive, if that is not where the record says.
    A checkpoint that cannot come back goes to `failures`, and the others go on.
    """
    with Session(settings) as session:
        if session.options.depth is Depth.state:
            raise InputError("--check state looks at no file, so it cannot tell what to restore.")
        url, steps = None if source is None else os.fspath(source), [*steps]
        options = _options(session, source_options or {}, [os.fspath(path)])
        held = receipts.read(*destination.connect(url, options, "--from-option")) if url else []
        sources, found = Sources(url, options), _find(session, path, held)
        storage, root = found.tree.storage, found.site.path
        with locking.locked(session, found, apply) as (found, lock):
            scan = facts.read(session, found)[0]
            locking.require_records(scan)
            held = [r for r in held or receipts.read(storage, root) if r.format == scan.run.format]
            live, before = locking.may_be_live(session, scan), restorer.resume_point(scan)
            plan, after = restorer.plan(storage, scan, held, sources, steps, live), None
            if lock:
                session.observer.start(f"Restoring {root}", plan.bytes, "B")
                job = LockedRun(
                    storage, scan, lock, authors.current(session), session.observer.advance
                )
                after = before
                if change := restorer.carry_out(job, plan, sources, live):
                    with begun("restore", root):
                        again = discover.again(storage, found.site, session.options)
                        now = facts.read(session, again)[0]
                        restorer.finish(job, change, now)
                    after = restorer.resume_point(now)
                    plan.notes += _moved(before, after, root)
                    index_afresh(session, storage, again.site)
        coming = [(w.parcel.what, needed, sources.of(w.receipt).place) for w, needed in plan.coming]
        return Restore(
            applied=apply,
            path=root,
            restore=tuple(
                Restored(what.step, sum(one.size for one in needed), what.phase, place)
                for what, needed, place in reversed(coming)
            ),
            other_files=sum(len(receipt.others) for receipt in plan.others),
            bytes=plan.bytes,
            present=tuple(parcel.what.step for parcel in reversed(plan.here)),
            resume_before=before.step if before else None,
            resume_after=after.step if after else None,
            notes=tuple(plan.notes),
            failures=tuple(Refused(*fault) for fault in plan.faults),
        )
