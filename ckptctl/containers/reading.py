"""Ranged reads that trust no length found in a file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, Protocol

from ckptctl import text
from ckptctl.model import File

JSON_LIMIT = 128_000_000
CHUNK = 8 << 20


class Damage(Exception):
    """What is wrong with a file, worded to follow its name."""


class TooLarge(Damage):
    """Past a limit of ours, so nothing is known of it."""


class Source(Protocol):
    """All that a reader needs of a Storage."""

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes: ...


class Reader:
    """One file, read `ahead` bytes at a time up to `end`, so that small reads share a request."""

    def __init__(self, storage: Source, path: str, end: int, ahead: int = 0) -> None:
        self._storage, self._path, self.end, self._ahead = storage, path, end, ahead
        self._held = 0, b""  # where it starts, and its bytes: one value, so threads can share it

    def read(self, start: int, end: int) -> bytes:
        if not 0 <= start <= end <= self.end:
            raise Damage("is truncated or corrupt: it refers to bytes that it does not have")
        at, held = self._held
        if start < at or end > at + len(held):
            at, stop = start, min(max(end, start + self._ahead), self.end)
            held = self._storage.read(self._path, start, stop) if stop > start else b""
            self._held = at, held
            if len(held) < end - start:
                raise Damage("is shorter than it was when listed")
        return held[start - at : end - at]

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, CHUNK):
            yield self.read(at, min(at + CHUNK, end))


class Opened:
    """One file whose first `held` bytes are read once, if at all, and any others as asked for."""

    def __init__(self, storage: Source, file: File, held: int) -> None:
        self._storage, self.file, self.held = storage, file, min(held, file.size)
        self._head: bytes | None = None

    def fetch(self, start: int, end: int) -> bytes:
        """Threads may share it."""
        return Reader(self, self.file.path, self.file.size).read(start, end)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        if end is None or end > self.held:
            return self._storage.read(path, start, end)
        if self._head is None:
            self._head = self._storage.read(path, 0, self.held)
        return self._head[start:end]


def too_large(size: int, limit: int) -> str:
    return f"is {text.size(size)}, past the limit of {text.size(limit)}"


def read_whole(storage: Source, file: File, limit: int = JSON_LIMIT) -> bytes:
    if file.size > limit:
        raise Damage(too_large(file.size, limit))
    if not file.size:
        raise Damage("is empty")
    return Reader(storage, file.path, file.size).read(0, file.size)


def json_object(raw: bytes) -> dict[str, Any]:
    try:
        value = json.loads(raw.decode())  # as text, so that a BOM fails as it does in a trainer
    except (ValueError, RecursionError):
        raise Damage("is truncated or corrupt: its JSON does not parse") from None
    if not isinstance(value, dict):
        raise Damage("is corrupt: its JSON is not an object")
    return value
