"""One change at a time in a run.

Each taker creates a file whose name says who it is, then lists the others and backs off if one
is alive. That needs no conditional write from the store, and no byte of space on a full disk.
One that waits only looks until the lock is free, so that a crowd does not keep itself out.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import random
import re
import socket
import time
from contextlib import suppress
from types import TracebackType

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.records import files, room
from ckptctl.storage import DiskFull, Missing, Storage

EXPIRY = 30 * 60.0
_RENEW = 20.0
_TRIES = 6
_STAND = 3  # looks for which the first of colliding takers leaves its file there
_LONGEST_PAUSE = 2.0
_PREFIX = ".ckptctl-lock."
_NAME = re.compile(r"(?:\.ckptctl-)?lock\.(.+)\.(\d{1,9})\.([0-9a-f]+)\.json")

_held: set[str] = set()  # tokens of this process, whose own id says nothing of a lock's life


class Busy(StorageError):
    """Another process holds the lock."""


def _host() -> str:
    """Containers may share a host name and not their process ids."""
    name, space = socket.gethostname(), ""
    with suppress(OSError):
        space = os.readlink("/proc/self/ns/pid")
    digest = hashlib.sha256(f"{name} {space}".encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9-]', '-', name)[:40]}-{digest}"


def _running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:  # killed, and not yet waited for
            return status.read().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return True


def _describe(path: str) -> str:
    holder = _NAME.fullmatch(text.name(path))
    return f"process {holder[2]} on {holder[1][:-9]} ({path})" if holder else path


class Lock:
    def __init__(self, storage: Storage, root: str, wait: float = 0.0) -> None:
        self._storage, self._root, self._wait = storage, root, wait
        self._token = os.urandom(6).hex()
        self._name = f"{_host()}.{os.getpid()}.{self._token}.json"
        self._path = files.path(root, f"lock.{self._name}")
        self._renewed = 0.0
        self._lead = 0.0  # of the store's clock over this host's

    def __enter__(self) -> Lock:
        room.require(self._storage, self._root)
        _held.add(self._token)
        try:
            self._take()
        except BaseException:
            self._release()
            raise
        return self

    def _take(self) -> None:
        deadline = time.monotonic() + self._wait
        for attempt in itertools.count():
            rivals = self._rivals(marked=False) if attempt else []
            if not rivals and not (rivals := self._try()):
                return
            if attempt + 1 >= _TRIES and time.monotonic() >= deadline:
                longer = "a longer --lock-wait" if self._wait else "--lock-wait 5m"
                raise Busy(
                    f"{self._root} is locked by {_describe(rivals[0])}. Try again when it is done, "
                    f"or pass {longer}; a lock that is not renewed expires after "
                    f"{text.duration(EXPIRY)}."
                )
            time.sleep(random.uniform(0, min(0.02 * 2 ** min(attempt, 10), _LONGEST_PAUSE)))

    def _try(self) -> list[str]:
        """Take the lock, or return the files that are in the way."""
        for _ in range(_TRIES):
            with suppress(Missing):  # a holder that was leaving took the empty directory with it
                self._mark()
                break
        else:
            self._mark()
        for look in range(_STAND):
            if not (rivals := self._rivals()):
                return []
            if rivals[0] <= self._path:
                break
            time.sleep(0.01 * 2**look)
        files.remove(self._storage, self._root, self._path)
        return rivals

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._release()

    def confirm(self) -> None:
        """Call before each step of a change: a holder that was suspended may have expired."""
        renewed = self._renewed
        if time.time() - renewed < _RENEW:
            return
        if self._storage.stat(self._path) is not None:
            self._mark()
            # Until it can have expired, any other file is only that of a taker passing by.
            if time.time() - renewed < EXPIRY / 2 or not self._rivals():
                return
        raise StorageError(f"The lock on {self._root} was lost. Run the command again.")

    def _mark(self) -> None:
        content = files.encode({"host": socket.gethostname(), "pid": os.getpid()})
        try:
            self._storage.mark(self._root, self._path, content)
        except DiskFull:
            # A new directory takes a block, and a new name in an old one usually does not.
            self._path = f"{self._root}/{_PREFIX}{self._name}"
            self._storage.mark(self._root, self._path, content)
        self._renewed = time.time()

    def _rivals(self, marked: bool = True) -> list[str]:
        """The files of the others who are alive, in order. Clears those of the dead."""
        locks: dict[str, File] = {}
        for directory, prefix in ((files.path(self._root), "lock."), (self._root, _PREFIX)):
            listing = self._storage.list(directory, prefix)
            for name in listing.files:
                with suppress(Missing):
                    locks[f"{directory}/{name}"] = listing.files[name]
        own = locks.pop(self._path, None)
        if own:  # its time is the store's, so no host's clock matters
            self._lead = own.mtime - self._renewed
        elif marked:
            return [self._path]  # another process cleared it
        now, living = time.time() + self._lead, []
        for path, file in sorted(locks.items()):
            holder = _NAME.fullmatch(text.name(path))
            alive = now - file.mtime < EXPIRY
            if alive and holder and holder[1] == _host():
                pid = int(holder[2])
                alive = holder[3] in _held if pid == os.getpid() else _running(pid)
            if alive:
                living.append(path)
            elif marked:
                self._storage.delete(self._root, [file])
        return living

    def _release(self) -> None:
        _held.discard(self._token)
        with suppress(StorageError):  # a lock left behind is taken over, or expires
            files.remove(self._storage, self._root, self._path)
            self._storage.remove_directory(self._root, files.path(self._root))
