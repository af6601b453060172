"""Accelerate's fixture runs, and what its own loader would make of a directory."""

import os
import re
import shutil
from pathlib import Path

from tests.formats import helpers as h
from tests.support import FIXTURES, cli_json

RUNS = FIXTURES / "accelerate-runs"
ORDER = {  # in which the saves were written
    "auto": [f"checkpoints/checkpoint_{n}" for n in (0, 1, 2, 3)],
    "resumed": [f"checkpoints/checkpoint_{n}" for n in (2, 3, 0, 1)],
    "deepspeed": [f"checkpoints/checkpoint_{n}" for n in (0, 1, 2, 3)],
    "steps": [f"step_{n}" for n in (10, 20, 30, 40)],
    "diffusers": [f"checkpoint-{n}" for n in (10, 20, 30, 40)],
}
APPLY = ("--stopped", "--apply")
PRUNE = ("--keep-last", 1, "--grace", 0, *APPLY)


def copy(name, target, apart=600):
    """A writable copy, saved long ago, and its saves, oldest first."""
    run = Path(shutil.copytree(RUNS / name, Path(target) / name))
    saves = [run / save for save in ORDER[name]]
    for at, save in enumerate(saves):
        h.date(save, h.START + apart * at)
    return run, saves


def loaded(project):
    """As `load_state()` chooses, failing as it does."""
    folder = project / "checkpoints"
    return (
        folder / sorted(os.listdir(folder), key=lambda name: int(re.findall(r"\d+", name)[0]))[-1]
    )


def left(saves):
    return [save for save in saves if save.exists()]


def latest(path, *options):
    return Path(cli_json("latest", path, *options)["path"])


def findings(path, *options):
    [run] = cli_json("audit", path, *options, code=None)["runs"]
    return {finding["code"]: finding["message"] for finding in run["findings"]}


def statuses(path, *options):
    [run] = cli_json("ls", path, *options)["runs"]
    return [checkpoint["status"] for checkpoint in run["checkpoints"]]
