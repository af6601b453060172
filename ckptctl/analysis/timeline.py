"""When each checkpoint of a job was saved, over its whole life."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import inf
from statistics import median, median_low

from ckptctl.model import Moment, Run, Save

_UNKNOWN_INTERVAL = 3600.0
_LEAST_LIVE = 600.0  # a copy squeezes file times together, and with them the interval


def usual_interval(steps: Sequence[int]) -> int | None:
    """The commonest rise, and the smallest of those that tie."""
    rises = Counter([b - a for a, b in pairwise(steps) if b > a])
    return min(rises, key=lambda rise: (-rises[rise], rise), default=None)


def series_steps(run: Run) -> list[list[int]]:
    """The steps that each series lists, in order."""
    steps: list[list[int]] = [[] for _ in run.series]
    for checkpoint in run.checkpoints:
        if checkpoint.step is not None and not checkpoint.repeats:
            for save in checkpoint.saves:
                if save.listed:
                    steps[save.series].append(checkpoint.step)
    return steps


def series_intervals(run: Run) -> list[int | None]:
    steps = list(map(tuple, series_steps(run)))
    known = {distinct: usual_interval(distinct) for distinct in set(steps)}
    return [known[own] for own in steps]


def moments(run: Run) -> dict[int, Moment]:
    """By position in the run. Series may differ in interval, so the longest sets the beat."""
    steps = series_steps(run)
    if not steps:
        return {}
    lead = max(range(len(steps)), key=lambda n: len(steps[n]))
    interval = usual_interval(steps[lead])
    beats = {step % interval for step in steps[lead]} if interval else set()
    found: dict[int, Moment] = {}
    previous: int | None = None
    for position, checkpoint in enumerate(run.checkpoints):
        step = checkpoint.step
        if step is None or checkpoint.repeats:
            continue
        own = next((save for save in checkpoint.saves if save.series == lead), None)
        if own is None and (checkpoint.mixed or not interval or step % interval not in beats):
            continue
        listed = any(save.listed for save in checkpoint.saves)
        follows = previous if listed and not checkpoint.irregular else None
        found[position] = Moment(
            checkpoint.phase, step, checkpoint.time, checkpoint.estimated, follows
        )
        previous = step if listed else previous
    return found


def seconds_between(line: Sequence[Moment]) -> float | None:
    """The usual time from one save to the next."""
    times = [moment.time for moment in line if moment.time is not None]
    spans = [b - a for a, b in pairwise(times) if b >= a]
    return median_low(spans) if spans else None


def same(a: Moment, b: Moment, tolerance: float) -> bool:
    if (a.phase, a.step) != (b.phase, b.step):
        return False
    if a.time is None or b.time is None or a.estimated or b.estimated:
        return True
    return abs(a.time - b.time) <= tolerance


def tolerance(line: Sequence[Moment]) -> float:
    return max(1.0, (seconds_between(line) or 0.0) / 2)


def merge(current: Sequence[Moment], remembered: Iterable[Moment]) -> list[Moment]:
    """The present order stands. What is only remembered is slotted in by time, else by step."""
    remembered = list(remembered)
    if not remembered:
        return list(current)
    close = min(tolerance(current), tolerance(sorted(remembered, key=lambda m: m.time or 0)))
    line = list(current)
    at_step: dict[tuple[str, int], list[int]] = {}
    for position, moment in enumerate(line):
        at_step.setdefault((moment.phase, moment.step), []).append(position)
    for old in remembered:
        twins = at_step.setdefault((old.phase, old.step), [])
        position = next((n for n in twins if same(line[n], old, close)), -1)
        if position < 0:
            twins.append(len(line))
            line.append(old)
            continue
        new = line[position]
        if new.time is None or new.estimated:  # the first sight of a file's time is the truest
            new = new._replace(time=old.time, estimated=old.estimated) if old.time else new
        line[position] = new._replace(follows=new.follows if old.follows is None else old.follows)

    def earlier(a: Moment, b: Moment) -> bool:
        dated = a.time is not None and b.time is not None
        if a.phase == b.phase and (not dated or a.estimated or b.estimated):
            return a.step < b.step
        return not dated or (a.time or 0) < (b.time or 0)

    extra = line[len(current) :]
    if any(moment.estimated or moment.time is None for moment in extra):
        first = {m.phase: m.time or 0 for m in sorted(extra, key=lambda m: -m.step)}
        extra.sort(key=lambda m: (first[m.phase], m.phase, m.step), reverse=True)
    else:
        extra.sort(key=lambda m: m.time or 0, reverse=True)
    merged = []
    for moment in line[: len(current)]:
        while extra and earlier(extra[-1], moment):
            merged.append(extra.pop())
        merged.append(moment)
    return merged + extra[::-1]


def whole_life(run: Run, remembered: Iterable[Moment] = ()) -> list[Moment]:
    return merge(list(moments(run).values()), remembered)


def stretches(line: Sequence[Moment]) -> list[list[Moment]]:
    """Split at each rollback and each phase."""
    found: list[list[Moment]] = []
    for moment in line:
        if not found or moment.phase != found[-1][-1].phase or moment.step <= found[-1][-1].step:
            found.append([])
        found[-1].append(moment)
    return found


def save_interval(run: Run, line: Sequence[Moment]) -> float | None:
    """Seconds between saves, for saves with no step too."""
    stepless = [Moment("", 0, checkpoint.time) for checkpoint in run.checkpoints]
    return seconds_between(line if len(line) > 1 else stepless)


def last_write(save: Save) -> float | None:
    """An unfinished save may be filling a temporary file, whose name no format knows."""
    if save.by_repair:
        return None
    unfinished = save.problem is not None and save.problem.unfinished
    if not unfinished:
        return save.mtime
    return max([file.mtime for file in (*save.files, *save.user_files)], default=None)


def _writes(run: Run) -> tuple[bool, list[float]]:
    """Whether the trainer recorded the times of its saves; and those, or else the files'."""
    saves = [save for checkpoint in run.checkpoints for save in checkpoint.saves]
    stamps = [save.timestamp for save in saves if save.timestamp is not None]
    return bool(stamps), stamps or [t for save in saves if (t := last_write(save)) is not None]


