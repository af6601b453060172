"""Jobs of every format, and a user who does what an error message says."""

import random
import re
import shlex
from contextlib import contextmanager
from unittest import mock

from ckptctl.storage.local import LocalStorage
from tests.lifetime.trainers import TRAINERS
from tests.support import cli

APPLY = ("--apply", "--stopped")
HIGHEST = ["huggingface", "dcp"]  # their trainers have no pointer


def job(format, root, saves=4, seed=1):
    """Saves every 500 steps."""
    root.mkdir(exist_ok=True)
    trainer = TRAINERS[format](root, random.Random(seed))
    for _ in range(saves):
        trainer.save()
    return trainer


def resume(trainer, step, saves=1):
    trainer.restart(step)
    for _ in range(saves):
        trainer.save()


def steps(root):
    """Those that have any file in the run."""
    names = (str(p.relative_to(root)) for p in root.rglob("*") if p.is_file())
    found = (re.search(r"[-_](\d{3,})\b", name) for name in names if ".ckptctl" not in name)
    return sorted({int(match[1]) for match in found if match})


@contextmanager
def dying(operation, after):
    """Ctrl-C at a storage operation, once so many have been done."""
    real, done = getattr(LocalStorage, operation), []

    def call(self, *args):
        if len(done) == after and ".ckptctl/lock" not in str(args):
            raise KeyboardInterrupt
        done.extend(() if ".ckptctl/lock" in str(args) else [1])
        return real(self, *args)

    with mock.patch.object(LocalStorage, operation, call):
        yield


def follow(message, lead, code=0):
    """Run the commands that a message gives after these words."""
    offer = re.search(rf"{lead}[^:]*: ((?:(?:, then )?ckptctl .*?--apply)+)", message)
    assert offer, message
    for command in offer[1].split(", then "):
        cli(*shlex.split(command)[1:], "--stopped", code=code)
