"""A disk that counts as slow without the wait, and a count of what is asked of it."""

import os
import threading
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from ckptctl.storage import pace
from tests.changing import faults


@contextmanager
def slow(yes=True):
    """Every operation counts as slow, and the first is proof."""
    with mock.patch.multiple(pace, SLOW_SECONDS=0.0 if yes else float("inf"), PROOF=1):
        yield


class Operation(NamedTuple):
    call: str
    path: str
    thread: int


@contextmanager
def operations(*calls):
    """Yields a growing list. A name in an open directory is given with that directory."""
    seen, directories = [], {}

    def wrap(name):
        real = getattr(os, name)

        def call(path, *args, **kwargs):
            inside = kwargs.get("dir_fd")
            full = str(path) if inside is None else f"{directories.get(inside)}/{path}"
            result = real(path, *args, **kwargs)
            if name == "open":
                directories[result] = full
            if name in calls:
                seen.append(Operation(name, full, threading.get_ident()))
            return result

        return call

    with mock.patch.multiple(os, **{name: wrap(name) for name in {"open", *calls}}):
        yield seen


def paths(seen, ending=""):
    return [operation.path for operation in seen if operation.path.endswith(ending)]


def run_until_killed(args, at):
    with slow():
        faults.run_until_killed(args, at)
