"""An audit leaves out ranks that are like others, and says what it would have said with them."""

import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

import ckptctl
from ckptctl.api.audit import forget
from ckptctl.formats.tensorflow import bundle
from ckptctl.scan import corruption, forking, twins
from tests.jobs import SHARD, Job, write_bundle
from tests.reading.audit_pairs import NAN, Pair, rewrite

RANKS = 10


@pytest.fixture
def pair(monkeypatch, private_index):
    pair = Pair(monkeypatch, private_index)
    pair.now = 2e9
    return pair


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "run", RANKS).train(2000)


def codes(pair, job, way, **options):
    (run,) = pair.audit(job.root, **options)["runs"]
    assert pair.way == way
    return [finding["code"] for finding in run["findings"]]


@pytest.mark.parametrize("keep", [None, 4])
@pytest.mark.parametrize("fork", [False, True])
def test_a_new_save_is_all_that_is_checked(pair, tmp_path, monkeypatch, keep, fork):
    monkeypatch.setattr(forking, "WORTH_FORKING", 0)
    job = Job(tmp_path / "run", RANKS, keep).train(2000)
    assert codes(pair, job, "twins", fork=fork) == codes(pair, job, "reused", fork=fork) == []
    job.train(2500)
    assert codes(pair, job, "twins", fork=fork) == []
    job.train(3000)
    checked, real = [], bundle.check_index
    monkeypatch.setattr(bundle, "check_index", lambda s, own: checked.append(own) or real(s, own))
    ckptctl.audit(job.root)
    assert [save.path[-5:] for save in checked] == ["-3000"] * (RANKS + 1)


def test_the_rows_of_old_saves_are_not_read_again(pair, job):
    pair.audit(job.root)
    with closing(sqlite3.connect(pair.db)) as index, index:
        index.execute("DROP TRIGGER saves_update_audits")
        index.execute("UPDATE saves SET bytes = 'unreadable' WHERE rank = 2")
    ckptctl.index(job.train(2500).root)


def test_a_run_that_is_pruned_on_another_machine(pair, job):
    pair.audit(job.train(3000).root)
    other = {"apply": True, "stopped": True, "db": pair.db.with_suffix(".other")}
    ckptctl.prune(job.root, ckptctl.Policy(keep_last=3), **other)
    assert codes(pair, job, "twins") == []
    assert codes(pair, job.restart(3000, pause=0).train(3500), "twins") == []


def test_a_rank_that_is_rewritten_with_its_times_put_back(pair, job):
    pair.audit(job.root)
    rewrite(file := job.file(3, 1000), bytes(file.stat().st_size))
    assert codes(pair, job, "twins") == codes(pair, job, "reused") == ["broken-save"]


@pytest.mark.parametrize("recorded", [False, True], ids=["in the index", "in the run"])
def test_damage_that_a_verify_found(pair, job, monkeypatch, recorded):
    rewrite(file := job.file(3, 1000, SHARD), bytes(file.stat().st_size))
    assert codes(pair, job, "twins") == []
    if not recorded:
        monkeypatch.setattr(corruption, "record", lambda *_: None)
    ckptctl.verify(job.root, db=pair.db.with_suffix(".other") if recorded else pair.db)
    assert codes(pair, job, "full" if recorded else "twins") == ["broken-save"]


