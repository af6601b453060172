"""Whole runs of every format, and what must be the same after a trip to an archive."""

import os
import shutil
from pathlib import Path

import ckptctl
from tests.changing.faults import FORMATS
from tests.formats import helpers as h
from tests.formats.trainers import SPECIMENS
from tests.jobs import Job
from tests.support import tree

EVERY_FORMAT = [*FORMATS, *SPECIMENS]
KEEP_ONE = ckptctl.Policy(keep_last=1)


def make(name, path):
    if name == "tensorflow":
        return Job(path, ranks=1).train(2000).root
    if name in SPECIMENS:
        return SPECIMENS[name].copy(path)
    return Path(shutil.move(h.copy(name, path.parent / f"{path.name}.new"), path))


def exact(root):
    """Bytes, modes and times. A state file that was rewritten has a new time, as after a prune."""
    stats = {name: os.stat(root / name) for name in tree(root)}
    return {
        name: (data, stats[name].st_mode, name.endswith("checkpoint") or stats[name].st_mtime_ns)
        for name, data in tree(root).items()
    }


def statuses(path, **settings):
    (run,) = ckptctl.ls(path, **settings).runs
    return {row.step: row.status for row in run.checkpoints}


def place(cold):
    (only,) = cold.iterdir()
    return only


def problems(path, **settings):
    runs = ckptctl.audit(path, **settings).runs
    return [f.message for run in runs for f in run.findings if f.severity == "error"]
