"""The log tells who changed a run, when and why, and never tells a secret."""

import json
import os
import pwd
import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

import ckptctl
from ckptctl.records import events
from ckptctl.session import Session
from ckptctl.storage import DiskFull
from ckptctl.storage.local import LocalStorage
from tests.changing.faults import FORMATS, damaged_run, failing
from tests.jobs import DATA_BYTES, INDEX_BYTES, Job, steps_on_disk, write_bundle, write_series
from tests.support import cli, cli_json, tree

SAVE = len(DATA_BYTES) + len(INDEX_BYTES)
APPLY = ("--apply", "--stopped")
DAY = 86400
NOW = datetime(2030, 1, 10, tzinfo=UTC).timestamp()


def log(*args, code=0):
    return cli_json("log", *args, code=code)["changes"]


def column(key, *args):
    return [entry[key] for entry in log(*args)]


def prune(path, *args, keep=1, code=0):
    return cli("prune", path, "--keep-last", keep, *APPLY, *args, code=code)


@pytest.fixture
def run(tmp_path):
    return write_series(tmp_path / "run", [1, 2, 3, 4])


@pytest.fixture
def clock(monkeypatch):
    return lambda time: monkeypatch.setattr(Session, "now", staticmethod(lambda: time))


def test_each_kind_of_change_is_told_in_order(run, clock):
    clock(NOW)
    cli("pin", run, 1, "--why", "the paper")
    prune(run, "--trash")
    cli("undo", run, *APPLY)
    cli("unpin", run, 1)
    prune(run, "--trash", keep=3)
    cli("empty-trash", run)
    prune(run, keep=2)
    cli("repair", run, "--to", 3, *APPLY)
    found = log(run)
    assert [(e["id"], e["kind"], e["status"], e["steps"], e["bytes"], e["of"]) for e in found] == [
        ("00000001-pin", "pin", "finished", [1], 0, []),
        ("00000002-trash", "prune", "undone", [2, 3], 2 * SAVE, []),
        ("00000003-undo", "undo", "finished", [2, 3], 2 * SAVE, ["00000002-trash"]),
        ("00000004-unpin", "unpin", "finished", [1], 0, []),
        ("00000005-trash", "prune", "emptied", [1], SAVE, []),
        ("00000006-empty-trash", "empty-trash", "finished", [1], SAVE, ["00000005-trash"]),
        ("00000007-prune", "prune", "finished", [2], SAVE, []),
        ("00000008-repair", "repair", "finished", [4], 0, []),
    ]
    me = pwd.getpwuid(os.geteuid()).pw_name, socket.gethostname()
    assert {(e["run"], e["time"], e["user"], e["host"]) for e in found} == {(str(run), NOW, *me)}
    assert all(e["command"].startswith(f"ckptctl {e['kind']} {run}") for e in found)
    assert (found[3]["why"], found[7]["resume_step"]) == ("the paper", 3)
    assert ckptctl.log(run).to_json()["changes"] == found
    shown = cli("log", run).stdout
    for words in (
        "2030-01-10 00:00:00 UTC",
        "pinned step 1 (the paper)",
        "trashed steps 2, 3",
        "took back 00000002-trash",
        "emptied the trash of 00000005-trash: step 1",
        "removed step 2",
        "repaired to resume at step 3, giving up step 4",
        f"{me[0]} on {me[1]}",
        "keep-last 2",
    ):
        assert words in shown


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_are_those_that_left_the_run(format, tmp_path):
    run = damaged_run(format, tmp_path / "run")
    for args in ("repair", run), ("prune", run, "--keep-last", 1):
        before = tree(run)
        cli(*args, *APPLY)
        gone = before.keys() - tree(run).keys()
        assert log(run)[-1]["bytes"] == sum(len(before[name]) for name in gone)
    assert gone


