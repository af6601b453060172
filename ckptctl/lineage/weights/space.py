"""Samples as points, so that their distances can be taken."""

from __future__ import annotations

from functools import lru_cache

from ckptctl.lineage.weights.samples import SPOT_BYTES, Layout, Role, Sample, cosine, unpack

Point = tuple[float, ...]

_RELATED = 0.3  # as a cosine. Another seed gives 0, give or take 0.18 for one spot
_GLANCE = 2 * SPOT_BYTES
_HEADS = 2
_SKETCH = 24


class Axes:
    """Matrices, each with a number of spots. Equal ones are one object, which is quick to hash."""

    def __init__(self, parts: tuple[tuple[Role, int], ...]) -> None:
        self.parts = parts
        self._slices: dict[Layout, list[slice]] = {}

    def __bool__(self) -> bool:
        return bool(self.parts)

    def of(self, sample: Sample) -> list[bytes]:
        """Each matrix's values."""
        layout = sample.layout
        if layout not in self._slices:
            roles = layout.unnamed | layout.roles
            starts = ((layout.places[roles[role]].start, n) for role, n in self.parts)
            self._slices[layout] = [
                slice(at * SPOT_BYTES, (at + n) * SPOT_BYTES) for at, n in starts
            ]
        return [*map(sample.raw.__getitem__, self._slices[layout])]


_axes = lru_cache(maxsize=4096)(Axes)


@lru_cache(maxsize=4096)
def common(a: Layout, b: Layout) -> Axes:
    """What both sampled. Nothing, unless that is most of the smaller."""
    ways = [(a.roles, b.roles)]
    # Keras names a weight by the way that the checkpoint reached it: the model, or its optimizer.
    if a.unnamed.keys() == b.unnamed.keys():
        ways.append((a.unnamed, b.unnamed))
    for ours, theirs in ways:
        parts = tuple(
            (role, min(a.tensors[n].spots, b.tensors[theirs[role]].spots))
            for role, n in sorted(ours.items())
            if role in theirs and a.tensors[n].kind == "matrix"
        )
        if 2 * len(parts) > min(len(a.matrices), len(b.matrices)):
            return _axes(parts)
    return _axes(())


@lru_cache(maxsize=256)
def point(sample: Sample, axes: Axes) -> Point:
    return unpack(b"".join(axes.of(sample)))


def covers(a: Layout, b: Layout) -> bool:
    """Whether the first has every spot of the second's matrices."""
    return common(a, b).parts == common(b, b).parts


def sketch(sample: Sample, axes: Axes) -> Point:
    """A random projection, since no weight knows its place: distances hold to within a third."""
    values = point(sample, axes)
    return tuple([sum(values[n::_SKETCH]) for n in range(_SKETCH)])


def alike(a: Sample, b: Sample) -> Axes:
    """The axes on which to compare two relatives, or none for strangers.

    A new head is left out. Going by each matrix, no large fixed table can make strangers alike.
    """
    axes = common(a.layout, b.layout)
    triples = zip(axes.parts, axes.of(a), axes.of(b), strict=True)
    pairs = [(part, x[:_GLANCE], y[:_GLANCE]) for part, x, y in triples]
    pairs = [(part, x, y) for part, x, y in pairs if any(x) and any(y)]
    strange = {part for part, x, y in pairs if cosine(unpack(x), unpack(y)) < _RELATED}
    if 2 * len(strange) >= len(pairs):
        return _axes(())
    if not 0 < len(strange) <= _HEADS:
        return axes
    return _axes(tuple(part for part in axes.parts if part not in strange))


def related(a: Sample, b: Sample) -> bool:
    return bool(alike(a, b))
