"""Copy files from any storage to any other, in parallel and in bounded memory.

Nothing is overwritten or deleted but a bad copy that has just been made. A file that is there
already, with the same bytes, counts as copied: that is how an interrupted transfer goes on.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage import uploads
from ckptctl.storage.base import Conflict, DiskFull, Storage, parts_below
from ckptctl.storage.client import ClientStorage
from ckptctl.storage.local import LocalStorage
from ckptctl.storage.threads import Threads
from ckptctl.storage.uploads import Traits, Upload

T = TypeVar("T")
R = TypeVar("R")

MEMORY = 64 << 20  # of parts on their way. One that is larger travels alone
_LARGE = 1 << 20
_STREAMS = 6


class Order(NamedTuple):
    source: File
    target: str
    like: Traits
    sha256: str | None = None  # that the source must have


class BadSource(StorageError):
    """A file is not as it was when it was listed, or when its checksum was taken."""


class BadCopy(StorageError):
    """The destination does not hold what it was sent."""


class _Streams(Threads):
    """Few, since the allocator keeps a part or two for each thread that has ever held one."""

    def __init__(self) -> None:
        self._spare = threading.Semaphore(_STREAMS - 1)


class _Abandoned(Exception):
    """Another thread has failed, and has the cause."""


def _upload(storage: Storage, root: str, order: Order) -> Upload:
    if isinstance(storage, LocalStorage):
        return uploads.DiskUpload(root, order.target, order.like)
    assert isinstance(storage, ClientStorage)
    parts_below(root, order.target)
    return storage.upload(root, order.target, order.source.size, order.like)


def _takes_threads(storage: Storage) -> bool:
    """One connection, as in SFTP, cannot be shared."""
    return storage.overlaps or not storage.remote


class Transfer:
    """`progress` hears of bytes copied, and of 0 while a copy is checked. It may raise."""

    def __init__(
        self,
        source: Storage,
        target: Storage,
        progress: Callable[[int], None] = lambda _: None,
        read_back: bool = False,
    ) -> None:
        self._source, self._target, self._progress = source, target, progress
        self._read_back = read_back  # even where the store's own checksum agrees
        self._parallel = _takes_threads(source) and _takes_threads(target)
        self._small, self._large = Threads(), _Streams()
        self._state = threading.Condition()
        self._held = 0
        self._failure: BaseException | None = None

    def copy(self, root: str, orders: Sequence[Order]) -> list[str]:
        """Each file's SHA-256, once its copy under `root` is known to have the same.

        Raises Conflict if a target has other content.
        """
        return self._all(lambda n: self._copy(root, orders[n]), [one.source for one in orders])

    def digests(self, storage: Storage, files: Sequence[File]) -> list[str]:
        return self._all(lambda n: self._stream(storage, files[n]), files)

    def _all(self, function: Callable[[int], str], files: Sequence[File]) -> list[str]:
        self._failure, found = None, dict[int, str]()
        try:
            for threads, large in ((self._large, True), (self._small, False)):
                own = [n for n, file in enumerate(files) if (file.size > _LARGE) is large]
                found.update(zip(own, self._map(threads, function, own), strict=True))
            return [found[n] for n in range(len(files))]
        except _Abandoned:
            assert self._failure is not None
            raise self._failure from self._failure.__cause__

    def _map(self, threads: Threads, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """The first failure stops every thread at its next part."""

        def one(item: T) -> R:
            try:
                return function(item)
            except BaseException as error:
                self._fail(error)
                raise

        try:
            return threads.map(one, items) if self._parallel else [*map(one, items)]
        except KeyboardInterrupt as error:  # it can come while this thread only waits
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        with self._state:
            self._failure = self._failure or error
            self._state.notify_all()

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._state.wait_for(lambda: self._failure is not None or ready())
        if self._failure is not None:
            raise _Abandoned

    @contextmanager
    def _room(self, size: int, queue: threading.Lock, numbers: Iterator[int]) -> Iterator[int]:
        """Parts get memory in their order, so none waits for an earlier one that has none."""
        with queue, self._state:
            self._wait(lambda: not self._held or self._held + size <= MEMORY)
            self._held += size
            number = next(numbers)
        try:
            yield number
        finally:
            with self._state:
                self._held -= size
                self._state.notify_all()

    def _stream(
        self,
        storage: Storage,
        file: File,
        take: Callable[[int, bytes], None] | None = None,
        in_order: bool = False,
    ) -> str:
        """Read a file's parts side by side, sum them in order, and hand each to `take`."""
        size, digest = uploads.part_size(file.size), hashlib.sha256()
        queue, numbers, turn = threading.Lock(), itertools.count(), 0

        def part(_: int) -> None:
            nonlocal turn
            with self._room(min(size, file.size), queue, numbers) as number:
                start, end = number * size, min((number + 1) * size, file.size)
                data = storage.read(file.path, start, end)
                if len(data) != end - start:
                    raise _changed(file)
                with self._state:
                    self._wait(lambda: turn == number)
                digest.update(data)
                if take and in_order:
                    take(number, data)
                with self._state:
                    turn += 1
                    self._state.notify_all()
                if take and not in_order:
                    take(number, data)
                del data
            self._progress(end - start if take else 0)

        self._map(self._large, part, range(max(1, -(-file.size // size))))
        return digest.hexdigest()

    def _copy(self, root: str, order: Order) -> str:
        upload, there = _upload(self._target, root, order), self._target.stat(order.target)
        if there and there.size != order.source.size:
            raise uploads.taken(order.target)
        if there:
            digest = self._read(order, upload.note, upload.in_order)
            if not self._holds(upload, there, order, digest):
                raise uploads.taken(order.target)
            return digest
        try:
            digest = self._send(root, order, upload)
        except BaseException as error:
            upload.close(keep=not isinstance(error, Conflict | DiskFull | BadSource))
            raise
        upload.close(keep=False)
        return digest

    def _read(self, order: Order, take: Callable[[int, bytes], None], in_order: bool) -> str:
        digest = self._stream(self._source, order.source, take, in_order)
        if order.sha256 not in (None, digest):
            raise BadSource(f"{order.source.path} does not have the checksum that was recorded.")
        now = self._source.stat(order.source.path)
        # On a disk the version also moves when another hard link to the file goes.
        if not now or (now != order.source if self._source.remote else now[:3] != order.source[:3]):
            raise _changed(order.source)
        return digest

    def _send(self, root: str, order: Order, upload: Upload) -> str:
        def send(number: int, data: bytes) -> None:
            upload.note(number, data)
            # When an answer is lost, the client's second try fails against its first.
            with suppress(Conflict):
                upload.put(number, data)

        upload.begin()
        try:
            digest = self._read(order, send, upload.in_order)
        except BadSource:
            self._discard(root, order.target, upload)
            raise
        if staged := upload.staged():
            if not self._holds(upload, self._target.stat(staged), order, digest):
                raise _differs(order)
            upload.commit()
            return digest
        with suppress(Conflict):
            upload.commit()
        if self._holds(upload, self._target.stat(order.target), order, digest):
            return digest
        if not upload.named:
            raise uploads.taken(order.target)
        self._discard(root, order.target, upload)
        raise _differs(order)

    def _discard(self, root: str, path: str, upload: Upload) -> None:
        """Our own bad copy would stand in the next try's way."""
        if upload.named and (file := self._target.stat(path)):
            self._target.delete(root, [file])

    def _holds(self, upload: Upload, stored: File | None, order: Order, digest: str) -> bool:
        if stored is None or stored.size != order.source.size:
            return False
        if not self._read_back and upload.vouches(stored):
            return True
        try:
            return self._stream(self._target, stored) == digest
        except BadSource:
            raise _differs(order) from None


def _changed(file: File) -> BadSource:
    return BadSource(f"{file.path} changed while it was being read.")


def _differs(order: Order) -> BadCopy:
    return BadCopy(
        f"The copy of {order.source.path} at {order.target} differs from it, and was removed. "
        "Check that the store keeps what it is sent."
    )
