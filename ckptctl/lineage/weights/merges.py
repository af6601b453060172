"""A merged adapter: a model that is a base plus a multiple of what the adapter adds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptctl.lineage.graph import Edge, EvidenceKind
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.samples import (
    BLANK,
    Layout,
    Sample,
    Shape,
    cosine,
    rounded,
    tail,
    unpack,
)

# What rounding leaves, as a part of the weights' size: a few times the type's last digit.
_NOISE = {"float32": 3e-7, "float16": 5e-4, "bfloat16": 4e-3}
_ARITHMETIC = 1e-4  # and as a part of the change
_ALIGNED = 0.9  # as a cosine. A change that is weaker against the noise shows nothing


class _Change(NamedTuple):
    adapter: Line
    position: int
    values: tuple[float, ...]


def _layer(name: str) -> str:
    """The same in every block, since not all of a deep adapter is sampled."""
    return re.sub(r"\d+", "", tail(re.sub(r"\.lora_.*", ".weight", name)))


def _differs_elsewhere(model: Sample, base: Sample, adapter: Layout) -> bool:
    """Then it is not the base, but a fine-tune of it that left the adapted matrices frozen."""
    touched, theirs = {_layer(tensor.name) for tensor in adapter.tensors}, base.layout.roles
    return any(
        _layer(model.layout.tensors[n].name) not in touched
        and model.head(n) != rounded(base.head(theirs[role]), model.precision)
        for role, n in model.layout.roles.items()
        if role in theirs and model.layout.tensors[n].kind != "change"
    )


class Adapters:
    def __init__(self, lines: Sequence[Line]) -> None:
        self._changes: dict[tuple[Shape, str], list[_Change]] = {}
        for line in lines:
            for position, (_, sample) in enumerate(line.saves):
                for n in sample.layout.changes:
                    name, shape, *_ = sample.layout.tensors[n]
                    if sample.head(n) != BLANK:
                        change = _Change(line, position, unpack(sample.head(n)))
                        self._changes.setdefault((shape, tail(name)), []).append(change)

    def __bool__(self) -> bool:
        return bool(self._changes)

    def _explaining(self, model: Sample, base: Sample) -> Iterator[tuple[Line, int, bool]]:
        """The adapters' saves that account for the difference, and whether to the last digit."""
        noise = max(_NOISE[model.precision], _NOISE[base.precision])
        fitting: dict[tuple[Line, int], set[tuple[str, bool]]] = {}
        for role, n in model.layout.roles.items():
            if role[:2] not in self._changes or role not in base.layout.roles:
                continue
            ours, theirs = unpack(model.head(n)), unpack(base.head(base.layout.roles[role]))
            difference = [*map(float.__sub__, ours, theirs)]
            size = math.hypot(*difference)
            for adapter, position, values in self._changes[role[:2]]:
                if (alike := cosine(difference, values)) > _ALIGNED:
                    left = size * math.sqrt(max(1 - alike * alike, 0))
                    if left <= noise * math.hypot(*ours) + _ARITHMETIC * size:
                        own = fitting.setdefault((adapter, position), set())
                        own.add((role[1], left <= 10 * _ARITHMETIC * size))
        for (adapter, position), own in fitting.items():
            layout = adapter.sample(position).layout
            if {name for name, _ in own} == {tail(layout.tensors[n].name) for n in layout.changes}:
                exact = all(exact for _, exact in own)
                if not (exact and _differs_elsewhere(model, base, layout)):
                    yield adapter, position, exact

    def merged(self, child: Line, bases: Sequence[tuple[Line, int]]) -> list[Edge]:
        """From the first of these saves that fits, and from its adapter."""
        for base, position in bases:
            found = [*self._explaining(child.sample(0), base.sample(position))]
            exact = any(exact for *_, exact in found)
            adapters: dict[Line, list[int]] = {}
            for adapter, at, _ in (one for one in found if one[2] == exact):
                adapters.setdefault(adapter, []).append(at)
            if adapters:
                evidence: EvidenceKind = "weights" if exact else "similar"
                note = "this adapter, merged into its base"
                note += "" if exact else ", as far as rounding shows"
                return [
                    base.edge(
                        child, [position], evidence, "these weights, with an adapter merged in"
                    ),
                    *(
                        adapter.edge(child, sorted(own), evidence, note, guess=len(adapters) > 1)
                        for adapter, own in adapters.items()
                    ),
                ]
        return []
