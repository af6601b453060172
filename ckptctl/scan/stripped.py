"""The saves whose lack of resume state a `strip` on record accounts for.

A save's own mark tells only once the optimizer is wholly gone, and loose files have no mark.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckptctl.model import Run, Save
from ckptctl.records.journal import Change


def recorded(run: Run, root: str, changes: Sequence[Change]) -> dict[str, Save]:
    strips = [change for change in changes if change.kind.strips_saves]
    saves = {s.path: s for c in run.checkpoints for s in c.saves} if strips else {}
    found = {}
    for change in strips:
        for entry in change.saves:
            save = saves.get(f"{root}/{entry.path}")
            if save is None or not save.weights_whole or save.unjudged:
                continue
            # The entry's marker is the first file to go and the last to come back.
            begun = all(file.path != f"{root}/{entry.marker}" for file in save.files)
            # A store dates a file by its last move. Any other new file is of a new save.
            same = change.stage == "undoing" or (save.mtime or 0) <= (entry.mtime or 0)
            if begun and same and not (save.problem and save.problem.unreachable):
                found[save.path] = save._replace(problem=None, weights_only=True, stripped=True)
    return found
