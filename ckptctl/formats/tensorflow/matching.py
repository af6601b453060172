"""The series of a run to its checkpoints, in save order."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median_low

from ckptctl.formats.tensorflow import attempts, clocks, phases
from ckptctl.formats.tensorflow.attempts import Group
from ckptctl.formats.tensorflow.drafts import Item, SeriesDraft
from ckptctl.model import Checkpoint, Moment


def match(
    tracks: Sequence[SeriesDraft], ranks: tuple[int, ...], absent: bool, past: Sequence[Moment]
) -> list[Checkpoint]:
    pace = clocks.pace_of(tracks, past)
    order = {name: n for n, name in enumerate(phases.assign(tracks, pace.apart, past))}
    for track in tracks:
        _bar_unlisted(track)
    if len(tracks) == 1:
        groups = [[item] for item in tracks[0].items]
        for item in tracks[0].items:
            item.at = item.time
    else:
        groups = attempts.group(tracks, pace)
    listed = [groups[n] for n in _merge(tracks, groups, order)]
    abandoned = _abandoned(tracks, listed)
    timeline = _with_unlisted(listed, groups, abandoned, order)
    mixed = _mixed(timeline) if len(tracks) > 1 else {}
    pointers = {track.pointer for track in tracks}
    dated = any(item.time is not None for track in tracks for item in track.items)

    checkpoints = []
    for members in timeline:
        members.sort(key=lambda item: item.save.series)
        first = members[0]
        beyond = any(item.beyond for item in members)
        barred = next((item.barred for item in members if item.barred), None)
        if beyond and not barred and pointers.isdisjoint(members):
            barred = "is not in any state file"
        cut = first.cut_after is not None
        checkpoints.append(
            Checkpoint(
                step=first.step,
                saves=tuple([item.save for item in members]),
                complete=len(members) == len(tracks) and not absent,
                ranks=ranks,
                phase=first.phase,
                time=_time(members) if dated else first.save.mtime,
                estimated=not dated,
                abandoned=cut or id(members) in abandoned or mixed.get(id(members), False),
                cut=cut,
                mixed=id(members) in mixed,
                barred=barred,
                last_resort=beyond,
            )
        )
    return checkpoints


def _time(members: Group) -> float | None:
    if members[0].save.series == 0 and members[0].time is not None:
        return members[0].time
    times = [item.at for item in members if item.at is not None]
    return median_low(times) if times else None


def _bar_unlisted(track: SeriesDraft) -> None:
    unlisted = [item for item in track.items if not item.ordered]
    if not track.has_list or not unlisted:
        return
    listed = [item for item in track.items if item.ordered]
    pointer = track.pointer or listed[-1]
    earlier = {item.phase for item in listed[: listed.index(pointer)]} - {pointer.phase}
    for item in unlisted:
        if item.step is None or pointer.step is None:
            item.barred = "is not in the state file, and has no step in its name"
        elif item.phase in earlier or item.step < pointer.step:
            continue
        elif pointer is listed[-1] and item.phase == pointer.phase:
            item.beyond = True
        else:
            item.barred = "is not in the state file, and is newer than its pointer"


def _rough_place(item: Item) -> float:
    return item.step if item.step is not None else item.time or 0


def _merge(
    tracks: Sequence[SeriesDraft], groups: list[Group], phase_order: dict[str, int]
) -> list[int]:
    """One order that keeps every series' own; where they leave a choice, by phase and step."""
    queues = [list(reversed(order)) for order in attempts.sequences(tracks, groups)]
    if len(queues) == 1:
        return queues[0][::-1]
    waiting = Counter(n for queue in queues for n in queue[:-1])
    done: dict[int, None] = {}
    while queues := [queue for queue in queues if queue]:
        # `attempts.group` gives one step's groups oldest first, so `n` breaks that tie.
        *_, best = min(
            (waiting[n] > 0, phase_order.get(groups[n][0].phase, 0), _rough_place(groups[n][0]), n)
            for n in {queue[-1] for queue in queues}
        )
        done[best] = None
        for queue in queues:
            while queue and queue[-1] in done:
                queue.pop()
                if queue:
                    waiting[queue[-1]] -= 1
    return list(done)


def _abandoned(tracks: Sequence[SeriesDraft], listed: list[Group]) -> set[int]:
    """The ids of the groups at or above a step that some series went back to."""
    rewinds: set[Item] = set()
    for track in tracks:
        previous: dict[tuple[str, str], int] = {}
        for item in track.items:
            # What comes after a pointer that was set back abandons nothing before it.
            if item.ordered and not item.barred and item.step is not None:
                if item.step <= previous.get((item.phase, item.stem), -1):
                    rewinds.add(item)
                previous[item.phase, item.stem] = item.step
    found = set()
    floor: dict[str, int] = {}
    for members in reversed(listed) if rewinds else ():
        phase, step = members[0].phase, members[0].step
        if step is None:
            continue
        if step >= floor.get(phase, step + 1):
            found.add(id(members))
        elif not rewinds.isdisjoint(members):
            floor[phase] = step
    return found


def _with_unlisted(
    listed: list[Group], groups: list[Group], abandoned: set[int], phase_order: dict[str, int]
) -> list[Group]:
    """Slot in by step the groups that no list places."""
    if len(listed) == len(groups):
        return listed
    position = {id(members): float(n) for n, members in enumerate(listed)}
    by_path = {item.save.path: members for members in groups for item in members}
    steps: dict[str, list[tuple[int, float]]] = {}
    for n, members in enumerate(listed):
        if id(members) not in abandoned and members[0].step is not None:
            steps.setdefault(members[0].phase, []).append((members[0].step, n))
    for pairs in steps.values():
        pairs.sort()

    def place(members: Group) -> float:
        first = members[0]
        if id(members) in position:
            return position[id(members)]
        if first.cut_after is not None:
            fork = _fork(members, by_path)
            return (place(fork) if fork else -1.0) + 0.25
        pairs = steps.get(first.phase)
        if first.step is None:
            return -1.0
        if not pairs:
            mine = phase_order.get(first.phase, 0)
            older = [p[-1][1] for name, p in steps.items() if phase_order.get(name, 0) < mine]
            return max(older, default=-1.0) + 0.5
        slot = bisect_right(pairs, (first.step, len(listed)))
        return pairs[slot][1] - 0.5 if slot < len(pairs) else pairs[-1][1] + 0.5

    def key(members: Group) -> tuple[float, bool, int, int, float]:
        first = members[0]
        phase = phase_order.get(first.phase, 0)
        return place(members), first.step is not None, phase, first.step or 0, first.save.mtime or 0

    return sorted(groups, key=key)


def _fork(members: Group, by_path: Mapping[str, Group]) -> Group | None:
    """The save that a cut branch leaves the job at. A later repair may have cut its target too."""
    seen, at = set(), members[0].cut_after or ""
    while at in by_path and at not in seen:
        seen.add(at)
        if (earlier := by_path[at][0].cut_after) is None:
            return by_path[at]
        at = earlier
    return None


def _mixed(timeline: list[Group]) -> dict[int, bool]:
    """The ids of groups whose step other series saved in another attempt: True if superseded."""
    cells: dict[tuple[str, int | None], list[Group]] = {}
    for members in timeline:
        if members[0].cut_after is None and members[0].step is not None:
            cells.setdefault((members[0].phase, members[0].step), []).append(members)
    found = {}
    for cell in cells.values():
        if len(cell) > 1:
            series = [item.save.series for members in cell for item in members]
            if len(series) == len(set(series)):
                found.update({id(members): members is not cell[-1] for members in cell})
    return found
