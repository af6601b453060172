"""Any fsspec filesystem, through only those of its methods that take a path literally."""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from ckptctl.errors import StorageError
from ckptctl.model import File
from ckptctl.storage.base import Conflict, Denied, Listing, is_denied, parts_below, unconfirmed
from ckptctl.storage.client import CHANGED, ClientStorage, conflict, plain
from ckptctl.storage.local import is_temporary, temporary_name

Info = Mapping[str, Any]

_ABSENT = (FileNotFoundError, NotADirectoryError)
_PATTERN = re.compile(r"[*?\[]")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modified", "created")
_VERSIONS = ("ETag", "etag", "generation")
# Their `mv` is a rename. The default one expands patterns, and an unknown one may call it.
_LITERAL_MV = {
    f"fsspec.implementations.{name}" for name in ("local", "sftp", "ftp", "smb", "arrow", "webhdfs")
}


def _seconds(value: object) -> float | None:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    return float(value) if isinstance(value, int | float) else None


def _is_link(info: Info) -> bool:
    return bool(info.get("islink")) or "link" in info["type"].lower()  # also symlink and slink


class _Files(Mapping[str, File]):
    """A link into a closed place is a name, as on a disk: only what needs its size fails."""

    def __init__(self, found: Mapping[str, File | str]) -> None:
        self._found = found

    def __getitem__(self, name: str) -> File:
        if isinstance(file := self._found[name], str):
            raise Denied(file)
        return file

    def __contains__(self, name: object) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)


class GenericStorage(ClientStorage):
    way_round = "Use a mount of it, or another protocol (for HDFS, webhdfs://)."

    def __init__(self, filesystem: Any, url: str, options: Mapping[str, object]) -> None:
        super().__init__(filesystem, url, options)
        self._memory = issubclass(filesystem, MemoryFileSystem)
        self._local = issubclass(filesystem, LocalFileSystem)
        self._renames = not (
            self._memory or filesystem.async_impl or filesystem.mv is AbstractFileSystem.mv
        )
        self.undated: float = time.time()
        self._replaces = False  # a rename onto a file has been seen to work
        self.resolves_links = self._local
        # One connection, as in FTP, cannot be shared.
        self.overlaps = bool(self._memory or self._local or filesystem.async_impl)

    def _connect(self, options: dict[str, Any]) -> Any:
        from_url = self._filesystem._get_kwargs_from_urls(self._url)
        fs = self._filesystem(**{**from_url, **options})
        fs.dircache.use_listings_cache = False  # not an argument: some pass theirs to a client
        return fs

    def _key(self, path: str) -> str:
        protocol, _, rest = path.partition("://")
        if not plain(rest.removeprefix("/")):
            raise self._misread(path)
        if self._memory:  # its own parser drops the slash from a name with "::"
            return "/" + rest.lstrip("/")
        known = self._filesystem.protocol
        known = (known,) if isinstance(known, str) else known
        strip = self._filesystem._strip_protocol
        key: str = strip(f"{protocol if protocol in known else known[0]}://{rest}")
        if not key.endswith(rest.partition("/")[2]) or strip(key) != key:
            raise self._misread(path)
        return key

    def _info(self, path: str) -> Info | None:
        fs, key = self.open(), self._key(path)
        fs.invalidate_cache()
        try:
            if self._memory and key in fs.store:  # its `info` goes through every file
                return dict(fs.ls(key, detail=True)[0])
            return dict(fs.info(key))
        except _ABSENT:
            return None
        except OSError as error:
            if error.errno == errno.ELOOP:
                return None
            raise

    def _file(self, path: str, info: Info) -> File:
        times = (_seconds(info.get(name)) for name in _TIMES)
        mtime = next((seconds for seconds in times if seconds is not None), None)
        if mtime is None:
            with suppress(NotImplementedError):
                mtime = _seconds(self.open().modified(self._key(path)))
        if mtime is None:  # a file of unknown age must not look old enough to delete
            mtime = self.undated
        version = next((info[name] for name in _VERSIONS if info.get(name)), mtime)
        return File(path, int(info["size"]), mtime, str(version))

    def kind(self, path: str) -> Literal["file", "dir"] | None:
        with self._doing("read", path):
            info = self._info(path)
            return None if info is None else "dir" if info["type"] == "directory" else "file"

    def stat(self, path: str) -> File | None:
        with self._doing("read", path):
            info = self._info(path)
            return self._file(path, info) if info and info["type"] == "file" else None

    def real(self, path: str) -> str:
        if not self._local:
            return path
        return f"{path.partition('://')[0]}://{os.path.realpath(self._key(path))}"

    def list(self, path: str, prefix: str = "") -> Listing:
        files, dirs, links, closed = {}, set(), {}, {}
        with self._doing("list", path):
            fs, key = self.open(), self._key(path)
            fs.invalidate_cache()
            try:
                entries = fs.ls(key, detail=True)
            except _ABSENT:
                if self.kind(path) == "dir":  # something inside it vanished, not the directory
                    raise
                entries = []
            for info in entries:
                name = info["name"].rstrip("/").rpartition("/")[2]
                itself = info["name"].strip("/") == key.strip("/")
                if itself or not plain(name) or not name.startswith(prefix):
                    continue
                child, marker = f"{path}/{name}", info["name"].endswith("/")
                if _is_link(info):
                    links[name] = self.real(child)
                    try:
                        info = self._info(child) or info
                    except PermissionError as error:
                        if not is_denied(denied := self._error("read", child, error)):
                            raise
                        closed[name] = str(denied)
                        continue
                if marker or info["type"] == "directory":
                    dirs.add(name)
                elif info["type"] == "file":
                    files[name] = self._file(child, info)
        return Listing(path, _Files({**files, **closed}) if closed else files, dirs, links)

    def list_tree(self, path: str) -> dict[str, Listing]:
        return self._walk(path)  # not `find`, which leaves out a directory that it cannot read

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        with self._doing("read", path):
            if self._local or start or end is not None:
                # A FIFO would block, and a range past the end means something else to each.
                file = self.stat(path)
                if file is None:
                    raise self._missing("read", path)
                end = None if end is None else min(end, file.size)
                if (start and start >= file.size) or (end is not None and end <= start):
                    return b""
            fs = self.open()
            fs.invalidate_cache()
            try:
                return bytes(fs.cat_file(self._key(path), start=start or None, end=end))
            except _ABSENT:
                raise self._missing("read", path) from None

    def _guard(self, root: str, path: str) -> None:
        """Refuse a path outside `root`, or below a link."""
        at = root
        for part in parts_below(root, path)[:-1]:
            at = f"{at}/{part}"
            info = None if self._memory else self._info(at)
            if info and _is_link(info):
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
            if info and (_is_link(info) or info["type"] != "file"):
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
        return _is_link(info) or info["type"] != "file" or self._file(file.path, info) != file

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
            if not info or info["type"] != "directory" or _is_link(info):
                return
            fs, key = self.open(), self._key(path)
            try:
                if not fs.ls(key, detail=False):
                    self._rmdir(key)
            except OSError as error:
                if not isinstance(error, _ABSENT) and error.errno != errno.ENOTEMPTY:
                    raise

    def make_directory(self, root: str, path: str) -> None:
        with self._doing("create", path):
            if path != root:
                self._guard(root, f"{path}/_")
            self._make(path)
