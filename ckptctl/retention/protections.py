"""Every reason to leave something where it is, whatever the policy says."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import Flag, auto
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import divergence
from ckptctl.analysis.timeline import last_write
from ckptctl.model import STRIPPED, Checkpoint, Depth, Leftover, Run, Save
from ckptctl.retention import diverged, rules
from ckptctl.retention.facts import Claims, Facts, Permissions, Trashed


class Stops(Flag):
    """What a protection stands in the way of."""

    PRUNE = auto()  # and every other fate that goes by keep rules
    STRIP = auto()
    ARCHIVE = auto()
    RETIRE = auto()  # the archiving of a whole run, which takes its latest too
    EMPTYING = auto()
    MOVE = auto()  # unless the job is known to have stopped
    UNASKED_MOVE = auto()  # unless the user named the step to go back to
    SILENT_MOVE = auto()  # the move goes ahead with a warning, since it can be undone
    ANY_MOVE = auto()
    REMOVAL = auto()  # as PRUNE, though not a strip, which leaves the weights where they are


class Protection(NamedTuple):
    subject: int | str  # a checkpoint's position in the run, or the path of anything else
    reason: str
    stops: Stops = Stops.PRUNE


TOO_YOUNG = "it is too recent for --older-than"
_LEAVING = Stops.PRUNE | Stops.RETIRE
_NEEDED = _LEAVING | Stops.EMPTYING | Stops.SILENT_MOVE


def protections(facts: Facts, allowed: Permissions) -> Iterator[Protection]:
    run, latest = facts.run, facts.latest
    if latest is not None:
        yield from _by_place(run, latest, allowed)
    yield from _before_the_nan(facts)
    for n, checkpoint in enumerate(run.checkpoints):
        yield from _by_content(n, checkpoint)
        for save in checkpoint.saves:
            yield from _of_save(n, save, facts, allowed)
            if not save.listed and save.presence == "present":
                yield from _unlisted(n, checkpoint, save, facts.now, allowed)
    if not allowed.doubtful:
        yield from _whole_in_the_given_world(run)
    for stray in facts.strays:
        yield from _of_save(stray.path, stray, facts, allowed)
        if stray.unjudged:
            yield Protection(stray.path, _cannot_judge(stray.unjudged), Stops.UNASKED_MOVE)
    for leftover in run.leftovers:
        yield from _of_leftover(leftover, facts, allowed)
    for trashed in facts.trash:
        yield from _of_trash(trashed, facts)
        for opt_in in trashed.opt_in:
            yield from _not_opted_in(trashed.path, opt_in, allowed, Stops.EMPTYING)


def _before_the_nan(facts: Facts) -> Iterator[Protection]:
    trashed_steps = [step for trashed in facts.trash for step in trashed.steps]
    held = [(one, diverged.reason(one)) for one in diverged.in_force(facts.run, facts.recorded)]
    for path, one in facts.claims.diverged:
        if not divergence.is_past(facts.run.checkpoints, one):
            held.append((one, f"{diverged.reason(one)} in {path}"))
    for one, reason in held:
        for n in diverged.in_the_run(facts.run, one):
            yield Protection(n, reason, Stops.PRUNE | Stops.SILENT_MOVE)
        # A prune may have put them in the trash before the job turned to NaN.
        needed = diverged.last_steps(one, trashed_steps)
        for trashed in (trashed for trashed in facts.trash if needed.intersection(trashed.steps)):
            yield Protection(trashed.path, f"it holds {reason}", Stops.EMPTYING)


def _by_place(run: Run, latest: int, allowed: Permissions) -> Iterator[Protection]:
    """What a checkpoint's place in the run makes it."""
    yield Protection(latest, "latest")
    current = [(n, c) for n, c in enumerate(run.checkpoints) if not c.abandoned]
    judged = [(n, c) for n, c in reversed(current) if not (c.unjudged or c.diverged)]
    resumable = next((n for n, c in judged if n <= latest and c.consistent and not c.barred), None)
    if resumable is not None and resumable != latest:
        yield Protection(resumable, "the newest that is known to be whole")
    weights = next((n for n, c in judged if c.weights_whole), latest)
    if weights not in (latest, resumable):
        yield Protection(weights, "the newest whole weights")
    yield from _phase_ends(run, latest)

    pointers = {series.pointer for series in run.series}
    reached = {c.phase: c.step or 0 for n, c in current if n <= latest and c.consistent}
    latest_step = run.checkpoints[latest].step or 0
    for n, c in enumerate(run.checkpoints):
        if n > latest and c.diverged and not c.abandoned:
            if not allowed.diverged:
                yield Protection(n, diverged.STAYS)
        elif n > latest and not c.cut:
            yield Protection(n, "saved after the latest")
        if n != latest and any(save.path in pointers for save in c.saves):
            yield Protection(n, "the trainer would load it")
        if c.abandoned and not allowed.abandoned:
            if c.cut:
                yield Protection(n, "abandoned by a repair (see --include-abandoned)")
            elif c.step is None or c.step > min(latest_step, reached.get(c.phase, -1)):
                yield Protection(n, "abandoned above the latest step (see --include-abandoned)")


