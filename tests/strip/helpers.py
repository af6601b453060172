"""Runs that have resume files of their own, and what a strip leaves of them."""

import shutil
from pathlib import Path

import ckptctl
from tests.formats import helpers as h
from tests.formats import test_verl_backends as backends
from tests.support import FIXTURES, cli_json, tree

STRIP = ("--keep-last", 1, "--apply")
RUNS = {
    "trainer": "torch-runs/hf-2rank",
    "trainer-sharded": "torch-runs/hf-sharded",
    "trainer-zero2": "deepspeed-runs/trainer-zero2",
    "trainer-zero3-gather": "deepspeed-runs/trainer-zero3-gather",
    "verl": "torch-runs/verl-ppo",
    "verl-megatron": "megatron-runs/verl-megatron",
    "deepspeed": "deepspeed-runs/zero2",
    "deepspeed-experts": "deepspeed-runs/experts-zero0",
    "megatron": "megatron-runs/legacy",
    "accelerate": "accelerate-runs/auto",
    "diffusers": "accelerate-runs/diffusers",
    "orbax": "orbax-runs/separate",
    "files": "files-runs/torch-pairs",
}


def fsdp(save):
    (save / "optimizer.pt").unlink()
    for name in "pytorch_model_fsdp_0", "optimizer_0":
        shutil.copytree(h.RUNS / "dcp-2rank/step-10", save / name)


def single_export_alone(actor):
    backends.single_export(actor)
    (actor / "transformer_config.json").unlink()


_VERL = (backends.split_shards, backends.single_export, backends.migrated, backends.by_rank)
# Other layouts, made from a fixture: which one, the directories to change, and the change.
VARIANTS = {
    f"verl-{f.__name__}": ("verl-megatron", "*/actor", f) for f in (*_VERL, single_export_alone)
}
VARIANTS["trainer-fsdp"] = ("trainer", "checkpoint-*", fsdp)
EVERY_RUN = [*RUNS, *VARIANTS]


def copy(name, target):
    name, places, change = VARIANTS.get(name, (name, "none", None))
    run = Path(shutil.copytree(FIXTURES / RUNS.get(name, name), target))
    for place in [*run.glob(places)]:
        change(place)
    h.date(run, h.START)
    return run


def statuses(run, **settings):
    [listed] = ckptctl.ls(str(run), **settings).to_json()["runs"]
    return [checkpoint["status"] for checkpoint in listed["checkpoints"]]


def complaints(run, **settings):
    [audited] = ckptctl.audit(str(run), **settings).to_json()["runs"]
    return {finding["code"] for finding in audited["findings"] if finding["severity"] != "info"}


def strip(run, *options):
    """The steps that were stripped, and the reasons of the others."""
    [done] = cli_json("strip", run, *STRIP, *options)["runs"]
    reasons = {kept["step"]: "; ".join(kept["reasons"]) for kept in done["keep"]}
    return [item["step"] for item in done["remove"]], reasons


def shape(run):
    """Directories count too: some trainers take an empty one for state."""
    found = (path.relative_to(run) for path in run.rglob("*") if path.is_dir())
    return tree(run), sorted(path for path in found if ".ckptctl" not in path.parts)


def size(run):
    return sum(map(len, tree(run).values()))
