"""Changes on any fsspec filesystem, through only its methods that take a path literally."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage.base import CHANGED, Conflict, parts_below, unconfirmed
from ckptctl.storage.client import conflict
from ckptctl.storage.generic_reading import ABSENT, GenericReader, Info, is_link
from ckptctl.storage.remote_uploads import Stream, StreamUpload
from ckptctl.storage.temporary import is_temporary, temporary_name
from ckptctl.storage.uploads import Traits, Upload, staged_name, taken

_PATTERN = re.compile(r"[*?\[]")
# Their `mv` is a rename. The default one expands patterns, and an unknown one may call it.
_LITERAL_MV = {
    f"fsspec.implementations.{name}" for name in ("local", "sftp", "ftp", "smb", "arrow", "webhdfs")
}


class GenericStorage(GenericReader):
    way_round = "Use a mount of it, or another protocol (for HDFS, webhdfs://)."

    def __init__(self, filesystem: Any, url: str, options: Mapping[str, object]) -> None:
        super().__init__(filesystem, url, options)
        self._renames = not (
            self._memory or filesystem.async_impl or filesystem.mv is AbstractFileSystem.mv
        )
        self._replaces = False  # a rename onto a file has been seen to work

    def _guard(self, root: str, path: str) -> None:
        """Refuse a path outside `root`, or below a link."""
        at = root
        for part in parts_below(root, path)[:-1]:
            at = f"{at}/{part}"
            info = None if self._memory else self._info(at)
            if info and is_link(info):
                raise StorageError(f"{at} is a symbolic link, so {path} was left alone.")

    def _remove(self, path: str) -> None:
        fs, key = self.open(), self._key(path)
        if getattr(type(fs), "_rm_file", None) is AsyncFileSystem._rm_file and _PATTERN.search(key):
            raise self._misread(path)  # the default hands the name to `rm`
        with suppress(FileNotFoundError):
            fs.rm_file(key)

    def _rename(self, source: str, target: str) -> None:
        old, new = self._key(source), self._key(target)
        literal = any(base.__module__ in _LITERAL_MV for base in self._filesystem.__mro__)
        if not literal and _PATTERN.search(old + new):
            raise self._misread(source)
        self._mv(old, new)
        if self._exists(source):  # HDFS refuses with an answer that fsspec takes for success
            raise OSError("the store did not rename it")

    def _mv(self, old: str, new: str) -> None:
        self.open().mv(old, new)

    def _rmdir(self, key: str) -> None:
        self.open().rmdir(key)

    def _make(self, path: str) -> None:
        # In memory an explicit directory would outlive its files, unlike a prefix in a bucket.
        if not self._memory:
            self.open().makedirs(self._key(path), exist_ok=True)

    def _put(self, path: str, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        fs = self.open()
        if not self._renames:
            fs.pipe_file(self._key(path), data)
            return self._confirm(path, data)
        parent, _, name = path.rpartition("/")
        for left in self.list(parent, ".").files:
            if is_temporary(left, name):
                self._remove(f"{parent}/{left}")
        temporary = f"{parent}/{temporary_name(name)}"
        try:
            fs.pipe_file(self._key(temporary), data)
            self._confirm(temporary, data)  # while the old file is still whole
            self._inherit(self._info(path) or {}, self._key(temporary))
            check()
            self._rename(temporary, path)
        except BaseException:
            with suppress(Exception):
                self._remove(temporary)
            raise
        self._confirm(path, data)

    def _confirm(self, path: str, data: bytes | None) -> None:
        if (self.read(path) if self._info(path) else None) != data:
            raise unconfirmed(path)

    def _require_replace(self, root: str, path: str) -> None:
        """A change ends by replacing its record, so find out before it begins whether it can."""
        parent, _, name = path.rpartition("/")
        one, other = (f"{parent}/{temporary_name(name)}" for _ in range(2))
        try:
            for probe in (one, other):
                self.open().pipe_file(self._key(probe), b"")
            try:
                self._rename(one, other)
            except (OSError, ValueError, NotImplementedError) as error:
                raise StorageError(
                    f"Nothing in {root} can be changed safely: its store cannot rename one file "
                    f"onto another ({self._cause(error)}). {self.way_round}"
                ) from None
        finally:
            for probe in (one, other):
                with suppress(Exception):
                    self._remove(probe)
        self._replaces = True

    def _inherit(self, old: Info, key: str) -> None:
        fs = self.open()
        if self._local and old:
            new = os.stat(key)
            if (new.st_uid, new.st_gid) != (old["uid"], old["gid"]):
                os.chown(key, old["uid"], old["gid"])
        if isinstance(old.get("mode"), int) and hasattr(fs, "chmod"):
            fs.chmod(key, stat.S_IMODE(old["mode"]))

    def try_rewrite(self, root: str, path: str) -> str | None:
        if not self._renames:
            return None
        parent, _, name = path.rpartition("/")
        probe = f"{parent}/{temporary_name(name)}"
        with suppress(Exception):  # other faults are for `replace`
            self._guard(root, path)
            old = self._info(path) or {}
            try:
                self.open().pipe_file(self._key(probe), b"")
                self._inherit(old, self._key(probe))
            except PermissionError:
                return "this login cannot write it and keep its owner and group"
            finally:
                with suppress(Exception):
                    self._remove(probe)
        return None

    def write(self, root: str, path: str, data: bytes) -> None:
        with self._doing("write", path):
            self._guard(root, path)
            self._make(path.rpartition("/")[0])
            if self._renames and not self._replaces:
                self._require_replace(root, path)
            self._put(path, data)

    def mark(self, root: str, path: str, data: bytes) -> None:
        with self._doing("write", path):  # in place: a command that changes nothing needs no rename
            self._guard(root, path)
            self._make(path.rpartition("/")[0])
            self.open().pipe_file(self._key(path), data)
            self._confirm(path, data)

    def replace(self, root: str, path: str, before: bytes | None, after: bytes | None) -> None:
        def compare() -> None:
            info = self._info(path)
            if info and (is_link(info) or info["type"] != "file"):
                raise StorageError(f"{path} is not a regular file, so it was left alone.")
            if (self.read(path) if info else None) != before:
                raise conflict(path)

        with self._doing("rewrite", path):
            self._guard(root, path)
            compare()
            if after is not None:
                self._put(path, after, compare)
            elif before is not None:
                self._remove(path)
                self._confirm(path, None)

    def _differs(self, file: File) -> bool | None:
        """None when it is gone."""
        info = self._info(file.path)
        if info is None:
            return None
        return is_link(info) or info["type"] != "file" or self._file(file.path, info) != file

    def changed(self, root: str, files: Sequence[File]) -> set[str]:
        for file in files:
            parts_below(root, file.path)
        with self._doing("read", root):
            differs = self.each(self._differs, files)
        return {file.path for file, other in zip(files, differs, strict=True) if other}

    def delete(self, root: str, files: Sequence[File]) -> dict[str, str]:
        def one(file: File) -> str | None:
            try:
                self._guard(root, file.path)
                differs = self._differs(file)
                if differs is False:
                    self._remove(file.path)
            except Exception as error:
                return self._cause(error)
            return CHANGED if differs else None

        for file in files:
            parts_below(root, file.path)
        causes = self.each(one, files) if self._filesystem.async_impl else map(one, files)
        return {file.path: cause for file, cause in zip(files, causes, strict=True) if cause}

    def move(self, root: str, source: str, target: str) -> None:
        with self._doing("move", source):
            self._guard(root, source)
            self._guard(root, target)
            if not self._renames:
                super().move(root, source, target)
                return
            old, new = self._exists(source), self._exists(target)
            if old and new:
                raise Conflict(f"{target} exists, so {source} was not moved there.")
            if old:
                self._make(target.rpartition("/")[0])
                self._rename(source, target)
            elif not new:
                raise self._missing("move", source)

    def _exists(self, path: str) -> bool:
        return bool(self._info(path)) or (self._local and os.path.islink(self._key(path)))

    def _copy(self, file: File, target: str) -> None:
        self._make(target.rpartition("/")[0])
        self.open().cp_file(self._key(file.path), self._key(target))

    def remove_directory(self, root: str, path: str) -> None:
        with self._doing("remove", path):
            self._guard(root, path)
            info = self._info(path)
            if not info or info["type"] != "directory" or is_link(info):
                return
            fs, key = self.open(), self._key(path)
            try:
                if not fs.ls(key, detail=False):
                    self._rmdir(key)
            except OSError as error:
                if not isinstance(error, ABSENT) and error.errno != errno.ENOTEMPTY:
                    raise

    def make_directory(self, root: str, path: str) -> None:
        with self._doing("create", path):
            if path != root:
                self._guard(root, f"{path}/_")
            self._make(path)

    def upload(self, root: str, path: str, size: int, like: Traits) -> Upload:
        """With no rename, a file is written under its own name, as atomically as the store can."""
        parent, _, name = path.rpartition("/")
        written = f"{parent}/{staged_name(name)}" if self._renames else path

        def begin() -> Any:
            self._guard(root, path)
            self._make(parent)
            if self._exists(path):
                raise taken(path)
            if self._exists(written):
                self._remove(written)
            return self.open().open(self._key(written), "wb")

        def commit() -> None:
            if written != path:
                if self._exists(path):
                    raise taken(path)
                self._rename(written, path)

        imitate, discard = partial(self._imitate, written, like), partial(self._remove, written)
        writing = partial(self._doing, "write", path)
        return StreamUpload(Stream(written, writing, begin, imitate, commit, discard))

    def _imitate(self, path: str, like: Traits) -> None:
        fs, key = self.open(), self._key(path)
        with suppress(Exception):  # few protocols can set these
            if self._local:
                os.utime(key, ns=(like.mtime_ns, like.mtime_ns))
            else:
                fs.ftp.utime(key, (like.mtime_ns / 1e9, like.mtime_ns / 1e9))
        with suppress(Exception):
            if like.mode is not None:
                getattr(fs, "ftp", fs).chmod(key, like.mode & 0o777)
