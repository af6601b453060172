"""What a kept audit rests on, one thing at a time."""

import gc
import os
import shutil
import sqlite3
import time
from contextlib import closing
from weakref import ref

import pytest

import ckptctl
from ckptctl.errors import StorageError
from ckptctl.scan import watching
from ckptctl.storage import Tree, open_storage
from ckptctl.storage.local import LocalStorage
from ckptctl.survey import reuse
from tests.jobs import START, Job, write_bundle, write_state
from tests.reading.audit_pairs import Pair, rewrite, rows
from tests.slow import disks
from tests.support import FIXTURES


@pytest.fixture
def pair(monkeypatch, private_index):
    return Pair(monkeypatch, private_index)


@pytest.fixture
def job(pair, tmp_path):
    job = Job(tmp_path / "run", ranks=1).train(1500)
    pair.now = job.now + 10
    pair.audit(job.root)
    return job


def audit(pair, path, way, **options):
    (run,) = pair.audit(path, **options)["runs"]
    assert pair.way == way
    return run


def edit(pair, statement):
    with closing(sqlite3.connect(pair.db)) as index, index:
        assert index.execute(statement).rowcount


def test_a_log_may_grow_and_no_file_is_read(pair, job, monkeypatch):
    (log := job.root / "train.log").write_text("step 1\n")
    audit(pair, job.root, "full")
    log.write_text("step 1\nstep 2\n")
    audit(pair, job.root, "reused")
    monkeypatch.setattr(LocalStorage, "read", None)
    assert ckptctl.audit(job.root).ok


def test_a_state_file_rewritten_with_its_size_and_time(pair, job):
    state = job.root / "checkpoint"
    rewrite(state, state.read_bytes().replace(b"1500", b"1000", 1))
    assert audit(pair, job.root, "full")["latest"]["step"] == 1000


def test_a_save_in_another_directory(pair, tmp_path):
    write_bundle(tmp_path / "other/ckpt-5")
    write_state(tmp_path / "run", ["../other/ckpt-5"])
    audit(pair, tmp_path / "run", "full")
    assert audit(pair, tmp_path / "run", "reused")["latest"]
    (tmp_path / "other/ckpt-5.index").unlink()
    assert not audit(pair, tmp_path / "run", "full")["latest"]


def test_records_in_the_directory_above(pair, job):
    (pins := job.root.parent / ".ckptctl/pins").mkdir(parents=True)
    (pins / "500.json").write_text("{")
    assert "bad-record" in [f["code"] for f in audit(pair, job.root, "full")["findings"]]


def test_the_limits_are_judged_again(pair, job):
    def codes(**options):
        return [f["code"] for f in audit(pair, job.root, "reused", **options)["findings"]]

    assert codes(max_age="1m") == []
    pair.now, pair.free = pair.now + 100, 0
    assert codes(max_age="1m") == ["stale", "low-space"]
    pair.free = 10**12
    assert codes() == []


def test_a_job_stops_being_live(pair, job):
    pair.now += 1400
    assert audit(pair, job.root, "reused")["live"]
    pair.now += 200
    assert not audit(pair, job.root, "full")["live"]
    pair.now += 10**8
    audit(pair, job.root, "reused")
    pair.now = job.now + 10  # the clock is set back
    assert audit(pair, job.root, "full")["live"]


def test_timestamps_in_the_future_are_not_kept(pair, job):
    for pair.now in START, START + 1000:
        audit(pair, job.root, "full", stopped=True)


@pytest.mark.parametrize(
    "option",
    [{"stopped": True}, {"world_size": 2}, {"check": "files"}, {"exclude": "x"}],
    ids=str,
)
def test_other_options(pair, job, option):
    audit(pair, job.root, "full", **option)


def test_long_patterns_that_differ_at_their_end(pair, job):
    for end in "1", "2":
        audit(pair, job.root, "full", step_pattern=rf"(\d+)$|{'x' * 300}{end}")


def test_another_build(pair, job, monkeypatch, tmp_path):
    (top := tmp_path / "package").mkdir()
    monkeypatch.setattr(reuse, "__file__", str(top / "survey/reuse.py"))
    monkeypatch.setattr(reuse, "_code", reuse._code.__wrapped__)
    for _ in range(2):  # with no files to go by, as in a zip
        audit(pair, job.root, "full")
    (top / "__init__.py").write_text("0.1")
    audit(pair, job.root, "full")
    audit(pair, job.root, "reused")
    rewrite(top / "__init__.py", b"0.2")
    audit(pair, job.root, "full")
    (top / "model.py").write_text("")
    audit(pair, job.root, "full")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE audits SET content = replace(content, '1500', '1000')",
        "UPDATE audits SET content = x'ff', seal = 7",
        "UPDATE runs SET errors = 3",
        "UPDATE saves SET status = 'swept'",
        "DELETE FROM checkpoints",
        "DELETE FROM history",
        "INSERT INTO findings SELECT id, 0, 'stale', 'error', '', '', '[]', '[]' FROM runs",
        "INSERT INTO changes (run, id, position) SELECT path, 'a', 0 FROM runs",
    ],
)
def test_a_write_by_another_release_or_by_hand(pair, job, statement):
    edit(pair, statement)
    audit(pair, job.root, "full")
    audit(pair, job.root, "reused")


