"""Runs that Lightning wrote, and files like Lightning's for the cases that those do not show."""

import io
import os
import pickle
import shutil
from pathlib import Path

from ckptctl.formats.lightning import names, records
from tests.formats import helpers as h
from tests.support import FIXTURES, cli, cli_json

RUNS = FIXTURES / "lightning-runs"


def copy(name, target):
    """A writable copy, saved long ago at a minute a step. A second launch came a day later."""
    run = Path(shutil.copytree(RUNS / name, Path(target) / name))
    for path in run.rglob("*.ckpt"):
        step = records.glance(h.STORAGE, h.STORAGE.stat(str(path))).step
        h.date(path, h.START + 60 * step + 86400 * names.version(path.name))
    return run


def left(run):
    found = (str(path.relative_to(run)) for path in run.rglob("*") if not path.is_dir())
    return sorted(name for name in found if not name.startswith(".ckptctl"))


def latest(run, *options):
    return os.path.relpath(cli_json("latest", run, *options)["path"], run)


def codes(run, *options):
    [report] = cli_json("audit", run, *options, code=None)["runs"]
    return sorted(finding["code"] for finding in report["findings"])


def prune(run, *options):
    cli("prune", run, *(options or ("--keep-last", 1)), "--apply", "--stopped")
    return left(run)


def prune_all_it_may(run, *options):
    return prune(run, "--keep-last", 1, "--include-doubtful", *options)


def repair(run, *options, code=0):
    return cli("repair", run, "--apply", "--stopped", *options, code=code).output


def loaded_as_last(run):
    """The bytes that `ckpt_path="last"` would load."""
    found = [path for path in run.glob("last*.ckpt") if path.exists()]
    return max(found, key=lambda path: path.stat().st_mtime).read_bytes()


class FloatStorage:
    pass


def _rebuild_tensor_v2():
    pass


class Tensor:
    def __init__(self, size):
        self.size = size

    def __reduce__(self):
        return _rebuild_tensor_v2, (FloatStorage(), 0, (self.size,), (1,), False, {})


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return ("storage", FloatStorage, "0", "cpu", 1) if isinstance(value, FloatStorage) else None


def torch_save(value, weights=b"1234"):
    stream = io.BytesIO()
    _Pickler(stream, 2).dump(value)
    raw = stream.getvalue().replace(f"c{__name__}\n".encode(), b"ctorch._utils\n")
    return h.archive({"archive/data.pkl": raw, "archive/data/0": weights})


def callback(best=None, top=None, last=None, dirpath="/runs/a", mode="min", full=True):
    """The `callbacks` of a save. With `top`, names and their scores, it monitors `loss`."""
    order = sorted(top or (), key=(top or {}).get, reverse=mode == "max")
    best, nothing = best or next(iter(order), None), float("inf" if mode == "min" else "-inf")
    state = {
        "monitor": top and "loss",
        "best_model_score": top[best] if top else None,
        "best_model_path": f"{dirpath}/{best}" if best else "",
        "dirpath": dirpath,
        "best_k_models": {f"{dirpath}/{name}": top[name] for name in order},
        "kth_best_model_path": f"{dirpath}/{order[-1]}" if top and full else "",
        "kth_value": top[order[-1]] if top and full else nothing,
        "last_model_path": f"{dirpath}/{last}" if last else "",
    }
    return {f"ModelCheckpoint{ {'monitor': state['monitor'], 'mode': mode} }": state}


def write(run, name, step, when=None, weights=None, size=1, without=(), **items):
    """By default, as an unmonitored callback that keeps every save would write it."""
    content = {
        "epoch": step // 2,
        "global_step": step,
        "pytorch-lightning_version": "2.6.0",
        "state_dict": {"weight": Tensor(size)},
        "callbacks": callback(name),
        "optimizer_states": [{}],
        "lr_schedulers": [],
        **items,
    }
    content = {key: value for key, value in content.items() if key not in without}
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_bytes(torch_save(content, weights or b"%4d" % step))
    h.date(run / name, h.START + (60 * step if when is None else when))


def series(run, *steps, **options):
    for step in steps:
        write(run, f"s{step}.ckpt", step, **options)
