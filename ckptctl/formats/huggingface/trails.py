"""Reduce the `log_history` of a run's last save to digests. A resume copies every row of it."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import suppress

from ckptctl import text
from ckptctl.formats.huggingface import names, records
from ckptctl.formats.trail import Mark, Trail
from ckptctl.model import Run
from ckptctl.storage import Archived, Storage

_MARKS, _LAST_ROWS = 200, 20


def read(storage: Storage, run: Run, steps: Collection[int]) -> Trail | None:
    """`steps` are those of all its saves, the removed ones too."""
    last = (c.saves[0] for c in reversed(run.checkpoints) if c.weights_whole and not c.abandoned)
    save = next(last, None)
    if save is None or save.job or not steps:
        return None
    files = {text.name(file.path): file for file in save.files}
    with suppress(Archived):
        if state := records.read_state(storage, files.get(names.STATE)):
            settings = records.read_settings(storage, files.get(names.ARGUMENTS))
            return _trail(state, settings, sorted({*steps}))
    return None


def _trail(state: records.State, settings: records.Settings, steps: list[int]) -> Trail:
    marks, first = [*_marks(state.history, state.step)], steps[0]
    interval = _interval(state, settings, steps)
    implied = range(first, state.step, interval)[-_MARKS:] if interval else ()
    ends = [mark.first for mark in marks]
    saved = sorted({*steps, *(s for s in implied if interval and not s % interval)})
    saves = [
        (s, marks[n - 1].digest) for s in saved if s <= state.step and (n := bisect_right(ends, s))
    ]
    earlier = [mark for mark in marks if mark.first < first]
    # A parent saved where this job would have, unless the arguments changed with the resume.
    on_grid = [m for m in earlier if interval and m.last // interval * interval >= m.first]
    before = sorted({*on_grid[-_MARKS:], *earlier[-_LAST_ROWS:]}, key=lambda mark: mark.first)
    limit = settings.get("save_total_limit")
    return Trail(
        first,
        interval,
        rotated=not settings or (isinstance(limit, int) and 0 < limit <= len(steps)),
        output=_text(settings.get("output_dir")),
        resumed=_text(settings.get("resume_from_checkpoint")),
        saves=tuple(saves),
        before=tuple(before),
    )


def _text(value: object) -> str | None:
    return text.printable(value[-1000:]) if isinstance(value, str) else None


def _interval(state: records.State, settings: records.Settings, steps: list[int]) -> int | None:
    strategy = settings.get("save_strategy")
    every = state.epoch_steps if strategy == "epoch" else state.save_steps
    if strategy not in ("steps", "epoch") or not every:
        return None
    # The job's last save comes when it ends.
    return every if all(not step % every or step == state.step for step in steps) else None


def _marks(history: object, end: int) -> Iterator[Mark]:
    """One for each row, from the first that has a loss: rates alone are equal in a whole sweep."""
    entries = history if isinstance(history, list) else ()
    rows = [row for row in entries if isinstance(row, dict) and type(row.get("step")) is int]
    digest, telling, timed = hashlib.sha256(), False, False
    for n, row in enumerate(rows):
        step, following = row["step"], rows[n + 1]["step"] if n + 1 < len(rows) else end + 1
        if not 0 <= step <= following:
            return
        digest.update(repr(sorted(row.items())).encode())
        if not (telling and timed):
            keys = [k for k, v in row.items() if isinstance(v, float) and v and math.isfinite(v)]
            telling = telling or any(key.endswith("loss") for key in keys)
            timed = timed or any(key.endswith("_per_second") for key in keys)
        if telling:
            yield Mark(digest.hexdigest()[:16], step, max(step, following - 1), timed)
