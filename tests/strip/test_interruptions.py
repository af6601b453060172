"""A strip that is stopped anywhere leaves whole weights and no damage, and can be finished."""

import itertools
import multiprocessing
import os
import shutil
import signal
from unittest import mock

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import DiskFull, open_storage
from ckptctl.storage.local import LocalStorage
from tests.changing.faults import failing, run_until_killed
from tests.strip import helpers as s
from tests.support import cli, cli_json

EVERY = bool(os.environ.get("EVERY_FAULT"))


class Trial:
    def __init__(self, name, tmp_path, *options):
        self.template, self.run = s.copy(name, tmp_path / "template"), tmp_path / "run"
        self.db = tmp_path  # no index, which is not under test here and would double the time
        self.args = ["strip", self.run, *s.STRIP, *options, "--db", tmp_path]
        self.original, self.trash = s.shape(self.template), "--trash" in options
        self.reset()
        cli(*self.args)
        self.expected = s.shape(self.run)

    def reset(self):
        shutil.rmtree(self.run, ignore_errors=True)
        shutil.copytree(self.template, self.run)

    def recover(self):
        shape, found = s.shape(self.run), s.complaints(self.run, db=self.db)
        assert found <= {"unfinished"}
        assert found or shape in (self.original, self.expected)
        cli(*self.args)
        assert s.shape(self.run) == self.expected
        assert not s.complaints(self.run, db=self.db)
        if self.trash:
            cli("undo", self.run, "--apply", "--db", self.db)
            assert s.shape(self.run) == self.original


def points(name, stride):
    return itertools.count(1) if EVERY else itertools.count(1 + len(name) % stride, stride)


@pytest.mark.parametrize("name", s.EVERY_RUN if EVERY else ["deepspeed-experts", "trainer-zero2"])
def test_a_failure_at_every_storage_operation(name, tmp_path):
    trial = Trial(name, tmp_path)
    for at in points(name, 1 if name == "deepspeed-experts" else 9):
        trial.reset()
        with failing(LocalStorage, at, forever=at % 2) as seen:
            code = cli(*trial.args, code=None).exit_code
        if len(seen) < at:
            break
        assert code in (0, 5, 6)
        assert code == 6 or s.shape(trial.run) == (trial.original if code else trial.expected)
        trial.recover()
    assert at > 20


def killed(args, at):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.changing.faults", "ckptctl.api.strip", "ckptctl.cli"])
    child = context.Process(target=run_until_killed, args=(args, at))
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return bool(child.exitcode)


@pytest.mark.parametrize("options", [(), ("--trash",)] if EVERY else [("--trash",)])
@pytest.mark.parametrize("name", s.EVERY_RUN if EVERY else ["verl", "accelerate", "orbax"])
def test_kill_9(name, options, tmp_path):
    trial = Trial(name, tmp_path, *options)
    for at in points(name, 29 if name == "verl" else 11):
        trial.reset()
        if not killed(trial.args, at):
            break
        trial.recover()
    assert at > 5


@pytest.mark.parametrize("name", s.EVERY_RUN if EVERY else ["trainer"])
def test_kill_9_in_an_undo(name, tmp_path):
    trial = Trial(name, tmp_path, "--trash")
    undo = ["undo", trial.run, "--apply", "--db", tmp_path]
    for at in points(name, 9):
        trial.reset()
        cli(*trial.args)
        if not killed(undo, at):
            break
        assert s.complaints(trial.run, db=tmp_path) <= {"unfinished"}
        assert cli(*undo, code=None).exit_code in (0, 2)
        assert s.shape(trial.run) == trial.original
    assert at > 5


def half_stripped(tmp_path, monkeypatch, *options):
    """Step 10 has lost its optimizer and nothing else."""
    run = s.copy("trainer", tmp_path / "run")
    real = LocalStorage.mark

    def mark(self, root, path, data):
        if "stripped-" in path.rpartition("/")[2]:
            raise KeyboardInterrupt
        real(self, root, path, data)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "mark", mark)
        cli("strip", run, *s.STRIP, *options, code=6)
    assert s.statuses(run) == ["weights-only", *["consistent"] * 3]
    return run


def test_a_pin_made_after_a_kill_holds(tmp_path, monkeypatch):
    run = half_stripped(tmp_path, monkeypatch)
    cli("pin", run, 20)
    assert s.strip(run)[0] == [10, 30]
    assert cli_json("log", run)["changes"][0]["steps"] == [10, 30]


def test_a_strip_that_is_given_up_is_logged_as_far_as_it_got(tmp_path, monkeypatch):
    run = half_stripped(tmp_path, monkeypatch)
    cli("undo", run, "--give-up", "--apply")
    assert cli_json("log", run)["changes"][0]["steps"] == [10]
    assert not s.complaints(run)


def test_an_unfinished_trash_stops_a_strip_for_good_until_it_is_emptied(tmp_path, monkeypatch):
    run = half_stripped(tmp_path, monkeypatch, "--trash")
    assert "strip --trash" in cli("strip", run, *s.STRIP, code=5).stderr
    cli("empty-trash", run)
    assert s.strip(run)[0] == [10, 20, 30]
    assert s.statuses(run) == [*["weights-only"] * 3, "consistent"] and not s.complaints(run)


def test_on_a_full_disk_the_oldest_state_makes_room_for_the_record(tmp_path, monkeypatch):
    run, real = s.copy("trainer", tmp_path / "run"), LocalStorage.write

    def write(self, *args):
        if (run / "checkpoint-10/optimizer.pt").exists():
            raise DiskFull("No space left on device.")
        real(self, *args)

    monkeypatch.setattr(LocalStorage, "write", write)
    cli("strip", run, *s.STRIP, "--trash", code=5)
    assert s.strip(run)[0] == [10, 20, 30]
    assert not s.complaints(run)


def test_every_store_with_an_interruption(store, tmp_path):
    url = store.upload(s.copy("trainer-zero2", tmp_path / "template"), "run")
    settings, before = {"storage_options": dict(store.options)}, store.tree("run")
    args = ["strip", url, *s.STRIP, "--trash", *store.args]
    kind = type(open_storage(url, dict(store.options))[0])
    real, moves = kind.move, []

    def move(self, *paths):
        moves.append(paths)
        if len(moves) == 3:
            raise StorageError("Injected failure.")
        real(self, *paths)

    with mock.patch.object(kind, "move", move):
        cli(*args, code=6)
    assert s.complaints(url, **settings) == {"unfinished"}
    cli(*args)
    assert s.statuses(url, **settings) == ["weights-only", "consistent"]
    cli("undo", url, "--apply", *store.args)
    assert {p: v for p, v in store.tree("run").items() if ".ckptctl/" not in p} == before
