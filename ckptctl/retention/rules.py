"""The keep rules. Each yields (position, reason) for what it keeps, and none ever removes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptctl import text, units
from ckptctl.model import Checkpoint, Run
from ckptctl.retention.policy import Policy
from ckptctl.scores import Scores

Kept = Iterator[tuple[int, str]]

_DAY = 86400
# In UTC. The epoch fell on a Thursday, and weeks start on Monday.
_PERIODS: dict[str, Callable[[float], float]] = {
    "hourly": lambda time: time // 3600,
    "daily": lambda time: time // _DAY,
    "weekly": lambda time: (time + 3 * _DAY) // (7 * _DAY),
}


def shared_is_whole(checkpoint: Checkpoint) -> bool:
    shared = [save for save in checkpoint.saves if save.rank is None]
    return bool(shared) and all(save.whole for save in shared)


def half_removed(checkpoint: Checkpoint) -> bool:
    return any(save.presence == "pruned" for save in checkpoint.saves)


@dataclass(frozen=True)
class Candidates:
    """What the rules judge."""

    run: Run
    latest: int
    now: float
    sizes_known: bool = True

    @cached_property
    def judged(self) -> dict[int, Checkpoint]:
        """Less the remains of a killed prune, whose sizes and times no longer tell the truth."""
        return {n: c for n, c in enumerate(self.run.checkpoints) if not half_removed(c)}

    @cached_property
    def originals(self) -> list[int]:
        """For each checkpoint, the position of the first of those that repeat one another."""
        found: list[int] = []
        for n, checkpoint in enumerate(self.run.checkpoints):
            found.append(found[-1] if checkpoint.repeats and found else n)
        return found

    @cached_property
    def pools(self) -> list[tuple[str, dict[int, Checkpoint]]]:
        """What counting rules count, newest first. Each pool is counted apart from the others."""
        counted = {
            n: c
            for n, c in reversed(self.judged.items())
            if n <= self.latest
            and not (
                c.abandoned or c.diverged or c.unjudged or any(save.outside for save in c.saves)
            )
        }
        resumable = {n: c for n, c in counted.items() if c.consistent and not c.barred}
        weights = {n: c for n, c in counted.items() if c.weights_whole}
        # Beside ranks that keep fewer saves, the shared series has weights of its own.
        shared = {n: c for n, c in counted.items() if shared_is_whole(c) and not c.barred}
        apart = [pool for pool in (weights, shared) if pool.keys() != resumable.keys()]
        pools = [("", resumable), *((" (weights)", pool) for pool in apart)]
        return [*_by_phase(pools)] if self.run.side_by_side else pools


def _by_phase(
    pools: Sequence[tuple[str, dict[int, Checkpoint]]],
) -> Iterator[tuple[str, dict[int, Checkpoint]]]:
    for suffix, pool in pools:
        phases: dict[str, dict[int, Checkpoint]] = {}
        for n, checkpoint in pool.items():
            phases.setdefault(checkpoint.phase, {})[n] = checkpoint
        yield from ((suffix, own) for own in phases.values())


def apply(policy: Policy, view: Candidates, scores: Scores | None) -> Kept:
    """`scores` are those of the policy's metric."""
    if policy.keep_last:
        yield from _count(view, f"keep-last {policy.keep_last}", _last(policy.keep_last))
    if policy.keep_every:
        yield from _every(view, policy.keep_every)
    if policy.keep_step:
        yield from _steps(view, policy.keep_step)
    for period in _PERIODS:
        if count := getattr(policy, f"keep_{period}"):
            yield from _calendar(view, period, count, policy.file_times)
    if policy.keep_within:
        seconds = units.seconds(policy.keep_within, "keep-within")
        yield from _within(view, f"keep-within {policy.keep_within}", seconds, policy.file_times)
    if policy.keep_size:
        yield from _size(view, units.size(policy.keep_size, "keep-size"))
    if policy.keep_best:
        assert scores is not None
        yield from _keep_best(view, policy.keep_best, policy, scores)


Choose = Callable[[dict[int, Checkpoint]], Sequence[int]]


def _count(view: Candidates, name: str, choose: Choose) -> Kept:
    seen: set[int] = set()
    for suffix, pool in view.pools:
        alike: dict[int, list[int]] = {}
        for n in pool:
            alike.setdefault(view.originals[n], []).append(n)
        firsts = choose({own[0]: pool[own[0]] for own in alike.values()})
        chosen = [n for first in firsts for n in alike[view.originals[first]] if n not in seen]
        seen.update(chosen)
        yield from ((n, name + suffix) for n in chosen)


def _lacking(view: Candidates, name: str, lacks: str, test: Callable[[Checkpoint], bool]) -> Kept:
    return ((n, f"no {lacks} for {name} to go by") for n, c in view.judged.items() if test(c))


def _last(count: int) -> Choose:
    return lambda pool: list(pool)[:count]


