"""Findings that change while a run does not: the age of its resume point, and the free space."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ckptctl import text
from ckptctl.analysis.findings import ordered
from ckptctl.model import Checkpoint, Finding

if TYPE_CHECKING:
    from ckptctl.analysis.cadence import Cadence

MaxAge = tuple[float, bool]  # seconds, or (if true) save intervals


class Newest(NamedTuple):
    """The resume point."""

    run: str
    step: int | None
    time: float | None
    by_files: bool
    bytes: int
    save_seconds: float | None

    @classmethod
    def of(cls, run: str, latest: Checkpoint, cadence: Cadence) -> Newest:
        time, by_files = latest.time or latest.saves[0].mtime, latest.estimated or not latest.time
        return cls(run, latest.step, time, by_files, latest.bytes, cadence.save_seconds)


class Judged(NamedTuple):
    """A run's findings, less those of the limits, which go between its own and its scan's."""

    own: tuple[Finding, ...]
    newest: Newest | None
    of_scan: tuple[Finding, ...]

    def at(self, now: float, max_age: MaxAge | None, free_bytes: int | None) -> tuple[Finding, ...]:
        limits = _limits(self.newest, now, max_age, free_bytes) if self.newest else ()
        return ordered([*self.own, *limits, *self.of_scan])


def _limits(
    latest: Newest, now: float, max_age: MaxAge | None, free_bytes: int | None
) -> Iterator[Finding]:
    steps = () if latest.step is None else (latest.step,)
    if max_age:
        amount, in_intervals = max_age
        unit = latest.save_seconds if in_intervals else 1.0
        if latest.time is None or unit is None:
            lacking = "time" if latest.time is None else "save interval"
            message = f"--max-age cannot be judged: the run has no known {lacking}."
            yield Finding(
                "stale", "warning", message, "Give a duration, and --check files or more."
            )
        elif now - latest.time > amount * unit:
            source = ", going by file times" if latest.by_files else ""
            message = (
                f"The latest checkpoint is {text.duration(now - latest.time)} old{source}; "
                f"the limit is {text.duration(amount * unit)}."
            )
            yield Finding("stale", "error", message, "Check that the job is running.", (), steps)
    if free_bytes is not None and free_bytes < 3 * latest.bytes:
        message = (
            f"The disk has {text.size(free_bytes)} free: room for "
            f"{text.count(free_bytes // latest.bytes, 'more checkpoint')} "
            f"of {text.size(latest.bytes)}."
        )
        hint = f"ckptctl prune {text.quote(latest.run)} --keep-last 3"
        yield Finding("low-space", "warning", message, hint)
