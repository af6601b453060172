"""Runs that several users share. Each command runs in a fork that has given up root."""

import errno
import importlib
import os
import pickle
import pkgutil
import shutil
import tempfile
import traceback
from pathlib import Path

import pytest

import ckptctl
from tests.formats import helpers
from tests.jobs import Job
from tests.support import cli

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
OWNER, COLLEAGUE, STRANGER, TEAM = 61001, 61002, 61003, 61000
APPLY = ("--apply", "--stopped")


@pytest.fixture(scope="module", autouse=True)
def imported(tmp_path_factory):
    """Python itself may lie where other users cannot read."""
    for module in pkgutil.walk_packages(ckptctl.__path__, "ckptctl."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    top = tmp_path_factory.mktemp("first")
    run = helpers.copy("hf-1rank", top)
    cli("report", run, "-o", top / "r.html", "--db", top / "db")
    cli("audit", run, "--db", top / "db")
    cli("ls", run, "--db", top / "db")


@pytest.fixture
def top():
    with tempfile.TemporaryDirectory() as path:  # pytest's own are closed to others
        os.chmod(path, 0o1777)
        yield Path(path)


def shared(run, mode=0o770):
    """With no setgid bit, so that the group has to be given."""
    for path in (run, *run.rglob("*")):
        os.chown(path, OWNER, TEAM)
        path.chmod(mode if path.is_dir() else mode & 0o666)
    return run


def by(user, command, run, *args, code=0, umask=0o077, groups=(TEAM,)):
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups(groups), os.setgid(user), os.setuid(user), os.umask(umask)
            os.environ["CKPTCTL_DB"] = f"{run.parent}/{user}.db"
            result = cli(command, run, *args, code=None)
            answer = (result.exit_code, result.output)
        except BaseException:
            answer = (None, traceback.format_exc())
        os.write(write, pickle.dumps(answer))
        os._exit(0)
    os.close(write)
    with open(read, "rb") as stream:
        status, output = pickle.load(stream)
    os.waitpid(child, 0)
    assert status == code, (command, output)
    return output


def tensorflow(top):
    return Job(top / "run", ranks=1).train(1500).root


def rights(path):
    return path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o7777


@pytest.mark.parametrize("umask", [0o077, 0o000, 0o777])
def test_a_colleagues_records_are_the_teams(top, umask):
    run = shared(tensorflow(top))
    by(COLLEAGUE, "pin", run, 500, umask=umask)
    assert rights(run / ".ckptctl/pins") == (COLLEAGUE, TEAM, 0o770)
    assert rights(run / ".ckptctl/pins/500.json") == (COLLEAGUE, TEAM, 0o660)
    assert "pinned" in by(OWNER, "prune", run, "--keep-last=1", *APPLY)
    by(OWNER, "unpin", run, 500)


def test_in_a_sticky_run_nobody_else_may_rewrite_a_record(top):
    run = shared(tensorflow(top), 0o1777)
    by(COLLEAGUE, "pin", run, 500)
    assert rights(run / ".ckptctl/pins/500.json")[2] == 0o644


@pytest.mark.parametrize(("user", "owner"), [(0, OWNER), (COLLEAGUE, COLLEAGUE)])
def test_a_rebuilt_state_file_stays_in_the_owners_reach(top, user, owner):
    run = shared(tensorflow(top))
    (run / "checkpoint").unlink()
    by(user, "repair", run, *APPLY)
    assert rights(run / "checkpoint") == (owner, TEAM, 0o660)
    by(OWNER, "repair", run, "--to", 1000, *APPLY)
    assert rights(run / "checkpoint") == (OWNER, TEAM, 0o660)


def test_a_colleague_prunes_and_leaves_the_owners_state_files(top):
    run = shared(tensorflow(top))
    before = (run / "checkpoint").read_bytes()
    assert "of another user" in by(COLLEAGUE, "prune", run, "--keep-last=2", *APPLY)
    assert (run / "checkpoint").read_bytes() == before and not (run / "ckpt-500.index").exists()
    by(OWNER, "audit", run)


def test_a_report_follows_the_umask_and_not_its_directory(top):
    by(OWNER, "report", shared(tensorflow(top)), "-o", top / "r.html")
    assert rights(top / "r.html") == (OWNER, OWNER, 0o600)


@pytest.mark.parametrize(("mode", "kept"), [(0o775, True), (0o770, False)])
def test_a_container_that_cannot_name_the_group(top, monkeypatch, mode, kept):
    run = tensorflow(top)
    for path in (run, *run.rglob("*")):
        os.chown(path, 0, TEAM)
        path.chmod(mode if path.is_dir() else mode & 0o666)

    def unmapped(*_, **__):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "chown", unmapped)
    cli("pin", run, 1000)
    result = cli("repair", run, "--to", 1000, *APPLY, code=None)
    assert (result.exit_code == 0) == kept
    assert kept or ("group" in result.stderr and rights(run / "checkpoint")[1] == TEAM)


