import os
import subprocess
import sys

from tests.support import ROOT, need


def test_a_short_seeded_run_finds_nothing(tmp_path):
    need("atheris")
    options = ["-runs=3000", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.fuzz.orbax_files", *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "0", "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "Done 3000 runs" in result.stderr