def live_until(run: Run, line: Sequence[Moment]) -> float:
    interval = save_interval(run, line)
    last = max(_writes(run)[1], default=-inf)
    return last + 3 * (_UNKNOWN_INTERVAL if interval is None else interval)


def is_live(run: Run, line: Sequence[Moment], now: float) -> bool | None:
    """None when the last write is recent and no interval can be trusted to measure that by."""
    if now < live_until(run, line):
        return None if save_interval(run, line) is None else True
    stamps, times = _writes(run)
    recent = [] if stamps else times
    for leftover in run.leftovers:
        if leftover.shows_life or not stamps:
            recent += [file.mtime for file in leftover.files]
    return None if recent and now - max(recent) < _LEAST_LIVE else False


def continues(
    current: Sequence[Moment], seen: Sequence[Moment], same_origin: bool, same_files: bool
) -> bool:
    """Whether a run is the one seen at its path before, and not a new job in its place."""
    if same_files:
        return True
    dated = {(m.phase, m.step): m.time for m in seen if m.time is not None}
    if any(abs(dated.get((m.phase, m.step), -1e9) - m.time) < 1e-3 for m in current if m.time):
        return True
    if not current or not seen or current[0].step <= seen[-1].step:
        return False
    if same_origin:
        return True
    # All that was seen has been swept. Could a new job have come this far in the time since?
    rates = [
        (b.time - a.time) / (b.step - a.step)
        for a, b in pairwise(current)
        if a.time is not None and b.time is not None and b.step > a.step
    ]
    first, last = current[0], seen[-1]
    if not rates or first.time is None or last.time is None or first.phase != last.phase:
        return False
    elapsed, rate = first.time - last.time, median(rates)
    return 0.5 * rate * (first.step - last.step) < elapsed < 0.9 * rate * first.step
