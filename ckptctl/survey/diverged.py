"""What to tell the user of a run that turned to NaN: where, the loss before it, the way back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ckptctl import text
from ckptctl.analysis import divergence, resume
from ckptctl.analysis.damage import numbers
from ckptctl.errors import StorageError
from ckptctl.formats.base import Options
from ckptctl.model import Checkpoint, Finding, Run
from ckptctl.scan import archived
from ckptctl.scan.load import Scan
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


def _last_finite(storage: Storage, scan: Scan, last: int) -> tuple[str, Checkpoint | None]:
    """A sentence on that save, and an earlier one to resume from if the loss shows it ruined."""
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
    resumable = (known[n] for n in reversed(own) if n <= (sane or 0) and known[n].consistent)
    return f"{said}.", None if sane is None else next(resumable, None)


def _named(checkpoint: Checkpoint) -> str:
    if checkpoint.step is None:
        return text.printable(text.name(checkpoint.saves[0].path))
    return f"step {checkpoint.step}"


def _where(nan: Sequence[Checkpoint]) -> str:
    steps = numbers(c.step for c in nan)
    return text.steps(steps) if steps else text.some([_named(c) for c in nan], 2)


def _in_the_archive(scan: Scan, last: Checkpoint | None, nan: Checkpoint) -> str:
    """Saves that `archive` took are not sampled, and may be the last finite ones."""
    above = -1 if last is None else last.step or 0
    gone = (one.what for one in archived.away(scan) if one.what.phase == nan.phase)
    if steps := [one.step for one in gone if above < (one.step or 0) < (nan.step or 0)]:
        restore = f"ckptctl restore {text.quote(scan.run.path)} {steps[-1]}"
        return f" The archive has {text.steps(steps)}, which may be finite too ({restore})."
    return ""


def _way_back(run: Run, chosen: int | None, sane: Checkpoint | None) -> str:
    path = text.quote(run.path)
    if chosen is None:
        return f"ckptctl ls {path}"
    point = run.checkpoints[chosen]
    if point.step is None:
        return f"Have the job load {text.quote(point.saves[0].path)}."
    command = f"ckptctl repair {path} --to {point.step}"
    if sane is None or sane.step in (None, point.step):
        return command
    return f"To go back: {command}, or --to {sane.step} for the last save before the loss rose."


def at_the_end(storage: Storage, scan: Scan, chosen: int | None) -> Finding | None:
    """The error for a run whose newest saves are NaN."""
    run = scan.run
    if not (nan := divergence.passed_over(run, chosen)):
        return None
    first = run.checkpoints.index(nan[0])
    finite = [
        n
        for n, c in enumerate(run.checkpoints[:first])
        if (n == chosen or (c.sampled and c.phase == nan[0].phase))
        and not (c.diverged or c.abandoned)
    ]
    last = run.checkpoints[finite[-1]] if finite else None
    said, sane = _last_finite(storage, scan, finite[-1]) if finite else (_NONE, None)
    message = f"The weights are NaN at {_where(nan)}. {said}{_in_the_archive(scan, last, nan[0])}"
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
        yield Finding("unchecked", "info", unsampled(reason))


def unsampled(reason: str) -> str:
    return f"NaN weights would not show, since they cannot be sampled: {reason}."
