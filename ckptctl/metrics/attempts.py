"""Which attempt wrote each save. A restart logs the same steps again, with other values."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from ckptctl.metrics.axes import Saved, Saves
from ckptctl.metrics.tracks import Logged, Track, same

SLACK = 3600  # seconds from a job's last event to the end of its last save
_EARLIER_SLACK = 60  # and to the end of any save before that one
_CLOCK_LIMIT = 300  # a file's time that is further from its last event was set by someone else

AT_ONCE = "several values were logged for one step at once"
REPEATED = "the job came there more than once, and nothing shows which attempt's save is left"
ELSEWHEN = "the save and the logs were written at different times"
SHARED = "several jobs or series save here, and nothing shows whose log this is"


@dataclass(eq=False)
class Attempt:
    """The tracks that were written at the same time."""

    start: float
    end: float
    tracks: list[Track] = field(default_factory=list)
    own: list[Track] = field(default_factory=list)  # those of the metric

    @cached_property
    def first(self) -> int:
        return min(track.first for track in self.tracks)

    @cached_property
    def last(self) -> int:
        return max(track.last for track in self.tracks)

    @cached_property
    def untouched(self) -> bool:
        """Its files still have the times at which it wrote them."""
        return all(abs(track.log.file.mtime - track.end) <= _CLOCK_LIMIT for track in self.tracks)

    def at(self, step: int) -> Logged | None:
        found = [track.at[step] for track in self.own if step in track.at]
        clash = any(one.clash or not same(one.value, found[0].value) for one in found)
        return found[0]._replace(clash=clash) if found else None


def group(own: Sequence[Track], beside: Sequence[Track]) -> list[Attempt]:
    """Oldest first."""
    attempts: list[Attempt] = []
    for track in sorted({*own, *beside}, key=lambda t: (t.start, t.end, t.log.file.path, t.tag)):
        if not attempts or attempts[-1].start < track.start >= attempts[-1].end:
            attempts.append(Attempt(track.start, track.end))
        attempt = attempts[-1]
        attempt.end = max(attempt.end, track.end)
        attempt.tracks.append(track)
        attempt.own += [track] if track in own else ()
    return attempts


def clock_lag(tracks: Sequence[Track]) -> float | None:
    """How far the storage's clock is behind the job's. None if its times were set back."""
    lag = max([0.0, *(track.end - track.log.file.mtime for track in tracks)])
    return lag if lag <= _CLOCK_LIMIT else None


@dataclass
class Matcher:
    attempts: Sequence[Attempt]
    saves: Saves
    offset: int
    vouched: bool = False  # the user named these logs

    @cached_property
    def _times_are_real(self) -> bool:
        """A copy dates every save after the logs' end. An original lies near its own entry."""
        return any(
            save.time >= attempt.start and abs(save.time - entry.time) < attempt.end - save.time
            for save in self.saves.present
            for attempt in self.attempts
            if save.time is not None and (entry := attempt.at(save.number - self.offset))
        )

    def match(self, save: Saved) -> Logged | str | None:
        """Its entry, or why none is believed, or None if its step has none."""
        step = save.number - self.offset
        reached = [
            a for a in self.attempts if a.at(step) or a.first <= step <= a.last > a.first
        ]  # one that logs a single step, such as a test, did no training
        if not any(attempt.at(step) for attempt in reached):
            return None
        plain = self.vouched and save.alone and not reached[1:]
        writer = None if plain else self._by_time(save)
        writer = writer or self._by_order(save, [a for a in reached if self._may_have(a, save)])
        if isinstance(writer, str):
            return writer
        entry = writer.at(step)
        return REPEATED if entry is None else AT_ONCE if entry.clash else entry

    def _may_have(self, attempt: Attempt, save: Saved) -> bool:
        """A copy makes a save look newer, and never older."""
        trusted = save.recorded or self._times_are_real or attempt.untouched
        return self.vouched or save.time is None or not trusted or attempt.start <= save.time

    def _by_time(self, save: Saved) -> Attempt | str | None:
        """The attempt that was running then. None where times cannot tell."""
        if save.time is None:
            return None
        begun = [attempt for attempt in self.attempts if attempt.start <= save.time]
        real = save.recorded or self._times_are_real
        if not begun:
            return ELSEWHEN if real or self.attempts[0].untouched else None
        attempt = begun[-1]
        if self._is_later_work(save, attempt):
            return ELSEWHEN if save.recorded or attempt.untouched else None
        if real and not save.alone:
            near = (s for s in self._by_number[save.number] if self._is_at_entry(s, attempt))
            return attempt if [*near] == [save] else SHARED
        return attempt if real else None

    @cached_property
    def _by_number(self) -> dict[int, list[Saved]]:
        found: dict[int, list[Saved]] = {}
        for save in self.saves.present:
            found.setdefault(save.number, []).append(save)
        return found

    def _is_at_entry(self, save: Saved, attempt: Attempt) -> bool:
        if save.time is None or not (entry := attempt.at(save.number - self.offset)):
            return False
        between = (attempt.end - attempt.start) / max(track.steps for track in attempt.own)
        return abs(save.time - entry.time) < max(between, _EARLIER_SLACK) / 2

    def _is_later_work(self, save: Saved, attempt: Attempt) -> bool:
        """A job that logged nothing here may have saved under the same name since."""
        if (late := (save.time or 0) - attempt.end) <= 0:
            return False
        numbers = self.saves.numbers
        after = numbers[bisect(numbers, save.number) :][:1]
        if not after or after[0] - self.offset > attempt.last:
            return late > SLACK
        times = (other.time for other in self._by_number.get(after[0], ()) if other.time)
        overtaken = self._times_are_real and any(time < attempt.end for time in times)
        written = max(attempt.end, *(track.log.file.mtime for track in attempt.tracks))
        return overtaken or late > SLACK or (save.time or 0) > written + _EARLIER_SLACK

    def _by_order(self, save: Saved, reached: Sequence[Attempt]) -> Attempt | str:
        step = save.number - self.offset
        if not reached:
            return ELSEWHEN
        if not save.alone:
            return SHARED
        entries = [attempt.at(step) for attempt in reached]
        values = [entry.value for entry in entries if entry]
        if len(values) == len(entries) and all(same(value, values[0]) for value in values):
            return reached[-1]
        return reached[-1] if self._wrote_over(reached[-1], reached[:-1], step) else REPEATED

    def _wrote_over(self, attempt: Attempt, earlier: Sequence[Attempt], step: int) -> bool:
        """It trained on past the step, and the saves along its way are evenly spaced."""
        resumed = all(attempt.first > other.first for other in earlier)
        if step >= attempt.last or not (resumed or all(t.log.own for t in attempt.tracks)):
            return False
        return attempt in self._regular

    @cached_property
    def _regular(self) -> set[Attempt]:
        steps = [number - self.offset for number in self.saves.numbers]
        return {attempt for attempt in self.attempts if _saved_evenly(attempt, steps)}


def _saved_evenly(attempt: Attempt, steps: Sequence[int]) -> bool:
    before = [n for n in steps if n < attempt.first][-1:]
    along = [*before, *(n for n in steps if attempt.first <= n <= attempt.last)]
    gaps = [b - a for a, b in pairwise(along)]
    if gaps[1:] and along[-1] == attempt.last and gaps[-1] < gaps[-2]:
        gaps.pop()  # a job's last save comes when it ends
    return len({*gaps}) == 1 and attempt.last - along[-1] < gaps[0]