def private(path, mode=0o700):
    path.mkdir(parents=True)
    (path / "results").write_text("theirs")
    os.chown(path, STRANGER, STRANGER)
    path.chmod(mode)


def with_bystanders(top, name):
    run = shared(tensorflow(top) if name == "tensorflow" else helpers.copy(name, top))
    saves = [] if name == "tensorflow" else helpers.saves(run)
    private(top / "home")
    private(run / "logs")
    for place in (run, *saves):
        (place / "notes.txt").touch(0o600)
        (place / "readme.md").symlink_to(top / "home/results")
        (place / "plot.png").symlink_to(top / "gone")
        if place != run:
            private(place / "private")
            private(place / "unsearchable", 0o744)
            private(place / "readable", 0o755)
            (place / "mine").symlink_to(top / "home/inner")
    return run


@pytest.mark.parametrize("name", ["tensorflow", "hf-1rank", "verl-ppo", "dcp-2rank"])
def test_private_files_and_links_stop_no_command(top, name):
    run = with_bystanders(top, name)
    theirs = len([*run.rglob("results")])
    for command in ("latest", "audit", "ls", "drift", "verify", "index"):
        by(OWNER, command, run)
    by(OWNER, "report", run, "-o", top / "r.html")
    by(OWNER, "prune", run, "--keep-last=1", "--trash", *APPLY)
    by(OWNER, "undo", run, *APPLY)
    by(OWNER, "prune", run, "--keep-last=1", "--trash", *APPLY)
    by(OWNER, "empty-trash", run)
    for command in (["latest"], ["audit"], ["repair", *APPLY], ["prune", "--keep-last=1", *APPLY]):
        by(OWNER, command[0], run, *command[1:])
    assert len([*run.rglob("results")]) == theirs


@pytest.mark.parametrize("user", [OWNER, 0])
@pytest.mark.parametrize("mode", [0o700, 0o744, 0o755])
def test_a_save_moves_aside_and_back_with_a_private_folder_in_it(top, user, mode):
    run = shared(helpers.copy("hf-1rank", top))
    save = run / "checkpoint-40"
    helpers.cut(save / "model.safetensors")
    private(save / "private", mode)
    by(user, "repair", run, *APPLY)
    assert not save.exists()
    by(user, "undo", run, *APPLY)
    assert rights(save / "private") == (STRANGER, STRANGER, mode)
    by(user, "repair", run, *APPLY)
    by(user, "empty-trash", run)
    assert [path.name for path in run.glob(".ckptctl/trash/*/*/*")] == ["private"]
    assert len([*run.rglob("results")]) == 1
    by(user, "prune", run, "--keep-last=1", *APPLY)


def test_a_repair_that_lacks_the_rights_is_refused_first(top):
    run = shared(tensorflow(top))
    before = sorted(run.rglob("*"))
    assert "may be refused" in by(COLLEAGUE, "repair", run, "--to", 1000)
    assert "only its owner" in by(COLLEAGUE, "repair", run, "--to", 1000, *APPLY, code=5)
    assert sorted(run.rglob("*")) == before
    run = shared(helpers.copy("hf-1rank", top))
    (run / "checkpoint-40").chmod(0o750)
    assert "only its owner" in by(COLLEAGUE, "repair", run, "--to", 30, *APPLY, code=5)
    assert not (run / ".ckptctl").exists()


