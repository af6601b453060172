"""`lineage scan` and `identify`: what is read, and what the index remembers."""

import json
import os
import shutil
import sqlite3
import struct
from contextlib import closing

import pytest

import ckptctl
from ckptctl import lineage
from ckptctl.lineage import content
from ckptctl.lineage.weights import relate
from ckptctl.storage.local import LocalStorage
from tests.lineage import runs
from tests.lineage.runs import kept
from tests.lineage.toys import export, found, new, noise, pretrain, run, train, write
from tests.support import FIXTURES, cli, cli_json

FAMILY = FIXTURES / "lineage-runs"


@pytest.fixture
def reads(monkeypatch):
    """Each read of a local file: its path, where it began and its length."""
    seen, read = [], LocalStorage.read

    def counted(self, path, start=0, end=None):
        data = read(self, path, start, end)
        seen.append((path, start, len(data)))
        return data

    monkeypatch.setattr(LocalStorage, "read", counted)
    return seen


def matches(path):
    listed = cli_json("lineage", "identify", path)["matches"]
    others = (match for match in listed if match["path"] != str(path))
    return [(m["run"].rpartition("/")[2], m["step"], m["status"]) for m in others]


def deep(path, changed):
    """100 blocks of 7 matrices, in float64. Returns where the tensors begin."""
    names = [f"layers.{block}.{part}.weight" for block in range(100) for part in "abcdefg"]
    values = [struct.pack("<64d", *noise(n, count=64)) for n in range(3)]
    header, data = {}, []
    for n, name in enumerate(names):
        header[name] = {"dtype": "F64", "shape": [8, 8], "data_offsets": [512 * n, 512 * n + 512]}
        own = values[changed(name)]
        data.append(b"".join(struct.pack("<d", n + 1) + own[at + 8 : at + 256] for at in (0, 256)))
    listed = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(listed)) + listed + b"".join(data))
    return 8 + len(listed)


def test_a_deep_model_is_read_within_the_budget_and_every_block_counts(tmp_path, reads):
    start = deep(tmp_path / "pretrain/step-100.safetensors", lambda name: 0)
    deep(tmp_path / "pretrain/step-200.safetensors", lambda name: 1)
    tuned = tmp_path / "tune/step-30.safetensors"
    deep(tuned, lambda name: 1 if name.startswith("layers.97.") else 2)
    assert found(tmp_path) == {("tune", "pretrain", (200,), "weights")}
    ends = [(at, at + size) for path, at, size in reads if path == str(tuned)]
    tensors = sum(end - max(at, start) for at, end in ends if end > start)
    assert 0 < tensors <= 256_000 < tuned.stat().st_size - start


def test_a_repeated_scan_reads_no_weights(tmp_path, reads):
    saves = pretrain(tmp_path)
    write(tmp_path / "pretrain/step-50.safetensors", {name: [0.0] * 128 for name in new()})
    export(tmp_path / "out", saves[300])
    first = lineage.scan(tmp_path)
    reads.clear()
    again = lineage.scan(tmp_path)
    assert (again.sampled, again.unchanged, len(again.skipped)) == (0, 6, 1)
    assert again.edges == first.edges != ()
    assert [read for read in reads if read[0].endswith(".safetensors") and read[1] > 500] == []


def test_show_uses_the_stored_edges(tmp_path, monkeypatch):
    export(tmp_path / "out", pretrain(tmp_path)[300])
    lineage.scan(tmp_path)
    monkeypatch.setattr(relate, "relate", None)
    assert runs.edges(tmp_path / "pretrain", "descendants") == [("out", 300, "weights")]


def test_identify_names_the_pruned_source_of_a_bf16_export(tmp_path):
    parent = shutil.copytree(FAMILY / "pretrain", tmp_path / "pretrain")
    lineage.scan(parent)
    cli("prune", parent, "--keep-last", 1, "--apply")
    assert not (parent / "checkpoint-350").exists()
    for path in (FAMILY / "export-bf16", FAMILY / "export-bf16/model.safetensors"):
        assert matches(path) == [("pretrain", 350, "pruned")]
    assert "cast to bfloat16" in cli("lineage", "identify", FAMILY / "export-bf16").output
    lineage.scan(parent)
    assert matches(FAMILY / "export-bf16") == [("pretrain", 350, "pruned")]
    assert matches(FAMILY / "frozen/checkpoint-60") == matches(FAMILY / "lora-merged") == []


