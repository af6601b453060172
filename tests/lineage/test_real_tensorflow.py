"""A fine-tune by TensorFlow itself, in a process of its own."""

import subprocess
import sys

from tests.lineage.runs import edges, kept
from tests.support import ROOT, cli, need


def test_the_step_that_a_fine_tune_began_from_survives(tmp_path):
    need("tensorflow")
    top, empty = tmp_path / "lab", ("--db", tmp_path / "empty.db")
    command = [sys.executable, "-m", "tests.lineage.train_with_tensorflow", top]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    cli("lineage", "link", top / "finetune", f"{top}/pretrain@300")
    top = top.rename(tmp_path / "moved")

    assert kept(top / "pretrain", "--apply", *empty)[300] == f"parent of {top}/finetune"
    assert sorted(f.stem for f in top.glob("pretrain/*.index")) == ["ckpt-300", "ckpt-500"]
    cli("verify", top / "pretrain", "--step", 300, *empty)
    assert edges(top / "finetune", "ancestors", *empty) == [("pretrain", 300, "declared")]
