"""A line is the samples of one job, oldest first. An exported model is a line of one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ckptctl import text
from ckptctl.lineage.graph import Edge, EvidenceKind
from ckptctl.lineage.weights import space
from ckptctl.lineage.weights.samples import Sample
from ckptctl.lineage.weights.stored import Stored


@dataclass(eq=False)
class Line:
    saves: list[Stored]
    may_be_child: bool = True  # false for what was replaced, and for a stray file of a run

    @property
    def run(self) -> str:
        return self.saves[0].entry.run

    def sample(self, position: int) -> Sample:
        return self.saves[position].sample

    def step(self, position: int) -> int | None:
        return self.saves[position].entry.step

    @property
    def starts_untrained(self) -> bool:
        """Its first save may be just what the job loaded. Counters of saves begin at 1."""
        return self.step(0) in (0, 1)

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
    axes = space.common(sample.layout, last.layout)
    if not axes or axes != space.common(sample.layout, first.layout):
        return False
    here, start, end = (space.point(one, axes) for one in (sample, first, last))
    return math.dist(here, end) == 0 or 2 * math.dist(here, end) < math.dist(here, start)


def of(samples: Iterable[Stored]) -> list[Line]:
    stepped: dict[tuple[str, str, int], dict[str, Line]] = {}
    others = []
    for one in sorted(samples, key=lambda one: one.entry.step or 0):
        entry = one.entry
        if entry.step is None:
            others.append(one)
        else:
            series = stepped.setdefault((entry.run, entry.format, entry.generation), {})
            series.setdefault(entry.series, Line([], not entry.generation)).saves.append(one)
    found = [line for series in stepped.values() for line in series.values()]
    for one in others:
        entry = one.entry
        own = stepped.get((entry.run, entry.format, entry.generation), {}).values()
        if line := next((line for line in own if _comes_last(line, one.sample)), None):
            line.saves.append(one)
        else:
            found.append(Line([one], not (own or entry.generation)))
    return found
