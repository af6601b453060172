"""Read each run once, for the kinds of its files, its copies and what each command would free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from ckptctl.analysis.usage import IDLE_DAYS, SAVES, Space
from ckptctl.changes import facts
from ckptctl.changes.policies import PolicySource
from ckptctl.changes.savings import Savings
from ckptctl.errors import StorageError
from ckptctl.lineage.selection import Selection
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Failure, Session
from ckptctl.storage import Tree
from ckptctl.survey import search
from ckptctl.survey.duplicates import Duplicates
from ckptctl.survey.tally import Holder, Tally


class Accounting:
    def __init__(
        self,
        session: Session,
        finders: Sequence[Finder],
        rules: Sequence[PolicySource],
        where: Sequence[str],
        to: str | None,
    ) -> None:
        self.session, self.where, self.finders = session, where, finders
        selection = Selection(session, where)
        session.observer.start("Counting", None, "run")
        closed = len(session.failures)
        self.savings = Savings(session, self.finders, rules, where, to)
        # The search for runs fails at more than the count does, as at a link that leads nowhere.
        self.unsearched = session.failures[closed:]
        del session.failures[closed:]
        self.runs = {finder: [*self._runs(finder, selection)] for finder in self.finders}
        selection.close()
        every = [run for own in self.runs.values() for run in own]
        if where and not any(run.counted for run in every):
            session.observer.warn(search.none_selected(len(every)))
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

    def space(self) -> Space:
        session, savings = self.session, self.savings
        # A copy's command picks a directory, and so would reach another format's run in it.
        runs_in = Counter(run.path for own in self.runs.values() for run in own)
        for finder, own in self.runs.items():
            for run in self.tally.count(finder, own, outside=not self.where):
                session.observer.advance(1)
                if not (scan := run.scan):
                    continue
                idle = (self.tally.idle(run) or 0) > IDLE_DAYS * 86400
                latest, memory = self._latest[run], session.recall(scan.site)
                run.frees = savings.add(run.storage, scan, latest, memory, idle)
                run.checkpoints = sum(not c.gone for c in scan.run.checkpoints)
                if run.kinds["trash"] or (run.shared and scan.records.changes):
                    savings.add_trash(finder, scan)
                alone = len(runs_in) > runs_in[run.path] == 1
                if alone and run.shared <= sum(run.cells.values()):
                    held = run.shared + sum(run.kinds[kind] for kind in (*SAVES, "leftover"))
                    self.duplicates.add(run.storage, scan.run, held)
        originals = self.duplicates.originals()
        for run in (run for run in self.tally.runs if run.path in originals):
            run.duplicate_of = originals[run.path]
            if scan := self._read(run):
                savings.add_copy(run.storage, scan, self._latest[run], session.recall(scan.site))
        closed = {failure.path for failure in session.failures}
        for failure in (f for f in dict.fromkeys(self.unsearched) if f.path not in closed):
            session.observer.warn(f"{failure.message} Any saves there may count as other files.")
        return self.tally.space(self.finders, savings.found(), savings.by_rules)
