"""One new file, written in parts. It takes its name only when whole, and never another's place."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

from ckptctl.model import File
from ckptctl.storage import permissions
from ckptctl.storage.base import Conflict, Storage
from ckptctl.storage.descriptors import directory, split
from ckptctl.storage.disk_errors import doing
from ckptctl.storage.local import LocalStorage
from ckptctl.storage.temporary import SUFFIX

PART = 8 << 20
_NO_REPLACE = 1
_MOST_PARTS = 10_000  # S3's limit, and the lowest


class Traits(NamedTuple):
    """What a disk keeps of a file or directory besides its content."""

    mtime_ns: int
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None

    def dates(self, mtime: float) -> bool:
        """Whether this is its time, as nearly as a float can say."""
        return abs(mtime - self.mtime_ns / 1e9) < 1e-5


def traits(storage: Storage, path: str, mtime: float = 0.0) -> Traits:
    if not isinstance(storage, LocalStorage):
        return Traits(round(mtime * 1e9))
    with doing("read", path):
        info = os.stat(path)
    return Traits(info.st_mtime_ns, info.st_mode & 0o3777, info.st_uid, info.st_gid)


def _as_stat(like: Traits) -> os.stat_result | None:
    if like.mode is None or like.uid is None or like.gid is None:
        return None
    return os.stat_result((like.mode & 0o3777, 0, 0, 0, like.uid, like.gid, 0, 0, 0, 0))


def make_directory(storage: Storage, root: str, path: str, like: Traits) -> None:
    """On a disk it is open to no one who could not enter the one that it stands for."""
    if not isinstance(storage, LocalStorage):
        return storage.make_directory(root, path)
    parent, name = split(root, path)
    with doing("create", path), directory(root, parent, create=True) as fd:
        permissions.make_directory(fd, name, _as_stat(like))


def part_size(size: int) -> int:
    """By the size alone, so that a second try cuts a file in the same places."""
    return max(PART, -(-size // _MOST_PARTS >> 20) << 20)


def taken(path: str) -> Conflict:
    return Conflict(f"{path} is already there with other content, so it was left alone.")


def staged_name(name: str) -> str:
    """The same on each try, so that the next one clears what a kill left. A lock keeps it ours."""
    return f".{name[:50]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}{SUFFIX}"


def is_staged(path: str) -> bool:
    return path.endswith(SUFFIX)


class Upload(ABC):
    """Each part goes to `note` and then, unless the file is there already, to `put`."""

    in_order = True  # parts must come one at a time, first to last
    named = False  # the file under its final name is this upload's, though not yet checked

    def note(self, number: int, data: bytes) -> None:  # noqa: B027
        """Sum a part in the way that the store does."""

    def vouches(self, stored: File) -> bool:
        """Whether the store's own checksum shows that it has the parts. False proves nothing."""
        return False

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def put(self, number: int, data: bytes) -> None: ...

    def staged(self) -> str | None:
        """Where the whole file can be read before it has its name, if anywhere."""
        return None

    @abstractmethod
    def commit(self) -> None:
        """Raises Conflict if the name has been taken."""

    def close(self, keep: bool) -> None:  # noqa: B027
        """Never raises. `keep`: a second try could use the parts that have been sent."""


@cache
def _renameat2() -> Any:
    try:
        import ctypes

        return ctypes.CDLL(None).renameat2
    except (ImportError, OSError, AttributeError):
        return None


def _rename_to_new(fd: int, old: str, new: str) -> bool:
    """False if the name is taken. Where the kernel cannot see to that, a look just before does."""
    call = _renameat2()
    if call and call(fd, os.fsencode(old), fd, os.fsencode(new), _NO_REPLACE) == 0:
        return True
    with suppress(FileNotFoundError):
        os.stat(new, dir_fd=fd, follow_symlinks=False)
        return False
    os.rename(old, new, src_dir_fd=fd, dst_dir_fd=fd)
    return True


class DiskUpload(Upload):
    def __init__(self, root: str, path: str, like: Traits) -> None:
        self._root, self._path, self._like = root, path, like
        self._parent, self._name = split(root, path)
        self._temporary = staged_name(self._name)
        self._open = ExitStack()

    def _clear(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._temporary, dir_fd=self._fd)

    def begin(self) -> None:
        with doing("write", self._path):
            self._fd = self._open.enter_context(directory(self._root, self._parent, create=True))
            self._clear()
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            file = os.open(self._temporary, flags, 0o600, dir_fd=self._fd)
            self._open.callback(self._clear)
            self._stream = self._open.enter_context(open(file, "wb"))  # noqa: SIM115

    def put(self, number: int, data: bytes) -> None:
        with doing("write", self._path):
            self._stream.write(data)

    def staged(self) -> str:
        with doing("write", self._path):
            self._stream.flush()
            file = self._stream.fileno()
            with suppress(OSError, OverflowError):  # not every mount keeps times
                os.utime(file, ns=(self._like.mtime_ns, self._like.mtime_ns))
            if original := _as_stat(self._like):
                permissions.imitate(file, original)
            else:
                permissions.share(file, self._fd)
            os.fsync(file)
            with suppress(OSError, AttributeError):  # so that the check reads the disk
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            self._stream.close()
        return f"{self._parent}/{self._temporary}"

    def commit(self) -> None:
        with doing("write", self._path):
            if not _rename_to_new(self._fd, self._temporary, self._name):
                raise taken(self._path)
            with suppress(OSError):  # not every filesystem syncs directories
                os.fsync(self._fd)

    def close(self, keep: bool) -> None:
        with suppress(OSError):
            self._open.close()
