"""The Trainer on DeepSpeed: a tag in each save, and a gathered copy of the weights or none."""

import json
import shutil

import pytest

from ckptctl.model import Depth
from tests.formats import engines as e
from tests.formats import helpers as h
from tests.formats.engines import MODEL, shard
from tests.support import cli, cli_json, tree

NEWEST = {"trainer-zero2": 4, "trainer-zero3": 6, "trainer-zero3-gather": 4}
WEIGHTS = "model.safetensors"
NOT_READ = (WEIGHTS, "config.json", "training_args.bin", ".py")


def tensors(*sizes):
    entries, at = {}, 0
    for n, size in enumerate(sizes):
        entries[f"w{n}"] = {"dtype": "U8", "shape": [size], "data_offsets": [at, at + size]}
        at += size
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + bytes(at)


@pytest.mark.parametrize("name", NEWEST)
def test_every_file_that_a_resume_reads_is_needed(name, tmp_path):
    path, step = e.copy(name, tmp_path), NEWEST[name]
    run = e.scan(path, Depth.data)
    assert (h.latest(run), run.ranks, run.findings) == (step, (0, 1), ())
    assert not any(c.unjudged or c.saves[0].user_files for c in run.checkpoints)
    for file in h.files(path / f"checkpoint-{step}"):
        whole = file.read_bytes()
        for damage in (h.cut, lambda file: h.rewrite(file, b""), h.Path.unlink):
            if not file.name.endswith(NOT_READ):
                damage(file)
                run = e.scan(path)
                assert h.latest(run) == step - 2 and file.name in h.problems(run)[step]
        file.write_bytes(whole)
        h.date(file, h.START)


@pytest.mark.parametrize("gone", ["latest", "scheduler.pt", f"*/{shard(1)}", "global_step4"])
def test_the_listing_shows_what_is_gone(gone, tmp_path):
    path = e.copy("trainer-zero2", tmp_path)
    h.remove(path / "checkpoint-4", gone)
    run = e.scan(path, Depth.files)
    assert gone.removeprefix("*/") in h.problems(run)[4] and h.at(run, 4).weights_whole


