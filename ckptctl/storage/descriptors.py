"""Change a disk through directory descriptors that are opened one name at a time.

No symbolic link below the run is followed, even one that appears after the plan was made.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from ckptctl.storage import permissions
from ckptctl.storage.base import parts_below, unconfirmed
from ckptctl.storage.temporary import is_temporary, temporary_name

READ = os.O_RDONLY | os.O_NONBLOCK  # opening a FIFO would otherwise wait for a writer
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


@contextmanager
def directory(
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
def destination(root: str, path: str, like: Mapping[int, os.stat_result]) -> Iterator[int]:
    """A failed move leaves no directory: with the save's mode, it could shut the owner out."""
    made, above = [], path
    while len(above) > len(root) and not os.path.lexists(above):
        made.append(os.path.split(above))
        above = made[-1][0]
    try:
        with directory(root, path, create=True, like=like) as fd:
            yield fd
    except OSError:
        for parent, name in made:
            with suppress(OSError), directory(root, parent) as fd:
                os.rmdir(name, dir_fd=fd)
        raise


def split(root: str, path: str) -> tuple[str, str]:
    parts_below(root, path)
    return os.path.split(path)


def content(fd: int, name: str) -> bytes | None:
    try:
        if not stat.S_ISREG(os.stat(name, dir_fd=fd, follow_symlinks=False).st_mode):
            raise OSError(errno.EINVAL, "it is a symbolic link or not a regular file")
        with open(os.open(name, READ | os.O_NOFOLLOW, dir_fd=fd), "rb") as stream:
            return stream.read()
    except FileNotFoundError:
        return None


def exists(root: str, parent: str, name: str) -> bool:
    try:
        with directory(root, parent) as fd:
            os.stat(name, dir_fd=fd, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


@contextmanager
def staged(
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


def install(fd: int, temporary: str, path: str, data: bytes) -> None:
    """Not every mount keeps what it is given, or renames when it says so."""
    name = os.path.basename(path)
    if content(fd, temporary) == data:
        os.replace(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
        if content(fd, name) == data:
            return
    raise unconfirmed(path)
