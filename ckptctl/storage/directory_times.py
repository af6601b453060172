"""Change what is in a directory without making it look new to a trainer that rotates by time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ckptctl.storage.base import Storage
from ckptctl.storage.descriptors import directory
from ckptctl.storage.local import LocalStorage


@contextmanager
def kept(storage: Storage, root: str, paths: Iterable[str]) -> Iterator[list[str]]:
    """Yields a list, which afterwards has those whose time only their owner could put back."""
    before, refused = {}, list[str]()
    for path in paths if isinstance(storage, LocalStorage) else ():
        with suppress(OSError), directory(root, path) as fd:  # a save may be a loose file
            before[path] = os.stat(fd)
    try:
        yield refused
    finally:
        for path, was in before.items():
            with suppress(OSError), directory(root, path) as fd:
                try:
                    if os.stat(fd).st_mtime_ns != was.st_mtime_ns:
                        os.utime(fd, ns=(was.st_atime_ns, was.st_mtime_ns))
                except PermissionError:
                    refused.append(path)
