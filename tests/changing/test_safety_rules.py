"""Rules that keep a file. Each test is built so that no other rule would keep it."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import ckptctl
from ckptctl.errors import StorageError, Unfinished
from ckptctl.storage.local import LocalStorage
from tests.changing.faults import FORMATS, damaged_run
from tests.formats.helpers import START, date
from tests.jobs import SHARD, Job, steps_on_disk, write_series, write_state
from tests.support import tree

MARKERS = {
    "tensorflow": "ckpt-500.index",
    "verl-ppo": "global_step_30/data.pt",
    "dcp-2rank": "step-10/.metadata",
    "hf-2rank": "checkpoint-10/trainer_state.json",
}


def prune(run, **options):
    return ckptctl.prune(run, ckptctl.Policy(keep_last=1), apply=True, **options)


def trash(run):
    return {path: path.read_bytes() for path in run.glob(".ckptctl/trash/**/*") if path.is_file()}


@contextmanager
def stuck(path):
    """This one file can be neither deleted nor moved."""
    delete, move = LocalStorage.delete, LocalStorage.move

    def deleting(self, root, files):
        failed = {file.path: "injected failure" for file in files if file.path == str(path)}
        return failed | delete(self, root, [file for file in files if file.path not in failed])

    def moving(self, root, source, target):
        if source == str(path):
            raise StorageError("Injected failure.")
        move(self, root, source, target)

    with mock.patch.multiple(LocalStorage, delete=deleting, move=moving):
        yield


@contextmanager
def stopping_after(moves):
    """Storage moves this many files, then no more, and the change is left unfinished."""
    move, seen = LocalStorage.move, []

    def moving(self, *args):
        seen.append(args)
        if len(seen) > moves:
            raise StorageError("Injected failure.")
        move(self, *args)

    with mock.patch.object(LocalStorage, "move", moving), pytest.raises(Unfinished):
        yield


def test_a_pointers_target_stays_though_it_is_older_than_the_latest(tmp_path):
    # The rank wrote step 1500 and died before its state file, so it still points at 1000.
    job = Job(tmp_path, ranks=1).train(1000).save(1500, only=[0]).save(1500, [1], listed=False)
    for step in 500, 1000:
        job.file(0, step, SHARD).unlink()
    assert ckptctl.latest(tmp_path).step == 1500
    prune(tmp_path, stopped=True)
    assert steps_on_disk(tmp_path / "iter_rank_00", "iter_rank_00") == [1000, 1500]
    assert job.file(1, 1000, SHARD).exists()


def test_a_checkpoint_stays_if_a_kept_one_needs_its_file(tmp_path):
    write_series(tmp_path, [100])
    shards = [tmp_path / f"ckpt-300-0000{n}-of-00002" for n in range(2)]
    for shard in shards:
        shard.write_bytes(b"a shard of a V1 save")
    write_state(tmp_path, [shards[0].name, "ckpt-100", "ckpt-300-?????-of-00002"])
    prune(tmp_path, stopped=True)
    assert steps_on_disk(tmp_path) == []
    assert all(shard.exists() for shard in shards)


def test_an_empty_leftover_stays_while_the_job_is_live(tmp_path):
    Job(tmp_path, ranks=0, start=time.time() - 1500).train(1500)
    staging = tmp_path / "ckpt-2000_temp"
    staging.mkdir()
    prune(tmp_path, leftovers=True, grace="0s")
    assert staging.is_dir()
    prune(tmp_path, leftovers=True, grace="0s", stopped=True)
    assert not staging.exists()


@pytest.mark.parametrize("target", ["ckpt-3_temp", "ckpt-3_temp/part-00000-of-00001.index"])
def test_a_leftover_stays_if_a_link_leads_to_it(tmp_path, target):
    write_series(tmp_path, [1])
    parts = [tmp_path / f"ckpt-{step}_temp/part-00000-of-00001.index" for step in (2, 3)]
    for part in parts:
        part.parent.mkdir()
        part.write_bytes(b"part")
        date(part, START)
    (tmp_path / "rescued").symlink_to(target)
    prune(tmp_path, leftovers=True, stopped=True)
    assert [part.exists() for part in parts] == [False, True]


@pytest.mark.parametrize("to_trash", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_data_stays_while_its_marker_cannot_be_removed(name, to_trash, tmp_path):
    run = damaged_run(name, tmp_path / "run")
    marker = Path(MARKERS[name])
    prefix = f"{marker.stem}." if name == "tensorflow" else f"{marker.parent}/"
    save = {path: data for path, data in tree(run).items() if path.startswith(prefix)}
    save.pop(f"{prefix}notes.txt", None)
    assert len(save) > 1
    with stuck(run / marker), pytest.raises(Unfinished):
        prune(run, trash=to_trash, stopped=True)
    assert save.items() <= tree(run).items()
    prune(run, trash=to_trash, stopped=True)
    assert not save.keys() & tree(run).keys()


@pytest.mark.parametrize("name", FORMATS)
def test_nothing_is_deleted_for_good_after_an_unfinished_move_to_the_trash(name, tmp_path):
    run = damaged_run(name, tmp_path / "run")
    original = tree(run)
    with stopping_after(1):
        prune(run, trash=True, stopped=True)
    before = tree(run), trash(run)
    with pytest.raises(StorageError):
        prune(run, stopped=True)
    assert (tree(run), trash(run)) == before
    ckptctl.undo(run, apply=True, stopped=True)
    assert tree(run) == original


@pytest.mark.parametrize("name", FORMATS)
def test_the_trash_is_not_emptied_during_an_unfinished_undo(name, tmp_path):
    run = damaged_run(name, tmp_path / "run")
    original = tree(run)
    prune(run, trash=True, stopped=True)
    with stopping_after(1):
        ckptctl.undo(run, apply=True, stopped=True)
    before = trash(run)
    with pytest.raises(StorageError):
        ckptctl.empty_trash(run, stopped=True)
    assert before and trash(run) == before
    ckptctl.undo(run, apply=True, stopped=True)
    assert tree(run) == original


@pytest.mark.parametrize("name", ["dcp-2rank", "hf-2rank"])
def test_the_trash_is_not_emptied_during_an_unfinished_repair(name, tmp_path):
    run = damaged_run(name, tmp_path / "run")
    original = tree(run)
    with stopping_after(1):
        ckptctl.repair(run, to=20, apply=True, stopped=True)
    before = trash(run)
    with pytest.raises(StorageError):
        ckptctl.empty_trash(run, stopped=True)
    assert before and trash(run) == before
    ckptctl.undo(run, apply=True, stopped=True)
    assert tree(run) == original


@pytest.mark.parametrize(
    ("name", "linked", "step"),
    [
        ("tensorflow", "iter_rank_00/checkpoint", 1000),
        ("tensorflow", "iter_rank_00", 1000),
        ("verl-ppo", "latest_checkpointed_iteration.txt", 20),
        ("dcp-2rank", "step-40", 20),
        ("hf-2rank", "checkpoint-40", 20),
    ],
)
def test_a_repair_that_would_go_through_a_link_changes_nothing(name, linked, step, tmp_path):
    run = damaged_run(name, tmp_path / "run")
    link, real = run / linked, tmp_path / "elsewhere" / linked
    real.parent.mkdir(parents=True)
    shutil.move(link, real)
    link.symlink_to(real)
    before = tree(tmp_path)
    with pytest.raises(StorageError):
        ckptctl.repair(run, to=step, apply=True, stopped=True)
    assert link.is_symlink() and tree(tmp_path) == before