def _phase_ends(run: Run, latest: int) -> Iterator[Protection]:
    """Of each other phase: the last shared save, the last whole one, and the last weights."""
    ranks_only = all(series.rank is not None for series in run.series)
    last: dict[tuple[str, str], int] = {}
    for n, c in enumerate(run.checkpoints):
        if c.abandoned or c.gone or c.step is None or rules.half_removed(c) or c.diverged:
            continue
        if ranks_only or c.saves[0].rank is None:
            last[c.phase, "save"] = n
            if c.consistent if ranks_only else rules.shared_is_whole(c):
                last[c.phase, "whole"] = n
            if c.weights_whole:
                last[c.phase, "weights"] = n
    current = run.checkpoints[latest].phase
    return (
        Protection(n, "last of its phase") for (phase, _), n in last.items() if phase != current
    )


def _whole_in_the_given_world(run: Run) -> Iterator[Protection]:
    extra = {save.series for c in run.checkpoints for save in c.saves if save.extra_rank}
    for n, c in enumerate(run.checkpoints) if extra else ():
        whole = sum(save.whole and not save.extra_rank for save in c.saves)
        if not c.consistent and whole == len(run.series) - len(extra):
            yield Protection(n, "whole if --world-size is right (see --include-doubtful)")


def _by_content(n: int, checkpoint: Checkpoint) -> Iterator[Protection]:
    # What a crash tore is what a repair is for. Anything else, someone meant to have.
    torn = any(_torn(save, checkpoint.ranks) for save in checkpoint.saves)
    move = Stops.SILENT_MOVE if torn else Stops.UNASKED_MOVE
    if checkpoint.unjudged:
        yield Protection(n, _cannot_judge(checkpoint.unjudged), Stops.PRUNE | move)
    elif checkpoint.weights_whole:
        yield Protection(n, "its weights are whole", move)


def _cannot_judge(what: str) -> str:
    return f"it holds {what}, which ckptctl cannot judge"


def _torn(save: Save, ranks: Sequence[int]) -> bool:
    """A write was cut short. Not so if a file is absent for every rank, or is never missed."""
    problem = save.problem
    if problem is None:
        return not save.listed  # the job stopped before it wrote its state file
    if not save.files if save.unjudged else problem.loads_anyway:
        return False
    return (
        problem.unfinished
        or problem.depth > Depth.files
        or set() < {*problem.ranks} < {*ranks}
        or not all(file.size for file in save.files)
    )


