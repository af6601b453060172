"""Fixture runs, ways to damage them, and a scan that uses nothing but the Format interface."""

import io
import os
import pickle
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

from ckptctl.analysis import resume
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.model import Depth
from ckptctl.scan import load
from ckptctl.storage import LocalStorage, Tree
from tests.support import FIXTURES

RUNS = FIXTURES / "torch-runs"
NAMES = sorted(path.name for path in RUNS.iterdir())
FORMATS = {name: registry.get(name) for name in ("verl", "huggingface", "dcp")}
POINTER = "latest_checkpointed_iteration.txt"
STORAGE = LocalStorage()
START = 1_700_000_000
_NOT_NEEDED = {"config.json", "generation_config.json", "training_args.bin", "fsdp_config.json"}


def step_of(save):
    return int(save.name.replace("_", "-").rpartition("-")[2])


def saves(run):
    return sorted((p for p in run.iterdir() if p.is_dir() and p.name[0] != "."), key=step_of)


def files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def needed(save):
    return [path for path in files(save) if path.name not in _NOT_NEEDED and path.stat().st_size]


def date(path, when):
    for file in files(path) if path.is_dir() else [path]:
        os.utime(file, (when, when))


def copy(name, target):
    """A writable copy, saved long ago at a minute a step."""
    run = Path(shutil.copytree(RUNS / name, Path(target) / name))
    date(run, START)
    for save in saves(run):
        date(save, START + 60 * step_of(save))
    return run


def rewrite(path, data):
    """Damage does not move a file's time."""
    when = path.stat().st_mtime
    path.write_bytes(data)
    date(path, when)


def cut(path):
    rewrite(path, path.read_bytes()[: path.stat().st_size // 2])


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    rewrite(path, data)


def rot(path):
    """Change a byte of the first pickle in a file of `torch.save`."""
    flip(path, path.read_bytes().index(b"\x80\x02") + 2)


def remove(directory, *patterns):
    for pattern in patterns:
        found = list(directory.glob(pattern))
        assert found, pattern
        for path in found:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def sites(path, **options):
    tree, path, options = Tree(STORAGE), str(path), Options(**options)
    named = registry.detect_named(tree, path, os.path.isfile(path), options)
    found = [named] if named else registry.detect(tree, path, options)
    return [site for site in found if site.format in FORMATS]


def check(format, save, depth):
    if not (save.whole or save.weights_whole) or depth < Depth.index:
        return save
    problem = format.check_index(STORAGE, save).problem
    for part in format.data_parts(STORAGE, save) if depth == Depth.data and not problem else ():
        problem = problem or format.check_part(STORAGE, save, part, lambda _: None)
    return save._replace(problem=load.worse(save.problem, problem)) if problem else save


def scan(path, depth=Depth.index, cuts=None, **options):
    [site] = sites(path, **options)
    format = FORMATS[site.format]
    run = format.load(Tree(STORAGE), site, Options(depth, **options), cuts or {})
    checked = [replace(c, saves=(check(format, c.saves[0], depth),)) for c in run.checkpoints]
    return replace(run, checkpoints=tuple(checked))


def at(run, step):
    [checkpoint] = [c for c in run.checkpoints if c.step == step]
    return checkpoint


def latest(run):
    chosen = resume.latest(run)
    return None if chosen is None else run.checkpoints[chosen].step


def problems(run):
    return {c.step: c.saves[0].problem.message for c in run.checkpoints if c.saves[0].problem}


def weights_only(run):
    return [c.step for c in run.checkpoints if c.weights_only]


def holds(run):
    return {c.step: c.saves[0].hold for c in run.checkpoints if c.saves[0].hold}


def codes(run):
    return [finding.code for finding in run.findings]


def pickled(value):
    return pickle.dumps(value, protocol=4)


def archive(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as out:
        for name, data in members.items():
            out.writestr(name, data)
    return stream.getvalue()
