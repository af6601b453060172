"""Waiting for a run's lock."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptctl.errors import StorageError
from ckptctl.records import lock
from ckptctl.storage.local import LocalStorage
from tests.jobs import write_series
from tests.support import cli

THEIRS = ".ckptctl/lock.node7-0123abcd.999999.abcdef.json"


def hold(run):
    (run / THEIRS).parent.mkdir(exist_ok=True)
    (run / THEIRS).touch()
    return run / THEIRS


@pytest.mark.parametrize(
    "command",
    [
        "prune RUN --keep-last 1 --apply",
        "repair RUN --apply",
        "undo RUN --apply",
        "empty-trash RUN",
        "pin RUN 3",
        "unpin RUN 3",
        "lineage link CHILD RUN@3",
    ],
)
def test_every_command_that_locks_can_wait(command, tmp_path, monkeypatch):
    run, child = write_series(tmp_path / "run", [1, 2, 3]), write_series(tmp_path / "child", [4])
    cli("prune", run, "--keep-last", 2, "--trash", "--apply")
    args = [w.replace("RUN", str(run)).replace("CHILD", str(child)) for w in command.split()]
    theirs, pauses = hold(run), []

    def pause(_):
        pauses.append(1)
        if len(pauses) == 100:
            theirs.unlink()

    monkeypatch.setattr(lock.time, "sleep", pause)
    assert "--lock-wait" in cli(*args, code=5).stderr
    cli(*args, "--lock-wait", "5m")
    assert not theirs.exists()


def test_a_wait_ends_and_leaves_no_file(tmp_path):
    theirs = hold(write_series(tmp_path, [1]))
    assert "node7" in cli("pin", tmp_path, 1, "--lock-wait", "0.1s", code=5).stderr
    assert [*theirs.parent.iterdir()] == [theirs]
    assert "--lock-wait" in cli("pin", tmp_path, 1, "--lock-wait", "soon", code=2).stderr


def test_a_lock_that_expires_during_the_wait_is_taken(tmp_path, monkeypatch):
    theirs, long_ago = hold(tmp_path), time.time() - lock.EXPIRY - 5
    monkeypatch.setattr(lock.time, "sleep", lambda _: os.utime(theirs, (long_ago, long_ago)))
    with lock.Lock(LocalStorage(), str(tmp_path), 300):
        assert not theirs.exists()


def test_a_crowd_gets_through_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW", 0)
    inside, start = [], threading.Barrier(32)

    def take(number):
        start.wait()
        with lock.Lock(LocalStorage(), str(tmp_path), 300) as held:
            inside.append(number)
            held.confirm()
            assert inside == [number]
            inside.remove(number)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(take, range(32)))
    assert not [*tmp_path.rglob("*lock*")]


def test_a_taker_stops_only_a_holder_that_may_have_expired(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW", 0)
    with lock.Lock(LocalStorage(), str(tmp_path)) as held:
        hold(tmp_path)
        held.confirm()
        later = time.time() + lock.EXPIRY
        monkeypatch.setattr(lock.time, "time", lambda: later)
        with pytest.raises(StorageError, match="was lost"):
            held.confirm()
