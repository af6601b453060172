"""Whatever fails, each checkpoint is whole in one place, and the same command finishes the job."""

import itertools
import multiprocessing
import os
import shutil
import signal
from unittest import mock

import pytest

import ckptctl
from ckptctl.records import journal, receipts
from ckptctl.storage import DiskFull, LocalStorage
from ckptctl.storage.uploads import DiskUpload
from tests.archive.helpers import KEEP_ONE, exact, make, place, problems, statuses
from tests.changing.faults import failing, run_until_killed
from tests.jobs import SHARD, write_series
from tests.support import cli, tree

COMMANDS = {"rules": ["--keep-last", 1], "whole": ["--whole-run"], "restore": ["--whole-run"]}


def points(stride):
    return itertools.count(1, 1 if os.environ.get("EVERY_FAULT") else stride)


class Trial:
    def __init__(self, name, command, tmp_path):
        self.top, self.template, self.command = tmp_path / "top", tmp_path / "template", command
        self.run, self.cold = self.top / "run", self.top / "cold"
        write_series(self.run, [1, 2, 3]) if name == "series" else make(name, self.run)
        self.original = exact(self.run)
        self.saves = [
            [os.path.relpath(save.path, self.run) for save in row.saves]
            for row in ckptctl.ls(self.run).runs[0].checkpoints
        ]
        self.step = ckptctl.latest(self.run).step
        # No index, which is not under test here and would double the time.
        self.db = tmp_path
        common = ["--apply", "--db", self.db]
        self.args = ["archive", self.run, "--to", self.cold, *COMMANDS[command], *common]
        self.back = ["restore", self.run, *common]
        if command == "restore":
            cli(*self.args)
            self.args = self.back
        shutil.copytree(self.top, self.template)
        self.before = tree(self.run)
        cli(*self.args)
        self.expected = tree(self.top)

    def reset(self):
        shutil.rmtree(self.top)
        shutil.copytree(self.template, self.top)

    def recover(self):
        places = [tree(self.run), *map(tree, self.cold.glob("*"))]
        for saves in self.saves:
            starts = tuple(f"{save}{end}" for save in saves for end in "./")
            own = {n: v[0] for n, v in self.original.items() if f"{n}/".startswith(starts)}
            assert own and any(own.items() <= found.items() for found in places)
        try:
            assert ckptctl.latest(self.run).step == self.step
        except ckptctl.NoUsableCheckpoint:
            assert self.command != "rules"
        cli(*self.args)
        assert tree(self.top) == self.expected
        assert not any(change.unfinished for change in journal.read(LocalStorage(), str(self.run)))
        steps = [row.step for row in ckptctl.ls(self.run, db=self.db).runs[0].checkpoints]
        assert len(steps) == len(self.saves)
        if self.command != "restore":
            cli(*self.back)
        assert exact(self.run) == self.original


@pytest.mark.parametrize(
    ("name", "command", "stride"),
    [("series", "rules", 1), ("series", "restore", 11), ("megatron-legacy", "whole", 41)],
)
def test_a_failure_at_every_storage_operation(name, command, stride, tmp_path):
    trial = Trial(name, command, tmp_path)
    for at in points(stride):
        trial.reset()
        with failing(LocalStorage, at, forever=at % 2) as seen:
            code = cli(*trial.args, code=None).exit_code
        if len(seen) < at:
            break
        assert code in (0, 5, 6)
        assert code != 5 or tree(trial.run) == trial.before
        trial.recover()
    assert at > 40


