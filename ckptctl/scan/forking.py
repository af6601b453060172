"""Map over forked processes, for work that holds the interpreter's lock."""

from __future__ import annotations

import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from ckptctl.scan.workers import cores

T = TypeVar("T")
R = TypeVar("R")

_inherited: list[Any] = []  # set in the children, which get it by the fork and not by pickle


def _adopt(*work: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _inherited[:] = work


def _chunk(start: int) -> list[Any]:
    function, items, size = _inherited
    return [function(item) for item in items[start : start + size]]


def each(function: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
    if cores() > 1 and sys.platform == "linux":
        context = multiprocessing.get_context("fork")
        work = function, items, size
        try:
            with ProcessPoolExecutor(min(cores(), 8), context, _adopt, work) as pool:
                chunks = pool.map(_chunk, range(0, len(items), size))
                return [result for chunk in chunks for result in chunk]
        except (OSError, BrokenProcessPool):
            pass  # a login node's process limit: one process will do
    return [function(item) for item in items]
