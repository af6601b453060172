"""Runs that have resume files of their own, and what a strip leaves of them."""

import shutil
from pathlib import Path

import ckptctl
from tests.formats import helpers as h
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


def copy(name, target):
    run = Path(shutil.copytree(FIXTURES / RUNS.get(name, name), target))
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
