"""What `verify` found stays with the saves, on any machine."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import ckptctl.api.audit
from ckptctl.errors import StorageError
from ckptctl.formats import known, registry
from ckptctl.model import Depth, Problem
from ckptctl.records import damage
from tests.formats import helpers as h
from tests.jobs import SHARD, Job, codes, latest, steps_on_disk, write_series
from tests.support import cli, cli_json

VICTIMS = {
    "dcp-2rank": "__0_0.distcp",
    "hf-2rank": "optimizer.pt",
    "verl-ppo": "actor/model_world_size_2_rank_1.pt",
}


class Rotten(NamedTuple):
    run: Path
    file: Path
    good: bytes
    step: int
    previous: int


@pytest.fixture(autouse=True)
def no_shared_index(tmp_path, monkeypatch):
    """`verify` runs on another machine."""
    real = ckptctl.api.audit.verify
    monkeypatch.setattr(
        ckptctl.api.audit, "verify", lambda *a, **k: real(*a, **k | {"db": tmp_path / "theirs.db"})
    )


@pytest.fixture(params=["tensorflow", *VICTIMS])
def rotten(request, tmp_path):
    """A run whose newest checkpoint has one changed byte."""
    if request.param == "tensorflow":
        file = Job(tmp_path / "run").train(1500).file(2, 1500, SHARD)
        good = file.read_bytes()
        h.flip(file, 5)
        return Rotten(tmp_path / "run", file, good, 1500, 1000)
    run = h.copy(request.param, tmp_path)
    *_, previous, newest = h.saves(run)
    file = newest / VICTIMS[request.param]
    good = file.read_bytes()
    h.rot(file)
    return Rotten(run, file, good, h.step_of(newest), h.step_of(previous))


def stay(run):
    return run


def chmod(run):
    subprocess.run(["chmod", "-R", "g+w", run], check=True)
    return run


def move(run):
    return run.rename(run.with_name("moved"))


def link(run):
    run.with_name("alias").symlink_to(run)
    return run.with_name("alias")


def copy(run):
    return shutil.copytree(run, run.with_name("copy"), copy_function=shutil.copyfile)


def kept(run, *args):
    (plan,) = cli_json("prune", run, "--keep-last", 1, *args)["runs"]
    return {item["step"]: item["reasons"] for item in plan["keep"]}


def recorded(run):
    return list(run.glob("**/.ckptctl/damage/*.json"))


@pytest.mark.parametrize("travel", [stay, chmod, move, link, copy])
def test_every_command_knows(rotten, travel):
    assert latest(rotten.run) == rotten.step
    cli("verify", rotten.run, code=1)
    run = travel(rotten.run)
    for check in ("files", "index"):
        assert latest(run, "--check", check) == rotten.previous
        assert "broken-save" in codes(run, "--check", check)
        assert "latest" in kept(run, "--check", check)[rotten.previous]
    assert cli_json("repair", run)["step"] == rotten.previous
    cli("repair", run, "--to", rotten.step, code=4)


def test_an_upload_to_a_store(store, tmp_path):
    h.flip(Job(tmp_path / "run").train(1500).file(2, 1500, SHARD), 5)
    url = store.upload(tmp_path / "run", "there")
    cli("verify", url, *store.args, code=1)
    assert latest(url, *store.args) == 1000
    cli("verify", tmp_path / "run", code=1)
    assert latest(store.upload(tmp_path / "run", "after"), *store.args) == 1000


def test_new_content_lifts_it_though_size_and_time_are_the_same(rotten):
    cli("verify", rotten.run, code=1)
    h.rewrite(rotten.file, rotten.good)
    assert latest(rotten.run) == rotten.step
    cli("verify", rotten.run)
    assert not recorded(rotten.run)


def test_only_a_check_of_that_save_lifts_it(rotten, monkeypatch):
    """As after a faulty read: nothing about the files changes."""
    ckptctl.audit(rotten.run, check="data")
    for name in (trainer.name for trainer in known.TRAINERS if trainer.reader):
        monkeypatch.setattr(registry.get(name), "check_part", lambda *_: None)
    (other,) = cli_json("verify", rotten.run, "--step", rotten.previous)["runs"]
    assert other["latest"]["step"] == rotten.previous
    assert latest(rotten.run) == rotten.previous
    cli("verify", rotten.run, "--step", rotten.step)
    assert latest(rotten.run) == rotten.step


def test_it_comes_back_with_the_save_after_an_undo(rotten):
    cli("verify", rotten.run, code=1)
    cli("repair", rotten.run, "--stopped", "--apply")
    cli("verify", rotten.run, code=None)
    cli("undo", rotten.run, "--stopped", "--apply")
    assert latest(rotten.run) == rotten.previous


@pytest.mark.parametrize("command", [["prune", "--keep-last", 9], ["repair"]])
def test_a_change_that_read_the_bytes_records_it_too(rotten, command):
    cli(*command, rotten.run, "--check", "data")
    assert not recorded(rotten.run)
    cli(*command, rotten.run, "--check", "data", "--stopped", "--apply")
    assert len(recorded(rotten.run)) == 1


def test_it_never_makes_a_prune_remove_more(tmp_path):
    h.flip(Job(tmp_path).train(2500).file(0, 2000, SHARD), 5)
    cli("verify", tmp_path, code=1)
    cli("prune", tmp_path, "--keep-last", 2, "--apply")
    assert steps_on_disk(tmp_path) == [1500, 2000, 2500]


def test_an_index_that_has_broken_since_does_not_lift_it(tmp_path):
    job = Job(tmp_path).train(1500)
    h.flip(job.file(0, 1500, SHARD), 5)
    cli("verify", tmp_path, code=1)
    h.flip(job.file(0, 1500), 5)
    assert latest(tmp_path, "--check", "files") == 1000


def test_an_interrupted_verify_does_not_lift_what_was_found_since(tmp_path, monkeypatch):
    job = Job(tmp_path / "run").train(1000)
    with monkeypatch.context() as patch:  # it passed everything, and did not get to its end
        patch.setattr("ckptctl.database.scans.clear_verified", lambda *_: None)
        cli("audit", job.root, "--check", "data")
    rot = Problem("it has rotted", Depth.data)
    monkeypatch.setattr(registry.get("tensorflow"), "check_part", lambda *_: rot)
    cli("verify", job.root, "--step", 1000, code=1)
    cli("audit", job.root, "--check", "data", code=1)
    assert latest(job.root) == 500


@pytest.mark.parametrize("check", ["files", "index"])
def test_where_it_cannot_write_the_index_still_knows(check, tmp_path, monkeypatch):
    def refuse(*_):
        raise StorageError("Read-only file system.")

    job = Job(tmp_path / "run").train(1500)
    for step in (1000, 1500):
        h.flip(job.file(0, step, SHARD), 5)
    monkeypatch.setattr(damage, "write", refuse)
    assert "could not be recorded" in cli("verify", job.root, code=1).stderr
    assert 500 in kept(job.root, "--check", check, "--db", tmp_path / "theirs.db")


def test_one_rank_is_verified(tmp_path):
    h.flip(Job(tmp_path).train(1500).file(2, 1500, SHARD), 5)
    cli("verify", tmp_path / "iter_rank_01", code=1)
    assert latest(tmp_path) == 1000


def test_one_save_of_a_long_run_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptctl.formats.stepdirs.runs.FEW", 1)
    run = h.copy("verl-ppo", tmp_path)
    h.rot(run / "global_step_50" / VICTIMS["verl-ppo"])
    cli("verify", run / "global_step_50", code=1)
    assert latest(run) == 40


@pytest.mark.parametrize("grows", [False, True])
def test_the_boundary_moves(grows, tmp_path):
    for name in ("gpu0", "gpu1"):
        write_series(tmp_path / name, [500, 1000])
    h.flip(tmp_path / f"gpu1/ckpt-1000{SHARD}", 5)
    one, both = [tmp_path / "gpu1"], [tmp_path, "--rank-pattern", r"gpu(\d+)"]
    before, after = (one, both) if grows else (both, one)
    cli("verify", *before, code=1)
    assert (latest(*after), latest(tmp_path / "gpu0")) == (500, 1000)
    h.flip(tmp_path / f"gpu1/ckpt-1000{SHARD}", 5)
    cli("verify", *after)
    assert not recorded(tmp_path)


def test_a_save_that_is_listed_from_another_directory(tmp_path):
    write_series(tmp_path / "all/base", [500, 1000])
    (tmp_path / "all/run").mkdir()
    names = [f'all_model_checkpoint_paths: "../base/ckpt-{step}"' for step in (500, 1000)]
    lines = ['model_checkpoint_path: "../base/ckpt-1000"', *names]
    (tmp_path / "all/run/checkpoint").write_text("\n".join(lines) + "\n")
    h.flip(tmp_path / f"all/base/ckpt-1000{SHARD}", 5)
    cli("verify", tmp_path / "all/run", code=1)
    assert latest(move(tmp_path / "all") / "run") == 500


def test_a_record_that_cannot_be_read(tmp_path):
    h.flip(Job(tmp_path).train(1500).file(0, 1500, SHARD), 5)
    cli("verify", tmp_path, code=1)
    (record,) = recorded(tmp_path)
    record.write_text(json.dumps(json.loads(record.read_text()) | {"part": 5}))
    assert record.name in cli("latest", tmp_path).stderr
    assert record.name in cli("prune", tmp_path, "--keep-last", 1, code=5).stderr
