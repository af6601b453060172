"""One metric's value for each checkpoint of a run, and where that came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ckptctl.model import Checkpoint

Curve = Sequence[tuple[int, float]]  # steps as the saves count them, and values


@dataclass(frozen=True)
class Scores:
    name: str  # as its source spells it
    source: str  # "the event files in logs/validation"
    # By the path of each checkpoint's first save. NaN too for what was logged after a divergence.
    values: Mapping[str, float]
    doubts: Mapping[str, str] = field(default_factory=dict)  # why a logged value is not believed
    notes: Sequence[str] = ()
    rounded: bool = False  # so that equal values may hide a better and a worse one
    curves: Sequence[Curve] = ()  # one for each attempt, oldest first
    rivals: Mapping[str, Sequence[Scores]] = field(default_factory=dict)  # by when they would hold
    rises: bool = False  # its name or the trainer suggests that higher is better
    literal: bool = False  # a table's column, or a record's exact name: only `:max` turns it round

    def of(self, checkpoint: Checkpoint) -> float | None:
        return self.values.get(checkpoint.saves[0].path)

    def doubt(self, checkpoint: Checkpoint) -> str | None:
        return self.doubts.get(checkpoint.saves[0].path)
