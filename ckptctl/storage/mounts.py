"""Mounts that look like a disk and cannot rename, such as Mountpoint for S3."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from contextlib import suppress

from ckptctl.errors import StorageError

UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP)
# How a mount that can rename says that it will not do so onto a file.
_NO_OVERWRITE = (errno.EEXIST, errno.EPERM)
WAY_ROUND = (
    "A safe change needs a mount that can rename one file onto another. "
    "Give the store's own URL instead, such as s3://bucket/run."
)


def require_replace(fd: int, path: str, one: str, other: str) -> None:
    """A change ends by replacing its record, so try that on two spare names before it begins."""
    try:
        for name in (one, other):
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=fd))
        try:
            os.replace(one, other, src_dir_fd=fd, dst_dir_fd=fd)
        except OSError as error:
            if error.errno in _NO_OVERWRITE:
                raise StorageError(f"Cannot write {path}: {error.strerror}. {WAY_ROUND}") from None
            raise
    finally:
        for name in (one, other):
            with suppress(OSError):
                os.unlink(name, dir_fd=fd)


def take_turn(fd: int) -> None:
    """Keep our other writers out of a directory until `fd` is closed, where that can be done."""
    for _ in range(200):  # not for ever: a cron job may hold this lock around the command
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:  # not every network filesystem locks directories
            return
