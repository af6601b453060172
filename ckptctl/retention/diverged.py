"""What a divergence keeps, and which checkpoints must be sampled before a rule may count them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.analysis import divergence
from ckptctl.model import Divergence, Run
from ckptctl.retention import rules
from ckptctl.retention.policy import Policy
from ckptctl.scores import Scores

STAYS = "diverged (see --include-diverged)"


def in_force(run: Run, recorded: Iterable[Divergence]) -> list[Divergence]:
    """`recorded` by earlier changes, which may have moved or deleted the NaN saves."""
    # With no step to get past, one lasts only as long as its NaN saves do.
    numbered = (one for one in recorded if one.first is not None)
    lasting = (one for one in numbered if not divergence.is_past(run.checkpoints, one))
    return [*dict.fromkeys([*divergence.unresolved(run), *lasting])]


def reason(one: Divergence) -> str:
    return f"one of the last finite saves before the NaN at {text.steps([one.first])}"


def _last_finite(one: Divergence) -> int:
    return max((step or 0 for step in one.finite), default=-1)


def in_the_run(run: Run, one: Divergence) -> list[int]:
    own = {
        n: c
        for n, c in enumerate(run.checkpoints)
        if c.phase == one.phase and divergence.has_weights(c) and not c.diverged
    }
    # Some may have come back, from the trash or an archive, since `one` was recorded.
    steps = (c.step for c in own.values() if (c.step or 0) < _last_finite(one) and not c.abandoned)
    needed = last_steps(one, steps)
    return [n for n, c in own.items() if c.step in needed]


def last_steps(one: Divergence, others: Iterable[int | None]) -> set[int | None]:
    """Those of its finite saves, and of `others` that are as close before it.

    One of `others` above the last finite save may be NaN itself, so it uses up no count.
    """
    known = {step for step in (*one.finite, *others) if step is not None}
    before = sorted(step for step in known if step < (one.first or 0))
    counted = sum(step <= _last_finite(one) for step in before)
    return {*before[max(0, counted - divergence.KEPT) :], *one.finite}


def overlooked(run: Run) -> Run:
    """The run as it seems to one who has sampled nothing."""
    if not divergence.found(run):
        return run
    return replace(run, checkpoints=tuple(replace(c, diverged=False) for c in run.checkpoints))


def picks(view: rules.Candidates, policies: Sequence[tuple[Policy, Scores | None]]) -> set[int]:
    """Those that a rule keeps in place of another, which would stay were they NaN."""
    checkpoints = view.run.checkpoints
    kept = {n for policy, metrics in policies for n, _ in rules.apply(policy, view, metrics)}
    others = [checkpoints[n] for _, pool in view.pools for n in pool if n not in kept]
    chosen = {view.latest}
    for policy, metrics in policies if others else ():
        counting = replace(policy, keep_every=None, keep_step=(), keep_within=None)
        chosen.update(n for n, _ in rules.apply(counting, view, metrics))
        if every := policy.keep_every:  # a milestone stands only for its own block
            blocks = {(c.step or 0) // every for c in others}
            chosen.update(n for n in kept if (checkpoints[n].step or 0) // every in blocks)
    return chosen