def _of_save(
    subject: int | str, save: Save, facts: Facts, allowed: Permissions
) -> Iterator[Protection]:
    if save.hold and not save.hold_is_guess:
        yield Protection(subject, save.hold)
    elif save.hold and not allowed.doubtful and save.presence != "pruned":
        yield Protection(subject, f"{save.hold} (see --include-doubtful)")
    if save.like_export and save.weights_whole and not allowed.doubtful:
        yield Protection(subject, "it may be an exported model (see --include-doubtful)", _LEAVING)
    yield from _not_opted_in(subject, save.opt_in, allowed)
    if save.outside:
        yield Protection(subject, "belongs to another directory", _LEAVING)
    if facts.claims.steps or facts.claims.paths:
        yield from _claimed(subject, facts.claims, [save.step], paths_of(save))
    if save.step is not None and not allowed.doubtful:
        for reason in facts.claims.guesses.get(save.step, ()):
            yield Protection(subject, f"{reason} (see --include-doubtful)", _NEEDED)
    if facts.claims.bases and save.presence == "present":
        yield from _as_base(subject, save, facts.claims, allowed)
    if save.problem and save.problem.unfinished:
        # Saves can overlap, so one below the latest may still be being written.
        written = last_write(save)
        if written is None and save.directories and facts.live:
            yield Protection(subject, "empty, and the job may be about to fill it (see --stopped)")
        elif written is not None and facts.now - written < allowed.grace:
            reason = f"unfinished, and {_recent(allowed)}"
            yield Protection(subject, reason, _LEAVING | Stops.MOVE)
    if _saved_over_strip(save) and facts.now - (save.mtime or 0) < allowed.grace:
        reason = f"changed since it was stripped, and {_recent(allowed)}"
        yield Protection(subject, reason, _LEAVING | Stops.MOVE)


def _as_base(
    subject: int | str, save: Save, claims: Claims, allowed: Permissions
) -> Iterator[Protection]:
    places = {save.path, *(file.path.rpartition("/")[0] for file in save.files + save.user_files)}
    leaving = Stops.REMOVAL | Stops.RETIRE | Stops.EMPTYING | Stops.SILENT_MOVE
    for reason, guess in (need for path in sorted(places) for need in claims.bases.get(path, ())):
        if not guess:
            yield Protection(subject, reason, leaving | Stops.ANY_MOVE)
        elif not allowed.doubtful:
            yield Protection(subject, f"{reason} (see --include-doubtful)", leaving)


def _saved_over_strip(save: Save) -> bool:
    """Until the job has written all of it again, the old mark makes it look settled."""
    if save.whole and not save.weights_only:
        return False
    marks = (file for file in save.files if not file.size and STRIPPED in file.path)
    return any(mark.mtime < (save.mtime or 0) for mark in marks)


def _not_opted_in(
    subject: int | str, opt_in: str | None, allowed: Permissions, stops: Stops = _LEAVING
) -> Iterator[Protection]:
    if opt_in and allowed.formats is not None and opt_in not in allowed.formats:
        reason = f"in a folder of runs it goes only if --formats has {opt_in}, or is all"
        yield Protection(subject, reason, stops)


def _recent(allowed: Permissions) -> str:
    return f"written in the last {text.duration(allowed.grace)} (see --grace)"


def _unlisted(
    n: int, checkpoint: Checkpoint, save: Save, now: float, allowed: Permissions
) -> Iterator[Protection]:
    remnant = save.problem is not None and save.problem.unfinished
    if not (checkpoint.cut or allowed.unlisted or (remnant and allowed.leftovers)):
        yield Protection(n, "unlisted (see --include-unlisted)")
    elif checkpoint.step is None and not remnant:
        yield Protection(n, "unlisted, and has no step in its name")
    elif now - (save.mtime or now) < allowed.grace:
        yield Protection(n, f"unlisted, and {_recent(allowed)}")


def _of_leftover(leftover: Leftover, facts: Facts, allowed: Permissions) -> Iterator[Protection]:
    path = leftover.path
    if not allowed.leftovers:
        yield Protection(path, "a leftover (see --leftovers)")
    yield from _not_opted_in(path, leftover.opt_in, allowed)
    if leftover.archived:
        yield Protection(path, "it is in an archive tier")
    if not leftover.files and facts.live:
        yield Protection(path, "empty, and the job may be about to fill it (see --stopped)")
    if any(facts.now - file.mtime < allowed.grace for file in leftover.files):
        yield Protection(path, _recent(allowed))
    yield from _claimed(path, facts.claims, (), paths_of(leftover))


