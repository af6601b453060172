"""Declared links: what they protect, and what they survive."""

import shutil

import pytest

from ckptctl.errors import StorageError
from ckptctl.records.lock import Lock
from ckptctl.storage.local import LocalStorage
from tests.lineage.runs import edges, kept, run
from tests.support import FIXTURES, cli, cli_json, copy_run


@pytest.fixture
def pair(tmp_path):
    child, parent = run(tmp_path / "lab/child"), run(tmp_path / "lab/parent")
    cli("lineage", "link", child, f"{parent}@200")
    return child, parent


@pytest.fixture
def elsewhere(tmp_path):
    """The options of a machine whose index is empty."""
    return "--db", tmp_path / "other.db"


def records(path):
    return {file.name: file.read_bytes() for file in path.glob(".ckptctl/lineage/*")}


def test_a_prune_on_any_machine_keeps_the_step_until_it_is_unlinked(pair, elsewhere):
    child, parent = pair
    assert kept(parent, "--apply", *elsewhere)[200] == f"parent of {child}"
    assert sorted(f.name for f in parent.glob("*.index")) == ["ckpt-200.index", "ckpt-400.index"]
    assert cli_json("lineage", "unlink", child, parent, *elsewhere)["steps"] == [200]
    assert [*kept(parent)] == [400]  # this index still holds the link
    assert records(child) == records(parent) == {}
    assert cli_json("lineage", "unlink", child, parent, *elsewhere)["steps"] == []


def test_linking_twice_changes_nothing(pair):
    before = [*map(records, pair)]
    cli("lineage", "link", pair[0], f"{pair[1]}@200")
    assert [*map(records, pair)] == before


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_links_go_with_the_folder(pair, tmp_path, carry):
    new = tmp_path / "deep/er"
    new.parent.mkdir()
    carry(tmp_path / "lab", new)
    ancestors = cli_json("lineage", "show", new / "child")["ancestors"]
    assert [e["run"] for e in ancestors if e["child"] == f"{new}/child" and not e["guess"]] == [
        f"{new}/parent"
    ]
    assert kept(new / "parent")[200] == f"parent of {new}/child"


def test_a_child_that_moved_alone_stays_protected_and_can_be_mended(pair, tmp_path):
    moved, parent = shutil.move(pair[0], tmp_path / "moved"), pair[1]
    assert edges(moved, "ancestors") == [("parent", 200, "declared")]
    assert "no longer there" in kept(parent)[200]
    cli("lineage", "link", moved, f"{parent}@200")
    assert len(records(parent)) == 1
    assert kept(parent)[200] == f"parent of {moved}"


def test_a_child_that_moved_alone_can_be_unlinked(pair, tmp_path):
    cli("lineage", "unlink", shutil.move(pair[0], tmp_path / "moved"), pair[1])
    assert 200 not in kept(pair[1])


def test_a_copy_of_the_child_gets_a_link_of_its_own(pair, tmp_path, elsewhere):
    copy = shutil.copytree(pair[0], tmp_path / "lab/copy")
    cli("lineage", "link", copy, f"{pair[1]}@200")
    assert (len(records(copy)), len(records(pair[1]))) == (1, 2)
    cli("lineage", "unlink", copy, pair[1])
    assert kept(pair[1], *elsewhere)[200] == f"parent of {pair[0]}"


def test_a_deleted_child_can_be_unlinked(pair):
    shutil.rmtree(pair[0])
    assert 200 in kept(pair[1])
    cli("lineage", "unlink", pair[0], f"{pair[1]}@200")
    assert 200 not in kept(pair[1])


def test_unlinking_a_copy_of_the_child_leaves_the_originals_link(pair, tmp_path, elsewhere):
    copy = shutil.copytree(pair[0], tmp_path / "lab/copy")
    cli("lineage", "unlink", copy, pair[1])
    assert kept(pair[1], *elsewhere)[200] == f"parent of {pair[0]}"


def test_refusals_write_nothing(pair, tmp_path):
    child, parent = pair
    third = run(tmp_path / "third")
    cli("lineage", "link", third, f"{child}@100")
    before = [*map(records, (child, parent, third))]
    for args, cause in [
        ((parent, f"{third}@100"), "cycle"),
        ((child, f"{child}@100"), "itself"),
        ((child, f"{parent}@250"), "no checkpoint of step 250"),
        ((child, parent), "@STEP"),
        ((child, f"{parent}@last"), "plain digits"),
        ((tmp_path / "typo", f"{parent}@100"), "does not exist"),
    ]:
        assert cause in cli("lineage", "link", *args, code=2).stderr
    assert [*map(records, (child, parent, third))] == before


