"""Real TensorFlow writes the runs, is killed, and restores what ckptctl chose."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.jobs import codes, steps_on_disk
from tests.support import cli, cli_json, need


class Trainer:
    def __init__(self, process):
        self.process = process

    def _read(self):
        return json.loads(self.process.stdout.readline())

    def start(self, root, **request):
        print(json.dumps({"root": str(root), **request}), file=self.process.stdin, flush=True)
        return self._read()["pid"]

    def wait(self):
        result = self._read()
        return result if "status" in result else result | self._read()

    def run(self, root, **request):
        self.start(root, **request)
        result = self.wait()
        assert result["status"] == 0
        return result


@pytest.fixture(scope="module")
def trainer():
    need("tensorflow")
    command = [sys.executable, "-m", "tests.trainer.job"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, cwd=Path(__file__).parents[2], **pipes) as process:
        yield Trainer(process)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_at(result, step):
    assert result["restored"] == [step] * 4
    assert result["positions"] == [result["step"] // 10] * 3


@pytest.mark.parametrize("keep", [None, 3])
def test_killed_during_saves_it_restores_what_latest_names(trainer, tmp_path, keep):
    rng, step, disagreed = random.Random(7), 0, 0
    for _ in range(5):
        pid = trainer.start(tmp_path, saves=5000, keep=keep)
        wanted = f"-{step + 30}.index"
        wait_for(lambda: any(name.endswith(wanted) for name in os.listdir(tmp_path)))  # noqa: B023
        time.sleep(rng.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        assert trainer.wait()["status"] == signal.SIGKILL

        best = cli_json("latest", tmp_path)
        assert best["step"] >= step + 20
        step = best["step"]
        assert_at(trainer.run(tmp_path, restore=[best["path"], *best["ranks"].values()]), step)
        disagreed += "unsafe-resume" in codes(tmp_path, "--stopped")
        cli("repair", tmp_path, "--apply", "--stopped")
        assert_at(trainer.run(tmp_path), step)
    assert disagreed


def test_it_trains_on_after_a_repair_and_a_prune(trainer, tmp_path):
    trainer.run(tmp_path, saves=6)
    (tmp_path / "iter_ckpt_rank_01/iter_ckpt_rank_01-60.index").unlink()
    (tmp_path / "iter_ckpt_rank_02/checkpoint").unlink()
    state = tmp_path / "checkpoint"
    state.write_bytes(state.read_text().encode("utf-8-sig"))
    cli("repair", tmp_path, "--apply", "--stopped")
    assert_at(trainer.run(tmp_path, saves=3), 50)
    cli(
        "prune",
        tmp_path,
        "--keep-last",
        2,
        "--include-unlisted",
        "--grace",
        0,
        "--apply",
        "--stopped",
    )
    assert steps_on_disk(tmp_path) == [70, 80]
    assert_at(trainer.run(tmp_path, saves=1), 80)
    cli("verify", tmp_path)


@pytest.mark.parametrize("keep", [None, 4])
def test_pruning_in_a_loop_beside_a_live_job(trainer, tmp_path, keep):
    run, stop = tmp_path / "run", tmp_path / "stop"
    trainer.start(run, saves=5000, keep=keep, until=str(stop), pause=0.03)
    removed = 0
    try:
        wait_for((run / "iter_ckpt_rank_02/checkpoint").exists)
        deadline = time.monotonic() + 120
        while removed < 40 and time.monotonic() < deadline:
            result = cli("prune", run, "--keep-last", 1, "--apply", "--json", code=None)
            if result.exit_code == 0:
                removed += len(json.loads(result.stdout)["runs"][0]["remove"])
    finally:
        stop.touch()
        result = trainer.wait()
    assert (result["status"], removed >= 40) == (0, True)
    assert_at(trainer.run(run), result["step"])
    cli("audit", run, "--stopped")