def test_on_each_store(store, run):
    url = store.upload(run, "run")
    cli("pin", url, 1, *store.args)
    prune(url, "--trash", *store.args)
    cli("empty-trash", url, *store.args)
    found = [(entry["kind"], entry["bytes"]) for entry in log(store.url, *store.args)]
    assert found == [("pin", 0), ("prune", 2 * SAVE), ("empty-trash", 2 * SAVE)]


def test_what_changes_nothing_leaves_no_entry(run):
    cli("prune", run, "--keep-last", 1)
    prune(run, keep=9)
    cli("repair", run, *APPLY)
    cli("unpin", run, 1)
    cli("pin", run, 77, code=2)
    cli("undo", run, *APPLY, code=2)
    cli("empty-trash", run)
    assert log(run) == [] and "No change is on record" in cli("log", run).stdout
    assert not (run / ".ckptctl").exists()
    cli("log", run / "absent", code=2)


def test_the_rules_are_those_that_applied_to_each_run(tmp_path):
    for name in ("runs/main", "runs/sweep"):
        write_series(tmp_path / name, [1, 2, 3, 4])
    policy = tmp_path / "p.toml"
    policy.write_text('keep-last = 2\n[[override]]\nruns = "sweep"\nkeep-last = 1\nkeep-step = [1]')
    cli("prune", tmp_path / "runs", "--policy", policy, "--include-unlisted", *APPLY)
    policy.unlink()
    assert column("rules", tmp_path / "runs") == [
        ["keep-last 2", "include-unlisted"],
        ["keep-last 1", "keep-step 1", "include-unlisted"],
    ]


def test_runs_merge_by_time_and_each_keeps_its_own_order(tmp_path, clock):
    a, b = (write_series(tmp_path / name, [1, 2, 3]) for name in "ab")
    for time, run, step in (10, b, 1), (30, a, 2), (20, a, 3), (40, b, 2):  # a's clock went back
        clock(NOW + time)
        cli("pin", run, step)
    assert column("steps", tmp_path, a) == [[1], [2], [3], [2]]
    assert column("run", tmp_path, "--exclude", "a") == [str(b)] * 2


def test_the_log_moves_with_the_run_and_outlives_its_saves(run, tmp_path):
    prune(run)
    moved = run.rename(tmp_path / "moved")
    assert column("run", moved / "checkpoint") == [str(moved)]
    for file in moved.glob("[!.]*"):
        file.unlink()
    assert column("steps", moved) == column("steps", tmp_path) == [[1, 2, 3]]


def test_a_rank_shows_its_runs_log_and_a_run_that_of_a_rank_once_alone(tmp_path):
    job = Job(tmp_path / "run").train(1000)
    rank = job.root / "iter_rank_00"
    alone = rank.rename(tmp_path / "alone")
    cli("pin", alone, 500)
    alone.rename(rank)
    cli("pin", job.root, 1000)
    assert column("steps", job.root) == [[500], [1000]]
    assert [1000] in column("steps", rank)


def test_a_run_shows_what_was_recorded_before_it_moved_down_a_level(run):
    cli("pin", run, 1)
    (run / "saves").mkdir()
    for file in run.glob("c*"):
        file.rename(run / "saves" / file.name)
    assert column("steps", run / "saves") == column("steps", run) == [[1]]


@pytest.mark.parametrize(
    ("since", "steps"),
    [
        ("36h", [3]),
        ("3 days ago", [2, 3]),
        ("2030-01-08", [2, 3]),
        ("2030-01-08 00:00:01 UTC", [3]),
        ("2030-01-08T00:30+01:00", [2, 3]),
        ("2031-01-01", []),
        (timedelta(days=10), [1, 2, 3]),
        (datetime(2030, 1, 9), [3]),
        (datetime(2030, 1, 9).date(), [3]),
    ],
)
def test_since(run, clock, since, steps):
    for step, days in (1, 9), (2, 2), (3, 1):
        clock(NOW - days * DAY)
        ckptctl.pin(run, step)
    clock(NOW)
    assert [entry.steps[0] for entry in ckptctl.log(run, since=since).changes] == steps


