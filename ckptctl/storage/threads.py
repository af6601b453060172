"""An ordered map over threads that can be nested without deadlock or a flood of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

WIDTH = 16

# Set by whoever waits for this thread's work, and by whoever waits for that in turn.
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


class Abandoned(BaseException):
    """Nobody waits for this work any more. It never reaches the main thread."""


def start(work: Callable[[], None], stop: threading.Event) -> threading.Thread:
    """Once `stop` is set, the maps inside `work` start no more items."""

    def run() -> None:
        _stops.set((*_stops.get(), stop))
        work()

    thread = threading.Thread(target=copy_context().run, args=(run,), daemon=True)
    thread.start()
    return thread


class Threads:
    """The caller always works too, and is helped by as many threads as are spare."""

    def __init__(self) -> None:
        self._spare = threading.Semaphore(WIDTH - 1)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """After a failure no more items start. Nothing is still running when this ends."""
        results: dict[int, R] = {}
        errors: dict[int, BaseException] = {}
        waiting = list(reversed(range(len(items))))
        helpers: list[threading.Thread] = []
        outer, interrupted = _stops.get(), threading.Event()

        def step() -> None:
            try:
                position = waiting.pop()
            except IndexError:
                return
            try:
                if any(stop.is_set() for stop in outer):
                    raise Abandoned
                results[position] = function(items[position])
            except BaseException as error:
                errors[position] = error
                waiting.clear()
                if not isinstance(error, Exception):
                    interrupted.set()

        def assist() -> None:
            try:
                while waiting:
                    step()
            finally:
                self._spare.release()

        try:
            while waiting:
                while len(waiting) > 1 and self._spare.acquire(blocking=False):
                    try:
                        helpers.append(start(assist, interrupted))
                    except RuntimeError:  # a login node's limit: fewer threads will do
                        break
                step()
            for helper in helpers:
                helper.join()
        except BaseException:
            waiting.clear()
            interrupted.set()
            for helper in helpers:
                helper.join()
            raise
        if errors:
            raise errors[min(errors, key=lambda at: (_rank(errors[at]), at))]
        return [results[position] for position in range(len(items))]


def _rank(error: BaseException) -> int:
    """An interrupt outranks what it caused, and an error that a caller might handle."""
    return 2 if isinstance(error, Exception) else int(isinstance(error, Abandoned))