def test_a_mount_that_gives_every_file_one_owner(top, monkeypatch):
    run = shared(tensorflow(top))
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)  # and yet new files are the owner's
    by(OWNER, "repair", run, "--to", 1000)
    by(OWNER, "prune", run, "--keep-last=2", *APPLY)
    assert "ckpt-500" not in (run / "checkpoint").read_text()
    by(OWNER, "repair", run, "--to", 1000, *APPLY)
    assert "ckpt-1500" not in (run / "checkpoint").read_text()


def test_a_group_that_cannot_be_kept_leaves_no_change_unfinished(top):
    run = shared(tensorflow(top))
    assert "g+s" in by(OWNER, "repair", run, "--to", 1000, *APPLY, code=5, groups=())
    assert "g+s" in by(OWNER, "prune", run, "--keep-last=2", *APPLY, groups=())
    assert rights(run / "checkpoint") == (OWNER, TEAM, 0o660)
    shared(run, 0o2770)
    by(OWNER, "repair", run, "--to", 1000, *APPLY, groups=())


@pytest.mark.parametrize("user", [OWNER, 0])
@pytest.mark.parametrize("change", [("prune", "--keep-last=1", "--trash"), ("repair", "--to=30")])
def test_a_private_save_stays_private_in_the_trash_and_after_undo(top, user, change):
    run = shared(helpers.copy("hf-1rank", top), 0o775)
    os.chown(run, STRANGER, TEAM)
    save = run / ("checkpoint-10" if change[0] == "prune" else "checkpoint-40")
    os.chown(save, OWNER, OWNER)
    save.chmod(0o700)
    by(user, change[0], run, *change[1:], *APPLY, umask=0o022)
    (trashed,) = run.glob(f".ckptctl/trash/*/{save.name}")
    assert rights(trashed) == (OWNER, OWNER, 0o700) and rights(trashed.parent)[1:] == (TEAM, 0o775)
    by(user, "undo", run, *APPLY, umask=0o022)
    assert rights(save) == (OWNER, OWNER, 0o700)


def test_a_folder_keeps_a_group_that_its_mover_is_not_in(top):
    run = shared(helpers.copy("hf-1rank", top))
    private(folder := run / "checkpoint-40/eval", 0o770)
    os.chown(folder, OWNER, STRANGER)
    by(OWNER, "repair", run, "--to=30", *APPLY)
    by(OWNER, "undo", run, *APPLY)
    assert rights(folder) == (OWNER, STRANGER, 0o770)


def test_one_who_is_shut_out_of_the_records_learns_whose_they_are(top):
    run = shared(tensorflow(top), 0o775)
    by(COLLEAGUE, "pin", run, 500)
    output = by(OWNER, "prune", run, "--keep-last=1", *APPLY, code=5, groups=())
    assert f"user {COLLEAGUE} and group {TEAM}" in output


def test_a_colleagues_pin_in_a_sticky_run_is_theirs_to_lift(top):
    run = shared(tensorflow(top), 0o1777)
    by(COLLEAGUE, "pin", run, 500)
    assert "another user's" in by(OWNER, "unpin", run, 500, code=5)


@pytest.mark.parametrize("name", ["hf-1rank", "verl-ppo", "dcp-2rank"])
def test_a_colleagues_failed_trash_is_not_in_the_owners_way(top, name):
    run = shared(helpers.copy(name, top), 0o755)
    run.chmod(0o775)
    by(COLLEAGUE, "prune", run, "--keep-last=1", "--trash", *APPLY, code=5)
    by(OWNER, "prune", run, "--keep-last=1", "--trash", *APPLY)


@pytest.mark.parametrize("mode", [0o755, 0o700])
@pytest.mark.parametrize("change", [("prune", "--keep-last=1", "--trash"), ("repair", "--to=10")])
def test_an_undo_that_lacks_the_rights_is_refused_first(top, change, mode):
    run = shared(helpers.copy("hf-1rank", top), 0o775)
    (run / "checkpoint-20").chmod(mode)
    private(run / "checkpoint-30/private")
    before = sorted(run.glob("checkpoint-*/*"))
    by(OWNER, change[0], run, *change[1:], *APPLY)
    assert "repair /" not in by(COLLEAGUE, "undo", run, *APPLY, code=5)  # that would not help
    assert not (run / "checkpoint-20").exists()
    if mode == 0o755:
        by(STRANGER, "undo", run, groups=())
    by(OWNER, "undo", run, *APPLY)
    assert sorted(run.glob("checkpoint-*/*")) == before


