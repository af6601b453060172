"""What file times suggest. A copy scrambles them, so they only ever warn and keep."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from ckptctl import text
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Finding

LONG = 60.0  # seconds: more than clocks differ by, and less than a restart takes


class Timed(Protocol):
    """A save, of files or of a directory."""

    path: str
    step: int | None
    timestamp: float | None
    branched: bool

    @property
    def time(self) -> float | None: ...
    def keep(self, reason: str, guess: bool = False) -> None: ...


def suspect_rollback(
    folders: Sequence[Timed], in_order: Collection[tuple[str, int]]
) -> list[Finding]:
    """Keep both branches when a lower step was written long after a higher one."""
    timed = [(folder, time) for folder in folders if (time := folder.time) is not None]
    # The saves that the user has put in order count as written at once, until one changes.
    settled = {folder: time for folder, time in timed if (folder.path, int(time)) in in_order}
    at_once = min(settled.values(), default=0.0)
    timed = [(folder, at_once if folder in settled else time) for folder, time in timed]
    times = [time for _, time in timed]
    newest_below = accumulate(times, max)
    oldest_above = reversed(list(accumulate(reversed(times), min)))
    late, overtaken = [], []
    for (folder, time), below, above in zip(timed, newest_below, oldest_above, strict=True):
        if time - above > LONG:
            late.append(folder)
        elif below - time > LONG:
            overtaken.append(folder)
    if not late:
        return []
    source = "recorded" if all(folder.timestamp for folder in late + overtaken) else "file"
    for folder in late + overtaken:
        folder.branched = True
        folder.keep(f"{source} times suggest a rollback, and it is on one of the branches", True)
    return [
        Finding(
            "rollback",
            "warning",
            f"By {source} times, {text.steps(_steps(late))} came after"
            f" {text.steps(_steps(overtaken))}:"
            " a rollback, a reused directory, or a copy that did not keep times.",
            "Prune keeps both branches until you name the step to go on from:"
            " run `ckptctl repair` with `--to STEP`. After a copy, that is the highest.",
            steps=_steps(late + overtaken),
        )
    ]


def suspect_overwrite(folders: Sequence[Folder]) -> list[Finding]:
    """Trainers save a step again in place, under the marker that the first attempt left."""
    finished = [f for f in folders if f.finished and f.usable and f.timestamp is None]
    marked = [folder.file(folder.own[0]).mtime for folder in finished]
    gaps = sorted(abs(b - a) for a, b in pairwise(marked))
    # Reaching a step again takes an interval of training, which a slow rank or copy does not.
    usual = gaps[len(gaps) // 2] if gaps else float("inf")
    torn = []
    for at, folder in enumerate(finished):
        # A prune widens the usual interval, but not the one to the save that this keeps.
        interval = min(usual, abs(marked[at] - marked[at - 1])) if at else usual
        if (folder.time or 0) - marked[at] > max(LONG, interval):
            torn.append(folder)
            if at:
                reason = f"file times suggest that {folder.name} is partly rewritten"
                finished[at - 1].keep(reason, guess=True)
    if not torn:
        return []
    return [
        Finding(
            "mixed-attempts",
            "warning",
            f"At {text.steps(_steps(torn))}, some files are much newer than the one that marks"
            " the save as complete. It may hold parts of two attempts.",
            "No checksum spans files, so `verify` cannot tell. Prune keeps the save before it.",
            steps=_steps(torn),
        )
    ]


def _steps(folders: Sequence[Timed]) -> tuple[int, ...]:
    return tuple(sorted({folder.step for folder in folders if folder.step is not None}))
