"""Read a disk through `os`: fsspec's `find` is slower and hides unreadable directories."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage import permissions
from ckptctl.storage.base import LazyFiles, Listing, Stamp, Storage, is_denied
from ckptctl.storage.descriptors import READ
from ckptctl.storage.disk_errors import explained
from ckptctl.storage.pace import PROOF, Pace

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_TIMED = 2 * PROOF  # look-ups in each directory
# On a slow disk, whoever asks for this many of a directory's files, and for one in this many of
# them, is taken to want the rest.
_TREND, _SHARE = 4, 64
_MOST_HELD = 256  # of a directory's files, once stamped: a million of them take 300 MiB

T = TypeVar("T")
R = TypeVar("R")


def as_file(path: str, info: os.stat_result) -> File:
    # The change time moves even when a writer puts the modification time back.
    fields = (path, info.st_size, info.st_mtime, f"{info.st_ctime_ns}")
    return tuple.__new__(File, fields)  # twice as fast as `File(...)`, for a million files


def _stamps(directory: str, names: Sequence[str]) -> list[Stamp]:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        found = (os.stat(name, dir_fd=fd) for name in names)
        return [(info.st_size, info.st_mtime, f"{info.st_ctime_ns}") for info in found]
    finally:
        os.close(fd)


class _Files(LazyFiles):
    """Names now, sizes on demand: a stat costs several times what a name does."""

    def __init__(self, directory: str, names: list[str], pace: Pace, closed: set[str]) -> None:
        self._base = directory.rstrip("/") + "/"
        self._names: dict[str, File | None] = dict.fromkeys(names)  # with those looked up ahead
        self._pace, self._closed, self._asked = pace, closed, 0

    def __getitem__(self, name: str) -> File:
        if file := self._names[name]:
            return file
        self._asked += 1
        if self._pace.slow and self._asked >= max(_TREND, len(self._names) // _SHARE):
            self._asked = -len(self._names)  # once is enough
            self._look_ahead([*self._names])
        return self._names[name] or self._look_up(name, timed=self._asked <= _TIMED)

    def _look_up(self, name: str, timed: bool = False) -> File:
        path = self._base + name
        try:
            info = self._pace.timed(os.stat, path) if timed else os.stat(path)
        except OSError as error:
            raise explained("read", path, error) from error
        if not (info.st_mode & 0o444 == 0o444 or permissions.may_read(info)):
            self._closed.add(path)
        file = as_file(path, info)
        if self._pace.slow:
            self._names[name] = file
        return file

    def _look_ahead(self, names: Sequence[str]) -> None:
        def quietly(name: str) -> None:
            with suppress(StorageError):  # that is for whoever asks for this one
                self._look_up(name)

        self._pace.each(quietly, [name for name in names if not self._names[name]])

    def stamps(self, names: Sequence[str]) -> list[Stamp]:
        first = [self[name][1:] for name in names[:_TIMED]]
        rest = names[_TIMED:]
        if rest and not self._pace.slow:
            with suppress(OSError):  # the slower way names the file, and the cause
                return first + _stamps(self._base, rest)
        self._look_ahead(rest)
        stamps = first + [self[name][1:] for name in rest]
        if len(names) > _MOST_HELD:
            self._names, self._asked = dict.fromkeys(self._names), 0
        return stamps

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class DiskReader(Storage):
    def __init__(self) -> None:
        self._pace = Pace()
        self._closed: set[str] = set()  # the files whose mode was seen to shut this user out

    @property
    def overlaps(self) -> bool:  # type: ignore[override]
        return self._pace.slow

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> Sequence[R]:
        return self._pace.each(function, items)

    def seems_readable(self, path: str) -> bool:
        return path not in self._closed

    def open_directory(self, path: str) -> int:
        """A descriptor, for the caller to close. Raises OSError."""
        return self._pace.timed(os.open, path, os.O_RDONLY | os.O_DIRECTORY)

    def _stat(self, path: str) -> os.stat_result | None:
        try:
            return self._pace.timed(os.stat, path)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise explained("read", path, error) from error

    def kind(self, path: str) -> Literal["file", "dir"] | None:
        info = self._stat(path)
        return None if info is None else "dir" if stat.S_ISDIR(info.st_mode) else "file"

    def stat(self, path: str) -> File | None:
        info = self._stat(path)
        return as_file(path, info) if info and stat.S_ISREG(info.st_mode) else None

    def list(self, path: str, prefix: str = "") -> Listing:
        names, dirs, links = [], set(), {}
        try:
            with self._pace.timed(os.scandir, path) as entries:
                for entry in entries:
                    if prefix and not entry.name.startswith(prefix):
                        continue
                    if entry.is_symlink():
                        links[entry.name] = os.path.realpath(entry.path)
                        try:
                            if self._stat(entry.path) is None:
                                continue
                        except StorageError as error:
                            if not is_denied(error):
                                raise
                            names.append(entry.name)  # only what needs its size or bytes fails
                            continue
                    if entry.is_file():
                        names.append(entry.name)
                    elif entry.is_dir():
                        dirs.add(entry.name)
        except OSError as error:
            if error.errno not in ABSENT or names or dirs:  # part of a listing is no listing
                raise explained("list", path, error) from error
        return Listing(path, _Files(path, names, self._pace, self._closed), dirs, links)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            fd = self._pace.timed(os.open, path, READ)
            try:
                info = os.fstat(fd)
                if not stat.S_ISREG(info.st_mode):
                    raise OSError(errno.EINVAL, "it is not a regular file")
                # Never allocate a claimed length.
                end = info.st_size if end is None else min(end, info.st_size)
                data = os.pread(fd, end - start, start) if end > start else b""
                while len(data) < end - start:
                    more = os.pread(fd, end - start - len(data), start + len(data))
                    if not more:
                        break
                    data += more
                return data
            finally:
                os.close(fd)
        except OSError as error:
            raise explained("read", path, error) from error

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def directory_time(self, path: str) -> float | None:
        try:
            return os.stat(path).st_mtime
        except OSError:
            return None

    def free_bytes(self, path: str) -> int | None:
        try:
            info = os.statvfs(path)
        except OSError:
            return None
        return info.f_bavail * info.f_frsize if info.f_blocks else None
