"""An undo of an older change never overrules a repair that came after it."""

import shutil

import pytest

import ckptctl
from ckptctl.errors import Unfinished
from tests.changing.ends import APPLY, HIGHEST, dying, job, resume, steps
from tests.changing.test_cuts import TensorFlow, Verl
from tests.jobs import latest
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
