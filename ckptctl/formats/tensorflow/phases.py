"""Tell a new phase, where the steps start again under a new name, from a rollback."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from ckptctl.formats.tensorflow.drafts import Item, SeriesDraft
from ckptctl.model import Moment

_COPY_SECONDS = 60.0  # file times closer than this may only show the order of a copy


@dataclass
class _Block:
    """Consecutive saves of the leading series in one phase."""

    name: str
    items: list[Item]

    def __post_init__(self) -> None:
        self.steps = {item.step for item in self.items}
        self.times = [item.time for item in self.items if item.time is not None]


def assign(tracks: Sequence[SeriesDraft], apart: float, past: Sequence[Moment]) -> list[str]:
    """Give every save its phase, and return the phases in order."""
    lead = next((track for track in tracks if track.items), None)
    if lead is None:
        return []
    sequence = [i for i in lead.items if i.ordered] if lead.has_list else _by_step(lead.items)
    known = _name(sequence, past)
    # Unlisted saves under a name that the list has forgotten are older than all of it.
    forgotten = {item.stem for item in lead.items} - known.keys()
    for item in lead.items:
        item.phase = known.get(item.stem, item.stem)
    blocks = [_Block(name, list(items)) for name, items in groupby(sequence, lambda i: i.phase)]
    for track in tracks:
        if track is lead:
            continue
        if len(blocks) == 1:
            for item in track.items:
                item.phase = blocks[0].name
        else:
            _align(track, blocks, apart)
    return list(dict.fromkeys([*sorted(forgotten), *(block.name for block in blocks)]))


def _by_step(items: list[Item]) -> list[Item]:
    """The likeliest order with no list: by step, unless names or times show phases."""
    stems: dict[str, list[Item]] = {}
    for item in sorted(items, key=lambda i: (i.step is not None, i.step or 0, i.save.mtime or 0)):
        stems.setdefault(item.stem, []).append(item)
    groups = [group for group in stems.values() if group[0].step is not None]
    stepless = [item for group in stems.values() if group[0].step is None for item in group]

    def times(group: list[Item]) -> list[float]:
        return [item.save.mtime or 0.0 for item in group]

    groups.sort(key=lambda group: max(times(group)))
    if not all(max(times(a)) + _COPY_SECONDS < min(times(b)) for a, b in pairwise(groups)):
        groups.sort(key=lambda group: group[0].stem)
        base = groups[0][0].stem
        numbered = all(g[0].stem.startswith(base) and g[0].stem[-1:].isdigit() for g in groups[1:])
        if not numbered:  # not ckpt, ckpt-p2, ckpt-p3
            groups = [sorted((i for g in groups for i in g), key=lambda i: i.step or 0)]
    return sorted(stepless, key=lambda i: i.save.mtime or 0) + [i for g in groups for i in g]


def _name(sequence: list[Item], past: Sequence[Moment]) -> dict[str, str]:
    """Each stem's phase. A new name whose steps carry on stays in the same phase."""
    last_seen = {item.stem: position for position, item in enumerate(sequence)}
    members: dict[str, list[str]] = {}
    current: list[str] = []
    previous: Item | None = None
    for position, item in enumerate(sequence):
        if item.stem not in members:
            if previous and previous.step is not None and item.step is not None:
                takes_over = last_seen[previous.stem] < position < last_seen[item.stem]
                # The steps with which this name began may have been pruned.
                since = previous.time or 0
                own = (m.step for m in past if m.phase == item.stem and (m.time or since) >= since)
                first = min([item.step, *own])
                if first < previous.step or (first == previous.step and takes_over):
                    current = []
            current.append(item.stem)
            members[item.stem] = current
        current = members[item.stem]
        if item.step is not None:
            previous = item
    # The newest name is the one that outlasts the trainer's sweep.
    known = {stem: group[-1] for stem, group in members.items()}
    for item in sequence:
        item.phase = known[item.stem]
    return known


def _align(track: SeriesDraft, blocks: list[_Block], apart: float) -> None:
    """Place the saves of a series that may keep its name from phase to phase."""
    for item in track.items:
        item.phase = next((b for b in reversed(blocks) if item.step in b.steps), blocks[-1]).name
    dated = [item for item in track.items if item.time is not None]
    if dated and all(block.times for block in blocks):
        _by_time(dated, blocks, apart)
    else:
        _by_order([item for item in track.items if item.ordered], blocks)


def _by_time(items: list[Item], blocks: list[_Block], apart: float) -> None:
    twins: dict[int | None, list[tuple[float, str]]] = {}
    for block in blocks:
        for twin in block.items:
            if twin.time is not None:
                twins.setdefault(twin.step, []).append((twin.time, block.name))
    deltas = [(i.time or 0) - time for i in items for time, _ in twins.get(i.step, ())]
    offset = 0.0
    if deltas and min(map(abs, deltas)) >= apart:
        sample = deltas[-200:]
        offset = max(sample, key=lambda d: (sum(abs(d - e) < apart for e in sample), -abs(d)))
    for item in items:
        at = (item.time or 0) - offset
        gap, name = min(
            ((abs(at - t), n) for t, n in twins.get(item.step, ())), default=(apart, "")
        )
        if gap >= apart:
            number = max((n for n, b in enumerate(blocks) if b.times[0] - apart <= at), default=0)
            block = blocks[number]
            restarted = (item.step or 0) <= (block.items[-1].step or 0)
            if restarted and at > block.times[-1] + apart and number + 1 < len(blocks):
                number += 1
            name = blocks[number].name
        item.phase = name


def _by_order(items: list[Item], blocks: list[_Block]) -> None:
    """From the end: each time the steps start again, go back to a phase that has that step."""
    number, later = len(blocks), None
    for item in reversed(items):
        if later is None or (item.step or 0) >= (later.step or 0):
            earlier = [n for n in range(number) if item.step in blocks[n].steps]
            number = earlier[-1] if earlier else min(number, len(blocks) - 1)
        item.phase, later = blocks[number].name, item
