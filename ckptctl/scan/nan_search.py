"""Which checkpoints to sample, so that a few reads find where a run turned to NaN."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from ckptctl.analysis import divergence, resume
from ckptctl.errors import StorageError
from ckptctl.model import Checkpoint, Depth, Run
from ckptctl.scan import load, sampling
from ckptctl.scan.load import Scan
from ckptctl.scan.sampling import Sample
from ckptctl.storage import Missing, Storage, is_denied

_ONE_BY_ONE = 12  # so many of the newest are all sampled, before the search takes strides
_MOST_RESTARTS = 12  # that are looked at, of those inside one stretch of NaN saves
VANISHED, DENIED = "files vanished while they were read", "you may not read them"


def tried(checkpoint: Checkpoint) -> bool:
    return checkpoint.sampled or checkpoint.unsampleable is not None


def _sample(storage: Storage, scan: Scan, position: int) -> Sample:
    checkpoint = scan.run.checkpoints[position]
    key = " ".join(f"{save.path} {load.signature(save)}" for save in checkpoint.saves)
    if key not in scan.samples:
        try:
            thorough = scan.depth is Depth.data or scan.hides_nan
            scan.samples[key] = sampling.sample(storage, scan.run.format, checkpoint, thorough)
        except Missing:  # a live job rotates its saves
            return Sample("unknown", VANISHED)
        except StorageError as error:
            if not is_denied(error):
                raise
            return Sample("unknown", DENIED)
    return scan.samples[key]


def shows_by_default(storage: Storage, run: Run, checkpoint: Checkpoint) -> bool:
    """Whether the default sample finds the NaN that a thorough one found."""
    return sampling.sample(storage, run.format, checkpoint).state == "nan"


def _with(scan: Scan, samples: Mapping[int, Sample], between: Iterable[int] = ()) -> Scan:
    checkpoints = [*scan.run.checkpoints]
    for n in between:
        if not tried(checkpoints[n]):
            checkpoints[n] = replace(checkpoints[n], diverged=True)
    for n, sample in samples.items():
        checkpoints[n] = replace(
            checkpoints[n],
            diverged=sample.state == "nan",
            sampled=sample.state != "unknown",
            unsampleable=sample.reason if sample.state == "unknown" else None,
        )
    return replace(scan, run=replace(scan.run, checkpoints=tuple(checkpoints)))


def these(storage: Storage, scan: Scan, positions: Iterable[int]) -> Scan:
    """The scan with each of these checkpoints sampled, if it has weights."""
    known = scan.run.checkpoints
    wanted = [n for n in {*positions} if divergence.has_weights(known[n]) and not tried(known[n])]
    if not wanted:
        return scan
    samples = storage.each(lambda n: _sample(storage, scan, n), wanted)
    return _with(scan, dict(zip(wanted, samples, strict=True)))


def of_every_rank(storage: Storage, scan: Scan, positions: Sequence[int]) -> Scan:
    """As `these`. If a rank that it left out seems NaN, all samples are thorough from here on."""
    scan = these(storage, scan, positions)
    known, format = scan.run.checkpoints, scan.run.format

    def suspect(checkpoint: Checkpoint) -> bool:
        try:
            return sampling.any_rank_suspect(storage, format, checkpoint)
        except StorageError:  # the thorough sample tells why
            return True

    finite = (known[n] for n in positions if known[n].sampled and not known[n].diverged)
    if scan.depth is Depth.data or scan.hides_nan or not any(map(suspect, finite)):
        return scan
    run = replace(
        scan.run, checkpoints=tuple(replace(c, sampled=c.sampled and c.diverged) for c in known)
    )
    return these(storage, replace(scan, run=run, suspect_rank=True, samples={}), positions)


def everything(storage: Storage, scan: Scan) -> Scan:
    return these(storage, scan, range(len(scan.run.checkpoints)))


def _restarts(line: Sequence[Checkpoint]) -> list[int]:
    """In a line that is newest first, those before which the job most likely stopped."""
    times = [c.time or c.saves[0].mtime or 0.0 for c in line]
    waits = [later - earlier for later, earlier in pairwise(times)]
    rises = [(later.step or 0) - (earlier.step or 0) for later, earlier in pairwise(line)]
    usual = median(waits or [0.0])
    signs: dict[int, tuple[bool, float]] = {}
    for n, wait in enumerate(waits):
        other_job = line[n].saves[0].job != line[n + 1].saves[0].job
        new_grid = rises[n + 1 : n + 2] not in ([], [rises[n]])
        if other_job or new_grid or abs(wait - usual) > max(1.0, usual / 2):
            signs[n] = other_job or new_grid, abs(wait - usual)
    return sorted(signs, key=signs.__getitem__, reverse=True)[:_MOST_RESTARTS]


class _Search:
    """Back from a NaN save. Places count from it, along the saves that it descends from."""

    def __init__(self, storage: Storage, scan: Scan, top: int) -> None:
        self._storage, self._scan = storage, scan
        known = scan.run.checkpoints
        earlier = ((n, known[n]) for n in reversed(range(top)))
        self.line = [top] + [
            n
            for n, c in earlier
            if c.phase == known[top].phase and not c.abandoned and divergence.has_weights(c)
        ]
        self.samples: dict[int, Sample] = {}  # by position

    def _state(self, place: int) -> str:
        position = self.line[place]
        self.samples[position] = _sample(self._storage, self._scan, position)
        return self.samples[position].state

    def _narrow(self, nan: int, finite: int) -> int:
        """The place of the oldest NaN save between these two."""
        while finite - nan > 1:
            middle = (nan + finite) // 2
            # Taken for finite if it cannot be sampled: that presumes less of the others.
            nan, finite = (middle, finite) if self._state(middle) == "nan" else (nan, middle)
        return nan

    def _stride(self) -> int:
        nan, place, end = 0, 1, len(self.line)
        while place < end and (state := self._state(place)) != "finite":
            nan = place if state == "nan" else nan
            place += 1 if place < _ONE_BY_ONE else place
        return self._narrow(nan, min(place, end))

    def oldest_nan(self) -> int:
        """Weights that are NaN stay so, unless the job is restarted from finite ones."""
        oldest = self._stride()
        stretch = [self._scan.run.checkpoints[n] for n in self.line[: oldest + 1]]
        finite = (n for n in sorted(_restarts(stretch)) if self._state(n) == "finite")
        return oldest if (place := next(finite, None)) is None else self._narrow(0, place)


def back_from(storage: Storage, scan: Scan, position: int) -> Scan:
    """Sample this checkpoint and, if it is NaN, find how far back that goes."""
    scan = these(storage, scan, [position])
    if not scan.run.checkpoints[position].diverged:
        return scan
    search = _Search(storage, scan, position)
    oldest = search.oldest_nan()
    return _with(scan, search.samples, between=search.line[:oldest])


def for_audit(storage: Storage, scan: Scan) -> Scan:
    """The resume point and the newest weights of each phase and job, or else every checkpoint."""
    if scan.depth is Depth.data:
        return everything(storage, scan)
    if scan.depth < Depth.index:
        return scan
    for n in reversed(divergence.ends(scan.run)):
        checkpoint = scan.run.checkpoints[n]
        if divergence.is_current(checkpoint) and not (tried(checkpoint) or checkpoint.diverged):
            scan = back_from(storage, scan, n)
    while (point := resume.latest(scan.run)) is not None and not tried(scan.run.checkpoints[point]):
        scan = back_from(storage, scan, point)
    return scan
