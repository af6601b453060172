import os
import subprocess
import sys

import pytest

from tests.support import ROOT, need

# A child starts with its parent's peak memory, which the fuzzer would count as its own.
APART = ["sh", "-c", '"$@"; exit $?', "sh"]


@pytest.mark.parametrize(
    ("module", "target"),
    [
        *(("harness", target) for target in ("state", "steps", "index", "data")),
        *(("single_files", target) for target in ("pickle", "torch", "hdf5")),
        *(("events", target) for target in ("file", "events", "attempts", "table")),
        *(("tensors", target) for target in ("pickle", "bundle")),
        *(("loose_files", target) for target in ("recorded", "keys", "graph", "names")),
        ("orbax_files", None),
    ],
)
def test_a_short_seeded_run_finds_nothing(module, target, tmp_path):
    need("atheris")
    runs = {"events": 300, "tensors": 100, "loose_files": 1500}.get(module, 3000)  # by their cost
    options = [f"-runs={runs}", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    result = subprocess.run(
        [*APART, sys.executable, "-m", f"tests.fuzz.{module}", *filter(None, [target]), *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "0", "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert f"Done {runs} runs" in result.stderr