def test_a_pruned_step_cannot_be_linked(pair):
    kept(pair[1], "--apply")
    assert "step 300" in cli("lineage", "link", pair[0], f"{pair[1]}@300", code=2).stderr


def test_a_locked_parent_refuses_the_link(pair):
    with Lock(LocalStorage(), str(pair[1])):
        assert "locked" in cli("lineage", "link", pair[0], f"{pair[1]}@300", code=5).stderr
    assert len(records(pair[0])) == 1


def test_a_parent_that_cannot_be_written(tmp_path, monkeypatch, elsewhere):
    child, parent = run(tmp_path / "lab/child"), run(tmp_path / "lab/parent")
    mark = LocalStorage.mark

    def refuse(self, root, path, data):
        if root == str(parent):
            raise StorageError(f"Cannot write {path}: Permission denied.")
        mark(self, root, path, data)

    monkeypatch.setattr(LocalStorage, "mark", refuse)
    assert "cannot be written" in cli("lineage", "link", child, f"{parent}@200").stderr
    assert not records(parent)
    assert 200 in kept(parent)
    assert 200 not in kept(parent, *elsewhere)
    plans = cli_json("prune", tmp_path / "lab", "--keep-last", 1, *elsewhere)["runs"]
    assert [[item["step"] for item in plan["keep"]] for plan in plans] == [[400], [200, 400]]


@pytest.mark.parametrize("damage", [b"{", b'{"version": 1}', b'{"version": 99}'])
def test_an_unreadable_link_stops_a_prune(pair, damage):
    (record,) = pair[1].glob(".ckptctl/lineage/*")
    record.write_bytes(damage)
    assert record.name in cli("prune", pair[1], "--keep-last", 1, "--apply", code=5).stderr
    assert len([*pair[1].glob("*.index")]) == 4


def test_a_job_can_be_linked_before_its_first_save(tmp_path):
    (child := tmp_path / "child").mkdir()
    cli("lineage", "link", child, f"{run(tmp_path / 'a@b')}@100")
    cli("latest", child, code=3)
    assert edges(child, "ancestors") == [("a@b", 100, "declared")]
    assert edges(run(child), "ancestors") == [("a@b", 100, "declared")]


def test_a_step_that_was_saved_again_is_pointed_out(pair):
    run(pair[1], same={200: "retrained"})
    cli("index", pair[1])
    (edge,) = cli_json("lineage", "show", pair[0])["ancestors"]
    assert "other content" in edge["note"]


@pytest.mark.parametrize("name", ["hf-2rank", "dcp-2rank", "verl-ppo"])
def test_every_format_can_be_a_parent(tmp_path, elsewhere, name):
    parent = shutil.copytree(FIXTURES / "torch-runs" / name, tmp_path / name)
    child = copy_run("electra-4rank", tmp_path)
    cli("lineage", "link", child, f"{parent}@20")
    assert f"parent of {child}" in kept(parent, "--apply", *elsewhere)[20]
    assert edges(child, "ancestors") == [(name, 20, "declared")]


def test_every_store(store, tmp_path, elsewhere):
    child, parent = (store.upload(run(tmp_path / name), name) for name in ("child", "parent"))
    cli("lineage", "link", child, f"{parent}@200", *store.args)
    assert kept(parent, "--apply", *store.args, *elsewhere)[200] == f"parent of {child}"
    assert edges(child, "ancestors", *store.args, *elsewhere) == [("parent", 200, "declared")]
    cli("lineage", "unlink", child, parent, *store.args)
    assert 200 not in kept(parent, *store.args, *elsewhere)


def test_another_store_is_followed_only_once_it_is_indexed(memory_store, tmp_path, elsewhere):
    child, parent = run(tmp_path / "child"), memory_store.upload(run(tmp_path / "p"), "parent")
    cli("lineage", "link", child, f"{parent}@200")
    assert cli_json("lineage", "show", child)["ancestors"][0]["state"] == "present"
    assert cli_json("lineage", "show", child, *elsewhere)["ancestors"][0]["state"] == "unknown"
