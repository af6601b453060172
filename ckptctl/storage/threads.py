"""An ordered map over threads that can be nested without deadlock or a flood of threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_Mailbox = SimpleQueue[Callable[[], None]]

WIDTH = 16
_IDLE_SECONDS = 0.25

# Set by whoever waits for this thread's work, and by whoever waits for that in turn.
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())
# Starting a thread costs as much as a wait on a network disk, so each stays a while for more work.
# Not an executor's threads, which would hold up the exit after Ctrl-C.
_idle: list[_Mailbox] = []
os.register_at_fork(after_in_child=_idle.clear)


class Abandoned(BaseException):
    """Nobody waits for this work any more. It never reaches the main thread."""


def start(work: Callable[[], None], stop: threading.Event) -> None:
    """Once `stop` is set, the maps inside `work` start no more items.

    Raises RuntimeError if no more threads are allowed.
    """
    context = copy_context()
    context.run(_stops.set, (*_stops.get(), stop))
    try:
        mailbox = _idle.pop()
    except IndexError:
        mailbox = SimpleQueue()
        threading.Thread(target=_serve, args=(mailbox,), daemon=True).start()
    mailbox.put(partial(context.run, work))


def _serve(mailbox: _Mailbox) -> None:
    while True:
        try:
            work = mailbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # it has been taken, and work is on its way
                return _idle.remove(mailbox)
            continue
        work()
        del work  # which holds its results
        _idle.append(mailbox)


class Threads:
    """The caller always works too, and is helped by as many threads as are spare."""

    def __init__(self) -> None:
        self._spare = threading.Semaphore(WIDTH - 1)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """After a failure no more items start. Nothing is still running when this ends."""
        results: dict[int, R] = {}
        errors: dict[int, BaseException] = {}
        waiting = list(reversed(range(len(items))))
        helpers: list[threading.Lock] = []  # each is held while its thread works on these items
        lent: list[None] = []  # one for each spare thread that is not given back yet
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

        def give_back() -> None:
            with suppress(IndexError):
                lent.pop()
                self._spare.release()

        def assist(busy: threading.Lock) -> None:
            with busy:
                while waiting:
                    step()
                give_back()

        def join() -> None:
            for busy in helpers:
                with busy:  # one that has yet to begin will find nothing to do
                    pass
            while lent:  # on a busy machine it may not begin before the next map wants help
                give_back()

        try:
            while waiting:
                wanted = len(waiting) - 1
                while wanted > 0 and self._spare.acquire(blocking=False):
                    helpers.append(threading.Lock())
                    lent.append(None)
                    wanted -= 1
                    with suppress(RuntimeError):  # a login node's limit: fewer threads will do
                        start(partial(assist, helpers[-1]), interrupted)
                step()
            join()
        except BaseException:
            waiting.clear()
            interrupted.set()
            join()
            raise
        if errors:
            raise errors[min(errors, key=lambda at: (_rank(errors[at]), at))]
        return [results[position] for position in range(len(items))]


def _rank(error: BaseException) -> int:
    """An interrupt outranks what it caused, and an error that a caller might handle."""
    return 2 if isinstance(error, Exception) else int(isinstance(error, Abandoned))
