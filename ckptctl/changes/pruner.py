"""One `prune` command: find its runs, then have the gate plan each and carry that out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.changes import authors, facts, locking, prune
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.common import LockedRun
from ckptctl.changes.consent import Consent
from ckptctl.changes.policies import Policies
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import InputError, NoUsableCheckpoint, StorageError
from ckptctl.formats.base import RunLocation
from ckptctl.formats.known import FIRST_READ
from ckptctl.model import Depth
from ckptctl.retention import gate
from ckptctl.retention.protections import Permissions
from ckptctl.scan import discover
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage, Tree
from ckptctl.survey import resolving, survey


class Pruner:
    def __init__(
        self, session: Session, finders: Sequence[Finder], policies: Policies, allowed: Permissions
    ) -> None:
        self.session, self.policies, self.allowed = session, policies, allowed
        self.neighbours = Neighbours(session, finders, policies.exclude)
        self.consent = Consent(self.neighbours.runs, session.options, policies.formats)
        self._blind: dict[tuple[str, ...], list[str]] = {}  # rules, and the runs they cannot judge

    def targets(self) -> list[tuple[Storage, RunLocation]]:
        """The runs that the user meant."""
        targets: dict[tuple[str, str], tuple[Storage, RunLocation]] = {}
        warn = self.session.observer.warn
        for finder, site in self.neighbours.runs:
            storage = finder.storage
            top, real = storage.real(finder.path), storage.real(site.path)
            named = self.consent.named[finder]
            if named and site not in finder.at_top:
                warn(f"{site.path} is a run of its own; name it to prune it.")
            elif not named and real != top + site.path[len(finder.path) :]:
                warn(f"{site.path} is behind a symbolic link; name it to prune it.")
            elif self.consent.allows(site):
                targets.setdefault((real, site.format), (storage, site))
        if note := self.consent.note():
            warn(note)
        return list(targets.values())

    def plan(
        self, storage: Storage, scan: Scan, latest: int | None, memory: IndexedRun
    ) -> gate.PrunePlan:
        """Raises when the run must not be pruned."""
        session, run, path = self.session, scan.run, text.quote(scan.run.path)
        if not self.consent.allows(scan.site):
            raise InputError(f"A prune of the folder leaves {run.format} runs: see --formats.")
        locking.require_records(scan)
        if run.needs_repair and not run.over_limit:
            raise StorageError(f"{run.needs_repair} Repair it first: ckptctl repair {path}")
        latest = resolving.require(session, scan, latest)
        rules = self.policies.for_run(run)
        known = facts.gather(session, storage, scan, latest, self.neighbours)
        verified = facts.as_verified(known, scan, memory)
        if verified and verified.latest is None:
            raise NoUsableCheckpoint(
                f"An earlier verify found every checkpoint of {run.path} corrupt. "
                f"See: ckptctl verify {path}"
            )
        allowed = replace(self.allowed, formats=self.consent.opted_in(scan.site))
        plan = gate.prune(known, rules, allowed, verified, facts.as_unverified(known))
        if plan.blind:
            self._blind.setdefault(plan.blind, []).append(run.path)
        return plan

    def warn_of_blind_rules(self) -> None:
        """Once for all the runs. Under cron, nothing else shows that a policy has no effect."""
        state = " --check state reads none." if self.session.options.depth is Depth.state else ""
        for rules, runs in self._blind.items():
            self.session.observer.warn(
                f"{' and '.join(rules)} can judge nothing in {text.some(runs)}, for want of "
                "timestamps, so every checkpoint there stays. To go by the files' times, which a "
                f"copy resets, add --file-times, or file-times = true in the policy.{state}"
            )

    def run(
        self, storage: Storage, site: RunLocation, apply: bool, trash: bool
    ) -> tuple[Scan, gate.PrunePlan, prune.Outcome]:
        session, root = self.session, site.path
        discover.require_whole(site)
        with locking.locked(session, Found(site, Tree(storage)), apply) as (found, lock):
            scan, latest = facts.read(session, found)
            if lock:
                facts.record_damage(session, storage, scan)
            memory = session.recall(scan.site)
            plan = self.plan(storage, scan, latest, memory)
            for change in () if trash else scan.changes:
                if change.kind.removes_saves and change.kind.can_be_undone and change.unfinished:
                    raise StorageError(
                        f"A prune --trash of {root} did not finish, so nothing is deleted for "
                        f"good. {change.ways_out(root)}"
                    )
            notes = self.policies.notes(scan.run)
            going = bool(plan.remove or plan.leftovers)
            if going and trash:
                # The same words for each run of a folder, so that they are shown once.
                several = len(self.neighbours.runs) > 1
                opt_in = any(s.opt_in for n in plan.remove for s in plan.going(n).saves)
                new = " --formats all" * (opt_in or site.format not in FIRST_READ)
                what = f"RUN, or FOLDER --all-runs{new}" if several else text.quote(root)
                notes.append(f"No space is freed until: ckptctl empty-trash {what}")
            if going and storage.keeps_versions(root):
                notes.append("The bucket keeps versions: no space is freed until they expire.")
            if lock is None:
                return scan, plan, prune.Outcome(notes=notes)

            files = sum(len(s.files) for n in plan.remove for s in plan.going(n).saves)
            files += sum(len(item.files) for item in plan.leftovers)
            session.observer.start(f"Pruning {root}", files, "file")
            author = authors.current(session, [*self.policies.rules(root), *self.allowed.words()])
            job = LockedRun(storage, scan, lock, author, session.observer.advance)
            outcome = prune.carry_out(job, plan, trash, locking.may_be_live(session, scan))
        survey.remember_removal(session, storage, scan, memory, outcome.gone)
        outcome.notes[:0] = notes
        return scan, plan, outcome
