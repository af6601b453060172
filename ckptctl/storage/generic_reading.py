"""Read any fsspec filesystem, through only those of its methods that take a path literally."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from ckptctl.model import File
from ckptctl.storage.base import Denied, Listing, is_denied
from ckptctl.storage.client import ClientStorage, plain

Info = Mapping[str, Any]

ABSENT = (FileNotFoundError, NotADirectoryError)
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modified", "created")
_VERSIONS = ("ETag", "etag", "generation")


def _seconds(value: object) -> float | None:
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    return float(value) if isinstance(value, int | float) else None


def is_link(info: Info) -> bool:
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


class GenericReader(ClientStorage):
    def __init__(self, filesystem: Any, url: str, options: Mapping[str, object]) -> None:
        super().__init__(filesystem, url, options)
        self._memory = issubclass(filesystem, MemoryFileSystem)
        self._local = issubclass(filesystem, LocalFileSystem)
        self.undated: float = time.time()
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
        except ABSENT:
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
            except ABSENT:
                if self.kind(path) == "dir":  # something inside it vanished, not the directory
                    raise
                entries = []
            for info in entries:
                name = info["name"].rstrip("/").rpartition("/")[2]
                itself = info["name"].strip("/") == key.strip("/")
                if itself or not plain(name) or not name.startswith(prefix):
                    continue
                child, marker = f"{path}/{name}", info["name"].endswith("/")
                if is_link(info):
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
            except ABSENT:
                raise self._missing("read", path) from None
