"""What a listing leaves out, and a count of space needs: owners and hard links."""

from __future__ import annotations

import errno
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ckptctl.errors import StorageError
from ckptctl.storage.base import Storage, is_denied
from ckptctl.storage.disk_errors import explained
from ckptctl.storage.local import LocalStorage
from ckptctl.storage.tree import Tree

_GONE = (errno.ENOENT, errno.ENOTDIR)


class Inode(NamedTuple):
    device: int
    number: int
    links: int


# Name, size, time, owner, and the inode if the file has other names too.
Entry = tuple[str, int, float, int | None, Inode | None]


@cache
def user_name(uid: int | None) -> str | None:
    try:
        return None if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def owner(storage: Storage, path: str) -> str | None:
    """Only a mounted disk tells."""
    if isinstance(storage, LocalStorage):
        with suppress(OSError):
            return user_name(os.stat(path).st_uid)
    return None


def has_hard_links(storage: Storage) -> bool:
    return isinstance(storage, LocalStorage)


def inode(path: str) -> Inode | None:
    """Of a regular file on a disk. None for a symbolic link, or if it cannot be seen."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return Inode(info.st_dev, info.st_ino, info.st_nlink) if stat.S_ISREG(info.st_mode) else None


def _entry(name: str, info: os.stat_result) -> Entry:
    shared = Inode(info.st_dev, info.st_ino, info.st_nlink) if info.st_nlink > 1 else None
    return name, info.st_size, info.st_mtime, info.st_uid, shared


class Sizes:
    """Reads the directories at or under `top`. It follows no symbolic link but `top` itself."""

    def __init__(self, storage: Storage, top: str) -> None:
        self._storage, self._top, self._tree = storage, top, Tree(storage)
        self._local = isinstance(storage, LocalStorage)
        self.is_file = storage.kind(top) == "file"
        try:
            if not self.is_file:
                self._tree.preload(top)
        except StorageError as error:
            if not is_denied(error):  # otherwise each directory answers for itself
                raise

    def file(self) -> Iterator[Entry]:
        """`top`, if that is a file."""
        name = self._top.rpartition("/")[2]
        if self._local:
            with suppress(FileNotFoundError):
                yield _entry(name, os.stat(self._top))
        elif file := self._storage.stat(self._top):
            yield name, file.size, file.mtime, None, None

    def directory(self, path: str) -> tuple[list[Entry], list[str]]:
        """Its regular files, and the names of its directories. What vanishes is passed over."""
        if not isinstance(self._storage, LocalStorage):
            listing = self._tree.list(path)
            own = (
                (name, listing.files[name]) for name in listing.files if name not in listing.links
            )
            inner = sorted(name for name in listing.dirs if name not in listing.links)
            return [(name, file.size, file.mtime, None, None) for name, file in own], inner
        try:
            fd = self._storage.open_directory(path)
            try:
                return _read(self._storage, fd)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in _GONE:
                return [], []
            raise explained("list", path, error) from error


def _read(storage: Storage, fd: int) -> tuple[list[Entry], list[str]]:
    def look(name: str) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            return None

    files, directories, names = [], [], os.listdir(fd)
    for name, info in zip(names, storage.each(look, names), strict=True):
        if info is None:
            continue
        if stat.S_ISREG(info.st_mode):
            alone = name, info.st_size, info.st_mtime, info.st_uid, None  # no call: there are many
            files.append(alone if info.st_nlink < 2 else _entry(name, info))
        elif stat.S_ISDIR(info.st_mode):
            directories.append(name)
    return files, sorted(directories)
