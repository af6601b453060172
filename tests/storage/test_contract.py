"""What every storage does, on every backend."""

import itertools
import pickle
import threading

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import Conflict, Missing, Tree, open_storage
from tests.storage.conftest import opened

ODD = ["a*", "a?", "[a]", "a#1", "a%20b", "a b", "a+b", "a::b", "a&<b>", "{a}", "é雪", "a?x=1"]


def test_the_url_has_one_spelling(store):
    storage, root = opened(store)
    assert open_storage(root + "//", store.options)[1] == root
    assert storage.remote == (store.kind != "local")
    assert storage.swaps == (store.kind in ("s3", "azure", "gcs"))


def test_upload_and_tree_mirror_each_other(store, tmp_path):
    (tmp_path / ".ckptctl").mkdir()
    (tmp_path / ".ckptctl/lock").write_bytes(b"ours")
    (tmp_path / "a[1]").write_bytes(b"1")
    assert store.upload(tmp_path, "lr[0.1]") == f"{store.url}/lr[0.1]"
    assert store.tree("lr[0.1]") == {"a[1]": b"1"}
    assert store.tree() == {"lr[0.1]/a[1]": b"1"}


def test_kind_stat_and_listings_agree(store):
    store.put_all({"run/a": b"12", "run/ab": b"", "run/r0/deep/c": b"3", "run2/x": b"4"})
    storage, root = opened(store)
    run = f"{root}/run"
    kinds = [storage.kind(run + name) for name in ("", "/a", "/ab", "/r", "/r0", "/a/b")]
    assert kinds == ["dir", "file", "file", None, "dir", None]
    assert storage.stat(run) is storage.stat(f"{run}/none") is None
    listing = storage.list(run)
    assert (listing.path, set(listing.files), set(listing.dirs)) == (run, {"a", "ab"}, {"r0"})
    assert listing.files["a"] == storage.stat(f"{run}/a")
    assert listing.files["a"][:2] == (f"{run}/a", 2)
    assert listing.files["a"].mtime > 1e9
    assert set(storage.list(run, "ab").files) == {"ab"}
    assert (set(storage.list(run, "r").dirs), set(storage.list(run, "r").files)) == ({"r0"}, set())
    for absent in (f"{run}/none", f"{run}/a"):
        assert not storage.list(absent).files and not storage.list(absent).dirs
    if storage.remote:
        flat = storage.list_tree(run)
        assert set(flat) == {run, f"{run}/r0", f"{run}/r0/deep"}
        assert flat == {found.path: found for found in Tree(storage).walk(run)}


def test_reads(store):
    store.put_all({"f": b"0123456789", "empty": b""})
    storage, root = opened(store)
    spans = [(0, None), (3, None), (2, 5), (0, 1), (8, 99), (10, 12), (50, None), (4, 4), (5, 2)]
    for start, end in [*spans, (1, 1 << 70), (1 << 70, 1 << 71)]:
        assert storage.read(f"{root}/f", start, end) == b"0123456789"[start:end], (start, end)
    assert storage.read(f"{root}/empty") == storage.read(f"{root}/empty", 0, 8) == b""
    for span in ((), (2, 5), (3, 3)):
        with pytest.raises(Missing):
            storage.read(f"{root}/none", *span)


def test_nothing_is_stale(store):
    store.put_all({"a": b"1", "b": b"1"})
    storage, root = opened(store)
    first = storage.list(root).files["a"]
    assert storage.read(f"{root}/a") == b"1"
    store.put_all({"a": b"0123456789", "c": b"1"})
    store.remove("b")
    assert set(storage.list(root).files) == {"a", "c"}
    assert storage.read(f"{root}/a") == b"0123456789"
    assert storage.kind(f"{root}/b") is None
    assert storage.stat(f"{root}/a") != first


def test_a_pattern_in_the_run_name_touches_no_sibling(store):
    siblings = {f"{run}/{name}": b"keep" for run in ("lr0", "lr1", "lr.") for name in "cde"}
    store.put_all({**siblings, "lr[0.1]/c": b"c", "lr[0.1]/d": b"d", "lr[0.1]/e": b"e"})
    storage, root = opened(store)
    run = f"{root}/lr[0.1]"
    assert storage.delete(run, [storage.list(run).files["c"]]) == {}
    storage.move(run, f"{run}/d", f"{run}/trash/d")
    storage.replace(run, f"{run}/e", b"e", b"new")
    assert store.tree() == {**siblings, "lr[0.1]/trash/d": b"d", "lr[0.1]/e": b"new"}


def test_odd_names_are_literal(store):
    bystanders = {"a": b"keep", "ab": b"keep"}
    store.put_all({**bystanders, **{name: name.encode() for name in ODD}})
    storage, root = opened(store)
    listing = storage.list(root)
    assert set(listing.files) == {*bystanders, *ODD}
    for name in ODD:
        path, moved = f"{root}/{name}", f"{root}/to {name}/{name}"
        assert storage.stat(path) == listing.files[name]
        assert set(storage.list(root, name).files) == {n for n in ODD if n.startswith(name)}
        storage.replace(root, path, name.encode(), b"new")
        storage.move(root, path, moved)
        assert storage.read(moved) == store.get(f"to {name}/{name}") == b"new"
        storage.write(root, path, b"again")
    files = [storage.list(f"{root}/to {name}").files[name] for name in ODD]
    assert storage.delete(root, files + [storage.stat(f"{root}/{name}") for name in ODD]) == {}
    assert store.tree() == bystanders


