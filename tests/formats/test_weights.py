"""The second question about a save: are its weights whole?"""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from ckptctl.database import scans
from ckptctl.database.connection import Index
from ckptctl.model import Depth
from tests.formats import helpers as h
from tests.support import cli, cli_json

HF, VERL = ("hf-2rank", "checkpoint-{}"), ("verl-ppo", "global_step_{}")
OPTIMIZERS = [(*HF, "optimizer.pt"), (*VERL, "*/optim_*")]


def whole_weights(run):
    return [c.step for c in run.checkpoints if c.weights_whole]


def safetensors(tensors):
    header = json.dumps(tensors).encode()
    return len(header).to_bytes(8, "little") + header


def findings(path, *options):
    [run] = cli_json("audit", path, *options, code=None)["runs"]
    return {finding["code"]: finding["severity"] for finding in run["findings"]}


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("hf-2rank", {"model.safetensors": "weights", "rng_state_1.pth": "resume"}),
        ("hf-sharded", {"model.safetensors.index.json": "weights", "config.json": "side"}),
        ("verl-ppo", {"data.pt": "resume", "critic/model_world_size_2_rank_0.pt": "weights"}),
        ("dcp-2rank", {".metadata": "mixed", "__1_0.distcp": "mixed"}),
    ],
)
def test_each_file_has_a_role_and_the_users_have_a_size(name, roles, tmp_path):
    path = h.copy(name, tmp_path)
    (h.saves(path)[-1] / "notes.txt").write_text("12345")
    [save] = h.scan(path).checkpoints[-1].saves
    names = [file.path.removeprefix(f"{save.path}/") for file in save.files]
    assert roles.items() <= dict(zip(names, save.roles, strict=True)).items()
    assert [file.size for file in save.user_files] == [5]


@pytest.mark.parametrize(("name", "folder", "optimizer"), OPTIMIZERS)
@pytest.mark.parametrize("steps", [[20], [20, 30]])
def test_older_saves_without_an_optimizer_are_weights_only(
    name, folder, optimizer, steps, tmp_path
):
    path = h.copy(name, tmp_path)
    before = h.scan(path)
    for step in steps:
        h.remove(path / folder.format(step), optimizer)
    run = h.scan(path, Depth.data)
    assert (h.weights_only(run), h.problems(run)) == (steps, {})
    assert (h.latest(run), whole_weights(run)) == (h.latest(before), whole_weights(before))
    assert findings(path)["weights-only"] == "info"
    assert "broken-save" not in findings(path)


@pytest.mark.parametrize(("name", "folder", "optimizer"), OPTIMIZERS)
def test_the_newest_save_without_an_optimizer_is_broken(name, folder, optimizer, tmp_path):
    path = h.copy(name, tmp_path)
    *_, previous, newest = h.saves(path)
    h.remove(newest, optimizer)
    run = h.scan(path)
    assert (h.latest(run), h.weights_only(run)) == (h.step_of(previous), [])
    assert list(h.problems(run)) == whole_weights(run)[-1:] == [h.step_of(newest)]


@pytest.mark.parametrize(("name", "folder", "optimizer"), OPTIMIZERS)
def test_a_resume_never_falls_back_to_the_weights_alone(name, folder, optimizer, tmp_path):
    path = h.copy(name, tmp_path)
    *older, newest = (save for save in h.saves(path) if list(save.glob(optimizer)))
    for save in older:
        h.remove(save, optimizer)
    h.remove(newest, "data.pt" if name == "verl-ppo" else "trainer_state.json")
    cli("latest", path, code=4)
    assert h.latest(h.scan(path)) is None


