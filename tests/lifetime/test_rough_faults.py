"""The shortest lives that break a promise, or once did."""

import random

import pytest

import ckptctl
from ckptctl.scan import load
from tests.lifetime.rough import RoughLife
from tests.lifetime.surroundings import Surroundings


def known(reason, raises=AssertionError):
    return pytest.mark.xfail(reason=reason, raises=raises, strict=True)


def with_step_1500_in_the_trash(format, home):
    life = RoughLife(format, home, random.Random(1))
    life.train(4)
    life.prune(trash=True, keep_last=1, keep_step=(500, 1000))
    return life


def passes_step_1500(life):
    life.start(1000)
    life.trainer.advance()
    life.train(1)
    life.check()


def with_a_fast_clock_on_rank_0(home):
    life = RoughLife("tensorflow", home, random.Random(0))
    life.train(4)
    return life


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_an_abandoned_branch_stays_so_when_it_leaves_the_trash(format, tmp_path):
    life = with_step_1500_in_the_trash(format, tmp_path)
    life.repair(1000)
    life.start()
    life.trainer.advance()
    life.train(1)
    life.undo(id="1")
    life.rot(2000)
    life.check()


@pytest.mark.parametrize("format", ["huggingface", "dcp"])
def test_the_trash_of_a_copy_does_not_come_back_above_a_newer_branch(format, tmp_path):
    life = with_step_1500_in_the_trash(format, tmp_path)
    life.repair(500)
    life.train(1)
    life.copy_without_times(10, "backwards")
    life.undo(id="1")


def test_a_repair_is_not_undone_once_the_pointer_is_at_its_old_step_again(tmp_path):
    life = RoughLife("verl", tmp_path, random.Random(1))
    life.train(3)
    life.repair(500)
    life.start()
    life.trainer.advance()
    life.train(1)
    life.undo()
    life.check()


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_an_older_cut_of_its_name_does_not_hide_the_branch_of_a_trashed_save(
    format, copied, tmp_path
):
    life = RoughLife(format, tmp_path, random.Random(1))
    life.train(3)
    life.repair(1000)
    life.train(2)
    if copied:
        life.copy_without_times(0.01, "by name")
    life.prune(trash=True, keep_last=1, keep_step=(500, 1000))
    life.repair(1000)
    life.undo(id="2")
    passes_step_1500(life)


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_a_trashed_save_is_cut_off_by_the_repair_that_cut_off_its_namesake(format, tmp_path):
    life = with_step_1500_in_the_trash(format, tmp_path)
    life.start(1000)
    life.train(1)
    life.repair(1000)
    life.call(ckptctl.prune, ckptctl.Policy(keep_last=2), apply=True, include_abandoned=True)
    life.undo(id="1")
    passes_step_1500(life)


@pytest.mark.parametrize("give_up", [False, True])
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_a_killed_undo_on_a_store_keeps_the_cuts_of_what_came_back(
    format, saved_again, give_up, tmp_path, monkeypatch
):
    life = Surroundings(format, tmp_path, random.Random(1), monkeypatch, False, dated=True).life
    life.train(4)
    life.prune(trash=True, keep_last=1, keep_step=(500, 1000))
    life.repair(1000)
    life.undo(("record", 4), id="1")  # all is back, and the cuts have the old times
    if saved_again:
        life.train(2)
    life.undo(give_up=give_up)
    if saved_again:
        life.check()
    else:
        passes_step_1500(life)


@pytest.mark.parametrize("format", ["tensorflow", "dcp"])
def test_damage_above_is_not_taken_for_that_of_a_namesake(format, tmp_path, monkeypatch):
    # As when a copy changes the files of both within one tick of the clock.
    monkeypatch.setattr(load, "signature", lambda save: str([file.size for file in save.files]))
    host = RoughLife(format, tmp_path, random.Random(1))
    life = RoughLife(format, tmp_path, random.Random(1), host=host)
    host.train(2)
    life.train(2)
    host.rot(1000)
    life.check()


@known("with one step in common, a clock is told by file times", ckptctl.NoUsableCheckpoint)
def test_a_slow_copy_keeps_the_only_checkpoint_of_ranks_whose_clocks_differ(tmp_path):
    life = with_a_fast_clock_on_rank_0(tmp_path)
    life.prune(keep_last=1)
    life.trainer.job.save(2500, only=[1])
    life.copy_without_times(100, "by name")
    life.check()


@known("with one step in common, a clock is told by file times")
def test_an_undo_in_such_a_copy_does_not_set_the_latest_back(tmp_path):
    life = with_a_fast_clock_on_rank_0(tmp_path)
    life.prune(keep_last=3)
    life.start(1000)
    life.train(3)
    life.prune(trash=True, keep_last=1)
    life.trainer.job.restart(2500, pause=0)
    life.trainer.job.save(3000, only=[1])
    life.copy_without_times(10, "by name")
    life.undo(kill=("rmdir", 2))
    life.check()
