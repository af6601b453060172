"""A prune reads afresh what its plan relies on, and plans as if it had read everything."""

import os
import random
import shutil
import sqlite3
from contextlib import closing
from unittest import mock

import pytest

import ckptctl
from ckptctl.changes import reliance
from ckptctl.errors import CkptctlError
from ckptctl.formats import registry
from ckptctl.lineage.content import RunFingerprints
from ckptctl.lineage.evidence import Evidence
from ckptctl.model import STRIPPED, Depth, Problem, Verdict
from ckptctl.storage import permissions
from tests.formats import helpers as h
from tests.formats.trainers import SPECIMENS
from tests.jobs import SHARD, Job, write_state
from tests.slow.disks import operations, paths
from tests.support import cli, copy_run


def plan(run, settings={}, **rules):  # noqa: B006
    try:
        return ckptctl.prune(run, ckptctl.Policy(**rules), stopped=True, **settings).runs[0]
    except CkptctlError as error:
        return str(error)


def as_in_full(run, settings={}, **rules):  # noqa: B006
    """The steps that stay."""
    found = plan(run, settings, **rules)
    with mock.patch.object(reliance, "deferred", lambda *_: set()):
        assert found == plan(run, settings, **rules)
    return None if isinstance(found, str) else [kept.step for kept in found.keep]


def read(run, ending=".index", settings={}, **rules):  # noqa: B006
    with operations("open") as seen:
        plan(run, settings, **rules)
    return {*paths(seen, ending)}


def test_of_what_goes_only_the_shared_series_is_read_and_only_if_it_is_new(tmp_path):
    job = Job(tmp_path, ranks=3).train(5000)
    kept = {str(job.file(series, step)) for series in range(4) for step in (4500, 5000)}
    shared = {str(job.file(0, step)) for step in range(500, 5001, 500)}
    assert read(tmp_path, keep_last=2) == kept | shared
    cli("audit", tmp_path)
    assert read(tmp_path, keep_last=2) == kept
    os.utime(job.file(0, 1000))
    assert read(tmp_path, keep_last=2) == kept | {str(job.file(0, 1000))}


def test_a_directory_that_the_index_knows_is_not_read_before_it_goes(tmp_path):
    run = h.copy("verl-ppo", tmp_path)
    assert any("step_40/" in path for path in read(run, ".pt", keep_last=1))
    cli("audit", run, code=None)
    assert not any("step_40/" in path for path in read(run, ".pt", keep_last=1))


def blind_audit(run, format):
    """It leaves an index that takes every save for whole."""
    with mock.patch.object(registry.get(format), "check_index", lambda *_: Verdict(Depth.index)):
        cli("audit", run, code=None)


def test_the_index_vouches_for_nothing_that_stays(tmp_path):
    job = Job(tmp_path).train(5000)
    for step in (4500, 4000):
        h.cut(job.file(0, step))
    blind_audit(tmp_path, "tensorflow")
    assert as_in_full(tmp_path, keep_last=2) == [3500, 5000]


def test_nor_for_a_stripped_save_that_is_being_written_again(tmp_path):
    run = h.copy("verl-ppo", tmp_path)
    (mark := run / f"global_step_40/{STRIPPED}verl").touch()
    h.date(mark, h.START)
    (shard := min(run.glob("global_step_40/actor/optim*"))).write_bytes(shard.read_bytes()[:99])
    blind_audit(run, "verl")
    assert 40 in as_in_full(run, {"include_doubtful": True}, keep_last=1)


def test_a_run_with_nan_is_read_in_full(tmp_path):
    run = shutil.copytree(h.FIXTURES / "nan-runs/hf-nan", tmp_path / "run")
    allowed = {"include_diverged": True}
    cli("audit", run, code=None)
    with mock.patch.object(reliance, "deferred", lambda *_: set()):
        expected = read(run, "rng_state.pth", allowed, keep_last=1)
    assert read(run, "rng_state.pth", allowed, keep_last=1) == expected
    assert str(run / "checkpoint-50/rng_state.pth") in expected
    assert 50 not in as_in_full(run, allowed, keep_last=1)


def test_a_save_that_the_index_knows_as_broken_is_read(tmp_path):
    job = Job(tmp_path).train(2000)
    h.cut(job.file(0, 500))
    cli("audit", tmp_path, code=None)
    assert str(job.file(0, 500)) in read(tmp_path, keep_last=1)


def test_a_fingerprint_counts_though_it_was_indexed_after_the_prune_began(tmp_path):
    parent = copy_run("electra-4rank", tmp_path)
    (child := tmp_path / "child").mkdir()
    for file in parent.glob("ckpt-1000.*"):
        shutil.copy(file, child / file.name.replace("1000", "0"))
    write_state(child, ["ckpt-0"])
    cli("audit", child, code=None)
    expected = as_in_full(parent, keep_last=1)
    cli("audit", parent, code=None)
    with mock.patch.object(
        Evidence, "remembered", lambda _, path, *a: RunFingerprints(path, 0, ())
    ):
        assert as_in_full(parent, keep_last=1) == expected and 1000 in expected


