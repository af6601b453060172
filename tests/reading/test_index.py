import shutil
import sqlite3
import subprocess
import sys

import pytest

from ckptctl.storage.local import LocalStorage
from tests.jobs import START, Job, codes, write_series
from tests.support import FIXTURES, cli, cli_json, copy_run


def query(db, sql):
    connection = sqlite3.connect(db)
    try:
        with connection:
            return connection.execute(sql).fetchall()
    finally:
        connection.close()


def cadence(path):
    (run,) = cli_json("drift", path)["runs"]
    return run["saves"], [stall["before"] for stall in run["stalls"]], run["gaps"]


@pytest.mark.parametrize("timestamps", [True, False])
def test_it_remembers_swept_saves(tmp_path, timestamps):
    job = Job(tmp_path, keep=5, timestamps=timestamps).train(1500).restart(1500, 9000).train(2500)
    assert cadence(tmp_path) == (5, [2000], [])
    job.train(4500)
    assert cadence(tmp_path) == (9, [2000], [])
    job.train(10000)  # saves come and go between two scans: they are no gap
    assert cadence(tmp_path) == (14, [2000], [])


@pytest.mark.parametrize("last", [1500, 9000])
def test_a_new_job_at_the_same_path_inherits_nothing(tmp_path, last):
    Job(tmp_path / "r", keep=5).train(1500).restart(1500, 9000).train(2500)
    assert cadence(tmp_path / "r")[1] == [2000]
    shutil.rmtree(tmp_path / "r")
    Job(tmp_path / "r", keep=5, start=START + 20_000).train(last)
    assert cadence(tmp_path / "r") == (min(5, last // 500), [], [])


def test_a_repeated_audit_reads_no_index_and_writes_no_row(tmp_path, private_index, monkeypatch):
    run = copy_run("electra-4rank", tmp_path)
    first = cli_json("audit", run)
    before, reads, real = private_index.read_bytes(), [], LocalStorage.read
    monkeypatch.setattr(LocalStorage, "read", lambda s, p, *a: reads.append(p) or real(s, p, *a))
    assert cli_json("audit", run) == first
    assert private_index.read_bytes() == before
    assert not [path for path in reads if path.endswith(".index")]

    changed = run / "ckpt-6000.index"
    changed.write_bytes(bytes(changed.stat().st_size))
    assert "broken-save" in codes(run)
    read = [path for path in reads if path.endswith(".index")]
    assert [path for path in read if "-5500." not in path] == [str(changed)]  # 5500 is sampled


def test_views_and_ls_without_a_path(private_index):
    assert "Indexed 7 runs" in cli("index", FIXTURES / "tf-runs").stdout
    assert len(cli_json("ls")["runs"]) == 7
    assert "electra-4rank" in cli("ls").stdout
    assert query(private_index, "SELECT latest_step FROM run_summary LIMIT 1") == [(2500,)]
    assert ("stall",) in query(private_index, "SELECT code FROM problems")
    slowest = "SELECT after_step FROM save_intervals ORDER BY seconds_per_step DESC LIMIT 1"
    assert query(private_index, slowest) == [(3450,)]
    cli("index", "--forget", FIXTURES / "tf-runs/rollback")
    assert len(cli_json("ls")["runs"]) == 6


def test_many_processes_at_once(private_index):
    command = [sys.executable, "-m", "ckptctl", "index", FIXTURES / "tf-runs"]
    workers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(5)]
    assert [worker.wait() for worker in workers] == [0] * 5
    assert query(private_index, "SELECT count(*) FROM runs") == [(7,)]


@pytest.mark.parametrize("fault", ["garbage", "newer", "foreign"])
def test_an_unusable_index_is_left_alone_and_the_audit_answers(private_index, fault):
    run = FIXTURES / "tf-runs/preserved"
    if fault == "garbage":
        private_index.write_bytes(b"not a database" * 100)
    elif fault == "newer":
        cli("index", run)
        query(private_index, "PRAGMA user_version = 99")
    else:
        query(private_index, "CREATE TABLE runs (mine)")
    before = private_index.read_bytes()
    result = cli("audit", run)
    assert "12000" in result.stdout and str(private_index) in result.stderr
    assert "--db" in cli("index", run, code=5).stderr
    assert private_index.read_bytes() == before


def test_a_name_that_is_not_utf8_is_blamed_and_not_the_index(tmp_path):
    run = write_series(tmp_path / "run", [1, 2]).rename(tmp_path / "caf\udce9")
    for said in (cli("audit", run).stderr, cli("index", run, code=5).stderr):
        assert "caf\\udce9. Rename" in said and "--db" not in said


def test_latest_does_not_open_it(private_index):
    cli("latest", FIXTURES / "tf-runs/rollback")
    assert not private_index.exists()
