"""Which matrices two samples have in common, whatever their names, and whether training shows."""

from __future__ import annotations

from typing import NamedTuple

from ckptctl.lineage.weights.samples import BLANK, Precision, Sample, rounded, unpack

_LEAST_MOVED = 5  # of a spot's values, each way


class Pair(NamedTuple):
    """One matrix in both."""

    ours: int  # positions in `Layout.tensors`
    theirs: int
    precision: Precision  # ours is theirs cast to this


class Overlap(NamedTuple):
    pairs: list[Pair]
    same: bool  # nothing that both have differs. Either may have more, such as a head

    @property
    def cast(self) -> Precision | None:
        return next((pair.precision for pair in self.pairs if pair.precision != "float32"), None)


def casts_in(sample: Sample) -> list[Precision]:
    """The casts that may have made it, or a part of it. `float32` stands for none."""
    narrow = [head for head in sample.heads() if not any(head[::4])]
    halves: dict[Precision, None] = {
        "float16" if any(head[1::4]) else "bfloat16": None for head in narrow
    }
    return ["float32", *halves]


def _agree(ours: list[bytes], theirs: list[bytes]) -> bool:
    return all(a == b or BLANK in (a, b) for a, b in zip(ours, theirs, strict=False))


def between(ours: Sample, theirs: Sample) -> Overlap:
    """What `ours` has as `theirs` has it, or as a cast of that."""
    a, b = ours.layout, theirs.layout
    views = {precision: theirs.cast(precision) for precision in casts_in(ours)}
    found: dict[int, Pair] = {}
    for precision, view in views.items():
        held = {(j, spot): m for m in b.matrices for j, spot in enumerate(view.spots(m))}
        for n in a.matrices:
            spots = ours.spots(n)
            m = held.get(next((key for key in enumerate(spots) if key[1] != BLANK), (-1, b"")))
            if n not in found and m is not None and _agree(spots, view.spots(m)):
                found[n] = Pair(n, m, precision)
    taken = {theirs.head(pair.theirs) for pair in found.values()} | {BLANK}
    spare = {b.tensors[m].shape for m in b.matrices if theirs.head(m) not in taken}
    left = [n for n in a.matrices if n not in found and {*ours.spots(n)} != {BLANK}]
    vectors = {view.head(m) for view in views.values() for m in b.vectors}
    same = (
        len(found) > len(left)
        and not any(a.tensors[n].shape in spare for n in left)
        and not any(
            role in b.roles
            and not {ours.head(n), theirs.head(b.roles[role])} & {BLANK}
            and ours.head(n) not in vectors
            for role, n in a.roles.items()
            if a.tensors[n].kind == "vector"
        )
        and not any(role in b.roles for role, n in a.roles.items() if n in left)
    )
    return Overlap([*found.values()], same)


def trained(before: Sample, after: Sample, pair: Pair) -> bool:
    """Whether data moved this matrix of `after` since `before`, enough to show through a cast.

    Weight decay moves a row that no example used, and does so alike in two runs of one seed.
    But it only shrinks values, where training makes about half of them grow.
    """
    tensor = after.layout.tensors[pair.theirs]
    earlier = before.layout.names.get((tensor.name, tensor.shape))
    if earlier is None:
        return False
    for old, new in zip(before.spots(earlier), after.spots(pair.theirs), strict=False):
        if old != new and BLANK not in (old, new):
            values = [*zip(*(unpack(rounded(s, pair.precision)) for s in (old, new)), strict=True)]
            grew = sum(abs(y) > abs(x) for x, y in values)
            if min(grew, sum(abs(y) < abs(x) for x, y in values)) >= _LEAST_MOVED:
                return True
    return False
