"""Real Lightning resumes from what `repair` and `prune` leave."""

import subprocess
import sys

from tests.support import ROOT, need

SCRIPT = """
import os, signal, sys
from pathlib import Path

from lightning.pytorch.plugins.io import TorchCheckpointIO

sys.path.insert(0, "fixtures")
from make_lightning_runs import fit
from tests.formats import lightning_runs as L
from tests.support import cli, cli_json


def killed(run, options, name, count, cut):
    # Across file systems a save is copied into place, so a kill can leave half of it.
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        return
    real, seen = TorchCheckpointIO.save_checkpoint, []

    def save(self, checkpoint, path, storage_options=None):
        real(self, checkpoint, path, storage_options)
        seen.append(Path(path).name.startswith(name))
        if sum(seen) == count:
            if cut:
                os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    TorchCheckpointIO.save_checkpoint = save
    try:
        fit(run, options)
    finally:
        os._exit(1)


def resumes(run, options, step, epochs):
    named = cli_json("latest", run)
    leads_to = {str(path): str(path.resolve()) for path in run.iterdir()}
    trainer = fit(run, options, epochs=epochs, resume="last")
    assert leads_to[trainer.ckpt_path] == named["path"], (trainer.ckpt_path, named)
    assert trainer.lightning_module.began == named["step"] == step
    assert trainer.global_step == 2 * epochs
    assert os.path.exists(trainer.checkpoint_callback.best_model_path)


top = Path(sys.argv[1]).resolve()
scored = {"monitor": "val_loss", "save_top_k": -1, "save_last": True}
for case, options, name, cut, step in [
    ("last-cut", scored, "last", True, 8),
    ("last-stale", scored, "epoch", False, 8),
    ("top-k-cut", scored, "epoch", True, 6),
    ("link-dangling", scored | {"save_last": "link"}, "epoch", True, 4),
]:
    run = top / case
    killed(run, options, name, 4, cut)
    if case == "link-dangling":
        (run / "epoch=2-step=6.ckpt").unlink()
    L.repair(run)
    resumes(run, options, step, 6)
    stay = L.prune(run)
    assert stay == ["epoch=1-step=4.ckpt", "epoch=5-step=12.ckpt", "last.ckpt"], stay
    assert L.codes(run, "--check", "data") == [], cli("audit", run).output
    resumes(run, options, 12, 8)

L.repair(run, "--to", 4)
resumes(run, options, 4, 4)
assert cli_json("latest", run)["step"] == 8
"""


def test_lightning_is_killed_and_resumes_from_what_latest_names(tmp_path):
    need("lightning", "torch")
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