@pytest.mark.parametrize("store", ["local", "disk", "memory", "s3", "azure"], indirect=True)
def test_more_than_a_thousand_keys(store):
    store.put_all({f"run/ckpt-{n}": b"x" for n in range(1030)})
    storage, root = opened(store)
    run = f"{root}/run"
    files = dict(storage.list(run).files)
    assert len(files) == 1030
    assert not storage.remote or storage.list_tree(run)[run].files == files
    store.put("run/ckpt-999", b"other")
    store.remove("run/ckpt-7")
    assert storage.changed(run, list(files.values())) == {f"{run}/ckpt-999"}
    del files["ckpt-999"], files["ckpt-1"]
    assert storage.delete(run, list(files.values())) == {}
    assert store.tree("run") == {"ckpt-1": b"x", "ckpt-999": b"other"}


def test_a_file_that_changed_stays_and_one_that_is_gone_is_done(store):
    store.put_all({"same": b"1", "other": b"1", "gone": b"1"})
    storage, root = opened(store)
    files = list(storage.list(root).files.values())
    store.put("other", b"22")
    store.remove("gone")
    assert storage.changed(root, files) == {f"{root}/other"}
    if store.kind == "gcs":  # its emulator ignores conditions: have each file looked at instead
        storage, _ = open_storage(root, {**store.options, "conditional_writes": False})
    assert storage.delete(root, files) == {
        f"{root}/other": "it has changed since the plan was made"
    }
    assert store.tree() == {"other": b"22"}


def test_replace_compares_first(store):
    store.put("keep", b"")
    storage, root = opened(store)
    path = f"{root}/checkpoint"
    steps = [None, None, b"one", b"", b"two", None]
    for before, after in itertools.pairwise(steps):
        for wrong in {None, b"", b"wrong"} - {before}:
            with pytest.raises(Conflict):
                storage.replace(root, path, wrong, after)
        assert store.tree().get("checkpoint") == before
        storage.replace(root, path, before, after)
        assert store.tree().get("checkpoint") == after
    assert store.names() == ["keep"]


@pytest.mark.parametrize("before", [None, b"old"])
@pytest.mark.parametrize("store", ["local", "s3", "azure"], indirect=True)
def test_one_of_racing_swaps_wins(store, before):
    store.put("checkpoint" if before else "other", b"old")
    storage, root = opened(store)
    start, winners, losers = threading.Barrier(3), [], []

    def swap(data):
        start.wait()
        try:
            storage.replace(root, f"{root}/checkpoint", before, data)
            winners.append(data)
        except Conflict:
            losers.append(data)

    threads = [threading.Thread(target=swap, args=(b"%d" % n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (winners, len(losers)) == ([store.get("checkpoint")], 2)


def test_write_and_mark_make_their_directories(store):
    storage, root = opened(store)
    for data in (b"a longer one", b"short"):
        storage.write(root, f"{root}/a/b/record", data)
        storage.mark(root, f"{root}/c/lock", data)
        assert store.tree() == {"a/b/record": data, "c/lock": data}


def test_move_is_repeatable_and_never_overwrites(store):
    store.put_all({"a": b"1", "b": b"2"})
    storage, root = opened(store)
    for _ in range(2):
        storage.move(root, f"{root}/a", f"{root}/t/a")
    for target in ("t/a", "b"):
        with pytest.raises(Conflict):
            storage.move(root, f"{root}/b", f"{root}/{target}")
    with pytest.raises(Missing):
        storage.move(root, f"{root}/none", f"{root}/u/none")
    assert store.tree() == {"t/a": b"1", "b": b"2"}
    assert storage.kind(f"{root}/u") is None


@pytest.mark.parametrize("store", ["memory", "s3", "azure", "gcs"], indirect=True)
def test_move_finishes_after_a_kill_between_copy_and_delete(store):
    store.put_all({"a": b"same", "t/a": b"same"})
    storage, root = opened(store)
    storage.move(root, f"{root}/a", f"{root}/t/a")
    assert store.tree() == {"t/a": b"same"}


@pytest.mark.parametrize("outside", ["run2/f", "run/../run2/f"])
def test_nothing_outside_the_root_is_changed(store, outside):
    before = {"run/f": b"1", "run2/f": b"1"}
    store.put_all(before)
    storage, root = opened(store)
    run, path = f"{root}/run", f"{root}/{outside}"
    files = [storage.stat(f"{run}/f"), storage.stat(f"{root}/run2/f")._replace(path=path)]
    for change in (
        lambda: storage.delete(run, files),
        lambda: storage.write(run, path, b"2"),
        lambda: storage.mark(run, path, b"2"),
        lambda: storage.replace(run, path, b"1", None),
        lambda: storage.move(run, path, f"{run}/g"),
        lambda: storage.move(run, f"{run}/none", path),
        lambda: storage.remove_directory(run, path),
    ):
        with pytest.raises(StorageError, match="not inside the run"):
            change()
    assert store.tree() == before


def test_remove_directory_takes_only_an_empty_one(store):
    store.put_all({"full/f": b"1", "file": b""})
    storage, root = opened(store)
    storage.make_directory(root, f"{root}/empty")
    for name in ("full", "file", "empty", "none"):
        storage.remove_directory(root, f"{root}/{name}")
    assert store.tree() == {"full/f": b"1", "file": b""}
    assert set(storage.list(root).dirs) == {"full"}


def test_a_pickled_storage_reads(store):
    store.put("f", b"data")
    storage, root = opened(store)
    file = storage.stat(f"{root}/f")
    clone = pickle.loads(pickle.dumps(storage))
    assert (clone.stat(file.path), clone.read(file.path, 1, 3)) == (file, b"at")
