"""What all fsspec storages share: the client's life, errors, threads, and a repeatable move."""

from __future__ import annotations

import errno
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ckptctl.errors import CkptctlError, InputError, StorageError
from ckptctl.model import File
from ckptctl.storage.base import CHANGED, Conflict, DiskFull, Listing, Missing, Storage, parts_below
from ckptctl.storage.options import redact
from ckptctl.storage.threads import Threads
from ckptctl.storage.uploads import Traits, Upload

T = TypeVar("T")
R = TypeVar("R")

_CHUNK = 16 << 20
WHOLE = 8 << 20  # a fresh copy up to this size is compared byte for byte
_SAMPLE = 64 << 10
_SAMPLE_GAP = 256 << 20  # less than a part of a copy in parts


def plain(name: str) -> bool:
    """Whether no client or server would tidy this relative path into another one."""
    return not any(part in ("", ".", "..") for part in name.split("/"))


def conflict(path: str) -> Conflict:
    return Conflict(f"{path} has changed since it was read, so it was left alone.")


class ClientStorage(Storage):
    remote = True
    overlaps = True
    advice = "Check the path, the credentials and the connection, then run the command again."

    def __init__(self, filesystem: Any, url: str, options: Mapping[str, object]) -> None:
        self._filesystem = filesystem
        self._url = url
        self._options: dict[str, Any] = dict(options)
        self._unpickled = False
        self._reset()

    def _reset(self) -> None:
        """Create what belongs to one process."""
        self._client: tuple[int, Any] | None = None
        self._connecting = threading.Lock()
        self._threads = Threads()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_client", "_connecting", "_threads", "_snapshot")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickled=True)
        self._reset()

    def open(self) -> Any:
        """The filesystem object, made on first use in each process."""
        with self._connecting:
            if self._client is None or self._client[0] != os.getpid():
                try:
                    # A worker unpickles a storage per task, and should not connect for each.
                    fresh = {"skip_instance_cache": not self._unpickled}
                    self._client = os.getpid(), self._connect({**self._options, **fresh})
                except CkptctlError:
                    raise
                except Exception as error:
                    if not self._misconfigured(error):
                        raise self._error("open", self._url, error) from None
                    raise InputError(
                        f"Cannot open {self._url}: {self._cause(error)}. "
                        "Check the --storage-option values and the store's own settings."
                    ) from None
            return self._client[1]

    @abstractmethod
    def _connect(self, options: dict[str, Any]) -> Any: ...

    def _misconfigured(self, error: Exception) -> bool:
        return isinstance(error, TypeError | ValueError | KeyError | AttributeError)

    def _cause(self, error: BaseException) -> str:
        return redact(str(error), self._options).rstrip(".") or type(error).__name__

    def _error(self, action: str, path: str, error: Exception) -> StorageError:
        cause = f"Cannot {action} {path}: {self._cause(error)}."
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DiskFull(f"{cause} Free some space and run the command again.")
        return StorageError(f"{cause} {self.advice}")

    @contextmanager
    def _doing(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except CkptctlError:
            raise
        except Exception as error:
            # Not chained: a traceback would show what the message leaves out.
            raise self._error(action, path, error) from None

    def _missing(self, action: str, path: str) -> Missing:
        return Missing(f"Cannot {action} {path}: there is no such file. Run the command again.")

    def _misread(self, path: str) -> StorageError:
        return StorageError(
            f"{path} was left alone: the store's client could take that name for another one. "
            "Rename it with the store's own tools."
        )

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> Sequence[R]:
        return self._threads.map(function, items) if self.overlaps else [*map(function, items)]

    def _walk(self, path: str) -> dict[str, Listing]:
        """`list_tree`, a level at a time."""
        tree: dict[str, Listing] = {}
        level = [path]
        while level:
            found = self.each(self.list, level)
            tree.update(zip(level, found, strict=True))
            level = [
                f"{at.path}/{name}" for at in found for name in at.dirs if name not in at.links
            ]
        return tree

    def move(self, root: str, source: str, target: str) -> None:
        parts_below(root, source)
        parts_below(root, target)
        old, new = self.stat(source), self.stat(target)
        if old is None:
            if new is None:
                raise self._missing("move", source)
            return
        if new is None:
            self._checked_copy(root, old, target, "move")
        # Nothing says that this one began as a copy, so no sample will do.
        elif source == target or not self._same(old, new, _chunks(old.size)):
            raise Conflict(f"{target} exists, so {source} was not moved there.")
        for cause in self.delete(root, [old]).values():
            if cause == CHANGED:
                raise conflict(source)
            raise StorageError(f"Cannot move {source}: {cause}. {self.advice}")

    def copy(self, root: str, file: File, target: str) -> File:
        parts_below(root, target)
        if self.kind(target):
            raise Conflict(f"{target} exists, so {file.path} was not copied there.")
        if self.changed(root, [file]):
            raise conflict(file.path)
        return self._checked_copy(root, file, target, "copy")

    def _checked_copy(self, root: str, old: File, target: str, verb: str) -> File:
        with self._doing(verb, old.path):
            self._copy(old, target)
            new = self.stat(target)
        if new is None or not self._same(old, new, _samples(old.size)):
            self.delete(root, [new] if new else [])  # it would stand in the next try's way
            raise StorageError(
                f"The copy of {old.path} differs from it, so it stays. Run the command again."
            )
        return new

    @abstractmethod
    def _copy(self, file: File, target: str) -> None: ...

    @abstractmethod
    def upload(self, root: str, path: str, size: int, like: Traits) -> Upload:
        """One new file, which comes in parts from another storage."""

    def _checksums_agree(self, one: File, other: File) -> bool | None:
        """None unless the store has computed checksums that can be compared."""
        return None

    def _same(self, one: File, other: File, spans: Sequence[tuple[int, int]]) -> bool:
        if one.size != other.size:
            return False
        with self._doing("compare", one.path):
            agree = self._checksums_agree(one, other)
        if agree is not None:
            return agree
        return all(self.read(one.path, *span) == self.read(other.path, *span) for span in spans)


def _chunks(size: int) -> list[tuple[int, int]]:
    return [(at, at + _CHUNK) for at in range(0, size, _CHUNK)]


def _samples(size: int) -> list[tuple[int, int]]:
    """Reading all of a copy that the server made would download each checkpoint twice."""
    if size <= WHOLE:
        return _chunks(size)
    starts = [*range(0, size, min(size // 8, _SAMPLE_GAP)), max(size - _SAMPLE, 0)]
    return [(at, at + _SAMPLE) for at in starts]