def test_nan_in_the_middle_rank(pair, job):
    for end in (".index", SHARD):
        shutil.copy(f"{NAN}{end}", job.file(1 + RANKS // 2, 2000, end))
    assert "diverged" in codes(pair, job, "twins")


def test_the_free_space_is_for_every_rank(pair, job):
    pair.free = 2 * RANKS * job.file(1, 500, SHARD).stat().st_size
    assert codes(pair, job, "twins") == ["low-space"]


def test_the_last_rank_to_save_keeps_the_job_live(pair, job):
    job.save(2500, late={3: 20})
    os.utime(job.file(1, 2500), (job.now + 1, job.now + 1))
    pair.now = job.now + 1490
    assert pair.audit(job.root)["runs"][0]["live"] and pair.way == "twins"


def test_a_new_job_of_the_same_ranks_inherits_nothing(pair, tmp_path):
    job = Job(tmp_path / "run", RANKS, keep=4).train(2000)
    pair.audit(job.root)
    pair.audit(job.train(3000).root)
    for step in range(1500, 3001, 500):
        write_bundle(job.root / f"ckpt-{step}")
    state = job.root / "checkpoint"
    state.write_text(state.read_text().replace(".0\n", ".5\n"))
    assert codes(pair, job, "full") == []


def test_what_is_said_of_some_ranks_is_said_of_all(pair, job):
    job.file(0, 2000).write_text("")
    assert "unsafe-resume" in codes(pair, job, "full")


def test_a_rank_whose_save_is_of_another_attempt(pair, job):
    job.save(2500, late={3: -480}).train(3000)
    assert "mixed-attempts" in codes(pair, job, "full")


def test_a_new_name_for_the_shared_saves_renames_every_ranks_phase(pair, job):
    pair.audit(job.root)
    job.managers[0].name = "model"
    assert codes(pair, job.train(3000), "full") == []


def test_temporary_files_older_than_a_ranks_last_write(pair, job):
    (temporary := job.root / f"checkpoint.tmp{'0' * 32}").write_text("")
    os.utime(temporary, (job.now + 5, job.now + 5))
    os.utime(job.file(3, 2000), (job.now + 9, job.now + 9))
    pair.now = job.now + 20
    assert codes(pair, job, "twins") == ["leftover"]


def test_with_no_usable_index(pair, job, private_index):
    private_index.write_bytes(b"not a database" * 100)
    (run,) = ckptctl.audit(job.root).runs
    assert (run.latest.step, run.ranks) == (2000, (*range(RANKS),))


def _after(monkeypatch, name, action):
    real = getattr(twins, name)
    monkeypatch.setattr(twins, name, lambda *args: (real(*args), action())[0])


def test_a_job_that_saves_during_the_audit(pair, job, monkeypatch):
    _after(monkeypatch, "checked", lambda: job.train(2500))
    (run,) = ckptctl.audit(job.root).runs
    assert run.bytes == sum(file.stat().st_size for file in job.root.rglob("*-*.*"))


def test_an_index_that_is_emptied_during_the_audit(pair, job, monkeypatch):
    pair.audit(job.root)
    with monkeypatch.context() as patch:
        _after(patch, "counted", lambda: forget(job.root))
        ckptctl.audit(job.train(2500).root)
    assert codes(pair, job, "twins") == []


def _untidy(rng, job):
    """Mostly within what equal ranks may do, and now and then just past it."""
    everyone, one = range(RANKS + 1), rng.randrange(RANKS + 1)
    late = {one: rng.choice([0, 0, 3, 12, 29, 31, 70, 460])} if rng.random() < 0.3 else None
    only = rng.choices([None, {*everyone} - {one}, [0], [one]], [12, 1, 1, 1])[0]
    job.save(job.step + rng.choices([500, 1000, 90, 2], [20, 1, 1, 1])[0], only, late)
    if rng.random() < 0.1:
        job.restart(job.step - rng.choice([0, 0, 500]), rng.choice([5, 9000]))
    if rng.random() < 0.1:
        job.file(one, job.step, rng.choice([".index", SHARD, f".index.tmp{'0' * 32}"])).write_text(
            ""
        )


@pytest.mark.parametrize("seed", range(3 * int(os.environ.get("EXAMPLES", 1))))
def test_untidy_jobs(seed, pair, tmp_path):
    rng = random.Random(seed)
    keep = rng.choice([None, None, 4, [rng.choice([None, 3, 5]), *[rng.choice([None, 4])] * RANKS]])
    spread = rng.choice([0, 1, 1, 10, 35])
    offsets = [rng.uniform(0, spread) for _ in range(RANKS + 1)]
    job = Job(tmp_path / "run", RANKS, keep, offsets).train(1500)
    for _ in range(4):
        _untidy(rng, job)
        pair.now = job.now + rng.choice([-100, 45, 10**5])
        pair.audit(job.root)
        print(pair.way)
