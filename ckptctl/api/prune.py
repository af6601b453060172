"""`prune`: plan what to remove and, when asked, remove it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Unpack

from ckptctl import text, units
from ckptctl.analysis import resume
from ckptctl.changes import claims, locking
from ckptctl.changes import prune as pruning
from ckptctl.changes.common import LockedRun
from ckptctl.changes.policies import Policies, PolicySource
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import CkptctlError, InputError, NoUsableCheckpoint, StorageError
from ckptctl.formats.base import RunLocation
from ckptctl.lineage.selection import Selection
from ckptctl.model import Depth
from ckptctl.retention import plan as planning
from ckptctl.retention.plan import Permissions, Plan
from ckptctl.retention.rules import Candidates
from ckptctl.scan import checks, discover
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Failure, Paths, Session, Settings, as_list
from ckptctl.storage import Storage, Tree
from ckptctl.survey import resolving, survey


class Kept(NamedTuple):
    step: int | None
    reasons: tuple[str, ...]
    bytes: int
    phase: str


class Removed(NamedTuple):
    step: int | None
    bytes: int
    phase: str


@dataclass(frozen=True)
class RunPrune:
    path: str
    checked: str
    keep: tuple[Kept, ...]
    remove: tuple[Removed, ...]
    leftovers: Mapping[str, int]  # path to bytes
    notes: tuple[str, ...]
    _fates: str = field(default="", repr=False)  # "k" or "r" for each checkpoint, oldest first

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.remove) + sum(self.leftovers.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "checked": self.checked,
            "keep": [{**kept._asdict(), "reasons": [*kept.reasons]} for kept in self.keep],
            "remove": [item._asdict() for item in self.remove],
            "leftovers": [{"path": path, "bytes": size} for path, size in self.leftovers.items()],
            "bytes": self.bytes,
            "notes": [*self.notes],
        }


@dataclass(frozen=True)
class Prune:
    applied: bool
    runs: tuple[RunPrune, ...]
    failures: tuple[Failure, ...] = ()  # the runs of a folder that were refused

    @property
    def exit_code(self) -> int:
        codes = [failure.exit_code for failure in self.failures]
        changed = self.applied and any(run.remove or run.leftovers for run in self.runs)
        return 6 if codes and changed else max(codes, default=0)

    def to_json(self) -> dict[str, Any]:
        return {
            "applied": self.applied,
            "runs": [run.to_json() for run in self.runs],
            "failures": [failure._asdict() for failure in self.failures],
        }


def make_plan(
    session: Session,
    storage: Storage,
    scan: Scan,
    latest: int | None,
    policies: Policies,
    allowed: Permissions,
    neighbours: claims.Neighbours,
    memory: IndexedRun,
) -> Plan:
    """Raises when the run must not be pruned."""
    run, path = scan.run, text.quote(scan.run.path)
    locking.require_records(scan)
    if run.needs_repair and not run.over_limit:
        raise StorageError(f"{run.needs_repair} Repair it first: ckptctl repair {path}")
    latest = resolving.require(session, scan, latest)
    rules = policies.for_run(run)
    held = claims.gather(session, storage, scan, neighbours)
    live = locking.may_be_live(session, scan)

    def plan(scan: Scan, latest: int, also: Sequence[tuple[int, str]] = ()) -> Plan:
        view = Candidates(scan.run, latest, session.now(), scan.depth > Depth.state)
        return planning.make(view, rules, held, allowed, live, also)

    # The index may only add reasons to keep: here, whatever stands in for corrupt saves.
    corrupt = {p: r for p, r in survey.deeper(scan, memory).items() if r.verdict.problem}
    if not corrupt:
        return plan(scan, latest)
    doubting = checks.judged(scan, checks.whole_saves(run), corrupt)
    fallback = resume.latest(doubting.run)
    if fallback is None:
        raise NoUsableCheckpoint(
            f"An earlier verify found every checkpoint of {run.path} corrupt. "
            f"See: ckptctl verify {path}"
        )
    extra = plan(doubting, fallback).keep.keys() - plan(scan, latest).keep.keys()
    return plan(
        scan, latest, [(n, "stands in for a save that verify found corrupt") for n in extra]
    )


def _describe(scan: Scan, plan: Plan, changed: set[str], notes: list[str]) -> RunPrune:
    checkpoints = scan.run.checkpoints
    late = [n for n in plan.remove if checkpoints[n].saves[0].path in changed]
    keep = {**plan.keep, **dict.fromkeys(late, ("its files changed after the plan was made",))}
    going = [checkpoints[n] for n in plan.remove if n not in keep]
    if user_files := [f.path for c in going for save in c.saves for f in save.user_files]:
        notes.append(
            f"{text.count(len(user_files), 'file')} that the trainer did not write "
            f"{'stay' if user_files[1:] else 'stays'}, such as {user_files[0]}."
        )
    kept = ((checkpoints[n], keep[n]) for n in sorted(keep))
    return RunPrune(
        path=scan.run.path,
        checked=scan.depth.name,
        keep=tuple(Kept(c.step, reasons, c.bytes, c.phase) for c, reasons in kept),
        remove=tuple(Removed(c.step, c.bytes, c.phase) for c in going),
        leftovers={
            item.path: sum(file.size for file in item.files)
            for item in plan.leftovers
            if item.path not in changed
        },
        notes=tuple(notes),
        _fates="".join("k" if n in keep else "r" for n in sorted({*keep, *plan.remove})),
    )


@dataclass(frozen=True)
class _Pruner:
    session: Session
    policies: Policies
    allowed: Permissions
    neighbours: claims.Neighbours
    apply: bool
    trash: bool

    def _read(self, found: Found) -> tuple[Scan, int | None]:
        """From storage alone. A resume point that a deletion relies on has its index read."""
        session, depth = self.session, self.session.options.depth
        scan = checks.everything(found, session.options, {})
        depth = Depth.index if depth is Depth.files else depth
        return resolving.check_until_usable(session, found.tree.storage, scan, depth)

    def run(self, found: Found) -> RunPrune:
        session, storage = self.session, found.tree.storage
        discover.require_whole(found.site)
        with locking.locked(session, found, self.apply) as (found, lock):
            scan, latest = checks.retry_if_files_vanish(found, session.options, self._read)
            root, memory = scan.run.path, session.recall(scan.site)
            plan = make_plan(
                session, storage, scan, latest, self.policies, self.allowed, self.neighbours, memory
            )
            if not self.trash and any(
                c.kind.removes_saves and c.kind.can_be_undone and c.unfinished for c in scan.changes
            ):
                raise StorageError(
                    f"A prune --trash of {root} did not finish. Run it again, or undo or "
                    "empty-trash, before deleting for good."
                )
            notes = self.policies.notes(scan.run)
            going = bool(plan.remove or plan.leftovers)
            if going and self.trash:
                notes.append(f"No space is freed until: ckptctl empty-trash {text.quote(root)}")
            if going and storage.keeps_versions(root):
                notes.append("The bucket keeps versions: no space is freed until they expire.")
            if lock is None:
                return _describe(scan, plan, set(), notes)

            files = sum(len(s.files) for n in plan.remove for s in scan.run.checkpoints[n].saves)
            files += sum(len(item.files) for item in plan.leftovers)
            session.observer.start(f"Pruning {root}", files, "file")
            job = LockedRun(storage, scan, lock, session.now(), session.observer.advance)
            outcome = pruning.carry_out(job, plan, self.trash, locking.may_be_live(session, scan))
        survey.remember_removal(session, storage, scan, memory, outcome.gone)
        return _describe(scan, plan, outcome.changed, notes + outcome.notes)


def _targets(
    session: Session, finders: Sequence[Finder], neighbours: claims.Neighbours
) -> list[tuple[Storage, RunLocation]]:
    """Look at every run first, since one may rely on another's saves."""
    targets: dict[tuple[str, str], tuple[Storage, RunLocation]] = {}
    for finder in finders:
        storage, top = finder.storage, finder.storage.real(finder.path)
        for found in session.runs([finder]):
            site = found.site
            if site not in finder.at_top or len(finders) > 1:
                neighbours.add_run(session, found)
            real = storage.real(site.path)
            if finder.at_top and site not in finder.at_top:
                session.observer.warn(f"{site.path} is a run of its own; name it to prune it.")
            elif not finder.at_top and real != top + site.path[len(finder.path) :]:
                session.observer.warn(
                    f"{site.path} is behind a symbolic link; name it to prune it."
                )
            else:
                targets.setdefault((real, site.format), (storage, site))
        neighbours.add_links(finder)
    return list(targets.values())


