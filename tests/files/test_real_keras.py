"""Real Keras is killed or damaged, and trains on from what `repair` and `prune` leave."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.files import helpers as h
from tests.formats.helpers import cut
from tests.support import cli, cli_json, need


class Keras:
    def __init__(self):
        need("keras", "tensorflow", "h5py")
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("keras_job.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"KERAS_BACKEND": "tensorflow", "OMP_NUM_THREADS": "1"},
            text=True,
        )

    def train(self, kind, run, until, **order):
        order |= {"kind": kind, "run": str(run), "until": until}
        print(json.dumps(order), file=self.process.stdin, flush=True)
        line = next((line for line in self.process.stdout if line.startswith("began ")), None)
        return line and json.loads(line.removeprefix("began "))

    def resume(self, kind, run, until):
        found = cli_json("latest", run)
        epoch = 0 if kind == "backup" else found["step"]  # the callback sets its own
        began = self.train(kind, run, until, load=found["path"], epoch=epoch)
        assert began == [found["step"], 2 * found["step"]]
        return found["step"]


@pytest.fixture(scope="module")
def keras():
    job = Keras()
    with job.process:
        yield job


def repair_prune_and_train_on(keras, kind, run):
    cli("repair", run, "--apply", "--stopped")
    assert len(h.names(run)) == 2 and keras.resume(kind, run, 4) == 2
    assert len(h.pruned(run, "--stopped").split()) == 1
    assert keras.resume(kind, run, 5) == 4
    assert cli_json("verify", run)["runs"][0]["latest"]["step"] == 5


def kill_in_third_save(kind, run):
    doomed = Keras()
    with doomed.process:
        doomed.train(kind, run, 3, die=True)
    assert doomed.process.returncode == -signal.SIGKILL and h.skipped(run)


def test_after_a_kill_in_mid_save(keras, tmp_path):
    kill_in_third_save("weights", tmp_path)
    repair_prune_and_train_on(keras, "weights", tmp_path)


def test_after_a_file_was_cut(keras, tmp_path):
    keras.train("zip", tmp_path, 3)
    cut(max(tmp_path.iterdir()))
    repair_prune_and_train_on(keras, "zip", tmp_path)


@pytest.mark.parametrize("damage", [None, cut, os.unlink])
def test_a_backup_after_its_weights_were_damaged(keras, tmp_path, damage):
    if damage:
        keras.train("backup", tmp_path, 3)
        damage(tmp_path / "latest.weights.h5")
    else:
        kill_in_third_save("backup", tmp_path)
    cli("repair", tmp_path, "--apply", "--stopped")
    assert keras.resume("backup", tmp_path, 4) == 2
    h.pruned(tmp_path, "--stopped")
    assert keras.resume("backup", tmp_path, 5) == 4
