"""What an Accelerate save needs, and which of its files are whose."""

import shutil
from pathlib import Path

import pytest

import ckptctl
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.storage import Tree
from tests.formats import accelerate_runs as a
from tests.formats import helpers as h
from tests.support import cli, cli_json, tree

every_run = pytest.mark.parametrize("name", a.ORDER)
WEIGHTS = a.RUNS / "auto/checkpoints/checkpoint_0/model.safetensors"


def saves_of(path):
    listings = Tree(h.STORAGE)
    [site] = registry.detect(listings, str(path), Options())
    run = registry.get(site.format).load(listings, site, Options(), {})
    return [checkpoint.saves[0] for checkpoint in run.checkpoints]


def add(save, *names, source=WEIGHTS):
    for name in names:
        (save / name).parent.mkdir(exist_ok=True)
        (save / name).write_bytes(b"{}" if name.endswith(".json") else source.read_bytes())
        h.date(save / name, (save / "random_states_0.pkl").stat().st_mtime)


@pytest.mark.parametrize("name", ["auto", "steps", "diffusers"])
def test_what_accelerate_wrote_is_whole_and_has_its_roles(name):
    assert a.statuses(a.RUNS / name, "--check", "data") == ["consistent"] * 4
    save = saves_of(a.RUNS / name)[-1]
    assert sorted(Path(file.path) for file in save.files) == h.files(Path(save.path))
    for file, role in zip(save.files, save.roles, strict=True):
        leaf = Path(file.path).name
        assert role == ("weights" if "model" in leaf else "side" if "json" in leaf else "resume")


@every_run
@pytest.mark.parametrize("damage", [Path.unlink, h.cut, lambda path: h.rewrite(path, b"")])
def test_each_file_of_the_newest_save_is_needed(name, damage, tmp_path):
    run, (*_, previous, newest) = a.copy(name, tmp_path)
    for file in (f for f in h.files(newest) if f.name != "latest" and f.suffix != ".py"):
        data, when = file.read_bytes(), file.stat().st_mtime
        damage(file)
        latest = ckptctl.latest(run)
        assert latest.path == str(previous), file
        [skipped] = latest.skipped
        assert str(file.relative_to(newest)) in skipped.reason
        file.write_bytes(data)
        h.date(file, when)


@pytest.mark.parametrize("file", ["random_states_0.pkl", "custom_checkpoint_0.pkl", "scaler.pt"])
def test_only_data_sees_a_changed_byte(file, tmp_path):
    run, saves = a.copy("steps", tmp_path)
    h.rot(saves[-1] / file)
    assert a.latest(run) == saves[-1]
    assert a.latest(run, "--check", "data") == saves[-2]


@pytest.mark.parametrize(
    "gone", ["optimizer.bin", "scheduler.bin", "pytorch_model.bin", "optimizer*", "*model*"]
)
def test_a_lone_save_shows_what_it_lacks_by_what_it_has(gone, tmp_path):
    save = shutil.copytree(a.RUNS / "steps/step_40", tmp_path / "final")
    cli("verify", save)
    h.remove(save, gone)
    cli("audit", save, code=1)


@pytest.mark.parametrize("name", ["auto", "steps", "diffusers", "deepspeed"])
def test_no_stage_of_a_deletion_looks_whole_or_disturbs_another_save(name, tmp_path):
    run, _ = a.copy(name, tmp_path)
    for file in saves_of(run)[1].files:
        Path(file.path).unlink()
        saves = saves_of(run)
        assert [save.whole for save in saves] == [True, False, True, True]
        assert not any(save.hold for save in saves if save.whole)
        assert not saves[1].user_files


