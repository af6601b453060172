"""The local disk through `os`: fsspec's `find` is slower and hides unreadable directories.

Changes go through directory descriptors opened one name at a time, so that no symbolic link
below the run is followed, even one that appears after the plan was made.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage.base import Conflict, DiskFull, Listing, Missing, Storage, parts_below

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def _error(action: str, path: str, error: OSError) -> StorageError:
    cause = f"Cannot {action} {path}: {error.strerror or error}."
    if error.errno == errno.ENOENT:
        return Missing(f"{cause} Run the command again.")
    if error.errno in _FULL:
        return DiskFull(f"{cause} Free some space and run the command again.")
    return StorageError(f"{cause} Check the permissions and the mount, then run the command again.")


@contextmanager
def _doing(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _error(action, path, error) from error


def _file(path: str, info: os.stat_result) -> File:
    # The change time moves even when a writer puts the modification time back.
    return File(path, info.st_size, info.st_mtime, str(info.st_ctime_ns))


class _Files(Mapping[str, File]):
    """Names now, sizes on demand: a stat costs several times what a name does."""

    def __init__(self, directory: str, names: list[str]) -> None:
        self._base = directory.rstrip("/") + "/"
        self._names = dict.fromkeys(names)

    def __getitem__(self, name: str) -> File:
        if name not in self._names:
            raise KeyError(name)
        path = self._base + name
        try:
            return _file(path, os.stat(path))
        except OSError as error:
            raise _error("read", path, error) from error

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextmanager
def _directory(root: str, path: str, create: bool = False) -> Iterator[int]:
    fd = os.open(root, _DIRECTORY)
    try:
        for part in parts_below(root, path) if path != root else ():
            if create:
                _make(fd, part)
            try:
                inner = os.open(part, _DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            except OSError as error:
                if error.errno in (errno.ELOOP, errno.ENOTDIR):
                    raise OSError(errno.ELOOP, f"{part} is a symbolic link or a file") from None
                raise
            os.close(fd)
            fd = inner
        yield fd
    finally:
        os.close(fd)


def _make(parent: int, name: str) -> None:
    """Create a directory that everyone who may write in its parent may write in."""
    with suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
        like = os.fstat(parent)
        with suppress(PermissionError):
            os.chown(name, like.st_uid, like.st_gid, dir_fd=parent, follow_symlinks=False)
        with suppress(PermissionError):
            os.chmod(name, stat.S_IMODE(like.st_mode), dir_fd=parent)


def _by_directory(files: Sequence[File]) -> dict[str, list[tuple[str, File]]]:
    groups: dict[str, list[tuple[str, File]]] = {}
    for file in files:
        directory, _, name = file.path.rpartition("/")
        groups.setdefault(directory, []).append((name, file))
    return groups


def _differs(fd: int, name: str, file: File) -> bool:
    # Not the change time: unlinking one hard link moves it for the others.
    info = os.stat(name, dir_fd=fd, follow_symlinks=False)
    return (info.st_size, info.st_mtime) != (file.size, file.mtime) or not stat.S_ISREG(
        info.st_mode
    )


def _content(fd: int, name: str) -> bytes | None:
    try:
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=fd), "rb") as stream:
            return stream.read()
    except FileNotFoundError:
        return None


@contextmanager
def _staged(fd: int, name: str, data: bytes) -> Iterator[str]:
    """A durable copy beside `name`. Its name is fixed, so a retry clears what a kill left."""
    temporary = f".{name}.ckptctl-tmp"
    with suppress(FileNotFoundError):
        os.unlink(temporary, dir_fd=fd)
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(temporary, flags, 0o666, dir_fd=fd), "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        yield temporary
        with suppress(OSError):  # not every filesystem syncs directories
            os.fsync(fd)
    finally:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=fd)


def _inherit(fd: int, name: str, temporary: str) -> None:
    old, new = os.stat(name, dir_fd=fd), os.stat(temporary, dir_fd=fd)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(temporary, old.st_uid, old.st_gid, dir_fd=fd)
        except PermissionError:
            raise OSError(errno.EPERM, "only its owner or root can keep its owner") from None
    os.chmod(temporary, stat.S_IMODE(old.st_mode), dir_fd=fd)


class LocalStorage(Storage):
    def _stat(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(path)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise _error("read", path, error) from error

    def kind(self, path: str) -> Literal["file", "dir"] | None:
        info = self._stat(path)
        return None if info is None else "dir" if stat.S_ISDIR(info.st_mode) else "file"

    def stat(self, path: str) -> File | None:
        info = self._stat(path)
        return _file(path, info) if info and stat.S_ISREG(info.st_mode) else None

    def list(self, path: str, prefix: str = "") -> Listing:
        names, dirs, links = [], set(), {}
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if prefix and not entry.name.startswith(prefix):
                        continue
                    if entry.is_symlink():
                        links[entry.name] = os.path.realpath(entry.path)
                        if self._stat(entry.path) is None:
                            continue
                    if entry.is_file():
                        names.append(entry.name)
                    elif entry.is_dir():
                        dirs.add(entry.name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _error("list", path, error) from error
        return Listing(path, _Files(path, names), dirs, links)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            fd = os.open(path, os.O_RDONLY)
            try:
                if end is None or end - start > 1 << 24:  # never allocate a claimed length
                    size = os.fstat(fd).st_size
                    end = size if end is None else min(end, size)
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
            raise _error("read", path, error) from error

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def write(self, root: str, path: str, data: bytes) -> None:
        parent, name = os.path.split(path)
        with (
            _doing("write", path),
            _directory(root, parent, create=True) as fd,
            _staged(fd, name, data) as temporary,
        ):
            os.replace(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)

    def mark(self, root: str, path: str, data: bytes) -> None:
        parent, name = os.path.split(path)
        with _doing("write", path), _directory(root, parent, create=True) as fd:
            marker = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666, dir_fd=fd)
            os.utime(marker)
            with suppress(OSError):  # NFS reports a full disk at close
                try:
                    os.write(marker, data)
                finally:
                    os.close(marker)

    def replace(self, root: str, path: str, before: bytes | None, after: bytes | None) -> None:
        parent, name = os.path.split(path)

        def compare() -> None:
            if _content(fd, name) != before:
                raise Conflict(f"{path} has changed since it was read, so it was left alone.")

        with _doing("rewrite", path), _directory(root, parent) as fd:
            compare()
            if after is None:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=fd)
                return
            with _staged(fd, name, after) as temporary:
                if before is not None:
                    _inherit(fd, name, temporary)
                compare()
                os.replace(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)

    def changed(self, root: str, files: Sequence[File]) -> set[str]:
        found = set()
        for parent, group in _by_directory(files).items():
            with _doing("read", parent), suppress(FileNotFoundError), _directory(root, parent) as fd:
                for name, file in group:
                    try:
                        if _differs(fd, name, file):
                            found.add(file.path)
                    except FileNotFoundError:
                        continue
        return found

    def delete(self, root: str, files: Sequence[File]) -> dict[str, str]:
        failed = {}
        for parent, group in _by_directory(files).items():
            try:
                with _directory(root, parent) as fd:
                    for name, file in group:
                        try:
                            if _differs(fd, name, file):
                                failed[file.path] = "it has changed since the plan was made"
                            else:
                                os.unlink(name, dir_fd=fd)
                        except FileNotFoundError:
                            continue
                        except OSError as error:
                            failed[file.path] = str(error.strerror or error)
            except FileNotFoundError:
                continue
            except OSError as error:
                failed.update((file.path, str(error.strerror or error)) for _, file in group)
        return failed

    def move(self, root: str, source: str, target: str) -> None:
        (old_parent, old), (new_parent, new) = os.path.split(source), os.path.split(target)
        with _doing("move", source):
            if os.path.lexists(target):
                if os.path.lexists(source):
                    raise Conflict(f"{target} exists, so {source} was not moved there.")
                return
            with (
                _directory(root, old_parent) as out,
                _directory(root, new_parent, create=True) as into,
            ):
                os.rename(old, new, src_dir_fd=out, dst_dir_fd=into)

    def remove_directory(self, root: str, path: str) -> None:
        parent, name = os.path.split(path)
        try:
            with _directory(root, parent) as fd:
                os.rmdir(name, dir_fd=fd)
        except OSError as error:
            if error.errno not in (*_ABSENT, errno.ENOTEMPTY, errno.EEXIST):
                raise _error("remove", path, error) from error

    def make_directory(self, root: str, path: str) -> None:
        with _doing("create", path), _directory(root, path, create=True):
            pass

    def free_bytes(self, path: str) -> int | None:
        try:
            info = os.statvfs(path)
        except OSError:
            return None
        return info.f_bavail * info.f_frsize if info.f_blocks else None
