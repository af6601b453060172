"""`prune`: plan what to remove and, when asked, remove it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Unpack

from ckptctl import text, units
from ckptctl.changes.fates import Fate
from ckptctl.changes.policies import Policies, PolicySource
from ckptctl.changes.prune import Removal
from ckptctl.changes.pruner import Done, Pruner
from ckptctl.errors import CkptctlError, InputError, StorageError
from ckptctl.lineage.selection import Selection
from ckptctl.model import Depth
from ckptctl.retention.facts import Permissions
from ckptctl.scan.archived import Retired
from ckptctl.scan.discover import nothing_in
from ckptctl.session import Failure, Paths, Session, Settings, as_list
from ckptctl.survey import passed_over, search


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
    failures: tuple[Failure, ...] = ()  # the runs of a folder that were refused, or not finished

    @property
    def exit_code(self) -> int:
        codes = [failure.exit_code for failure in self.failures]
        changed = self.applied and any(run.remove or run.leftovers for run in self.runs)
        return 6 if codes and changed else max(codes, default=0)

    def to_json(self) -> dict[str, Any]:
        return {
            "applied": self.applied,
            "runs": [run.to_json() for run in self.runs],
            "failures": [
                {**failure._asdict(), "refused": failure.refused} for failure in self.failures
            ],
        }


def describe(done: Done) -> RunPrune:
    scan, plan, sizes, outcome = done
    checkpoints, changed, notes = scan.run.checkpoints, outcome.changed, [*outcome.notes]
    late = [n for n in plan.remove if plan.going(n).saves[0].path in changed]
    keep = {**plan.keep, **dict.fromkeys(late, ("its files changed after the plan was made",))}
    going = [plan.going(n) for n in plan.remove if n not in keep]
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
        remove=tuple(Removed(c.step, sum(sizes[s.path] for s in c.saves), c.phase) for c in going),
        leftovers={
            item.path: sizes[item.path] for item in plan.leftovers if item.path not in changed
        },
        notes=tuple(notes),
        _fates="".join("k" if n in keep else "r" for n in sorted({*keep, *plan.remove})),
    )


def grace_seconds(grace: str | timedelta) -> float:
    none = str(grace).strip().rstrip("smhd") == "0" or grace == timedelta(0)
    return 0 if none else units.seconds(grace, "--grace")


def prune(
    paths: Paths,
    policy: PolicySource | Sequence[PolicySource],
    *,
    apply: bool = False,
    trash: bool = False,
    include_unlisted: bool = False,
    include_abandoned: bool = False,
    include_doubtful: bool = False,
    include_diverged: bool = False,
    leftovers: bool = False,
    grace: str | timedelta = "1h",
    where: Sequence[str] = (),
    **settings: Unpack[Settings],
) -> Prune:
    """Plan a prune, and with `apply` carry it out.

    `policy` is a Policy, the path of a TOML policy, or several of these: each only keeps.
    With one run a refusal is raised; in a folder it goes to `failures` and the others go on.
    """
    allowed = Permissions(
        unlisted=include_unlisted,
        abandoned=include_abandoned,
        doubtful=include_doubtful,
        diverged=include_diverged,
        leftovers=leftovers,
        grace=grace_seconds(grace),
    )
    with Session(settings, for_prune=True) as session:
        policies = Policies(session, policy)
        return meet(session, paths, Removal(trash), policies, allowed, where, apply)


def meet(
    session: Session,
    paths: Paths,
    fate: Fate,
    policies: Policies,
    allowed: Permissions,
    where: Sequence[str],
    apply: bool,
) -> Prune:
    """Have each run under `paths` meet `fate`: all that prune, strip and archive share."""
    if apply and session.options.depth is Depth.state:
        raise InputError("--check state has not looked at any file, so it can only preview.")
    session.exclude += policies.exclude
    finders = [session.finder(path) for path in as_list(paths)]
    if not finders:
        raise InputError("No path was given. Name a run or a folder of runs.")
    pruner = Pruner(session, finders, policies, allowed, fate)
    targets = pruner.targets()
    if not targets and session.failures:
        raise StorageError(session.failures[0].message)
    if not targets and not pruner.consent.note():
        if pruner.archives:
            raise InputError(pruner.archives_note())
        if pruner.neighbours.runs:  # something was saved, so this is no fresh start
            raise InputError("Nothing was changed: every run found is behind a symbolic link.")
        raise nothing_in(finders)
    for finding in passed_over.outside_runs(session):
        session.observer.warn(finding.message)
    selection, found = Selection(session, where), len(targets)
    targets = [target for target in targets if selection.accepts(*target)]
    selection.close()
    if found and not targets:
        session.observer.warn(search.none_selected(found))
    policies.check_against([site.path for _, site in targets])
    runs = []
    for storage, site in targets:
        try:
            runs.append(describe(pruner.run(storage, site, apply)))
        except CkptctlError as error:
            if isinstance(error, Retired) and found > 1:
                continue
            failure = Failure.of(site.path, error)
            if failure.refused and pruner.neighbours.excludes(site.path):
                continue
            if found == 1 or isinstance(error.__context__, KeyboardInterrupt):
                raise
            session.failures.append(failure)
    pruner.warn_of_blind_rules()
    return Prune(apply, tuple(runs), tuple(session.failures))