def _of_trash(trashed: Trashed, facts: Facts) -> Iterator[Protection]:
    run, path = facts.run, trashed.path
    here = [*trashed.directories, *(file.path for file in trashed.files)]
    yield from _claimed(path, facts.claims, trashed.steps, [*trashed.origins, *here])
    for step in (step for step in trashed.steps if step is not None):
        for reason in facts.claims.guesses.get(step, ()):
            yield Protection(path, reason, Stops.EMPTYING)
    for origin in () if trashed.state_only else trashed.origins:
        for need in facts.claims.bases.get(origin, ()):
            yield Protection(path, need.reason, Stops.EMPTYING)
    pointers = (p for series in run.series for p in (series.pointer, *series.other_pointers))
    if any(pointer in trashed.origins and _dangles(run, pointer) for pointer in pointers):
        yield Protection(path, "the trainer's pointer names a save in it", Stops.EMPTYING)
    if trashed.closed:  # half emptied, it could not be undone either
        yield Protection(
            path, f"only its owner or root can change {trashed.closed}", Stops.EMPTYING
        )
    if trashed.format not in (None, run.format):
        reason = f"it came from the {trashed.format} run in this directory"
        yield Protection(path, reason, Stops.EMPTYING)
    elif not (whole := [c for c in run.checkpoints if _is_sound(c)]):
        reason = "the run has no checkpoint that is known to be whole, and this may hold one"
        yield Protection(path, reason, Stops.EMPTYING)
    elif _holds_more(trashed, [save for c in whole for save in c.saves], run.path):
        reason = "it may hold optimizer state or a role that no checkpoint in the run has"
        yield Protection(path, reason, Stops.EMPTYING)
    for file in trashed.files:
        if file.path in trashed.not_ours:
            reason = "files that are yours, another run's, unjudged, or a job's last weights"
            yield Protection(file.path, reason, Stops.EMPTYING)


def _is_sound(c: Checkpoint) -> bool:
    elsewhere = any(save.outside for save in c.saves)
    return (
        c.consistent
        and c.weights_whole
        and not (c.abandoned or c.barred or c.unjudged or c.diverged or elsewhere)
    )


def _holds_more(trashed: Trashed, left: Sequence[Save], root: str) -> bool:
    """Saves in the trash are not read, so their files' names and sizes must tell."""
    if not all(save.directories for save in left):
        return False
    names = (file.path[len(save.path) + 1 :] for save in left for file in save.files)
    have = {part for name in names for part in _telling(name)}
    sizes: Counter[str] = Counter()
    series = left[0].path[len(root) + 1 :].rpartition("/")[0]  # where saves lie below the run
    for file in (file for file in trashed.files if file.path not in trashed.not_ours):
        inside = file.path[len(trashed.path) + 1 :].removeprefix(f"{series}/")
        save, _, name = inside.partition("/")
        if not have.issuperset(_telling(name)):
            return True
        sizes[save] += file.size
    bare = all(save.no_optimizer for save in left)
    return bare and max(sizes.values(), default=0) > 1.25 * max(save.bytes for save in left)


def _telling(name: str) -> Iterator[tuple[str, bool]]:
    """The part of a save that a file is in, and again if it is that part's optimizer."""
    part = name.partition("/")[0] if "/" in name else ""
    part = re.sub(r"step[0-9]+$", "step", part)  # a part may be named for its save's step
    yield from {(part, False), (part, "optim" in name)}


def too_young(trashed: Trashed, now: float, older_than: float) -> Iterator[Protection]:
    """By the record, since a move keeps a file's time and a copy resets it."""
    if trashed.time is None:
        reason = "no record says how old it is (see --older-than)"
        yield Protection(trashed.path, reason, Stops.EMPTYING)
    elif now - trashed.time <= older_than:
        yield Protection(trashed.path, TOO_YOUNG, Stops.EMPTYING)


def _dangles(run: Run, pointer: str | None) -> bool:
    return not any(s.path == pointer and s.files for c in run.checkpoints for s in c.saves)


def paths_of(item: Save | Leftover) -> list[str]:
    """The paths by which something may claim it."""
    files = [file.path for file in item.files]
    return [item.path, item.path.rpartition("/")[0], *item.directories, *files]


def _claimed(
    subject: int | str, claims: Claims, steps: Iterable[int | None], paths: Iterable[str]
) -> list[Protection]:
    reasons: list[str] = []
    for step in steps:
        if step is not None:
            reasons += claims.steps.get(step, ())
    for path in paths:
        reasons += claims.paths.get(path, ())
    return [Protection(subject, reason, _NEEDED) for reason in reasons]
