"""State inside a save that is not the trainer's usual: checked where it can be, else kept."""

import shutil

import pytest

from ckptctl.errors import StorageError
from ckptctl.formats.base import Options
from ckptctl.model import Depth
from ckptctl.storage import LocalStorage, Tree
from tests.formats import helpers as h
from tests.support import cli, cli_json, tree

OPTIMIZER = h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt"
PRUNE = ("--keep-last", 1, "--grace", 0, "--apply")


def deepspeed(tmp_path):
    """With a tag whose files are not named as DeepSpeed names them."""
    path = h.copy("hf-2rank", tmp_path)
    for save in h.saves(path):
        state = save / f"global_step{h.step_of(save)}"
        state.mkdir()
        (save / "optimizer.pt").rename(state / "optim_states.pt")
    return path


def test_the_trainers_pick_is_named_with_a_warning_and_nothing_is_deleted(tmp_path):
    path = deepspeed(tmp_path)
    result = cli("latest", path)
    assert result.stdout.strip() == str(path / "checkpoint-40")
    assert result.stderr.count("DeepSpeed") == 1
    before = tree(path)
    cli("prune", path, *PRUNE)
    assert tree(path) == before


@pytest.mark.parametrize("damage", [h.cut, lambda file: h.rewrite(file, b"")])
def test_no_other_unjudged_save_is_named(damage, tmp_path):
    path = deepspeed(tmp_path)
    damage(next(path.glob("checkpoint-40/global_step40/*")))
    assert list(h.problems(h.scan(path))) == [40]
    assert "DeepSpeed" in cli("latest", path, code=4).stderr


def test_a_first_save_that_verl_never_pointed_at_is_no_resume_point(tmp_path):
    save = tmp_path / "run/global_step_10"
    shutil.copytree(h.RUNS / "dcp-2rank/step-10", save / "actor/model/dist_ckpt")
    shutil.copy(h.RUNS / "verl-ppo/global_step_50/data.pt", save)
    cli("latest", save.parent, code=4)
    cli("repair", save.parent, "--stopped", "--apply", code=4)
    assert not (save.parent / h.POINTER).exists()


