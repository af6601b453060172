"""The README's script, and the recipe in docs/monitoring.md."""

import os
import re
import subprocess
import sys

from tests.report import runs
from tests.support import ROOT

SCRIPT = [sys.executable, ROOT / "scripts/make_readme_demo.py"]


def test_the_demo_replaces_only_its_block_and_draws_a_small_picture(tmp_path, chromium):
    readme, picture = tmp_path / "README.md", tmp_path / "report.png"
    blocks = (f"<!-- {n}:start -->\nstale text\n<!-- {n}:end -->\n" for n in ("du", "audit"))
    readme.write_text(f"before\n{''.join(blocks)}after\n")
    subprocess.run([*SCRIPT, "--readme", readme, "--picture", picture], check=True)
    first = readme.read_text()
    assert first.startswith("before\n<!-- du:start -->\n```console\n$ ckptctl du runs\n2.3 TB")
    assert first.endswith("```\n<!-- audit:end -->\nafter\n")
    assert "Resume from step 11000" in first and "stale text" not in first
    assert not re.search(r"\s/\w", first)  # no absolute path
    assert picture.read_bytes().startswith(b"\x89PNG") and picture.stat().st_size < 250_000
    subprocess.run([*SCRIPT, "--readme", readme, "--no-picture"], check=True)
    assert readme.read_text() == first


def test_a_readme_without_markers_is_left_alone(tmp_path):
    readme = tmp_path / "README.md"
    readme.write_text("text\n")
    done = subprocess.run([*SCRIPT, "--readme", readme], capture_output=True, text=True)
    assert done.returncode == 1 and "Add the lines" in done.stderr
    assert readme.read_text() == "text\n"


def test_the_collector_recipe_publishes_errors_and_survives_a_lost_mount(tmp_path):
    recipe = re.search(r"```sh\n(#!.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)[1]
    recipe = recipe.replace("/var/lib/node_exporter/textfile", str(tmp_path / "metrics"))
    (tmp_path / "metrics").mkdir()
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    def collect(path):
        done = subprocess.run(["sh", "-c", recipe.replace("/data/runs", str(path))], env=env)
        assert os.listdir(tmp_path / "metrics") == ["ckptctl.prom"]
        return done.returncode, (tmp_path / "metrics/ckptctl.prom").read_text()

    code, published = collect(runs.damaged(tmp_path))
    assert code == 0 and 'code="broken-save"' in published
    assert collect(tmp_path / "unmounted") == (1, published)
