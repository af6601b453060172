"""A run's log files of one kind, read once, and the scores that each of their metrics gives."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from ckptctl import text
from ckptctl.formats import registry
from ckptctl.metrics import attempts, axes, names, tables, tracks
from ckptctl.metrics.attempts import Matcher
from ckptctl.metrics.axes import Mismatch, Saved, Saves
from ckptctl.metrics.events import TAG_LIMIT, EventReader
from ckptctl.metrics.places import LogFile, is_numbered
from ckptctl.metrics.tracks import POINTS, Logged, Track
from ckptctl.model import Checkpoint, Moment, Run
from ckptctl.scores import Curve, Scores
from ckptctl.storage import Storage

_MOST_CURVES = 50
_ONE_OFF = (
    "Each value may belong to a neighbouring save: nothing shows whether the log and the names "
    "count from the same number. So keep-best keeps the best of each reading. "
    "A CSV given to --metrics settles it."
)


class Logs:
    def __init__(
        self,
        storage: Storage,
        run: Run,
        files: Sequence[LogFile],
        past: Sequence[Moment],
        timed: bool = True,
        vouched: bool = False,
    ) -> None:
        """`timed`: they are event files, and not tables. `vouched`: the user named them."""
        self._storage, self._run, self._timed, self._vouched = storage, run, timed, vouched
        self._files = sorted(files, key=lambda log: text.natural(log.file.path))
        self._logging = registry.get(run.format).logging
        numbered = ((c, self._number(c)) for c in run.checkpoints)
        self._numbered = [(c, number) for c, number in numbered if number is not None]
        # With several optimizers, each logged step is several of the saves' own.
        paces = (round(c.step / n) for c, n in self._numbered[::-1] if c.step and c.log_step and n)
        self._pace = max(1, next(paces, 1))
        gone = (moment.step // self._pace for moment in past if self._numbered)
        self._numbers = sorted({*(number for _, number in self._numbered), *gone})
        self._tracks: list[Track] | None = None
        self.notes: list[str] = []

    def _number(self, checkpoint: Checkpoint) -> int | None:
        if checkpoint.log_step is None:
            return self._logging.number(checkpoint)
        axis = self._logging.axis(self._run, "", "")
        return checkpoint.log_step + ((axis and axis.offset) or 0)

    @property
    def directory(self) -> str:
        """The deepest one that holds them all."""
        paths = [log.file.path for log in self._files]
        above = text.ancestry(paths[0])
        return next((top for top in above if all(p.startswith(f"{top}/") for p in paths)), "/")

    def tracks(self, name: str) -> list[Track]:
        """With the values of whatever `name` may mean."""

        def asked(tag: str) -> bool:
            return names.may_mean(name, tag)

        if self._tracks is None or any(not t.detailed and asked(t.tag) for t in self._tracks):
            self.notes = []
            self._tracks = [t for n in range(len(self._files)) for t in self._read(n, asked)]
        return self._tracks

    def _read(self, order: int, asked: Callable[[str], bool]) -> list[Track]:
        log, steps = self._files[order], {n - o for n in self._numbers for o in axes.OFFSETS}
        if not self._timed:
            scalars = tables.scalars(self._storage, log.file, order)
            return tracks.summarize(log, scalars, steps, asked)
        reader, path = EventReader(self._storage, log.file), text.printable(log.file.path)
        found = tracks.summarize(log, reader, steps, asked)
        if reader.damaged:
            places = text.count(reader.damaged, "place")
            self.notes.append(f"{path} is corrupt in {places}. What was logged there is lost.")
        if reader.too_many_tags:
            self.notes.append(f"{path} has overlong tags, or over {TAG_LIMIT:,}: some are unread.")
        # TensorFlow rounds the time of a file's opening down, to before the last one's end.
        opened, first = reader.started or 0.0, found[0].start if found else 0.0
        for track in (track for track in found if track.start == first):
            track.start = min(first, opened + opened.is_integer())
        return found

    @cached_property
    def _saves(self) -> Saves:
        lag = attempts.clock_lag(self._tracks or ())
        claims = Counter(number for c, number in self._numbered if not (c.repeats or c.gone))
        writers = {(c.phase, c.saves[0].job) for c, _ in self._numbered if is_numbered(c)}
        contested = not self._vouched and any(log.contested for log in self._files)
        present = []
        for c, number in self._numbered:
            recorded = c.time is not None and not c.estimated
            time = c.time if recorded else None if c.time is None or lag is None else c.time + lag
            alone = claims[number] <= 1 and len(writers) <= 1 and not contested
            time = time if self._timed else None
            present.append(Saved(c.saves[0].path, number, time, recorded, alone))
        by_epoch = any(re.search(r"(?i)ep|(?<![a-z])e\d", text.name(s.path)) for s in present[-1:])
        by_step = any("step" in text.name(save.path).lower() for save in present[-1:])
        return Saves(present, self._numbers, by_epoch and not by_step)

    def counts_saves(self, track: Track) -> bool:
        return self._logging.axis(self._run, track.log.folder, track.tag) is not None

    def _matchers(self, own: Sequence[Track], every: Sequence[Track]) -> list[Matcher]:
        """One for each reading of the steps, the likeliest first. Raises Mismatch."""
        kinds = {(track.log.folder, track.tag): None for track in every}
        by_tag = {kind: self._logging.axis(self._run, *kind) for kind in kinds}
        if (axis := by_tag[own[0].log.folder, own[0].tag]) is None:
            raise Mismatch("is logged by batches or samples, which the saves' numbers do not count")
        offsets = axes.offsets(axis, own, every, self._saves)
        beside = [track for track in every if by_tag[track.log.folder, track.tag] == axis]
        beside = beside if axis.sure else axes.companions(own, beside)
        grouped = attempts.group(own, beside)
        return [Matcher(grouped, self._saves, offset, self._vouched) for offset in offsets]

    def scores(self, own: Sequence[Track], every: Sequence[Track]) -> Scores:
        """`own`: the tracks of one metric, among `every`. Raises Mismatch."""
        matchers = self._matchers(own, every)
        found, *rivals = (self._scores(matcher, own, every) for matcher in matchers)
        notes = [*self.notes, *([_ONE_OFF] if rivals else ())]
        curves = self._curves(matchers[0])
        return replace(found, notes=notes, curves=curves, rivals={"the log is one off": rivals})

    def _scores(self, matcher: Matcher, own: Sequence[Track], every: Sequence[Track]) -> Scores:
        tag = own[0].tag
        deaths = [(t.nan_since, t.end) for t in every if t.nan_since and _shows_divergence(t)]
        deaths = [
            (since, next((a.end for a in matcher.attempts if a.start <= since <= a.end), end))
            for since, end in deaths
        ]
        values, doubts = {}, {}
        for save in self._saves.present:
            found = matcher.match(save)
            if isinstance(found, Logged):
                dead = any(since <= found.time <= end for since, end in deaths)
                values[save.path] = math.nan if dead else self._logging.value(tag, found.value)
            elif found:
                doubts[save.path] = found
        return Scores(own[0].name, self._source(own), values, doubts)

    def _curves(self, matcher: Matcher) -> list[Curve]:
        longest = [_longest(a.own) for a in matcher.attempts if a.own][-_MOST_CURVES:]
        most = POINTS * 2 // max(2, len(longest))
        return [
            tuple(
                ((step + matcher.offset) * self._pace, self._logging.value(track.tag, value))
                for step, _, value in tracks.thinned(track.points, most)
            )
            for track in longest
        ]

    def _source(self, own: Sequence[Track]) -> str:
        paths = [*dict.fromkeys(track.log.file.path for track in own)]
        if not self._timed:
            return text.some([_from(self._run.path, path) for path in paths], 2)
        folders = [*dict.fromkeys(_from(self._run.path, path.rpartition("/")[0]) for path in paths)]
        where = {".": "in the run", "..": "beside the run"}.get(", ".join(folders))
        return f"{text.count(len(paths), 'event file')} {where or f'in {text.some(folders, 2)}'}"


def _longest(own: Sequence[Track]) -> Track:
    return max(own, key=lambda track: track.steps)


def _shows_divergence(track: Track) -> bool:
    """A validation loss may be NaN for a fault in its data."""
    of_training = "val" not in track.key and "test" not in track.key
    return of_training and (names.is_loss(track.key) or {"grad", "norm"} <= {*track.key})


def _from(run: str, path: str) -> str:
    """As it is reached from the run, if that is near."""
    for up in range(3):
        above = run.rsplit("/", up)[0]
        if f"{path}/".startswith(f"{above}/"):
            steps = [*[".."] * up, path[len(above) + 1 :]]
            return text.printable("/".join(filter(None, steps)) or ".")
    return text.printable(path)
