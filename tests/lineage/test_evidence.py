"""Lineage that nobody declared, and what must not pass for it."""

import shutil

import pytest

from tests.lineage.runs import START, copy_save, edges, kept, run, state
from tests.support import FIXTURES, cli, cli_json, copy_run, shared

LATER = START + 10_000


def test_listed_saves(tmp_path):
    parent, child = run(tmp_path / "parent"), run(tmp_path / "child", [500])
    state(child, ["../parent/ckpt-100", "../parent/ckpt-200", "ckpt-500"])
    assert edges(child, "ancestors") == [("parent", 200, "listed")]
    assert edges(parent, "descendants") == [("child", 200, "listed")]
    assert cli_json("lineage", "show", child)["attempts"][0]["first_step"] == 500
    # The child's trainer drops old entries; the index remembers where it came from.
    state(child, ["ckpt-500"])
    assert edges(child, "ancestors") == [("parent", 200, "listed")]
    assert [*kept(parent)] == [200, 400]


def test_a_real_list_whose_parent_is_not_here():
    (edge,) = cli_json("lineage", "show", shared("public/states/023-dotdot-lineage"))["ancestors"]
    assert edge["run"].endswith("/ckpt2/p0n1")
    assert (edge["step"], edge["evidence"], edge["state"]) == (4000, "listed", "missing")


def test_fine_tunes_descend_from_the_parent_and_not_from_each_other(tmp_path):
    a, b = (run(tmp_path / n, [0, 50], {0: "parent@200"}, LATER) for n in "ab")
    c = run(tmp_path / "c", [200, 250], {200: "parent@200"}, LATER)
    parent = run(tmp_path / "parent")
    cli("index", tmp_path)
    for child in (a, b, c):
        (edge,) = cli_json("lineage", "show", child)["ancestors"]
        assert (edge["parent"], edge["step"], edge["guess"]) == (str(parent), 200, False)
        assert edges(child, "descendants") == []
        assert len(kept(child)) == 1
    assert kept(parent)[200].count("same content") == 3
    assert edges(f"{parent}@300", "descendants") == []
    assert len(edges(f"{parent}@200", "descendants")) == 3


def test_a_fork_of_unknown_direction_is_a_guess_and_both_keep_it(tmp_path):
    same = {100: "a@100", 200: "a@200"}
    a, b = run(tmp_path / "a", start=None), run(tmp_path / "b", same=same, start=None)
    cli("index", tmp_path)
    (edge,) = cli_json("lineage", "show", b)["ancestors"]
    assert edge["guess"] and edge["step"] == 200
    assert "guess" in cli("lineage", "show", b).stdout
    assert all([*kept(path)] == [200, 400] and "guess" in kept(path)[200] for path in (a, b))
    cli("lineage", "link", a, f"{b}@200")
    assert edges(b, "ancestors") == []
    assert [*kept(a)] == [400]


@pytest.mark.parametrize("first", [0, 1])
def test_a_sweeps_untrained_first_save_is_no_lineage(tmp_path, first):
    runs = [run(tmp_path / name, [first, 100, 200], {first: "seed"}) for name in "abc"]
    cli("index", tmp_path)
    assert [edges(r, "ancestors") + edges(r, "descendants") for r in runs] == [[], [], []]
    assert [*kept(runs[0])] == [200]


def test_equal_iterators_are_no_lineage(tmp_path):
    for name in "ab":
        run(tmp_path / name)
        for rank in (0, 1):
            run(tmp_path / name / f"rank_{rank}")
    cli("index", tmp_path)
    assert edges(tmp_path / "a", "descendants") == edges(tmp_path / "b", "descendants") == []


def test_one_seed_trained_twice_is_no_lineage(tmp_path):
    run(tmp_path / "a")
    b = run(tmp_path / "b", same={100: "a@100", 200: "a@200"}, start=LATER)
    cli("index", tmp_path)
    assert edges(b, "ancestors") == edges(b, "descendants") == []