def test_identify_takes_a_loose_file(tmp_path):
    loose = write(tmp_path / "elsewhere/what-is-this.safetensors", pretrain(tmp_path)[200], "F16")
    lineage.scan(tmp_path / "pretrain")
    assert matches(loose) == [("pretrain", 200, "whole")]


def test_the_sample_outlives_the_checkpoint(tmp_path):
    saves = pretrain(tmp_path)
    lineage.scan(tmp_path)
    (tmp_path / "pretrain/step-300.safetensors").unlink()
    run(tmp_path / "tune", train(saves[300], 2, 0.005, "chat", every=30))
    assert found(tmp_path) == {("tune", "pretrain", (300,), "similar?")}
    shutil.rmtree(tmp_path / "pretrain")
    out = export(tmp_path / "out", saves[200])
    assert ("out", "pretrain", (200,), "weights") in found(tmp_path)
    assert matches(out) == [("pretrain", 200, "swept")]


@pytest.mark.parametrize("every", [100, 1000])
def test_a_reused_directory_is_told_apart(tmp_path, every):
    out = export(tmp_path / "out", pretrain(tmp_path)[300])
    lineage.scan(tmp_path)
    shutil.rmtree(tmp_path / "pretrain")
    second = run(tmp_path / "pretrain", train(new(1), 4, 0.05, "books", every=every))
    assert matches(out) == [("pretrain", 300, "replaced" if every == 100 else "swept")]
    export(tmp_path / "later", second[2 * every])
    assert found(tmp_path) == {
        ("out", "pretrain", (), "weights"),
        ("later", "pretrain", (2 * every,), "weights"),
    }
    assert matches(out) == [("pretrain", 300, "replaced")]
    assert [*kept(tmp_path / "pretrain")] == [2 * every, 4 * every]


def test_a_model_that_is_overwritten_loses_its_parent(tmp_path):
    saves = pretrain(tmp_path)
    export(tmp_path / "out", saves[200])
    lineage.scan(tmp_path)
    export(tmp_path / "out", saves[400], "F16")
    assert found(tmp_path) == {("out", "pretrain", (400,), "weights")}


def test_samples_follow_a_move_and_a_touch(tmp_path):
    export(tmp_path / "old/out", pretrain(tmp_path / "old")[300])
    lineage.scan(tmp_path / "old")
    (tmp_path / "old/pretrain/step-300.safetensors").unlink()
    top = (tmp_path / "old").rename(tmp_path / "new")
    os.utime(top / "pretrain/step-200.safetensors", (1, 1))
    (edge,) = lineage.scan(top).edges
    assert (edge.parent, edge.child, edge.step) == (f"{top}/pretrain", f"{top}/out", 300)
    assert not edge.guess and lineage.scan(top).sampled == 0


@pytest.mark.parametrize("how", [shutil.copy2, shutil.copy])
def test_holds_follow_a_move_or_a_copy_before_any_scan(tmp_path, how):
    export(tmp_path / "old/out", pretrain(tmp_path / "old")[300])
    lineage.scan(tmp_path / "old")
    copy = shutil.copytree(tmp_path / "old/pretrain", tmp_path / "new/pretrain", copy_function=how)
    assert [*kept(copy)] == [300, 500]
    assert [*kept(copy, "--include-doubtful")] == [500]
    shutil.rmtree(tmp_path / "old")
    assert [*kept(copy.rename(tmp_path / "renamed"), "--include-doubtful")] == [300, 500]


def test_a_stranger_does_not_take_the_holds_of_a_deleted_run(tmp_path):
    export(tmp_path / "old/out", pretrain(tmp_path / "old")[300])
    lineage.scan(tmp_path / "old")
    shutil.rmtree(tmp_path / "old")
    run(tmp_path / "pretrain", train(new(1), 5, 0.05, "books"))
    assert [*kept(tmp_path / "pretrain")] == [500]


def test_a_moved_save_that_cannot_be_sampled_stays_on_a_guess(tmp_path):
    export(tmp_path / "old/out", pretrain(tmp_path / "old")[300])
    lineage.scan(tmp_path / "old")
    moved = (tmp_path / "old/pretrain").rename(tmp_path / "moved")
    write(moved / "step-300.safetensors", {name: [0.0] * 128 for name in new()})
    assert "--include-doubtful" in kept(moved)[300]


