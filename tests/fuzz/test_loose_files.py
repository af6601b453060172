import os
import subprocess
import sys

import pytest

from tests.support import ROOT, need


@pytest.mark.parametrize("target", ["recorded", "keys", "graph", "names"])
def test_a_short_seeded_run_finds_nothing(target, tmp_path):
    need("atheris")
    options = ["-runs=1500", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.loose_files", target, *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "0", "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "Done 1500 runs" in result.stderr
