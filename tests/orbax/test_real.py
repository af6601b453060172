"""Real Orbax resumes what ckptctl leaves, and real tensorstore agrees with the OCDBT reader."""

import json
import os
import signal
import subprocess
import sys

import pytest

from ckptctl.containers import ocdbt
from tests.formats.helpers import cut, remove
from tests.orbax.helpers import RUNS, data_file, files_of, latest, prune, read_store
from tests.support import FIXTURES, cli, cli_json, need

TRAINER = [sys.executable, FIXTURES / "make_orbax_runs.py", "-"]
ENV = os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
STEP = {"best": "ckpt_0000{}"}


@pytest.fixture(scope="module")
def train():
    """Runs a job in one long-lived process, since importing JAX takes seconds."""
    need("jax", "orbax.checkpoint")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(TRAINER, env=ENV, **pipes) as process:

        def job(path, until, layout, **options):
            line = json.dumps({"path": str(path), "until": until, "layout": layout} | options)
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield job


def repair(run):
    cli("repair", run, "--stopped", "--apply")


@pytest.mark.parametrize(
    "layout", ["separate", "best", "ocdbt-zarr3", "plain-zarr2", "plain-zarr3"]
)
def test_orbax_trains_on_after_a_repair_and_a_prune(train, layout, tmp_path):
    run, name = tmp_path / "run", STEP.get(layout, "{}").format
    assert train(run, 30, layout) == {"loaded": None}
    item = run / name(30) / ("opt_state" if layout == "separate" else "default")
    if layout.startswith("plain"):
        cut(max((item / "params.w").rglob("*"), key=lambda p: p.is_file() and p.stat().st_size))
    else:
        data_file(item).unlink()
    assert "error" in train(run, 40, layout)
    (run / name(90)).mkdir()
    assert latest(run) == 20
    repair(run)
    assert train(run, 40, layout) == {"loaded": 20}

    (run / name(30) / "notes.txt").write_text("mine")
    assert prune(run) == [*[20] * (layout == "best"), 30, 40]
    assert train(run, 50, layout) == {"loaded": 40}
    assert latest(run, "--check", "data") == 50


def test_orbax_starts_again_once_unreadable_metrics_are_cleared(train, tmp_path):
    run = tmp_path / "run"
    train(run, 30, "best")
    cut(run / "ckpt_000010/metrics/metrics")
    remove(run, "ckpt_000020/default/manifest.ocdbt", "ckpt_000020/metrics/metrics")
    assert "JSONDecodeError" in train(run, 40, "best")["error"]
    repair(run)
    assert train(run, 40, "best", max_to_keep=3) == {"loaded": 30}


def test_a_job_that_is_killed_in_a_save(train, tmp_path):
    run = tmp_path / "run"
    line = json.dumps({"path": str(run), "until": 30, "kill_at": 30})
    killed = subprocess.run(TRAINER, input=line, text=True, env=ENV)
    assert killed.returncode == -signal.SIGKILL
    assert latest(run) == 20
    repair(run)
    prune(run, "--leftovers", "--grace", "0s")
    assert sorted(os.listdir(run)) == [".ckptctl", "20", "metadata"]
    assert train(run, 40, "together") == {"loaded": 20}


ODD_TREES = """
import collections, sys, jax, jax.numpy as jnp, numpy as np, orbax.checkpoint as ocp
Pair = collections.namedtuple("Pair", "left right")
kinds = "bfloat16 float8_e4m3fn int4 bool uint8 complex64".split()
tree = {kind: jnp.arange(3000).astype(kind) for kind in kinds}
tree |= {"a/b.c": [Pair(1, 2.5), {}, None], "zeros": np.zeros((3, 4)), "é": "text"}
tree |= {"key": jax.random.key(0), "by number": {3: np.arange(9000.0).reshape(90, 100) ** 0.5}}
small = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=4096), tree)
for step in range(8):
    flags = dict(use_ocdbt=step & 1 > 0, use_zarr3=step & 2 > 0, use_compression=step & 4 > 0)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**flags)) as checkpointer:
        checkpointer.save(f"{sys.argv[1]}/step_{step}", ocp.args.PyTreeSave(tree, save_args=small))
"""


def test_no_sound_tree_is_taken_for_damaged(tmp_path):
    need("jax", "orbax.checkpoint")
    subprocess.run([sys.executable, "-c", ODD_TREES, tmp_path], env=ENV, check=True)
    cli("verify", tmp_path)
    [run] = cli_json("ls", tmp_path)["runs"]
    assert [checkpoint["status"] for checkpoint in run["checkpoints"]] == ["consistent"] * 8
    prune(tmp_path, "--include-doubtful")
    assert sorted(os.listdir(tmp_path)) == [".ckptctl", "step_7"]


def dumped(base, location=None, prefix=b""):
    """What tensorstore's own dump says of each key."""
    import tensorstore

    if location is None:
        location = tensorstore.ocdbt.dump(base).result()["versions"][-1]["root"]["location"]
    node, found = tensorstore.ocdbt.dump(base, location).result(), {}
    for entry in node["entries"]:
        if node["height"]:
            found |= dumped(base, entry["location"], prefix + entry["subtree_common_prefix"])
        elif "inline_value" in entry:
            found[(prefix + entry["key"]).decode()] = entry["inline_value"]
        else:
            _, top, name, start, size = entry["indirect_value"].split(":")
            at = ocdbt.Range(top + name, int(start), int(start) + int(size))
            found[(prefix + entry["key"]).decode()] = at
    return found


def test_the_reader_agrees_with_tensorstore(tmp_path):
    need("tensorstore")
    import tensorstore

    stores = [path.parent for path in RUNS.glob("*/*30/**/manifest.ocdbt")]
    for number, compression in enumerate((None, {"id": "zstd"})):
        stores.append(tmp_path / str(number))
        config = {"max_decoded_node_bytes": 400, "max_inline_value_bytes": 20}
        spec = {"driver": "ocdbt", "base": f"file://{stores[-1]}/"}
        store = tensorstore.KvStore.open(spec | {"config": config | {"compression": compression}})
        for batch in range(20):  # more versions than a manifest holds
            with tensorstore.Transaction(atomic=True) as transaction:
                for n in range(40):
                    key = f"layer{n % 7}.weight/{batch}.{n}"
                    store.result().with_transaction(transaction)[key] = key.encode() * (n % 3)
        assert len(read_store(files_of(stores[-1]))) == 800
    for path in stores:
        base = tensorstore.KvStore.open(f"file://{path}/").result()
        assert read_store(files_of(path)) == dumped(base)
    assert tensorstore.ocdbt.dump(base).result()["versions"][-1]["root_height"] > 1
