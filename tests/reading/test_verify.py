import subprocess
import sys
import time

import pytest

import ckptctl
from ckptctl.formats.tensorflow import tensors
from ckptctl.scan import data
from tests.jobs import SHARD, Job, codes, findings, latest, steps_on_disk
from tests.support import FIXTURES, cli, cli_json, copy_run, need


def flip(path, at=5):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_every_fixture_is_whole():
    runs = cli_json("verify", FIXTURES / "tf-runs", FIXTURES / "torch-runs", code=None)["runs"]
    assert len(runs) > 10 and {run["checked"] for run in runs} == {"data"}
    assert "broken-save" not in {finding["code"] for run in runs for finding in run["findings"]}


def test_a_torn_overwrite(store, tmp_path):
    run = copy_run("electra-4rank", tmp_path / "source")
    (run / f"ckpt-6000{SHARD}").write_bytes((run / f"ckpt-5500{SHARD}").read_bytes())
    url = store.upload(run, "run")
    assert latest(url, *store.args) == 6000
    result = cli("latest", url, "--check", "data", "--step", *store.args)
    assert result.stdout == "5500\n"
    assert f"ckpt-6000{SHARD}" in result.stderr and "tensor" in result.stderr
    assert cli_json("repair", url, "--check", "data", *store.args)["step"] == 5500
    plan = cli_json("prune", url, "--keep-last", 1, "--check", "data", *store.args)
    assert [kept["step"] for kept in plan["runs"][0]["keep"]] == [5500, 6000]


def test_corruption_is_remembered_until_the_files_change(tmp_path):
    job = Job(tmp_path).train(2000)
    victim = job.file(1, 2000, SHARD)
    flip(victim)
    assert codes(tmp_path) == []
    assert "passed" in cli("verify", tmp_path, "--step", 1500).stdout
    cli("verify", tmp_path, "--step", 2000, code=1)
    cli("verify", tmp_path, "--step", 7, code=2)
    for args in (
        ["verify", "--step", 500],
        ["audit", "--check", "state"],
        ["ls", "--check", "files"],
    ):
        cli(*args, tmp_path)
        assert findings(tmp_path)[0]["steps"] == [2000]
    cli("prune", tmp_path, "--keep-last", 1, "--apply")
    assert steps_on_disk(tmp_path) == [1500, 2000]
    assert "broken-save" in codes(tmp_path)
    flip(victim)
    assert codes(tmp_path) == []


def test_an_unlisted_save_that_rots_is_an_error(tmp_path):
    run = copy_run("preserved", tmp_path)
    flip(run / f"ckpt-3500{SHARD}")
    cli("verify", run, code=1)


def test_a_step_that_lacks_a_rank_does_not_pass(tmp_path):
    Job(tmp_path).train(1000).save(1500, only=[0, 1])
    assert "rank 1" in cli("verify", tmp_path, "--step", 1500, code=1).stdout


def test_it_goes_on_after_an_interruption_and_starts_afresh_after_finishing(tmp_path, monkeypatch):
    Job(tmp_path, ranks=0).train(20000)
    monkeypatch.setattr(data, "_TASK_SAVES", 1)
    read, limit, real = [], [20], tensors.check_part

    def counting(storage, save, *rest):
        if len(read) >= limit[0]:
            raise KeyboardInterrupt
        read.append(save.step)
        return real(storage, save, *rest)

    monkeypatch.setattr(tensors, "check_part", counting)
    cli("verify", tmp_path, code=130)
    first, limit[0] = set(read), 1000
    read.clear()
    assert "interrupted" in cli("verify", tmp_path).stderr
    assert len(first | set(read)) == 40 > len(read)
    read.clear()
    cli("verify", tmp_path)
    assert len(read) == 40


SLOW_WORKER = """
import os, time
from ckptctl.formats.tensorflow import tensors

def slow(*args, real=tensors.check_part):
    with open(os.environ["READ_LOG"], "a") as log:
        print(os.getpid(), file=log)
    time.sleep(0.01)
    return real(*args)

if tensors.check_part.__name__ != "slow":  # Dask loads this file twice
    tensors.check_part = slow
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    need("distributed")
    from distributed import LocalCluster

    monkeypatch.setenv("READ_LOG", str(tmp_path / "log"))
    (tmp_path / "slow.py").write_text(SLOW_WORKER)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, scheduler_port=0, **loopback) as scheduler:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--no-nanny", "--nthreads", "1", "--preload", tmp_path / "slow.py"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            scheduler.wait_for_workers(2, timeout=120)
            yield scheduler.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_cluster_that_loses_a_worker_half_way(cluster, tmp_path):
    address, workers = cluster
    root, log = tmp_path / "runs", tmp_path / "log"
    for name in "abc":
        job = Job(root / name, ranks=3).train(25000)
    flip(job.file(2, 500, SHARD))
    assert cli_json("audit", root, "--scheduler", address) == cli_json("audit", root)

    command = [sys.executable, "-m", "ckptctl", "verify", root, "--scheduler", address]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
        try:
            while not log.exists() or len(log.read_text().split()) < 300:
                assert client.poll() is None
                time.sleep(0.01)
            workers[0].kill()
            assert client.wait(timeout=120) == 1
        finally:
            client.kill()
    readers = log.read_text().split()
    assert len(readers) >= 600 and set(readers) == {str(worker.pid) for worker in workers}
    assert [run.count("error") for run in ckptctl.audit(root).runs] == [0, 0, 1]


def test_a_cluster_that_loses_every_worker(cluster, tmp_path, monkeypatch):
    address, processes = cluster
    for name in "ab":
        Job(tmp_path / "runs" / name).train(1000)
    verify = data.verify

    def deserted(*args):
        monkeypatch.setattr("ckptctl.scan.workers.PATIENCE", 1.0)
        for process in processes:
            process.kill()
        return verify(*args)

    monkeypatch.setattr(data, "verify", deserted)
    result = cli("verify", tmp_path / "runs", "--scheduler", address, code=5)
    assert "has had no worker" in result.output
