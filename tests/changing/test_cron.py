"""What runs unattended says what it did not do, and empties only the trash that is old enough."""

import json
import os
import re
import shutil

import pytest

from ckptctl.session import Session
from ckptctl.storage.local import LocalStorage
from tests.jobs import START, steps_on_disk, write_series
from tests.support import FIXTURES, ROOT, cli, cli_json, tree

APPLY = ("--apply", "--stopped")
DAY = 86400
NOW = START + 100 * DAY


def trainer_run(path):
    shutil.copytree(FIXTURES / "torch-runs/hf-1rank", path)
    for number, save in enumerate(sorted(path.iterdir())):
        for file in save.rglob("*"):
            os.utime(file, (START + 600 * number,) * 2)
    return path


@pytest.mark.parametrize(
    "rule", ["keep-hourly 1", "keep-daily 1", "keep-weekly 1", "keep-within 1m"]
)
def test_a_time_rule_that_can_judge_nothing_says_so(tmp_path, rule):
    for name in "ab":
        trainer_run(tmp_path / name)
    write_series(tmp_path / "timed", [1, 2])
    args = ["prune", tmp_path, *f"--{rule}".split(), *APPLY]
    (note,) = cli(*args, "--json").stderr.splitlines()
    assert rule in note and "--file-times" in note
    assert f"{tmp_path}/a, {tmp_path}/b" in note and f"{tmp_path}/timed" not in note
    assert len([*(tmp_path / "a").glob("checkpoint-*")]) == 4
    assert not cli(*args, "--file-times").stderr
    assert [save.name for save in (tmp_path / "a").glob("checkpoint-*")] == ["checkpoint-40"]


