"""A clean save that takes the name of a corrupt one in the trash."""

import shutil

import ckptctl
from ckptctl.scan import load
from tests.changing.ends import APPLY
from tests.formats import helpers as h
from tests.jobs import latest
from tests.support import cli


def set_aside(run):
    h.rot(run / "checkpoint-40/optimizer.pt")
    ckptctl.verify(run)
    cli("repair", run, *APPLY)


def restore(run):
    shutil.copytree(h.RUNS / "hf-1rank/checkpoint-40", run / "checkpoint-40")
    cli("verify", run)


def test_a_backup_with_the_same_sizes_and_times(tmp_path, monkeypatch):
    # As over SFTP, which shows no change time.
    monkeypatch.setattr(load, "signature", lambda save: str([file.size for file in save.files]))
    set_aside(run := h.copy("hf-1rank", tmp_path))
    restore(run)
    assert latest(run, "--db", tmp_path / "other.db") == 40
    shutil.rmtree(run / "checkpoint-40")
    cli("undo", run, *APPLY)
    assert latest(run, "--db", tmp_path / "other.db") == 30


def test_what_an_emptied_trash_keeps_holds_no_record(tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    (run / "checkpoint-40/notes.txt").write_text("mine")
    set_aside(run)
    cli("empty-trash", run)
    restore(run)
    assert not [*run.glob(".ckptctl/damage/*"), *run.glob(".ckptctl/pins/*")]


def test_a_whole_save_that_an_emptied_trash_keeps_holds_its_record(tmp_path):
    set_aside(run := h.copy("hf-1rank", tmp_path))
    (trashed,) = run.glob(".ckptctl/trash/*/checkpoint-40")
    shutil.copytree(trashed, tmp_path / "kept")
    cli("empty-trash", run)
    shutil.copytree(tmp_path / "kept", trashed)  # as an unjudged save stays
    restore(run)
    shutil.rmtree(run / "checkpoint-40")
    trashed.rename(run / "checkpoint-40")
    assert latest(run, "--db", tmp_path / "other.db") == 30
