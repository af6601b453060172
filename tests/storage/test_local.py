"""What only a real filesystem can do, directly and through a user's own protocol."""

import fcntl
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import Conflict, DiskFull, Missing, Tree, local, open_storage
from tests.storage.conftest import opened
from tests.support import ROOT

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(params=["local", "disk"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


def unprivileged(store, code):
    """Run `code` as an ordinary user, and return its output or the error that ended it."""
    script = f"""
import os
import tests.storage.conftest
from ckptctl.storage import open_storage
os.chdir({store.url!r})
storage, root = open_storage({opened(store)[1]!r})
if os.geteuid() == 0:
    os.chroot(".")  # pytest's directories above it are closed to others
    root = root.replace({store.url!r}, "")
    os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
root += "/run"
try:
{textwrap.indent(code, "    ")}
except Exception as error:
    print(type(error).__name__, error)
"""
    os.chmod(store.url, 0o755)
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_no_change_goes_through_a_link_that_appears_after_the_plan(store):
    store.put("run/rank/f", b"1")
    storage, root = opened(store)
    run, path = f"{root}/run", f"{root}/run/rank/f"
    file = storage.stat(path)
    os.rename(f"{store.url}/run/rank", f"{store.url}/elsewhere")
    os.symlink("../elsewhere", f"{store.url}/run/rank")
    assert "symbolic link" in storage.delete(run, [file])[path]
    for change in (
        lambda: storage.write(run, path, b"2"),
        lambda: storage.mark(run, path, b"2"),
        lambda: storage.replace(run, path, b"1", b"2"),
        lambda: storage.move(run, path, f"{run}/g"),
        lambda: storage.move(run, f"{run}/none", path),
        lambda: storage.make_directory(run, f"{run}/rank/new"),
    ):
        with pytest.raises(StorageError, match="symbolic link"):
            change()
    storage.remove_directory(run, f"{run}/rank")
    assert os.listdir(f"{store.url}/elsewhere") == ["f"]
    assert store.get("run/rank/f") == b"1"


def test_a_link_to_a_file_is_read_and_moved_but_not_deleted_or_rewritten(store):
    store.put("target", b"1")
    os.symlink(f"{store.url}/target", f"{store.url}/link")
    storage, root = opened(store)
    listing, link = storage.list(root), f"{root}/link"
    assert listing.links == {"link": storage.real(f"{root}/target")}
    assert storage.read(link) == b"1"
    assert set(storage.delete(root, [listing.files["link"]])) == {link}
    with pytest.raises(StorageError, match="not a regular file"):
        storage.replace(root, link, b"1", b"2")
    storage.move(root, link, f"{root}/moved")
    assert os.path.islink(f"{store.url}/moved") and store.get("target") == b"1"


def test_a_run_that_is_itself_behind_a_link_can_be_changed(store):
    store.put("real/f", b"1")
    os.symlink("real", f"{store.url}/run")
    storage, root = opened(store)
    assert storage.delete(f"{root}/run", [storage.stat(f"{root}/run/f")]) == {}
    assert store.tree() == {}


def test_link_loops_and_dangling_links_are_not_files(store):
    store.put("f", b"1")
    for name, target in {"a": "b", "b": "a", "up": ".", "dangling": "none"}.items():
        os.symlink(target, f"{store.url}/{name}")
    storage, root = opened(store)
    [listing] = Tree(storage).walk(root)
    assert (set(listing.files), set(listing.dirs)) == ({"f"}, {"up"})
    assert set(listing.links) == {"a", "b", "up", "dangling"}
    assert set(storage.list_tree(root)) <= {root}
    assert storage.stat(f"{root}/a") is None


def test_a_fifo_is_not_a_file_and_blocks_nothing(store):
    os.mkfifo(f"{store.url}/checkpoint")
    storage, root = opened(store)
    path = f"{root}/checkpoint"
    assert not storage.list(root).files and storage.stat(path) is None
    with pytest.raises(StorageError):
        storage.read(path)
    with pytest.raises(StorageError, match="not a regular file"):
        storage.replace(root, path, None, b"new")
    assert Path(store.url, "checkpoint").is_fifo()


@pytest.mark.parametrize(
    "call", ["list(root + '/d')", "kind(root + '/d/f')", "read(root + '/d/f')"]
)
def test_an_unreadable_directory_is_an_error(store, call):
    store.put("run/d/f", b"1")
    os.chmod(f"{store.url}/run/d", 0)
    output = unprivileged(store, f"storage.{call}")
    os.chmod(f"{store.url}/run/d", 0o755)
    assert output.startswith("StorageError") and "Permission denied" in output


def test_a_denied_delete_names_its_file_and_the_rest_go(store):
    store.put_all({"run/shut/f": b"1", "run/open/f": b"1"})
    os.chmod(f"{store.url}/run/shut", 0o555)
    os.chmod(f"{store.url}/run/open", 0o777)
    code = "print(storage.delete(root, [storage.stat(f'{root}/{d}/f') for d in ('shut', 'open')]))"
    assert "Permission denied" in unprivileged(store, code)
    assert store.tree() == {"run/shut/f": b"1"}


@as_root
def test_replace_keeps_mode_and_owner(store):
    store.put("checkpoint", b"old")
    path = Path(store.url, "checkpoint")
    os.chown(path, 1234, 4321)
    path.chmod(0o640)
    storage, root = opened(store)
    with path.open("rb") as reader:
        storage.replace(root, f"{root}/checkpoint", b"old", b"new")
        assert reader.read() == b"old"  # it was not rewritten in place
    info = path.stat()
    assert (info.st_uid, info.st_gid, info.st_mode & 0o7777) == (1234, 4321, 0o640)
    assert store.tree() == {"checkpoint": b"new"}


@as_root
def test_replace_refuses_when_it_would_take_the_file_from_its_owner(store):
    store.put("run/checkpoint", b"old")
    os.chmod(f"{store.url}/run", 0o777)
    output = unprivileged(store, "storage.replace(root, root + '/checkpoint', b'old', b'new')")
    assert output.startswith("StorageError")
    assert store.tree() == {"run/checkpoint": b"old"}


@as_root
def test_our_directories_take_after_their_parent(tmp_path):
    os.chown(tmp_path, 1234, 4321)
    tmp_path.chmod(0o2770)
    storage, root = open_storage(str(tmp_path))
    storage.write(root, f"{root}/.ckptctl/record", b"1")
    info = (tmp_path / ".ckptctl").stat()
    assert (info.st_uid, info.st_gid, info.st_mode & 0o7777) == (1234, 4321, 0o2770)


def test_a_retry_clears_the_temporary_file_that_a_kill_left(store):
    store.put_all({"checkpoint": b"old", local.temporary_name("checkpoint"): b"ha"})
    storage, root = opened(store)
    storage.replace(root, f"{root}/checkpoint", b"old", b"new")
    assert store.tree() == {"checkpoint": b"new"}


def test_what_the_trainer_writes_while_the_copy_is_made_is_not_lost(store, monkeypatch):
    store.put("checkpoint", b"old")
    storage, root = opened(store)
    for late in ("fsync", "chmod"):  # each way to a disk ends its copy with one of them
        monkeypatch.setattr(os, late, lambda *_, **__: store.put("checkpoint", b"trainer"))
    with pytest.raises(Conflict):
        storage.replace(root, f"{root}/checkpoint", b"old", b"new")
    assert store.tree() == {"checkpoint": b"trainer"}


def test_a_lock_that_cron_holds_on_the_directory_does_not_hang_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr(local.mounts.time, "sleep", lambda _: None)
    held = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    storage, root = open_storage(str(tmp_path))
    storage.write(root, f"{root}/f", b"1")
    os.close(held)
    assert (tmp_path / "f").read_bytes() == b"1"


def test_a_file_that_vanishes_after_the_listing_is_missing(local_store):
    local_store.put("f", b"1")
    storage, root = opened(local_store)
    listing = storage.list(root)
    local_store.remove("f")
    assert "f" in listing.files
    with pytest.raises(Missing):
        listing.files["f"]


def test_hard_links_to_one_file_can_all_be_deleted(local_store):
    local_store.put("a", b"1")
    os.link(f"{local_store.url}/a", f"{local_store.url}/b")
    storage, root = opened(local_store)
    assert storage.delete(root, list(storage.list(root).files.values())) == {}
    assert local_store.tree() == {}


def test_local_spellings(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    (tmp_path / "x..y").symlink_to("a")
    monkeypatch.chdir(tmp_path)
    spellings = {"a/": "a", f"file://{tmp_path}/a": "a", f"/{tmp_path}/a": "a", "link/..": "a"}
    for given, name in {**spellings, "x..y": "x..y", "a::b": "a::b"}.items():
        assert open_storage(given)[1] == f"{tmp_path}/{name}"


@pytest.fixture
def small_disk(store):
    command = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", store.url]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield store
    subprocess.run(["umount", store.url], check=True)


def test_a_full_disk_harms_nothing_and_can_be_freed(small_disk):
    small_disk.put("checkpoint", b"old")
    with pytest.raises(OSError, match="No space"):
        small_disk.put("big", bytes(1 << 20))
    storage, root = opened(small_disk)
    with pytest.raises(DiskFull):
        storage.replace(root, f"{root}/checkpoint", b"old", b"new")
    with pytest.raises(DiskFull):
        storage.write(root, f"{root}/.ckptctl/record", b"plan")
    assert sorted(small_disk.names()) == ["big", "checkpoint"]
    if small_disk.kind == "local":
        assert storage.free_bytes(root) == 0
        storage.mark(root, f"{root}/.ckptctl/lock", b"holder")
        assert storage.kind(f"{root}/.ckptctl/lock") == "file"
    assert storage.delete(root, [storage.stat(f"{root}/big")]) == {}
    storage.replace(root, f"{root}/checkpoint", b"old", b"new")
    assert small_disk.tree() == {"checkpoint": b"new"}
