"""End a change that was interrupted, without carrying out the rest of it."""

from __future__ import annotations

from dataclasses import replace

from ckptctl.changes.common import LockedRun, content
from ckptctl.records.journal import Change


def close(job: LockedRun, change: Change) -> None:
    """No save is touched. The record keeps only what really happened."""
    saves = (save for checkpoint in job.scan.run.checkpoints for save in checkpoint.saves)
    whole = {job.relative(save.path) for save in saves if save.whole}
    entries = [e for e in change.saves if not (change.kind.removes_saves and e.path in whole)]
    if change.kind.strips_saves:
        saves = (save for checkpoint in job.scan.run.checkpoints for save in checkpoint.saves)
        there = {job.relative(file.path) for save in saves for file in save.files}
        entries = [entry for entry in entries if entry.marker not in there]
    now = (content(job.storage, job.root, edit.path) == edit.before for edit in change.edits)
    if change.edits and all(now):  # no pointer has moved, so nothing is cut off
        entries = [entry for entry in entries if entry.target is None]
    job.record(replace(change.only(entries), stage="finished"))