def _every(view: Candidates, interval: int) -> Kept:
    name = f"keep-every {interval}"
    yield from _lacking(view, name, "step", lambda c: c.step is None)
    for n, c in enumerate(view.run.checkpoints):
        if c.step is not None and c.step % interval == 0:
            yield n, name
    for _, pool in view.pools:
        firsts = {(c.phase, c.step // interval): n for n, c in pool.items() if c.step}
        yield from ((n, name) for (_, block), n in firsts.items() if block)


def _steps(view: Candidates, steps: Sequence[int]) -> Kept:
    yield from _lacking(view, "keep-step", "step", lambda c: c.step is None)
    for n, checkpoint in enumerate(view.run.checkpoints):
        if checkpoint.step in steps:
            yield n, f"keep-step {checkpoint.step}"


def _time(checkpoint: Checkpoint, file_times: bool) -> float | None:
    if checkpoint.time is not None and not checkpoint.estimated:
        return checkpoint.time
    times = (save.mtime for save in checkpoint.saves if file_times)
    return max(filter(None, times), default=None)


def blind(policy: Policy, view: Candidates) -> list[str]:
    """The time rules that can judge no checkpoint of the run."""
    timed = {n for n, c in view.judged.items() if _time(c, policy.file_times) is not None}
    counts = {period: getattr(policy, f"keep_{period}") for period in _PERIODS}
    names = [f"keep-{period} {count}" for period, count in counts.items() if count and not timed]
    if policy.keep_within and view.latest not in timed:  # it measures from there
        names.append(f"keep-within {policy.keep_within}")
    return names


def _calendar(view: Candidates, period: str, count: int, file_times: bool) -> Kept:
    name = f"keep-{period} {count}"

    def choose(pool: dict[int, Checkpoint]) -> list[int]:
        newest: dict[float, int] = {}
        for n, checkpoint in pool.items():
            if (time := _time(checkpoint, file_times)) is not None:
                newest.setdefault(_PERIODS[period](time), n)
        # A wrong clock must not use up the count.
        ahead = [n for key, n in newest.items() if key > _PERIODS[period](view.now)]
        past = [newest[key] for key in sorted(newest, reverse=True) if newest[key] not in ahead]
        return ahead + past[:count]

    yield from _lacking(view, name, "timestamp", lambda c: _time(c, file_times) is None)
    yield from _count(view, name, choose)


def _within(view: Candidates, name: str, seconds: float, file_times: bool) -> Kept:
    times = {n: _time(checkpoint, file_times) for n, checkpoint in view.judged.items()}
    anchor = times[view.latest]
    if anchor is not None and anchor > view.now:  # a wrong clock must not age the rest
        real = (t for n, t in times.items() if n < view.latest and t is not None and t <= view.now)
        anchor = max(real, default=view.now)
    for n, time in times.items():
        if time is None or anchor is None:
            yield n, f"no timestamp for {name} to go by"
        elif anchor - time <= seconds:
            yield n, name


def _size(view: Candidates, budget: int) -> Kept:
    name = f"keep-size {text.size(budget)}"

    def choose(pool: dict[int, Checkpoint]) -> list[int]:
        chosen, total = [], 0
        for n, checkpoint in pool.items():
            total += checkpoint.bytes
            if total > budget:
                break
            chosen.append(n)
        return chosen

    if view.sizes_known:
        yield from _count(view, name, choose)
    else:
        yield from _lacking(view, name, "size", lambda _: True)


def _score(scores: Scores, checkpoint: Checkpoint) -> float | None:
    value = scores.of(checkpoint)
    return value if value is not None and math.isfinite(value) else None


def _unscored(view: Candidates, metric: str, scores: Scores) -> Kept:
    for n, reason in _lacking(view, "keep-best", metric, lambda c: _score(scores, c) is None):
        doubt = scores.doubt(view.judged[n])
        yield n, f"its {metric} is in doubt, as {doubt}" if doubt else reason


def _keep_best(view: Candidates, count: int, policy: Policy, scores: Scores) -> Kept:
    name, highest = policy.metric

    def by(reading: Scores) -> Kept:
        yield from _unscored(view, name, reading)
        yield from best(view, count, name, highest, reading)
        if scores.rises and not reading.literal and policy.by == name:  # with no `:min` or `:max`
            for n, _ in best(view, count, name, True, reading):
                yield n, f"its {name} is the highest, which may be best"

    yield from (kept := [*by(scores)])
    for case, rivals in scores.rivals.items():
        others = {n for rival in rivals for n, _ in by(rival)} - {n for n, _ in kept}
        yield from ((n, f"it may be the best by {name}, if {case}") for n in sorted(others))


def best(view: Candidates, count: int, metric: str, highest: bool, scores: Scores) -> Kept:
    """Of equal values the newest wins, unless rounding may have made them equal."""

    def choose(pool: dict[int, Checkpoint]) -> list[int]:
        # Phases reuse steps, so a row cannot be told to be one's or another's: each keeps its best.
        ranked: dict[str, list[tuple[float, int]]] = {}
        for n, checkpoint in pool.items():
            if (score := _score(scores, checkpoint)) is not None:
                ranked.setdefault(checkpoint.phase, []).append((score if highest else -score, n))
        chosen = []
        for own in (sorted(own, reverse=True) for own in ranked.values()):
            tied = [pair for pair in own[count:] if scores.rounded and pair[0] == own[count - 1][0]]
            chosen += [n for _, n in (*own[:count], *tied)]
        return chosen

    return _count(view, f"keep-best {count} by {metric}", choose)
