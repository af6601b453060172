"""Every format goes to an archive, is read there, and comes back the same."""

import pytest

import ckptctl
from tests.archive.helpers import EVERY_FORMAT, KEEP_ONE, exact, make, place, problems, statuses
from tests.support import cli, tree


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_older_checkpoints_go_and_come_back(name, tmp_path):
    run, cold = make(name, tmp_path / "run"), tmp_path / "cold"
    before, listed, latest = exact(run), statuses(run), ckptctl.latest(run).step
    (done,) = ckptctl.archive(run, KEEP_ONE, to=cold, apply=True).runs
    gone = [one.step for one in done.remove]
    assert gone and done.to == str(place(cold))
    assert [*statuses(run).items()] == [*(listed | dict.fromkeys(gone, "archived")).items()]
    assert ckptctl.latest(run).step == latest
    assert problems(run) == problems(cold) == []
    assert statuses(done.to) == {step: listed[step] for step in gone}
    assert not ckptctl.repair(done.to).rewrite  # the trainer finds the newest save there

    ckptctl.restore(run, apply=True)
    assert exact(run) == before
    assert statuses(run) == listed


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_whole_run_is_retired_and_comes_back(name, tmp_path):
    run, cold = make(name, tmp_path / "runs" / "run"), tmp_path / "cold"
    before, listed, latest = exact(run), statuses(run), ckptctl.latest(run).step
    ckptctl.archive(run, to=cold, whole_run=True, apply=True)
    assert tree(place(cold)) == {name: data for name, (data, *_) in before.items()}
    assert ckptctl.latest(place(cold)).step == latest
    assert statuses(run).items() >= dict.fromkeys(listed, "archived").items()
    assert problems(run) == []
    for path in (run, run.parent, *run.glob("checkpoints")):
        assert "ckptctl restore" in cli("latest", path, code=4).stderr
    cli("repair", run, "--allow-fresh-start", "--apply", code=4)

    assert ckptctl.restore(run, apply=True).resume_after == latest
    assert exact(run) == before
    assert ckptctl.latest(run).step == latest


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_disk_to_s3_to_disk(name, tmp_path, s3_store):
    run = make(name, tmp_path / "run")
    before, latest = exact(run), ckptctl.latest(run).step
    there = {"to": s3_store.url, "to_options": s3_store.options, "apply": True}
    ckptctl.archive(run, KEEP_ONE, **there)
    (done,) = ckptctl.archive(run, whole_run=True, **there).runs
    assert ckptctl.latest(done.to, storage_options=s3_store.options).step == latest
    assert problems(s3_store.url, storage_options=s3_store.options) == []
    ckptctl.restore(run, apply=True)  # the record has the endpoint, and the environment the key
    assert exact(run) == before
