"""State that a job adds to its saves, and saves in a layout that is not the run's."""

import shutil

import pytest

from tests.formats import helpers as h
from tests.support import cli, tree

ARCHIVE = h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt"
WEIGHTS = h.RUNS / "hf-1rank/checkpoint-10/model.safetensors"
NESTED = h.RUNS / "dcp-2rank/step-10"
every_format = pytest.mark.parametrize("name", ["dcp-2rank", "hf-2rank", "verl-ppo"])


def add(save, name, source):
    (save / name).parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, save / name)
    h.date(save / name, h.START + 60 * h.step_of(save))


def with_extra(name, extra, source, tmp_path):
    path = h.copy(name, tmp_path)
    for save in h.saves(path)[-3:]:
        add(save, extra.format(h.step_of(save)), source)
    return path, *h.saves(path)[-3:]


@every_format
@pytest.mark.parametrize("damage", [h.cut, lambda file: h.rewrite(file, b"")])
@pytest.mark.parametrize(
    ("extra", "source"),
    [("ema_{}.pt", ARCHIVE), ("teacher/model.safetensors", WEIGHTS), ("ema.safetensors", WEIGHTS)],
)
def test_state_that_the_job_adds_is_checked(name, extra, source, damage, tmp_path):
    path, _, previous, newest = with_extra(name, extra, source, tmp_path)
    assert cli("latest", path).stderr == ""
    damage(newest / extra.format(h.step_of(newest)))
    assert cli("latest", path).stdout.strip() == str(previous)
    assert h.scan(path).checkpoints[-1].weights_whole


@every_format
def test_a_file_that_one_save_holds_is_said_to_be_unchecked(name, tmp_path):
    path = h.copy(name, tmp_path)
    newest = h.saves(path)[-1]
    (newest / "converted.safetensors").write_text("half")
    result = cli("latest", path)
    assert result.stdout.strip() == str(newest) and "is not checked" in result.stderr


@every_format
@pytest.mark.parametrize(
    ("extra", "source", "gone"),
    [
        ("optim", NESTED, "optim"),
        ("optim", NESTED, "optim/*.distcp"),
        ("my_optim.pt", ARCHIVE, "my_*"),
    ],
)
def test_the_jobs_own_optimizer_is_missed(name, extra, source, gone, tmp_path):
    path, _, previous, newest = with_extra(name, extra, source, tmp_path)
    h.remove(newest, gone)
    cli("prune", path, "--keep-last", 1, "--apply")
    assert cli("latest", path).stdout.strip() == str(previous)


def test_a_resume_does_not_fall_back_to_a_save_without_it(tmp_path):
    path, oldest, previous, newest = with_extra("dcp-2rank", "optim", NESTED, tmp_path)
    h.remove(previous, "optim")
    h.cut(newest / "__0_0.distcp")
    assert cli("latest", path).stdout.strip() == str(oldest)


def test_a_linked_optimizer_is_not_missed(tmp_path):
    path, *_, newest = with_extra("dcp-2rank", "optim", NESTED, tmp_path)
    (newest / "optim").rename(tmp_path / "elsewhere")
    (newest / "optim").symlink_to(tmp_path / "elsewhere")
    assert cli("latest", path).stdout.strip() == str(newest)


def test_a_long_run_misses_it_too(tmp_path):
    path, *_ = with_extra("dcp-2rank", "optim", NESTED, tmp_path)
    for step in range(41, 145):
        shutil.copytree(path / "step-40", path / f"step-{step}")
    h.remove(path, "step-144/optim")
    assert cli("latest", path).stdout.strip() == str(path / "step-143")


@pytest.mark.parametrize("steps", [[50], [50, 60]])
@pytest.mark.parametrize(("extra", "source"), [("model", NESTED), ("last.ckpt", ARCHIVE)])
def test_a_plain_repair_leaves_a_save_in_another_layout(extra, source, steps, tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for step in steps:
        (path / f"checkpoint-{step}").mkdir()
    add(path / "checkpoint-50", extra, source)
    assert "--to 40" in cli("repair", path, "--stopped", "--apply", code=4).stderr
    assert (path / "checkpoint-50" / extra).exists()


@pytest.mark.parametrize(
    "harm",
    [
        lambda save: h.remove(save, "*/model_*", "*/optim_*"),
        lambda save: h.remove(save, "*.pt", "*/*.pt"),
        lambda save: h.cut(save / "actor/model_world_size_2_rank_0.pt"),
    ],
)
def test_verls_export_stays_when_its_shards_do_not(harm, tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    add(path / "global_step_30", "actor/huggingface/model.safetensors", WEIGHTS)
    harm(path / "global_step_30")
    cli("prune", path, "--keep-last", 10, "--apply")
    assert (path / "global_step_30/actor/huggingface/model.safetensors").exists()


def test_verls_export_is_checked(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    add(path / "global_step_50", "actor/lora_adapter/adapter_model.safetensors", WEIGHTS)
    h.cut(path / "global_step_50/actor/lora_adapter/adapter_model.safetensors")
    assert list(h.problems(h.scan(path))) == [50]


def test_a_directory_with_only_common_names_may_be_the_users(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    add(path / "checkpoint-5", "config.json", WEIGHTS.with_name("config.json"))
    cli("prune", path, "--keep-last", 1, "--apply")
    assert (path / "checkpoint-5/config.json").exists()


@pytest.mark.parametrize("command", [["latest"], ["repair", "--stopped", "--apply"]])
@pytest.mark.parametrize(
    ("name", "link"),
    [("hf-1rank", "checkpoint-40/model.safetensors"), ("verl-ppo", "global_step_50/critic")],
)
def test_an_absent_disk_does_not_roll_the_job_back(name, link, command, tmp_path):
    path = h.copy(name, tmp_path)
    h.remove(path, link)
    (path / link).symlink_to(tmp_path / "unmounted")
    before = tree(path)
    assert "Check the mount" in cli(*command, path, code=5).stderr
    assert tree(path) == before