@pytest.mark.parametrize("state", ["actor/mp_rank_00/model.pt", "step-20/model.pt"])
def test_another_backends_save_is_no_leftover_of_rotation(state, tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    save = path / "global_step_20"
    h.remove(save, "actor", "critic")
    (save / state).parent.mkdir(parents=True)
    shutil.copy(OPTIMIZER, save / state)
    h.date(save, h.START + 1200)
    before = tree(save)
    cli("prune", path, *PRUNE, "--leftovers", "--include-doubtful")
    assert tree(save) == before
    assert not (path / "global_step_30").exists()


@pytest.mark.parametrize("name", ["hf-2rank", "verl-ppo", "dcp-2rank"])
@pytest.mark.parametrize(
    ("file", "damage", "depth"),
    [
        (".metadata", h.Path.unlink, Depth.files),
        ("__1_0.distcp", h.Path.unlink, Depth.index),
        ("__1_0.distcp", h.cut, Depth.index),
        ("__1_0.distcp", h.rot, Depth.data),
    ],
)
def test_a_nested_distributed_checkpoint_is_checked(name, file, damage, depth, tmp_path):
    path = h.copy(name, tmp_path)
    *_, previous, newest = h.saves(path)
    nested = shutil.copytree(h.RUNS / "dcp-2rank/step-10", newest / "ema/state")
    assert cli_json("verify", path)["runs"]  # and the index now holds a clean result
    damage(nested / file)
    assert cli("latest", path, "--check", depth.name).stdout.strip() == str(previous)
    assert f"ema/state/{file}" in cli("audit", path, "--check", depth.name, code=1).stdout
    assert h.scan(path, depth).checkpoints[-1].weights_whole


def test_an_adapter_in_a_subdirectory_is_checked(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    (path / "checkpoint-40/french").mkdir()
    adapter = path / "checkpoint-40/french/adapter_model.safetensors"
    shutil.copy(path / "checkpoint-40/model.safetensors", adapter)
    assert h.latest(h.scan(path)) == 40
    h.cut(adapter)
    assert h.latest(h.scan(path)) == 30


def test_a_save_whose_weights_may_be_under_another_name_stays(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    (path / "checkpoint-20/model.safetensors").rename(path / "checkpoint-20/consolidated.pth")
    cli("prune", path, *PRUNE)
    assert (path / "checkpoint-20/optimizer.pt").exists()
    assert not (path / "checkpoint-30").exists()


@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("hf-1rank", "checkpoint-20/optimizer.pt"),
        ("hf-1rank", "checkpoint-20/model.safetensors"),
        ("verl-ppo", "global_step_20/actor"),
        ("dcp-2rank", "step-20/__1_0.distcp"),
    ],
)
def test_a_save_with_a_link_to_an_absent_disk_is_broken_and_stays(name, link, tmp_path):
    path = h.copy(name, tmp_path)
    h.remove(path, link)
    (path / link).symlink_to(tmp_path / "unmounted/file")
    assert "is a link to something that is not there" in h.problems(h.scan(path))[20]
    save = (path / link).parent
    before = tree(save)
    cli("prune", path, *PRUNE)
    assert tree(save) == before


def test_a_save_that_is_all_links_to_an_absent_disk_is_still_a_save(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    save = path / "checkpoint-20"
    h.remove(save, "*")
    (save / "model.safetensors").symlink_to(tmp_path / "unmounted")
    assert list(h.problems(h.scan(path))) == [20]


@pytest.mark.parametrize(("directory", "code"), [("private", 0), ("critic", None)])
def test_only_the_trainers_own_directories_must_be_readable(directory, code, tmp_path, monkeypatch):
    path = h.copy("verl-ppo", tmp_path)
    closed = path / "global_step_50" / directory
    closed.mkdir(exist_ok=True)
    real = LocalStorage.list

    def refuse(self, path, prefix=""):
        if path == str(closed):
            raise StorageError(f"Cannot list {path}: Permission denied.")
        return real(self, path, prefix)

    monkeypatch.setattr(LocalStorage, "list", refuse)
    result = cli("latest", path, code=code)
    assert (result.exit_code == 0) == (directory == "private")
    assert (result.stdout.strip() == str(closed.parent)) == (directory == "private")


def test_a_failed_request_is_not_a_private_folder(tmp_path):
    class Flaky(LocalStorage):
        remote = True

        def list(self, path, prefix=""):
            if path.endswith("/ema"):
                raise StorageError("timed out")
            return super().list(path, prefix)

    path = h.copy("hf-1rank", tmp_path)
    (path / "checkpoint-40/ema").mkdir()
    with pytest.raises(StorageError):
        h.FORMATS["huggingface"].folder(Tree(Flaky()), f"{path}/checkpoint-40", 40, Options())


def test_a_fault_in_an_unjudged_save_is_not_taken_for_a_deleted_optimizer(tmp_path):
    path = deepspeed(tmp_path)
    h.remove(path, "checkpoint-20/rng_state_0.pth")
    assert list(h.problems(h.scan(path))) == [20]


def test_an_exported_model_stays(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    h.remove(path / "global_step_30", "actor/*.pt")
    weights = path / "global_step_30/actor/huggingface/model.safetensors"
    shutil.copy(h.RUNS / "hf-1rank/checkpoint-10/model.safetensors", weights)
    h.date(weights, h.START + 1800)
    cli("prune", path, *PRUNE, "--include-doubtful")
    assert weights.exists() and not (path / "global_step_40").exists()


def test_a_save_with_both_kinds_of_metadata_stays(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    shutil.copy2(path / "step-20/.metadata", path / "step-20/__0.metadata")
    cli("prune", path, *PRUNE, "--include-doubtful")
    assert [save.name for save in h.saves(path)] == ["step-20", "step-40"]
