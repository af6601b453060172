"""Several Trainer jobs in one directory, and a best checkpoint that is gone."""

import json
import shutil

import pytest

from tests.formats import helpers as h
from tests.support import cli, cli_json


def edit(save, change):
    state = json.loads((save / "trainer_state.json").read_text())
    change(state)
    h.rewrite(save / "trainer_state.json", json.dumps(state).encode())


def another_job(state):
    for row in state["log_history"]:
        row.update({key: row[key] - 2 for key in ("loss", "eval_loss") if key in row})


def warnings(path):
    [run] = cli_json("audit", path, code=None)["runs"]
    return [f["code"] for f in run["findings"] if f["severity"] != "info"]


def removed(path, *rules):
    [run] = cli_json("prune", path, *(rules or ("--keep-last", 1)))["runs"]
    return [checkpoint["step"] for checkpoint in run["remove"]]


def shared(tmp_path, steps, name="hf-1rank"):
    path = h.copy(name, tmp_path)
    for step in steps:
        edit(path / f"checkpoint-{step}", another_job)
    return path


@pytest.mark.parametrize(("steps", "gone"), [([10, 20], [10, 30]), ([10, 30], [10, 20])])
def test_each_jobs_last_save_stays(steps, gone, tmp_path):
    path = shared(tmp_path, steps)
    assert warnings(path) == ["mixed-jobs"]
    assert "2 jobs share" in cli("latest", path).stderr
    assert removed(path, "--keep-last", 1, "--include-doubtful", "--apply") == gone
    assert removed(path) == []


def test_a_job_whose_last_save_is_broken_keeps_the_one_before(tmp_path):
    path = shared(tmp_path, [10, 20])
    h.cut(path / "checkpoint-20/model.safetensors")
    assert removed(path) == [30]


def test_a_job_that_logs_at_other_steps_is_another_job(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    edit(path / "checkpoint-20", lambda s: s.update(log_history=[{"step": 17, "loss": 1.0}]))
    assert removed(path) == [10, 30]


def test_jobs_that_log_only_their_evaluations(tmp_path):
    path = shared(tmp_path, [10], "hf-best")
    for save in h.saves(path):
        edit(save, lambda state: state.update(log_history=state["log_history"][1::2]))
    assert warnings(path) == ["mixed-jobs"]


def test_each_save_is_scored_by_its_own_history(tmp_path):
    path = shared(tmp_path, [10], "hf-best")
    scores = {c.step: c.metrics["eval_loss"] for c in h.scan(path).checkpoints}
    assert scores[10] < 1 < scores[40]


def test_each_jobs_best_stays(tmp_path):
    path = shared(tmp_path, [10, 20])
    edit(path / "checkpoint-20", lambda s: s.update(best_model_checkpoint="x/checkpoint-10"))
    assert removed(path) == [30]


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(max_steps=state["global_step"]),
        lambda state: state["log_history"][-1].update(eval_runtime=9.0),
    ],
    ids=["resumed with more steps", "evaluated again after the save"],
)
def test_one_job_is_not_taken_for_two(change, tmp_path):
    path = h.copy("hf-best", tmp_path)
    edit(path / "checkpoint-30", change)
    assert (warnings(path), removed(path)) == ([], [10, 30])


def test_a_history_that_drops_old_rows_is_one_job(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for save in h.saves(path):
        edit(save, lambda state: state.update(log_history=state["log_history"][-1:]))
    assert (warnings(path), removed(path)) == ([], [10, 20, 30])


def test_the_final_save_of_a_job_that_logged_nothing_stays_on_a_guess(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    edit(path / "checkpoint-20", lambda state: state.update(log_history=[], max_steps=20))
    assert removed(path) == [10, 30]
    assert removed(path, "--keep-last", 1, "--include-doubtful") == [10, 20, 30]


def test_prune_reads_every_history_of_a_long_run(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptctl.formats.huggingface.histories._SAMPLE", 2)
    path = shared(tmp_path, [20])
    assert (warnings(path), removed(path)) == ([], [10, 30])


def test_a_lost_best_is_reported_once(tmp_path):
    path = h.copy("hf-best", tmp_path)
    (path / "best").symlink_to("checkpoint-20")
    assert warnings(path) == []
    h.remove(path, "checkpoint-20")
    assert warnings(path).count("missing-best") == 1
    (path / "best").unlink()
    assert "missing-best" in warnings(path)


def test_a_best_in_the_run_that_this_one_resumed_is_not_lost(tmp_path):
    fork = shutil.copytree(h.copy("hf-best", tmp_path), tmp_path / "fork")
    h.remove(fork, "checkpoint-[12]0")
    assert warnings(fork) == []


def test_a_best_step_that_was_never_saved_is_not_lost(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    edit(path / "checkpoint-40", lambda state: state.update(best_global_step=15))
    assert warnings(path) == []


@pytest.mark.parametrize("name", ["dcp-2rank", "verl-ppo"])
def test_a_link_whose_save_is_gone_is_reported(name, tmp_path):
    path = h.copy(name, tmp_path)
    (path / "best").symlink_to("step-5")
    assert warnings(path) == ["missing-best"]


def test_a_save_whose_own_path_ends_like_a_shard(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    metadata = path / "step-40/.metadata"
    assert b"step-40" in metadata.read_bytes()
    h.rewrite(metadata, metadata.read_bytes().replace(b"step-40", b".distcp"))
    assert h.latest(h.scan(path)) == 40
