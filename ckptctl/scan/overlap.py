"""Scan several runs at once where storage makes one wait, with the results of one at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from ckptctl.storage import Tree, threads

T = TypeVar("T")
R = TypeVar("R")

MOST_RUNS = 16
MOST_FILES = 50_000  # in the runs that are held at once, unless one alone has more


class _Started(NamedTuple, Generic[T, R]):
    task: T
    tree: Tree
    outcome: Future[R]
    failures: list[Any]  # those met on the way to it


def scans(
    scan: Callable[[T, Tree], R],
    tasks: Iterable[tuple[T, Tree]],
    failures: list[Any],
    ahead: bool = True,
) -> Iterator[tuple[T, R]]:
    """Each task with what `scan` made of it, in order. Only `scan` runs on other threads.

    What the search for tasks adds to `failures` is held back until its turn. `ahead` is for a
    caller that is quick with each result: otherwise the next ones would be stale.
    """
    started: deque[_Started[T, R]] = deque()
    stop, waiting = threading.Event(), iter(tasks)

    def take() -> tuple[T, R]:
        task, _, outcome, before = started.popleft()
        failures.extend(before)
        return task, outcome.result()

    def has_room(tree: Tree) -> bool:
        trees = [other.tree for other in started]
        few = len(trees) < MOST_RUNS and sum(own.size for own in (*trees, tree)) <= MOST_FILES
        return few and tree not in trees  # two runs of one directory share their listings

    try:
        while True:
            known, fault = len(failures), None
            try:
                item = next(waiting, None)
            except Exception as error:
                item, fault = None, error
            met = failures[known:]
            del failures[known:]
            beside = item is not None and ahead and item[1].storage.overlaps
            while started and not (item and beside and has_room(item[1])):
                yield take()
            if item and beside:
                started.append(_Started(*item, _start(scan, *item, stop), met))
                continue
            failures.extend(met)
            if fault:
                raise fault
            if item is None:
                return
            yield item[0], scan(*item)
    finally:
        stop.set()  # they only read, so Ctrl-C need not wait for an answer that is slow to come


def _start(scan: Callable[[T, Tree], R], task: T, tree: Tree, stop: threading.Event) -> Future[R]:
    outcome: Future[R] = Future()

    def work() -> None:
        try:
            outcome.set_result(scan(task, tree))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threads.start(work, stop)
    except RuntimeError:  # a login node's limit on threads
        outcome.set_result(scan(task, tree))
    return outcome
