"""Copies of the runs that megatron-core wrote, and what the command makes of them."""

import argparse
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.model import Depth
from ckptctl.storage import Tree
from tests.formats import helpers as h
from tests.support import FIXTURES, cli

RUNS = FIXTURES / "megatron-runs"
STATE_POINTER = "latest_train_state.pt"
DAMAGES = [Path.unlink, h.cut, lambda path: h.rewrite(path, b"")]


def saves(run):
    return sorted([*run.glob("iter_*"), *run.glob("global_step_*")], key=h.step_of)


def age(run):
    h.date(run, h.START)
    for save in saves(run):
        h.date(save, h.START + 600 * h.step_of(save))
    return run


def copy(name, target):
    return age(Path(shutil.copytree(RUNS / name, Path(target) / name)))


def scan(path, depth=Depth.index, **options):
    tree, options = Tree(h.STORAGE), Options(depth, **options)
    named = registry.detect_named(tree, str(path), False, options)
    [site] = [named] if named else registry.detect(tree, str(path), options)
    format = registry.get(site.format)
    run = format.load(tree, site, options, {})
    checked = [replace(c, saves=(h.check(format, c.saves[0], depth),)) for c in run.checkpoints]
    return replace(run, checkpoints=tuple(checked))


def prune(path, *more):
    age(path)
    return cli("prune", path, "--keep-last", 1, "--stopped", "--apply", *more)


def steps(run):
    return [h.step_of(save) for save in saves(run)]


def legacy_run(path, ranks, optimizer=True, **args):
    """Steps 2 to 6, with a model file in each of these rank directories."""
    for step in 2, 4, 6:
        state = {"args": argparse.Namespace(**args) if args else None, "iteration": step}
        for rank in ranks:
            folder = path / f"iter_{step:07d}/mp_rank_{rank}"
            folder.mkdir(parents=True)
            (folder / "model_optim_rng.pt").write_bytes(model_file(state, optimizer))
    (path / h.POINTER).write_text("6")
    return age(path)


def model_file(state, optimizer):
    pickled = pickle.dumps({**state, "optimizer": {} if optimizer else None}, protocol=2)
    return h.archive({"a/data.pkl": pickled, "a/data/0": b"1234"})
