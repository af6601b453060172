"""Everything that an audit says about one run, worst first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ckptctl import text
from ckptctl.analysis import damage, history, pointers, resume
from ckptctl.analysis.cadence import Cadence
from ckptctl.model import Finding, Run

_ORDER = {"error": 0, "warning": 1, "info": 2}


@dataclass(frozen=True)
class Circumstances:
    """What an audit knows besides the run's files."""

    now: float
    live: bool = False
    doubt: str | None = None  # why no resume point can be named
    max_age: tuple[float, bool] | None = None  # seconds, or (if true) save intervals
    free_bytes: int | None = None


def ordered(findings: list[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: _ORDER[finding.severity]))


def collect(run: Run, cadence: Cadence, given: Circumstances) -> list[Finding]:
    chosen = resume.latest(run)
    saving = pointers.in_progress(run, chosen) if given.live else set()
    busy = bool(saving) or (given.live and pointers.is_staging(run))
    found = [*run.findings, *damage.findings(run, chosen, saving, busy)]
    if busy:
        steps = [run.checkpoints[n].step for n in saving]
        what = f"saving {text.steps(steps)}" if saving else "a save"
        message = f"The job is live and part-way through {what}."
        found.append(Finding("in-progress", "info", message, steps=damage.numbers(steps)))
    if given.doubt:
        cause, _, hint = given.doubt.partition(". ")
        found.append(Finding("unsafe-resume", "error", f"{cause}.", hint))
    else:
        explained = any(finding.severity == "error" for finding in found)
        found += pointers.findings(run, chosen, saving, explained)
    found += history.findings(run, cadence, given.now)
    if chosen is not None:
        found += _limits(run, chosen, cadence, given)
    return found


def _limits(run: Run, chosen: int, cadence: Cadence, given: Circumstances) -> Iterator[Finding]:
    latest = run.checkpoints[chosen]
    steps = () if latest.step is None else (latest.step,)
    if given.max_age:
        amount, in_intervals = given.max_age
        unit = cadence.save_seconds if in_intervals else 1.0
        time = latest.time or latest.saves[0].mtime
        if time is None or unit is None:
            lacking = "time" if time is None else "save interval"
            message = f"--max-age cannot be judged: the run has no known {lacking}."
            yield Finding(
                "stale", "warning", message, "Give a duration, and --check files or more."
            )
        elif given.now - time > amount * unit:
            source = ", going by file times" if latest.estimated or not latest.time else ""
            message = (
                f"The latest checkpoint is {text.duration(given.now - time)} old{source}; "
                f"the limit is {text.duration(amount * unit)}."
            )
            yield Finding("stale", "error", message, "Check that the job is running.", (), steps)
    if given.free_bytes is not None and given.free_bytes < 3 * latest.bytes:
        message = (
            f"The disk has {text.size(given.free_bytes)} free: room for "
            f"{text.count(given.free_bytes // latest.bytes, 'more checkpoint')} "
            f"of {text.size(latest.bytes)}."
        )
        hint = f"ckptctl prune {text.quote(run.path)} --keep-last 3"
        yield Finding("low-space", "warning", message, hint)
