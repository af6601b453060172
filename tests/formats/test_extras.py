"""State that a job adds to its saves, and saves in a layout that is not the run's."""

import errno
import os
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
    for save in h.saves(path)[1 if name == "verl-ppo" else 0 :]:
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


@pytest.mark.parametrize(
    ("saves", "later", "resume"), [(4, True, 30), (2, False, 30), (2, True, 40), (1, False, 40)]
)
def test_which_files_are_taken_for_the_jobs_own(saves, later, resume, tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for save in h.saves(path)[-saves:]:
        add(save, "ema.pt", ARCHIVE)
        if later:
            h.date(save / "ema.pt", h.START + 86400)
    h.cut(path / "checkpoint-40/ema.pt")
    assert h.latest(h.scan(path)) == resume


def test_the_only_optimizer_is_missed_whenever_it_was_written(tmp_path):
    for step in 10, 20, 30:
        shutil.copytree(h.RUNS / "dcp-empty-shard/step-20", save := tmp_path / f"run/step-{step}")
        h.date(save, h.START + 60 * step)
        if step != 30:
            add(save, "optim", NESTED)
            h.date(save / "optim", h.START + 86400)
    run = h.scan(tmp_path / "run")
    assert h.latest(run) == 20
    assert [step for step, why in h.holds(run).items() if "step-30 lacks" in why] == [10, 20]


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
    ],
)
def test_the_jobs_own_optimizer_is_missed(name, extra, source, gone, tmp_path):
    path, _, previous, newest = with_extra(name, extra, source, tmp_path)
    h.remove(newest, gone)
    cli("prune", path, "--keep-last", 1, "--apply")
    assert cli("latest", path).stdout.strip() == str(previous)


def test_a_resume_does_not_fall_back_to_a_save_without_it(tmp_path):
    for step in 10, 20, 30:
        shutil.copytree(h.RUNS / "dcp-empty-shard/step-20", tmp_path / f"run/step-{step}")
        if step != 20:
            add(tmp_path / f"run/step-{step}", "optim", NESTED)
    h.cut(tmp_path / "run/step-30/__0_0.distcp")
    assert h.latest(h.scan(tmp_path / "run")) == 10
    h.remove(tmp_path / "run", "step-30")
    assert h.latest(h.scan(tmp_path / "run")) == 10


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


def test_verls_export_changes_no_resume_point(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    save = path / "global_step_50"
    add(save, "actor/lora_adapter/adapter_model.safetensors", WEIGHTS)
    h.cut(save / "actor/lora_adapter/adapter_model.safetensors")
    result = cli("latest", path)
    assert result.stdout.strip() == str(save) and "Exported weights are not" in result.stderr
    h.cut(save / "actor/model_world_size_2_rank_0.pt")
    assert not h.scan(path).checkpoints[-1].weights_whole


@pytest.mark.parametrize(
    ("name", "extra", "source"),
    [
        ("verl-ppo", "actor_backup", h.RUNS / "verl-ppo/global_step_30/actor"),
        ("hf-1rank", "model_optimized.pt", ARCHIVE),
        ("hf-1rank", "optimizer_backup.pt", ARCHIVE),
        ("dcp-2rank", "resharded", NESTED),
    ],
)
@pytest.mark.parametrize("count", [2, 9])
def test_what_was_added_afterwards_is_not_missed(name, extra, source, count, tmp_path):
    path = h.copy(name, tmp_path)
    *older, newest = h.saves(path)
    for save in older[-count:]:
        add(save, extra, source)
        h.date(save / extra, h.START + 86400)
    result = cli("latest", path)
    assert (result.stdout.strip(), result.stderr) == (str(newest), "")


def test_a_backup_in_every_older_save_only_warns_in_a_copy_without_times(tmp_path):
    path, *_, newest = with_extra("hf-2rank", "optimizer_backup.pt", ARCHIVE, tmp_path)
    h.remove(newest, "optimizer_backup.pt")
    result = cli("latest", path)
    assert result.stdout.strip() == str(newest) and "no optimizer_backup.pt" in result.stderr


def test_one_witness_is_enough_to_warn_and_to_keep_it(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    add(path / "step-30", "optim", NESTED)
    cli("prune", path, "--keep-last", 1, "--apply")
    assert "step-40 has no optim/" in cli("latest", path).stderr


def test_a_conversion_that_is_under_way_changes_nothing(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for save in h.saves(path)[-2:]:
        (save / "merged.safetensors").write_bytes(WEIGHTS.read_bytes()[:3000])
    for save in h.saves(path):
        add(save, "eval/.metadata", WEIGHTS.with_name("generation_config.json"))
        (save / "errors.pkl").touch()
    assert h.latest(h.scan(path)) == 40


@pytest.mark.parametrize("damage", [h.cut, h.rot, lambda file: h.rewrite(file, b"")])
def test_a_plain_repair_leaves_a_save_that_the_trainer_can_load(damage, tmp_path):
    path, *_, newest = with_extra("hf-2rank", "ema.pt", ARCHIVE, tmp_path)
    damage(newest / "ema.pt")
    assert "--to 30" in cli("repair", path, "--stopped", "--check", "data", code=4).stderr


def test_a_private_file_in_a_save_stops_nothing(tmp_path, monkeypatch):
    path, *_, newest = with_extra("hf-2rank", "ema.pt", ARCHIVE, tmp_path)
    real = os.open

    def refuse(name, *args, **options):
        if str(name).endswith("ema.pt"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(name, *args, **options)

    monkeypatch.setattr(os, "open", refuse)
    assert cli("latest", path).stdout.strip() == str(newest)


def test_a_crash_after_a_callback_wrote_is_repaired(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    add(path / "checkpoint-50", "samples/a.png", WEIGHTS.with_name("config.json"))
    cli("repair", path, "--stopped", "--apply")
    assert not (path / "checkpoint-50").exists()


@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("hf-1rank", "checkpoint-40/pytorch_model.bin"),
        ("verl-ppo", "global_step_50/actor/lora_adapter"),
    ],
)
def test_a_dangling_link_that_no_resume_reads_stops_nothing(name, link, tmp_path):
    path = h.copy(name, tmp_path)
    (path / link).symlink_to(tmp_path / "unmounted")
    assert cli("latest", path).stdout.strip() == str(h.saves(path)[-1])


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
