"""Failures, kills, rivals and a full disk, for every format."""

import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import ckptctl
from ckptctl.records import lock
from ckptctl.storage.local import LocalStorage
from tests.changing.faults import EVERY_FORMAT, FORMATS, damaged_run, failing, run_until_killed
from tests.formats.trainers import SPECIMENS
from tests.jobs import Job, codes, latest, steps_on_disk, write_series
from tests.support import cli, cli_json, in_ci, tree, unavailable

COMMANDS = {
    "prune": ["prune", "--keep-last", 1, "--apply", "--stopped"],
    "trash": ["prune", "--keep-last", 1, "--trash", "--apply", "--stopped"],
    "repair": ["repair", "--apply", "--stopped"],
    "undo": ["undo", "--apply", "--stopped"],
}
SWEPT = ("tensorflow", "dcp-2rank")


def shape(root):
    """Directories count too: an empty one is a save to some trainers."""
    found = (p.relative_to(root) for p in root.rglob("*") if p.is_dir())
    return tree(root), sorted(p for p in found if ".ckptctl" not in p.parts)


def points(name):
    """Where to stop a change: a rising sample, or in CI everywhere for one format of each kind."""
    if os.environ.get("EVERY_FAULT") or (os.environ.get("CI") and name in SWEPT):
        return itertools.count(1)
    return itertools.accumulate(itertools.count(2 + len(name) % 3, in_ci(3, 9)))


class Trial:
    def __init__(self, name, command, tmp_path):
        self.command, self.run = command, tmp_path / "run"
        self.template = damaged_run(name, tmp_path / "template")
        self.original, self.step = shape(self.template), latest(self.template)
        # No index, which is not under test here and would double the time.
        self.args = [*COMMANDS[command], self.run, "--db", tmp_path]
        if command == "undo":
            cli(*COMMANDS["trash"], self.template)
        self.reset()
        cli(*self.args)
        self.expected = shape(self.run)
        assert self.expected != shape(self.template)

    def reset(self):
        shutil.rmtree(self.run, ignore_errors=True)
        shutil.copytree(self.template, self.run)

    def recover(self):
        assert ckptctl.latest(self.run).step == self.step
        # An undo that had recorded its end has nothing more to take back.
        assert cli(*self.args, code=None).exit_code in ((0, 2) if self.command == "undo" else (0,))
        assert shape(self.run) == self.expected
        assert not list(self.run.rglob("*lock*"))
        if self.command in ("trash", "repair"):
            cli(*COMMANDS["undo"], self.run)
            assert shape(self.run) == self.original


@pytest.mark.parametrize("command", ["prune", "repair"])
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_failure_at_every_storage_operation(name, command, tmp_path):
    trial = Trial(name, command, tmp_path)
    before = shape(trial.template)
    for at in points(name):
        trial.reset()
        with failing(LocalStorage, at, forever=at % 2) as seen:
            code = cli(*trial.args, code=None).exit_code
        if len(seen) < at:
            break
        assert code in (0, 5, 6)
        assert code == 6 or shape(trial.run) == (trial.expected if code == 0 else before)
        trial.recover()
    assert at > 20


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_kill_9_at_every_change_to_the_disk(name, command, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.changing.faults", "ckptctl.api.prune", "ckptctl.cli"])
    trial = Trial(name, command, tmp_path)
    for at in points(name):
        trial.reset()
        child = context.Process(target=run_until_killed, args=(trial.args, at))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        trial.recover()
    assert at > 5


@pytest.mark.parametrize("name", FORMATS)
def test_every_store_with_an_interruption(name, store, tmp_path):
    interrupt_on(store, name, tmp_path)


@pytest.mark.parametrize("name", SPECIMENS)
def test_every_other_format_on_s3_with_an_interruption(name, s3_store, tmp_path):
    interrupt_on(s3_store, name, tmp_path)


def test_saves_that_are_files_on_every_store_with_an_interruption(store, tmp_path):
    interrupt_on(store, "files", tmp_path)


def interrupt_on(store, name, tmp_path):
    from ckptctl.storage import open_storage

    local = damaged_run(name, tmp_path / "local")
    url = store.upload(local, "lr[0.1]")
    assert latest(url, *store.args) == latest(local)
    storage = type(open_storage(url, store.options)[0])
    real, calls = storage.delete, []

    def dying(self, root, files):
        calls.extend(file for file in files if ".ckptctl" not in file.path)
        if len(calls) > len(files) and ".ckptctl" not in files[0].path:
            raise ckptctl.StorageError("The connection dropped.")
        return real(self, root, files)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "delete", dying)
        cli(*COMMANDS["prune"], url, *store.args, code=6)
    assert latest(url, *store.args) == latest(local)
    for command in ("prune", "repair", "undo"):
        cli(*COMMANDS[command], local)
        cli(*COMMANDS[command], url, *store.args)
        assert store.tree("lr[0.1]") == tree(local)


