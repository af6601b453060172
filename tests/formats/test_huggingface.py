import json
import shutil

import pytest

from ckptctl.model import Depth
from tests.formats import helpers as h

TRAINER = h.FORMATS["huggingface"]
TRAINING_STATE = ("optimizer.pt", "scheduler.pt", "rng_state*.pth")


def replace_save(run, step, source):
    """As if the same job had saved with the other's settings."""
    own = run / f"checkpoint-{step}/trainer_state.json"
    state = own.read_bytes() if own.exists() else max(run.glob("*/trainer_state.json")).read_bytes()
    shutil.rmtree(own.parent, ignore_errors=True)
    shutil.copytree(h.RUNS / source / "checkpoint-30", own.parent)
    own.write_bytes(state)
    h.date(run / f"checkpoint-{step}", h.START + 60 * step)


def test_only_the_exact_name_is_a_save(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for name in "checkpoint-50-old", "tmp-checkpoint-60", "checkpoint-best", "checkpoint-":
        shutil.copytree(path / "checkpoint-40", path / name)
    assert [c.step for c in h.scan(path).checkpoints] == [10, 20, 30, 40]


def test_repair_moves_aside_every_directory_that_the_trainer_would_take(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for step in 50, 60, 70:
        (path / f"checkpoint-{step}").mkdir()
    for step in 50, 70:
        (path / f"checkpoint-{step}" / "notes.txt").write_text("mine")
    run = h.scan(path)
    assert run.series[0].pointer == str(path / "checkpoint-70") and h.latest(run) == 40
    assert [s.step for s in TRAINER.repair(run, h.at(run, 40)).aside] == [50, 60, 70]
    assert [s.step for s in TRAINER.repair(run, h.at(run, 30)).aside] == [40, 50, 60, 70]


def test_a_signal_save_that_did_not_finish(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    (path / "checkpoint-40" / "checkpoint-is-incomplete.txt").write_text("...")
    assert h.at(h.scan(path), 40).saves[0].problem.unfinished


@pytest.mark.parametrize("arguments", [True, False])
@pytest.mark.parametrize("step", [10, 30, 40])
def test_one_save_that_lacks_what_its_neighbours_have(step, arguments, tmp_path):
    path = h.copy("hf-2rank", tmp_path)
    h.remove(path / f"checkpoint-{step}", *TRAINING_STATE)
    if not arguments:
        h.remove(path, "*/training_args.bin")
    run = h.scan(path)
    assert (list(h.problems(run)), h.weights_only(run)) == (
        ([40], []) if step == 40 else ([], [step])
    )


def test_the_arguments_show_damage_that_looks_like_a_change_of_settings(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path, *(f"checkpoint-[34]0/{name}" for name in TRAINING_STATE))
    assert h.latest(h.scan(path)) == 20
    h.remove(path, "*/training_args.bin")
    run = h.scan(path)
    assert (h.latest(run), h.codes(run), list(h.holds(run))) == (40, ["less-saved"], [20, 30, 40])


def test_a_switch_to_save_only_model_keeps_the_last_full_save(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    replace_save(path, 40, "hf-model-only")
    run = h.scan(path)
    assert (h.problems(run), h.codes(run), list(h.holds(run))) == ({}, ["less-saved"], [30])


def test_a_full_save_does_not_make_model_only_saves_damaged(tmp_path):
    path = h.copy("hf-model-only", tmp_path)
    replace_save(path, 20, "hf-1rank")
    replace_save(path, 40, "hf-1rank")
    run = h.scan(path)
    assert (h.problems(run), h.codes(run), h.holds(run)) == ({}, [], {})


def test_a_run_stripped_of_all_training_state_cannot_resume(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path, *(f"*/{name}" for name in TRAINING_STATE))
    run = h.scan(path)
    assert (h.latest(run), h.weights_only(run), list(h.problems(run))) == (None, [10, 20, 30], [40])


def test_the_top_rank_is_missed_by_the_recorded_world_size(tmp_path):
    path = h.copy("hf-2rank", tmp_path)
    h.remove(path, "checkpoint-[123]0")
    arguments = path / "checkpoint-40" / "training_args.bin"
    arguments.write_bytes(h.archive({"a/data.pkl": h.pickled({"num_processes": 3})}))
    [checkpoint] = h.scan(path).checkpoints
    assert checkpoint.saves[0].problem.ranks == (2,)


def test_a_smaller_world_is_no_damage_where_the_save_records_it(tmp_path):
    path = h.copy("hf-2rank", tmp_path)
    for save in h.saves(path)[:-1]:
        shutil.copy2(save / "rng_state_1.pth", save / "rng_state_2.pth")
    run = h.scan(path)
    assert (h.problems(run), h.holds(run), h.codes(run), run.ranks) == ({}, {}, [], (0, 1))
    assert h.latest(h.scan(path, world_size=3)) == 30
    h.remove(path, "*/training_args.bin")
    assert list(h.problems(h.scan(path))) == [40]
    assert h.problems(h.scan(path, world_size=2)) == {}


def test_the_best_save_is_kept_by_name_and_metrics_are_read(tmp_path):
    path = h.copy("hf-best", tmp_path)
    run = h.scan(path)
    assert list(h.holds(run)) == [20]
    scores = [c.metrics["eval_score"] for c in run.checkpoints]
    assert scores == pytest.approx([0.88, 0.98, 0.92, 0.82])


def test_the_best_of_the_save_that_a_resume_falls_back_to_is_kept_too(tmp_path):
    path = h.copy("hf-best", tmp_path)
    file = path / "checkpoint-40" / "trainer_state.json"
    state = json.loads(file.read_text()) | {"best_model_checkpoint": "D:\\old\\checkpoint-10\\"}
    h.rewrite(file, json.dumps(state).encode())
    assert list(h.holds(h.scan(path))) == [10]
    h.cut(path / "checkpoint-40" / "optimizer.pt")
    assert list(h.holds(h.scan(path))) == [10, 20]


def test_a_shard_of_another_model_does_not_pass(tmp_path):
    path = h.copy("hf-sharded", tmp_path)
    shutil.copy2(*sorted((path / "checkpoint-30").glob("model-*"))[:2])
    assert "lacks tensors" in h.problems(h.scan(path))[30]


def test_only_a_config_that_stops_a_resume_is_damage(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path / "checkpoint-30", "config.json", "training_args.bin")
    h.cut(path / "checkpoint-40" / "config.json")
    assert list(h.problems(h.scan(path))) == [40]


def test_safetensors_are_said_to_be_unchecked_and_give_no_fingerprint():
    [save] = h.scan(h.RUNS / "hf-model-only").checkpoints[-1].saves
    assert "no checksums" in TRAINER.unchecked(save, Depth.data)
    assert TRAINER.check_index(h.STORAGE, save).fingerprint is None


def as_adapter(save):
    (save / "model.safetensors").rename(save / "adapter_model.safetensors")
    (save / "config.json").rename(save / "adapter_config.json")
    (save / "README.md").write_text("card")
    return save / "adapter_model.safetensors"


def as_bin(save):
    (save / "model.safetensors").unlink()
    return shutil.copy2(save / "optimizer.pt", save / "pytorch_model.bin")


def as_full_fsdp(save):
    (save / "optimizer.pt").rename(save / "optimizer.bin")
    return shutil.copy2(save / "optimizer.bin", save / "pytorch_model_fsdp.bin")


def as_sharded_fsdp(save):
    h.remove(save, "model.safetensors", "optimizer.pt")
    for name in "pytorch_model_fsdp_0", "optimizer_0":
        shutil.copytree(h.RUNS / "dcp-2rank" / "step-10", save / name)
    return save / "optimizer_0" / "__1_0.distcp"


@pytest.mark.parametrize("convert", [as_adapter, as_bin, as_full_fsdp, as_sharded_fsdp])
def test_other_layouts_that_are_judged(convert, tmp_path):
    path = h.copy("hf-2rank", tmp_path)
    file = convert(path / "checkpoint-40")
    [save] = h.at(h.scan(path, Depth.data), 40).saves
    assert (save.problem, save.hold, save.user_files) == (None, None, ())
    h.cut(file)
    assert file.name in h.problems(h.scan(path))[40]
    file.unlink()
    assert 40 in h.problems(h.scan(path)) or convert is as_full_fsdp


@pytest.mark.parametrize(
    ("gone", "added"),
    [
        ("optimizer.pt scheduler.pt model.safetensors", "global_step30/model_states.pt"),
        ("optimizer.pt", "rank0-of-2-optimizer.pt"),
        ("model.safetensors", "french/adapter_model.safetensors"),
    ],
)
def test_layouts_that_are_not_judged_are_kept_and_say_so(gone, added, tmp_path):
    path = h.copy("hf-2rank", tmp_path)
    directory = path / "checkpoint-30"
    h.remove(directory, *gone.split())
    (directory / added).parent.mkdir(exist_ok=True)
    weights = (path / "checkpoint-20/model.safetensors").read_bytes()
    (directory / added).write_bytes(weights if added.endswith("safetensors") else b"unknown")
    [save] = h.at(h.scan(path), 30).saves
    assert save.whole and save.unjudged and TRAINER.unchecked(save, Depth.index)


def test_weights_that_the_user_may_have_converted_are_kept(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    (path / "checkpoint-20" / "pytorch_model.bin").write_text("mine")
    run = h.scan(path)
    assert (h.problems(run), list(h.holds(run))) == ({}, [20])


def test_a_renamed_save_has_the_step_of_its_state(tmp_path):
    assert (
        h.latest(h.scan(shutil.copytree(h.RUNS / "hf-1rank/checkpoint-20", tmp_path / "v2"))) == 20
    )