@pytest.mark.parametrize(
    ("name", "command", "stride"),
    [("tensorflow", "rules", 13), ("hf-2rank", "whole", 37), ("deepspeed", "restore", 29)],
)
def test_kill_9(name, command, stride, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.changing.faults", "ckptctl.api.archive", "ckptctl.cli"])
    trial = Trial(name, command, tmp_path)
    for at in points(stride):
        trial.reset()
        child = context.Process(target=run_until_killed, args=(trial.args, at))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        trial.recover()
    assert at > 2 * stride


@pytest.mark.parametrize(("step", "code"), [(1, 5), (2, 6)])
@pytest.mark.parametrize("fault", ["full", "byte"])
def test_a_destination_that_is_full_or_changes_a_byte(fault, step, code, tmp_path):
    trial, put = Trial("series", "rules", tmp_path), DiskUpload.put
    trial.reset()

    def faulty(upload, number, data):
        if upload._name != f"ckpt-{step}{SHARD}":
            return put(upload, number, data)
        if fault == "full":
            upload._stream = open("/dev/full", "wb", buffering=0)  # noqa: SIM115
            upload._open.enter_context(upload._stream)
        return put(upload, number, data[:-1] + bytes([data[-1] ^ 1]))

    with mock.patch.object(DiskUpload, "put", faulty):
        said = cli(*trial.args, code=code).stderr
    assert ("No space left" if fault == "full" else "differs") in said
    assert not list(trial.cold.rglob(f"*ckpt-{step}*"))
    assert statuses(trial.run)[step] == "consistent"
    trial.recover()


def test_a_run_on_a_full_disk_makes_room_for_its_record(tmp_path):
    run, write = write_series(tmp_path / "run", [1, 2, 3, 4]), LocalStorage.write
    before = exact(run)

    def full(storage, root, path, data):
        if root == str(run) and (run / "ckpt-2.index").exists():
            raise DiskFull("No space left.")
        write(storage, root, path, data)

    with mock.patch.object(LocalStorage, "write", full):
        ckptctl.archive(run, KEEP_ONE, to=tmp_path / "cold", apply=True)
    assert problems(tmp_path / "cold") == []
    ckptctl.restore(run, apply=True)
    assert exact(run) == before


def test_the_resume_point_never_goes_to_make_room(tmp_path):
    """With neither it nor a record, the run would read as one that never saved."""
    run, write = write_series(tmp_path / "run", [1, 2]), LocalStorage.write

    def full(storage, root, path, data):
        if root == str(run):
            raise DiskFull("No space left.")
        write(storage, root, path, data)

    with mock.patch.object(LocalStorage, "write", full):
        said = cli("archive", run, "--to", tmp_path / "cold", "--whole-run", "--apply", code=6)
    assert ckptctl.latest(run).step == 2
    assert "--from" in said.stderr


def test_the_original_stays_until_its_record_is_written(tmp_path):
    run = write_series(tmp_path / "run", [1, 2])
    before = tree(run)
    with mock.patch.object(journal, "write", side_effect=ckptctl.StorageError("No.")):
        cli("archive", run, "--to", tmp_path / "cold", "--keep-last", 1, "--apply", code=5)
    assert tree(run) == before
    assert receipts.read(LocalStorage(), str(place(tmp_path / "cold")))


def test_a_save_that_changes_while_it_is_copied_stays(tmp_path):
    run, put = write_series(tmp_path / "run", [1, 2, 3]), DiskUpload.put

    def meanwhile(upload, number, data):
        if upload._name == f"ckpt-1{SHARD}":
            os.utime(run / upload._name)
        put(upload, number, data)

    with mock.patch.object(DiskUpload, "put", meanwhile):
        (done,) = ckptctl.archive(run, KEEP_ONE, to=tmp_path / "cold", apply=True).runs
    assert [one.step for one in done.remove] == [2]
    assert statuses(run) == {1: "consistent", 2: "archived", 3: "consistent"}
    assert statuses(done.to) == {2: "consistent"}


def test_a_job_that_starts_during_a_retirement_keeps_its_resume_point(tmp_path):
    run, put = write_series(tmp_path / "run", [1, 2]), DiskUpload.put

    def meanwhile(upload, number, data):
        (run / f"ckpt-3{SHARD}").write_bytes(b"begun")
        put(upload, number, data)

    with mock.patch.object(DiskUpload, "put", meanwhile):
        said = cli("archive", run, "--to", tmp_path / "cold", "--whole-run", "--apply", code=6)
    assert "was written meanwhile" in said.stderr
    assert ckptctl.latest(run).step == 2
