"""DeepSpeed alone: the grid of ranks, the roles of its files, tags, and `latest`."""

import random
import shutil

import pytest

from ckptctl.containers import torch_files
from ckptctl.formats.stepdirs.engine import record
from ckptctl.formats.stepdirs.engine.names import Tag
from ckptctl.model import Depth
from tests.formats import engines as e
from tests.formats import helpers as h
from tests.formats.engines import MODEL, shard
from tests.support import cli, cli_json, tree

NEWEST = {"zero0": 6, "zero1-tags": 6, "zero2": 6, "zero3": 6}
NEWEST |= dict.fromkeys(("pipeline", "tensor-parallel", "experts", "experts-zero0"), 4)


def repair(run, *more):
    cli("repair", run, "--apply", "--stopped", *more)
    return (run / "latest").read_text()


@pytest.mark.parametrize("name", NEWEST)
def test_every_file_of_the_newest_save_is_needed(name, tmp_path):
    path = e.copy(name, tmp_path)
    run = e.scan(path, Depth.data)
    assert (run.format, run.ranks, h.latest(run)) == ("deepspeed", (0, 1), NEWEST[name])
    assert not h.problems(run) and not run.findings
    for file in h.files(path / (path / "latest").read_text()):
        whole = file.read_bytes()
        for damage in (h.cut, lambda file: h.rewrite(file, b""), h.Path.unlink):
            damage(file)
            run = e.scan(path)
            assert h.latest(run) == NEWEST[name] - 2, file.name
            [why] = h.problems(run).values()
            assert file.name in why or name == "zero0"
        file.write_bytes(whole)
        h.date(file, h.START)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("zero0", {"mp": "mixed"}),
        ("zero2", {"mp": "weights", "bf16": "resume"}),
        ("zero3", {"zero": "mixed", "bf16": "mixed"}),
        ("pipeline", {"layer": "weights", "mp": "weights", "zero": "resume"}),
        ("experts-zero0", {"layer": "weights", "mp": "mixed", "expp": "resume"}),
    ],
)
def test_roles(name, expected):
    roles = e.roles(e.scan(e.RUNS / name), 2)
    assert {(file.partition("_")[0], role) for file, role in roles.items()} == {*expected.items()}


def test_without_model_states_nothing_says_that_the_shards_can_go(tmp_path):
    path = e.copy("zero3", tmp_path)
    h.remove(path, "global_step2/*model_states.pt")
    assert {*e.roles(e.scan(path), 2).values()} == {"mixed"}


@pytest.mark.parametrize("name", ["zero2", "pipeline", "experts", "experts-zero0"])
def test_a_stripped_save_is_weights_only_unless_it_is_the_newest(name, tmp_path):
    path = e.copy(name, tmp_path)
    h.remove(path, "global_step2/*optim_states.pt")
    run = e.scan(path)
    assert (h.weights_only(run), h.problems(run)) == ([2], {})
    h.remove(path, f"global_step{NEWEST[name]}/*optim_states.pt")
    run = e.scan(path)
    assert list(h.problems(run)) == [NEWEST[name]] and run.checkpoints[-1].weights_whole


def test_without_zero_the_other_saves_show_an_optimizer_or_a_layer_missing(tmp_path):
    path = e.copy("zero0", tmp_path)
    for step in (2, 6):
        e.write_model(path / f"global_step{step}" / MODEL, param_shapes=None)
    run = e.scan(path)
    assert (h.weights_only(run), h.latest(run)) == ([2], 4)
    for step in (2, 4, 6):
        save = path / f"global_step{step}"
        e.write_model(save / MODEL, module=None, optimizer={})
        for layer in range(1 if step == 6 else 2):
            e.write_model(save / f"layer_{layer:02}-model_states.pt")
    run = e.scan(path)
    assert "no layer_01" in h.problems(run)[6] and not h.at(run, 6).weights_whole


