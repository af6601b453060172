"""A bucket of keys as directories. S3, GCS and Azure supply the single requests.

They call their library's client directly: its path methods expand patterns, cache listings,
and turn some failures into "not found".
"""

from __future__ import annotations

import inspect
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from typing import Any, Literal, TypeVar

from fsspec.asyn import sync

from ckptctl.errors import InputError, StorageError
from ckptctl.model import File
from ckptctl.storage.base import CHANGED, Conflict, Listing, archived, parts_below, unconfirmed
from ckptctl.storage.client import ClientStorage, conflict, plain
from ckptctl.storage.keys import Entry, as_directories
from ckptctl.storage.remote_uploads import Target
from ckptctl.storage.uploads import Traits, Upload, taken

R = TypeVar("R")

ABSENT = ""  # as the version that a write expects: there must be no object
FIRST_ANSWER = 20  # seconds; the libraries would go on trying a dead endpoint for minutes
BATCH = 1000
FEW = 64  # up to this many files, asking for each beats listing a run
_FSSPEC_OPTIONS = {"use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"}


@dataclass
class _Snapshot:
    root: str
    files: dict[str, File]
    expires: float


class ObjectStorage(ClientStorage):
    swaps = True
    lists_flat = True

    def __init__(self, filesystem: Any, url: str, options: Mapping[str, object]) -> None:
        super().__init__(filesystem, url, options)
        swaps = self._options.pop("conditional_writes", True)
        if not isinstance(swaps, bool):
            raise InputError("The storage option conditional_writes is true or false.")
        self.swaps = swaps
        known = _FSSPEC_OPTIONS.union(
            *(inspect.signature(base.__init__).parameters for base in filesystem.__mro__)
        ) - {"self", "args", "kwargs", "asynchronous", "loop"}
        for name in self._options:
            if name not in known and not self._passed_on(name):
                near = "".join(f" Did you mean {n}?" for n in get_close_matches(name, known, 1))
                raise InputError(f"{name} is not an option of {filesystem.__name__}.{near}")

    def _reset(self) -> None:
        super()._reset()
        self._snapshot: _Snapshot | None = None
        self._answered = False

    def _passed_on(self, option: str) -> bool:
        """Whether the library hands this option, which it does not name, to its client."""
        return False

    @abstractmethod
    def _status(self, error: Exception) -> int | None:
        """The HTTP status of a failure. None when the store itself gave no answer."""

    @abstractmethod
    def _head(self, bucket: str, key: str) -> Entry: ...

    @abstractmethod
    def _page(
        self, bucket: str, prefix: str, flat: bool, limit: int | None, token: str | None
    ) -> tuple[Sequence[Entry], str | None]: ...

    @abstractmethod
    def _get(self, bucket: str, key: str, start: int, end: int | None) -> tuple[bytes, str]:
        """The bytes and their version."""

    @abstractmethod
    def _put(self, bucket: str, key: str, data: bytes, version: str | None, inherit: bool) -> str:
        """Return the new version. `inherit`: keep the old object's encryption key and class."""

    @abstractmethod
    def _upload(self, path: str, target: Target) -> Upload: ...

    @abstractmethod
    def _remove(self, bucket: str, key: str, file: File | None) -> None:
        """Raise Conflict, or fail with 412, unless the object is still `file`."""

    def _remove_batch(self, bucket: str, files: Mapping[str, File]) -> set[str]:
        """Return the keys that the store confirms are gone. The rest are tried one by one."""
        return set()

    def _ambiguous(self, key: str) -> bool:
        return False

    def _refused_as_archived(self, error: Exception) -> bool:
        return False

    def _error(self, action: str, path: str, error: Exception) -> StorageError:
        if self._refused_as_archived(error):
            return archived(path)
        return super()._error(action, path, error)

    @contextmanager
    def _patience(self, small: bool) -> Iterator[float | None]:
        """The seconds to wait for one request."""
        try:
            yield FIRST_ANSWER if small and not self._answered else None
        except TimeoutError:
            raise TimeoutError("the store did not answer in time") from None
        self._answered = True

    def _run(self, request: Callable[[Any], Awaitable[R]], small: bool = False) -> R:
        fs = self.open()
        with self._patience(small) as timeout:
            result: R = sync(fs.loop, request, fs, timeout=timeout)
        return result

    def _split(self, path: str) -> tuple[str, str]:
        host, _, key = path.partition("://")[2].partition("/")
        if key and (not plain(key) or self._ambiguous(key)):
            raise self._misread(path)
        return host.partition("@")[0], key

    def _entries(
        self, path: str, prefix: str = "", flat: bool = False, limit: int | None = None
    ) -> Iterator[tuple[str, Entry]]:
        """What is below `path`, with names relative to it."""
        bucket, key = self._split(path)
        base, token = f"{key}/" if key else "", None
        while True:
            with self._doing("list", path):
                try:
                    entries, token = self._page(bucket, base + prefix, flat, limit, token)
                except Exception as error:
                    if token is None and self._status(error) == 404:  # no such bucket
                        return
                    raise
            for entry in entries:
                if entry.key.startswith(base + prefix):
                    yield entry.key[len(base) :], entry
            if not token:
                return

    def kind(self, path: str) -> Literal["file", "dir"] | None:
        bucket, key = self._split(path)
        if not key:
            with self._doing("list", path), self._unless(404):
                self._page(bucket, "", False, 1, None)
                return "dir"
            return None
        if next(self._entries(path, limit=1), None):
            return "dir"
        entry = self._entry(path)
        return None if entry is None else "dir" if entry.key.endswith("/") else "file"

    def _entry(self, path: str) -> Entry | None:
        bucket, key = self._split(path)
        with self._doing("read", path), self._unless(404):
            return self._head(bucket, key) if key else None
        return None

    def stat(self, path: str) -> File | None:
        entry = self._entry(path)
        return None if entry is None or entry.key.endswith("/") else entry.file(path)

    def seems_readable(self, path: str) -> bool:
        return True

    def is_archived(self, path: str) -> bool:
        entry = self._entry(path)
        return bool(entry and entry.archived)

    def list(self, path: str, prefix: str = "") -> Listing:
        return self._listings(path, self._entries(path, prefix))[path]

    def list_tree(self, path: str) -> dict[str, Listing]:
        return self._listings(path, self._entries(path, flat=True))

    def list_flat(self, path: str, most: int) -> dict[str, Listing]:
        entries = [*islice(self._entries(path, flat=True), most)]
        return self._listings(path, entries) if len(entries) < most else {}

    def _listings(self, path: str, entries: Iterable[tuple[str, Entry]]) -> dict[str, Listing]:
        if "/.ckptctl" not in path:  # a new plan may follow; reading the lock or pins is not one
            self._snapshot = None
        return as_directories(path, entries)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        bucket, key = self._split(path)
        if (end is not None and end <= start) or start >> 60 or not key:
            if self.stat(path) is None:
                raise self._missing("read", path)
            return b""
        with self._doing("read", path):
            try:  # servers ignore or reject a range that overflows
                return self._get(bucket, key, start, None if end is None or end >> 60 else end)[0]
            except Exception as error:
                if self._status(error) == 416:  # starts past the end
                    return b""
                if self._status(error) == 404:
                    raise self._missing("read", path) from None
                raise

    def write(self, root: str, path: str, data: bytes) -> None:
        parts_below(root, path)
        with self._doing("write", path):
            self._confirm(path, data, self._put(*self._split(path), data, None, False), ABSENT)

    def upload(self, root: str, path: str, size: int, like: Traits) -> Upload:
        bucket, key = self._split(path)

        @contextmanager
        def writing() -> Iterator[None]:
            with self._doing("write", path):
                try:
                    yield
                except Exception as error:
                    if self._status(error) in (409, 412):
                        raise taken(path) from None
                    raise

        def put_whole(data: bytes) -> None:
            self._put(bucket, key, data, ABSENT if self.swaps else None, False)

        return self._upload(path, Target(bucket, key, size, self.swaps, writing, put_whole))

    def _confirm(self, path: str, data: bytes | None, stored: str, old: str) -> None:
        """Read back the version `stored`, which took the place of `old`."""
        if self._held(path)[0] == data:
            return
        # Asked again, since the version may have been read before a later writer's content.
        version = self._held(path)[1]
        if stored and version not in (stored, old, ABSENT):
            raise Conflict(f"{path} holds something other than what was just written to it.")
        raise unconfirmed(path)

    def _held(self, path: str) -> tuple[bytes | None, str]:
        with self._unless(404):
            return self._current(*self._split(path))
        return None, ABSENT

    def _current(self, bucket: str, key: str) -> tuple[bytes, str]:
        return self._get(bucket, key, 0, None)

    def replace(self, root: str, path: str, before: bytes | None, after: bytes | None) -> None:
        parts_below(root, path)
        bucket, key = self._split(path)
        with self._doing("rewrite", path):
            # Before the content, so that a delete cannot take a version that was not compared.
            file = self.stat(path) if after is None else None
            content, version = self._held(path)
            if content != before or (after is None and (file is None) != (before is None)):
                raise conflict(path)
            expected, stored = version if self.swaps else None, ABSENT
            try:
                if after is not None:
                    stored = self._put(bucket, key, after, expected, before is not None)
                elif file:
                    self._remove(bucket, key, file)
            except Exception as error:
                status = self._status(error)
                if status not in (409, 412) and (status != 404 or before is None):
                    raise
                # When an answer is lost, the client's second try fails against its first.
                if self._held(path)[0] == after:
                    return
                raise conflict(path) from None
            self._confirm(path, after, stored, version)

    def changed(self, root: str, files: Sequence[File]) -> set[str]:
        refused = {f.path for f in files if self._ambiguous("/".join(parts_below(root, f.path)))}
        doubtful = [file for file in files if file.path not in refused]
        if len(doubtful) > FEW:
            snapshot = self._snapshot
            if snapshot is None or snapshot.root != root or time.monotonic() > snapshot.expires:
                snapshot = self._snapshot = self._take_snapshot(root)
                doubtful = [file for file in doubtful if file.path in snapshot.files]
            # A listing vouches for a file once: whoever asks again gets a fresh answer.
            doubtful = [file for file in doubtful if snapshot.files.pop(file.path, None) != file]
        now = self.each(self.stat, [file.path for file in doubtful])
        return refused | {
            old.path for old, new in zip(doubtful, now, strict=True) if new and new != old
        }

    def _take_snapshot(self, root: str) -> _Snapshot:
        self._snapshot, began, files = None, time.monotonic(), {}
        for name, entry in self._entries(root, flat=True):
            path = f"{root}/{name}"
            files[path] = entry.file(path)
        ended = time.monotonic()
        # Listing then takes at most a fifth of a prune, whatever the run's size.
        return _Snapshot(root, files, ended + max(2.0, 4 * (ended - began)))

    def delete(self, root: str, files: Sequence[File]) -> dict[str, str]:
        failed: dict[str, str] = {}
        keys: list[tuple[str, File]] = []
        for file in files:
            parts_below(root, file.path)
            try:
                keys.append((self._split(file.path)[1], file))
            except StorageError:
                failed[file.path] = "the store's client could take its name for another one"
        bucket = self._split(root)[0]
        down: list[str] = []  # once the store stops answering, do not wait for each file

        def one(item: tuple[str, File]) -> None:
            key, file = item
            if down:
                failed[file.path] = down[0]
                return
            try:
                self._remove(bucket, key, file)
            except Exception as error:
                status = self._status(error)
                if status == 412 or isinstance(error, Conflict):
                    failed[file.path] = CHANGED
                elif status != 404:
                    failed[file.path] = self._cause(error)
                    if status is None or status >= 500:
                        down.append(failed[file.path])

        for at in range(0, len(keys), BATCH):
            batch, gone = dict(keys[at : at + BATCH]), set()
            if not down:
                with suppress(Exception):  # each file then gets its own try, and its own cause
                    gone = self._remove_batch(bucket, batch)
            self.each(one, [item for item in batch.items() if item[0] not in gone])
        return failed

    def remove_directory(self, root: str, path: str) -> None:
        parts_below(root, path)
        names = [name for name, _ in islice(self._entries(path, limit=2), 2)]
        if not any(names):
            bucket, key = self._split(path)
            with self._doing("remove", path):
                if names:
                    with self._unless(404, 409):
                        self._remove(bucket, f"{key}/", None)
                with self._unless(404, 409):  # gone, or no longer empty
                    self._remove_folder(bucket, key)

    @contextmanager
    def _unless(self, *statuses: int) -> Iterator[None]:
        """These answers are no failure."""
        try:
            yield
        except Exception as error:
            if self._status(error) not in statuses:
                raise

    def _remove_folder(self, bucket: str, key: str) -> None:
        """Remove an empty directory that the store keeps under a name with no slash."""
