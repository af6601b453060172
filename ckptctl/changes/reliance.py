"""Which indexes a prune need not read: those that could not be a reason to keep anything.

An index that is not read counts as whole, and all that the plan then keeps is read afresh. A rule
that chose only whole checkpoints would choose the same if others were broken, so the plan stands.
If one is not whole, everything is read and the plan is made again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ckptctl.analysis import divergence
from ckptctl.database.scans import IndexedRun
from ckptctl.formats import registry
from ckptctl.model import STRIPPED, Run, Save
from ckptctl.retention.gate import PrunePlan
from ckptctl.scan import checks, load
from ckptctl.scan.load import Result, Scan
from ckptctl.session import Observer, Session
from ckptctl.storage import Storage


def deferred(storage: Storage, memory: IndexedRun, scan: Scan) -> set[str]:
    """The saves that are read only if the plan keeps them."""
    run = scan.run
    if scan.damage or registry.get(run.format).check_can_keep or not _is_plain(run):
        return set()
    known = memory.results()
    shared = any(series.rank is None for series in run.series)

    def can_wait(save: Save, first: bool) -> bool:
        # One that may not be read stops the prune, and a broken one beside a mark may be new.
        if not all(storage.seems_readable(f.path) for f in save.files + save.also_checked):
            return False
        if any(STRIPPED in file.path for file in save.files):
            return False
        if shared and not first:
            return True
        # Its fingerprint can show that another run descends from it, now or once it has gone.
        return _remembered(known, save) is not None

    return {s.path for c in run.checkpoints for n, s in enumerate(c.saves) if can_wait(s, n == 0)}


def _remembered(known: Mapping[str, Result], save: Save) -> Result | None:
    result = known.get(save.path)
    same = result and not result.verdict.problem and result.signature == load.signature(save)
    return result if same else None


def with_fingerprints(scan: Scan, memory: IndexedRun) -> Scan:
    """To plan with. Those of the unread saves come from the index, and can only keep."""
    known, saves = memory.results(), checks.whole_saves(scan.run)
    found = {save.path: result for save in saves if (result := _remembered(known, save))}
    return replace(scan, results={**found, **scan.results})


def _is_plain(run: Run) -> bool:
    """After a rollback, or with ranks past `--world-size`, damage can be a reason to keep."""
    odd = (c.abandoned or any(save.extra_rank for save in c.saves) for c in run.checkpoints)
    return not any(odd)


def confirmed(storage: Storage, scan: Scan, plan: PrunePlan) -> Scan | None:
    """The scan with all that the plan keeps read. None if the plan does not stand."""
    unread = {save.path for save in checks.whole_saves(scan.run)} - scan.results.keys()
    if unread and divergence.found(scan.run):  # it keeps the last whole saves before the NaN
        return None
    kept = [s for n in plan.keep for s in scan.run.checkpoints[n].saves if s.path in unread]
    after = checks.indexes(storage, scan, kept)
    return after if after.run is scan.run else None


class _Once:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._said = observer, set[str]()

    def start(self, what: str, total: int | None, unit: str) -> None:
        self._observer.start(what, total, unit)

    def advance(self, amount: int) -> None:
        self._observer.advance(amount)

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._observer.warn(message)


@contextmanager
def saying_once(session: Session) -> Iterator[None]:
    """A plan that is made again meets the same things to warn of."""
    observer = session.observer
    session.observer = _Once(observer)
    try:
        yield
    finally:
        session.observer = observer