@pytest.mark.parametrize("since", ["", "7", "last week", "2030-13-01", "-1d"])
def test_a_bad_since_is_refused(run, since):
    assert "--since" in cli("log", run, f"--since={since}", code=2).stderr


def test_a_long_log_shows_its_end(run):
    for _ in range(52):
        ckptctl.pin(run, 1)
    shown = cli("log", run).stdout
    assert "00000002-pin" not in shown and "00000052-pin" in shown and "2 earlier" in shown
    assert "00000001-pin" in cli("log", run, "--all").stdout


def stored(run):
    return b"".join(file.read_bytes() for file in run.glob(".ckptctl/*/*.json"))


@pytest.mark.parametrize(
    "words",
    [
        ["--storage-option", "anything=hunter2"],
        ["--storage-option=anything=hunter2"],
        ["--storage-option", 'client_kwargs={"a": "b hunter2"}'],
        ["--token", "hunter2"],
        ["--password=two hunter2"],
        ["hub.api_key=two hunter2"],
        ["sftp://ada:hunter2@host/run"],
        ["az://box/run?sv=1&sig=hunter2"],
    ],
)
def test_no_secret_of_a_command_is_stored(run, words, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *words, "--steps", "5"])
    ckptctl.prune(run, ckptctl.Policy(keep_last=1), apply=True)
    (command,) = column("command", run)
    assert command.startswith("train.py ") and command.endswith(" --steps 5") and "***" in command
    assert b"hunter2" not in stored(run)


def test_no_secret_of_a_pins_reason_is_logged(run):
    cli("pin", run, 1, "--why", "see https://ada:hunter2@wiki/page")
    cli("unpin", run, 1)
    assert len(log(run)) == 2 and b"hunter2" not in stored(run)


def test_a_huge_or_odd_command_is_kept_short_and_printable(run):
    words = ["mine\x1b[2J\udcff", *(f"runs/{n}" for n in range(5000)), "--apply"]
    ckptctl.pin(run, 1, why="\x1b[2J\udcff", command=words)
    (command,) = column("command", run)
    assert len(command) < 2100 and command.endswith("--apply")
    shown = cli("log", run)
    assert "\x1b" not in shown.stdout and not shown.stderr


def test_a_user_with_no_name(run, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.delenv("USER", raising=False)
    cli("pin", run, 1)
    assert column("user", run) == [f"uid {os.geteuid()}"]


def test_a_prune_that_is_finished_by_another_tells_of_both(run, monkeypatch, clock):
    real = LocalStorage.delete

    def delete(self, root, files):
        stuck = {file.path: "Busy" for file in files if "ckpt-2.data" in file.path}
        return stuck | real(self, root, [file for file in files if file.path not in stuck])

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "delete", delete)
        for days in 5, 4, 3, 2:
            clock(NOW - days * DAY)
            prune(run, code=6)
    assert column("status", run) == ["unfinished"]
    clock(NOW)
    prune(run, keep=2)
    (entry,) = log(run, "--since", "1d")
    assert (entry["status"], entry["steps"], entry["bytes"]) == ("finished", [1, 2, 3], 3 * SAVE)
    assert (entry["time"], entry["rules"]) == (NOW - 5 * DAY, ["keep-last 1"])
    assert [one["rules"] for one in entry["continued"]] == [["keep-last 1"], ["keep-last 2"]]


def test_a_partial_undo_tells_only_of_what_came_back(run):
    prune(run, "--trash")
    write_bundle(run / "ckpt-2")
    cli("undo", run, "--id", *column("id", run), "--partial", *APPLY)
    found = [(entry["kind"], entry["steps"], entry["bytes"]) for entry in log(run)]
    assert found == [("prune", [2], SAVE), ("undo", [1, 3], 2 * SAVE)]