def test_a_pin_made_after_a_kill_holds(tmp_path):
    Job(tmp_path).train(3000)
    real = LocalStorage.changed

    def dying(self, root, files):
        if "1000" in files[0].path:
            raise KeyboardInterrupt
        return real(self, root, files)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStorage, "changed", dying)
        cli(*COMMANDS["prune"], tmp_path, code=6)
    assert codes(tmp_path) == ["unfinished"]
    cli("pin", tmp_path, 2000)
    cli(*COMMANDS["prune"], tmp_path)
    assert (steps_on_disk(tmp_path), codes(tmp_path)) == ([2000, 3000], [])
    for file in tmp_path.glob("ckpt-2000.*"):  # it was planned once, and its loss is still damage
        file.unlink()
    statuses = [c["status"] for c in cli_json("ls", tmp_path)["runs"][0]["checkpoints"]]
    assert "pruned" not in statuses


def test_prunes_at_once_do_no_harm(tmp_path):
    for name in ("alone", "raced"):
        Job(tmp_path / name, ranks=6).train(30000)
    cli(*COMMANDS["prune"], tmp_path / "alone")
    command = [sys.executable, "-m", "ckptctl", *map(str, COMMANDS["prune"]), tmp_path / "raced"]
    rivals = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(4)]
    exits = [rival.wait() for rival in rivals]
    assert 0 in exits and set(exits) <= {0, 5}
    assert tree(tmp_path / "raced") == tree(tmp_path / "alone")


def test_a_held_lock_stops_every_change(store, tmp_path):
    from ckptctl.storage import open_storage

    url = store.upload(write_series(tmp_path / "run", [1, 2]), "run")
    before = store.tree()
    with lock.Lock(*open_storage(url, store.options)):
        assert "locked by process" in cli(*COMMANDS["prune"], url, *store.args, code=5).stderr
        cli("prune", url, "--keep-last", 1, *store.args)
    assert store.tree() == before


def test_another_hosts_lock_expires(tmp_path):
    write_series(tmp_path, [1, 2])
    theirs = tmp_path / ".ckptctl/lock.node7-0123abcd.999999.abcdef.json"
    theirs.parent.mkdir()
    theirs.touch()
    assert "node7" in cli(*COMMANDS["prune"], tmp_path, code=5).stderr
    long_ago = time.time() - lock.EXPIRY - 5
    os.utime(theirs, (long_ago, long_ago))
    cli(*COMMANDS["prune"], tmp_path)
    assert steps_on_disk(tmp_path) == [2]


def test_a_holder_that_lost_its_lock_stops(tmp_path, monkeypatch):
    write_series(tmp_path, [1, 2, 3])
    monkeypatch.setattr(lock, "_RENEW", 0)
    real = LocalStorage.changed

    def expired(self, root, files):
        next(tmp_path.glob(".ckptctl/lock.*")).unlink()
        return real(self, root, files)

    monkeypatch.setattr(LocalStorage, "changed", expired)
    assert "lock" in cli(*COMMANDS["prune"], tmp_path, code=6).stderr
    assert steps_on_disk(tmp_path) == [1, 2, 3]


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(request, tmp_path):
    """On ext4 even a new directory needs a free block."""
    disk, image = tmp_path / "disk", tmp_path / "image"
    disk.mkdir()
    commands = [["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]]
    if request.param == "ext4":
        commands = [["mkfs.ext4", "-q", "-m0", image, "16M"], ["mount", "-o", "loop", image, disk]]
    try:
        for command in commands:
            subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        unavailable(f"cannot mount {request.param}: needs root")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_disk_that_is_completely_full(name, small_disk, tmp_path):
    roomy = damaged_run(name, tmp_path / "roomy")
    run = damaged_run(name, small_disk / "run")
    for size in (1 << 20, 4096, 1):
        with pytest.raises(OSError, match="No space"):
            for number in itertools.count():
                (small_disk / f"filler-{size}-{number}").write_bytes(bytes(size))
    before = tree(run)
    cli(*COMMANDS["trash"], run, code=5)
    assert tree(run) == before
    cli(*COMMANDS["prune"], run, "--db", small_disk / "index.db")
    cli(*COMMANDS["prune"], roomy)
    assert shape(run) == shape(roomy)
    assert set(codes(run)) - {"low-space"} == set(codes(roomy))
