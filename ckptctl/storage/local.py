"""The local disk through `os`: fsspec's `find` is slower and hides unreadable directories.

Changes go through directory descriptors opened one name at a time, so that no symbolic link
below the run is followed, even one that appears after the plan was made.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage import mounts, permissions
from ckptctl.storage.base import (
    Conflict,
    Listing,
    Storage,
    is_denied,
    parts_below,
    unconfirmed,
)
from ckptctl.storage.disk_errors import doing, explained

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_READ = os.O_RDONLY | os.O_NONBLOCK  # opening a FIFO would otherwise wait for a writer
_SUFFIX = ".ckptctl-tmp"
_CHUNK = 8 << 20


def temporary_name(name: str) -> str:
    """Unique, so that no writer can rename another's half-written file into place."""
    return f".{name[:50]}.{os.urandom(6).hex()}{_SUFFIX}"


def is_temporary(candidate: str, name: str) -> bool:
    return candidate.endswith(_SUFFIX) and candidate.rsplit(".", 2)[0] == f".{name[:50]}"


def _file(path: str, info: os.stat_result) -> File:
    # The change time moves even when a writer puts the modification time back.
    fields = (path, info.st_size, info.st_mtime, f"{info.st_ctime_ns}")
    return tuple.__new__(File, fields)  # twice as fast as `File(...)`, for a million files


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
            raise explained("read", path, error) from error

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextmanager
def _directory(
    root: str, path: str, create: bool = False, like: Mapping[int, os.stat_result] = {}
) -> Iterator[int]:
    fd = os.open(root, _DIRECTORY)
    try:
        for depth, part in enumerate(parts_below(root, path) if path != root else ()):
            if create:
                permissions.make_directory(fd, part, like.get(depth))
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


@contextmanager
def _destination(root: str, path: str, like: Mapping[int, os.stat_result]) -> Iterator[int]:
    """A failed move leaves no directory: with the save's mode, it could shut the owner out."""
    made, above = [], path
    while len(above) > len(root) and not os.path.lexists(above):
        made.append(os.path.split(above))
        above = made[-1][0]
    try:
        with _directory(root, path, create=True, like=like) as fd:
            yield fd
    except OSError:
        for parent, name in made:
            with suppress(OSError), _directory(root, parent) as fd:
                os.rmdir(name, dir_fd=fd)
        raise


def _split(root: str, path: str) -> tuple[str, str]:
    parts_below(root, path)
    return os.path.split(path)


def _by_directory(root: str, files: Sequence[File]) -> dict[str, list[tuple[str, File]]]:
    groups: dict[str, list[tuple[str, File]]] = {}
    for file in files:
        directory, _, name = file.path.rpartition("/")
        groups.setdefault(directory or "/", []).append((name, file))
    for group in groups.values():  # refuse before anything is touched
        parts_below(root, group[0][1].path)
    return groups


def _differs(fd: int, name: str, file: File) -> bool:
    # Not the change time: unlinking one hard link moves it for the others.
    info = os.stat(name, dir_fd=fd, follow_symlinks=False)
    return (info.st_size, info.st_mtime) != (file.size, file.mtime) or not stat.S_ISREG(
        info.st_mode
    )


def _content(fd: int, name: str) -> bytes | None:
    try:
        if not stat.S_ISREG(os.stat(name, dir_fd=fd, follow_symlinks=False).st_mode):
            raise OSError(errno.EINVAL, "it is a symbolic link or not a regular file")
        with open(os.open(name, _READ | os.O_NOFOLLOW, dir_fd=fd), "rb") as stream:
            return stream.read()
    except FileNotFoundError:
        return None


def _exists(root: str, parent: str, name: str) -> bool:
    try:
        with _directory(root, parent) as fd:
            os.stat(name, dir_fd=fd, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


@contextmanager
def _staged(
    fd: int, name: str, chunks: Iterable[bytes], rights: Callable[[int], None]
) -> Iterator[str]:
    """A durable copy beside `name`. A retry clears what a kill left."""
    for left in os.listdir(fd):
        if is_temporary(left, name):
            with suppress(OSError):
                os.unlink(left, dir_fd=fd)
    temporary = temporary_name(name)
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(temporary, flags, 0o666, dir_fd=fd), "wb") as stream:
            rights(stream.fileno())
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
        yield temporary
        with suppress(OSError):  # not every filesystem syncs directories
            os.fsync(fd)
    finally:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=fd)


