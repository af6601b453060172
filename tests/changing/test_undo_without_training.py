"""A whole save above a repair's step does not prove that the job has gone on."""

import os

import pytest

from tests.changing.ends import APPLY, job, resume
from tests.formats import helpers as h
from tests.jobs import latest
from tests.support import cli


def largest(run, step):
    files = (p for p in run.rglob("*") if p.is_file() and str(step) in str(p.relative_to(run)))
    return max(files, key=lambda file: file.stat().st_size)


def test_a_broken_save_is_restored_from_a_backup(tmp_path):
    job("verl", tmp_path)
    backup = (file := largest(tmp_path, 2000)).read_bytes()
    h.cut(file)
    cli("repair", tmp_path, *APPLY)
    file.write_bytes(backup)
    cli("undo", tmp_path, *APPLY)
    assert latest(tmp_path) == 2000


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_a_save_that_was_cut_off_is_touched(format, tmp_path):
    job(format, tmp_path)
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    for path in [*tmp_path.glob("**/*2000*"), *tmp_path.glob("*2000/**/*")]:
        os.utime(path)
    cli("undo", tmp_path, *APPLY)
    assert latest(tmp_path) == 2000


def test_a_save_was_beyond_the_pointer_before_the_repair(tmp_path):
    job("verl", tmp_path)
    (tmp_path / h.POINTER).write_text("1500")
    h.cut(largest(tmp_path, 1500))
    cli("repair", tmp_path, *APPLY)
    cli("undo", tmp_path, *APPLY)
    assert (tmp_path / h.POINTER).read_text() == "1500"


def test_the_pointer_proves_it_though_the_repair_did_not_move_it(tmp_path):
    trainer = job("verl", tmp_path)
    (tmp_path / h.POINTER).write_text("1000")
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    resume(trainer, 1000)
    assert "the trainer has saved" in cli("undo", tmp_path, *APPLY, code=5).stderr
