"""Findings about how the job has run: rollbacks, phases, cadence and clocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from statistics import median

from ckptctl import text
from ckptctl.analysis.cadence import Cadence
from ckptctl.analysis.damage import numbers
from ckptctl.analysis.timing import Stall
from ckptctl.model import Checkpoint, Finding, Run

_CLOCK_SLACK = 60.0  # seconds that two hosts' clocks may differ without remark


def findings(run: Run, cadence: Cadence, now: float) -> Iterator[Finding]:
    yield from _rollbacks(run)
    yield from _clocks(run, cadence, now)
    yield from of_cadence(run.path, cadence)
    listed = [c for c in run.checkpoints if any(save.listed for save in c.saves)]
    firsts = [next(group) for _, group in groupby(listed, lambda c: c.phase)]
    seen = {checkpoint.phase for checkpoint in firsts[:1]}
    for old, new in pairwise(firsts):
        if new.phase not in seen and not run.side_by_side:
            seen.add(new.phase)
            message = (
                f"A new phase, {text.name(new.phase)}, follows {text.name(old.phase)} "
                f"and starts at {text.steps([new.step])}."
            )
            yield Finding("phase", "info", message, steps=numbers([new.step]))


def _rollbacks(run: Run) -> Iterator[Finding]:
    branch: list[Checkpoint] = []
    for checkpoint in (*run.checkpoints, None):
        if checkpoint and checkpoint.abandoned:
            if not checkpoint.cut and not checkpoint.gone:
                branch.append(checkpoint)
            continue
        if not all(old.mixed for old in branch):
            yield _rollback(run, branch, checkpoint)
        branch = []


def _rollback(run: Run, branch: list[Checkpoint], then: Checkpoint | None) -> Finding:
    whole = next((old for old in reversed(branch) if old.consistent), None)
    again = f" and saved {text.steps([then.step])}" if then else ""
    message = f"The job went back{again}, abandoning {text.steps(old.step for old in branch)}. "
    if whole is None or whole.step is None:
        message, hint = message + "No abandoned checkpoint is whole.", ""
    else:
        message += f"If that was an accident, step {whole.step} is still whole."
        hint = f"ckptctl repair {text.quote(run.path)} --to {whole.step}"
    return Finding("rollback", "warning", message, hint, (), numbers(old.step for old in branch))


def of_cadence(
    path: str, cadence: Cadence, dates: Callable[[Stall], str] | None = None
) -> Iterator[Finding]:
    drift = f"ckptctl drift {text.quote(path)}"
    estimate = " (by file times)" if cadence.estimated else ""
    for stall in cadence.stalls:
        again = f", with a restart that redid {text.count(stall.repeated, 'step')}"
        again = again if stall.repeated else ""
        message = (
            f"Steps {stall.after} to {stall.before} took {text.duration(stall.excess_seconds)} "
            f"longer than usual{estimate}{again}{f': {dates(stall)}' if dates else ''}."
        )
        yield Finding("stall", "warning", message, drift, (), (stall.after, stall.before))
    for move in cadence.drift:
        message = (
            f"Steps became {abs(move.percent):.0f}% {'slower' if move.percent > 0 else 'faster'} "
            f"between {move.from_step} and {move.to_step}, and stayed so{estimate}."
        )
        yield Finding("drift", "warning", message, drift, (), (move.from_step, move.to_step))
    for gap in cadence.gaps:
        message = (
            f"{text.count(gap.missing, 'save')} due between steps {gap.after} and {gap.before} "
            f"{'are' if gap.missing > 1 else 'is'} missing."
        )
        yield Finding("gap", "warning", message, drift, (), (gap.after, gap.before))
    for step in cadence.off_cadence:
        message = f"Step {step} was saved between the usual steps, as when a job is stopped."
        yield Finding("off-cadence", "warning", message, drift, (), (step,))
    for change in cadence.changes:
        message = (
            f"Saves shifted to other steps at {change.step}, and are still {change.new} apart."
            if change.old == change.new
            else f"From step {change.step}, saves are {change.new} steps apart, not {change.old}."
        )
        yield Finding("cadence-change", "info", message, "", (), (change.step,))


def _clocks(run: Run, cadence: Cadence, now: float) -> Iterator[Finding]:
    hint = "Check the time service on the hosts that write these saves."
    last = [0.0] * len(run.series)
    backwards, future = [], []
    for checkpoint in run.checkpoints:
        for save in checkpoint.saves:
            time = save.timestamp
            if time is None or not save.listed:
                continue
            if time < last[save.series]:
                backwards.append(save)
            if time > now + _CLOCK_SLACK:
                future.append(save)
            last[save.series] = time
    for saves, what in (
        (backwards, "Time runs backwards"),
        (future, "Timestamps lie in the future"),
    ):
        if saves:
            ranks, steps = [save.rank for save in saves], [save.step for save in saves]
            whose = f" for {text.writers(ranks)}" if len(run.series) > 1 else ""
            message = f"{what}{whose} at {text.steps(steps)}."
            yield Finding("clock", "warning", message, hint, numbers(ranks), numbers(steps))

    # Lateness under one interval may be a slow write. Being early cannot be.
    interval = cadence.save_seconds or 0.0
    several = len(run.ranks) > 2
    off = [
        skew
        for skew in cadence.skew
        if abs(skew.median_seconds) >= max(_CLOCK_SLACK / 2, 0.9 * interval)
        or (several and skew.rank is not None and skew.median_seconds <= -_CLOCK_SLACK)
    ]
    for ahead in (True, False):
        if side := [skew for skew in off if (skew.median_seconds > 0) == ahead]:
            ranks = [skew.rank for skew in side]
            amount = text.duration(median(skew.median_seconds for skew in side))
            message = (
                f"The clock of {text.writers(ranks)} is {amount} "
                f"{'ahead of' if ahead else 'behind'} the others'. ckptctl corrects for it."
            )
            yield Finding("clock", "warning", message, hint, numbers(ranks))
