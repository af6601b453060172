"""How a job has saved: its grid, its speed, and how its ranks keep time with one another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ckptctl.analysis import grid, timeline, timing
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

    @property
    def stalled_seconds(self) -> float:
        return sum(stall.excess_seconds for stall in self.stalls)

    @property
    def elapsed_seconds(self) -> float:
        return sum(interval.seconds for interval in self.intervals)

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
    found = grid.find(stretches, saved)
    spans = [timing.intervals(stretch) for stretch in stretches]
    every = [interval for own in spans for interval in own]
    stalls: list[timing.Stall] = []
    drift: list[timing.Drift] = []
    rates: list[float] = []
    for own in filter(None, spans):
        stalled = timing.stalls(own, [i for i in every if i.phase == own[0].phase])
        ends = {stall.before for stall in stalled}
        steady = [interval for interval in own if interval.before not in ends]
        stalls += stalled
        drift += timing.drift(steady)
        rates += [interval.per_step for interval in steady]
    return Cadence(
        moments=tuple(line),
        step_interval=found.interval,
        seconds_per_step=median(rates) if rates else None,
        save_seconds=timeline.save_interval(run, line),
        estimated=any(moment.estimated and moment.time is not None for moment in line),
        intervals=tuple(every),
        off_cadence=tuple(found.off_cadence),
        gaps=tuple(found.gaps),
        changes=tuple(found.changes),
        stalls=tuple(stalls),
        drift=tuple(drift),
        skew=_skew(run),
    )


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
