"""Runs of every format to change, and ways to stop a change at any point."""

import os
import shutil
import signal
from contextlib import contextmanager
from unittest import mock

from ckptctl.errors import StorageError
from tests.formats.helpers import cut
from tests.formats.trainers import SPECIMENS
from tests.jobs import START, Job
from tests.support import FIXTURES, cli

FORMATS = ["tensorflow", "verl-ppo", "dcp-2rank", "hf-2rank"]
EVERY_FORMAT = [*FORMATS, *SPECIMENS]
_OPERATIONS = ("kind", "stat", "list", "list_tree", "read", "write", "mark", "replace", "changed")
_OPERATIONS += ("delete", "move", "copy", "remove_directory", "make_directory")


def damaged_run(name, path):
    """A run whose newest checkpoint is not usable, so that prune and repair both have work."""
    if name == "tensorflow":
        return Job(path, ranks=1).train(2000).save(2500, only=[0]).root
    if one := SPECIMENS.get(name):
        needed = one.needs(one.copy(path), one.steps[-1])
        # A trainer loads a save without its RNG state, so a repair would not move that one.
        cut(max((f for f in needed if "random_states" not in f.name), key=os.path.getsize))
        return path
    shutil.copytree(FIXTURES / "torch-runs" / name, path)
    saves = sorted(p for p in path.iterdir() if p.is_dir())
    victim = max(
        (p for p in sorted(saves[-1].rglob("*")) if p.suffix in (".pt", ".distcp")),
        key=os.path.getsize,
    )
    victim.write_bytes(victim.read_bytes()[:100])
    for save in saves[-3], saves[-1]:
        (save / "notes.txt").write_text("not the trainer's")
    for number, save in enumerate(saves):
        for file in save.rglob("*"):
            os.utime(file, (START + 600 * number, START + 600 * number))
    return path


@contextmanager
def failing(storage_class, at, forever):
    """Make storage operation number `at` fail: once, or from then on. Yields the count so far."""
    seen = []

    def wrap(name):
        real = getattr(storage_class, name)

        def operation(self, *args, **kwargs):
            if name == "delete" and len(args[1]) > 1:  # each file is a chance to fail
                return {k: v for file in args[1] for k, v in self.delete(args[0], [file]).items()}
            seen.append(name)
            if len(seen) == at or (forever and len(seen) > at):
                raise StorageError(f"Injected failure of {name}.")
            return real(self, *args, **kwargs)

        return operation

    with mock.patch.multiple(storage_class, **{name: wrap(name) for name in _OPERATIONS}):
        yield seen


def run_until_killed(args, at):
    """In a child process: SIGKILL just before system call number `at` that changes the disk."""
    calls = []

    def wrap(real):
        def call(*a, **k):
            calls.append(real)
            if len(calls) == at:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*a, **k)

        return call

    for name in ("unlink", "replace", "rename", "rmdir", "fsync", "utime"):
        setattr(os, name, wrap(getattr(os, name)))
    cli(*args)
