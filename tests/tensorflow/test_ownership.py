"""A file is TensorFlow's by its name and its bytes, and a save must hold something."""

import os
import shutil

import pytest

from tests.jobs import INDEX_BYTES, SHARD, Job, codes, latest, write_series
from tests.support import FIXTURES, cli, cli_json
from tests.tensorflow import bundles

FAISS = b"IxF2" + b"x" * 500


def test_another_programs_index_is_not_pruned(tmp_path):
    write_series(tmp_path, [500, 1000])
    (tmp_path / "faiss-500.index").write_bytes(FAISS)
    (tmp_path / "ckpt-250.index").write_bytes(INDEX_BYTES)
    (run,) = cli_json("ls", tmp_path)["runs"]
    assert [c["step"] for c in run["checkpoints"]] == [250, 500, 1000]
    cli("prune", tmp_path, "--keep-last", 10, "--include-unlisted", "--apply")
    assert (tmp_path / "faiss-500.index").exists()


@pytest.mark.parametrize("name", ["wiki-768.index", "checkpoint"])
def test_another_programs_file_makes_no_run(tmp_path, name):
    run = shutil.copytree(FIXTURES / "torch-runs/hf-1rank", tmp_path / "run")
    shutil.copy(run / "checkpoint-10/optimizer.pt", run / name)
    assert [r["format"] for r in cli_json("audit", run)["runs"]] == ["huggingface"]


def test_steps_that_the_first_release_did_not_read_go_from_a_folder_only_if_asked(tmp_path):
    write_series(run := tmp_path / "run", [500, 1000])
    write_series(tmp_path / "other", [500, 1000])
    for file in run.glob("ckpt-500.*"):
        os.utime(shutil.copy(file, run / file.name.replace("-500", "_4")), (1e9, 1e9))
    prune = ["prune", tmp_path, "--keep-last", 1, "--include-unlisted", "--apply"]
    cli(*prune)
    assert (run / "ckpt_4.index").exists() and not (tmp_path / "other/ckpt-500.index").exists()
    cli(*prune, "--formats", "tensorflow")
    assert not (run / "ckpt_4.index").exists()


def test_a_meta_file_goes_with_its_save_only_if_it_is_a_graph(tmp_path):
    write_series(tmp_path, [1, 2, 3])
    shutil.copy(next((FIXTURES / "tf-runs/v1-saver").rglob("*.meta")), tmp_path / "ckpt-1.meta")
    (tmp_path / "ckpt-2.meta").write_text('{"accuracy": 0.9}')
    cli("prune", tmp_path, "--keep-last", 1, "--apply")
    assert [p.name for p in tmp_path.glob("ckpt-[12].*")] == ["ckpt-2.meta"]


@pytest.mark.parametrize(
    "tensors",
    [
        {},
        {b"w": bundles.numeric(b"")},
        {
            b"_CHECKPOINTABLE_OBJECT_GRAPH": bundles.strings(b"graph"),
            b"save_counter/.ATTRIBUTES/VARIABLE_VALUE": bundles.numeric(bytes(8)),
        },
    ],
)
def test_a_save_with_no_tensors_is_not_whole(tmp_path, tensors):
    write_series(tmp_path, [1, 2])
    entries, data = bundles.layout(tensors)
    (tmp_path / "ckpt-2.index").write_bytes(bundles.index(entries))
    (tmp_path / f"ckpt-2{SHARD}").write_bytes(data)
    assert latest(tmp_path) == 1
    assert "broken-save" in codes(tmp_path)
    cli("prune", tmp_path, "--keep-last", 1, "--apply")
    assert (tmp_path / "ckpt-1.index").exists()


def test_a_rank_may_save_only_its_counter(tmp_path):
    job = Job(tmp_path).train(1000)
    counter = {b"save_counter/.ATTRIBUTES/VARIABLE_VALUE": bundles.numeric(bytes(8))}
    entries, data = bundles.layout(counter)
    job.file(1, 1000).write_bytes(bundles.index(entries))
    job.file(1, 1000, SHARD).write_bytes(data)
    assert latest(tmp_path) == 1000
