"""Real loaders get the same weights from stripped saves, and real trainers resume."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.strip import helpers as s
from tests.support import cli, cli_json, need

KINDS = ("trainer", "lora", "accelerate", "deepspeed")
ENVIRONMENT = os.environ | {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@pytest.fixture(scope="module")
def real():
    need("torch", "transformers", "peft", "accelerate", "deepspeed")
    command = [sys.executable, "-P", Path(__file__).with_name("jobs.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:

        def call(*words):
            print(json.dumps(words, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def test_a_share_loses_over_half_of_its_older_saves_and_no_weight(real, tmp_path):
    share, unbroken = tmp_path / "share", {}
    for kind in KINDS:
        unbroken[kind] = real("train", kind, tmp_path / kind, 10)
        assert [*real("train", kind, share / kind, 8)] == ["2", "4", "6", "8"]
    s.copy("verl", share / "verl")
    every = (share, "--formats", "all", "--keep-last")
    older = {run["path"]: run["bytes"] for run in cli_json("prune", *every, 1)["runs"]}
    before, done = s.size(share), cli_json("strip", *every, 1, "--apply")["runs"]
    assert before - s.size(share) == sum(run["bytes"] for run in done)
    assert [run["bytes"] > older[run["path"]] / 2 for run in done] == [True] * 5
    assert [Path(run["path"]).name for run in done if "fp32" in str(run["notes"])] == ["deepspeed"]

    for kind in KINDS:
        assert not s.complaints(share / kind)
        for step in ("2", "6"):
            assert real("load", kind, share / kind, step) == unbroken[kind][step]
        assert real("train", kind, share / kind, 10) == {"10": unbroken[kind]["10"]}
    cli("prune", *every, 3, "--apply")
    for kind in KINDS:
        assert s.statuses(share / kind)[-3:] == ["weights-only", "consistent", "consistent"]
        assert s.statuses(share / kind).count("weights-only") == 1
    cli("verify", share)


@pytest.mark.parametrize("name", ["trainer-zero2", "trainer-zero3-gather", "trainer-sharded"])
def test_from_pretrained_needs_nothing_that_went(real, name, tmp_path):
    run = s.copy(name, tmp_path / "run")
    save = min(run.glob("checkpoint-*"))
    weights = real("pretrained", save)
    if name == "trainer-zero2":  # its model states go too, so they must hold no other weights
        assert real("in_engine", save / "global_step2/mp_rank_00_model_states.pt") == weights
    assert s.strip(run)[0]
    assert not [*save.rglob("*.pt")]
    assert real("pretrained", save) == weights


def test_orbax_restores_the_same_parameters_and_picks_the_newest(tmp_path):
    need("jax", "orbax.checkpoint")
    whole, run = s.copy("orbax", tmp_path / "whole"), s.copy("orbax", tmp_path / "run")
    assert s.strip(run)[0] == [10, 20]
    script = """if True:
        import sys, numpy as np, orbax.checkpoint as ocp
        as_array = {"w": ocp.RestoreArgs(restore_type=np.ndarray)}
        wanted = ocp.args.Composite(params=ocp.args.PyTreeRestore(restore_args=as_array))
        whole, stripped = map(ocp.CheckpointManager, sys.argv[1:])
        a, b = (saves.restore(10, args=wanted)["params"]["w"] for saves in (whole, stripped))
        assert a.size and np.array_equal(a, b) and stripped.latest_step() == 30
    """
    subprocess.run([sys.executable, "-c", script, whole, run], env=ENVIRONMENT, check=True)