def test_an_undo_into_a_directory_of_another_user_is_refused_first(top):
    run = shared(tensorflow(top), 0o775)
    by(OWNER, "prune", run, "--keep-last=1", "--trash", *APPLY)
    (run / "iter_rank_00").chmod(0o755)
    assert "iter_rank_00" in by(COLLEAGUE, "undo", run, *APPLY, code=5)


def test_a_state_file_that_cannot_be_rebuilt_is_refused_first(top):
    run = shared(tensorflow(top), 0o775)
    (run / "iter_rank_00/checkpoint").unlink()
    (run / "iter_rank_00").chmod(0o755)
    assert "Nothing was changed" in by(COLLEAGUE, "repair", run, *APPLY, code=5)
    by(OWNER, "repair", run, *APPLY)


def test_the_owner_named_is_that_of_what_is_closed(top):
    run = shared(helpers.copy("hf-1rank", top), 0o775)
    by(COLLEAGUE, "pin", run, 40)
    (run / "checkpoint-10").chmod(0o700)
    by(OWNER, "prune", run, "--keep-last=1", "--trash", *APPLY)
    output = by(COLLEAGUE, "undo", run, *APPLY, code=5)
    assert f"checkpoint-10 belongs to user {OWNER}" in output and "join" not in output


@pytest.mark.parametrize("mode", [0o755, 0o700])
@pytest.mark.parametrize("change", [("prune", "--keep-last=1", "--trash"), ("repair", "--to=10")])
def test_a_trash_that_a_colleague_cannot_empty_can_still_be_undone(top, change, mode):
    run = shared(helpers.copy("hf-1rank", top), 0o775)
    (run / "checkpoint-20").chmod(mode)
    before = sorted(run.glob("checkpoint-*/*"))
    by(OWNER, change[0], run, *change[1:], *APPLY)
    assert "only its owner" in by(COLLEAGUE, "empty-trash", run)
    by(OWNER, "undo", run, *APPLY)
    assert sorted(run.glob("checkpoint-*/*")) == before


def test_a_trash_of_files_in_a_closed_directory_can_still_be_undone(top):
    run = shared(tensorflow(top), 0o775)
    (run / "iter_rank_00").chmod(0o755)
    by(OWNER, "prune", run, "--keep-last=1", "--trash", *APPLY)
    assert "only its owner" in by(COLLEAGUE, "empty-trash", run)
    assert "can go" in by(STRANGER, "empty-trash", run, "--dry-run", groups=())
    by(OWNER, "undo", run, *APPLY)
    assert (run / "ckpt-500.index").exists()


@pytest.mark.parametrize("change", [("prune", "--keep-last=1", "--trash"), ("repair", "--to=1000")])
def test_an_undo_that_cannot_rewrite_a_state_file_is_refused_first(top, change):
    run = shared(tensorflow(top))
    before = (run / "checkpoint").read_bytes()
    by(OWNER, change[0], run, *change[1:], *APPLY)
    assert "nothing was changed" in by(COLLEAGUE, "undo", run, *APPLY, code=5)
    by(OWNER, "prune", run, "--keep-last=5", *APPLY)
    by(OWNER, "undo", run, *APPLY)
    assert (run / "checkpoint").read_bytes() == before


def test_a_private_save_in_an_emptied_trash_is_not_in_verifys_way(top):
    run = shared(helpers.copy("hf-1rank", top), 0o775)
    (save := run / "checkpoint-40").chmod(0o700)
    (save / "notes.txt").touch()
    helpers.rot(save / "optimizer.pt")
    by(OWNER, "verify", run, code=1)
    by(OWNER, "repair", run, *APPLY)
    by(OWNER, "empty-trash", run)
    shutil.copytree(helpers.RUNS / "hf-1rank/checkpoint-40", save)
    assert "could not be recorded" not in by(COLLEAGUE, "verify", run)
