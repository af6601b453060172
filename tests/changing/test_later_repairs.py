"""An undo of an older change never overrules a repair that came after it."""

import shutil

import fsspec
import pytest

import ckptctl
from ckptctl.errors import Unfinished
from tests.changing.ends import APPLY, HIGHEST, dying, job, resume, steps
from tests.changing.test_cuts import TensorFlow, Verl, abandoned
from tests.formats import helpers as h
from tests.jobs import START, latest
from tests.support import cli, tree


@pytest.fixture(params=[TensorFlow, Verl])
def trainer(request, tmp_path):
    return request.param(tmp_path / "run").save(10, 20, 30, 40, 50)


def trash(trainer, *kept):
    keep = [word for step in kept for word in ("--keep-step", step * trainer.scale)]
    cli("prune", trainer.root, "--keep-last", 1, *keep, "--trash", *APPLY)


def repair(trainer, step):
    cli("repair", trainer.root, "--to", step * trainer.scale, *APPLY)


def falls_back_to(trainer, torn):
    trainer.tear(torn)
    return latest(trainer.root) // trainer.scale


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("killed", [False, True])
def test_the_trash_comes_back_cut_off(trainer, killed, copied, tmp_path):
    trash(trainer, 20)
    repair(trainer, 20)
    assert "stay abandoned" in cli("undo", trainer.root, "--id", 1).stdout
    if killed:
        with dying("move", 1), pytest.raises(Unfinished):
            ckptctl.undo(trainer.root, id="1", apply=True, stopped=True)
    cli("undo", trainer.root, "--id", 1, *APPLY)
    trainer.save(60)
    if copied:
        trainer.follow(shutil.copytree(trainer.root, tmp_path / "c", copy_function=shutil.copy))
    assert falls_back_to(trainer, 60) == 20
    assert falls_back_to(trainer, 20) == 10


@pytest.mark.parametrize("how", ["undo", "repair before", "repair after"])
def test_the_cut_ends_with_that_of_its_branch(trainer, how):
    trash(trainer, 20)
    repair(trainer, 20)
    if how == "repair before":
        repair(trainer, 50)
    cli("undo", trainer.root, "--id", 1, *APPLY)
    if how == "undo":
        cli("undo", trainer.root, "--id", 2, *APPLY)
    elif how == "repair after":
        repair(trainer, 50)
    assert falls_back_to(trainer, 50) == 40


@pytest.mark.parametrize("format", HIGHEST)
@pytest.mark.parametrize("saves", [0, 4])
def test_a_branch_that_cannot_be_cut_off_stays_in_the_trash(format, saves, tmp_path):
    run = tmp_path / "run"
    trainer = job(format, run)
    cli("prune", run, "--keep-last", 1, "--keep-step", 1000, "--trash", *APPLY)
    cli("repair", run, "--to", 1000, *APPLY)
    if saves:
        resume(trainer, 1500, saves)
    assert "gave up" in cli("undo", run, "--id", 1, *APPLY, code=5).stderr
    cli("undo", run, "--id", 1, "--partial", *APPLY)
    assert 500 in steps(run) and 1500 not in steps(run)
    cli("repair", run, "--to", 1000, *APPLY)
    for id in (2, 1):
        cli("undo", run, "--id", id, *APPLY)
    assert steps(run) == [500, 1000, 1500, 2000]


def test_a_superseded_repair_is_undone_only_after_the_later_one(trainer):
    repair(trainer, 20)
    repair(trainer, 50)
    before = tree(trainer.root)
    cli("undo", trainer.root, "--id", 1, *APPLY, code=5)
    assert tree(trainer.root) == before
    for id in (2, 1):
        cli("undo", trainer.root, "--id", id, *APPLY)
    assert latest(trainer.root) == 50 * trainer.scale


@pytest.mark.parametrize("trashed_first", [True, False])
def test_the_trash_comes_back_cut_off_where_a_move_changes_file_times(trainer, trashed_first):
    store, top = fsspec.filesystem("memory"), f"{trainer.root.parent.name}/run"
    for file in sorted(h.files(trainer.root), key=lambda file: file.stat().st_mtime):
        store.pipe(f"/{top}/{file.relative_to(trainer.root)}", file.read_bytes())
    trainer.root = f"memory://{top}"
    if trashed_first:
        trash(trainer, 20)
    repair(trainer, 20)
    if not trashed_first:
        everything = ("--keep-last", 1, "--include-abandoned", "--grace", "0s")
        cli("prune", trainer.root, *everything, "--trash", *APPLY)
    cli("undo", trainer.root, "--id", 1 if trashed_first else 2, *APPLY)
    assert abandoned(trainer) == [30, 40, 50]
    store.rm(f"/{top}", recursive=True)


def test_the_trash_of_a_copy_comes_back_cut_off(trainer, tmp_path):
    trash(trainer, 20)
    repair(trainer, 20)
    trainer.follow(shutil.copytree(trainer.root, tmp_path / "c", copy_function=shutil.copy))
    cli("undo", trainer.root, "--id", 1, *APPLY)
    trainer.save(60)
    assert abandoned(trainer) == [30, 40, 50]


def test_a_later_cut_of_the_same_name_does_not_hide_the_branch(trainer):
    trash(trainer, 10, 20)
    repair(trainer, 20)
    repair(trainer.save(30), 20)
    cli("prune", trainer.root, "--keep-last", 2, "--include-abandoned", *APPLY)
    cli("undo", trainer.root, "--id", 1, *APPLY)
    assert falls_back_to(trainer.save(60), 60) == 20


def test_a_save_before_the_fork_is_not_cut_off_by_its_file_time(tmp_path):
    trainer = Verl(tmp_path).save(10, 20, 30)
    for second, step in enumerate((30, 20, 10)):  # as a copy leaves them
        h.date(tmp_path / f"global_step_{step}", START + 9000 + second)
    trash(trainer, 20)
    repair(trainer, 20)
    repair(trainer, 30)
    cli("undo", tmp_path, "--id", 1, *APPLY)
    assert abandoned(trainer) == []


@pytest.mark.parametrize("format", HIGHEST)
def test_an_undo_says_when_the_trainer_will_load_the_trash(format, tmp_path):
    job(format, tmp_path)
    cli("prune", tmp_path, "--keep-last", 1, "--keep-step", 1000, "--trash", *APPLY)
    h.remove(tmp_path, "*2000")
    assert "will then load step 1500" in cli("undo", tmp_path).stdout


@pytest.mark.parametrize("format", HIGHEST)
def test_an_undone_repair_of_the_new_branch_does_not_let_the_old_one_back(format, tmp_path):
    trainer = job(format, run := tmp_path / "run")
    keep = ("--keep-last", 1, "--keep-step", 1000, "--keep-step", 500)
    cli("prune", run, *keep, "--trash", *APPLY)
    cli("repair", run, "--to", 1000, *APPLY)
    resume(trainer, 1500, 2)
    cli("repair", run, "--to", 2000, *APPLY)
    cli("undo", run, *APPLY)
    assert "gave up" in cli("undo", run, "--id", 1, *APPLY, code=5).stderr
    assert steps(run) == [500, 1000, 2000, 2500]
