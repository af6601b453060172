import os
import subprocess
import sys

import pytest

from tests.support import ROOT, need


@pytest.mark.parametrize(
    ("module", "target"),
    [
        *(("harness", target) for target in ("state", "steps", "index", "data")),
        *(("single_files", target) for target in ("pickle", "torch", "hdf5")),
    ],
)
def test_a_short_seeded_run_finds_nothing(module, target, tmp_path):
    need("atheris")
    options = ["-runs=3000", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    result = subprocess.run(
        [sys.executable, "-m", f"tests.fuzz.{module}", target, *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "0", "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "Done 3000 runs" in result.stderr
