"""Formats that an installed package adds through an entry point."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.formats import helpers as h
from tests.support import FIXTURES, ROOT

CODE = """
from ckptctl.formats.known import Trainer
from ckptctl.formats.stepdirs.format import StepFormat

ROW = Trainer("coded", "plug:Coded", prefixes=("step-",), signs=("metadata.pkl",))
CLASH = Trainer("dcp", "plug:Coded")
NUMBER = 7
LAYOUT = %r


class Coded(StepFormat):
    name = "coded"

    def role(self, name):
        return "mixed"

    def describe(self, folder, tree, options):
        folder.claim(folder.names, "metadata.pkl")
        folder.need_marker("metadata.pkl")
"""


def install(tmp_path, value):
    """Returns the command, in a process that has the package."""
    site = tmp_path / "site"
    (info := site / "plug-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[ckptctl.formats]\nmine = plug:{value}\n")
    (site / "plug.py").write_text(CODE % (ROOT / "docs/layouts/torchtitan.toml").read_text())
    env = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}
    return lambda *args: subprocess.run(
        [sys.executable, "-m", "ckptctl", *map(str, args)], env=env, capture_output=True, text=True
    )


@pytest.mark.parametrize(("value", "name"), [("LAYOUT", "torchtitan"), ("ROW", "coded")])
def test_a_packages_format_is_read_and_is_pruned_in_a_folder_only_when_asked(value, name, tmp_path):
    ckptctl = install(tmp_path, value)
    run = shutil.copytree(FIXTURES / "layout-runs/torchtitan", tmp_path / "runs/a")
    assert ckptctl("latest", run).stdout.strip() == str(run / "step-40")
    prune = ("prune", run.parent, "--keep-last", 1, "--apply", "--stopped")
    assert f"1 {name} run" in ckptctl(*prune).stderr and len(h.saves(run)) == 4
    assert ckptctl(*prune, "--formats", name).returncode == 0 and len(h.saves(run)) == 1


@pytest.mark.parametrize(
    ("value", "said"),
    [("ABSENT", "cannot be loaded"), ("NUMBER", "is neither"), ("CLASH", "name of another format")],
)
def test_a_broken_package_is_named(value, said, tmp_path):
    done = install(tmp_path, value)("audit", tmp_path)
    assert done.returncode == 2 and "mine of plug" in done.stderr and said in done.stderr


def test_latest_on_a_built_in_run_waits_for_no_package(tmp_path):
    ckptctl = install(tmp_path, "ABSENT")
    run = h.copy("hf-1rank", tmp_path / "job")
    assert [ckptctl("latest", path).returncode for path in (run, run.parent)] == [0, 0]
