"""Ranks that saved the same steps at the same moments, so that a few can stand for them all."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import pairwise
from operator import lt

from ckptctl.formats.base import NotAlike, Options, PlainSeries
from ckptctl.formats.naming.steps import read_steps
from ckptctl.formats.tensorflow import clocks, names, reading
from ckptctl.formats.tensorflow.contents import Contents
from ckptctl.formats.tensorflow.drafts import SeriesDraft
from ckptctl.model import Checkpoint, Moment
from ckptctl.storage import Listing, Tree

_LEAST_SAVES = 3  # with fewer, a clock's offset is judged by other evidence
_CLOSE_SECONDS = 30.0  # no lag below this is taken for a wrong clock
_CLOSE_SHARE = 1 / 8  # of the least time between saves: no correction of clocks can part them


def eligible(ranked: Sequence[tuple[int, str]], options: Options) -> Sequence[tuple[int, str]]:
    """None where a rank has two series, or `--world-size` leaves some in doubt."""
    ranks = {rank for rank, _ in ranked}
    beyond = max(ranks, default=0) >= (options.world_size or sys.maxsize)
    return () if beyond or len(ranks) < len(ranked) else ranked


def plain(tree: Tree, rank: int, directory: str, options: Options) -> PlainSeries | None:
    listing = tree.list(directory)
    if listing.dirs or listing.links or listing.archived:
        return None
    parsed = reading.read_state(tree, f"{directory}/{names.STATE}").parsed
    if not parsed or parsed.fault or parsed.cut or not (state := parsed.state):
        return None
    saves, times = state.paths, state.timestamps
    if not _LEAST_SAVES <= len(saves) == len(times) or state.pointer != saves[-1]:
        return None
    if not _rise((0, *times, reading.LAST_TIMESTAMP)) or "\\" in "".join(saves):
        return None

    last = {name: listing.files[name] for name in listing.files if name.startswith(saves[-1])}
    files, _, problem = Contents(Listing(directory, last)).judge(saves[-1])
    suffixes = [file.path.removeprefix(f"{directory}/{saves[-1]}") for file in files]
    if problem or suffixes[0] != ".index":
        return None
    others = {*listing.files}.difference([name + end for name in saves for end in suffixes])
    if len(others) + len(saves) * len(suffixes) != len(listing.files):
        return None
    if names.bundles(others) or any(map(names.is_temporary, others)):
        return None

    if not (steps := _steps(saves, options)) or not _rise(steps):
        return None
    return PlainSeries(directory, rank, saves, steps, times, tuple(suffixes))


def _steps(saves: Sequence[str], options: Options) -> tuple[int, ...] | None:
    """Of names that are one stem and a counter. The ranks that stand in are read name by name."""
    stem = saves[0].rstrip("0123456789")
    try:
        steps = tuple([int(name[len(stem) :]) for name in saves])
    except ValueError:
        return None
    if [f"{stem}{step}" for step in steps] != [*saves]:
        return None
    some = slice(None, None, 1 if options.step_pattern else len(saves) - 1)
    stems, read = zip(*read_steps(saves[some], options.step_pattern), strict=True)
    return steps if len({*stems}) == 1 and read == steps[some] else None


def _rise(values: Sequence[float]) -> bool:
    return all(map(lt, values, values[1:]))


def require_alike(
    twins: Sequence[PlainSeries],
    tracks: Sequence[SeriesDraft],
    checkpoints: Sequence[Checkpoint],
    past: Sequence[Moment],
) -> None:
    """Raise unless matching all the series would have given the checkpoints that these few did."""
    steps = twins[0].steps
    times: dict[int | None, list[float]] = {
        step: [min(own), max(own)]
        for step, own in zip(steps, zip(*(t.timestamps for t in twins), strict=True), strict=True)
    }
    dated: list[set[int | None]] = []
    for track in tracks:
        dated.append({item.step for item in track.items if item.time is not None})
        for item in track.items:
            if item.step is None or (item.time is None and (dated[1:] or item.step in times)):
                raise NotAlike
            times.setdefault(item.step, []).extend(filter(None, [item.time]))
    # The first series gives each checkpoint its time, and the longest is the others' clock.
    if not dated or not all(own.issuperset(steps) for own in (dated[0], max(dated, key=len))):
        raise NotAlike
    if len({c.step for c in checkpoints}) < len(checkpoints):
        raise NotAlike
    if len({c.phase for c in checkpoints}) > 1:
        raise NotAlike

    pace = clocks.pace_of(tracks, past)
    nearest = min(b - a for a, b in pairwise(sorted(step or 0 for step in times)))
    close = min(_CLOSE_SECONDS, _CLOSE_SHARE * min(pace.interval, nearest * (pace.per_step or 0)))
    spreads = [max(own) - min(own) for own in times.values() if own]
    if max(*spreads, *(abs(track.offset) for track in tracks)) >= close:
        raise NotAlike