@pytest.mark.parametrize("gone", [["optimizer.bin"], ["optimizer.bin", "sched*", "random*"]])
def test_an_older_save_without_its_optimizer_is_weights_only(gone, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    h.remove(saves[1], *gone)
    assert a.statuses(run) == ["consistent", "weights-only", "consistent", "consistent"]


@pytest.mark.parametrize(
    ("name", "gone"),
    [("steps", ["pytorch_model_1.bin", "[ocrs]*"]), ("diffusers", ["unet", "[ors]*"])],
)
def test_a_save_killed_between_two_models_has_no_whole_weights(name, gone, tmp_path):
    run, saves = a.copy(name, tmp_path)
    h.remove(saves[-1], *gone)
    assert not saves_of(run)[-1].weights_whole
    cli("repair", run, *a.APPLY)
    assert a.left(saves) == saves[:-1]


@pytest.mark.parametrize("file", ["random_states_0.pkl", "random_states_1.pkl"])
@pytest.mark.parametrize("damage", [Path.unlink, h.cut])
def test_a_save_that_accelerate_would_load_moves_only_when_asked(file, damage, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    damage(saves[-1] / file)
    assert "--to 2" in cli("repair", run, *a.APPLY, code=4).stderr
    if damage is h.cut or file.endswith("1.pkl"):
        h.rewrite(saves[-1] / "scheduler.bin", b"")
    else:  # as a kill leaves it
        h.remove(saves[-1], "scheduler.bin")
    cli("repair", run, *a.APPLY)
    assert a.loaded(run) == saves[-2]


def test_world_size(tmp_path):
    run, saves = a.copy("auto", tmp_path)
    assert "RNG state for 2 ranks, not 3" in cli("latest", run, "--world-size", 3, code=4).stderr
    h.remove(saves[-1], "random_states_1.pkl")
    assert a.latest(run, "--world-size", 1) == saves[-1]
    assert a.latest(run, "--world-size", 2) == saves[-2]
    main_process_only = a.RUNS / "diffusers"
    assert a.latest(main_process_only, "--world-size", 8, "--rank", 7).name == "checkpoint-40"


@pytest.mark.parametrize(
    ("name", "theirs", "which"),
    [
        ("auto", ["unet/diffusion_pytorch_model.safetensors", "unet/config.json"], slice(None)),
        ("auto", ["adapter_model.safetensors"], slice(1, 3)),
        ("diffusers", ["vae/diffusion_pytorch_model.safetensors"], slice(2, 3)),
        ("diffusers", ["merged/diffusion_pytorch_model.safetensors"], slice(None)),
    ],
)
def test_a_model_that_the_user_added_stays_and_is_missed_nowhere(name, theirs, which, tmp_path):
    run, saves = a.copy(name, tmp_path)
    for save in saves[which]:
        add(save, *theirs)
    assert a.statuses(run) == ["consistent"] * 4
    for _ in range(2):  # the second time, it is all that is left of its save
        cli("prune", run, *a.PRUNE, "--include-doubtful")
        assert a.statuses(run) == ["consistent"]
    assert h.files(saves[2]) == sorted(saves[2] / file for file in theirs)


def test_a_killed_prune_does_not_make_the_users_model_the_jobs(tmp_path):
    run, saves = a.copy("auto", tmp_path)
    add(saves[1], "unet/diffusion_pytorch_model.safetensors")
    h.remove(saves[1], "random_states_0.pkl", "model.safetensors")
    cli("prune", run, *a.PRUNE, "--include-doubtful")
    assert h.files(saves[1]) == [saves[1] / "unet/diffusion_pytorch_model.safetensors"]


@pytest.mark.parametrize(
    ("name", "file"), [("steps", "model.safetensors"), ("diffusers", "model_index.json")]
)
def test_a_save_that_may_hold_a_conversion_stays_on_a_guess(name, file, tmp_path):
    run, saves = a.copy(name, tmp_path)
    add(saves[1], file)
    cli("prune", run, *a.PRUNE)
    assert a.statuses(run) == ["consistent"] * 2


def test_a_lora_and_sharded_weights_from_hooks(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    shards = [f"transformer/diffusion_pytorch_model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    index = "transformer/diffusion_pytorch_model.safetensors.index.json"
    for save in saves:
        h.remove(save, "unet*")
        add(save, "pytorch_lora_weights.safetensors", "transformer/config.json", *shards)
        (save / index).write_text('{"weight_map": {"weight": "any"}}')
        h.date(save, h.START)
    for file in "pytorch_lora_weights.safetensors", shards[1], index:
        (saves[-1] / file).rename(tmp_path / "away")
        assert a.latest(run) == saves[-2]
        (tmp_path / "away").rename(saves[-1] / file)
    cli("prune", run, *a.PRUNE)
    assert a.left(saves) == saves[-1:]


def test_fsdp_directories_are_checked_and_pruned(tmp_path):
    run, saves = a.copy("auto", tmp_path)
    for save in saves:
        h.remove(save, "model.safetensors", "optimizer.bin")
        for directory in "pytorch_model_fsdp_0", "optimizer_0":
            shutil.copytree(h.RUNS / "dcp-2rank/step-10", save / directory)
        h.date(save, h.START)
    for gone in "optimizer_0", "optimizer_0/__1_0.distcp", "pytorch_model_fsdp_0/.metadata":
        (saves[-1] / gone).rename(tmp_path / "away")
        assert a.latest(run) == saves[-2]
        (tmp_path / "away").rename(saves[-1] / gone)
    roles = zip(saves_of(run)[0].files, saves_of(run)[0].roles, strict=True)
    assert all((role == "weights") == ("fsdp" in Path(f.path).parent.name) for f, role in roles)
    cli("prune", run, *a.PRUNE)
    assert a.left(saves) == saves[-1:]


@pytest.mark.parametrize(
    ("state", "what"),
    [
        ("pytorch_model_fsdp_0_rank0.bin", "per-rank state"),
        ("my_net.pt", "names of the job's own"),
    ],
)
def test_other_backends_are_unjudged(state, what, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    for save in saves:
        add(save, state, source=save / "optimizer.bin")
        h.remove(save, "model.safetensors", "optimizer.bin")
    assert what in cli("latest", run).stderr
    before = tree(run)
    cli("prune", run, *a.PRUNE, "--include-doubtful")
    assert tree(run) == before
    h.cut(saves[-1] / state)
    cli("latest", run, code=4)


def test_a_run_has_one_spelling_and_the_others_are_unread(tmp_path):
    run, saves = a.copy("steps", tmp_path)
    h.date(shutil.copytree(saves[-1], run / "epoch_1"), h.START + 86400)
    (run / "checkpoint-5").mkdir()
    (run / "checkpoint-5/notes.txt").write_text("mine")
    result = cli("latest", run)
    assert result.stdout.strip() == str(saves[-1]) and "epoch_1" in result.stderr
    cli("prune", run, *a.PRUNE)
    assert h.files(run / "epoch_1")
    h.remove(run, "step_*")
    assert a.latest(run) == run / "epoch_1"


def test_saves_with_the_trainers_files_stay_a_huggingface_run(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    shutil.copy(h.RUNS / "hf-1rank/checkpoint-10/trainer_state.json", saves[0])
    assert [found["format"] for found in cli_json("ls", run)["runs"]] == ["huggingface"]


def test_a_pin_from_when_it_was_a_huggingface_run_holds(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    shutil.copytree(h.RUNS / "hf-1rank/checkpoint-10", run / "checkpoint-5")
    shutil.copy(h.RUNS / "hf-1rank/checkpoint-10/trainer_state.json", saves[1])
    cli("pin", run, 20)
    h.remove(run, "checkpoint-5", "*/trainer_state.json")
    cli("prune", run, *a.PRUNE)
    assert a.left(saves) == [saves[1], saves[3]]


@pytest.mark.parametrize(("number", "code"), [(0, 3), (7, 4)])
def test_only_a_killed_first_save_allows_a_fresh_start(number, code, tmp_path):
    save = tmp_path / f"checkpoints/checkpoint_{number}"
    save.mkdir(parents=True)
    cli("latest", tmp_path, code=4)
    cli("repair", tmp_path, "--allow-fresh-start", *a.APPLY, code=code)
    assert save.exists() == (code == 4)


def test_of_two_saves_only_its_time_shows_that_a_model_was_added(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    h.remove(run, "checkpoint-[12]0", "checkpoint-40/unet_ema")
    assert a.latest(run) == saves[2]
    h.date(saves[2] / "unet_ema", h.START + 86400)
    assert a.latest(run) == saves[3]


def test_a_model_added_to_several_saves_shows_by_its_time(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    for save in saves[1:3]:
        add(save, "vae/diffusion_pytorch_model.safetensors")
        h.date(save / "vae", h.START + 86400)
    cli("prune", run, *a.PRUNE)
    assert a.latest(run) == saves[3] and h.files(saves[1]) == h.files(saves[1] / "vae") != []


@pytest.mark.parametrize(("which", "later"), [(slice(2, 3), 0), (slice(2, 4), 86400)])
def test_a_prune_does_not_make_an_added_model_the_jobs(which, later, tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    for save in saves[which]:
        add(save, "vae/diffusion_pytorch_model.safetensors")
        if later:
            h.date(save / "vae", h.START + later)
    cli("prune", run, "--keep-last", 2, *a.APPLY)
    assert a.latest(run) == saves[3]
    for _ in range(2):
        cli("prune", run, *a.PRUNE)
    assert (
        a.statuses(run) == ["consistent"] and h.files(saves[2]) == h.files(saves[2] / "vae") != []
    )


def test_under_zero_3_the_optimizers_files_are_the_weights_and_a_conversion_is_yours(tmp_path):
    run, saves = a.copy("deepspeed", tmp_path)
    add(saves[0], "model.safetensors")
    roles = zip(saves_of(run)[0].files, saves_of(run)[0].roles, strict=True)
    assert {role for file, role in roles if "optim_states" in file.path} == {"mixed"}
    h.remove(saves[1], "pytorch_model/*optim_states.pt")
    assert not saves_of(run)[1].weights_whole
    h.remove(saves[2], "*/*pp_rank_1_*")
    cli("audit", shutil.copytree(saves[2], tmp_path / "lone"), code=1)
    cli("prune", run, *a.PRUNE)
    assert a.left(saves) == [saves[0], saves[3]]
    assert h.files(saves[0]) == [saves[0] / "model.safetensors"]


def test_a_model_that_an_earlier_prune_left_stays_though_the_last_save_has_one_too(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    for save in saves[1], saves[3]:
        add(save, "vae/diffusion_pytorch_model.safetensors")
        h.date(save / "vae", h.START + 86400)
    for _ in range(2):
        cli("prune", run, *a.PRUNE)
    assert a.left(saves) == [saves[1], saves[3]]


def test_the_trainers_arguments_alone_do_not_make_a_huggingface_run(tmp_path):
    run, saves = a.copy("diffusers", tmp_path)
    for save in saves:
        shutil.copy2(h.RUNS / "hf-1rank/checkpoint-10/training_args.bin", save)
    h.remove(saves[-1], "[ors]*")
    assert a.latest(run) == saves[-2]


def test_a_universal_checkpoint_of_deepspeed_is_unjudged(tmp_path):
    run, saves = a.copy("deepspeed", tmp_path)
    (saves[1] / "pytorch_model/zero").mkdir()
    assert a.statuses(run)[1] == "unjudged"
