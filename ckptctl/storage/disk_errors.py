"""What a disk's refusal means, and what to do about it."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptctl.errors import StorageError
from ckptctl.storage import mounts
from ckptctl.storage.base import DiskFull, Missing

_FULL = (errno.ENOSPC, errno.EDQUOT)


def _whose(path: str) -> str:
    """In the records, what shuts a user out is the last thing on the path that they can see."""
    while "/.ckptctl/" in f"{path}/":
        with suppress(OSError):
            info = os.stat(path)
            join = "join that group, or " if info.st_mode & stat.S_IRWXG else ""
            return (
                f" {path} belongs to user {info.st_uid} and group {info.st_gid}: "
                f"{join}have that user or root open it to you."
            )
        path = os.path.dirname(path)
    return ""


def explained(action: str, path: str, error: OSError) -> StorageError:
    cause = f"Cannot {action} {path}: {error.strerror or error}."
    if error.errno == errno.ENOENT or (action == "read" and error.errno == errno.ENOTDIR):
        return Missing(f"{cause} Run the command again.")
    if error.errno in mounts.UNSUPPORTED and action in ("write", "rewrite", "move"):
        return StorageError(f"{cause} {mounts.WAY_ROUND}")
    if error.errno in _FULL:
        return DiskFull(f"{cause} Free some space and run the command again.")
    if error.errno == errno.EACCES:
        cause += _whose(path if action in ("read", "list") else os.path.dirname(path))
    return StorageError(f"{cause} Check the permissions and the mount, then run the command again.")


@contextmanager
def doing(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explained(action, path, error) from error