def test_what_the_pointer_names_is_never_only_information(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    (path / h.POINTER).write_text("40")
    h.remove(path / "global_step_40", "*/optim_*")
    assert list(h.problems(h.scan(path))) == [40]


def test_a_restarted_jobs_save_in_progress_is_not_weights_only(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path / "checkpoint-20", "trainer_state.json", "optimizer.pt", "scheduler.pt", "rng*")
    assert h.weights_only(h.scan(path)) == [20]
    h.date(path / "checkpoint-20", h.START + 60 * 50)
    assert h.at(h.scan(path), 20).saves[0].problem.unfinished


@pytest.mark.parametrize(
    ("name", "file", "damage", "spared"),
    [
        ("hf-2rank", "checkpoint-20/optimizer.pt", h.cut, True),
        ("hf-2rank", "checkpoint-20/trainer_state.json", h.cut, True),
        ("hf-2rank", "checkpoint-20/rng_state_1.pth", h.Path.unlink, True),
        ("hf-2rank", "checkpoint-20/model.safetensors", h.cut, False),
        ("hf-2rank", "checkpoint-20/model.safetensors", h.Path.unlink, False),
        ("verl-ppo", "global_step_40/actor/optim_world_size_2_rank_1.pt", h.Path.unlink, True),
        ("verl-ppo", "global_step_40/critic/model_world_size_2_rank_1.pt", h.cut, True),
        ("verl-ppo", "global_step_40/actor/model_world_size_2_rank_1.pt", h.cut, False),
        ("verl-ppo", "global_step_40/actor/model_world_size_2_rank_1.pt", h.Path.unlink, False),
        ("dcp-2rank", "step-20/__1_0.distcp", h.cut, False),
    ],
)
def test_damage_may_spare_the_weights(name, file, damage, spared, tmp_path):
    path = h.copy(name, tmp_path)
    damage(path / file)
    run = h.scan(path)
    step = h.step_of(path / file.partition("/")[0])
    assert (list(h.problems(run)), step in whole_weights(run)) == ([step], spared)


@pytest.mark.parametrize("other", [h.cut, h.Path.unlink])
@pytest.mark.parametrize("weights", [h.cut, h.Path.unlink])
@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json"])
def test_one_fault_does_not_hide_another_in_the_weights(name, weights, other, tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    other(path / "checkpoint-20" / name)
    weights(path / "checkpoint-20/model.safetensors")
    assert whole_weights(h.scan(path)) == [10, 30, 40]
    assert findings(path)["broken-save"] == "error"


def test_changed_bytes_in_the_weights_outrank_those_in_the_optimizer(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    for step, kinds in (40, ["optim"]), (50, ["extra_state", "model"]):
        for kind in kinds:
            h.rot(path / f"global_step_{step}/actor/{kind}_world_size_2_rank_0.pt")
    run = h.scan(path, Depth.data)
    assert (list(h.problems(run)), whole_weights(run)) == ([40, 50], [20, 30, 40])


def test_a_save_with_only_a_critic_has_no_weights(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    h.remove(path, "global_step_20/actor")
    assert whole_weights(h.scan(path)) == [30, 40, 50]


EMPTY = {"w": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("model.safetensors", safetensors({})),
        ("model.safetensors", safetensors(EMPTY)),
        ("pytorch_model.bin", h.archive({"a/data.pkl": h.pickled({})})),
        ("pytorch_model.bin", h.archive({"a/data.pkl": h.pickled({}), "a/data/0": b""})),
    ],
)
def test_weights_without_tensors_are_not_whole(file, content, tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path, "checkpoint-40/model.safetensors")
    (path / "checkpoint-40" / file).write_bytes(content)
    run = h.scan(path)
    assert h.problems(run) == {40: f"checkpoint-40/{file} holds no tensor data"}
    assert (h.latest(run), whole_weights(run)) == (30, [10, 20, 30])


@pytest.mark.parametrize(("ranks", "latest"), [([1], 50), ([0, 1], 40)])
def test_one_rank_may_hold_no_tensors_but_not_all(ranks, latest, tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    for rank in ranks:
        shard = path / f"global_step_50/actor/model_world_size_2_rank_{rank}.pt"
        h.rewrite(shard, h.archive({"a/data.pkl": h.pickled({})}))
    assert h.latest(h.scan(path)) == latest


def test_an_older_checks_result_is_not_trusted(tmp_path):
    path, index = h.copy("hf-1rank", tmp_path), tmp_path / "index.db"
    h.rewrite(path / "checkpoint-40/model.safetensors", safetensors({}))
    cli("audit", path, "--db", index, code=1)
    with sqlite3.connect(index) as db:  # as the first release left it
        db.execute("UPDATE saves SET problem = NULL, signature = replace(signature, ' v2', '')")
    assert "broken-save" in findings(path, "--db", index)


def with_final_weights(tmp_path, prefix="step-"):
    path = h.copy("dcp-2rank", tmp_path)
    shutil.copytree(h.RUNS / "dcp-empty-shard/step-20", path / "step-50")
    h.date(path / "step-50", h.START + 60 * 50)
    for save in h.saves(path):
        save.rename(path / save.name.replace("step-", prefix))
    return path


def test_torchtitan_ends_a_job_with_the_weights_alone(tmp_path):
    path = with_final_weights(tmp_path)
    run = h.scan(path)
    assert (h.latest(run), h.weights_only(run), h.problems(run)) == (40, [50], {})
    assert findings(path) == {"unsafe-resume": "warning", "weights-only": "info"}
    assert "no optimizer state" in cli("latest", path).stderr


def test_another_jobs_newest_save_of_the_weights_alone_is_broken(tmp_path):
    run = h.scan(with_final_weights(tmp_path, "epoch_"))
    assert (h.latest(run), list(h.problems(run)), whole_weights(run)[-1]) == (40, [50], 50)


def test_an_optimizer_beside_the_distributed_checkpoint_is_not_called_absent(tmp_path):
    path = with_final_weights(tmp_path)
    shutil.copy(h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt", path / "step-50")
    assert h.weights_only(h.scan(path)) == []


def test_a_long_run_that_ends_with_two_saves_of_the_weights(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    for step in range(41, 145):
        source = "dcp-2rank/step-10" if step < 143 else "dcp-empty-shard/step-20"
        shutil.copytree(h.RUNS / source, path / f"step-{step}")
    assert cli_json("latest", path)["step"] == 142


def test_a_lone_save_of_the_weights_warns(tmp_path):
    shutil.copytree(h.RUNS / "dcp-empty-shard/step-20", tmp_path / "run/step-20")
    assert "names no optimizer state" in cli("latest", tmp_path / "run").stderr


def test_a_copy_is_identified_after_its_original_lost_its_optimizer(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    copy = shutil.copytree(path / "global_step_30", tmp_path / "copy")
    cli("audit", path)
    h.remove(path, "global_step_30/*/optim_*")
    cli("audit", path)
    assert "global_step_30" in cli("lineage", "identify", copy, "--json").stdout


def test_the_weights_with_which_a_job_ended_can_be_identified(tmp_path):
    path = with_final_weights(tmp_path)
    copy = shutil.copytree(path / "step-50", tmp_path / "copy")
    cli("audit", path)
    assert "step-50" in cli("lineage", "identify", copy, "--json").stdout


def test_the_newest_save_is_broken_even_past_the_pointer(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    (path / h.POINTER).write_text("30")
    h.remove(path / "global_step_50", "*/optim_*")
    assert list(h.problems(h.scan(path))) == [50]


def test_a_lost_rank_harms_the_weights(tmp_path):
    path = h.copy("dcp-per-rank", tmp_path)
    h.remove(path / "step-20", "__1*")
    assert whole_weights(h.scan(path)) == [10, 30]


def test_a_larger_worlds_unfinished_save_says_nothing_against_the_others(tmp_path):
    path = h.copy("dcp-per-rank", tmp_path)
    h.remove(path, "step-10")
    (path / "step-30/__0.metadata").rename(path / "step-30/__2.metadata")
    assert h.latest(h.scan(path)) == 20


@pytest.mark.parametrize("damage", [h.cut, h.rot])
def test_damaged_weights_never_stand_in_for_whole_ones(damage, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptctl.scan.data._TASK_BYTES", 1)
    path = h.copy("verl-ppo", tmp_path)
    h.remove(path, "global_step_[34]0/actor/optim_*_1.pt")
    damage(path / "global_step_40/actor/model_world_size_2_rank_1.pt")
    if damage is h.rot:
        cli("verify", path, code=1)
    cli("prune", path, "--keep-last", 2, "--apply")
    assert (path / "global_step_30/actor").exists()


def test_the_index_remembers_whether_damage_spared_the_weights(tmp_path):
    path, index = h.copy("hf-1rank", tmp_path), tmp_path / "index.db"
    h.cut(path / "checkpoint-10/optimizer.pt")
    h.cut(path / "checkpoint-20/model.safetensors")
    cli("audit", path, "--db", index, code=1)
    with closing(Index(index)) as opened:
        results = scans.recall(opened, str(path), "huggingface").results()
    problems = [results[f"{path}/checkpoint-{step}"].verdict.problem for step in (10, 20)]
    assert [problem.spares_weights for problem in problems] == [True, False]


def test_weights_that_are_still_being_written_stay(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path, "checkpoint-20/trainer_state.json")
    h.cut(path / "checkpoint-20/model.safetensors")
    (path / "checkpoint-20/model.safetensors").touch()
    cli("prune", path, "--keep-last", 1, "--include-doubtful", "--apply")
    assert (path / "checkpoint-20").exists() and not (path / "checkpoint-10").exists()


def test_no_option_lifts_a_certain_reason_that_follows_a_guess(tmp_path):
    path = h.copy("hf-best", tmp_path)
    [best] = h.holds(h.scan(path))
    shutil.copy2(
        path / f"checkpoint-{best}/optimizer.pt", path / f"checkpoint-{best}/pytorch_model.bin"
    )
    cli("prune", path, "--keep-last", 1, "--include-doubtful", "--apply")
    assert best < h.step_of(h.saves(path)[-1]) and (path / f"checkpoint-{best}").exists()
