"""Files as torch.save writes them, made without PyTorch, and short ways to ask about a run."""

import os
import pickle
import shutil
from pathlib import Path

import ckptctl
from tests.formats.helpers import START, archive
from tests.support import FIXTURES, cli, cli_json

RUNS = FIXTURES / "files-runs"
TENSOR = object()
WEIGHTS = {"fc.weight": TENSOR, "fc.bias": TENSOR}
FEATURES = {"x": TENSOR, "y": TENSOR, "weight": TENSOR}


def _opcodes(value):
    if value is TENSOR:
        storage = b"(" + _opcodes("storage") + b"ctorch\nFloatStorage\n"
        storage += b"".join(map(_opcodes, ("0", "cpu", 1))) + b"tQ"
        return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0K\1\x85K\1\x85\x89}tR"
    if isinstance(value, dict):
        return b"}(" + b"".join(_opcodes(k) + _opcodes(v) for k, v in value.items()) + b"u"
    return pickle.dumps(value, 2)[2:-1]


def pickled(value):
    return b"\x80\x02" + _opcodes(value) + b"."


def saved(value):
    return archive({"a/data.pkl": pickled(value), "a/data/0": b"1234"})


def optimizer(count=None):
    return {"state": {0: {"step": count, "exp_avg": TENSOR}}, "param_groups": []}


def state(**keys):
    return {"model": WEIGHTS, "optimizer": optimizer(), **keys}


def write(run, files, start=START):
    """`files` maps names to values, or is names of bare weights. Each is 100 s after the last."""
    run.mkdir(parents=True, exist_ok=True)
    if isinstance(files, str):
        files = {name: optimizer() if "optim" in name else WEIGHTS for name in files.split()}
    for n, (name, value) in enumerate(files.items()):
        (run / name).write_bytes(value if isinstance(value, bytes) else saved(value))
        os.utime(run / name, (start + 100 * n, start + 100 * n))
    return run


def copy(name, target):
    run = Path(shutil.copytree(RUNS / name, target / name))
    for path in run.rglob("*"):
        os.utime(path, (START, START))
    return run


def names(run):
    return sorted(path.name for path in run.iterdir() if path.name != ".ckptctl")


def latest(run, *options):
    return Path(cli_json("latest", run, *options)["path"]).name


def notes(run, *options):
    return cli("latest", run, *options).stderr


def skipped(run):
    return [item.reason for item in ckptctl.latest(run).skipped]


def pruned(run, *options, keep=1):
    """What is left."""
    cli("prune", run, "--keep-last", keep, "--apply", *options)
    return " ".join(names(run))