@pytest.mark.parametrize("gone", ["scheduler.pt", "*/*rank_1_*", "rng_state_1.pth"])
def test_what_is_gone_from_every_save_is_missed(gone, tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    h.remove(path, f"*/{gone}")
    assert list(h.problems(e.scan(path))) == [2, 4, 6]


def test_latest_must_name_the_tag(tmp_path):
    path = e.copy("trainer-zero2", tmp_path)
    h.rewrite(path / "checkpoint-4/latest", b"global_step2")
    assert "names global_step2" in h.problems(e.scan(path))[4]


def test_only_the_tag_that_latest_names_is_needed(tmp_path):
    save = e.copy("trainer-zero2", tmp_path) / "checkpoint-4"
    h.cut(shutil.copytree(save / "global_step4", save / "global_step5") / MODEL)
    assert h.latest(e.scan(save.parent)) == 4


@pytest.mark.parametrize(
    ("name", "copy", "expected"),
    [
        ("trainer-zero2", "whole", {"resume"}),
        ("trainer-zero2", None, {"resume", "weights"}),
        ("trainer-zero3-gather", "whole", {"resume"}),
        ("trainer-zero3-gather", None, {"mixed"}),
        ("trainer-zero3-gather", b"", {"mixed"}),
        ("trainer-zero3-gather", tensors(8)[:-1], {"mixed"}),
        ("trainer-zero3-gather", tensors(), {"mixed"}),
        ("trainer-zero3-gather", tensors(8, 0), {"mixed"}),
    ],
)
def test_the_tag_is_mere_resume_state_only_beside_a_whole_copy(name, copy, expected, tmp_path):
    path = e.copy(name, tmp_path)
    weights = path / "checkpoint-4" / WEIGHTS
    if copy != "whole":
        weights.unlink() if copy is None else h.rewrite(weights, copy)
    run = e.scan(path, Depth.data)
    assert {role for n, role in e.roles(run, 4).items() if n.endswith("_states.pt")} == expected
    assert h.latest(run) == 4 and h.at(run, 4).weights_whole


@pytest.mark.parametrize(
    "fault", [None, "model-00002-of-00002.safetensors", f"{WEIGHTS}.index.json"]
)
def test_a_sharded_copy_is_whole_only_with_every_file(fault, tmp_path):
    save = e.copy("trainer-zero3", tmp_path) / "checkpoint-6"
    places = {f"w{n}": f"model-0000{n + 1}-of-00002.safetensors" for n in (0, 1)}
    for name in places.values():
        (save / name).write_bytes(tensors(4, 4))
    (save / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    h.date(save, h.START)
    h.remove(save, *filter(None, [fault]))
    run = e.scan(save.parent)
    assert e.roles(run, 6)[shard(0)] == ("mixed" if fault else "resume")
    assert [f"{fault} is missing" in f.message for f in run.findings] == [True] * bool(fault)


@pytest.mark.parametrize(
    ("name", "source", "role"),
    [
        ("pytorch_model.bin", f"zero2/global_step2/{MODEL}", "resume"),
        ("pytorch_model.bin", f"zero3/global_step2/zero_pp_rank_0_{MODEL}", "mixed"),
        ("adapter_model.bin", f"zero2/global_step2/{MODEL}", "mixed"),  # with no configuration
    ],
)
def test_a_copy_from_torch_save_is_judged_too(name, source, role, tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    shutil.copy(e.RUNS / source, path / "checkpoint-6" / name)
    assert e.roles(e.scan(path), 6)[shard(0)] == role


def test_a_damaged_copy_is_reported_and_stops_no_resume(tmp_path):
    path = e.copy("trainer-zero3-gather", tmp_path)
    h.cut(path / "checkpoint-4" / WEIGHTS)
    assert cli_json("latest", path)["step"] == 4
    assert f"checkpoint-4/{WEIGHTS} is truncated" in cli("verify", path, code=1).stdout


@pytest.mark.parametrize(("name", "spared"), [("trainer-zero3-gather", 1), ("trainer-zero3", 0)])
@pytest.mark.parametrize("damage", [h.cut, h.rot, h.Path.unlink])
def test_a_lost_rank_loses_the_weights_unless_they_were_gathered(name, spared, damage, tmp_path):
    path = e.copy(name, tmp_path)
    damage(path / "checkpoint-4/global_step4" / shard(1))
    hit = h.at(e.scan(path, Depth.data), 4)
    assert not hit.consistent and hit.weights_whole == spared


@pytest.mark.parametrize("gone", ["global_step2", "*/*optim_states.pt"])
@pytest.mark.parametrize("name", NEWEST)
def test_a_stripped_save_is_weights_only_if_it_has_any(name, gone, tmp_path):
    path = e.copy(name, tmp_path)
    h.remove(path / "checkpoint-2", gone)
    run = e.scan(path)
    assert (h.weights_only(run), list(h.problems(run))) == (
        ([], [2]) if name == "trainer-zero3" else ([2], [])
    )


def test_a_scheduler_of_the_engines_needs_no_file():
    assert h.latest(e.scan(e.RUNS / "trainer-own-scheduler")) == 2


def test_a_save_of_the_model_alone_is_no_damage_and_no_resume_point():
    run = e.scan(e.RUNS / "trainer-model-only")
    assert h.latest(run) is None and not h.problems(run) and run.checkpoints[0].weights_whole


@pytest.mark.parametrize(("world", "step"), [(1, None), (2, 6), (4, None)])
def test_world_size(world, step):
    assert h.latest(e.scan(e.RUNS / "trainer-zero3", world_size=world)) == step


def test_in_a_folder_such_saves_go_only_when_asked_for(tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    before = tree(path)
    e.prune(tmp_path)
    assert tree(path) == before
    e.prune(tmp_path, "--formats", "huggingface,deepspeed")
    assert e.directories(path) == ["checkpoint-6"]


def test_weights_that_the_job_did_not_gather_may_be_the_users(tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    shutil.copy2(e.RUNS / "trainer-zero3-gather/checkpoint-2" / WEIGHTS, path / "checkpoint-2")
    assert e.prune(path) == ["checkpoint-2", "checkpoint-6"]
    assert e.prune(e.copy("trainer-zero3-gather", tmp_path)) == ["checkpoint-4"]


def test_two_copies_of_the_weights_keep_the_save(tmp_path):
    path = e.copy("trainer-zero2", tmp_path)
    shutil.copy2(
        path / "checkpoint-2/global_step2" / MODEL, path / "checkpoint-2/pytorch_model.bin"
    )
    assert e.prune(path) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("kind", ["optimizer", "universal", "offloaded"])
def test_layouts_that_are_not_judged_stay(kind, tmp_path):
    save = e.copy("trainer-zero2", tmp_path) / "checkpoint-2"
    if kind == "optimizer":
        shutil.copy2(save / "scheduler.pt", save / "optimizer.pt")
    elif kind == "universal":
        shutil.copytree(save / "global_step2", save / "converted")
        h.rewrite(save / "latest", b"converted")
    else:
        (save / "global_step2/offloaded_tensors").mkdir()
    before = tree(save)
    e.prune(save.parent, "--include-doubtful")
    assert tree(save) == before


def test_a_file_of_the_users_named_latest_stays(tmp_path):
    path = h.copy("hf-model-only", tmp_path)
    mine = h.saves(path)[0] / "latest"
    mine.write_text("notes")
    e.prune(path)
    assert h.files(mine.parent) == [mine]


def test_the_tag_that_a_job_ends_with_is_its_final_model(tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    shutil.copytree(path / "checkpoint-6/global_step6", path / "global_step6")
    shutil.copy2(path / "checkpoint-6/latest", path)
    [run] = cli_json("audit", path)["runs"]
    assert [finding["code"] for finding in run["findings"]] == ["final-model"]


def test_a_renamed_save_is_no_run_of_deepspeed(tmp_path):
    shutil.copytree(e.RUNS / "trainer-zero3/checkpoint-6", tmp_path / "kept")
    assert "another format" in cli("latest", tmp_path, code=4).stderr


def test_a_tag_in_a_directory_that_is_only_named_like_the_trainers(tmp_path):
    e.copy("zero2", tmp_path).rename(tmp_path / "checkpoint-1")
    assert [run["format"] for run in cli_json("audit", tmp_path)["runs"]] == ["deepspeed"]
    path = e.copy("trainer-zero3", tmp_path)
    (tmp_path / "checkpoint-1").rename(path / "checkpoint-1")
    h.remove(path / "checkpoint-1", "global_step[24]")
    assert e.prune(path) == ["checkpoint-1", "checkpoint-6"]


def test_the_tag_in_a_save_takes_no_pin_of_its_own(tmp_path):
    cli("pin", e.copy("trainer-zero3", tmp_path) / "checkpoint-2/global_step2", 2, code=4)


def test_the_trash_can_be_emptied_though_each_tag_has_its_own_name(tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    e.prune(path, "--trash")
    cli("empty-trash", path)
    assert not list(path.glob(".ckptctl/trash/*/checkpoint-*"))