def _install(fd: int, temporary: str, path: str, data: bytes) -> None:
    """Not every mount keeps what it is given, or renames when it says so."""
    name = os.path.basename(path)
    if _content(fd, temporary) == data:
        os.replace(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
        if _content(fd, name) == data:
            return
    raise unconfirmed(path)


class LocalStorage(Storage):
    def _stat(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(path)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise explained("read", path, error) from error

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
            if error.errno not in _ABSENT or names or dirs:  # part of a listing is no listing
                raise explained("list", path, error) from error
        return Listing(path, _Files(path, names), dirs, links)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            fd = os.open(path, _READ)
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

    def may_change(self, path: str) -> bool:
        return permissions.may_change(path)

    def try_rewrite(self, root: str, path: str) -> str | None:
        parent, name = _split(root, path)
        with suppress(OSError), _directory(root, parent) as fd:  # other faults are for `replace`
            return permissions.try_keep(fd, name, temporary_name(name))
        return None

    def must_move_whole(self, path: str) -> bool:
        return permissions.has_other_rights_inside(path)

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def write(self, root: str, path: str, data: bytes) -> None:
        self._write(root, path, data, permissions.share)

    def export(self, path: str, data: bytes) -> None:
        self._write(os.path.dirname(path), path, data, lambda *_: None)

    def _write(self, root: str, path: str, data: bytes, rights: Callable[[int, int], None]) -> None:
        parent, name = _split(root, path)
        with doing("write", path), _directory(root, parent, create=True) as fd:
            mounts.take_turn(fd)
            with _staged(fd, name, [data], lambda file: rights(file, fd)) as temporary:
                mounts.require_replace(fd, path, temporary_name(name), temporary_name(name))
                _install(fd, temporary, path, data)

    def mark(self, root: str, path: str, data: bytes) -> None:
        parent, name = _split(root, path)
        with doing("write", path), _directory(root, parent, create=True) as fd:
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            marker = os.open(name, flags, 0o666, dir_fd=fd)
            try:
                permissions.share(marker, fd)
                os.utime(marker)
                with suppress(OSError):
                    os.ftruncate(marker, os.write(marker, data))
            finally:
                with suppress(OSError):  # NFS reports a full disk at close
                    os.close(marker)

    def replace(self, root: str, path: str, before: bytes | None, after: bytes | None) -> None:
        parent, name = _split(root, path)

        def compare() -> None:
            if _content(fd, name) != before:
                raise Conflict(f"{path} has changed since it was read, so it was left alone.")

        def rights(file: int) -> None:
            if before is None:
                permissions.share(file, fd)
            else:
                permissions.keep(file, os.stat(name, dir_fd=fd), fd)

        with doing("rewrite", path), _directory(root, parent) as fd:
            mounts.take_turn(fd)
            compare()
            if after is None:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=fd)
                return
            with _staged(fd, name, [after], rights) as temporary:
                compare()
                _install(fd, temporary, path, after)

    def changed(self, root: str, files: Sequence[File]) -> set[str]:
        found = set()
        for parent, group in _by_directory(root, files).items():
            with (
                doing("read", parent),
                suppress(FileNotFoundError),
                _directory(root, parent) as fd,
            ):
                for name, file in group:
                    try:
                        if _differs(fd, name, file):
                            found.add(file.path)
                    except FileNotFoundError:
                        continue
        return found

    def delete(self, root: str, files: Sequence[File]) -> dict[str, str]:
        failed = {}
        for parent, group in _by_directory(root, files).items():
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
        (old_parent, old), (new_parent, new) = _split(root, source), _split(root, target)
        with doing("move", source):
            there, arrived = _exists(root, old_parent, old), _exists(root, new_parent, new)
            if there and arrived:
                raise Conflict(f"{target} exists, so {source} was not moved there.")
            if arrived:
                return
            if not there:
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            like = permissions.counterparts(root, source, target)
            with _directory(root, old_parent) as out, _destination(root, new_parent, like) as into:
                os.rename(old, new, src_dir_fd=out, dst_dir_fd=into)

    def copy(self, root: str, file: File, target: str) -> File:
        parent, name = _split(root, target)

        def chunks(path: str) -> Iterator[bytes]:
            return (self.read(path, at, at + _CHUNK) for at in range(0, file.size, _CHUNK))

        def rights(new: int) -> None:
            permissions.imitate(new, os.stat(file.path))

        with doing("write", target), _directory(root, parent) as fd:
            with _staged(fd, name, chunks(file.path), rights) as temporary:
                pairs = zip(chunks(file.path), chunks(f"{parent}/{temporary}"), strict=True)
                same = all(old == new for old, new in pairs)
                if self.stat(file.path) != file:
                    raise Conflict(
                        f"{file.path} has changed since it was read, and was not copied."
                    )
                if not same:
                    raise unconfirmed(target)
                if _exists(root, parent, name):
                    raise Conflict(f"{target} exists, so {file.path} was not copied there.")
                os.rename(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
            return _file(target, os.stat(name, dir_fd=fd))

    def remove_directory(self, root: str, path: str) -> None:
        parent, name = _split(root, path)
        try:
            with _directory(root, parent) as fd:
                os.rmdir(name, dir_fd=fd)
        except OSError as error:
            if error.errno not in (*_ABSENT, errno.ENOTEMPTY, errno.EEXIST):
                raise explained("remove", path, error) from error

    def make_directory(self, root: str, path: str) -> None:
        with doing("create", path), _directory(root, path, create=True):
            pass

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
