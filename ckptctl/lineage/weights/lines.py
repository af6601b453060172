"""A line is the samples of one job, oldest first. An exported model is a line of one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median_low

from ckptctl import text
from ckptctl.lineage.graph import Edge, EvidenceKind
from ckptctl.lineage.weights import space
from ckptctl.lineage.weights.samples import Layout, Sample
from ckptctl.lineage.weights.space import Axes, Point
from ckptctl.lineage.weights.stored import Stored


@dataclass(eq=False)
class Line:
    saves: list[Stored]
    may_be_child: bool = True  # false for what was replaced, and for a stray file of a run
    _sketches: dict[Axes, list[Point]] = field(default_factory=dict)

    @property
    def run(self) -> str:
        return self.saves[0].entry.run

    def sample(self, position: int) -> Sample:
        return self.saves[position].sample

    def step(self, position: int) -> int | None:
        return self.saves[position].entry.step

    def sketches(self, axes: Axes) -> list[Point]:
        if axes not in self._sketches:
            self._sketches[axes] = [space.sketch(one.sample, axes) for one in self.saves]
        return self._sketches[axes]

    @cached_property
    def digests(self) -> tuple[str, ...]:
        """The same for a whole copy."""
        return tuple(one.entry.digest for one in self.saves)

    @property
    def is_model(self) -> bool:
        """It has no steps, or is one save that was taken out of its run."""
        return self.step(0) is None or not self.saves[0].entry.path

    @property
    def starts_untrained(self) -> bool:
        """Its first save may be just what the job loaded. Counters of saves begin at 1."""
        return self.step(0) in (0, 1)

    @cached_property
    def second(self) -> int | None:
        """The first save that has moved on from the first."""
        (first, sample), *later = self.saves
        moved = (e.step != first.step and s.raw != sample.raw for e, s in later)
        return next((n for n, has in enumerate(moved, 1) if has and first.step is not None), None)

    @cached_property
    def after_gaps(self) -> set[int]:
        """The saves whose steps show that one just before them was never sampled."""
        steps = [one.entry.step for one in self.saves if one.entry.step is not None]
        rises = [b - a for a, b in pairwise([0, *steps])]
        usual = median_low([rise for rise in rises[1:] if rise] or [0])
        return {n for n, rise in enumerate(rises) if rise > 1.5 * usual}

    def edge(
        self,
        child: Line,
        positions: Sequence[int],
        evidence: EvidenceKind,
        note: str,
        *,
        likeliest: int | None = None,
        guess: bool = False,
        margin: float | None = None,
    ) -> Edge:
        """To a child that came from one of these saves."""
        entries = [self.saves[n].entry for n in positions]
        steps = tuple(dict.fromkeys(entry.step for entry in entries if entry.step is not None))
        step = steps[0] if len(steps) == 1 else None if likeliest is None else self.step(likeliest)
        first = entries[0]
        final = bool(first.format) and not steps and not first.path
        if first.status == "replaced":  # what is there now has nothing to do with it
            what = f"its {text.steps(steps)}" if steps else "its weights"
            note, step, steps, final = f"{note}; {what} then, since replaced", None, (), False
        elif not steps and first.path:
            note = f"{note}; its {first.path}"
        guess, steps = guess or evidence == "similar", steps if steps[1:] else ()
        return Edge(
            self.run, child.run, step, evidence, guess, note,
            steps=steps, margin=margin, final_model=final,
        )  # fmt: skip


def _comes_last(line: Line, sample: Sample) -> bool:
    """A file with no step may be the final model, and may be the one that the job began with."""
    first, last = line.sample(0), line.sample(-1)
    axes = space.common(first.layout, first.layout)
    if not space.covers(sample.layout, first.layout):
        return False
    here, start, end = (space.point(one, axes) for one in (sample, first, last))
    return math.dist(here, end) == 0 or 2 * math.dist(here, end) < math.dist(here, start)


def of(samples: Iterable[Stored]) -> list[Line]:
    stepped: dict[tuple[str, str, int], dict[tuple[str, Layout], Line]] = {}
    others = []
    for one in sorted(samples, key=lambda one: one.entry.step or 0):
        entry = one.entry
        if entry.step is None:
            others.append(one)
        else:
            series = stepped.setdefault((entry.run, entry.format, entry.generation), {})
            key = entry.series, one.sample.layout  # a model that changes its shape starts a line
            series.setdefault(key, Line([], not entry.generation)).saves.append(one)
    found = [line for series in stepped.values() for line in series.values()]
    for one in others:
        entry = one.entry
        own = stepped.get((entry.run, entry.format, entry.generation), {}).values()
        if line := next((line for line in own if _comes_last(line, one.sample)), None):
            line.saves.append(one)
        else:
            found.append(Line([one], not (own or entry.generation)))
    return found
