"""Findings about saves that are broken, missing or stray."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from ckptctl import text
from ckptctl.analysis import divergence, grid, resume, timeline
from ckptctl.model import Checkpoint, Depth, Finding, Run, Save, Severity


def numbers(values: Iterable[int | None]) -> tuple[int, ...]:
    return tuple(sorted({value for value in values if value is not None}))


def findings(
    run: Run, chosen: int | None, saving: Collection[int], busy: bool
) -> Iterator[Finding]:
    """`busy`: a live job is writing. `saving` holds the positions of what it has so far."""
    if run.absent_ranks:
        yield Finding(
            "missing-rank",
            "error",
            f"No saves from {text.writers(run.absent_ranks)}, so no checkpoint is whole.",
            "Restore what is missing, or pass --world-size if the job has fewer ranks.",
            run.absent_ranks,
        )
    settled = [c for position, c in enumerate(run.checkpoints) if position not in saving]
    yield from _broken(run, settled, chosen)
    yield from _weights_only(settled)
    yield from _rank_gaps(run)
    yield from _mixed(run, settled)
    yield from _stray(run, settled, busy)


def _is_remnant(save: Save) -> bool:
    """An unlisted save that was never finished: no damage, since nothing relies on it."""
    return not save.listed and save.problem is not None and save.problem.unfinished


def _broken(run: Run, checkpoints: list[Checkpoint], chosen: int | None) -> Iterator[Finding]:
    path = text.quote(run.path)
    broken = [s for c in checkpoints for s in c.saves if s.problem and not _is_remnant(s)]
    if not broken:
        return
    stocked = {s.series for c in run.checkpoints for s in c.saves if s.listed and s.files}
    empty = [s for s in broken if s.entry is not None and s.series not in stocked]
    if empty:
        owners = text.writers(save.rank for save in empty) if len(run.series) > 1 else "the run"
        yield Finding(
            "no-data",
            "error",
            f"{text.count(len(empty), 'save')} of {owners} {'are' if empty[1:] else 'is'} "
            "listed, and none has any file here.",
            f"ckptctl audit {path} --check state",
            numbers(save.rank for save in empty),
            numbers(save.step for save in empty),
        )
    reported = {save.path for save in empty}
    cut = {save.path for c in checkpoints if c.cut for save in c.saves}
    broken = [save for save in reversed(broken) if save.path not in reported]
    # Steps that are broken in the same series are one event: a lost disk, a partial copy.
    by_step: dict[int | None, list[Save]] = {}
    for save in broken:
        by_step.setdefault(save.step, []).append(save)
    events: dict[tuple[Severity, frozenset[int]], list[Save]] = {}
    for saves in by_step.values():
        rotten = (s for s in saves if s.problem and s.problem.depth is Depth.data)
        needed = any(s.listed for s in saves) or any(s.path not in cut for s in rotten)
        key = frozenset(save.series for save in saves)
        events.setdefault(("error" if needed else "warning", key), []).extend(saves)
    # A repair takes what is newer than the resume point out of the trainer's way, unless some
    # of that is NaN: then it needs the --to that the finding `diverged` gives.
    plain = chosen is not None and not divergence.passed_over(run, chosen)
    later = run.checkpoints[(chosen or 0) + 1 :] if plain else ()
    in_the_way = {save.path for c in later for save in c.saves if save.listed} - cut
    for (severity, _), saves in events.items():
        ranks = [r for s in saves for r in (s.rank, *(s.problem.ranks if s.problem else ()))]
        yield Finding(
            "broken-save",
            severity,
            f"At {text.steps(save.step for save in reversed(saves))}, {resume.damage(run, saves)}.",
            f"ckptctl {'repair' if saves[0].path in in_the_way else 'ls'} {path}",
            numbers(ranks),
            numbers(save.step for save in saves),
        )


def _weights_only(checkpoints: list[Checkpoint]) -> Iterator[Finding]:
    if steps := numbers(c.step for c in checkpoints if c.weights_only):
        yield Finding(
            "weights-only",
            "info",
            f"At {text.steps(steps)} the weights are whole and there is no optimizer state.",
            "The model can be loaded from there, but training cannot resume.",
            steps=steps,
        )


def _rank_gaps(run: Run) -> Iterator[Finding]:
    partial = [
        (position, c)
        for position, c in enumerate(run.checkpoints)
        if len(c.saves) < len(run.series) and c.step is not None and not (c.abandoned or c.mixed)
        and any(save.listed and save.presence == "present" for save in c.saves)
    ]  # fmt: skip
    if not partial:
        return
    spans: dict[tuple[int, str], list[int]] = {}
    for position, checkpoint in enumerate(run.checkpoints):
        for save in checkpoint.saves:
            if save.listed:
                spans.setdefault((save.series, checkpoint.phase), [position, position])[1] = (
                    position
                )
    steps = timeline.series_steps(run)
    events: dict[tuple[int, ...], list[int | None]] = {}
    for position, checkpoint in partial:
        have = {save.series for save in checkpoint.saves}
        lacking = tuple(
            n
            for n in range(len(run.series))
            if n not in have
            and (span := spans.get((n, checkpoint.phase)))
            and span[0] < position < span[1]
            and grid.is_due(checkpoint.step or 0, steps[n])
        )
        if lacking:
            events.setdefault(lacking, []).append(checkpoint.step)
    for series, missed in events.items():
        ranks = [run.series[n].rank for n in series]
        yield Finding(
            "rank-gap",
            "warning",
            f"{text.writers(ranks).capitalize()} did not save {text.steps(missed)}; others did.",
            "The job cannot resume there. Look for write errors in that rank's log.",
            numbers(ranks),
            numbers(missed),
        )


def _mixed(run: Run, checkpoints: list[Checkpoint]) -> Iterator[Finding]:
    newer = {(c.phase, c.step): c for c in checkpoints if c.mixed}
    old = [c for c in checkpoints if c.mixed and newer[c.phase, c.step] is not c]
    if old:
        ranks = [save.rank for checkpoint in old for save in checkpoint.saves]
        yield Finding(
            "mixed-attempts",
            "warning",
            f"At {text.steps(c.step for c in old)}, {text.writers(ranks)} saved in an earlier "
            "attempt than the others, so those saves form no checkpoint.",
            f"ckptctl latest {text.quote(run.path)}",
            numbers(ranks),
            numbers(c.step for c in old),
        )


def _stray(run: Run, checkpoints: list[Checkpoint], saving: bool) -> Iterator[Finding]:
    path = text.quote(run.path)
    stray = [s for c in checkpoints for s in c.saves if not s.listed and s.presence == "present"]
    if unlisted := [save for save in stray if not _is_remnant(save)]:
        cut = any(checkpoint.cut for checkpoint in checkpoints)
        yield Finding(
            "unlisted",
            "info",
            f"{text.count(len(unlisted), 'save')} ({text.size(sum(s.bytes for s in unlisted))}) "
            f"on disk that no state file lists, at {text.steps(s.step for s in unlisted)}.",
            "A repair abandoned them. Prune keeps them without --include-abandoned."
            if cut
            else "Trainers keep some on purpose. Prune keeps them without --include-unlisted.",
            numbers(save.rank for save in unlisted),
            numbers(save.step for save in unlisted),
        )
    remnants = [save for save in stray if _is_remnant(save)]
    paths = [item.path for item in run.leftovers if not saving] + [s.path for s in remnants]
    if paths:
        size = sum(file.size for item in run.leftovers if not saving for file in item.files)
        size += sum(save.bytes for save in remnants)
        yield Finding(
            "leftover",
            "info",
            f"{text.count(len(paths), 'leftover')} ({text.size(size)}) of incomplete saves: "
            f"{text.some([p.removeprefix(f'{run.path}/') for p in paths], 2)}.",
            f"ckptctl prune {path} --keep-every 1 --leftovers",
            numbers(save.rank for save in remnants),
            numbers(save.step for save in remnants),
        )
