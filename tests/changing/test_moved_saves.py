"""Records hold for saves that moved a level down, even once the next job saves where they were."""

import shutil
import time

import pytest

import ckptctl
from ckptctl.session import Session
from tests.changing.ends import APPLY
from tests.changing.test_boundaries import hold, prune  # noqa: F401
from tests.changing.test_cuts import TensorFlow, Verl
from tests.changing.test_later_repairs import falls_back_to, repair
from tests.formats import helpers as h
from tests.jobs import SHARD, START, Job, latest, steps_on_disk, write_series
from tests.support import cli


def move_down(run, name="job1"):
    visible = [path for path in run.iterdir() if path.name[0] != "."]
    (run / name).mkdir()
    for path in visible:
        path.rename(run / name / path.name)
    return run / name


def save_again(run, old, step):
    h.date(shutil.copytree(h.RUNS / old / f"checkpoint-{step}", run / f"checkpoint-{step}"), LATER)


LATER = time.time() + 86400


@pytest.mark.parametrize("step", [10, 20])
def test_a_pin_or_a_link(hold, step, tmp_path):  # noqa: F811
    run = h.copy("hf-1rank", tmp_path)
    hold(run, 10)
    moved = move_down(run)
    save_again(run, "hf-1rank", step)
    prune(moved, "--db", tmp_path / "other.db")
    assert [h.step_of(save) for save in h.saves(moved)] == [10, 40]


def test_a_second_pin_of_that_step_leaves_the_first(tmp_path, monkeypatch):
    run = h.copy("hf-1rank", tmp_path)
    cli("pin", run, 10)
    moved = move_down(run)
    save_again(run, "hf-1rank", 10)
    monkeypatch.setattr(Session, "now", staticmethod(lambda: LATER + 600))
    cli("pin", run, 10)
    prune(moved)
    assert [h.step_of(save) for save in h.saves(moved)] == [10, 40]


def test_the_hosts_own_saves_hold_nothing_below(hold, tmp_path):  # noqa: F811
    run = write_series(tmp_path / "run", [500, 1000])
    hold(run, 500)
    prune(write_series(run / "finetune", [500, 1500]), "--db", tmp_path / "other.db")
    assert steps_on_disk(run / "finetune") == [1500]


@pytest.mark.parametrize("step", [20, 40])
def test_damage(step, tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    h.rot(run / "checkpoint-40/optimizer.pt")
    ckptctl.verify(run, db=tmp_path / "theirs.db")
    moved = move_down(run)
    save_again(run, "hf-1rank", step)
    ckptctl.verify(run, exclude=["job1"], db=tmp_path / "theirs.db")
    assert (latest(moved), latest(run)) == (30, step)


def test_damage_in_what_could_be_a_series(tmp_path):
    run = tmp_path / "run"
    h.flip(Job(run).train(1500).file(2, 1500, SHARD), 5)
    ckptctl.verify(run, db=tmp_path / "theirs.db")
    moved = move_down(run)
    Job(run).train(500)
    assert latest(moved) == 1000


def test_a_clean_namesake_below_lifts_no_damage(tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    nested = shutil.copytree(h.RUNS / "hf-1rank", run / "finetune")
    h.rot(run / "checkpoint-40/optimizer.pt")
    for path in (run, nested):
        ckptctl.verify(path, db=tmp_path / "theirs.db")
    assert (latest(nested), latest(run)) == (40, 30)


def test_a_cut(tmp_path):
    run = tmp_path / "run"
    job = Verl(run).save(10, 20, 30)
    cli("repair", run, "--to", 10, "--stopped", "--apply")
    job.save(40)
    moved = move_down(run)
    Verl(run).save(5)
    h.cut(moved / "global_step_40/data.pt")
    assert latest(moved) == 10


@pytest.mark.parametrize("trainer", [TensorFlow, Verl])
@pytest.mark.parametrize("then", ["returns", "prunes", "returns and prunes"])
def test_the_hosts_repairs_end_no_cut_below(trainer, then, tmp_path):
    host, nested = trainer(tmp_path / "run").save(10, 20, 30), trainer(tmp_path / "run/finetune")
    nested.now = START + 9000
    repair(nested.save(10, 20, 30), 10)
    repair(host, 10)
    if "returns" in then:
        repair(host, 30)
        host.save(40)
    if "prunes" in then:
        prune(host.root, "--include-abandoned", "--include-unlisted", "--exclude", "finetune")
    assert falls_back_to(nested.save(40), 40) == 10


def test_the_next_jobs_repairs_end_no_cut_of_moved_saves(tmp_path):
    job = Verl(run := tmp_path / "run").save(10, 20, 30)
    repair(job, 10)
    job.follow(move_down(run))
    host = Verl(run).save(10, 20, 30)
    for step in (10, 20, 30):
        h.date(run / f"global_step_{step}", time.time())
    repair(host, 10)
    cli("repair", run, "--to", 30, *APPLY)
    assert falls_back_to(job.save(40), 40) == 10


def test_damage_in_the_next_save_of_that_name(tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    h.rot(run / "checkpoint-40/optimizer.pt")
    ckptctl.verify(run, db=tmp_path / "theirs.db")
    moved = move_down(run)
    save_again(run, "hf-1rank", 40)
    h.rot(run / "checkpoint-40/scheduler.pt")
    ckptctl.verify(run, exclude=["job1"], db=tmp_path / "theirs.db")
    assert (latest(moved), latest(run)) == (30, None)


def test_a_clean_namesake_lifts_no_damage_of_a_save_in_the_trash(tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    shutil.copytree(h.RUNS / "hf-1rank", run / "finetune")
    h.rot(run / "checkpoint-40/optimizer.pt")
    ckptctl.verify(run, db=tmp_path / "theirs.db")
    cli("repair", run, "--to", 30, *APPLY)
    ckptctl.verify(run, db=tmp_path / "theirs.db")
    cli("undo", run, *APPLY)
    assert latest(run) == 30
