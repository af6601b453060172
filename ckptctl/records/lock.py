"""One change at a time in a run.

Each taker creates a file whose name says who it is, then lists the others and backs off if one
is alive. That needs no conditional write from the store, and no byte of space on a full disk.
"""

from __future__ import annotations

import hashlib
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
from ckptctl.records import files
from ckptctl.storage import DiskFull, Missing, Storage

EXPIRY = 30 * 60.0
_RENEW = 20.0
_TRIES = 6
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


class Lock:
    def __init__(self, storage: Storage, root: str) -> None:
        self._storage, self._root = storage, root
        self._token = os.urandom(6).hex()
        self._name = f"{_host()}.{os.getpid()}.{self._token}.json"
        self._path = files.path(root, f"lock.{self._name}")
        self._renewed = 0.0

    def __enter__(self) -> Lock:
        _held.add(self._token)
        try:
            for attempt in range(_TRIES):
                try:
                    self._mark()
                except Missing:  # a holder that was leaving took the empty directory with it
                    self._mark()
                rival = self._rival()
                if rival is None:
                    return self
                files.remove(self._storage, self._root, self._path)
                time.sleep(random.uniform(0, 0.02 * 2**attempt))  # both may have backed off
            raise Busy(
                f"{self._root} is locked by {rival}. Try again when it is done; a lock that is "
                f"not renewed expires after {text.duration(EXPIRY)}."
            )
        except BaseException:
            self._release()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._release()

    def confirm(self) -> None:
        """Call before each step of a change: a holder that was suspended may have expired."""
        if time.time() - self._renewed < _RENEW:
            return
        if self._storage.stat(self._path) is not None:
            self._mark()
            if self._rival() is None:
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

    def _rival(self) -> str | None:
        """Who else holds the lock. Clears those of the dead."""
        locks: dict[str, File] = {}
        for directory, prefix in ((files.path(self._root), "lock."), (self._root, _PREFIX)):
            listing = self._storage.list(directory, prefix)
            for name in listing.files:
                with suppress(Missing):
                    locks[f"{directory}/{name}"] = listing.files[name]
        own = locks.pop(self._path, None)
        if own is None:
            return "another process, which cleared this one's lock"
        for path, file in locks.items():
            holder = _NAME.fullmatch(text.name(path))
            # Both times are the store's, so no host's clock matters.
            alive = own.mtime - file.mtime < EXPIRY
            if alive and holder and holder[1] == _host():
                pid = int(holder[2])
                alive = holder[3] in _held if pid == os.getpid() else _running(pid)
            if alive:
                return f"process {holder[2]} on {holder[1][:-9]} ({path})" if holder else path
            self._storage.delete(self._root, [file])
        return None

    def _release(self) -> None:
        _held.discard(self._token)
        with suppress(StorageError):  # a lock left behind is taken over, or expires
            files.remove(self._storage, self._root, self._path)
            self._storage.remove_directory(self._root, files.path(self._root))
