"""What becomes of the checkpoints that the keep rules do not keep. `Pruner` does the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from ckptctl import text
from ckptctl.changes.common import LockedRun
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import StorageError
from ckptctl.formats.known import FIRST_READ
from ckptctl.records.journal import Kind
from ckptctl.retention import gate
from ckptctl.retention.policy import Section
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import survey


@dataclass
class Outcome:
    gone: set[str] = field(default_factory=set)  # paths of the saves and leftovers dealt with
    changed: set[str] = field(default_factory=set)  # and of those that stay for having changed
    notes: list[str] = field(default_factory=list)


class Fate(ABC):
    name: ClassVar[Section]  # of the command, and of its rules in a policy file
    doing: ClassVar[str]  # beside the progress bar
    trash = False  # what goes is only moved to the run's trash
    by_rules = True  # false: it takes no keep rule, and needs no resume point

    @abstractmethod
    def plan(
        self, session: Session, storage: Storage, scan: Scan, grounds: gate.Grounds
    ) -> gate.PrunePlan:
        """Ask the gate. It changes nothing, and raises when the run must be left alone."""

    @abstractmethod
    def carry_out(self, job: LockedRun, plan: gate.PrunePlan, live: bool) -> Outcome:
        """Under the lock. `live`: the job may be running."""

    def remember(
        self, session: Session, storage: Storage, scan: Scan, memory: IndexedRun, outcome: Outcome
    ) -> None:
        """Tell the index, once the lock is given back."""
        survey.remember_removal(session, storage, scan, memory, outcome.gone)

    def stopped_by(self, kind: Kind) -> bool:
        """Whether to delete nothing while such a change is half-way into the trash."""
        return kind.removes_saves

    def require_ready(self, scan: Scan) -> None:
        """Raises if an unfinished change stands in the way."""
        root = scan.run.path
        for change in () if self.trash else scan.changes:
            if self.stopped_by(change.kind) and change.kind.can_be_undone and change.unfinished:
                raise StorageError(
                    f"A {change.kind.command} of {root} did not finish, so nothing is deleted for "
                    f"good. {change.ways_out(root)}"
                )

    def work(self, plan: gate.PrunePlan) -> tuple[int, str]:
        """The length of the progress bar, and its unit."""
        return sum(map(len, plan.files().values())), "file"

    def notes(self, storage: Storage, scan: Scan, plan: gate.PrunePlan, several: bool) -> list[str]:
        """For a preview as well. `several`: the command has found other runs too."""
        root, going, notes = scan.run.path, bool(plan.remove or plan.leftovers), []
        if going and self.trash:
            # The same words for each run of a folder, so that they are shown once.
            opt_in = any(s.opt_in for n in plan.remove for s in plan.going(n).saves)
            new = " --formats all" * (opt_in or scan.run.format not in FIRST_READ)
            what = f"RUN, or FOLDER --all-runs{new}" if several else text.quote(root)
            notes.append(f"No space is freed until: ckptctl empty-trash {what}")
        if going and storage.keeps_versions(root):
            notes.append("The bucket keeps versions: no space is freed until they expire.")
        return notes
