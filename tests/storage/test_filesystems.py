"""HDFS, SFTP, and mounts or protocols that cannot rename or show links."""

import asyncio
import errno
import os
import stat
import threading
from concurrent.futures import Future

import fsspec
import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import open_storage
from tests.formats.helpers import POINTER, RUNS, copy, saves, step_of
from tests.jobs import Job
from tests.servers import HOST
from tests.storage import stubs
from tests.storage.conftest import DiskFileSystem
from tests.stores import Store
from tests.support import cli, cli_json, need, tree

CHANGES = [
    ("prune", "--keep-last", 1),
    ("prune", "--keep-last", 1, "--trash"),
    ("repair", "--to", 40),
]


@pytest.fixture
def hdfs(tmp_path):
    need("requests")
    with stubs.WebHDFS(tmp_path).serving() as stub:
        yield stub


@pytest.fixture
def sftp(tmp_path):
    need("asyncssh", "paramiko")
    import asyncssh

    password, connections = os.urandom(8).hex(), []

    class Login(asyncssh.SSHServer):
        def connection_made(self, connection):
            connections.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, _, given):
            return given == password

    class Files(asyncssh.SFTPServer):
        def __init__(self, channel):
            super().__init__(channel, chroot=bytes(tmp_path))

        def readlink(self, path):
            """As written, like OpenSSH. The default gives a path that is already resolved."""
            return os.readlink(self.map_path(path)).removeprefix(bytes(tmp_path))

    async def serve():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        async with asyncssh.listen(
            HOST, 0, server_factory=Login, server_host_keys=keys, sftp_factory=Files
        ) as server:
            port.set_result(server.get_port())
            await asyncio.to_thread(done.wait)
            for connection in connections:
                connection.abort()

    port, done = Future(), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    options = {"username": "me", "password": password, "look_for_keys": False, "allow_agent": False}
    yield Store(f"sftp://{HOST}:{port.result(60)}", options)
    done.set()
    thread.join()


@pytest.fixture(params=["hdfs", "sftp"])
def remote(request):
    return request.getfixturevalue(request.param)


def begun(run):
    """Records of changes, and temporary files."""
    return [*run.glob(".ckptctl/*/*.json"), *run.rglob("*.ckptctl-tmp")]


def everything(run):
    return {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}


def test_a_repair_replaces_the_pointer_keeps_its_mode_and_is_undone(remote, tmp_path):
    pointer = copy("verl-ppo", tmp_path) / POINTER
    pointer.chmod(0o640)
    run = (f"{remote.url}/verl-ppo", "--stopped", "--apply", *remote.args)
    cli("repair", *run, "--to", 40)
    assert (pointer.read_text(), stat.S_IMODE(pointer.stat().st_mode)) == ("40", 0o640)
    cli("undo", *run)
    assert tree(pointer.parent) == tree(RUNS / "verl-ppo")


def test_a_repair_leaves_no_empty_directory_for_the_trainer(remote, tmp_path):
    run = copy("hf-1rank", tmp_path)
    cli("repair", f"{remote.url}/hf-1rank", "--to", 30, "--stopped", "--apply", *remote.args)
    assert step_of(saves(run)[-1]) == 30


def test_hdfs_times_do_not_depend_on_the_time_zone(hdfs, tmp_path):
    (tmp_path / "f").touch()
    os.utime(tmp_path / "f", (1e9, 1e9))
    storage, path = open_storage(f"{hdfs.url}/f")
    assert storage.stat(path).mtime == 1e9 and len(hdfs.seen) == 1


@pytest.mark.parametrize("change", CHANGES)
def test_an_hdfs_gateway_that_cannot_replace_is_refused_first(hdfs, tmp_path, change):
    run, hdfs.overwrites = copy("verl-ppo", tmp_path), False
    result = cli(*change, f"{hdfs.url}/verl-ppo", "--stopped", "--apply", code=5)
    assert "cannot rename" in result.stderr and "NameNode" in result.stderr
    assert tree(run) == tree(RUNS / "verl-ppo") and not begun(run)
    cli("repair", f"{hdfs.url}/verl-ppo", "--stopped", "--apply")  # it has nothing to change


@pytest.mark.parametrize(
    "links",
    [
        {"best": "checkpoint-20"},
        {"best": "{run}/checkpoint-20/"},
        {"best": "../elsewhere", "../elsewhere": "hf-1rank/./checkpoint-20"},
        {"model.safetensors": "checkpoint-20/model.safetensors", "loop": "loop", "gone": "no/ne"},
    ],
)
def test_a_link_keeps_its_target_over_sftp(sftp, tmp_path, links):
    run = copy("hf-1rank", tmp_path)
    for name, target in links.items():
        (run / name).symlink_to(target.format(run=run))
    cli("prune", f"{sftp.url}/hf-1rank", "--keep-last", 1, "--apply", *sftp.args)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == [
        "checkpoint-20",
        "checkpoint-40",
    ]


