"""Read every byte of saves, spread over workers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ckptctl.formats import registry
from ckptctl.formats.base import Part
from ckptctl.model import Depth, Problem, Save, Verdict
from ckptctl.scan import checks, corruption, load, tiers
from ckptctl.scan.load import Result, Scan
from ckptctl.scan.workers import Workers
from ckptctl.storage import Archived, Missing, Storage

_TASK_BYTES = 32 << 20
_TASK_SAVES = 64
_ALL = "all"

Key = tuple[str, str, str]  # a save's path and signature, and a part's key


class _Piece(NamedTuple):
    save: Save
    part: Part | None  # None: the whole of a small save

    @property
    def key(self) -> Key:
        return self.save.path, load.signature(self.save), self.part.key if self.part else _ALL

    @property
    def bytes(self) -> int:
        return self.part.bytes if self.part else self.save.checked_bytes


class _Stopped(Exception):
    pass


def _silent(_: int) -> None:
    return None


def _check(
    storage: Storage, format: str, progress: Callable[[int], None], task: Sequence[_Piece]
) -> list[Problem | None]:
    fmt = registry.get(format)

    def one(save: Save, part: Part | None) -> Problem | None:
        try:
            parts = [part] if part else fmt.data_parts(storage, save)
            problem = corruption.first_fault(storage, format, save, parts, progress)
            files = save.files + save.also_checked
            # Bytes that were being rewritten are no evidence of rot.
            if problem and any(storage.stat(file.path) != file for file in files):
                return Problem("it changed while it was read", Depth.files, unfinished=True)
            return problem
        except Missing:
            # A worker that lacks the mount must not pass for a save that was swept.
            if storage.kind(save.path.rpartition("/")[0]) is None:
                raise
            return checks.VANISHED
        except Archived:
            return tiers.UNREADABLE

    return [one(*piece) for piece in task]


def verify(
    storage: Storage,
    scan: Scan,
    saves: Sequence[Save],
    workers: Workers,
    progress: Callable[[int], None] = _silent,
    done: Collection[Key] = (),
    passed: Callable[[list[Key]], None] | None = None,
) -> Scan:
    """Check saves that passed `index`. `done` is skipped, and `passed` hears of each task."""
    fmt = registry.get(scan.run.format)
    problems: dict[str, Problem] = {}

    def pieces(save: Save) -> list[_Piece]:
        try:
            parts = fmt.data_parts(storage, save) if save.checked_bytes > _TASK_BYTES else None
        except (Missing, Archived):
            parts = None
        return [_Piece(save, None)] if parts is None else [_Piece(save, part) for part in parts]

    def tasks() -> Iterator[list[_Piece]]:
        batch, size = list[_Piece](), 0
        for save in reversed(saves):  # the newest matter most if this is interrupted
            for piece in pieces(save):
                if piece.key in done or save.path in problems:  # the weights' parts came first
                    progress(piece.bytes)
                    continue
                batch.append(piece)
                size += piece.bytes
                if size >= _TASK_BYTES or len(batch) >= (4 if storage.remote else _TASK_SAVES):
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    stop = threading.Event()

    def tick(count: int) -> None:
        if stop.is_set():
            raise _Stopped
        progress(count)

    check = partial(_check, storage, fmt.name, _silent if workers.cluster else tick)
    try:
        for task, faults in workers.run(check, tasks()):
            for piece, problem in zip(task, faults, strict=True):
                if problem:
                    path = piece.save.path
                    problems[path] = load.worse(problems.get(path), problem)
            if workers.cluster:
                progress(sum(piece.bytes for piece in task))
            if passed:
                passed([piece.key for piece, bad in zip(task, faults, strict=True) if not bad])
    finally:
        stop.set()

    results = {}
    for save in saves:
        signature, earlier = scan.results[save.path]
        problem = problems.get(save.path)
        unread = earlier.depth < Depth.index or (problem and problem.unfinished)
        depth = Depth.files if unread else Depth.data
        results[save.path] = Result(signature, Verdict(depth, problem, earlier.fingerprint))
    return checks.judged(scan, saves, results)
