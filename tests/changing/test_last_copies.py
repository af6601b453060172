"""`repair` and `empty-trash` beside saves that have lost their optimizer."""

import os
import shutil

import pytest

from tests.formats import helpers as h
from tests.jobs import Job
from tests.support import cli, cli_json, tree

TO_TRASH = ("--keep-last", 1, "--trash", "--apply")


def weights_alone(path):
    h.remove(path, "step-40")
    shutil.copytree(h.RUNS / "dcp-empty-shard/step-20", path / "step-40")


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("verl-ppo", lambda path: h.remove(path, "global_step_50/*/optim_*")),
        ("verl-ppo", lambda path: h.remove(path, "global_step_50/actor")),
        ("verl-ppo", lambda path: h.remove(path, "global_step_50/actor/optim_*")),
        ("verl-ppo", lambda path: h.remove(path, "global_step_50/critic")),
        ("dcp-2rank", weights_alone),
    ],
)
def test_the_trash_keeps_the_last_checkpoints_that_resume(name, harm, tmp_path):
    path = h.copy(name, tmp_path)
    cli("prune", path, *TO_TRASH)
    harm(path)
    assert cli_json("empty-trash", path)["files"] == 0


@pytest.mark.parametrize("name", ["hf-model-only", "dcp-empty-shard"])
def test_a_job_that_never_saved_an_optimizer_can_empty_its_trash(name, tmp_path):
    path = h.copy(name, tmp_path)
    cli("prune", path, *TO_TRASH)
    assert cli_json("empty-trash", path)["files"] > 0


@pytest.mark.parametrize(
    ("name", "gone"),
    [("hf-1rank", "checkpoint-40/rng_state.pth"), ("verl-ppo", "global_step_50/*/optim_*")],
)
def test_a_plain_repair_does_not_set_aside_what_no_crash_tore(name, gone, tmp_path):
    path = h.copy(name, tmp_path)
    h.remove(path, gone)
    before = tree(path)
    assert "--to" in cli("repair", path, "--stopped", "--apply", code=4).stderr
    assert tree(path) == before


@pytest.mark.parametrize("named", [False, True])
def test_weights_that_a_job_may_have_ended_with_outlive_the_trash(named, tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path / "checkpoint-40", "*.pt", "*.pth", "trainer_state.json")
    cli("repair", path, *(("--to", 30) if named else ()), "--stopped", "--apply")
    cli("empty-trash", path)
    assert len(list(path.glob(".ckptctl/trash/*/*/model.safetensors"))) == (not named)


def test_a_spared_trash_can_be_undone_after_a_newer_one_was_emptied(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    cli("prune", path, "--keep-last", 3, "--trash", "--apply")
    (path / "best").symlink_to("checkpoint-10")
    cli("prune", path, *TO_TRASH)
    cli("empty-trash", path)
    cli("undo", path, "--apply")
    assert [save.name for save in sorted(path.glob("check*"))] == ["checkpoint-10", "checkpoint-40"]


def test_repair_says_why_it_goes_back_and_that_there_are_more_ranks(tmp_path):
    job = Job(tmp_path, ranks=4).train(2000)
    os.truncate(job.file(4, 2000, ".data-00000-of-00001"), 10)
    said = cli("repair", tmp_path, "--world-size", 1).stderr
    assert "there are more ranks" in said and "Skipped step 2000" in said


def test_a_crash_before_the_last_state_file_is_repaired(tmp_path):
    job = Job(tmp_path, ranks=4).train(1500).save(2000, only=[0, 1, 2, 3])
    job.managers[4].save(2000, job.now, True, False)
    assert cli_json("repair", tmp_path, "--stopped", "--apply")["step"] == 1500
