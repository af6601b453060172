"""Stop ckptctl as SIGKILL would, without the cost of a process."""

import os
from contextlib import contextmanager, suppress
from unittest import mock

_CALLS = ("unlink", "replace", "rename", "rmdir", "mkdir", "utime", "open")
_KINDS = {
    "any": _CALLS[:-1],
    "file": ("unlink", "replace", "rename"),
    "record": ("replace",),
    "rmdir": ("rmdir",),
}


class Killed(BaseException):
    pass


@contextmanager
def killed(root, kind, at):
    """Die before system call number `at` of a kind. Yields a list that is not empty if it did.

    Every later call fails too, so no handler tidies up.
    """
    seen, dead = [], []

    def wrap(name):
        real = getattr(os, name)

        def call(*args, **options):
            is_record = str(args[name == "replace"]).endswith(".json") and "/changes/" in str(args)
            if name in _KINDS[kind] and (is_record or kind != "record"):
                seen.append(name)
            if len(seen) >= at:
                dead.append(name)
                raise Killed
            return real(*args, **options)

        return call

    with mock.patch.multiple(os, **{name: wrap(name) for name in _CALLS}), suppress(Killed):
        yield dead
    # This process lives on, so its lock would not pass for a dead one's.
    for lock in root.glob(".ckptctl/lock.*") if dead else ():
        lock.unlink()
