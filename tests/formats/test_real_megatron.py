"""megatron-core's own loader resumes from what `repair` and `prune` leave."""

import json
import subprocess
import sys

from tests.formats import helpers as h
from tests.formats import megatron_runs as m
from tests.support import FIXTURES, cli, cli_json, need


def train(path, until):
    """The step that the job loaded, and the step that its optimizer had reached."""
    command = [sys.executable, FIXTURES / "make_megatron_runs.py", "train-state", path, str(until)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"resumed"')]
    return [tuple(json.loads(line).values()) for line in lines]


def test_megatron_core_resumes_after_a_repair_and_after_a_prune(tmp_path):
    need("torch", "megatron")
    path = tmp_path / "run"
    assert train(path, 6) == []
    h.cut(path / "iter_0000006/__1_0.distcp")
    (path / "iter_0000090").mkdir()
    assert cli_json("latest", path)["step"] == 4

    cli("repair", path, "--apply", "--stopped")
    assert train(path, 8) == [(4, 4)]
    assert cli_json("latest", path, "--check", "data")["step"] == 8

    cli("prune", path, "--keep-last", 1, "--apply", "--stopped")
    assert m.steps(path) == [8, 90]
    assert train(path, 10) == [(8, 8)]
    assert cli_json("latest", path, "--check", "data")["step"] == 10
