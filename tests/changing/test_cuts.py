"""What a repair cut off stays abandoned, until the job saves that step again or goes back to it."""

import json
import os
import shutil

import pytest

import ckptctl
from ckptctl.errors import StorageError
from ckptctl.storage import LocalStorage
from tests.formats import helpers as h
from tests.jobs import SHARD, START, Job, latest
from tests.reading.test_recorded_damage import chmod, copy, link, move, stay
from tests.support import cli_json


class TensorFlow:
    """Both trainers write the same bytes at every step, unless they are given a `salt`."""

    def __init__(self, root):
        self.root, self.job = root, Job(root)

    def save(self, *steps, salt=b""):
        self.job.restart(self.job.step)
        for step in steps:
            self.job.step = step * 50 - 500
            self.job.save(step * 50)
            for series in range(3):
                shard = self.job.file(series, step * 50, SHARD)
                h.rewrite(shard, shard.read_bytes() + salt)
        return self

    def follow(self, root):
        self.root, self.job = root, Job(root, start=self.job.now)

    def tear(self, step):
        h.cut(self.job.file(0, step * 50, SHARD))

    def lose_pointer(self):
        for state in self.root.rglob("checkpoint"):
            state.unlink()

    scale = 50


class Verl:
    def __init__(self, root):
        self.root, self.now = root, START

    def save(self, *steps, salt=b""):
        for step in steps:
            self.now += 600
            save = self.root / f"global_step_{step}"
            shutil.copytree(h.RUNS / "verl-ppo/global_step_50", save, dirs_exist_ok=True)
            if salt:
                (save / "data.pt").write_bytes(h.archive({"data/data.pkl": salt}))
            h.date(save, self.now)
            (self.root / h.POINTER).write_text(str(step))
        return self

    def follow(self, root):
        self.root = root

    def tear(self, step):
        h.cut(self.root / f"global_step_{step}/data.pt")

    def lose_pointer(self):
        (self.root / h.POINTER).unlink()

    scale = 1


@pytest.fixture(params=[TensorFlow, Verl])
def job(request, tmp_path):
    return request.param(tmp_path / "run").save(10, 20, 30, 40, 50)


def repair(job, to=None):
    return ckptctl.repair(job.root, to=to and to * job.scale, apply=True, stopped=True)


def resume(job):
    return latest(job.root) // job.scale


