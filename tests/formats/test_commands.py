"""The commands on these formats, as a user runs them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats import helpers as h
from tests.support import cli, cli_json, copy_run, tree

every_format = pytest.mark.parametrize("name", ["dcp-2rank", "hf-2rank", "verl-ppo"])


def findings(path, code=0):
    [run] = cli_json("audit", path, code=code)["runs"]
    return sorted(f["code"] for f in run["findings"] if f["severity"] != "info")


def steps(path):
    return [h.step_of(save) for save in h.saves(path)]


@pytest.mark.parametrize("name", h.NAMES)
@pytest.mark.parametrize("damage", [Path.unlink, h.cut])
def test_latest_falls_back_and_says_why(name, damage, tmp_path):
    path = h.copy(name, tmp_path)
    *_, previous, newest = h.saves(path)
    assert cli("latest", path).stdout.strip() == str(newest)
    for file in h.needed(newest):
        data = file.read_bytes()
        damage(file)
        result = cli("latest", path)
        assert result.stdout.strip() == str(previous), file
        assert file.name in result.stderr
        file.write_bytes(data)


def test_a_mixed_folder(tmp_path):
    for name in h.NAMES:
        h.copy(name, tmp_path)
    copy_run("multi-shard", tmp_path)
    runs = cli_json("verify", tmp_path)["runs"]
    assert len(runs) == len(h.NAMES) + 1
    assert {run["format"] for run in runs} == {"dcp", "huggingface", "tensorflow", "verl"}
    cli("prune", tmp_path, "--keep-last", 1, "--apply", "--stopped")
    after = cli_json("verify", tmp_path)["runs"]
    assert [run["latest"] for run in after] == [run["latest"] for run in runs]
    assert [steps(tmp_path / name) for name in ("dcp-2rank", "hf-best", "verl-ppo")] == [
        [40],
        [20, 40],
        [10, 50],
    ]


@every_format
def test_repair_and_undo(name, tmp_path):
    path = h.copy(name, tmp_path)
    *_, previous, newest = h.saves(path)
    h.cut(h.needed(newest)[1])
    (newest / "notes.txt").write_text("mine")
    h.date(newest, h.START + 60 * h.step_of(newest))
    before = tree(path)
    assert findings(path, code=1) == ["broken-save", "unsafe-resume"]
    cli("repair", path, "--apply")
    assert h.scan(path).series[0].pointer == str(previous)
    assert "unsafe-resume" not in findings(path, code=None)
    assert "ckptctl repair" not in cli("audit", path, "--all", code=None).stdout
    cli("undo", path, "--apply")
    assert tree(path) == before


@every_format
def test_repair_to_an_earlier_step(name, tmp_path):
    path = h.copy(name, tmp_path)
    cli("repair", path, "--to", 20, "--apply")
    assert h.scan(path).series[0].pointer == cli("latest", path).stdout.strip()
    assert cli_json("latest", path)["step"] == 20


@every_format
def test_prune_leaves_the_users_files_and_no_damage(name, tmp_path):
    path = h.copy(name, tmp_path)
    *_, doomed, _, _ = h.saves(path)
    (doomed / "notes.txt").write_text("mine")
    result = cli("prune", path, "--keep-last", 1, "--keep-step", 40, "--apply")
    assert list(doomed.iterdir()) == [doomed / "notes.txt"]
    assert "notes.txt" in result.output
    assert findings(path) == []
    before = tree(path)
    cli("prune", path, "--keep-last", 1, "--keep-step", 40, "--apply")
    assert tree(path) == before


@every_format
def test_prune_keeps_both_branches_of_a_suspected_rollback(name, tmp_path):
    path = h.copy(name, tmp_path)
    late = h.saves(path)[-3]
    h.date(late, h.START + 86400)
    assert "rollback" in findings(path) and "rollback" in cli("latest", path).stderr
    [plan] = cli_json("prune", path, "--keep-last", 1)["runs"]
    assert [kept["step"] for kept in plan["keep"]] == steps(path)[-3:]


def test_prune_follows_no_link(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    (path / "best").symlink_to("checkpoint-20")
    outside = shutil.copytree(path / "checkpoint-10", tmp_path / "outside")
    (path / "checkpoint-10" / "copy").symlink_to(outside)
    before = tree(outside)
    cli("prune", path, "--keep-last", 1, "--apply")
    assert tree(outside) == before and (path / "best" / "optimizer.pt").exists()
    assert not (path / "checkpoint-30").exists()


def test_keep_best_reads_the_trainers_own_metrics(tmp_path):
    path = h.copy("hf-best", tmp_path)
    cli("prune", path, "--keep-best", 2, "--by", "eval_score:max", "--apply")
    assert steps(path) == [20, 30, 40]


def test_empty_directories_are_no_fresh_start_and_cost_no_good_save(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for step in 50, 60:
        (path / f"checkpoint-{step}").mkdir()
    cli("prune", path, "--keep-last", 2, "--apply")
    assert steps(path) == [30, 40, 50, 60]
    h.remove(path, "checkpoint-[34]0")
    cli("latest", path, code=4)


def test_verl_needs_its_pointer_before_a_prune(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    (path / h.POINTER).write_text("")
    cli("prune", path, "--keep-last", 1, "--apply", code=5)
    cli("repair", path, "--apply")
    cli("prune", path, "--keep-last", 1, "--leftovers", "--apply")
    assert steps(path) == [50] and (path / h.POINTER).read_text() == "50"


def test_steps_that_verl_rotated_are_no_gap(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    for step in 60, 70, 80:
        save = shutil.copytree(path / "global_step_50", path / f"global_step_{step}")
        h.date(save, h.START + 60 * step)
    (path / h.POINTER).write_text("80")
    h.remove(path, "global_step_50/*r*")
    assert findings(path) == []


def test_one_save_can_be_verified_but_not_pruned(tmp_path):
    save = h.copy("hf-2rank", tmp_path) / "checkpoint-20"
    assert "safetensors" in cli("verify", save).output
    cli("prune", save, "--keep-last", 1, code=2)


def test_no_trainer_is_imported():
    code = (
        "import sys; from ckptctl.cli import main\n"
        "try: main(['verify', sys.argv[1]])\n"
        "finally: print('loaded:', *{'torch', 'transformers', 'safetensors'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, h.RUNS], text=True)
    assert output.splitlines()[-1] == "loaded:"
