"""Threads start only on a disk that has proved slow, and change nothing but the time."""

import errno
import os
import re
import shutil
import threading
from itertools import cycle

import pytest

from ckptctl.changes import prune
from ckptctl.model import File
from ckptctl.storage import LocalStorage, pace, permissions, threads
from tests.changing import test_interruptions as interruptions
from tests.changing.faults import EVERY_FORMAT, damaged_run
from tests.changing.watching import records
from tests.formats.trainers import SPECIMENS
from tests.jobs import Job
from tests.slow.disks import operations, paths, run_until_killed, slow
from tests.support import cli, tree

PRUNE = ("--keep-last", 1, "--stopped", "--apply")


def proves_slow(monkeypatch, waits):
    """`waits`: each call with its seconds, over and over."""
    clock, gauge = [0.0], pace.Pace()
    monkeypatch.setattr(pace, "SLOW_SECONDS", 0.00025)
    monkeypatch.setattr(pace, "perf_counter", lambda: clock[0])
    calls = {name: lambda wait: clock.append(clock.pop() + wait) for name, _ in waits}
    for _, (name, wait) in zip(range(200), cycle(waits)):
        gauge.timed(calls[name], wait)
    return gauge.slow


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ([("stat", 1e-3)], True),
        ([("stat", 1e-5)], False),
        ([("stat", 1e-5), ("stat", 0.1)], False),  # a busy machine
        ([("stat", 1e-5), ("stat", 1e-5), ("open", 1e-3)], True),  # NFS with its cache
    ],
)
def test_what_proves_a_disk_slow(waits, expected, monkeypatch):
    assert proves_slow(monkeypatch, waits) is expected


def test_a_quick_disk_gets_no_thread(tmp_path):
    run = Job(tmp_path / "runs/a", ranks=3).train(5000).root
    with operations("stat", "open", "unlink") as seen:
        cli("audit", run.parent)
        cli("prune", run, *PRUNE)
    assert {operation.thread for operation in seen} == {threading.get_ident()}


@pytest.mark.parametrize("call", ["stat", "open", "unlink"])
def test_a_slow_disk_has_several_operations_under_way(call, tmp_path, monkeypatch):
    run = Job(tmp_path / "run", ranks=1).train(10000).root
    real, both = getattr(os, call), threading.Barrier(2)
    waiting = {"ckpt-5000.index", "ckpt-5500.index"}

    def meet(path, *args, **kwargs):
        if (name := os.path.basename(path)) in waiting:
            waiting.remove(name)
            both.wait(timeout=20)
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, call, meet)
    with slow():
        cli("prune", run, *PRUNE) if call == "unlink" else cli("audit", run)
    assert not waiting and not both.broken


def test_threads_that_have_yet_to_begin_are_spare_for_the_next_map(monkeypatch):
    late, pool = [], threads.Threads()
    monkeypatch.setattr(threads, "start", lambda work, _: late.append(work))
    for _ in range(2):
        pool.map(str, range(100))
    assert len(late) == 2 * (threads.WIDTH - 1)
    while late:
        late.pop()()
    pool.map(str, range(100))
    assert len(late) == threads.WIDTH - 1


def test_looking_ahead_spares_a_large_directory_and_keeps_each_error(tmp_path):
    for number in range(400):
        (tmp_path / str(number)).touch()
    with slow(), operations("stat") as seen:
        files = LocalStorage().list(str(tmp_path)).files
        assert [files[name].size for name in "01234"] == [0] * 5 and len(seen) == 5
        (tmp_path / "99").unlink()
        assert [files[name].size for name in "56789"] == [0] * 5 and len(seen) == 399
        with pytest.raises(Exception, match="99: No such file"):
            files["99"]


