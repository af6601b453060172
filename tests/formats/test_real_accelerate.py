"""Real Accelerate resumes from what `latest` names, after a repair and after a prune."""

import json
import os
import subprocess
import sys

import pytest

from tests.formats import accelerate_runs as a
from tests.formats import helpers as h
from tests.support import FIXTURES, cli, need


@pytest.fixture(scope="module")
def train():
    """Runs one job, and gives the step that it resumed from, or else how it failed."""
    need("torch", "accelerate")
    command = [sys.executable, FIXTURES / "make_accelerate_runs.py", "-"]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as jobs:

        def job(directory, saves, **arguments):
            line = json.dumps({"directory": directory, "saves": saves, **arguments}, default=str)
            print(line, file=jobs.stdin, flush=True)
            return json.loads(jobs.stdout.readline())

        yield job


def test_a_killed_job_resumes_and_rotates_after_a_repair_and_after_a_prune(train, tmp_path):
    assert train(tmp_path, 4, kill="optimizer.bin") == "killed"
    assert "Error" in train(tmp_path, 0, load="")
    cli("repair", tmp_path / "checkpoints", *a.APPLY)
    assert a.latest(tmp_path).name == "checkpoint_2"
    assert train(tmp_path, 2, load="", first=3) == 30

    cli("prune", tmp_path / "checkpoints", *a.PRUNE, "--trash")
    assert a.latest(tmp_path, "--check", "data").name == "checkpoint_4"
    assert train(tmp_path, 2, load="", first=5, limit=2) == 50
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_5", "checkpoint_6"]


def test_two_ranks_go_on_from_the_newest_work_once_the_numbers_start_again(train, tmp_path):
    assert train(tmp_path, 4, ranks=2) == 0
    cli("prune", tmp_path, *a.PRUNE)
    assert train(tmp_path, 2, load="", ranks=2) == 40
    cli("prune", tmp_path, *a.PRUNE)
    assert a.latest(tmp_path).name == "checkpoint_1"
    assert train(tmp_path, 0, load="", ranks=2) == 40  # what the warning says

    cli("repair", tmp_path, "--to", 1, *a.APPLY)
    assert train(tmp_path, 1, load="", first=2, ranks=2) == 60
    assert a.latest(tmp_path, "--check", "data").name == "checkpoint_2"


def test_a_job_with_names_of_its_own_loads_what_latest_names(train, tmp_path):
    assert train(tmp_path, 4, kind="steps", kill="custom_checkpoint_0.pkl") == "killed"
    h.remove(tmp_path, "step_30/optimizer_1.bin")
    for save in "step_30", "step_40":
        assert "Error" in train(tmp_path, 0, kind="steps", load=tmp_path / save)
    cli("repair", tmp_path, "--to", 20, *a.APPLY)
    assert train(tmp_path, 2, kind="steps", load=a.latest(tmp_path)) == 20
    cli("prune", tmp_path, *a.PRUNE)
    assert train(tmp_path, 1, kind="steps", load=a.latest(tmp_path)) == 40
    assert sorted(path.name for path in tmp_path.glob("step_*")) == ["step_40", "step_50"]


def test_a_job_on_deepspeed_resumes_after_a_repair_and_a_prune(train, tmp_path):
    need("deepspeed")
    run, saves = a.copy("deepspeed", tmp_path)
    h.cut(saves[-1] / "pytorch_model/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    cli("repair", run, *a.APPLY)
    cli("prune", run, *a.PRUNE)
    assert train(run, 1, kind="deepspeed", load="", first=3, ranks=2) == 30
    assert a.latest(run, "--check", "data") == saves[-1]
