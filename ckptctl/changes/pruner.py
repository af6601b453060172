"""One prune, strip or archive: find its runs, have the gate plan each, and carry that out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckptctl import text
from ckptctl.changes import authors, facts, locking, reliance, sampled
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.common import LockedRun
from ckptctl.changes.consent import Consent
from ckptctl.changes.fates import Fate, Outcome
from ckptctl.changes.freed import Freed
from ckptctl.changes.policies import Policies
from ckptctl.changes.prune import Removal
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import InputError, NoUsableCheckpoint, StorageError
from ckptctl.formats.base import RunLocation
from ckptctl.model import Depth
from ckptctl.records import receipts
from ckptctl.retention import gate
from ckptctl.retention.facts import Permissions
from ckptctl.scan import checks, discover
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Failure, Session
from ckptctl.storage import Storage, Tree, is_denied
from ckptctl.survey import resolving


class Done(NamedTuple):
    """What became of one run, or would."""

    scan: Scan
    plan: gate.PrunePlan
    sizes: Mapping[str, int]  # the bytes freed, by the path of each save and leftover that goes
    outcome: Outcome


class Pruner:
    def __init__(
        self,
        session: Session,
        finders: Sequence[Finder],
        policies: Policies,
        allowed: Permissions,
        fate: Fate | None = None,
        neighbours: Neighbours | None = None,
    ) -> None:
        """Previews of several fates can share their `neighbours`, which are costly to find."""
        self.fate, self.freed = fate or Removal(), Freed()
        self.session, self.policies, self.allowed = session, policies, allowed
        self.neighbours = neighbours or Neighbours(session, finders, policies.exclude)
        self.consent = Consent(self.neighbours.runs, session.options, policies.formats)
        self.archives: dict[str, None] = {}  # that `targets` left out
        self._blind: dict[tuple[str, ...], dict[str, None]] = {}  # by rule: runs not judged

    def targets(self) -> list[tuple[Storage, RunLocation]]:
        """The runs that the user meant."""
        targets: dict[tuple[str, str], tuple[Storage, RunLocation]] = {}
        warn = self.session.observer.warn
        for finder, site in self.neighbours.runs:
            storage = finder.storage
            top, real = storage.real(finder.path), storage.real(site.path)
            named = self.consent.named[finder]
            if named and site not in finder.at_top:
                warn(f"{site.path} is a run of its own; name it to {self.fate.name} it.")
            elif not named and real != top + site.path[len(finder.path) :]:
                warn(f"{site.path} is behind a symbolic link; name it to {self.fate.name} it.")
            elif not self._is_archive(finder, site) and self.consent.allows(site):
                targets.setdefault((real, site.format), (storage, site))
        if note := self.consent.note():
            warn(note)
        if self.archives and (targets or note):
            warn(self.archives_note())
        return list(targets.values())

    def _is_archive(self, finder: Finder, site: RunLocation) -> bool:
        """Or may be one."""
        try:
            place = self.neighbours.archive_around(finder, site)
        except StorageError as error:
            if is_denied(error):  # then so are its records, and its own turn reports that
                return False
            self.session.failures.append(Failure.of(site.path, error))
            return True
        if place:
            self.archives[place] = None
        return bool(place)

    def archives_note(self) -> str:
        return (
            f"Left alone, as an archive may hold the only copy: {text.some([*self.archives], 3)}. "
            f"To treat one as a run, delete its {receipts.mark_path('')[1:]}."
        )

    def plan(
        self, storage: Storage, scan: Scan, latest: int | None, memory: IndexedRun
    ) -> gate.PrunePlan:
        """Raises when the run must be left alone."""
        session, run, path = self.session, scan.run, text.quote(scan.run.path)
        if not self.consent.allows(scan.site):
            what = "An archive" if self.fate.name == "archive" else f"A {self.fate.name}"
            raise InputError(f"{what} of the folder leaves {run.format} runs: see --formats.")
        locking.require_records(scan)
        if run.needs_repair and not run.over_limit:
            raise StorageError(f"{run.needs_repair} Repair it first: ckptctl repair {path}")
        by_rules = self.fate.by_rules
        scan, latest = sampled.newest(session, storage, scan, latest)
        if by_rules:
            latest = resolving.require(session, scan, latest)
        rules = self.policies.for_run(storage, scan) if by_rules else []
        known = facts.gather(session, storage, scan, latest, self.neighbours)
        verified = facts.as_verified(known, scan, memory)
        if by_rules and verified and verified.latest is None:
            raise NoUsableCheckpoint(
                f"An earlier verify found every checkpoint of {run.path} corrupt. "
                f"See: ckptctl verify {path}"
            )
        allowed = replace(self.allowed, formats=self.consent.opted_in(scan.site))
        grounds = gate.Grounds(known, rules, allowed, verified, facts.as_unverified(known))
        scan, grounds = sampled.counted(storage, scan, grounds)
        plan = self.fate.plan(session, storage, scan, grounds)
        if plan.blind:
            self._blind.setdefault(plan.blind, {})[run.path] = None
        return plan

    def warn_of_blind_rules(self) -> None:
        """Once for all the runs. Under cron, nothing else shows that a policy has no effect."""
        state = " --check state reads none." if self.session.options.depth is Depth.state else ""
        for rules, runs in self._blind.items():
            self.session.observer.warn(
                f"{' and '.join(rules)} can judge nothing in {text.some([*runs])}, for want of "
                "timestamps, so every checkpoint there stays. To go by the files' times, which a "
                f"copy resets, add --file-times, or file-times = true in the policy.{state}"
            )

    def _read_and_plan(
        self, found: Found, memory: IndexedRun, locked: bool
    ) -> tuple[Scan, gate.PrunePlan]:
        session, storage = self.session, found.tree.storage

        def attempt(defer: checks.Defer | None) -> tuple[Scan, gate.PrunePlan]:
            scan, latest = facts.read(session, found, defer)
            if locked:
                facts.record_damage(session, storage, scan)
            known = reliance.with_fingerprints(scan, memory) if defer else scan
            plan = self.plan(storage, known, latest, memory)
            return replace(scan, run=plan.run), plan  # with what the plan sampled

        # The other fates need what goes to be whole. A budget relies on the first that overruns it.
        sparing = isinstance(self.fate, Removal) and not self.policies.has_budget(found.site.path)
        with reliance.saying_once(session):
            if sparing and session.options.depth is Depth.index:
                scan, plan = attempt(partial(reliance.deferred, storage, memory))
                if checked := reliance.confirmed(storage, scan, plan):
                    return checked, plan
            return attempt(None)

    def run(self, storage: Storage, site: RunLocation, apply: bool) -> Done:
        session, fate, root = self.session, self.fate, site.path
        discover.require_whole(site)
        with locking.locked(session, Found(site, Tree(storage)), apply) as (found, lock):
            memory = session.recall(found.site)
            scan, plan = self._read_and_plan(found, memory, locked=lock is not None)
            fate.require_ready(scan)
            notes = self.policies.notes(scan.run)
            notes += sampled.notes(storage, scan)
            notes += fate.notes(storage, scan, plan, several=len(self.neighbours.runs) > 1)
            # Only a preview must suppose that the earlier runs' hard links have gone.
            freed = Freed() if lock else self.freed
            sizes = freed.count(storage, plan.files())
            notes += freed.notes()
            if lock is None:
                return Done(scan, plan, sizes, Outcome(notes=notes))

            self.neighbours.bases.remember(scan.run)
            session.observer.start(f"{fate.doing} {root}", *fate.work(plan))
            rules = [*self.policies.rules(scan.run), *self.allowed.words()]
            author = authors.current(session, rules)
            job = LockedRun(storage, scan, lock, author, session.observer.advance, sizes)
            outcome = fate.carry_out(job, plan, locking.may_be_live(session, scan))
        fate.remember(session, storage, scan, memory, outcome)
        outcome.notes[:0] = notes
        return Done(scan, plan, sizes, outcome)
