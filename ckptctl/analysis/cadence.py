"""How a job has saved: its grid, its speed, and how its ranks keep time with one another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median, median_high
from typing import NamedTuple

from ckptctl.analysis import grid, schedule, timeline, timing
from ckptctl.model import Moment, Run


class Skew(NamedTuple):
    """How long after the middle series of a checkpoint this one's timestamp falls."""

    rank: int | None
    median_seconds: float
    max_seconds: float


@dataclass(frozen=True)
class Cadence:
    moments: tuple[Moment, ...]
    step_interval: int | None
    seconds_per_step: float | None
    save_seconds: float | None  # the usual time between saves
    estimated: bool
    intervals: tuple[timing.Interval, ...]
    off_cadence: tuple[int, ...]
    gaps: tuple[grid.Gap, ...]
    changes: tuple[grid.Change, ...]
    stalls: tuple[timing.Stall, ...]
    drift: tuple[timing.Drift, ...]
    skew: tuple[Skew, ...]
    save_steps: int | None = None  # the usual steps between saves, with a grid or without
    period: float | None = None  # the usual working time between saves, for people to read
    interruptions: int = 0  # stalls, and restarts from an earlier step
    unknown: str | None = None  # why there is no `seconds_per_step`
    event_files: tuple[str, ...] = ()  # where all times but those of `moments` come from, if any
    logged_steps: tuple[int, int] | None = None  # their first and last. Saves may date the rest
    save_times: Mapping[int, float] = field(default_factory=dict)  # by those, of each save's step
    earlier_work: float = 0.0  # seconds, in other runs of the job. `interruptions` has theirs too
    no_events: str | None = None  # why event files do not stand in for poor times of saves

    @property
    def source(self) -> str | None:
        """Of the times."""
        if not self.intervals:
            return None
        return "events" if self.event_files else "files" if self.estimated else "trainer"

    @property
    def stalled_seconds(self) -> float:
        return sum(stall.excess_seconds for stall in self.stalls)

    @property
    def elapsed_seconds(self) -> float:
        return sum(interval.seconds for interval in self.intervals)

    @property
    def working_seconds(self) -> float:
        """Steps that were trained twice were work both times."""
        again = sum(stall.repeated for stall in self.stalls) * (self.seconds_per_step or 0)
        return self.earlier_work + self.elapsed_seconds - max(0.0, self.stalled_seconds - again)

    @property
    def slow(self) -> list[Skew]:
        """The series that usually lag by enough to matter, slowest first."""
        least = max(1.0, 0.01 * (self.save_seconds or 0))
        lagging = [skew for skew in self.skew if skew.median_seconds >= least]
        return sorted(lagging, key=lambda skew: -skew.median_seconds)


def measure(run: Run, line: Sequence[Moment]) -> Cadence:
    """`line` is the run's whole life, from `timeline.whole_life`."""
    stretches = timeline.stretches(line)
    saved = {(m.phase, m.step) for m in line}
    saved |= {(c.phase, c.step) for c in run.checkpoints if c.step is not None}
    ended = _ended(run, line)
    found = grid.find(stretches, saved, ended)
    spans = [timing.intervals(stretch) for stretch in stretches]
    every = [interval for own in spans for interval in own]
    # A step or two between saves tell how long a start takes, and not how long a step does.
    slight = {
        (stretch[0].phase, step)
        for stretch in stretches
        for step in schedule.restarts([moment.step for moment in stretch])
    }
    usual = [i for i in every if (i.phase, i.before) not in slight]
    stalls: list[timing.Stall] = []
    drift: list[timing.Drift] = []
    ordinary: list[timing.Interval] = []
    for own in filter(None, spans):
        # The first step of all is slow for its own reasons, such as compiling.
        starts = {i.before for i in own if (i.phase, i.before) in slight and i.after > 1}
        stalled = timing.stalls(own, [i for i in usual if i.phase == own[0].phase], starts)
        ends = {stall.before for stall in stalled}
        steady = [i for i in own if i.before not in ends and (i.phase, i.before) not in slight]
        stalls += stalled
        drift += timing.drift(steady)
        ordinary += steady
    rate = median(i.per_step for i in ordinary) if ordinary else None
    pairs = (pair for stretch in stretches for pair in pairwise(stretch))
    rises = [b.step - a.step for a, b in pairs if (b.phase, b.step) not in slight]
    # A lone rise off any grid may end with the job's last save.
    save_steps = found.interval or (median_high(rises) if rises[1:] else None)
    # To go on with a job that had ended is no interruption.
    stops = [(stall.phase, stall.after) for stall in stalls]
    stops += [(a[-1].phase, a[-1].step) for a, b in pairwise(stretches) if a[0].phase == b[0].phase]
    recorded = {(c.phase, c.step) for c in run.checkpoints if c.ended}
    return Cadence(
        moments=tuple(line),
        step_interval=found.interval,
        seconds_per_step=rate,
        save_seconds=timeline.save_interval(run, line),
        estimated=any(moment.estimated and moment.time is not None for moment in line),
        intervals=tuple(every),
        off_cadence=tuple(found.off_cadence),
        gaps=tuple(found.gaps),
        changes=tuple(found.changes),
        stalls=tuple(stalls),
        drift=tuple(drift),
        skew=_skew(run),
        save_steps=save_steps,
        period=rate and save_steps and rate * save_steps,
        interruptions=sum(stop not in recorded for stop in stops),
        unknown=None if rate else _why_unknown(run, line),
    )


def with_setting(cadence: Cadence, every: int) -> Cadence:
    """With the interval that the trainer was given, where too few saves are left to show it."""
    rate = cadence.seconds_per_step
    return replace(cadence, step_interval=every, save_steps=every, period=rate and rate * every)


def _ended(run: Run, line: Sequence[Moment]) -> dict[tuple[str, int], bool]:
    """Where the trainer records a job's end, a save that is gone may have recorded one."""
    told = {(c.phase, c.step or 0): c.ended for c in run.checkpoints if c.ended is not None}
    here = {(c.phase, c.step) for c in run.checkpoints if not c.gone}
    gone = {(m.phase, m.step): True for m in line if told and (m.phase, m.step) not in here}
    return gone | told


def _why_unknown(run: Run, line: Sequence[Moment]) -> str:
    dated = [moment for moment in line if moment.time is not None]
    if not line:
        return "no save has a step in its name" if run.checkpoints else "there is no save"
    if len(line) == 1:
        return "only one save with a step is known"
    if all(len(stretch) == 1 for stretch in timeline.stretches(line)):
        return "no two saves are of one attempt and phase"
    if len(dated) < 2:
        return "the trainer recorded no times, and those of the files were not read"
    if any(moment.estimated for moment in dated):
        return "the files' times are out of order or under a second apart, as after a copy"
    return "the recorded times do not rise with the steps"


def _skew(run: Run) -> tuple[Skew, ...]:
    lags: list[list[float]] = [[] for _ in run.series]
    for checkpoint in run.checkpoints if len(run.series) > 1 else ():
        dated = [(s.timestamp, s.series) for s in checkpoint.saves if s.timestamp is not None]
        if len(dated) > 1:
            middle = sorted([time for time, _ in dated])[(len(dated) - 1) // 2]
            for time, series in dated:
                lags[series].append(time - middle)
    pairs = zip(run.series, lags, strict=True)
    return tuple(Skew(series.rank, median(own), max(own)) for series, own in pairs if own)
