"""A metric's values by its name: from the trainer's record, its logs, or the saves' names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import InputError
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.metrics import names, places
from ckptctl.metrics.axes import Mismatch
from ckptctl.metrics.events import is_event_file
from ckptctl.metrics.logs import Logs
from ckptctl.metrics.places import LogFile
from ckptctl.metrics.tracks import Track, thinned
from ckptctl.model import Moment, Run
from ckptctl.scores import Scores
from ckptctl.storage import Tree

_LOSSES = ("val_loss", "train_loss", "loss", "total_loss")
_LAGS = "the trainer saves before it validates, and records the value from the time before"


class _Metric(NamedTuple):
    name: str
    source: object
    spellings: Sequence[str]  # that name it, if no metric has exactly such a name
    keys: Sequence[names.Key]
    scores: Callable[[], Scores]
    usable: bool = True  # its steps may be those of the saves


class RunLogs:
    """Nothing is read until it is needed. `past`: the saves that were pruned."""

    def __init__(self, tree: Tree, run: Run, options: Options, past: Sequence[Moment] = ()) -> None:
        self._tree, self._run, self._options, self._past = tree, run, options, past
        self._logging = registry.get(run.format).logging
        self._given: Logs | None = None
        self._where = run.path

    def use(self, tree: Tree, path: str) -> None:
        """Go by this event file alone, or by the logs in this directory."""
        timed, files = True, list[LogFile]()
        under = partial(places.under, tree, path, self._run, self._options)
        if file := tree.storage.stat(path):
            files = [LogFile(file, "", own=True)]
        elif not (files := [*under(is_event_file).files]) and (name := self._logging.table):
            timed, files = False, [*under(name.__eq__).files]
        if not files:
            raise InputError(f"{path} holds no event files. Give --metrics those, or a CSV.")
        self._given = Logs(tree.storage, self._run, files, self._past, timed, vouched=True)
        self._where = path

    @cached_property
    def _located(self) -> places.Located:
        return places.find(self._tree, self._run, self._options)

    @cached_property
    def _events(self) -> Logs:
        return self._given or Logs(self._tree.storage, self._run, self._located.files, self._past)

    @cached_property
    def _tables(self) -> Logs:
        name, files = self._logging.table, list[LogFile]()
        if name:
            files += places.find(self._tree, self._run, self._options, name.__eq__).files
        return Logs(self._tree.storage, self._run, files, self._past, timed=False)

    def _recorded(self, wanted: str) -> list[_Metric]:
        rows = {c.saves[0].path: c.metrics for c in self._run.checkpoints}
        dead = self._logging.after_divergence(self._run)
        return self._of_saves(rows, self._logging.record, dead, self._logging.rough, wanted)

    def _in_names(self) -> list[_Metric]:
        rows = {c.saves[0].path: self._logging.in_name(c) for c in self._run.checkpoints}
        return self._of_saves(rows, "the saves' names", (), rounded=True)

    def _of_saves(
        self,
        rows: Mapping[str, Mapping[str, float]],
        source: str,
        dead: Sequence[str],
        rounded: bool,
        literal: str | None = None,
    ) -> list[_Metric]:
        def scores(name: str) -> Scores:
            tag = self._logging.tag(name)
            values = {
                p: self._logging.value(tag, row[name]) for p, row in rows.items() if name in row
            }
            values |= {path: math.nan for path in dead if path in values}
            found = Scores(name, source, values, rounded=rounded, literal=name == literal)
            if "val" in names.key(name) and self._logging.lags(self._tree, self._run, name):
                # Policies have gone by this record, so the logs may only add to what it keeps.
                rivals = {f"{source} is right": [found]} if found.literal else {}
                return Scores(name, source, {}, dict.fromkeys(values, _LAGS), rivals=rivals)
            return found

        tags = {name: self._logging.tag(name) for row in rows.values() for name in row}
        return [
            _Metric(name, source, [tag], [names.key(name), names.key(tag)], partial(scores, name))
            for name, tag in tags.items()
        ]

    def _logged(self, source: Logs, wanted: str) -> list[_Metric]:
        every = source.tracks(wanted)
        # A directory in front of the tag chooses among attempts or ranks: `rank0/loss`.
        chosen = {
            track.log.folder
            for track in every
            if wanted not in (track.tag, track.name)
            and wanted.endswith(f"/{track.tag}")
            and f"/{track.log.folder}/{track.tag}".endswith(f"/{wanted}")
        }
        every = [track for track in every if track.log.folder in chosen] or every
        by_name: dict[str, list[Track]] = {}
        for track in every:
            by_name.setdefault(track.name, []).append(track)
        return [
            _Metric(
                name,
                source,
                [own[0].tag, *([wanted] if chosen and wanted.endswith(f"/{own[0].tag}") else ())],
                [own[0].key],
                partial(self._from_logs, source, own, every),
                not names.may_mean(wanted, own[0].tag) or source.counts_saves(own[0]),
            )
            for name, own in by_name.items()
        ]

    def _from_logs(self, source: Logs, own: Sequence[Track], every: Sequence[Track]) -> Scores:
        try:
            return source.scores(own, every)
        except Mismatch as why:
            raise InputError(
                f"{self._where}: {own[0].name!r} {why}. Choose another metric with --by, or give "
                "--metrics a CSV with a value for each save's number."
            ) from None

    def _sources(self, wanted: str) -> Iterator[list[_Metric]]:
        if not self._given:
            yield self._recorded(wanted)
        yield self._logged(self._events, wanted)
        if not self._given:
            yield self._logged(self._tables, wanted)
            yield self._in_names()

    def _choices(self, wanted: str) -> Iterator[list[_Metric]]:
        """What the name may mean: in the first source that spells it so, and then more loosely."""
        seen, key = [], names.key(wanted)
        for source in self._sources(wanted):
            seen.append(source)
            exact = [metric for metric in source if metric.name == wanted]
            yield exact or [metric for metric in source if wanted in metric.spellings]
        yield from ([metric for metric in source if key in metric.keys] for source in seen)
        # `loss` means `val_loss` only where there is no other.
        loose = [[m for m in s if key in map(names.without_split, m.keys)] for s in seen]
        kinds = {metric.keys[-1]: metric for own in loose[::-1] for metric in own}
        yield from [[*kinds.values()]] if len(kinds) > 1 else loose

    def _meant(self, name: str) -> Iterator[_Metric]:
        """The metric that the name means, and then the same one from each other source."""
        choices = next(filter(None, self._choices(name)), None)
        if not choices:
            raise self._unknown(name)
        first, *others = [metric for metric in choices if metric.usable] or choices
        if others:
            raise InputError(
                f"In {self._where}, {name!r} may mean {_listed(name, [first, *others], ' or ')}. "
                "Give one of those to --by."
            )
        yield first
        for source in self._sources(name):
            alike = [metric for metric in source if metric.keys[-1] == first.keys[-1]]
            yield from alike if len(alike) == 1 and alike[0].source != first.source else ()

    def scores(self, name: str, curves: bool = False) -> Scores:
        """Raises InputError unless the name means one metric. `curves`: read the logs for them."""
        tried: list[Scores | InputError] = []
        for metric in self._meant(name):
            try:
                found = metric.scores()
            except InputError as error:
                tried.append(error)
                continue
            if found.values:
                if tried and isinstance(tried[0], Scores):
                    found = replace(found, rivals={**found.rivals, **tried[0].rivals})
                break
            tried.append(found)
        else:
            if isinstance(first := tried[0], InputError):
                raise first
            found = first
        return self._with_curves(found) if curves and not found.curves else found

    def beyond(self, found: Scores) -> str | None:
        """A directory whose logs score saves that the trainer's record does not."""
        lacking = {c.saves[0].path for c in self._run.checkpoints if not c.gone} - {*found.values}
        if found.source != self._logging.record or self._logging.records_all or not lacking:
            return None
        for source in (self._events, self._tables):
            for metric in (m for m in self._logged(source, found.name) if m.name == found.name):
                with suppress(InputError):
                    if not lacking.isdisjoint(metric.scores().values):
                        return source.directory
        return None

    def _with_curves(self, found: Scores) -> Scores:
        tag = self._logging.tag(found.name)
        for source in (self._events, self._tables):
            for metric in (m for m in self._logged(source, tag) if m.name == tag):
                with suppress(InputError):
                    return replace(found, curves=metric.scores().curves)
        steps = ((c.step, found.of(c)) for c in self._run.checkpoints if not c.abandoned)
        recorded = self._logging.curve(self._tree, self._run, found.name) or steps
        curve = [(step, 0.0, v) for step, v in recorded if step is not None and v is not None]
        return replace(found, curves=[[(s, v) for s, _, v in thinned(sorted(curve))]])

    def _unknown(self, name: str) -> InputError:
        known = [metric for source in self._sources(name) for metric in source]
        has = f"; it records {_listed(name, known, ' and ')}" if known else ""
        advice = "Correct --by." if self._given else "Correct --by, or add --metrics."
        if not self._given and (shared := self._located.shared):
            advice = (
                f"Any logs in {text.printable(shared)} may be another run's. If they are this "
                "run's, name them with --metrics. Otherwise correct --by."
            )
        said = f"{self._where} records no metric {name!r}{has}."
        return InputError(" ".join([said, *self._events.notes, advice]))

    def loss(self) -> Scores | None:
        """A validation loss, or else a training loss, with its curves."""
        for name in _LOSSES:
            with suppress(InputError):
                if (found := self.scores(name, curves=True)).values or found.curves:
                    return found
        return None


def _listed(wanted: str, metrics: Sequence[_Metric], last: str) -> str:
    listed = names.nearest_first(wanted, (metric.name for metric in metrics))
    shown = [text.printable(name[:80]) for name in listed]
    return (
        text.some(shown, 12)
        if shown[13:] or not shown[1:]
        else last.join([", ".join(shown[:-1]), shown[-1]])
    )
