"""Everything that an audit says about one run, worst first."""

from __future__ import annotations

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
    return found
