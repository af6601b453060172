"""What it means that two runs hold the same checkpoint.

Equal content proves a relation, and seldom its direction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ckptctl import text

_SAME_TIME = 0.01


class SaveContent(NamedTuple):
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

    def __init__(self, path: str, order: float, saves: Iterable[SaveContent]) -> None:
        self.path = path
        self.order = order  # lower for a run that was indexed earlier
        self.saves = list(saves)

    @cached_property
    def checkpoints(self) -> list[SaveContent]:
        line = [save for save in self.saves if save.rank is None] or _across_ranks(self.saves)
        if all(save.timestamp is not None for save in line):
            return sorted(line, key=lambda save: (save.timestamp, save.step or 0))
        return sorted(line, key=lambda save: (save.phase, save.step or 0, save.path))

    @cached_property
    def positions(self) -> dict[str, int]:
        """The first position of each content."""
        pairs = reversed(list(enumerate(self.checkpoints)))
        return {save.fingerprint: n for n, save in pairs if save.fingerprint}

    @cached_property
    def contents(self) -> frozenset[tuple[str | None, int | None]]:
        return frozenset((save.fingerprint, save.step) for save in self.checkpoints)


def _across_ranks(saves: Sequence[SaveContent]) -> list[SaveContent]:
    """With no shared series, a checkpoint is the same only if every rank's save is."""
    if len({save.rank for save in saves}) == 1:
        return list(saves)
    steps: dict[tuple[str, int | None], list[SaveContent]] = {}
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
    parent_save: SaveContent  # of the last checkpoint that both hold
    child_save: SaveContent
    note: str
    guess: bool
    either_way: bool  # as likely the other way round
    copy_only: bool  # the child has nothing of its own


def _shared(a: RunFingerprints, b: RunFingerprints) -> list[str]:
    def untrained(key: str) -> bool:
        # One seed gives a whole sweep the same first save. Counters of saves begin at 1.
        steps = {a.checkpoints[a.positions[key]].step, b.checkpoints[b.positions[key]].step}
        return steps == {0} or (steps <= {0, 1} and a.positions[key] == b.positions[key] == 0)

    return sorted(
        (key for key in a.positions.keys() & b.positions.keys() if not untrained(key)),
        key=lambda key: (a.positions[key] + b.positions[key], key),
    )


def _seconds_before(a: SaveContent, b: SaveContent) -> float:
    """Seconds by which `a` was saved before `b`; 0 if not known."""
    if a.timestamp is None or b.timestamp is None or abs(a.timestamp - b.timestamp) < _SAME_TIME:
        return 0.0
    return b.timestamp - a.timestamp


def _case_for_parent(
    a: RunFingerprints, b: RunFingerprints, shared: Sequence[str]
) -> tuple[bool, ...]:
    """What speaks for `a` as the parent, strongest first. The last two are mere tie-breaks."""
    first = shared[0]
    ours, theirs = a.checkpoints[a.positions[first]], b.checkpoints[b.positions[first]]
    after = [h.checkpoints[h.positions[shared[-1]] + 1 :][:1] for h in (a, b)]
    return (
        theirs.step == 0 and bool(ours.step),
        len(b.positions) == len(shared) < len(a.positions),
        b.positions[first] == 0 < a.positions[first],
        _seconds_before(ours, theirs) > 0,
        all(after) and _seconds_before(after[0][0], after[1][0]) > 0,
        (a.order, a.path) < (b.order, b.path),
    )


def relate(a: RunFingerprints, b: RunFingerprints) -> ContentMatch | None:
    shared = _shared(a, b)
    if not shared:
        return None
    pairs = [(a.checkpoints[a.positions[key]], b.checkpoints[b.positions[key]]) for key in shared]
    # From their first saves on, each wrote them at its own time: one seed, trained twice.
    if (
        a.positions[shared[0]] == b.positions[shared[0]]
        and sum(bool(_seconds_before(*pair)) for pair in pairs) > 1
    ):
        return None
    parent, child = (
        (a, b) if _case_for_parent(a, b, shared) > _case_for_parent(b, a, shared) else (b, a)
    )
    renumbered, superset, earlier, dated, *_ = _case_for_parent(parent, child, shared)
    keys = set(shared)
    last = next(
        save.fingerprint for save in reversed(parent.checkpoints) if save.fingerprint in keys
    )
    # Frozen weights repeat within a run: take the newest, at the child's step if there is one.
    ours = next(save for save in reversed(child.checkpoints) if save.fingerprint == last)
    equal = [save for save in reversed(parent.checkpoints) if save.fingerprint == last]
    theirs = next((save for save in equal if save.step == ours.step), equal[0])
    copy_only = len(child.positions) == len(shared)
    if len(shared) == 1:
        note = f"the same checkpoint as the child's {text.name(ours.path)}"
    elif copy_only:
        note = f"a copy of {text.count(len(shared), 'checkpoint')}, with none of its own"
    else:
        note = f"the last of {text.count(len(shared), 'checkpoint')} that both hold"
    proven = renumbered or (earlier and dated)
    either_way = not (renumbered or superset or earlier or dated)
    return ContentMatch(parent, child, theirs, ours, note, not proven, either_way, copy_only)


class Holders:
    """The runs that hold some of the same checkpoints. Whole copies are told apart only once."""

    def __init__(self, runs: Iterable[RunFingerprints]) -> None:
        self._copies: dict[frozenset[tuple[str | None, int | None]], list[RunFingerprints]] = {}
        for run in sorted(runs, key=_seniority):
            self._copies.setdefault(run.contents, []).append(run)

    def besides(
        self, run: RunFingerprints, is_itself: Callable[[str], bool]
    ) -> list[RunFingerprints]:
        """Many whole copies hang from the first that was indexed, not each from every other."""
        found: list[RunFingerprints] = []
        for contents, copies in self._copies.items():
            others = (other for other in copies if not is_itself(other.path))
            if first := next(others, None):
                senior = contents == run.contents and _seniority(first) < _seniority(run)
                found += [first] if senior else [first, *others]
        return sorted(found, key=_seniority)


def _seniority(run: RunFingerprints) -> tuple[float, str]:
    return run.order, run.path


def relatives(run: RunFingerprints, others: Sequence[RunFingerprints]) -> list[ContentMatch]:
    """Two runs that both start from a third one's checkpoint are siblings, and get no edge."""
    trained = {key for own in (run, *others) for key, n in own.positions.items() if n}

    def siblings(match: ContentMatch) -> bool:
        key = match.parent_save.fingerprint
        return key == match.parent.checkpoints[0].fingerprint and key in trained

    return [match for other in others if (match := relate(run, other)) and not siblings(match)]