def test_the_guides_policy_prunes_a_trainer_run(tmp_path):
    run = trainer_run(tmp_path / "runs/a")
    guide = (ROOT / "docs/retention.md").read_text()
    (tmp_path / "p.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    cli("prune", run.parent, "--policy", tmp_path / "p.toml", *APPLY)
    assert sorted(save.name[-2:] for save in run.glob("checkpoint-*")) == ["20", "30", "40"]


@pytest.fixture
def folder(tmp_path):
    """`bad[1]` has no usable checkpoint."""
    for name in "bad[1]", "good":
        write_series(tmp_path / "runs" / name, [1, 2])
    for file in (tmp_path / "runs/bad[1]").glob("*.data-*"):
        file.write_bytes(b"")
    return tmp_path / "runs"


def test_a_refused_run_is_called_refused_and_the_advice_leaves_it_out(folder):
    result = cli("prune", folder, "--keep-last", 1, *APPLY, code=6)
    assert f"Refused {folder}/bad[1]" in result.stderr and "1 run refused" in result.stdout
    assert "did not finish" not in result.output
    (failure,) = cli_json("prune", folder, "--keep-last", 1, *APPLY, code=4)["failures"]
    assert failure["refused"]
    pattern = re.search(r"--exclude '(.*)'", result.stderr)[1]
    assert not cli("prune", folder, "--keep-last", 1, *APPLY, "--exclude", pattern).stderr


@pytest.mark.parametrize("paths", [["."], ["bad[1]", "good"]])
def test_the_policy_can_exclude_a_refused_run(folder, tmp_path, paths):
    (tmp_path / "p.toml").write_text('keep-last = 1\nexclude = ["bad*"]')
    before = tree(folder / "bad[1]")
    result = cli("prune", *(folder / p for p in paths), "--policy", tmp_path / "p.toml", *APPLY)
    assert (result.stderr, steps_on_disk(folder / "good")) == ("", [2])
    assert tree(folder / "bad[1]") == before


def test_a_run_that_was_half_pruned_is_not_called_refused(folder, monkeypatch):
    real = LocalStorage.delete

    def delete(self, root, files):
        stuck = {file.path: "Busy" for file in files if ".data-" in file.path}
        return stuck | real(self, root, [file for file in files if file.path not in stuck])

    monkeypatch.setattr(LocalStorage, "delete", delete)
    args = ["prune", folder, "--keep-last", 1, *APPLY]
    result = cli(*args, code=6)
    assert "1 run refused. 1 run did not finish." in result.stdout
    assert f"Refused {folder}/good" not in result.stderr
    assert [failure["refused"] for failure in cli_json(*args, code=6)["failures"]] == [True, False]


@pytest.fixture
def trash_at(monkeypatch):
    def trash(run, keep, days_ago):
        monkeypatch.setattr(Session, "now", staticmethod(lambda: NOW - days_ago * DAY))
        cli("prune", run, "--keep-last", keep, "--trash", *APPLY)
        monkeypatch.setattr(Session, "now", staticmethod(lambda: NOW))

    return trash


def in_trash(run):
    return sorted(int(p.stem[5:]) for p in run.glob(".ckptctl/trash/*/ckpt-*.index"))


def test_older_than_goes_by_the_change_and_leaves_the_rest_to_undo(tmp_path, trash_at):
    run = write_series(tmp_path, [1, 2, 3, 4])  # every file is months old
    trash_at(run, 3, days_ago=8)
    trash_at(run, 1, days_ago=6)
    args = ["empty-trash", run, "--older-than", "7d"]
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    preview = cli_json(*args, "--dry-run")
    assert "00000001-trash" in cli(*args, "--dry-run").stdout
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    result = cli(*args, "--json")
    assert json.loads(result.stdout) == {**preview, "applied": True} and not result.stderr
    assert [(one["id"], one["steps"]) for one in preview["changes"]] == [("00000001-trash", [1])]
    assert in_trash(run) == [2, 3]
    cli("undo", run, *APPLY)
    assert steps_on_disk(run) == [2, 3, 4]


def test_older_than_keeps_what_is_of_unknown_age_or_from_the_future(tmp_path, trash_at):
    run = write_series(tmp_path, [1, 2, 3])
    trash_at(run, 2, days_ago=30)
    trash_at(run, 1, days_ago=-30)
    (run / ".ckptctl/changes/00000001-trash.json").unlink()
    assert "no record says how old" in cli("empty-trash", run, "--older-than", "7d").stderr
    assert in_trash(run) == [1, 2]


def test_older_than_counts_from_the_last_start_of_a_killed_prune(tmp_path, trash_at):
    run = write_series(tmp_path, [1, 2, 3])
    trash_at(run, 2, days_ago=30)
    record = run / ".ckptctl/changes/00000001-trash.json"
    record.write_text(record.read_text().replace('"finished"', '"started"'))
    trash_at(run, 1, days_ago=1)
    cli("empty-trash", run, "--older-than", "7d")
    assert in_trash(run) == [1, 2]


@pytest.mark.parametrize("age", ["", "7", "0d", "1M"])
def test_a_bad_age_empties_nothing(tmp_path, trash_at, age):
    run = write_series(tmp_path, [1, 2])
    trash_at(run, 1, days_ago=90)
    assert "--older-than" in cli("empty-trash", run, "--older-than", age, code=2).stderr
    assert in_trash(run) == [1]


def test_a_folder_is_told_once_how_to_free_its_trash(tmp_path):
    for name in "abc":
        write_series(tmp_path / name, [1, 2])
    said = cli("prune", tmp_path, "--keep-last", 1, "--trash", *APPLY).stdout
    assert said.count("No space is freed") == 1 and "--all-runs" in said
    assert "add --all-runs" in cli("empty-trash", tmp_path, code=2).stderr
    assert "--all-runs" not in cli("latest", tmp_path, code=2).stderr
    assert in_trash(tmp_path / "a") == [1]


def test_a_folder_counts_the_notes_that_it_does_not_show(tmp_path):
    for name in "abcdefg":
        (trainer_run(tmp_path / name) / "checkpoint-10/notes.txt").write_text("mine")
    args = ["prune", tmp_path, "--keep-last", 1]
    assert "2 more notes: --all" in cli(*args).stdout
    assert cli(*args, "--all").stdout.count("did not write") == 7


def test_emptying_goes_on_past_a_refused_run(tmp_path, trash_at):
    a, b, c = (write_series(tmp_path / name, [1, 2]) for name in "abc")
    trash_at(tmp_path, 1, days_ago=1)
    (b / ".ckptctl/changes/00000001-trash.json").write_text("{")
    cli("empty-trash", tmp_path, "--all-runs", "--dry-run", code=5)
    said = cli("empty-trash", tmp_path, "--all-runs", code=6).stderr
    assert f"Refused {b}" in said and "4 files" in said and "did not finish" not in said
    assert [in_trash(run) for run in (a, b, c)] == [[], [1], []]
    cli("empty-trash", tmp_path, "--all-runs", code=5)
    cli("empty-trash", tmp_path, "--all-runs", "--exclude", "b")


def test_a_dry_run_is_refused_where_the_real_one_would_be(tmp_path, trash_at):
    run = write_series(tmp_path, [1, 2])
    cli("repair", run, "--to", 1, *APPLY)
    record = run / ".ckptctl/changes/00000001-repair.json"
    record.write_text(record.read_text().replace('"finished"', '"started"'))
    cli("empty-trash", run, "--dry-run", code=5)
