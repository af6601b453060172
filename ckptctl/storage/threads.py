"""An ordered map over threads that can be nested without deadlock or a flood of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

WIDTH = 16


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

        def step() -> None:
            try:
                position = waiting.pop()
            except IndexError:
                return
            try:
                results[position] = function(items[position])
            except BaseException as error:
                errors[position] = error
                waiting.clear()

        def assist() -> None:
            try:
                while waiting:
                    step()
            finally:
                self._spare.release()

        try:
            while waiting:
                while len(waiting) > 1 and self._spare.acquire(blocking=False):
                    helper = threading.Thread(target=assist, daemon=True)
                    helper.start()
                    helpers.append(helper)
                step()
        finally:
            waiting.clear()
            for helper in helpers:
                helper.join()
        if errors:  # an interrupt outranks an error that a caller might handle
            raise errors[min(errors, key=lambda at: (isinstance(errors[at], Exception), at))]
        return [results[position] for position in range(len(items))]
