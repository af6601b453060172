"""Real PyTorch and the real Trainer resume from what `repair` and `prune` leave."""

import json
import subprocess
import sys

import pytest

from tests.formats import helpers as h
from tests.support import FIXTURES, cli, cli_json, need


def resume(path, until):
    """The step that the job loaded, and the step that its optimizer had reached."""
    command = [sys.executable, FIXTURES / "make_torch_runs.py", path.name, path, str(until)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stdout.splitlines() if line.startswith('{"resumed"')]
    return tuple(json.loads(line).values())


@pytest.mark.parametrize(
    ("name", "file"),
    [("dcp-2rank", "__1_0.distcp"), ("hf-1rank", "optimizer.pt"), ("hf-2rank", "rng_state_1.pth")],
)
def test_the_trainer_resumes_after_a_repair_and_after_a_prune(name, file, tmp_path):
    need("torch", "transformers", "accelerate")
    path = h.copy(name, tmp_path)
    newest = h.saves(path)[-1]
    h.cut(newest / file)
    newest.with_name(newest.name.replace("40", "90")).mkdir()

    cli("repair", path, "--apply", "--stopped")
    assert resume(path, 50) == (30, 30)
    assert cli_json("latest", path, "--check", "data")["step"] == 50

    cli("prune", path, "--keep-last", 1, "--apply", "--stopped")
    assert [h.step_of(save) for save in h.saves(path)] == [50]
    assert resume(path, 60) == (50, 50)
    assert cli_json("verify", path)["runs"][0]["latest"]["step"] == 60


@pytest.mark.parametrize(("size", "latest"), [(0, 1), (1, 2)])
def test_a_distributed_checkpoint_of_empty_tensors_is_not_whole(size, latest, tmp_path):
    need("torch")
    script = (
        "import sys, torch, torch.distributed.checkpoint as dcp\n"
        f"for step, size in (1, 4), (2, {size}):\n"
        "    state = {'weight': torch.ones(size), 'step': step}\n"
        "    dcp.save(state, checkpoint_id=f'{sys.argv[1]}/step-{step}')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
    assert cli_json("latest", tmp_path)["step"] == latest
