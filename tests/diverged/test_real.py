"""TensorFlow and the Trainer, left to themselves, load finite weights after a repair."""

import json
import re
import subprocess
import sys

from tests.diverged import runs as r
from tests.support import FIXTURES, cli, need

_TENSORFLOW = """
import sys, numpy as np, tensorflow as tf
for run in sys.argv[1:]:
    saved = tf.train.load_checkpoint(tf.train.latest_checkpoint(run))
    values = [saved.get_tensor(k) for k, s in saved.get_variable_to_shape_map().items() if s]
    step = saved.get_tensor("step/.ATTRIBUTES/VARIABLE_VALUE")
    print("loaded", [int(step), int(all(np.isfinite(value).all() for value in values))])
"""
_TRAINER = """
import sys, make_nan_runs, transformers
class Report(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        finite = all(weights.isfinite().all() for weights in model.parameters())
        print("loaded", [state.global_step, int(finite)])
        raise StopIteration
for run in sys.argv[1:]:
    try:
        make_nan_runs.trainer(run, report_to=[], callbacks=[Report]).train(True)
    except StopIteration:
        pass
"""


def loaded(script, name, to, tmp_path):
    """The step, and whether its weights are finite: as the job left the run, and after us."""
    untouched, run = r.copy(name, tmp_path / "a"), r.copy(name, tmp_path / "b")
    cli("repair", run, "--to", to, *r.NOW)
    cli("prune", run, "--keep-last", 1, "--include-abandoned", *r.NOW)
    cli("empty-trash", run)
    command = [sys.executable, "-B", "-c", script, untouched, run]
    done = subprocess.run(command, capture_output=True, text=True, cwd=FIXTURES, timeout=900)
    assert done.returncode == 0, done.stderr
    return [json.loads(found) for found in re.findall(r"^loaded (.*)", done.stdout, re.M)]


def test_tensorflow(tmp_path):
    need("tensorflow")
    assert loaded(_TENSORFLOW, "tf-nan", 50, tmp_path) == [[80, 0], [50, 1]]


def test_the_trainer(tmp_path):
    need("torch", "transformers", "accelerate")
    assert loaded(_TRAINER, "hf-nan", 30, tmp_path) == [[80, 0], [30, 1]]
