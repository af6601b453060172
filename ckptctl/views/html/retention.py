"""The retention timeline: what a prune would keep, why, and what it would free."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from ckptctl import text
from ckptctl.model import Run
from ckptctl.retention.gate import PrunePlan
from ckptctl.views import words
from ckptctl.views.html import maps

_NAMES = {"k": "stays", "r": "goes", "p": "removed"}
_MOST_REASONS = 12


@dataclass(frozen=True)
class Timeline:
    map: maps.Map
    kept: int
    kept_bytes: int
    removed: int
    going: Collection[int]  # their positions in the run
    removed_steps: str
    freed_bytes: int
    reasons: Sequence[tuple[str, str]]  # checkpoints, and why they stay
    more_reasons: int
    notes: Sequence[str]
    command: str


def _steps(run: Run, chosen: Collection[int]) -> str:
    own = [run.checkpoints[n].step for n in sorted(chosen)]
    others = (c.step for n, c in enumerate(run.checkpoints) if n not in chosen and not c.gone)
    return words.step_list(own, others)


def timeline(run: Run, plan: PrunePlan, options: str, notes: Sequence[str], freed: int) -> Timeline:
    checkpoints, going = run.checkpoints, set(plan.remove)
    fates = ["k" if n in plan.keep else "r" if n in going else "p" for n in range(len(checkpoints))]
    spans = maps.columns(len(fates))
    cells = "".join(next(fate for fate in _NAMES if fate in fates[span]) for span in spans)
    tips = []
    for span, cell in zip(spans, cells, strict=True):
        why = dict.fromkeys(r for n in range(span.start, span.stop) for r in plan.keep.get(n, ()))
        tips.append(f"{maps.title(checkpoints[span])}: {', '.join(why) or _NAMES[cell]}")
    band = maps.band([("plan", cells)], _NAMES)
    note = "Older checkpoints share columns, shown as kept if one of them is."
    note = note if len(spans) < len(fates) else ""
    drawn = maps.Map(len(spans), [band], tips, maps.ticks(run, spans), None, [*band.paths], note)

    newest_first = groupby(sorted(plan.keep, reverse=True), plan.keep.__getitem__)
    reasons = [(set(group), ", ".join(why_kept)) for why_kept, group in newest_first]
    return Timeline(
        map=drawn,
        kept=len(plan.keep),
        kept_bytes=sum(checkpoints[n].bytes for n in plan.keep),
        removed=len(going),
        going=going,
        removed_steps=_steps(run, going),
        freed_bytes=freed,
        reasons=[(_steps(run, own), why) for own, why in reasons[:_MOST_REASONS]],
        more_reasons=max(0, len(reasons) - _MOST_REASONS),
        notes=notes,
        command=f"ckptctl prune {text.quote(run.path)} {options}",
    )
