"""Map over forked processes, for work that holds the interpreter's lock."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ckptctl.storage import Storage

T = TypeVar("T")
R = TypeVar("R")

WORTH_FORKING = 3000  # saves to look at: fewer are done before the processes have started
_CHUNK = 1000  # of them, for a process at a time
_inherited: list[Any] = []  # set in the children, which get it by the fork and not by pickle


def _adopt(*work: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _inherited[:] = work


def _chunk(start: int) -> list[Any]:
    function, items, size = _inherited
    return [function(item) for item in items[start : start + size]]


def each(
    storage: Storage, function: Callable[[T], R], items: Sequence[T], fork: bool, saves: int
) -> Sequence[R]:
    """As `storage.each`, unless the items' `saves` wait for the CPU, and not for the storage."""
    if fork and saves > WORTH_FORKING and not (storage.remote or storage.overlaps):
        import multiprocessing
        from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

        from ckptctl.scan.workers import cores

        size = max(1, len(items) * _CHUNK // saves)
        if cores() > 1 and sys.platform == "linux":
            context, work = multiprocessing.get_context("fork"), (function, items, size)
            try:
                with ProcessPoolExecutor(min(cores(), 8), context, _adopt, work) as pool:
                    chunks = pool.map(_chunk, range(0, len(items), size))
                    return [result for chunk in chunks for result in chunk]
            except (OSError, BrokenProcessPool):
                pass  # a login node's process limit: one process will do
    return storage.each(function, items)