def test_nothing_is_changed_through_a_link_over_sftp(sftp, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "f").write_bytes(b"1")
    (tmp_path / "run/up").symlink_to("..")
    (tmp_path / "run/f").symlink_to("../f")
    storage, root = open_storage(f"{sftp.url}/run", sftp.options)
    for path in (f"{root}/up/f", f"{root}/f"):
        assert set(storage.delete(root, [storage.stat(path)])) == {path}
        with pytest.raises(StorageError, match="left alone"):
            storage.replace(root, path, b"1", b"2")
    assert (tmp_path / "run/f").is_symlink() and (tmp_path / "f").read_bytes() == b"1"


def test_a_protocol_that_cannot_resolve_a_link_is_not_pruned(hdfs, tmp_path):
    run, status = copy("hf-1rank", tmp_path), hdfs.status
    (run / "best").symlink_to("checkpoint-20")
    hdfs.status = lambda path, *name: (
        status(path, *name) | ({"type": "SYMLINK"} if path.is_symlink() else {})
    )
    url, before = f"{hdfs.url}/hf-1rank", everything(run)
    assert (
        "best is a symbolic link" in cli("prune", url, "--keep-last", 1, "--apply", code=5).stderr
    )
    assert everything(run) == before and cli_json("latest", url)["step"] == 40


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EEXIST, errno.EPERM])
@pytest.mark.parametrize("change", CHANGES)
def test_a_mount_that_cannot_rename_is_refused_first(tmp_path, monkeypatch, change, code):
    run, real = copy("verl-ppo", tmp_path), os.replace

    def rename(old, new, **fds):
        onto_a_file = os.access(new, os.F_OK, dir_fd=fds.get("dst_dir_fd"))
        if onto_a_file or code in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise OSError(code, os.strerror(code))
        real(old, new, **fds)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)
    result = cli(*change, run, "--stopped", "--apply", code=5)
    assert "rename" in result.stderr and "s3://" in result.stderr
    assert tree(run) == tree(RUNS / "verl-ppo") and not begun(run)
    cli("repair", run, "--stopped", "--apply")  # it has nothing to change


@pytest.mark.parametrize("scheme", ["", "disk://"])
def test_a_rename_that_loses_the_file_is_not_called_done(tmp_path, monkeypatch, scheme):
    (tmp_path / "f").write_bytes(b"old")
    storage, root = open_storage(f"{scheme}{tmp_path}")
    monkeypatch.setattr(
        os, "replace", lambda old, _, src_dir_fd, **__: os.unlink(old, dir_fd=src_dir_fd)
    )
    monkeypatch.setattr(DiskFileSystem, "mv", lambda _, old, new: os.unlink(old))
    with pytest.raises(StorageError, match="does not hold what was just written"):
        storage.replace(root, f"{root}/f", b"old", b"new")


@pytest.mark.parametrize("scheme", ["", "disk://"])
def test_a_short_write_never_takes_the_place_of_a_whole_file(tmp_path, monkeypatch, scheme):
    (tmp_path / "f").write_bytes(b"old")
    storage, root = open_storage(f"{scheme}{tmp_path}")
    pipe = DiskFileSystem.pipe_file
    monkeypatch.setattr(os, "fsync", lambda fd: os.ftruncate(fd, 1))
    monkeypatch.setattr(DiskFileSystem, "pipe_file", lambda fs, key, data: pipe(fs, key, data[:1]))
    with pytest.raises(StorageError, match="does not hold what was just written"):
        storage.replace(root, f"{root}/f", b"old", b"new")
    assert tree(tmp_path) == {"f": b"old"}


def test_a_protocol_with_no_rename_is_read_back_too(memory_store, monkeypatch):
    memory_store.put("f", b"old")
    storage, root = open_storage(memory_store.url)
    for method, after in (("pipe_file", b"new"), ("rm_file", None)):
        monkeypatch.setattr(fsspec.get_filesystem_class("memory"), method, lambda *_: None)
        with pytest.raises(StorageError, match="does not hold what was just written"):
            storage.replace(root, f"{root}/f", b"old", after)


