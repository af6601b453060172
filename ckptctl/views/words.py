"""What the terminal and the HTML page say about runs, so that both say the same."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import timedelta
from typing import TYPE_CHECKING

from ckptctl import text
from ckptctl.analysis import overview

if TYPE_CHECKING:
    from ckptctl.retention.policy import Policy

# In the order of a legend.
CELLS = {
    overview.WHOLE: "whole",
    overview.WEIGHTS_ONLY: "weights-only",
    overview.UNJUDGED: "unjudged",
    overview.MISSING: "incomplete",
    overview.BROKEN: "broken",
    overview.DIVERGED: "diverged",
    overview.ABANDONED: "abandoned",
    overview.PRUNED: "removed",
}
REMOVED_BY = {"pruned": "removed by prune", "swept": "removed by the trainer"}
_CHECKS = {
    "state": "state files only",
    "files": "file names and sizes",
    "index": "headers and sizes",
    "data": "every byte",
}


def status(value: str) -> str:
    """The word for a `status` of the JSON and the index, which keep their spelling."""
    return "removed" if value in REMOVED_BY else "whole" if value == "consistent" else value


def checked(depth: str) -> str:
    return f"checked: {_CHECKS[depth]}"


def facts(
    format: str, ranks: Sequence[int], checkpoints: int, size: int, depth: str, live: bool = False
) -> list[str]:
    """The line under a run's name. State files alone tell no sizes."""
    parts = [format, text.writers(ranks), text.count(checkpoints, "checkpoint")]
    parts += ["" if depth == "state" else text.size(size), "live" if live else "", checked(depth)]
    return [part for part in parts if part]


def step_or_name(step: int | None, path: str) -> str:
    return text.name(path) if step is None else str(step)


def checkpoint(step: int | None, path: str) -> str:
    """`step 500`, or `best.pt` where there is no step."""
    return text.name(path) if step is None else f"step {step}"


def span(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def verdict(resume_point: str | None) -> str:
    return f"Resume from {resume_point}" if resume_point else "Nothing to resume from"


def problems(errors: int, warnings: int) -> str:
    counts = [text.count(n, kind) for n, kind in ((errors, "error"), (warnings, "warning")) if n]
    return ", ".join(counts) or "no problems"


def runs_by_verdict(counts: Iterable[tuple[int, int]], unreadable: int) -> list[str]:
    """`counts` holds each run's errors and warnings."""
    levels = ["errors" if bad else "warnings" if odd else "no problems" for bad, odd in counts]
    kinds = [kind for kind in ("errors", "warnings", "no problems") if kind in levels]
    parts = [f"{levels.count(kind):,} with {kind}" for kind in kinds]
    return [*parts, f"{unreadable:,} unreadable"] if unreadable else parts


def step_list(
    chosen: Sequence[int | None], others: Iterable[int | None], each: bool = False
) -> str:
    """Some of a run's checkpoints. No range covers one of the `others`; `each` makes none."""
    known = [step for step in chosen if step is not None]
    listed = ", ".join(map(str, known)) if each else text.spans(known, others)
    if unnumbered := len(chosen) - len(known):
        return f"{listed and f'{listed} and '}{text.count(unnumbered, 'checkpoint')} with no step"
    return listed


def policy_options(policy: Policy | str) -> str:
    """A policy, or the path of its file, as `prune` takes it."""
    if isinstance(policy, str):
        return f"--policy {text.quote(policy)}"
    parts = []
    for field in fields(policy):
        flag, given = f"--{field.name.replace('_', '-')}", getattr(policy, field.name)
        if isinstance(given, timedelta):
            given = f"{given.total_seconds():.0f}s"
        if given is True:
            parts.append(flag)
        elif given:
            values = given if isinstance(given, list | tuple) else [given]
            parts += [f"{flag} {text.quote(str(value))}" for value in values]
    return " ".join(parts)
