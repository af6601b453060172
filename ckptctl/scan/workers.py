"""Where tasks run: local threads, or a Dask cluster, behind one interface. Tasks only read."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from ckptctl.errors import CkptctlError, InputError, StorageError

T = TypeVar("T")
R = TypeVar("R")

PATIENCE = 30.0  # seconds with no worker: enough for a cluster to start or restart one
_POLL_SECONDS = 1.0


@dataclass
class Workers:
    executor: Executor
    width: int
    cluster: str | None = None  # the scheduler's address
    has_workers: Callable[[], bool] = lambda: True
    _deserted: float = 0.0  # seconds, and not anew for each run of a folder

    def run(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Yield results as they come. Few tasks are in flight, so memory stays flat."""
        waiting = iter(tasks)
        running: dict[Future[R], T] = {}
        try:
            while True:
                for task in islice(waiting, 2 * self.width - len(running)):
                    with self._on_cluster():
                        running[self.executor.submit(function, task)] = task
                if not running:
                    return
                with self._on_cluster():
                    future = self._finished(running).pop()
                    result = future.result()
                yield running.pop(future), result
        finally:
            # Dask drops its tasks when the client closes, and logs a traceback for each if it has.
            for future in () if self.cluster else running:
                future.cancel()

    @property
    def _poll(self) -> float:
        return 0.0 if self._deserted >= PATIENCE else _POLL_SECONDS

    def _finished(self, running: Collection[Future[R]]) -> set[Future[R]]:
        """Dask would wait for ever for a worker to come back."""
        while not (done := wait(running, self._poll, FIRST_COMPLETED).done):
            self._deserted = 0.0 if self.has_workers() else self._deserted + _POLL_SECONDS
            if self._deserted >= PATIENCE:
                raise StorageError(
                    f"The Dask cluster at {self.cluster} has had no worker for {PATIENCE:g} "
                    "seconds. Start one and run the command again, or leave out --scheduler."
                )
        self._deserted = 0.0
        return done

    @contextmanager
    def _on_cluster(self) -> Iterator[None]:
        try:
            yield
        except CkptctlError:
            raise
        except Exception as error:
            if self.cluster is None:
                raise
            raise StorageError(
                f"The Dask cluster at {self.cluster} failed a task: {error!r}. Check that it is "
                "running, and that each worker has this version of ckptctl and sees the same "
                "paths, then run it again."
            ) from error


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def local(remote_storage: bool = False) -> Iterator[Workers]:
    # Reads and checksums release the interpreter's lock. The cap bounds the buffers in memory.
    width = 8 if remote_storage else min(max(cores(), 2), 8)
    with ThreadPoolExecutor(width) as pool:
        yield Workers(pool, width)


@contextmanager
def cluster(address: str) -> Iterator[Workers]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler needs Dask. Install it with: pip install 'dask[distributed]'"
        ) from None
    try:
        client = Client(address, timeout=15, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise StorageError(
            f"Cannot reach the Dask scheduler at {address}: {error}. Check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=PATIENCE)
        except TimeoutError:
            raise StorageError(f"The Dask cluster at {address} has no worker. Start one.") from None
        width = sum(client.nthreads().values())  # type: ignore[no-untyped-call]
        # Not pure: bytes rot, so the same task must really be run again.
        executor = client.get_executor(pure=False)  # type: ignore[no-untyped-call]
        yield Workers(executor, width, address, lambda: bool(client.nthreads()))  # type: ignore[no-untyped-call]
