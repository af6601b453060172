"""Group the series' saves so that each group is of one step and one attempt."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from statistics import median

from ckptctl import text
from ckptctl.formats.tensorflow import clocks
from ckptctl.formats.tensorflow.clocks import Key, Pace
from ckptctl.formats.tensorflow.drafts import Item, SeriesDraft

Group = list[Item]
Keyed = dict[Key, Item]

_FILE_FLOOR = 30.0  # seconds; a copy alone spreads file times this far


def group(tracks: Sequence[SeriesDraft], pace: Pace) -> list[Group]:
    beats: list[float] = []
    keyed = [_keyed(track, beats, pace.apart) for track in tracks]
    cells: dict[Key, Group] = {}
    for items in keyed:
        for key, item in items.items():
            if key in cells:
                cells[key].append(item)
            else:
                cells[key] = [item]
    _set_clock(tracks, keyed, pace.apart)
    limits = _limits(cells, pace)
    files = _FileTimes(keyed, pace)
    groups = []
    for key, cell in cells.items():
        dated = {item: item.at for item in cell if item.at is not None}
        parts = _split(dated, limits[key])
        if len(dated) < len(cell):
            parts = files.place(parts, [item for item in cell if item.at is None])
        groups += parts
    return _split_by_order(tracks, groups)


def _mark(item: Item, beats: list[float], apart: float) -> Hashable:
    """What stands for the step of a save that has none: its time, else the numbers in its name."""
    if item.time is None:
        name = text.name(item.save.path)
        return tuple(re.findall(r"[0-9]+", re.sub(r"(?i)(rank|worker|task)[-_]?[0-9]+", "", name)))
    slot = bisect_left(beats, item.time - apart / 2)
    if slot == len(beats) or beats[slot] > item.time + apart / 2:
        beats.insert(slot, item.time)
    return ("at", beats[slot])


def _keyed(track: SeriesDraft, beats: list[float], apart: float) -> Keyed:
    """Where one series has a step twice, the save under its usual name is the one matched."""
    marks = [_mark(i, beats, apart) if i.step is None else i.step for i in track.items]
    pairs = list(zip(track.items, marks, strict=True))
    keyed: Keyed = {(i.phase, mark, i.cut_after is None, 0): i for i, mark in pairs}
    if len(keyed) == len(pairs):
        return keyed
    usual = Counter(item.stem for item in track.items)
    seen: Counter[Hashable] = Counter()
    keys = {}
    pairs.reverse()  # among equals, the newest
    for item, mark in sorted(pairs, key=lambda p: (not p[0].ordered, -usual[p[0].stem])):
        base = (item.phase, mark, item.cut_after is None)
        keys[item] = (*base, seen[base])
        seen[base] += 1
    return {keys[item]: item for item in track.items}


def _set_clock(tracks: Sequence[SeriesDraft], keyed: Sequence[Keyed], apart: float) -> None:
    times = [{k: i.time for k, i in items.items() if i.time is not None} for items in keyed]
    best = max(range(len(tracks)), key=lambda n: len(times[n]))
    by_store = [_lead_over_store(track) for track in tracks]
    found = []
    for n, track in enumerate(tracks):
        known = clocks.Evidence(
            lone_is_offset=_lone_is_offset(track, keyed[n], tracks[best], keyed[best], apart),
            files_agree=partial(_files_agree, keyed[n], keyed[best], apart),
        )
        if track.origin and (theirs := tracks[best].origin):
            expected, mine, other = track.origin - theirs, by_store[n], by_store[best]
            confirmed = (
                mine is not None and other is not None and abs(mine - other - expected) < apart / 10
            )
            known = known._replace(expected=expected, confirmed=confirmed)
        found.append(clocks.offsets(times[n], times[best], apart, known))
    # The first series' clock is the run's, so that it stays the same from scan to scan.
    base = next((found[n][0] for n in range(len(tracks)) if times[n]), 0.0)
    for track, items, own, (usual, special) in zip(tracks, keyed, times, found, strict=True):
        track.offset = usual - base if own else 0.0
        lead = usual
        for key, time in own.items():
            if special and key in times[best]:
                lead = special.get(key, usual)
            items[key].at = time - lead + base


def _files_agree(a: Keyed, b: Keyed, apart: float, keys: Sequence[Key]) -> bool:
    """Whether the store's own clock saw these saves made together, an interval at a time."""
    times = [(a[key].save.mtime or 0, b[key].save.mtime or 0) for key in keys]
    spaced = all(y - x > apart / 2 for (x, _), (y, _) in pairwise(times))
    return spaced and all(abs(x - y) < apart / 2 for x, y in times)


def _lead_over_store(track: SeriesDraft) -> float | None:
    """A timestamp is taken just after the files are written, so the two differ by the clocks."""
    dated = (i for i in reversed(track.items) if i.ordered and i.time and i.save.files)
    leads = [(item.time or 0) - (item.save.mtime or 0) for item in islice(dated, 3)]
    return median(leads) if leads else None


def _lone_is_offset(a: SeriesDraft, of_a: Keyed, b: SeriesDraft, of_b: Keyed, apart: float) -> bool:
    """Whether two series that share a single step, far apart in time, differ by a clock."""
    common = of_a.keys() & of_b.keys()
    if len(common) != 1:
        return False
    (key,) = common
    x, y = of_a[key], of_b[key]
    if x.time is None or y.time is None:
        return False
    if abs((x.save.mtime or 0) - (y.save.mtime or 0)) >= apart:
        return False
    if a.origin and b.origin and abs(a.origin - b.origin - (x.time - y.time)) < apart:
        return True  # the managers were made at the same moment, by clocks that far apart
    # A job that went on past this step had every series save it first.
    return any(
        t.pointer is not None and (t.pointer.step or 0) > (x.step or 0) and len(t.items) > 1
        for t in (a, b)
    ) and all(s <= t for track in (a, b) for s, t in pairwise(i.step or 0 for i in track.items))