def test_giving_up_is_told(run):
    prune(run)
    record = run / ".ckptctl/changes/00000001-prune.json"
    record.write_text(record.read_text().replace('"finished"', '"started"'))
    cli("undo", run, "--give-up", *APPLY)
    assert "gave up 00000001-prune" in cli("log", run).stdout


def test_what_was_spared_at_the_last_moment_is_not_counted(run, monkeypatch):
    real = LocalStorage.changed

    def changed(self, root, files):
        write_bundle(run / "ckpt-2")
        return real(self, root, files)

    monkeypatch.setattr(LocalStorage, "changed", changed)
    prune(run)
    assert [(entry["steps"], entry["bytes"]) for entry in log(run)] == [([1, 3], 2 * SAVE)]


@pytest.mark.parametrize("args", [("empty-trash",), ("undo", *APPLY), ("unpin", 4)])
def test_wherever_storage_fails_what_was_done_is_in_the_log(args, run, tmp_path):
    cli("pin", run, 4)
    prune(run, "--trash")

    def files(root):
        paths = (p.relative_to(root) for p in root.rglob("*") if p.is_file())
        return {p for p in paths if p.parent.name not in ("log", ".ckptctl")}

    for at in range(1, 500):
        copy = shutil.copytree(run, tmp_path / str(at) / "run")
        with failing(LocalStorage, at, forever=True) as seen:
            cli(args[0], copy, *args[1:], code=None)
        last = log(copy)[-1]
        if files(copy) != files(run):
            assert last["kind"] == args[0]
        if len(seen) < at:
            break
    assert (last["kind"], last["status"]) == (args[0], "finished")


def test_a_full_disk_stops_no_emptying_and_is_logged_afterwards(run, monkeypatch):
    prune(run, "--trash")
    real = events.write

    def write(*args):
        if [*run.glob(".ckptctl/trash/*")]:
            raise DiskFull("No space left.")
        real(*args)

    monkeypatch.setattr(events, "write", write)
    cli("empty-trash", run)
    assert column("kind", run) == ["prune", "empty-trash"]


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 2}', '{"version": 99}'])
def test_a_damaged_entry_hides_no_other_and_stops_no_prune(run, content):
    cli("pin", run, 1)
    cli("unpin", run, 1)
    (run / ".ckptctl/log/00000001-pin.json").write_text(content)
    prune(run)
    result = cli("log", run, "--json", code=5)
    assert [entry["kind"] for entry in json.loads(result.stdout)["changes"]] == ["unpin", "prune"]
    assert "00000001-pin.json" in result.stderr and steps_on_disk(run) == [4]


def test_the_index_has_a_view_of_it(run, private_index):
    def view():
        with closing(sqlite3.connect(private_index)) as db:
            return db.execute("SELECT kind, status, steps, bytes FROM change_log").fetchall()

    prune(run, "--trash", keep=3)
    assert view() == [("prune", "finished", "[1]", SAVE)]
    cli("undo", run, *APPLY)
    cli("index", run)
    assert view() == [("undo", "finished", "[1]", SAVE), ("prune", "undone", "[1]", SAVE)]
    cli("index", "--forget", run)
    assert view() == []
    cli("log", run, "--since", "2999-01-01")
    assert len(view()) == 2
    cli("index", "--forget", run)  # now known by its log alone
    assert view() == []
    cli("log", run)
    shutil.rmtree(run / ".ckptctl")
    cli("audit", run)
    assert view() == []


def test_a_secret_in_a_pins_reason_is_not_passed_on(tmp_path):
    run = write_series(tmp_path / "run", [1, 2])
    cli("pin", run, 1, "--why", "for the paper, token=hunter2hunter2")
    cli("report", run, "-o", tmp_path / "r.html")
    for shown in (cli("prune", run, "--keep-last", 1).stdout, (tmp_path / "r.html").read_text()):
        assert "for the paper" in shown and "hunter2" not in shown
