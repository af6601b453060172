"""One run's life: its attempts, what each rollback cost, and its phases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

from ckptctl.analysis import timeline
from ckptctl.analysis.cadence import Cadence
from ckptctl.model import Moment, Run

Start = Literal["start", "restart", "rollback", "phase", "renumbered"]


class Attempt(NamedTuple):
    first_step: int
    last_step: int
    phase: str
    began: Start
    guess: bool = False  # a restart is known only by its pause
    pause_seconds: float | None = None


class Rollback(NamedTuple):
    attempt: int  # position of the attempt that it cut short
    to_step: int | None  # the last save that both branches share, if one is known
    abandoned: tuple[int, ...]
    lost_steps: int
    lost_seconds: float | None  # without `to_step`, both count from the first abandoned save


class Phase(NamedTuple):
    name: str
    first_step: int
    last_step: int


@dataclass(frozen=True)
class Life:
    attempts: tuple[Attempt, ...] = ()
    rollbacks: tuple[Rollback, ...] = ()
    phases: tuple[Phase, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "attempts": [attempt._asdict() for attempt in self.attempts],
            "rollbacks": [{**r._asdict(), "abandoned": [*r.abandoned]} for r in self.rollbacks],
            "phases": [phase._asdict() for phase in self.phases],
        }


def _rollback(attempt: int, kept: Sequence[Moment], lost: Sequence[Moment]) -> Rollback:
    base = kept[-1] if kept and kept[-1].phase == lost[0].phase else None
    start, end = base or lost[0], lost[-1]
    seconds = None
    if start.time is not None and end.time is not None and not (start.estimated or end.estimated):
        seconds = max(0.0, end.time - start.time)
    steps = tuple(moment.step for moment in lost)
    return Rollback(attempt, base.step if base else None, steps, end.step - start.step, seconds)


def life(run: Run, cadence: Cadence) -> Life:
    # Saves that it lists from another directory were that run's work.
    foreign = {(c.phase, c.step, c.time) for c in run.checkpoints if c.saves[0].outside}
    own = {(c.phase, c.step, c.time) for c in run.checkpoints if not c.saves[0].outside}
    foreign -= own
    # Where the numbers started again, a save that is gone has no known place among the rest.
    renumbered = any(finding.code == "renumbered" for finding in run.findings)
    known = timeline.whole_life(run) if renumbered else cadence.moments
    line = [m for m in known if (m.phase, m.step, m.time) not in foreign]
    if not line:
        return Life()
    pauses = {(stall.after, stall.before): stall.excess_seconds for stall in cadence.stalls}
    attempts = [Attempt(line[0].step, line[0].step, line[0].phase, "start")]
    rollbacks: list[Rollback] = []
    trunk = [line[0]]  # the saves that led to the current one
    for before, now in pairwise(line):
        pause = pauses.get((before.step, now.step))
        lost: list[Moment] = []
        while trunk and trunk[-1].phase == now.phase and trunk[-1].step >= now.step:
            lost.insert(0, trunk.pop())
        if lost and renumbered:
            attempts.append(Attempt(now.step, now.step, now.phase, "renumbered"))
        elif lost:
            rollbacks.append(_rollback(len(attempts) - 1, trunk, lost))
            attempts.append(Attempt(now.step, now.step, now.phase, "rollback"))
        elif now.phase != before.phase:
            attempts.append(Attempt(now.step, now.step, now.phase, "phase"))
        # Copying a run makes pauses in its file times.
        elif pause and (not now.estimated or before.step in cadence.off_cadence):
            attempts.append(Attempt(now.step, now.step, now.phase, "restart", True, pause))
        else:
            attempts[-1] = attempts[-1]._replace(last_step=now.step)
        trunk.append(now)

    # A repair, or a rollback to saves that were since overwritten, leaves no falling step.
    marked = {m for n, m in timeline.moments(run).items() if run.checkpoints[n].abandoned}
    dropped = {(moment.phase, moment.step, moment.time) for moment in marked}
    kept: list[Moment] = []
    for abandoned, group in groupby(trunk, lambda m: (m.phase, m.step, m.time) in dropped):
        moments = list(group)
        if not abandoned:
            kept += moments
            continue
        end = moments[-1]
        within = (
            n
            for n, a in reversed(list(enumerate(attempts)))
            if a.phase == end.phase and a.first_step <= end.step <= a.last_step
        )
        rollbacks.append(_rollback(next(within), kept, moments))
    spans = [list(group) for _, group in groupby(attempts, lambda attempt: attempt.phase)]
    phases = (Phase(span[0].phase, span[0].first_step, span[-1].last_step) for span in spans)
    return Life(tuple(attempts), tuple(rollbacks), tuple(phases))
