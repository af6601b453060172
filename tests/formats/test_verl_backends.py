"""verl's Megatron backend in each of its layouts, and its torchtitan engine."""

import json
import os
import shutil

import pytest

from ckptctl.model import Depth
from tests.formats import helpers as h
from tests.formats import megatron_runs as m
from tests.support import cli, cli_json, tree

NEWEST = "global_step_6"
SHARDS = h.RUNS / "verl-ppo/global_step_50/actor"
NOT_READ = ("config.json", "transformer_config.json", "ckpt_contents.json")


def split_export(actor):
    """As the fixture is."""


def split_shards(actor):
    h.remove(actor, "model/huggingface")
    shutil.copytree(m.RUNS / "release/release", actor / "model/dist_ckpt")


def single_export(actor):
    (actor / "optimizer/dist_ckpt").rename(actor / "dist_ckpt")
    (actor / "model/huggingface").rename(actor / "huggingface")
    h.remove(actor, "model", "optimizer", "extra", "ckpt_contents.json")


def single_shards(actor):
    h.remove(actor, "model", "optimizer", "extra", "ckpt_contents.json")
    shutil.copytree(m.RUNS / "torch-dist/iter_0000002", actor / "dist_ckpt")


def migrated(actor):
    """verl's script puts the one directory in all three places, whatever it holds."""
    single_export(actor)
    for part in "model", "optimizer", "extra":
        shutil.copytree(actor / "dist_ckpt", actor / part / "dist_ckpt")
    (actor / "huggingface").rename(actor / "model/huggingface")
    h.remove(actor, "dist_ckpt")


def by_rank(actor):
    h.remove(actor, "*")
    for stage, rank in (0, 0), (0, 1), (1, 0), (1, 1):
        place = f"pp{stage}_tp{rank}_cp0_dp0.pt"
        for name in (
            f"model/mp_rank_0{rank}_00{stage}/model.pt",
            f"optim/distrib_optim_{place}",
            f"rng_states/rng_states_{place}",
        ):
            (actor / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SHARDS / "model_world_size_2_rank_0.pt", actor / name)


def torchtitan(actor):
    shutil.rmtree(actor)
    shutil.copytree(h.RUNS / "dcp-2rank/step-10", actor.parent / f"step-{h.step_of(actor.parent)}")


LAYOUTS = [split_export, split_shards, single_export, single_shards, migrated, by_rank, torchtitan]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def make(layout, tmp_path):
    path = m.copy("verl-megatron", tmp_path)
    for save in m.saves(path):
        layout(save / "actor")
    return m.age(path)


@every_layout
def test_a_whole_run_is_judged_and_goes_only_when_asked(layout, tmp_path):
    path = make(layout, tmp_path)
    run = m.scan(path, Depth.data)
    assert (h.latest(run), h.problems(run), h.holds(run), h.codes(run)) == (6, {}, {}, [])
    assert not any(c.unjudged or c.saves[0].user_files for c in run.checkpoints)
    before = tree(path)
    m.prune(tmp_path)
    assert tree(path) == before
    m.prune(tmp_path, "--formats", "verl" if layout is torchtitan else "verl,megatron")
    assert m.steps(path) == [6]


@pytest.mark.parametrize("layout", [split_export, torchtitan])
def test_what_came_before_a_change_of_backend_goes_only_when_asked_too(layout, tmp_path):
    path = make(layout, tmp_path)
    h.remove(path, "global_step_[24]/[as]*")
    shutil.copytree(SHARDS, path / "global_step_4/actor")
    before = tree(path)
    m.prune(m.age(path).parent, "--leftovers")
    assert tree(path) == before
    m.prune(tmp_path, "--leftovers", "--formats", "all")
    assert m.steps(path) == [6]


@every_layout
@pytest.mark.parametrize("damage", m.DAMAGES[:2])
def test_each_needed_file_is_needed(layout, damage, tmp_path):
    path = make(layout, tmp_path)
    h.remove(path, "global_step_2")
    for file in (file for file in h.files(path / NEWEST) if file.name not in NOT_READ):
        data = file.read_bytes()
        damage(file)
        run = m.scan(path, Depth.index if damage is h.cut else Depth.files)
        assert (h.latest(run), list(h.problems(run))) == (4, [6]), file
        assert file.name in h.problems(run)[6]
        file.write_bytes(data)


@every_layout
def test_no_stage_of_a_deletion_can_be_resumed_from(layout, tmp_path):
    path = make(layout, tmp_path)
    for file in h.at(m.scan(path), 4).saves[0].files:
        os.unlink(file.path)
        run = m.scan(path, Depth.files)
        assert [c.step for c in run.checkpoints if c.consistent] == [2, 6], file.path


