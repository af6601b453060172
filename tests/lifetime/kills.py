"""Stop ckptctl as SIGKILL would, without the cost of a process."""

import os
import re
from contextlib import contextmanager, suppress
from unittest import mock

_CALLS = ("unlink", "replace", "rename", "rmdir", "mkdir", "utime", "open")


def _counts(kind, call, args):
    """A "file" is the trainer's. A "record" is that of a change, or an entry of the log."""
    name = os.path.basename(str(args[call in ("replace", "rename")]))
    is_record = re.fullmatch(r"\d+-[a-z-]+\.json", name)
    if kind == "file":
        is_ours = is_record or re.search(r"ckptctl|^lock\.|^times\.json", name)
        return call in ("unlink", "replace", "rename") and not is_ours
    if kind == "record":
        return call == "replace" and is_record
    return call != "open" if kind == "any" else call == kind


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
            if _counts(kind, name, args):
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
