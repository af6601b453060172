"""What to tell the user of a run that turned to NaN: where, the loss before it, the way back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ckptctl import text
from ckptctl.analysis import divergence, resume
from ckptctl.analysis.damage import numbers
from ckptctl.errors import StorageError
from ckptctl.formats.base import Options
from ckptctl.model import Checkpoint, Finding, Run
from ckptctl.scan import archived
from ckptctl.scan.load import Scan
from ckptctl.scan.sampling import IN_A_TIER
from ckptctl.storage import Storage, Tree

_RUINED = 10  # times the loss of the saves before. Noise does not come near, and a blow-up passes
_JUDGED = 10  # saves whose loss is compared
_LOG_BYTES = 16 << 20  # of event files: some seconds to read, and a job may be waiting to start
_NONE = "No save that they follow is known to be finite."


def _loss(storage: Storage, scan: Scan, shown: Sequence[int]) -> tuple[str, dict[int, float]]:
    """The name of a loss, and its values by position. Only advice, so no log is worth an error."""
    from ckptctl.metrics import lookup, places

    run, tree, known = scan.run, Tree(storage), scan.run.checkpoints
    with suppress(StorageError):
        size = sum(log.file.size for log in places.find(tree, run, Options()).files)
        logs = lookup.RunLogs(tree, run, Options(), scan.history)
        if size <= _LOG_BYTES and (loss := logs.loss()):
            return loss.name, {n: v for n in shown if (v := loss.of(known[n])) is not None}
    return "loss", {n: known[n].metrics["loss"] for n in shown if "loss" in known[n].metrics}


def last_sane(losses: Mapping[int, float]) -> int | None:
    """The place before the loss blew up, if it did and never came back."""
    places = sorted(losses)
    for n in range(1, len(places)):
        limit = _RUINED * max(abs(losses[place]) for place in places[:n][-divergence.KEPT :])
        if limit > 0 and not any(losses[place] <= limit for place in places[n:]):
            return places[n - 1]
    return None


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}"


def _last_finite(run: Run, chosen: int | None, nan: Checkpoint) -> int | None:
    finite = (
        n
        for n, c in enumerate(run.checkpoints[: run.checkpoints.index(nan)])
        if (n == chosen or (c.sampled and c.phase == nan.phase)) and not (c.diverged or c.abandoned)
    )
    return max(finite, default=None)


def _by_the_loss(storage: Storage, scan: Scan, last: int) -> tuple[str, int | None]:
    """A sentence on the last finite save, and one to resume from if the loss shows it ruined."""
    known = scan.run.checkpoints
    own = [
        n
        for n, c in enumerate(known[: last + 1])
        if c.phase == known[last].phase and divergence.has_weights(c)
        and not (c.abandoned or c.diverged)
    ]  # fmt: skip
    name, values = _loss(storage, scan, own[-_JUDGED:])
    sane = last_sane(values)
    values = {n: value for n, value in values.items() if n == sane or n in own[-divergence.KEPT :]}
    verdict = (
        "may be ruined already, as such saves often are" if sane is None else "looks ruined already"
    )
    said = f"The last finite save, {_named(known[last])}, {verdict}"
    if shown := [f"{_number(value)} at {known[n].step}" for n, value in sorted(values.items())]:
        said += f"{';' if sane is None else ':'} {text.printable(name)} was {', '.join(shown)}"
    resumable = (n for n in reversed(own) if n <= (sane or 0) and known[n].consistent)
    return f"{said}.", None if sane is None else next(resumable, None)


def before_ruin(storage: Storage, scan: Scan, chosen: int | None) -> int | None:
    """The position of the save that `at_the_end` advises in place of the last finite one."""
    nan = divergence.passed_over(scan.run, chosen)
    last = _last_finite(scan.run, chosen, nan[0]) if nan else None
    return None if last is None else _by_the_loss(storage, scan, last)[1]


def _named(checkpoint: Checkpoint) -> str:
    if checkpoint.step is None:
        return text.printable(text.name(checkpoint.saves[0].path))
    return f"step {checkpoint.step}"


def _where(nan: Sequence[Checkpoint]) -> str:
    steps = numbers(c.step for c in nan)
    return text.steps(steps) if steps else text.some([_named(c) for c in nan], 2)


def _elsewhere(scan: Scan, last: Checkpoint | None, nan: Checkpoint) -> Iterator[str]:
    """Saves in an archive or the trash are not sampled, and may be the last finite ones."""
    root, above = scan.run.path, -1 if last is None else last.step or 0

    def between(steps: Iterable[int | None]) -> tuple[int, ...]:
        return numbers(step for step in steps if above < (step or 0) < (nan.step or 0))

    gone = (one.what for one in archived.away(scan))
    if steps := between(one.step for one in gone if one.phase == nan.phase):
        restore = f"ckptctl restore {text.quote(root)} {steps[-1]}"
        yield f"The archive has {text.steps(steps)}, which may be finite ({restore})."
    for change in reversed(scan.changes):
        trashed = change.kind.removes_saves and change.kind.can_be_undone
        if trashed and change.stage == "finished" and (steps := between(change.steps)):
            undo = change.undo_command(root)
            yield f"The trash has {text.steps(steps)}, which may be finite ({undo})."
            return


def _way_back(run: Run, chosen: int | None, sane: int | None) -> str:
    path = text.quote(run.path)
    if chosen is None:
        return f"ckptctl ls {path}"
    point = run.checkpoints[chosen]
    if point.step is None:
        return f"Have the job load {text.quote(point.saves[0].path)}."
    command = f"ckptctl repair {path} --to {point.step}"
    if sane is None or (step := run.checkpoints[sane].step) in (None, point.step):
        return command
    return f"To go back: {command}, or --to {step} for the last save before the loss rose."


def at_the_end(storage: Storage, scan: Scan, chosen: int | None) -> Finding | None:
    """The error for a run whose newest saves are NaN."""
    run = scan.run
    if not (nan := divergence.passed_over(run, chosen)):
        return None
    finite = _last_finite(run, chosen, nan[0])
    last = None if finite is None else run.checkpoints[finite]
    said, sane = (_NONE, None) if finite is None else _by_the_loss(storage, scan, finite)
    more = [*_elsewhere(scan, last, nan[0])]
    if not more and nan[0] is run.checkpoints[0]:
        more = [divergence.LOOK_ELSEWHERE]
    message = " ".join([f"The weights are NaN at {_where(nan)}.", said, *more])
    steps = numbers(c.step for c in (last, *nan) if c)
    return Finding("diverged", "error", message, _way_back(run, chosen, sane), steps=steps)


def findings(storage: Storage, scan: Scan) -> Iterator[Finding]:
    run = scan.run
    if not any(c.diverged or c.unsampleable for c in run.checkpoints):
        return
    chosen = resume.latest(run)
    if newest := at_the_end(storage, scan, chosen):
        yield newest
    told = {id(checkpoint) for checkpoint in divergence.passed_over(run, chosen)}
    by_phase: dict[str, list[Checkpoint]] = {}
    for c in run.checkpoints:
        if c.diverged and divergence.is_current(c) and id(c) not in told:
            by_phase.setdefault(c.phase, []).append(c)
    several = len({c.phase for c in run.checkpoints}) > 1
    for phase, nan in by_phase.items():
        of = f" of {text.printable(phase)}" if several and phase else ""
        yield Finding(
            "diverged",
            "warning",
            f"Apart from the newest saves, the weights are NaN at {_where(nan)}{of}.",
            "No keep rule counts them. To let them go, prune with --include-diverged.",
            steps=numbers(c.step for c in nan),
        )
    for reason in dict.fromkeys(c.unsampleable for c in run.checkpoints if c.unsampleable):
        if reason != IN_A_TIER:  # which has a note of its own
            yield Finding("unchecked", "info", unsampled(reason))


def unsampled(reason: str) -> str:
    return f"NaN weights would not show, since they cannot be sampled: {reason}."