@pytest.mark.parametrize("layout", [split_export, split_shards, single_export, by_rank])
def test_the_files_that_only_a_resume_needs_can_go_and_leave_the_weights(layout, tmp_path):
    path = make(layout, tmp_path)
    [save] = h.at(m.scan(path), 2).saves
    for file, role in zip(save.files, save.roles, strict=True):
        if role == "resume":
            os.unlink(file.path)
    run = m.scan(path, Depth.data)
    assert (h.weights_only(run), h.problems(run)) == ([2], {})


@pytest.mark.parametrize("layout", [split_export, single_export, migrated])
def test_an_export_is_needed_where_the_shards_hold_no_model(layout, tmp_path):
    path = make(layout, tmp_path)
    h.remove(path, "*/actor/**/*.safetensors*")
    assert list(h.problems(m.scan(path))) == [2, 4, 6]


def test_an_export_beside_the_models_shards_is_not_needed_and_keeps_a_damaged_save(tmp_path):
    path = make(split_shards, tmp_path)
    for save in m.saves(path):
        export = f"{save.name}/actor/model/huggingface"
        shutil.copytree(m.RUNS / "verl-megatron" / export, path / export)
    h.cut(next(path.glob(f"{NEWEST}/**/*.safetensors")))
    h.remove(path, "global_step_2/actor/model/dist_ckpt/.metadata")
    assert list(h.problems(m.scan(path))) == [2]
    m.prune(path, "--include-doubtful")
    assert m.steps(path) == [2, 6]


@pytest.mark.parametrize("part", ["optimizer", "extra"])
def test_the_manifest_shows_a_part_that_every_save_lacks(part, tmp_path):
    path = make(split_export, tmp_path)
    h.remove(path, f"*/actor/{part}")
    assert f"actor/{part}/dist_ckpt" in h.problems(m.scan(path))[6]


@pytest.mark.parametrize("part", ["optimizer", "extra"])
def test_without_a_manifest_the_other_saves_show_it(part, tmp_path):
    path = make(split_export, tmp_path)
    h.remove(path, "*/actor/ckpt_contents.json", f"{NEWEST}/actor/{part}")
    assert list(h.problems(m.scan(path))) == [6]


@pytest.mark.parametrize(
    ("layout", "unwritten"),
    [
        (split_export, ["ckpt_contents.json", "optimizer", "extra"]),
        (split_export, ["ckpt_contents.json", "*/dist_ckpt/*metadata*"]),
        (single_shards, ["dist_ckpt/*metadata*"]),
    ],
)
def test_data_pt_is_no_marker_of_a_first_asynchronous_save(layout, unwritten, tmp_path):
    path = make(layout, tmp_path)
    h.remove(path, h.POINTER, "global_step_[46]")
    h.remove(path / "global_step_2/actor", *unwritten)
    run = m.scan(path)
    assert run.checkpoints[0].saves[0].problem.unfinished and h.codes(run) == []
    cli("repair", path, "--allow-fresh-start", "--stopped", "--apply", code=3)


@pytest.mark.parametrize("gone", [".metadata", "__1_0.distcp"])
def test_a_finished_save_that_was_half_copied_is_no_first_save(gone, tmp_path):
    path = make(split_export, tmp_path)
    h.remove(path, h.POINTER, "global_step_[24]", f"**/{gone}")
    cli("repair", path, "--allow-fresh-start", "--stopped", "--apply", code=4)


def test_a_migrated_save_needs_no_manifest_when_the_pointer_is_lost(tmp_path):
    path = make(migrated, tmp_path)
    h.remove(path, h.POINTER)
    assert h.latest(m.scan(path)) == 6


@pytest.mark.parametrize(("numbers", "count"), [((0, 1, 2), 2), ((1, 2), 3)])
def test_the_index_says_which_shards_an_export_has(numbers, count, tmp_path):
    path = make(split_export, tmp_path)
    shards = [f"model-{n:05d}-of-{count:05d}.safetensors" for n in numbers]
    for export in path.glob("*/actor/model/huggingface"):
        data = next(export.glob("*.safetensors")).read_bytes()
        h.remove(export, "*.safetensors")
        for shard in shards:
            (export / shard).write_bytes(data)
        index = {"weight_map": dict(enumerate(shards))}
        (export / "model.safetensors.index.json").write_text(json.dumps(index))
    assert h.problems(m.scan(path)) == {}
    h.remove(path / NEWEST, f"**/{shards[-1]}")
    assert list(h.problems(m.scan(path))) == [6]


def test_shards_that_finish_long_after_data_pt_are_one_attempt(tmp_path):
    path = make(single_shards, tmp_path)
    for save in m.saves(path):
        h.date(save / "data.pt", (save / "data.pt").stat().st_mtime - 1300)
    assert h.codes(m.scan(path)) == []


