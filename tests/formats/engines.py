"""Runs that the real DeepSpeed wrote, and files in its likeness for what they lack."""

import shutil
from dataclasses import replace
from pathlib import Path

from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.model import Depth
from ckptctl.storage import Tree
from tests.formats import helpers as h
from tests.support import FIXTURES, cli

RUNS = FIXTURES / "deepspeed-runs"
MODEL = "mp_rank_00_model_states.pt"


def shard(rank):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def copy(name, target):
    """A writable copy, saved long ago."""
    run = Path(shutil.copytree(RUNS / name, Path(target) / name))
    h.date(run, h.START)
    return run


def scan(path, depth=Depth.index, **given):
    tree, options = Tree(h.STORAGE), Options(depth, **given)
    named = registry.detect_named(tree, str(path), False, options)
    [site] = [named] if named else registry.detect(tree, str(path), options)
    format = registry.get(site.format)
    run = format.load(tree, site, options, {})
    checked = [replace(c, saves=(h.check(format, c.saves[0], depth),)) for c in run.checkpoints]
    return replace(run, checkpoints=tuple(checked))


def roles(run, step):
    """By each file's own name."""
    save = h.at(run, step).saves[0]
    return {Path(file.path).name: role for file, role in zip(save.files, save.roles, strict=True)}


def prune(run, *more):
    cli("prune", run, "--keep-last", 1, "--grace", 0, "--stopped", "--apply", *more)
    return directories(run)


def directories(run):
    return sorted(path.name for path in run.iterdir() if path.is_dir() and path.name[0] != ".")


def write_model(path, **state):
    record = {"module": {}, "dp_world_size": 2, "mp_world_size": 1, "param_shapes": []} | state
    path.write_bytes(h.archive({"a/data.pkl": h.pickled(record), "a/data/0": b"tensor"}))
    h.date(path, h.START)
