"""Findings about what the trainer would load by itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ckptctl import text
from ckptctl.analysis import divergence, resume, timeline
from ckptctl.analysis.damage import numbers
from ckptctl.model import Checkpoint, Finding, Run, Series


def _newer(run: Run, chosen: int | None) -> dict[int, Checkpoint]:
    after = 0 if chosen is None else chosen + 1
    return dict(list(enumerate(run.checkpoints))[after:])


def _by_design(run: Run, chosen: int | None) -> bool:
    """Whether the series that lag are simply not due to save again yet."""
    if chosen is None or not (newer := _newer(run, chosen).values()):
        return False
    intervals = timeline.series_intervals(run)
    reached = [run.checkpoints[chosen].step or 0] * len(run.series)
    for checkpoint in newer:
        if checkpoint.weights_only or checkpoint.unjudged or checkpoint.diverged:
            return False
        if checkpoint.step is None or checkpoint.abandoned or checkpoint.barred or checkpoint.mixed:
            return False
        have = {save.series for save in checkpoint.saves if save.whole}
        if len(have) < len(checkpoint.saves):
            return False
        for n, interval in enumerate(intervals):
            if n in have:
                reached[n] = checkpoint.step
            elif interval is None or not 0 < checkpoint.step - reached[n] < interval:
                return False
            elif all(intervals[other] == interval for other in have):
                return False  # an off-cadence save that this series should have joined
    return True


def in_progress(run: Run, chosen: int | None) -> set[int]:
    """The positions of the newest step, if a live job may be part-way through saving it."""
    newer = _newer(run, chosen)
    open_ = [c for c in newer.values() if not c.abandoned and not c.gone]
    if not open_ or _by_design(run, chosen):
        return set()
    last = open_[-1]
    if any(save.problem and not save.problem.unfinished for save in last.saves):
        return set()
    if last.weights_only or last.diverged:
        return set()
    if last.barred and last.consistent and all(save.listed for save in last.saves):
        return set()  # finished long ago, behind a pointer that was set back
    return {n for n, c in newer.items() if (c.phase, c.step) == (last.phase, last.step)}


def is_staging(run: Run) -> bool:
    """Whether there are temporary files no older than the newest save."""
    newest = max((s.mtime or 0 for c in run.checkpoints[-1:] for s in c.saves), default=0)
    return any(all(file.mtime >= newest for file in item.files) for item in run.leftovers)


def _who(run: Run, some: Collection[Series]) -> str:
    if len(run.series) == 1:
        return "it"
    if all(series.rank is None for series in run.series):
        return " and ".join(text.name(series.path) for series in some)
    return text.writers(series.rank for series in some)


def findings(
    run: Run, chosen: int | None, saving: Collection[int], explained: bool
) -> Iterator[Finding]:
    """`explained`: an error has been found that accounts for there being no checkpoint."""
    path = text.quote(run.path)
    if divergence.passed_over(run, chosen):  # which has its own error, and its own repair
        return
    if chosen is None:
        if run.checkpoints and all(c.weights_only for c in run.checkpoints):
            message = "Every save holds the weights alone, so the job cannot be resumed."
            hint = "Prune leaves such a run as it is."
            yield Finding("unsafe-resume", "warning", message, hint)
        elif run.checkpoints and not explained and len(saving) < len(run.checkpoints):
            step, reason = next(iter(resume.skipped(run, None)), (None, "all were removed"))
            message = f"No checkpoint can be resumed from. At {text.steps([step])}: {reason}."
            yield Finding("unsafe-resume", "error", message, f"ckptctl ls {path}")
        return

    latest = run.checkpoints[chosen]
    fine = {s.path for n in (chosen, *saving) for s in run.checkpoints[n].saves}
    if any(run.checkpoints[n].mixed for n in saving):
        fine |= {s.path for c in _newer(run, chosen).values() if c.abandoned for s in c.saves}
    # A rejected state file, or saves that never had one, have a finding of their own.
    told = any(
        f.code == "bad-state" or (f.code == "no-state" and not run.series[1:]) for f in run.findings
    )
    astray = [
        series
        for series in run.series
        if (series.pointer_fault and not told) or (series.pointer and series.pointer not in fine)
    ]
    if not astray:
        return
    steps = {s.path: s.step for c in run.checkpoints for s in c.saves}
    # Where one step has two files, the step does not say which of them the trainer would load.
    twin = latest.step if any(c.repeats for c in run.checkpoints[chosen : chosen + 2]) else None
    targets: dict[str, list[Series]] = {}
    for series in astray:
        if series.pointer_fault:
            what = f"cannot follow its pointer ({series.pointer_fault})"
        elif (step := steps.get(series.pointer or "")) not in (None, twin):
            what = f"would load step {step}"
        else:
            what = f"would load {text.name(series.pointer or '')}"
        targets.setdefault(what, []).append(series)
    clauses = [f"{_who(run, own)} {what}" for what, own in targets.items()]
    designed = _by_design(run, chosen) and not any(series.pointer_fault for series in astray)
    ended = [c for c in _newer(run, chosen).values() if c.weights_only]
    if ended and resume.is_trainers_pick(run, ended[-1]) and not ended[-1].saves[0].stripped:
        yield Finding(
            "unsafe-resume",
            "warning",
            f"The job ended with the weights alone at {text.steps([ended[-1].step])}."
            " A restart would try to load them, and could not resume.",
            f"To train on, have it load {text.steps([latest.step])}.",
            steps=numbers([latest.step, ended[-1].step]),
        )
        return
    yield Finding(
        "unsafe-resume",
        "warning" if designed else "error",
        f"The trainer would not resume from {text.steps([latest.step])}: {text.some(clauses, 2)}."
        + (" The series save at different intervals." if designed else ""),
        f"ckptctl repair {path}",
        numbers(series.rank for series in astray),
        numbers([latest.step, *(steps.get(series.pointer or "") for series in astray)]),
    )
