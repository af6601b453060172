"""What a prune keeps, with every reason, and so what it removes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ckptctl import text
from ckptctl.model import Checkpoint, Leftover, Run
from ckptctl.retention import rules
from ckptctl.retention.policy import Policy
from ckptctl.retention.rules import Candidates, Kept


@dataclass(frozen=True)
class Permissions:
    """The riskier deletions, each of which the user must ask for."""

    unlisted: bool = False
    abandoned: bool = False
    leftovers: bool = False
    grace: float = 3600.0


@dataclass(frozen=True)
class Claims:
    """Reasons to keep that come from outside the run's own files."""

    steps: Mapping[int, Sequence[str]] = field(default_factory=dict)
    paths: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by save path


@dataclass(frozen=True)
class Plan:
    """Checkpoints by position in the run, oldest first. Those with no files left are in neither."""

    keep: Mapping[int, tuple[str, ...]]
    remove: tuple[int, ...]
    leftovers: tuple[Leftover, ...]


def make(
    view: Candidates,
    policies: Iterable[tuple[Policy, Mapping[int, float] | None]],
    claims: Claims,
    allowed: Permissions,
    live: bool,
    also: Iterable[tuple[int, str]] = (),
) -> Plan:
    """Each policy comes with the values of its metrics file. `also` keeps more."""
    run = view.run
    kept = [*_always(view, claims, allowed), *also]
    for policy, metrics in policies:
        kept += rules.apply(policy, view, metrics)
    reasons: dict[int, dict[str, None]] = {}
    for position, reason in kept:
        reasons.setdefault(position, {})[reason] = None
    for position, reason in (*_witnesses(run, reasons), *_sharing_files(run, reasons)):
        reasons.setdefault(position, {})[reason] = None
    there = [n for n, c in enumerate(run.checkpoints) if not c.gone or _has_remains(c)]
    leftovers = [
        item
        for item in (run.leftovers if allowed.leftovers else ())
        # An empty one has no age to go by, and a live job may be about to fill it.
        if (item.files or not live)
        and item.path not in claims.paths
        and all(view.now - file.mtime >= allowed.grace for file in item.files)
    ]
    return Plan(
        keep={n: tuple(reasons[n]) for n in there if n in reasons},
        remove=tuple(n for n in there if n not in reasons),
        leftovers=tuple(leftovers),
    )


def _witnesses(run: Run, kept: Collection[int]) -> list[tuple[int, str]]:
    """A save is known to be abandoned by a later one at or below its step, so one must stay."""
    found: dict[int, str] = {}
    stays = [(n, c) for n, c in enumerate(run.checkpoints) if c.abandoned and n in kept]
    for position, old in sorted(stays, key=lambda pair: pair[1].step or 0):
        later = [
            n
            for n, c in enumerate(run.checkpoints)
            if n > position and c.phase == old.phase and not (c.abandoned or c.gone)
            and c.step is not None and c.step <= (old.step or 0)
        ]  # fmt: skip
        if later and not old.cut and not any(n in kept or n in found for n in later):
            found[later[0]] = f"shows that step {old.step}, which stays, was abandoned"
    return list(found.items())


def _sharing_files(run: Run, kept: Collection[int]) -> list[tuple[int, str]]:
    """Two entries can name the same file, as after a state file was edited by hand."""
    needed = {file.path for n in kept for save in run.checkpoints[n].saves for file in save.files}
    return [
        (n, "shares a file with a checkpoint that stays")
        for n, c in enumerate(run.checkpoints)
        if n not in kept and any(file.path in needed for save in c.saves for file in save.files)
    ]


def _has_remains(checkpoint: Checkpoint) -> bool:
    return any(save.files or save.directories for save in checkpoint.saves)


def _always(view: Candidates, claims: Claims, allowed: Permissions) -> Kept:
    run = view.run
    pointers = {series.pointer for series in run.series}
    yield view.latest, "latest"
    yield from _phase_ends(run, view.latest)
    reached: dict[str, int] = {}
    for checkpoint in run.checkpoints[: view.latest + 1]:
        if not checkpoint.abandoned and checkpoint.consistent:
            reached[checkpoint.phase] = checkpoint.step or 0
    latest_step = run.checkpoints[view.latest].step or 0

    for n, c in enumerate(run.checkpoints):
        if n > view.latest and not c.cut:
            yield n, "saved after the latest"
        if n != view.latest and any(save.path in pointers for save in c.saves):
            yield n, "a pointer's target"
        if c.step is not None:
            yield from ((n, reason) for reason in claims.steps.get(c.step, ()))
        if c.abandoned and not allowed.abandoned:
            if c.cut:
                yield n, "cut off by a repair (see --include-abandoned)"
            elif c.step is None or c.step > min(latest_step, reached.get(c.phase, -1)):
                yield n, "abandoned above the latest step (see --include-abandoned)"
        for save in c.saves:
            if save.hold:
                yield n, save.hold
            if save.outside:
                yield n, "belongs to another directory"
            if claims.paths:
                yield from ((n, reason) for reason in claims.paths.get(save.path, ()))
            if save.listed or save.presence != "present":
                continue
            remnant = save.problem is not None and save.problem.unfinished
            if not (c.cut or allowed.unlisted or (remnant and allowed.leftovers)):
                yield n, "unlisted (see --include-unlisted)"
            elif c.step is None and not remnant:
                yield n, "unlisted, with no step to place it by"
            elif view.now - (save.mtime or view.now) < allowed.grace:
                yield n, f"unlisted, and under {text.duration(allowed.grace)} old (see --grace)"


def _phase_ends(run: Run, latest: int) -> Kept:
    """The last shared save of each phase, and the last whole one if that is another."""
    ranks_only = all(series.rank is not None for series in run.series)
    last: dict[tuple[str, bool], int] = {}
    for n, c in enumerate(run.checkpoints):
        if c.abandoned or c.gone or c.step is None or rules.half_removed(c):
            continue
        if ranks_only or c.saves[0].rank is None:
            last[c.phase, False] = n
            if c.consistent if ranks_only else rules.shared_is_whole(c):
                last[c.phase, True] = n
    current = run.checkpoints[latest].phase
    return ((n, "last of its phase") for (phase, _), n in last.items() if phase != current)
