"""Changes on a local or mounted disk."""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import compress

from ckptctl.model import File
from ckptctl.storage import mounts, permissions
from ckptctl.storage.base import CHANGED, Conflict, parts_below, unconfirmed
from ckptctl.storage.descriptors import (
    content,
    destination,
    directory,
    exists,
    install,
    split,
    staged,
)
from ckptctl.storage.disk_errors import doing, explained
from ckptctl.storage.local_reading import ABSENT, DiskReader, as_file
from ckptctl.storage.temporary import temporary_name

_CHUNK = 8 << 20
_Group = list[tuple[str, File]]  # the files of one directory, each after its name
# A move that makes directories gives them their rights, and takes them back if it fails. No other
# thread may use them until then.
_MAKING = threading.Lock()


def _by_directory(root: str, files: Sequence[File]) -> list[tuple[str, _Group]]:
    groups: dict[str, _Group] = {}
    for file in files:
        parent, _, name = file.path.rpartition("/")
        groups.setdefault(parent or "/", []).append((name, file))
    for group in groups.values():  # refuse before anything is touched
        parts_below(root, group[0][1].path)
    return [*groups.items()]


def _differs(fd: int, name: str, file: File) -> bool | None:
    """None when it is gone. Not by the change time: unlinking a hard link moves it for others."""
    try:
        info = os.stat(name, dir_fd=fd, follow_symlinks=False)
    except FileNotFoundError:
        return None
    same = (info.st_size, info.st_mtime) == (file.size, file.mtime)
    return not (same and stat.S_ISREG(info.st_mode))


class LocalStorage(DiskReader):
    def may_change(self, path: str) -> bool:
        return permissions.may_change(path)

    def try_rewrite(self, root: str, path: str) -> str | None:
        parent, name = split(root, path)
        with suppress(OSError), directory(root, parent) as fd:  # other faults are for `replace`
            return permissions.try_keep(fd, name, temporary_name(name))
        return None

    def must_move_whole(self, path: str) -> bool:
        return permissions.has_other_rights_inside(path)

    def write(self, root: str, path: str, data: bytes) -> None:
        self._write(root, path, data, permissions.share)

    def export(self, path: str, data: bytes) -> None:
        self._write(os.path.dirname(path), path, data, lambda *_: None)

    def _write(self, root: str, path: str, data: bytes, rights: Callable[[int, int], None]) -> None:
        parent, name = split(root, path)
        with doing("write", path), directory(root, parent, create=True) as fd:
            mounts.take_turn(fd)
            with staged(fd, name, [data], lambda file: rights(file, fd)) as temporary:
                mounts.require_replace(fd, path, temporary_name(name), temporary_name(name))
                install(fd, temporary, path, data)

    def mark(self, root: str, path: str, data: bytes) -> None:
        parent, name = split(root, path)
        with doing("write", path), directory(root, parent, create=True) as fd:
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
        parent, name = split(root, path)

        def compare() -> None:
            if content(fd, name) != before:
                raise Conflict(f"{path} has changed since it was read, so it was left alone.")

        def rights(file: int) -> None:
            if before is None:
                permissions.share(file, fd)
            else:
                permissions.keep(file, os.stat(name, dir_fd=fd), fd)

        with doing("rewrite", path), directory(root, parent) as fd:
            mounts.take_turn(fd)
            compare()
            if after is None:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=fd)
                return
            with staged(fd, name, [after], rights) as temporary:
                compare()
                install(fd, temporary, path, after)

    def changed(self, root: str, files: Sequence[File]) -> set[str]:
        def look(parent: str, group: _Group) -> list[str]:
            with doing("read", parent), suppress(FileNotFoundError), directory(root, parent) as fd:
                differs = self.each(lambda item: _differs(fd, *item), group)
                return [file.path for _, file in compress(group, differs)]
            return []

        found = self.each(lambda item: look(*item), _by_directory(root, files))
        return {path for paths in found for path in paths}

    def delete(self, root: str, files: Sequence[File]) -> dict[str, str]:
        def unlink(fd: int, name: str, file: File) -> str | None:
            try:
                differs = _differs(fd, name, file)
                if differs is False:
                    self._pace.timed(os.unlink, name, dir_fd=fd)
            except FileNotFoundError:
                return None
            except OSError as error:
                return str(error.strerror or error)
            return CHANGED if differs else None

        def clear(parent: str, group: _Group) -> dict[str, str]:
            try:
                with directory(root, parent) as fd:
                    causes = self.each(lambda item: unlink(fd, *item), group)
            except FileNotFoundError:
                return {}
            except OSError as error:
                causes = [str(error.strerror or error)] * len(group)
            return {file.path: why for (_, file), why in zip(group, causes, strict=True) if why}

        failed = self.each(lambda item: clear(*item), _by_directory(root, files))
        return {path: cause for own in failed for path, cause in own.items()}

    def move(self, root: str, source: str, target: str) -> None:
        (old_parent, old), (new_parent, new) = split(root, source), split(root, target)
        with doing("move", source), ExitStack() as alone:
            there, arrived = exists(root, old_parent, old), exists(root, new_parent, new)
            if there and arrived:
                raise Conflict(f"{target} exists, so {source} was not moved there.")
            if arrived:
                return
            if not there:
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            like = permissions.counterparts(root, source, target)
            alone.enter_context(_MAKING)
            if os.path.lexists(new_parent):
                alone.close()
            with directory(root, old_parent) as out, destination(root, new_parent, like) as into:
                os.rename(old, new, src_dir_fd=out, dst_dir_fd=into)

    def copy(self, root: str, file: File, target: str) -> File:
        parent, name = split(root, target)

        def chunks(path: str) -> Iterator[bytes]:
            return (self.read(path, at, at + _CHUNK) for at in range(0, file.size, _CHUNK))

        def rights(new: int) -> None:
            permissions.imitate(new, os.stat(file.path))

        with doing("write", target), directory(root, parent) as fd:
            with staged(fd, name, chunks(file.path), rights) as temporary:
                pairs = zip(chunks(file.path), chunks(f"{parent}/{temporary}"), strict=True)
                same = all(old == new for old, new in pairs)
                if self.stat(file.path) != file:
                    raise Conflict(
                        f"{file.path} has changed since it was read, and was not copied."
                    )
                if not same:
                    raise unconfirmed(target)
                if exists(root, parent, name):
                    raise Conflict(f"{target} exists, so {file.path} was not copied there.")
                os.rename(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
            return as_file(target, os.stat(name, dir_fd=fd))

    def remove_directory(self, root: str, path: str) -> None:
        parent, name = split(root, path)
        try:
            with directory(root, parent) as fd:
                os.rmdir(name, dir_fd=fd)
        except OSError as error:
            if error.errno not in (*ABSENT, errno.ENOTEMPTY, errno.EEXIST):
                raise explained("remove", path, error) from error

    def make_directory(self, root: str, path: str) -> None:
        with doing("create", path), directory(root, path, create=True):
            pass