def prune(
    paths: Paths,
    policy: PolicySource | Sequence[PolicySource],
    *,
    apply: bool = False,
    trash: bool = False,
    include_unlisted: bool = False,
    include_abandoned: bool = False,
    leftovers: bool = False,
    grace: str | timedelta = "1h",
    where: Sequence[str] = (),
    **settings: Unpack[Settings],
) -> Prune:
    """Plan a prune, and with `apply` carry it out.

    `policy` is a Policy, the path of a TOML policy, or several of these: each only keeps.
    With one run a refusal is raised; in a folder it goes to `failures` and the others go on.
    """
    no_grace = str(grace).strip().rstrip("smhd") == "0" or grace == timedelta(0)
    allowed = Permissions(
        include_unlisted,
        include_abandoned,
        leftovers,
        0 if no_grace else units.seconds(grace, "--grace"),
    )
    with Session(settings, for_prune=True) as session:
        if apply and session.options.depth is Depth.state:
            raise InputError("--check state has not looked at any file, so it can only preview.")
        policies = Policies(session, policy)
        finders = [session.finder(path) for path in as_list(paths)]
        if not finders:
            raise InputError("No path was given. Name a run or a folder of runs.")
        neighbours = claims.Neighbours()
        targets = _targets(session, finders, neighbours)
        if not targets and session.failures:
            raise StorageError(session.failures[0].message)
        if not targets:
            raise finders[0].nothing()
        selection, found = Selection(session, where), len(targets)
        targets = [target for target in targets if selection.accepts(*target)]
        selection.close()
        if not targets:
            session.observer.warn(survey.none_selected(found))
        policies.check_against([site.path for _, site in targets])
        pruner = _Pruner(session, policies, allowed, neighbours, apply, trash)
        runs = []
        for storage, site in targets:
            try:
                runs.append(pruner.run(Found(site, Tree(storage))))
            except CkptctlError as error:
                if found == 1 or isinstance(error.__context__, KeyboardInterrupt):
                    raise
                session.failures.append(Failure.of(site.path, error))
        return Prune(apply, tuple(runs), tuple(session.failures))
