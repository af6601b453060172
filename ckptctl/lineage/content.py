"""What it means that two runs hold the same checkpoint.

Equal content proves a relation, and seldom its direction.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ckptctl import text

_SAME_TIME = 0.01


class Seen(NamedTuple):
    """One save, now or as the index remembers it."""

    path: str
    phase: str
    step: int | None
    rank: int | None
    timestamp: float | None
    status: str
    fingerprint: str | None


class RunFingerprints:
    """A run's weights, oldest first: ranks beside a shared series hold only their iterators."""

    def __init__(self, path: str, order: float, saves: Iterable[Seen]) -> None:
        self.path = path
        self.order = order  # lower for a run that was indexed earlier
        self.saves = list(saves)

    @cached_property
    def line(self) -> list[Seen]:
        line = [save for save in self.saves if save.rank is None] or _across_ranks(self.saves)
        if all(save.timestamp is not None for save in line):
            return sorted(line, key=lambda save: (save.timestamp, save.step or 0))
        return sorted(line, key=lambda save: (save.phase, save.step or 0, save.path))

    @cached_property
    def at(self) -> dict[str, int]:
        """The first position of each content."""
        pairs = reversed(list(enumerate(self.line)))
        return {save.fingerprint: n for n, save in pairs if save.fingerprint}

    @cached_property
    def everything(self) -> frozenset[tuple[str | None, int | None]]:
        return frozenset((save.fingerprint, save.step) for save in self.line)


def _across_ranks(saves: Sequence[Seen]) -> list[Seen]:
    """With no shared series, a checkpoint is the same only if every rank's save is."""
    if len({save.rank for save in saves}) == 1:
        return list(saves)
    steps: dict[tuple[str, int | None], list[Seen]] = {}
    for save in sorted(saves, key=lambda save: save.rank or 0):
        steps.setdefault((save.phase, save.step), []).append(save)
    found = []
    for own in steps.values():
        prints = {save.fingerprint or "" for save in own}
        found.append(
            own[0]._replace(fingerprint=None if "" in prints else "+".join(sorted(prints)))
        )
    return found


class ContentMatch(NamedTuple):
    parent: RunFingerprints
    child: RunFingerprints
    theirs: Seen  # the parent's save of the last checkpoint that both hold
    ours: Seen  # the child's
    note: str
    guess: bool
    toss_up: bool  # as likely the other way round
    bare: bool  # the child has nothing of its own


def _shared(a: RunFingerprints, b: RunFingerprints) -> list[str]:
    def untrained(key: str) -> bool:
        # One seed gives a whole sweep the same first save. Counters of saves begin at 1.
        steps = {a.line[a.at[key]].step, b.line[b.at[key]].step}
        return steps == {0} or (steps <= {0, 1} and a.at[key] == b.at[key] == 0)

    return sorted(
        (key for key in a.at.keys() & b.at.keys() if not untrained(key)),
        key=lambda key: (a.at[key] + b.at[key], key),
    )


def _lead(a: Seen, b: Seen) -> float:
    """Seconds by which `a` was saved before `b`; 0 if not known."""
    if a.timestamp is None or b.timestamp is None or abs(a.timestamp - b.timestamp) < _SAME_TIME:
        return 0.0
    return b.timestamp - a.timestamp


def _claim(a: RunFingerprints, b: RunFingerprints, shared: Sequence[str]) -> tuple[bool, ...]:
    """What speaks for `a` as the parent, strongest first. The last two are mere tie-breaks."""
    first = shared[0]
    ours, theirs = a.line[a.at[first]], b.line[b.at[first]]
    after = [h.line[h.at[shared[-1]] + 1 :][:1] for h in (a, b)]
    return (
        theirs.step == 0 and bool(ours.step),
        len(b.at) == len(shared) < len(a.at),
        b.at[first] == 0 < a.at[first],
        _lead(ours, theirs) > 0,
        all(after) and _lead(after[0][0], after[1][0]) > 0,
        (a.order, a.path) < (b.order, b.path),
    )


def relate(a: RunFingerprints, b: RunFingerprints) -> ContentMatch | None:
    shared = _shared(a, b)
    if not shared:
        return None
    pairs = [(a.line[a.at[key]], b.line[b.at[key]]) for key in shared]
    # From their first saves on, each wrote them at its own time: one seed, trained twice.
    if a.at[shared[0]] == b.at[shared[0]] and sum(bool(_lead(*pair)) for pair in pairs) > 1:
        return None
    parent, child = (a, b) if _claim(a, b, shared) > _claim(b, a, shared) else (b, a)
    renumbered, superset, earlier, dated, *_ = _claim(parent, child, shared)
    keys = set(shared)
    last = next(save.fingerprint for save in reversed(parent.line) if save.fingerprint in keys)
    # Frozen weights repeat within a run: take the newest, at the child's step if there is one.
    ours = next(save for save in reversed(child.line) if save.fingerprint == last)
    equal = [save for save in reversed(parent.line) if save.fingerprint == last]
    theirs = next((save for save in equal if save.step == ours.step), equal[0])
    bare = len(child.at) == len(shared)
    if len(shared) == 1:
        note = f"the same checkpoint as the child's {text.name(ours.path)}"
    elif bare:
        note = f"a copy of {text.count(len(shared), 'checkpoint')}, with none of its own"
    else:
        note = f"the last of {text.count(len(shared), 'checkpoint')} that both hold"
    proven = renumbered or (earlier and dated)
    toss_up = not (renumbered or superset or earlier or dated)
    return ContentMatch(parent, child, theirs, ours, note, not proven, toss_up, bare)


def relatives(run: RunFingerprints, others: Sequence[RunFingerprints]) -> list[ContentMatch]:
    """Two runs that both start from a third one's checkpoint are siblings, and get no edge."""
    # Many whole copies hang from the first that was indexed, not each from every other.
    twins = [other for other in others if other.everything == run.everything]
    first = min([run, *twins], key=lambda holder: (holder.order, holder.path))
    if first is not run:
        others = [o for o in others if o is first or o.everything != run.everything]
    trained = {key for holder in (run, *others) for key, n in holder.at.items() if n}

    def siblings(kin: ContentMatch) -> bool:
        key = kin.theirs.fingerprint
        return key == kin.parent.line[0].fingerprint and key in trained

    return [kin for other in others if (kin := relate(run, other)) and not siblings(kin)]