def test_a_backup_holds_back_one_checkpoint_and_says_so(tmp_path):
    backup = shutil.copytree(run(tmp_path / "job", [100, 200, 300]), tmp_path / "backup")
    job = run(tmp_path / "job", [100, 200, 300, 400, 500])
    cli("index", tmp_path)
    assert [*kept(job)] == [300, 500]
    assert f"copied to {backup}" in kept(job)[300]
    shutil.rmtree(backup)
    assert [*kept(job)] == [500]


def test_a_run_is_not_its_own_relative_when_moved_or_linked_to(tmp_path):
    cli("index", run(tmp_path / "old"))
    new = shutil.move(tmp_path / "old", tmp_path / "new")
    (tmp_path / "alias").symlink_to(new)
    cli("index", tmp_path / "alias")
    assert edges(new, "ancestors") == edges(new, "descendants") == []


def test_a_copy_of_a_run_whose_content_repeats_holds_back_nothing(tmp_path):
    job = run(tmp_path / "job", same=dict.fromkeys((100, 200, 300, 400), "frozen"))
    copy = shutil.copytree(job, tmp_path / "copy")
    cli("index", tmp_path)
    assert [*kept(job)] == [*kept(copy)] == [400]


def test_many_copies_hang_from_the_first(tmp_path):
    for name in "bcd":
        shutil.copytree(run(tmp_path / "a"), tmp_path / name)
    cli("index", tmp_path)
    assert edges(tmp_path / "d", "ancestors") == [("a", 400, "content")]
    assert len(edges(tmp_path / "a", "descendants")) == 3


def test_a_pruned_ancestor_stays_in_the_picture(tmp_path):
    parent = run(tmp_path / "parent")
    kept(parent, "--apply")
    child = run(tmp_path / "child", [0, 50], {0: "parent@200"})
    (edge,) = cli_json("lineage", "show", child)["ancestors"]
    assert (edge["step"], edge["pruned"], edge["state"]) == (200, True, "pruned")
    assert "same content, removed by prune" in cli("lineage", "show", child).stdout


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001"])
def test_identify_a_renamed_copy_of_a_pruned_save(tmp_path, suffix):
    original = copy_run("electra-4rank", tmp_path)
    copy = copy_save(original / "ckpt-2000", tmp_path / "best")
    assert cli_json("lineage", "identify", copy)["matches"] == []
    kept(original, "--apply")
    (match,) = cli_json("lineage", "identify", f"{copy}{suffix}")["matches"]
    assert (match["run"], match["step"], match["status"]) == (str(original), 2000, "pruned")


@pytest.mark.parametrize(
    "save", ["hf-2rank/checkpoint-20", "dcp-2rank/step-20", "verl-ppo/global_step_20"]
)
def test_identify_a_directory(tmp_path, save):
    original = FIXTURES / "torch-runs" / save
    cli("index", original.parent)
    for path in (shutil.copytree(original, tmp_path / "best"), original):
        (match,) = cli_json("lineage", "identify", path)["matches"]
        assert (match["run"], match["step"]) == (str(original.parent), 20)


def test_identify_says_why_it_cannot(tmp_path):
    job = run(tmp_path / "job")
    assert "ckpt-100" in cli("lineage", "identify", job, code=2).stderr
    assert "not one checkpoint" in cli("lineage", "identify", tmp_path / "no/such", code=2).stderr
    (job / "ckpt-100.index").write_bytes(b"x" * 100)
    assert "ckpt-100.index" in cli("lineage", "identify", job / "ckpt-100", code=4).stderr
    weights = tmp_path / "model"
    weights.mkdir()
    (weights / "config.json").write_text("{}")
    (weights / "model.safetensors").write_bytes(b"\x02\0\0\0\0\0\0\0{}")
    assert "no checksums" in cli("lineage", "identify", weights, code=2).stderr
