"""Who owns a directory, and what it takes to add a trainer."""

import re
import shutil
import subprocess
import sys

import pytest

import ckptctl
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.storage import Tree
from tests.formats import helpers as h
from tests.support import FIXTURES, cli, tree

ARCHIVE = h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt"


class Toy(StepFormat):
    name = "toy"

    def role(self, name):
        return {"net.pt": "weights", "adam.pt": "resume", "DONE": "side"}.get(name)

    def describe(self, folder, tree, options):
        folder.claim(filter(self.role, folder.names), "DONE")
        folder.need_marker("DONE")
        folder.need(["net.pt", "adam.pt"])
        folder.optimizer = "adam.pt" in folder.names


@pytest.fixture
def toy(tmp_path, monkeypatch):
    row = known.Trainer("toy", f"{__name__}:Toy", prefixes=("snap-",), signs=("net.pt",))
    monkeypatch.setattr(known, "TRAINERS", (row, *known.TRAINERS))
    for step in 1, 2, 3, 4, 5:
        save = tmp_path / f"run/snap-{step}"
        save.mkdir(parents=True)
        for name in "net.pt", "adam.pt":
            shutil.copy(ARCHIVE, save / name)
        (save / "DONE").touch()
        h.date(save, h.START + 60 * step)
    yield tmp_path / "run"
    registry.get.cache_clear()


def test_a_new_trainer_is_one_class_and_one_row(toy):
    h.cut(toy / "snap-5/net.pt")
    h.rot(toy / "snap-4/adam.pt")
    (toy / "snap-2/adam.pt").unlink()
    assert cli("latest", toy).stdout.strip() == str(toy / "snap-4")
    assert cli("latest", toy, "--check", "data").stdout.strip() == str(toy / "snap-3")
    assert "weights-only" in cli("ls", toy).stdout
    cli("repair", toy, "--stopped", "--apply")
    cli("prune", toy, "--keep-last", 2, "--grace", 0, "--apply")
    assert sorted(path.name for path in toy.glob("snap-*")) == ["snap-3", "snap-4"]


@pytest.mark.parametrize(
    ("beside", "owner"),
    [(None, ["huggingface"]), ("latest", []), ("checkpoint", []), ("model.index", [])],
)
def test_a_claim_by_name_alone_falls_to_another_trainers_pointer(beside, owner, tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    if beside:
        (tmp_path / beside).touch()
    assert [site.format for site in h.sites(tmp_path)] == owner


@pytest.mark.parametrize(
    ("directory", "owner"), [("logs", ["verl"]), ("iter_0000100", []), ("global_step5", [])]
)
def test_a_pointer_alone_is_verls_unless_anothers_saves_are_there(directory, owner, tmp_path):
    (tmp_path / h.POINTER).write_text("5")
    (tmp_path / directory).mkdir()
    assert [site.format for site in h.sites(tmp_path)] == owner


def test_distributed_checkpoints_beside_a_pointer_are_that_trainers(tmp_path):
    shutil.copytree(h.RUNS / "dcp-2rank/step-10", tmp_path / "iter_0000010")
    assert [site.format for site in h.sites(tmp_path)] == ["dcp"]
    (tmp_path / h.POINTER).write_text("10")
    assert h.sites(tmp_path) == []


@pytest.mark.parametrize("marker", [True, False])
@pytest.mark.parametrize(
    ("name", "mark"), [("dcp-2rank", "common.pt"), ("hf-1rank", "random_states_0.pkl")]
)
def test_a_save_with_another_trainers_mark_is_left_alone(name, mark, marker, tmp_path):
    path = h.copy(name, tmp_path)
    save = h.saves(path)[1]
    shutil.copy2(ARCHIVE, save / mark)
    if not marker:
        h.Path(h.at(h.scan(path), 20).saves[0].files[0].path).unlink()
    h.date(save, h.START + 1200)
    before = tree(save)
    cli("prune", path, "--keep-last", 1, "--grace", 0, "--apply")
    assert tree(save) == before
    assert [h.step_of(save) for save in h.saves(path)] == [20, 40]
    assert marker or 20 not in [checkpoint.step for checkpoint in h.scan(path).checkpoints]


def test_a_claim_by_name_alone_falls_to_one_by_files(toy, monkeypatch):
    row = known.TRAINERS[0]._replace(prefixes=("checkpoint-",), signs=("optimizer.pt",))
    monkeypatch.setattr(known, "TRAINERS", (row, *known.TRAINERS[1:]))
    (toy / "checkpoint-1").mkdir()
    shutil.copy(ARCHIVE, toy / "checkpoint-1")
    claims = registry.detect(Tree(h.STORAGE), str(toy), Options())
    assert [claim.format for claim in claims] == ["toy"]


def test_one_save_of_another_trainers_run_is_not_claimed_either(tmp_path):
    save = shutil.copytree(h.RUNS / "dcp-2rank/step-10", tmp_path / "iter_0000010")
    (tmp_path / h.POINTER).write_text("10")
    assert h.sites(save) == []


def test_latest_on_a_tensorflow_project_imports_no_other_format(tmp_path):
    shutil.copytree(FIXTURES / "tf-runs/electra-4rank", tmp_path / "run_1")
    code = "import sys, ckptctl; [*map(ckptctl.latest, sys.argv[1:])]; print(*sys.modules)"
    paths = tmp_path, tmp_path / "run_1", tmp_path / "run_1/checkpoints"
    loaded = subprocess.check_output([sys.executable, "-c", code, *paths], text=True)
    formats = set(re.findall(r"ckptctl\.formats\.(\w+)", loaded))
    assert formats - {"logs", "weight_files"} == {
        "base",
        "known",
        "naming",
        "registry",
        "tensorflow",
    }


def test_deepspeeds_own_saves_beside_a_trainers_are_not_its_final_model(tmp_path):
    for name in "trainer-zero2", "zero2":
        shutil.copytree(FIXTURES / "deepspeed-runs" / name, tmp_path, dirs_exist_ok=True)
    assert any("/global_step2/" in file.path for file in ckptctl.audit(tmp_path).unread)