def abandoned(job):
    rows = cli_json("ls", job.root)["runs"][0]["checkpoints"]
    return sorted(row["step"] // job.scale for row in rows if row["status"] == "abandoned")


def touch(run):
    for path in run.rglob("*"):
        os.utime(path)
    return run


def as_released(job):
    for path in (job.root / ".ckptctl/changes").iterdir():
        content = json.loads(path.read_text())
        del content["samples"], content["lifts"]
        path.write_text(json.dumps(content))
    (job.root / ".ckptctl/times.json").unlink()


@pytest.mark.parametrize("travel", [stay, chmod, move, link, copy, touch])
def test_a_cut_travels_with_the_run(job, travel):
    repair(job, 10)
    job.save(20, 35, 60, salt=b"again")
    job.follow(travel(job.root))
    job.tear(60)
    assert (abandoned(job), resume(job)) == ([30, 40, 50], 35)


def test_a_copy_of_a_run_that_has_lost_the_repairs_target(job):
    repair(job, 10)
    job.save(60, salt=b"again")
    cli_json("prune", job.root, "--keep-last", 1, "--apply", "--stopped")
    job.follow(copy(job.root))
    assert abandoned(job) == [20, 30, 40, 50]


def test_new_content_after_a_copy(job):
    repair(job, 10)
    job.follow(copy(job.root))
    job.save(20, 30, salt=b"again").lose_pointer()
    assert (abandoned(job), resume(job)) == ([40, 50], 30)


def test_the_saves_alone_are_touched(job):
    repair(job, 30)
    for path in job.root.rglob("*"):
        if ".ckptctl" not in path.parts:
            os.utime(path)
    assert abandoned(job) == [40, 50]


@pytest.mark.parametrize("lose", [False, True])
@pytest.mark.parametrize("steps", [(20, 30, 40, 50), (10, 20, 30, 40, 50)])
def test_the_same_bytes_are_written_again(job, steps, lose):
    repair(job, 10)
    job.save(*steps).tear(50)
    if lose:
        job.lose_pointer()
    assert (abandoned(job), resume(job)) == ([], 40)


@pytest.mark.parametrize("released", [False, True])
def test_one_rank_loses_its_list_after_a_fresh_start(released, tmp_path):
    job = TensorFlow(tmp_path).save(10, 20, 30)
    repair(job, 10)
    if released:
        as_released(job)
    job.save(10, 20, 30)
    (tmp_path / "iter_rank_01/checkpoint").unlink()
    assert latest(tmp_path, "--world-size", 2) == 1500


@pytest.mark.parametrize("travel", [stay, copy])
def test_a_record_of_the_first_release(job, travel):
    repair(job, 10)
    as_released(job)
    job.save(20)
    job.follow(travel(job.root))
    assert abandoned(job) == [30, 40, 50]


def test_a_cut_save_that_loses_its_newest_file(tmp_path):
    job = Verl(tmp_path).save(10, 20)
    h.date(tmp_path / "global_step_20/data.pt", job.now + 5)
    repair(job, 10)
    (tmp_path / "global_step_20/data.pt").unlink()
    assert abandoned(job) == [20]


@pytest.mark.parametrize("route", [(10, 50), (30, 10, 50), (10, 30, 50), (10, 50, 20, 50)])
def test_a_later_repair_lifts_a_cut(job, route):
    for step in route:
        repair(job, step)
        assert (abandoned(job), resume(job)) == (list(range(step + 10, 51, 10)), step)
    job.save(60).tear(60)
    job.tear(50)
    assert (abandoned(job), resume(job)) == ([], 40)


def test_saves_that_come_back_are_listed_again(tmp_path):
    job = TensorFlow(tmp_path).save(10, 20, 30, 40)
    before = (tmp_path / "checkpoint").read_text().split()
    repair(job, 10)
    assert "list 2 earlier saves again" in repair(job, 40).rewrite[0].summary
    assert (tmp_path / "checkpoint").read_text().split() == before


def test_going_back_abandons_the_other_branch(job):
    repair(job, 10)
    job.save(15, 25, salt=b"again")
    repair(job, 40)
    assert abandoned(job) == [15, 25, 50]
    ckptctl.undo(job.root, apply=True, stopped=True)
    assert (abandoned(job), resume(job)) == ([20, 30, 40, 50], 25)


def test_what_a_rollback_abandoned_does_not_come_back(tmp_path):
    job = TensorFlow(tmp_path).save(10, 20, 40).save(30, 50)
    repair(job, 10)
    repair(job, 50)
    job.tear(50)
    assert (abandoned(job), resume(job)) == ([40], 30)


@pytest.mark.parametrize("repairs_again", [False, True])
def test_a_repair_that_never_moved_the_pointer(job, repairs_again, monkeypatch):
    def fail(*_):
        raise StorageError("Killed.")

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "replace", fail)
        with pytest.raises(ckptctl.CkptctlError):
            repair(job, 10)
    assert abandoned(job) == []
    if repairs_again:
        repair(job)
    job.save(60).tear(60)
    assert (abandoned(job), resume(job)) == ([], 50)


def test_a_pointer_that_was_put_back_by_hand(tmp_path):
    job = Verl(tmp_path).save(10, 20, 30, 40)
    repair(job, 10)
    (tmp_path / h.POINTER).write_text("30")
    assert abandoned(job) == [40]
    repair(job)
    repair(job)
    job.save(60).tear(60)
    assert (abandoned(job), resume(job)) == ([40], 30)
    assert len(list((tmp_path / ".ckptctl/changes").iterdir())) == 2


def test_a_save_that_was_listed_again_is_not_cut_when_its_list_is_lost(tmp_path):
    job = TensorFlow(tmp_path).save(10, 20, 30)
    before = {path: path.read_bytes() for path in tmp_path.rglob("checkpoint")}
    repair(job, 10)
    for path, content in before.items():
        path.write_bytes(content)
    job.save(40)
    repair(job)
    job.lose_pointer()
    assert (abandoned(job), resume(job)) == ([], 40)


def test_a_cut_holds_when_the_boundary_moves(tmp_path):
    for name in ("gpu0", "gpu1"):
        Job(tmp_path / name, ranks=0).train(1500)
    ckptctl.repair(tmp_path, to=500, rank_pattern=r"gpu(\d+)", apply=True, stopped=True)
    (tmp_path / "gpu1/checkpoint").unlink()
    assert latest(tmp_path / "gpu1") == 500
