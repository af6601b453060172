"""Samples as points, so that their distances can be taken."""

from __future__ import annotations

from functools import lru_cache

from ckptctl.lineage.weights.samples import SPOT_BYTES, Layout, Role, Sample, cosine, unpack

Point = tuple[float, ...]
Axes = tuple[tuple[Role, int], ...]  # matrices, each with a number of spots

_RELATED = 0.3  # as a cosine. Another seed gives 0, give or take 0.18 for one spot
_SKETCH = 24


@lru_cache(maxsize=4096)
def common(a: Layout, b: Layout) -> Axes:
    """What both sampled. Nothing, unless that is most of the smaller."""
    axes = tuple(
        (role, min(a.tensors[n].spots, b.tensors[b.roles[role]].spots))
        for role, n in sorted(a.roles.items())
        if role in b.roles and a.tensors[n].kind == "matrix"
    )
    return axes if 2 * len(axes) > min(len(a.matrices), len(b.matrices)) else ()


def raw(sample: Sample, role: Role, spots: int) -> bytes:
    start = sample.layout.places[sample.layout.roles[role]].start * SPOT_BYTES
    return sample.raw[start : start + spots * SPOT_BYTES]


def point(sample: Sample, axes: Axes) -> Point:
    return unpack(b"".join([raw(sample, *axis) for axis in axes]))


def has(sample: Sample, axes: Axes) -> bool:
    roles, tensors = sample.layout.roles, sample.layout.tensors
    return all(role in roles and tensors[roles[role]].spots >= spots for role, spots in axes)


def sketch(sample: Sample, axes: Axes) -> Point:
    """A random projection, since no weight knows its place: distances hold to within a third."""
    values = point(sample, axes)
    return tuple([sum(values[n::_SKETCH]) for n in range(_SKETCH)])


def alike(a: Sample, b: Sample) -> Axes:
    """The axes on which to compare two relatives, or none for strangers.

    A new head is left out. Going by each matrix, no large fixed table can make strangers alike.
    """
    pairs = [(axis, raw(a, *axis), raw(b, *axis)) for axis in common(a.layout, b.layout)]
    pairs = [(axis, x, y) for axis, x, y in pairs if any(x) and any(y)]
    found = tuple(axis for axis, x, y in pairs if cosine(unpack(x), unpack(y)) > _RELATED)
    if 2 * len(found) <= len(pairs):
        return ()
    return found if len(pairs) - len(found) <= 2 else tuple(axis for axis, _, _ in pairs)


def related(a: Sample, b: Sample) -> bool:
    return bool(alike(a, b))