def test_a_broken_save_does_not_use_up_a_budget(tmp_path):
    job = Job(tmp_path, ranks=1).train(2000)
    size = plan(tmp_path, keep_last=1).keep[0].bytes
    job.file(1, 1500).write_bytes(bytes(10 * size))
    assert as_in_full(tmp_path, keep_size=f"{2 * size + 1}B") == [1000, 2000]


def test_after_a_rollback_everything_is_read(tmp_path):
    job = Job(tmp_path).train(3000).restart(1000).train(1500)
    assert str(job.file(1, 500)) in read(tmp_path, keep_last=1)


def test_with_damage_on_record_everything_is_read(tmp_path):
    job = Job(tmp_path).train(3000)
    h.flip(job.file(1, 1500, SHARD), 0)
    cli("verify", tmp_path, code=1)
    assert str(job.file(1, 500)) in read(tmp_path, keep_last=1)


def test_the_other_fates_read_what_goes(tmp_path):
    job = Job(tmp_path / "run").train(2000)
    with operations("open") as seen:
        cli("archive", job.root, "--keep-last", 1, "--to", tmp_path / "cold")
    assert str(job.file(1, 500)) in paths(seen)


def test_damage_in_a_rank_past_the_given_world_still_keeps(tmp_path):
    job = Job(tmp_path, ranks=3).train(2000)
    h.cut(job.file(3, 1000))
    assert as_in_full(tmp_path, {"world_size": 2}, keep_last=1) == [1000, 2000]


def test_a_save_that_its_check_cannot_judge_stays_whatever_the_index_says(tmp_path, monkeypatch):
    run = SPECIMENS["orbax"].copy(tmp_path / "run")
    cli("audit", run)
    orbax, odd = registry.get("orbax"), Verdict(Depth.index, Problem("a new codec", unjudged=True))
    real = orbax.check_index
    monkeypatch.setattr(orbax, "check_index", lambda *a: odd if a[1].step == 10 else real(*a))
    assert 10 in as_in_full(run, {"include_doubtful": True}, keep_last=1)


def test_a_file_that_this_user_may_not_read_is_tried(tmp_path):
    job = Job(tmp_path).train(2000)
    job.file(1, 500).chmod(0o200)
    job.file(2, 500).chmod(0o600)
    tried = read(tmp_path, "-500.index", keep_last=1)
    if os.geteuid():
        assert "Permission denied" in plan(tmp_path, keep_last=1)
    else:
        assert tried == {str(job.file(0, 500)), str(job.file(1, 500))}


@pytest.mark.parametrize(
    ("mode", "owner", "group", "expected"),
    [(0o600, 0, 1, True), (0o600, 1, 0, False), (0o640, 1, 0, True), (0o604, 1, 0, False)],
)
def test_who_may_read(mode, owner, group, expected):
    ids = os.geteuid() + owner, os.getegid() + 54321 * group
    assert permissions.may_read(os.stat_result((mode, 0, 0, 0, *ids, 0, 0, 0, 0))) is expected


@pytest.mark.parametrize("audited", [False, True])
def test_the_index_still_learns_the_content_of_what_went(audited, tmp_path):
    """A later prune of a copy keeps the last checkpoint that the two runs shared."""

    def kept(db):
        run = copy_run("electra-4rank", tmp_path / db.stem)
        if audited:
            cli("audit", run, "--db", db, code=None)
        cli("prune", run, "--keep-last", 1, "--apply", "--stopped", "--db", db)
        with closing(sqlite3.connect(db)) as index:
            query = "SELECT step, status, fingerprint FROM saves WHERE rank IS NULL ORDER BY 1"
            return index.execute(query).fetchall()

    found = kept(tmp_path / "sparing.db")
    assert found[0][1] == "pruned" and all(fingerprint for _, _, fingerprint in found)
    with mock.patch.object(reliance, "deferred", lambda *_: set()):
        assert found == kept(tmp_path / "full.db")


RULES = [{"keep_last": 1}, {"keep_last": 3}, {"keep_every": 1500}, {"keep_hourly": 2}]
RULES += [{"keep_within": "20m"}, {"keep_size": "40kB"}]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 12))))
def test_any_damage_and_rule_give_the_plan_of_a_full_read(seed, tmp_path):
    chance = random.Random(seed)
    job = Job(tmp_path, keep=chance.choice([None, [None, 6, 6]])).train(5000)
    if chance.random() < 0.3:
        job.restart(3000).train(chance.choice([4000, 6000]))
    if chance.random() < 0.5:
        cli("audit", tmp_path, code=None)
    for file in chance.sample(sorted(tmp_path.rglob("*.index")), chance.choice([1, 3, 8])):
        h.cut(file)
    for rules in chance.sample(RULES, 2):
        as_in_full(tmp_path, **rules)


def test_a_plan_that_is_made_again_says_nothing_twice(tmp_path):
    job = Job(tmp_path).train(2000)
    h.cut(job.file(1, 1500))
    shutil.copy(h.RUNS / "verl-ppo/global_step_50/data.pt", tmp_path / "step-9000.pt")
    assert cli("prune", tmp_path, "--keep-last", 2).stderr.count("perhaps newer") == 1