@pytest.mark.parametrize("gone", ["model/mp_rank_01_*", "model/*_001", "optim/*tp1*"])
def test_one_kind_of_file_shows_the_ranks_that_another_lacks(gone, tmp_path):
    path = make(by_rank, tmp_path)
    h.remove(path, f"*/actor/{gone}")
    assert list(h.problems(m.scan(path))) == [2, 4, 6]


def test_the_other_saves_show_a_rank_that_lost_every_file(tmp_path):
    path = make(by_rank, tmp_path)
    h.remove(path / NEWEST / "actor", "model/mp_rank_01_*", "*/*tp1*")
    assert list(h.problems(m.scan(path))) == [6]


@pytest.mark.parametrize(
    "name",
    [
        "adapter_checkpoint/mp_rank_00_adapter.pt",
        "huggingface/model.safetensors-00001-of-00001.safetensors",
        "dist_ckpt/weight/.zarray",
    ],
)
def test_what_is_not_understood_stays(name, tmp_path):
    path = make(single_export, tmp_path)
    actor = path / "global_step_2/actor"
    (actor / name).parent.mkdir(exist_ok=True)
    shutil.copy(SHARDS / "model_world_size_2_rank_0.pt", actor / name)
    if name.endswith(".zarray"):
        h.remove(actor, "dist_ckpt/.metadata")
    assert h.at(m.scan(path), 2).unjudged not in (None, "an exported model")
    before = tree(actor.parent)
    m.prune(path, "--include-doubtful")
    assert tree(actor.parent) == before and m.steps(path) == [2, 6]


def test_torchtitan_metadata_for_each_rank_is_not_judged(tmp_path):
    path = make(torchtitan, tmp_path)
    h.remove(path, "global_step_2/step-2")
    shutil.copytree(h.RUNS / "dcp-per-rank/step-10", path / "global_step_2/step-2")
    assert h.at(m.scan(path), 2).unjudged


def test_a_grid_past_the_limit_is_not_judged(tmp_path):
    actor = make(by_rank, tmp_path) / "global_step_2/actor"
    (actor / "optim/distrib_optim_pp999_tp999_cp0_dp0.pt").write_text("x")
    assert "grid" in h.at(m.scan(actor.parent.parent), 2).unjudged


def test_beside_fsdp_shards_these_names_are_the_users(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    save = path / "global_step_30"
    for name in "actor/dist_ckpt", "step-30":
        shutil.copytree(m.RUNS / "torch-dist/iter_0000002", save / name)
    for name in "model", "actor/optimizer":
        (path / "global_step_50" / name).symlink_to(tmp_path / "gone")
    assert cli_json("latest", path)["step"] == 50
    m.prune(path)
    assert len(h.files(save)) == 2 * len(h.files(m.RUNS / "torch-dist/iter_0000002"))


def test_a_link_of_the_users_beside_the_roles_stops_nothing(tmp_path):
    path = make(split_shards, tmp_path)
    for name in "model", "actor/model/huggingface":
        (path / NEWEST / name).symlink_to(tmp_path / "gone")
    assert h.problems(m.scan(path)) == {}


def test_a_critic_is_needed_and_is_not_the_model(tmp_path):
    path = make(split_export, tmp_path)
    for save in m.saves(path):
        shutil.copytree(save / "actor", save / "critic")
    h.cut(next(path.glob(f"{NEWEST}/critic/**/*.safetensors")))
    run = m.scan(path)
    assert list(h.problems(run)) == [6] and h.at(run, 6).weights_whole


def test_the_supervised_trainer_has_no_roles(tmp_path):
    path = make(split_export, tmp_path)
    for save in m.saves(path):
        for item in (save / "actor").iterdir():
            item.rename(save / item.name)
        (save / "actor").rmdir()
        (save / "data.pt").rename(save / "data_0.pt")
    h.cut(path / NEWEST / "optimizer/dist_ckpt/__0_0.distcp")
    assert h.latest(m.scan(path)) == 4


@pytest.mark.parametrize("layout", [split_export, single_export, torchtitan])
def test_a_link_to_an_absent_disk_keeps_the_save(layout, tmp_path):
    path = make(layout, tmp_path)
    save = path / "global_step_2"
    link = next(p for p in save.rglob("*") if p.name in ("huggingface", "step-2"))
    shutil.rmtree(link)
    link.symlink_to(tmp_path / "unmounted")
    assert h.at(m.scan(path), 2).saves[0].problem.unreachable
    m.prune(path, "--leftovers")
    assert (save / "data.pt").exists()
