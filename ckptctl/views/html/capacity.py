"""The top of the page: where the bytes are, and which could go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptctl.analysis.usage import KINDS, SAVES, RunUsage, Saving, Share, Space, summed

_ROWS = 6
_COPIES = 2
FATES = ("prune", "strip", "archive")


class Runs(NamedTuple):
    """The largest of some runs, and the sum of them all."""

    shown: Sequence[tuple[RunUsage, int]]
    number: int
    bytes: int


@dataclass(frozen=True)
class Capacity:
    space: Space
    kinds: Sequence[tuple[str, int]]  # those that there are
    owners: Sequence[Share]  # none where the store does not tell
    ages: Sequence[Share]
    outside: Sequence[Share]
    savings: Sequence[Saving]
    more_copies: int
    idle: Runs
    copies: Runs
    fates: Sequence[str]  # that get a column


def _largest(shares: Sequence[Share]) -> Sequence[Share]:
    rest = shares[_ROWS:]
    if not rest[1:]:
        return shares
    return [*shares[:_ROWS], Share(f"{len(rest):,} others", summed(s.kinds for s in rest))]


def _runs(runs: Sequence[RunUsage], kinds: Sequence[str] = KINDS) -> Runs:
    sized = [(run, sum(run.kinds[kind] for kind in kinds)) for run in runs]
    sized.sort(key=lambda pair: -pair[1])
    return Runs(sized[:_ROWS], len(runs), sum(size for _, size in sized))


def draw(space: Space) -> Capacity:
    hidden = {*[saving for saving in space.savings if saving.kind == "duplicate"][_COPIES:]}
    useful = {saving.kind for saving in space.savings if saving.bytes or space.by_rules}
    return Capacity(
        space=space,
        kinds=[(kind, size) for kind, size in space.kinds.items() if size],
        owners=_largest([share for share in space.owners if share.name]),
        ages=[share for share in space.ages if share.bytes],
        outside=_largest(space.outside),
        savings=[saving for saving in space.savings if saving not in hidden],
        more_copies=len(hidden),
        idle=_runs([run for run in space.runs if run.idle]),
        copies=_runs(
            [run for run in space.runs if run.duplicate_of], SAVES
        ),  # all that is compared
        fates=[fate for fate in FATES if fate in useful],
    )
