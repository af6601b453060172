"""Why a checkpoint that nothing keeps can still not lose its resume state."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from ckptctl import text
from ckptctl.model import Checkpoint, File, Save
from ckptctl.retention.facts import Facts
from ckptctl.retention.protections import Protection, Stops

_ALREADY = "weights-only already"
_NO_OPTIMIZER = "it has no optimizer state"
SHARED_FILES = "its weights and any optimizer state share files (see ckptctl archive)"
ONLY_WEIGHTS = "its optimizer files hold the only weights (see ckptctl archive)"

_OPTIMIZER = re.compile(r"optim|(?<![a-z])opt(?:state|(?![a-z]))", re.IGNORECASE)


def _name(save: Save, file: File) -> str:
    """Without the names of the save and the run, which could be anything."""
    inside = file.path.startswith(f"{save.path}/")
    return file.path[len(save.path) + 1 :] if inside else text.name(file.path)


def is_optimizer(save: Save, file: File) -> bool:
    return _OPTIMIZER.search(_name(save, file)) is not None


def with_role(save: Save, role: str) -> list[File]:
    roles = save.roles or ("mixed",) * len(save.files)
    return [file for file, own in zip(save.files, roles, strict=True) if own == role]


def last_optimizers(facts: Facts) -> Iterator[Protection]:
    """A job that has stopped saving its optimizer has a latest that keeps none."""
    last = {
        c.phase: n
        for n, c in enumerate(facts.run.checkpoints[: (facts.latest or 0) + 1])
        if c.consistent
        and not c.diverged
        and not (c.abandoned or c.barred or c.unjudged or any(s.no_optimizer for s in c.saves))
    }
    reason = "the newest with optimizer state"
    return (Protection(n, reason, Stops.STRIP) for n in last.values() if n != facts.latest)


def obstacle(checkpoint: Checkpoint, state: Mapping[str, Sequence[File]]) -> str | None:
    """`state` has the files that each save could do without, by its path."""
    for save in checkpoint.saves:
        if save.presence != "present":
            return "a part of it is gone (see ckptctl prune)"
        if save.problem or not save.has_model:
            whole = checkpoint.weights_whole
            return f"{'it is damaged' if whole else 'its weights are not whole'} (see ckptctl ls)"
    if not checkpoint.weights_whole:
        return "its weights are not whole (see ckptctl ls)"
    # A part with nothing to lose holds no other back, as after a kill between two parts.
    reasons = [of_save(save, state[save.path]) for save in checkpoint.saves]
    firm = (reason for reason in reasons if reason not in (None, _ALREADY, _NO_OPTIMIZER))
    return next(firm, reasons[0] if all(reasons) else None)


def of_save(save: Save, state: Sequence[File]) -> str | None:
    if save.weights_only:
        return None if save.stripped and state else _ALREADY  # a killed strip leaves some state
    if save.no_optimizer:
        return _NO_OPTIMIZER
    mixed = {*with_role(save, "mixed"), *with_role(save, "resume")}.difference(state)
    if any(is_optimizer(save, file) for file in state) or (state and not mixed):
        return None
    # To take the RNG state alone would end resuming, and free nothing.
    names = (text.name(file.path) for file in mixed)
    if any(_OPTIMIZER.search(name) and "model" not in name for name in names):
        return ONLY_WEIGHTS
    return SHARED_FILES if mixed else "it has no resume state that ckptctl knows"
