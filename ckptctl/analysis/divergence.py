"""Where a run turned to NaN, and the last saves that are left from before."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise

from ckptctl.model import Checkpoint, Divergence, Run

# A job is ruined some time before its weights overflow, so the last finite save is not enough.
KEPT = 3
LOOK_ELSEWHERE = "If the job was resumed from another directory, look there."


def has_weights(checkpoint: Checkpoint) -> bool:
    return checkpoint.weights_whole or checkpoint.consistent


def is_current(checkpoint: Checkpoint) -> bool:
    return not (checkpoint.abandoned or checkpoint.barred)


def found(run: Run) -> bool:
    return any(checkpoint.diverged for checkpoint in run.checkpoints)


def _below(earlier: int | None, later: int | None) -> bool:
    return earlier is None or later is None or earlier < later


def _lines(run: Run, key: Callable[[Checkpoint], Hashable]) -> Iterable[list[int]]:
    """The positions of those that have weights, for each value of `key`."""
    lines: dict[Hashable, list[int]] = {}
    for n, checkpoint in enumerate(run.checkpoints):
        if has_weights(checkpoint):
            lines.setdefault(key(checkpoint), []).append(n)
    return lines.values()


def ends(run: Run) -> list[int]:
    """The last of each phase, job and branch. NaN stays NaN, so if any has diverged these have."""

    def kind(c: Checkpoint) -> Hashable:
        return c.phase, c.saves[0].job, c.abandoned, not c.barred, c.step is None

    steps, last = [checkpoint.step or 0 for checkpoint in run.checkpoints], []
    for line in _lines(run, kind):
        last += [n for n, then in pairwise(line) if steps[then] < steps[n]]
        last.append(line[-1])
    return sorted(last)


def _stretches(line: Sequence[Checkpoint]) -> list[tuple[int, int]]:
    """The first and last place of each unbroken stretch of NaN saves."""
    spans: list[tuple[int, int]] = []
    finite_since = True
    for n, checkpoint in enumerate(line):
        if not checkpoint.diverged:
            finite_since |= not checkpoint.unsampleable
            continue
        went_back = bool(spans) and (checkpoint.step or 0) < (line[spans[-1][1]].step or 0)
        if finite_since or went_back or checkpoint.abandoned != line[spans[-1][1]].abandoned:
            spans.append((n, n))
        spans[-1], finite_since = (spans[-1][0], n), False
    return spans


def _last_finite(earlier: Sequence[Checkpoint], nan: Checkpoint) -> list[Checkpoint]:
    """The newest that it descends from, oldest first: of those that resume, and of all."""
    finite = [c for c in earlier if not c.diverged and (nan.abandoned or not c.abandoned)]
    chosen = {n for n, c in enumerate(finite) if c.before_ruin}
    for resumable in (True, False):
        step, left = nan.step, KEPT
        for n, c in reversed([*enumerate(finite)]):
            if left and _below(c.step, step) and (c.consistent or not resumable):
                chosen.add(n)
                # One that could not be sampled may be NaN too, so it uses up no count.
                step, left = c.step, left - (not c.unsampleable)
    return [finite[n] for n in sorted(chosen)]


def inherited(run: Run, fork: int, one: Divergence) -> list[Divergence]:
    """`one` is of a job that went on elsewhere from step `fork`. The same, as each phase's own."""
    found = []
    for line in _lines(run, lambda c: c.phase):
        earlier = [c for n in line if (c := run.checkpoints[n]).step is not None and c.step <= fork]
        if earlier:
            nan = Checkpoint(fork + 1, (), abandoned=earlier[-1].abandoned)
            finite = tuple(c.step for c in _last_finite(earlier, nan))
            found.append(one._replace(phase=earlier[0].phase, finite=finite))
    return found


def is_past(checkpoints: Iterable[Checkpoint], one: Divergence) -> bool:
    """Whether the job has a finite save as far on as its NaN saves went."""
    return any(
        c.sampled and not c.diverged and is_current(c) and has_weights(c) and c.phase == one.phase
        and c.step is not None and one.first is not None
        and c.step > one.first and c.step >= (one.last or 0)
        for c in checkpoints
    )  # fmt: skip


def unresolved(run: Run) -> list[Divergence]:
    """Those that the job has not got past."""
    if not found(run):
        return []
    open_: dict[Divergence, None] = {}
    # Saves whose histories disagree may be one job's two tries, or two jobs'. Suppose either.
    for positions in (
        *_lines(run, lambda c: c.phase),
        *_lines(run, lambda c: (c.phase, c.saves[0].job)),
    ):
        line = [run.checkpoints[n] for n in positions]
        for first, last in _stretches(line):
            nan = line[first]
            finite = tuple(c.step for c in _last_finite(line[:first], nan))
            known = [c.step for c in line[first : last + 1] if c.step is not None]
            one = Divergence(nan.phase, min(known, default=None), max(known, default=None), finite)
            if not is_past(line[last + 1 :], one):
                open_[one] = None
    return [*open_]


def passed_over(run: Run, chosen: int | None) -> list[Checkpoint]:
    """The NaN saves that would be newer than the resume point, oldest first."""
    later = run.checkpoints[0 if chosen is None else chosen + 1 :]
    nan = [c for c in later if c.diverged and is_current(c)]
    return [c for c in nan if not run.side_by_side or c.phase == nan[-1].phase]
