"""Whether a disk makes one wait. Threads hide a wait, and on a fast disk they only cost CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

from ckptctl.storage.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

SLOW_SECONDS = 0.00025  # a round trip on a network, and several times a thread's cost
PROOF = 8  # more slow calls than quick ones, so that a busy machine's pauses prove nothing


class Pace:
    def __init__(self) -> None:
        self.slow = False  # for good: once threads wait for each other, no time means anything
        self._scores: dict[object, int] = {}  # by call: NFS may cache a stat, and not an open
        self._thread = threading.get_ident()
        self._threads = Threads()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pace, ()  # another machine finds out for itself

    def timed(self, call: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        began = perf_counter()
        result = call(*args, **kwargs)
        if perf_counter() - began < SLOW_SECONDS:
            if self._scores.get(call):
                self._scores[call] -= 1
        elif threading.get_ident() == self._thread:  # a worker waits for the interpreter too
            score = self._scores[call] = self._scores.get(call, 0) + 1
            self.slow |= score >= PROOF
        return result

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """One at a time until the disk has proved slow."""
        results: list[R] = []
        for item in items:
            if self.slow:
                return results + self._threads.map(function, items[len(results) :])
            results.append(function(item))
        return results