def test_a_history_that_the_next_audit_would_put_in_another_order(pair, job):
    for step in 100, 200:  # swept saves of one moment
        edit(pair, f"INSERT INTO history SELECT id, {step}, 'ckpt', {step}, 9, 0, NULL FROM runs")
    for _ in range(2):
        pair.audit(job.root)


def test_an_adapter_that_the_index_has_forgotten(pair, tmp_path):
    config = min((FIXTURES / "lineage-runs").glob("*/checkpoint-*/adapter_config.json"))
    run, pair.now = shutil.copytree(config.parent.parent, tmp_path / "run"), 2e9
    pair.audit(run)
    edit(pair, "DELETE FROM adapters")
    audit(pair, run, "full")


def test_a_declared_parent_that_has_moved_and_left_a_link(pair, job, tmp_path):
    parent = Job(tmp_path / "parent", ranks=0).train(1000).root
    ckptctl.lineage.link(job.root, parent, 500)
    audit(pair, job.root, "full")
    audit(pair, job.root, "reused")
    parent.symlink_to(parent.rename(tmp_path / "moved"))
    audit(pair, job.root, "full")
    assert [row[1] for row in rows(pair.db)["links"]] == [str(tmp_path / "moved")]


def test_a_run_is_freed_with_no_collection(job, monkeypatch):
    """The command line seldom collects, so a share's runs would pile up."""
    watches, real = [], watching.Watch.tree
    monkeypatch.setattr(watching.Watch, "tree", lambda w: watches.append(ref(w)) or real(w))
    gc.disable()
    try:
        ckptctl.audit(job.train(2000).root)
        assert [watch() for watch in watches] == [None]
    finally:
        gc.enable()


def test_a_failure_is_not_kept(job):
    watch = watching.Watch(Tree(LocalStorage()))
    with pytest.raises(StorageError):
        watch.tree().storage.read(f"{job.root}/absent")
    assert watch.answers() is None


def test_a_flat_listing_is_watched_too(job, monkeypatch):
    root = str(job.root)
    monkeypatch.setattr(LocalStorage, "list_tree", lambda own, path: {path: own.list(path)})
    watch = watching.Watch(Tree(LocalStorage()))
    (tree := Tree(watch.tree().storage)).preload(root)
    assert tree.stat(f"{root}/checkpoint") and watching.unchanged(
        Tree(LocalStorage()), watch.answers()
    )
    os.utime(job.root / "checkpoint")
    assert not watching.unchanged(Tree(LocalStorage()), watch.answers())


def test_a_store_whose_versions_are_only_times(tmp_path):
    storage, path = open_storage(f"memory://{tmp_path.name}/checkpoint", None)
    storage.export(path, b"1")
    watch = watching.Watch(Tree(storage))
    assert watch.tree().storage.read(path) == b"1"
    assert watch.answers() is None


def test_a_file_that_could_change_again_within_a_tick_of_its_clock(monkeypatch):
    now, waits = 1_800_000_000_500_000_000, []
    monkeypatch.setattr(time, "time_ns", lambda: now)
    monkeypatch.setattr(time, "sleep", waits.append)

    def is_kept(age):
        watch = watching.Watch(Tree(LocalStorage()))
        watch.proof.trust(0.0, str(now - age))
        return watch.answers() is not None

    assert is_kept(25 * 10**8) and not is_kept(5 * 10**8)  # whole seconds
    assert not is_kept(-(10**9))
    assert is_kept(10**8) and not waits
    assert is_kept(10**6) and waits == [0.009]


def test_the_files_of_a_long_series_on_a_slow_disk_are_not_held(tmp_path):
    names = [f"{n}.index" for n in range(300)]
    for name in names:
        (tmp_path / name).touch()
    with disks.slow():
        listing = LocalStorage().list(str(tmp_path))
        assert {size for size, _, _ in listing.stamps(names)} == {0}
        (tmp_path / names[-1]).write_text("1")
        assert listing.files[names[-1]].size == 1