@pytest.mark.parametrize("gone", ["*optim_states.pt", shard(1)])
def test_under_zero_3_the_weights_go_with_the_optimizer(gone, tmp_path):
    path = e.copy("zero3", tmp_path)
    h.remove(path / "global_step2", gone)
    run = e.scan(path)
    assert list(h.problems(run)) == [2] and not h.at(run, 2).weights_whole


@pytest.mark.parametrize(("name", "spared"), [("zero2", True), ("zero3", False)])
@pytest.mark.parametrize(("damage", "depth"), [(h.cut, Depth.index), (h.rot, Depth.data)])
def test_a_damaged_shard_spares_the_weights_below_zero_3(name, spared, damage, depth, tmp_path):
    path = e.copy(name, tmp_path)
    damage(path / "global_step6" / shard(1))
    newest = e.scan(path, depth).checkpoints[-1]
    assert not newest.consistent and newest.weights_whole == spared


@pytest.mark.parametrize(
    ("name", "gone", "named"),
    [
        ("zero2", "*rank_1_*", shard(1)),
        ("zero3", "*rank_1_*", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("tensor-parallel", "*mp_rank_01*", "mp_rank_01_model_states.pt"),
        ("pipeline", "layer_02*", "layer_02-model_states.pt"),
        ("experts", "*expert_1*", "layer_0_expert_1_mp_rank_00_model_states.pt"),
    ],
)
def test_the_record_shows_what_is_gone_from_every_save(name, gone, named, tmp_path):
    path = e.copy(name, tmp_path)
    h.remove(path, f"*/{gone}")
    assert named in cli("latest", path, code=4).stderr


def test_the_listing_alone_misses_a_top_rank_that_the_neighbour_has(tmp_path):
    path = e.copy("zero2", tmp_path)
    (path / "global_step6" / shard(1)).unlink()
    assert cli_json("latest", path, "--check", "files")["step"] == 4


@pytest.mark.parametrize("damage", [h.cut, lambda file: h.rewrite(file, b"")])
def test_stale_shards_of_a_larger_world_are_not_needed(damage, tmp_path):
    path = e.copy("fewer-ranks", tmp_path)
    assert e.scan(path).ranks == (0,)
    assert [h.latest(e.scan(path, world_size=n)) for n in (1, 2)] == [4, None]
    for step in (2, 4):
        damage(path / f"global_step{step}" / shard(1))
    assert not h.problems(e.scan(path, Depth.data))
    assert e.prune(path) == ["global_step4"]


def test_stale_shards_of_another_precision_are_not_needed(tmp_path):
    save = e.copy("zero2", tmp_path) / "global_step6"
    (save / shard(0).removeprefix("bf16_")).write_bytes(b"cut")
    assert h.latest(e.scan(save.parent)) == 6


def test_stale_model_states_stop_a_load_and_the_save_stays(tmp_path):
    path = e.copy("zero2", tmp_path)
    for name in (MODEL, shard(0), shard(1)):
        for save in (path / "global_step2", path / "global_step6"):
            shutil.copy2(save / name, save / name.replace("mp_rank_00", "mp_rank_01"))
    run = e.scan(path)
    assert h.latest(run) == 4 and "until it is removed" in h.problems(run)[6]
    assert h.at(run, 6).weights_whole
    repair(path)
    assert "global_step2" in e.prune(path)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_a_shard_of_another_step_is_seen(name, tmp_path):
    path = e.copy(name, tmp_path)
    shutil.copy2(path / "global_step4" / shard(1), path / "global_step6")
    assert "of step 4" in h.problems(e.scan(path))[6]


@pytest.mark.parametrize(
    ("name", "world", "loads"),
    [("zero2", 2, True), ("zero2", 1, False), ("zero3", 4, False), ("zero0", 3, True)],
)
def test_world_size(name, world, loads):
    assert (h.latest(e.scan(e.RUNS / name, world_size=world)) == 6) == loads


def test_a_changed_world_is_no_damage(tmp_path):
    path = e.copy("zero2", tmp_path)
    shutil.copytree(e.RUNS / "fewer-ranks/global_step4", path / "global_step4", dirs_exist_ok=True)
    (path / "global_step4" / shard(1)).unlink()
    assert not h.problems(e.scan(path))


@pytest.mark.parametrize(
    "content", [None, b"", b"global_step8", b"nowhere", b"\xff\x00", b"..", b"notes"]
)
def test_repair_writes_a_pointer_that_is_missing_or_wrong(content, tmp_path):
    path = e.copy("zero2", tmp_path)
    (path / "notes").mkdir()
    (path / "latest").unlink() if content is None else (path / "latest").write_bytes(content)
    before = tree(path)
    assert cli_json("latest", path)["step"] == 6
    cli("audit", path, code=1)
    assert repair(path) == "global_step6"
    cli("undo", path, "--apply", "--stopped")
    assert tree(path) == before


@pytest.mark.parametrize("content", ["global_step4\n", "./global_step4/", "{}/global_step4", "old"])
def test_only_the_pointer_picks_however_it_is_spelled(content, tmp_path):
    path = e.copy("zero2", tmp_path)
    (path / "old").symlink_to("global_step4")
    (path / "latest").write_text(content.format(path))
    assert cli("latest", path).stdout.strip() == str(path / "global_step4")
    assert e.prune(path) == ["global_step4", "global_step6", "old"]


def test_a_pointer_that_leads_elsewhere_is_moved_only_on_request(tmp_path):
    path = e.copy("zero2", tmp_path)
    (path / "latest").write_text("../other/global_step9")
    cli("repair", path, "--apply", "--stopped", code=4)
    assert repair(path, "--to", 4) == "global_step4"


def test_a_save_on_an_absent_disk_is_not_passed_over(tmp_path):
    path = e.copy("zero2", tmp_path)
    h.remove(path, "global_step6")
    (path / "global_step6").symlink_to(tmp_path / "unmounted/global_step6")
    cli("repair", path, "--apply", "--stopped", code=5)


def test_a_first_save_that_was_killed_can_be_set_aside(tmp_path):
    path = e.copy("zero2", tmp_path)
    h.remove(path, "latest", "global_step[46]", f"global_step2/{shard(1)}")
    cli("latest", path, code=4)
    assert e.scan(path).checkpoints[0].saves[0].problem.unfinished
    cli("repair", path, "--allow-fresh-start", "--apply", "--stopped", code=3)
    cli("latest", path, code=3)


def test_free_form_tags_take_their_steps_from_the_model_states(tmp_path):
    path = e.copy("zero1-tags", tmp_path)
    found = [(c.step, h.Path(c.saves[0].path).name) for c in e.scan(path).checkpoints]
    assert found == [(2, "epoch1"), (4, "best"), (4, "epoch2"), (6, "epoch3")]
    assert cli_json("verify", path / "epoch1")["runs"][0]["latest"]["step"] == 2
    assert "only a part" in cli("prune", path / "epoch1", "--keep-last", 1, code=2).stderr
    (path / "latest").unlink()
    assert repair(path) == "epoch3"


def test_a_tag_whose_step_cannot_be_read_keeps_its_place_and_stays(tmp_path):
    path = e.copy("zero1-tags", tmp_path)
    h.remove(path, "best")
    h.cut(path / "epoch3" / MODEL)
    assert f"epoch3/{MODEL} is truncated" in cli("latest", path).stderr
    assert repair(path) == "epoch2"
    shutil.copytree(path / "epoch3", path / "epoch0")
    assert e.prune(path) == ["epoch0", "epoch2", "epoch3"]


def renamed(tmp_path, *tags):
    path = e.copy("zero2", tmp_path)
    for step, tag in zip((2, 4, 6), tags, strict=True):
        (path / f"global_step{step}").rename(path / tag)
    (path / "latest").write_text(tags[-1])
    return path


@pytest.mark.parametrize(
    ("tags", "gone", "gone_if_doubtful"),
    [
        ("ckpt-2 ckpt-4 ckpt-6", 2, 2),
        ("1 2 3", 2, 2),
        ("e1-loss0.9 e2-loss0.45 e3-loss0.5", 2, 2),
        ("warm keep end", 0, 0),
        ("best_2 best_4 best_6", 0, 0),
        ("seed1 seed2 seed3", 0, 0),
        ("global_step2.bak v2 global_step6", 0, 2),
        ("ep3 ep1 ep2", 0, 2),
        ("stage1 stage2 stage3", 0, 2),
        ("ckpt_model1 ckpt_model2 ckpt_model3", 0, 2),
        ("stage1_epoch3 stage2_epoch1 stage2_epoch2", 1, 2),
        ("task1-step2 task2-step4 task2-step6", 1, 2),
        ("1epochs 2epochs 3epochs", 2, 2),
        ("model_002 model_004 model_006", 2, 2),
    ],
)
def test_only_the_jobs_regular_tags_are_pruned(tags, gone, gone_if_doubtful, tmp_path):
    path = renamed(tmp_path, *tags.split())
    assert len(e.prune(path)) == 3 - gone
    assert len(e.prune(path, "--include-doubtful")) == 3 - gone_if_doubtful


def test_of_two_tags_of_one_step_the_pointers_is_the_resume_point(tmp_path):
    path = e.copy("zero2", tmp_path)
    shutil.copytree(path / "global_step6", path / "my_copy")
    assert cli("latest", path).stdout.strip() == str(path / "global_step6")


@pytest.mark.parametrize("tags", ["global_step2 global_step4 global_step6", "s2 s4 s6"])
def test_latest_reads_few_model_states(tags, tmp_path, monkeypatch):
    path, read = renamed(tmp_path, *tags.split()), []
    real = record.read
    monkeypatch.setattr(record, "read", lambda s, file: read.append(file.path) or real(s, file))
    assert cli_json("latest", path)["step"] == 6
    assert read and not any("4/" in name.removeprefix(str(path)) for name in read)


def test_what_latest_universal_names_stays(tmp_path):
    path = e.copy("zero2", tmp_path)
    (path / "latest_universal").write_text("global_step2")
    assert not e.scan(path).findings
    e.write_model(path / "global_step6" / MODEL, ds_config={"checkpoint": {"load_universal": True}})
    assert "goes back to global_step2" in e.scan(path).findings[0].message
    assert e.prune(path, "--include-doubtful") == ["global_step2", "global_step6"]


@pytest.mark.parametrize(
    "file",
    [
        "zero/w/fp32.pt",
        "offloaded_tensors/rank0/1.swp",
        "zero_pp_rank_0_mp_rank_00_model_states.pt",
    ],
)
def test_layouts_that_are_not_judged_stay(file, tmp_path):
    path = e.copy("zero2", tmp_path)
    save = path / "global_step2"
    (save / file).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(save / MODEL, save / file)
    before = tree(save)
    assert e.prune(path, "--include-doubtful") == ["global_step2", "global_step6"]
    assert tree(save) == before


def test_state_past_a_limit_is_no_damage(tmp_path, monkeypatch):
    path = e.copy("zero2", tmp_path)
    e.write_model(path / "global_step2" / MODEL, dp_world_size=10**9)
    e.write_model(path / "global_step4" / MODEL, num_experts=[10**9])
    assert not h.problems(e.scan(path))
    h.remove(path, "global_step[24]/*optim_states.pt")
    assert e.prune(path) == ["global_step2", "global_step4", "global_step6"]
    monkeypatch.setattr(torch_files, "PICKLE_LIMIT", 10)
    run = e.scan(e.RUNS / "zero0")
    assert all(c.unjudged for c in run.checkpoints) and not h.problems(run)


def test_under_mics_only_some_ranks_save(tmp_path):
    path = e.copy("zero2", tmp_path)
    config = {"zero_optimization": {"mics_shard_size": 2}}
    e.write_model(path / "global_step6" / MODEL, dp_world_size=16, ds_config=config)
    assert h.latest(e.scan(path, world_size=16)) == 6


def test_a_record_of_any_shape_is_read_without_error():
    rng, loop = random.Random(0), []
    loop.append(loop)
    keys = ["dp_world_size", "mp_world_size", "global_steps", "module", "optimizer", "param_shapes"]
    keys += [
        "num_experts",
        "ds_config",
        "zero_optimization",
        "stage",
        "bf16",
        "enabled",
        "1.w",
        "²",
    ]

    def value(depth):
        if depth and rng.random() < 0.5:
            return {key: value(depth - 1) for key in rng.sample(keys, 7)}
        return rng.choice([None, True, -1, 0, 2, 10**30, "auto", [3, None], [{"1.w": 0}], loop])

    tag = Tag(file.name for file in h.files(e.RUNS / "pipeline/global_step2"))
    for _ in range(300):
        assert tag.needs({0: record.parse(value(3))}).world >= 1


@pytest.mark.parametrize("name", ["experts", "experts-zero0"])
def test_whole_experts_may_be_dealt_among_the_slices(name, tmp_path):
    """The names are those that DeepSpeed writes without `enable_expert_tensor_parallelism`."""
    path = e.copy(name, tmp_path)
    for tag in path.glob("global_step*"):
        for file in tag.glob("*_1_mp_rank_00*"):
            moved = file.name.replace("mp_rank_00", "mp_rank_01")
            file.rename(tag / moved.replace("zero_pp_rank_1", "zero_pp_rank_0"))
        for part in "01":
            state = {"dp_world_size": 1, "mp_world_size": 2, "num_experts": [2]}
            state |= {} if name == "experts" else {"param_shapes": None}
            e.write_model(tag / f"mp_rank_0{part}_model_states.pt", **state)
    assert not h.problems(e.scan(path))
    for file in h.files(path / "global_step4"):
        aside = file.rename(tmp_path / "aside")
        assert h.latest(e.scan(path)) == 2, file.name
        aside.rename(file)


def test_repair_moves_megatrons_tracker_too(tmp_path):
    path = e.copy("zero2", tmp_path)
    tracker = path / "latest_checkpointed_iteration.txt"
    tracker.write_text("6\n")
    h.cut(path / "global_step6" / shard(1))
    assert (repair(path), tracker.read_text()) == ("global_step4", "4")
    cli("undo", path, "--apply", "--stopped")
    assert tracker.read_text() == "6\n"
    (path / "latest").write_text("global_step4")  # by hand
    assert "names step 6" in cli("latest", path).stderr
    assert (repair(path), tracker.read_text()) == ("global_step4", "4")
    tracker.write_text("2")
    assert "global_step2" in e.prune(path, "--include-doubtful")
    assert (repair(path), tracker.read_text()) == ("global_step4", "2")


def test_the_tracker_of_another_run_is_left_alone(tmp_path):
    path = e.copy("zero2", tmp_path)
    (tracker := path / "latest_checkpointed_iteration.txt").write_text("6")
    (path / "iter_0000006").mkdir()
    repair(path, "--to", 4, "--formats", "deepspeed")
    assert tracker.read_text() == "6"


def test_an_actor_keeps_the_steps_that_its_critic_has(tmp_path):
    actor = e.copy("zero3", tmp_path).rename(tmp_path / "_actor")
    critic = e.copy("zero2", tmp_path).rename(tmp_path / "_critic")
    assert not e.scan(actor).findings
    h.remove(critic, "global_step[26]")
    (critic / "latest").write_text("global_step4")
    assert "_critic from global_step4" in cli("latest", actor).stderr
    assert e.prune(actor) == ["global_step4", "global_step6"]


def test_a_file_named_latest_is_no_run(tmp_path):
    shutil.copy(e.RUNS / "zero2/zero_to_fp32.py", tmp_path)
    (tmp_path / "v1").mkdir()
    (tmp_path / "latest").write_text("v1")
    cli("latest", tmp_path, code=3)