def _limits(cells: Mapping[Key, Group], pace: Pace) -> dict[Key, float]:
    """A step just after an off-cadence save takes less than an interval to reach again."""
    limits = dict.fromkeys(cells, pace.apart)
    if pace.per_step is None:
        return limits
    steps = sorted({(c[0].phase, c[0].step) for c in cells.values() if c[0].step is not None})
    short = {
        b: seconds
        for a, b in pairwise(steps)
        if a[0] == b[0]
        and (seconds := (b[1] - a[1]) * pace.per_step) < clocks.SHARE * pace.interval
    }
    if short:
        dated = ([i.at for i in cell if i.at is not None] for cell in cells.values())
        spreads = sorted(max(times) - min(times) for times in dated if len(times) > 1) or [0.0]
        jitter = spreads[(len(spreads) - 1) // 4]  # the wider ones may be other attempts
        for key, cell in cells.items():
            if (need := short.get((cell[0].phase, cell[0].step or 0))) is not None:
                limits[key] = min(pace.apart, max(clocks.FLOOR, clocks.SHARE * need, 4 * jitter))
    return limits


def _split(times: Mapping[Item, float], apart: float) -> list[Group]:
    """Oldest first. Slow writers trail one another; only a silence separates attempts."""
    if not times:
        return []
    if max(times.values()) - min(times.values()) < apart:
        return [list(times)]
    order = sorted(times, key=times.__getitem__)
    parts = [[order[0]]]
    for earlier, later in pairwise(order):
        if times[later] - times[earlier] >= apart:
            parts.append([])
        parts[-1].append(later)
    return parts


class _FileTimes:
    """For saves with no timestamp. File times can veto a match, where they look genuine."""

    def __init__(self, keyed: Sequence[Keyed], pace: Pace) -> None:
        self._keyed, self._pace = keyed, pace
        self._at: dict[Item, float] | None = None
        self._apart = 0.0

    def _measure(self) -> dict[Item, float]:
        times = [
            {key: t for key, item in items.items() if (t := item.save.mtime) is not None}
            for items in self._keyed
        ]
        pace = self._pace
        if pace.per_step is None:
            pace = clocks.pace(
                [
                    sorted(((items[k].step, t) for k, t in own.items()), key=lambda pair: pair[1])
                    for items, own in zip(self._keyed, times, strict=True)
                ]
            )
        self._apart = apart = max(_FILE_FLOOR, pace.apart)
        reference = max(times, key=len)
        at = {}
        for items, own in zip(self._keyed, times, strict=True):
            usual, special = clocks.offsets(own, reference, apart, clocks.Evidence())
            moved = {key: time - special.get(key, usual) for key, time in own.items()}
            agree = [
                abs(t - reference[key]) < apart for key, t in moved.items() if key in reference
            ]
            if len(agree) < 3 or 2 * sum(agree) >= len(agree):  # else a copy has scrambled them
                at.update({items[key]: time for key, time in moved.items()})
        return at

    def place(self, parts: list[Group], undated: Group) -> list[Group]:
        if self._at is None:
            self._at = self._measure()
        at = self._at
        dated = list(parts)
        for cluster in _split({i: at[i] for i in undated if i in at}, self._apart):
            gaps = [
                min((abs(at[a] - at[b]) for a in part if a in at for b in cluster[:1]), default=0.0)
                for part in dated
            ]
            if gaps and min(gaps) < self._apart:
                dated[gaps.index(min(gaps))] += cluster
            else:
                parts.append(cluster)
        parts = parts or [[]]
        parts[-1] += [item for item in undated if item not in at]
        return parts


def sequences(
    tracks: Sequence[SeriesDraft], groups: Sequence[Group]
) -> dict[tuple[int, ...], set[int]]:
    """Each distinct order in which series list the groups, with the series that list it so."""
    number = {item: n for n, members in enumerate(groups) for item in members}
    found: dict[tuple[int, ...], set[int]] = {}
    for track in tracks:
        order = tuple([number[item] for item in track.items if item.ordered])
        if order:
            found.setdefault(order, set()).add(track.items[0].save.series)
    return found


def _split_by_order(tracks: Sequence[SeriesDraft], groups: list[Group]) -> list[Group]:
    """One series saved 2500 after 4000, and another before the same 4000: two attempts."""
    orders = sequences(tracks, groups)
    stale: dict[int, set[int]] = {}
    places = {order: {n: place for place, n in enumerate(order)} for order in orders}
    for order in orders if len(orders) > 1 else ():
        above: dict[str, list[int]] = {}
        ceiling: dict[str, int] = {}
        for n in order:
            phase, step = groups[n][0].phase, groups[n][0].step or 0
            if step < ceiling.get(phase, step):
                higher = [m for m in above[phase] if (groups[m][0].step or 0) > step]
                for other, place in places.items():
                    if n in place and any(place.get(m, -1) > place[n] for m in higher):
                        stale.setdefault(n, set()).update(orders[other])
            ceiling[phase] = max(step, ceiling.get(phase, step))
            above.setdefault(phase, []).append(n)
    result = []
    for n, members in enumerate(groups):
        if n in stale:
            result.append([item for item in members if item.save.series in stale[n]])
            members = [item for item in members if item.save.series not in stale[n]]
        result.append(members)
    return [members for members in result if members]
