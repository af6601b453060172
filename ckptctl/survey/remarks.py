"""`ls` and `drift` show no findings, so what limits their answer is said aside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckptctl.errors import InputError
from ckptctl.session import Session
from ckptctl.survey.survey import AnalysedRun

_ABOUT_THE_LIST = ("bad-state", "no-state", "cut-state", "bad-record", "part-of-run")
_ABOUT_THE_REST = ("unread", "unreachable", "extra-ranks")


def with_remarks(session: Session, runs: Iterable[AnalysedRun]) -> Iterator[AnalysedRun]:
    """The same runs. Raises at the end if the saves of none could be listed."""
    unlistable, shown = [], False
    for analysed in runs:
        run = analysed.scan.run
        lines = [f"{run.path}: {f.aside}" for f in analysed.findings if f.code in _ABOUT_THE_LIST]
        if lines and not run.checkpoints:
            unlistable.append(lines[0])
            lines = []
        else:
            shown = True
        lines += [f"{run.path}: {f.aside}" for f in analysed.findings if f.code in _ABOUT_THE_REST]
        for line in lines:
            session.observer.warn(line)
        yield analysed
    if unlistable and not shown:
        raise InputError(unlistable[0])
    for line in unlistable:
        session.observer.warn(line)