def test_a_folder_that_cannot_be_listed_over_sftp_stops_nothing(sftp, tmp_path, monkeypatch):
    import asyncssh

    run, url = copy("hf-1rank", tmp_path), f"{sftp.url}/hf-1rank"
    for save in saves(run):
        (save / "private").mkdir()
        (save / "private/results").write_text("theirs")
    scandir = asyncssh.SFTPServer.scandir

    def closed(self, path):
        if path.endswith(b"private"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(self, path)

    def do(command, *args):
        return cli(command, url, *args, *sftp.args)

    monkeypatch.setattr(asyncssh.SFTPServer, "scandir", closed)
    apply = ("--apply", "--stopped")
    for command in ("latest", "audit", "verify"):
        do(command)
    do("repair", "--to=30", *apply)
    assert not (run / "checkpoint-40").exists()
    do("undo", *apply)
    assert "checkpoint-40" in do("latest").stdout
    do("prune", "--keep-last=1", "--trash", *apply)
    do("undo", *apply)
    do("repair", "--to=30", *apply)
    do("empty-trash")
    do("prune", "--keep-last=1", *apply)
    assert len([*run.rglob("results")]) == 4


def refuse(monkeypatch, request, when):
    """Have the SFTP server deny one kind of request, where `when` holds of its arguments."""
    import asyncssh

    serve = getattr(asyncssh.SFTPServer, request)

    def guarded(self, *args):
        if when(*args):
            raise PermissionError(errno.EACCES, "Permission denied")
        return serve(self, *args)

    monkeypatch.setattr(asyncssh.SFTPServer, request, guarded)


@pytest.mark.parametrize("place", ["logs", "checkpoint-40", "checkpoint-40/eval"])
def test_a_link_into_a_closed_place_over_sftp_hides_no_other(sftp, tmp_path, monkeypatch, place):
    run, url = copy("hf-1rank", tmp_path), f"{sftp.url}/hf-1rank"
    (run / place).mkdir(exist_ok=True)
    (run / place / "readme.md").symlink_to(tmp_path / "home/notes")
    (run / place / "best").symlink_to(run / "checkpoint-10")
    refuse(monkeypatch, "lstat", lambda path: b"/home/" in path)
    apply = ("--apply", "--stopped", *sftp.args)
    for command in ("latest", "audit", "verify"):
        cli(command, url, *sftp.args)
    cli("repair", url, "--to=30", *apply)
    cli("undo", url, *apply)
    cli("prune", url, "--keep-last=1", *apply)
    assert (run / "checkpoint-10").exists() and not (run / "checkpoint-20").exists()


def test_a_save_whose_directory_stays_over_sftp_is_not_repaired(sftp, tmp_path, monkeypatch):
    copy("hf-1rank", tmp_path)
    refuse(monkeypatch, "rmdir", lambda path: path.endswith(b"checkpoint-40"))  # a sticky run
    cli("repair", f"{sftp.url}/hf-1rank", "--to=30", "--apply", "--stopped", *sftp.args, code=6)


def test_a_directory_stays_in_the_trash_if_sftp_hides_its_files(sftp, tmp_path, monkeypatch):
    import asyncssh

    run, url = copy("hf-1rank", tmp_path), f"{sftp.url}/hf-1rank"
    (run / "checkpoint-40/private").mkdir(0o744)
    (run / "checkpoint-40/private/results").write_text("theirs")
    scandir = asyncssh.SFTPServer.scandir

    async def readable(self, path):
        """OpenSSH leaves out the entries that it cannot stat."""
        async for entry in scandir(self, path):
            if entry.filename != b"results":
                yield entry

    monkeypatch.setattr(asyncssh.SFTPServer, "scandir", readable)
    cli("repair", url, "--to=30", "--apply", "--stopped", *sftp.args)
    cli("empty-trash", url, *sftp.args)
    assert [path.name for path in run.glob(".ckptctl/trash/*/*/*")] == ["private"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_state_file_over_sftp_leaves_nothing_unfinished(sftp, tmp_path, monkeypatch):
    run, url = Job(tmp_path / "run", ranks=1).train(1500).root, f"{sftp.url}/run"
    os.chown(run / "checkpoint", 61001, 61000)
    refuse(monkeypatch, "setstat", lambda _, attributes: attributes.uid is not None)
    before, apply = (run / "checkpoint").read_bytes(), ("--apply", "--stopped", *sftp.args)
    assert "Nothing was changed" in cli("repair", url, "--to=1000", *apply, code=5).stderr
    assert "another user" in cli("prune", url, "--keep-last=2", *apply).output
    assert (run / "checkpoint").read_bytes() == before and not [*run.rglob("*-tmp")]