def test_include_doubtful_lifts_a_guess_and_no_proof(tmp_path):
    saves, parent = pretrain(tmp_path), tmp_path / "pretrain"
    export(tmp_path / "out", saves[200])
    run(tmp_path / "tune", train(saves[300], 2, 0.005, "chat", every=30))
    lineage.scan(tmp_path)
    assert "--include-doubtful" in kept(parent)[300]
    assert [*kept(parent, "--include-doubtful", "--trash", "--stopped", "--apply")] == [200, 500]
    assert "perhaps the parent of" in cli("empty-trash", parent).output
    assert [*parent.glob(".ckptctl/trash/*/step-300.safetensors")]


def test_a_save_that_is_cast_in_place_stays_the_parent(tmp_path):
    saves = pretrain(tmp_path)
    export(tmp_path / "out", saves[300])
    lineage.scan(tmp_path)
    write(tmp_path / "pretrain/step-300.safetensors", saves[300], "BF16")
    assert found(tmp_path) == {("out", "pretrain", (300,), "weights")}
    assert [*kept(tmp_path / "pretrain")] == [300, 500]


def test_forgetting_a_child_lifts_its_hold(tmp_path):
    out = export(tmp_path / "out", pretrain(tmp_path)[300])
    lineage.scan(tmp_path)
    assert "same weights" in kept(tmp_path / "pretrain")[300]
    assert cli_json("index", "--forget", out)["forgotten"] == [str(out)]
    assert [*kept(tmp_path / "pretrain")] == [500]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE sample_values SET spots = 'x'",
        "UPDATE sample_values SET spots = zeroblob(length(spots))",
        "UPDATE sample_layouts SET tensors = '[[1, 2]]'",
        "DELETE FROM sample_layouts",
    ],
)
def test_a_damaged_sample_is_named_with_the_way_out(tmp_path, damage):
    pretrain(tmp_path, 2)
    lineage.scan(tmp_path)
    with closing(sqlite3.connect(os.environ["CKPTCTL_DB"])) as db, db:
        db.execute(damage)
    assert "index --forget" in cli("lineage", "scan", tmp_path, code=5).stderr
    cli("index", "--forget", tmp_path)
    assert cli_json("lineage", "scan", tmp_path)["sampled"] == 2


def test_scan_says_what_it_cannot_sample(tmp_path):
    pretrain(tmp_path, 2)
    cut = export(tmp_path / "cut", new()) / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:20])
    output = cli("lineage", "scan", tmp_path).output
    assert "Cannot be sampled" in output and "cut: model.safetensors" in output
    (tmp_path / "empty").mkdir()
    assert cli_json("lineage", "scan", tmp_path / "empty", code=3)["edges"] == []


def test_naming_one_save_scans_its_run():
    assert lineage.scan(FAMILY / "tune-b/checkpoint-60").sampled == 2


def test_whole_copies_are_compared_in_linear_time(tmp_path, monkeypatch):
    original = runs.run(tmp_path / "copy-0", (100, 200))
    for n in range(1, 20):
        shutil.copytree(original, tmp_path / f"copy-{n}")
    ckptctl.index(tmp_path)
    looks, contents = [], content.RunFingerprints.contents.func
    counted = property(lambda run: looks.append(run) or contents(run))
    monkeypatch.setattr(content.RunFingerprints, "contents", counted)
    cli("prune", tmp_path, "--keep-last", 1)
    assert 20 <= len(looks) <= 5 * 20


def test_saves_that_differ_only_in_their_safetensors_are_no_copies(tmp_path):
    for name in ("a", "copy", "other"):
        shutil.copytree(FAMILY / "pretrain/checkpoint-100", tmp_path / name / "checkpoint-100")
    weights = "checkpoint-100/model.safetensors"
    shutil.copy(FAMILY / "pretrain/checkpoint-400/model.safetensors", tmp_path / "other" / weights)
    edges = cli_json("lineage", "show", tmp_path)["edges"]
    ends = {e[end] for e in edges if e["evidence"] == "content" for end in ("parent", "child")}
    assert ends == {f"{tmp_path}/a", f"{tmp_path}/copy"}
    assert matches(tmp_path / "a/checkpoint-100") == [("copy", 100, "whole")]