def test_a_folder_of_every_format_gives_the_same_with_threads(tmp_path):
    def outcome(threaded):
        top = tmp_path / "runs"
        shutil.rmtree(top, ignore_errors=True)
        runs = [damaged_run(name, top / name) for name in EVERY_FORMAT]
        commands = [("audit", top), *(("latest", run) for run in runs)]
        commands += [("prune", top, *PRUNE, "--formats", "all", "--include-doubtful")]
        with slow(threaded):
            index = ("--db", tmp_path / f"{threaded}.db", "--json")
            results = [cli(*command, *index, code=None) for command in commands]
        # The clock, and the times of the files that were cut, differ between the two.
        said = [re.sub(r"\d+\.\d+|\d{4}-[\d:T-]+", "", r.stdout + r.stderr) for r in results]
        return said, [r.exit_code for r in results], tree(top), sorted(top.rglob("*/"))

    assert outcome(True) == outcome(False)


@pytest.mark.parametrize("name", ["megatron", "orbax", "accelerate"])
def test_threads_keep_the_record_first_and_each_saves_order(name, tmp_path, monkeypatch):
    run, planned, remove = SPECIMENS[name].copy(tmp_path / "run"), [], prune.Remover.remove

    def noting(remover, units):
        assert [record["stage"] for record in records(run)] == ["started"]
        planned.extend([file.path for file in save.files] for unit in units for save in unit)
        remove(remover, units)

    monkeypatch.setattr(prune.Remover, "remove", noting)
    # The order that threads could give at worst.
    monkeypatch.setattr(threads.Threads, "map", lambda _, f, all: [*map(f, all[::-1])][::-1])
    with slow(), operations("unlink") as seen:
        cli("prune", run, *PRUNE, "--include-doubtful")
    assert planned
    for files in planned:
        gone = [path for path in paths(seen) if path in files]
        shapes = [[re.sub(r"[0-9a-f]{16,}|\d+", "", path) for path in own] for own in (gone, files)]
        assert gone[0] == files[0] and shapes[0] == shapes[1]


def test_the_shards_of_ranks_go_in_one_round():
    names = ["notes", "model_0", "model_1", "model_10", "optim_0"]
    saves = [[File(f"/run/{save}/{name}", 1, 0, "") for name in names] for save in "ab"]
    assert [len(files) for files in prune.rounds(saves)] == [2, 6, 2]


def test_a_marker_that_stays_keeps_its_save_under_threads(tmp_path, monkeypatch):
    job, unlink = Job(tmp_path / "run", ranks=2).train(5000), os.unlink

    def refusing(name, **where):
        if name == "ckpt-3000.index":
            raise OSError(errno.EACCES, "Permission denied")
        unlink(name, **where)

    monkeypatch.setattr(os, "unlink", refusing)
    with slow():
        cli("prune", job.root, *PRUNE, code=6)
    assert len([*job.root.glob("ckpt-3000.*")]) == 2 and not [*job.root.glob("ckpt-3500.*")]
    assert [record["stage"] for record in records(job.root)] == ["started"]


def test_no_file_moves_into_a_directory_before_that_has_its_rights(tmp_path, monkeypatch):
    (tmp_path / "save").mkdir()
    for name in "ab":
        (tmp_path / "save" / name).touch()
    storage, make, early = LocalStorage(), permissions.make_directory, []

    def move(name):
        storage.move(str(tmp_path), f"{tmp_path}/save/{name}", f"{tmp_path}/trash/{name}")

    def overtaken(*args):
        make(*args)
        if not rival.ident:
            rival.start()
            rival.join(0.1)
            early.extend((tmp_path / "trash").iterdir())

    rival = threading.Thread(target=move, args="b")
    monkeypatch.setattr(permissions, "make_directory", overtaken)
    move("a")
    rival.join()
    assert not early and sorted(os.listdir(tmp_path / "trash")) == ["a", "b"]


def test_a_limit_on_threads_only_slows_it(tmp_path, monkeypatch):
    for name in "abc":
        Job(tmp_path / name).train(3000)
    expected = cli("latest", tmp_path / "a").stdout

    def refused(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "start", refused)
    with slow():
        assert cli("audit", tmp_path).stdout.count("3000") >= 3
        assert cli("latest", tmp_path / "a").stdout == expected


def test_a_kill_among_threads_leaves_what_the_next_command_finishes(tmp_path, monkeypatch):
    monkeypatch.setattr(interruptions, "run_until_killed", run_until_killed)
    interruptions.test_kill_9_at_every_change_to_the_disk("verl-ppo", "prune", tmp_path)
