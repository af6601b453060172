"""Undoing a repair when saves above its step have changed, and the state files have not."""

import os
import re
import shutil

import pytest

from tests.changing.ends import APPLY, dying, follow, job, resume
from tests.formats import helpers as h
from tests.jobs import START, Job, latest, write_bundle, write_series, write_state
from tests.support import cli, copy_run

WRITTEN = "has been written since, and would pass for a save of the old branch"


def largest(run, step):
    files = (p for p in run.rglob("*") if p.is_file() and str(step) in str(p.relative_to(run)))
    return max(files, key=lambda file: file.stat().st_size)


def write_over(run, pattern):
    """As a job does that is killed before its other files and its pointer."""
    files = [*run.glob(pattern)]
    assert files
    for file in files:
        file.write_bytes(file.read_bytes())


def save_without_pointer(trainer, step):
    for name in trainer.names(1500):
        new = trainer.root / name.replace("1500", str(step))
        new.parent.mkdir(parents=True, exist_ok=True)
        new.write_bytes((trainer.root / name).read_bytes())


def refusal(run, *options):
    before = {p: p.read_bytes() for p in run.rglob("*") if p.is_file()}
    message = cli("undo", run, *options, *APPLY, code=5).stderr
    assert {p: p.read_bytes() for p in run.rglob("*") if p.is_file()} == before
    return message


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        ("verl", "global_step_2000/actor/*.pt"),
        ("verl", "global_step_2000/**/*.pt"),
        ("tensorflow", "ckpt-2000.*"),
        ("tensorflow", "iter_rank_01/*-2000.*"),
        ("tensorflow", "**/*-2000.*"),
    ],
)
def test_a_job_died_while_it_wrote_over_a_save_that_was_cut_off(format, pattern, tmp_path):
    job(format, tmp_path)
    cli("repair", tmp_path, "--to", 1500, *APPLY)
    write_over(tmp_path, pattern)
    assert WRITTEN in refusal(tmp_path)
    assert latest(tmp_path) == 1500


def test_it_wrote_over_a_save_below_the_last(tmp_path):
    job("verl", tmp_path)
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    write_over(tmp_path, "global_step_1500/actor/*.pt")
    assert f"global_step_1500 {WRITTEN}" in refusal(tmp_path)


@pytest.mark.parametrize("part", ["actor", "critic"])
def test_it_wrote_over_a_part_of_a_copy_that_lost_its_times(part, tmp_path):
    job("verl", tmp_path / "first")
    cli("repair", tmp_path / "first", "--to", 1500, *APPLY)
    run = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    one, other = sorted(run.glob(f"global_step_2000/{part}/model_*"))
    contents = one.read_bytes(), other.read_bytes()
    assert contents[0] != contents[1]
    one.write_bytes(contents[1])
    other.write_bytes(contents[0])
    assert WRITTEN in refusal(run)


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_it_saved_a_new_step_and_died_before_its_pointer(format, tmp_path):
    trainer = job(format, tmp_path)
    cli("repair", tmp_path, "--to", 1500, *APPLY)
    save_without_pointer(trainer, 1750)
    assert re.search(f"1750 .*{WRITTEN}", refusal(tmp_path))


def test_it_wrote_over_a_save_after_the_repair_was_killed(tmp_path):
    job("tensorflow", tmp_path)
    with dying("replace", 2):
        cli("repair", tmp_path, "--to", 1500, *APPLY, code=None)
    moved = [p for p in tmp_path.rglob("checkpoint") if "2000" not in p.read_text()]
    assert 0 < len(moved) < 3
    write_over(moved[0].parent, "*-2000.*")
    assert WRITTEN in (message := refusal(tmp_path))
    assert "--give-up" in message


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_a_save_restored_from_a_backup_comes_back_with_its_ancestors(format, tmp_path):
    job(format, tmp_path)
    backup = (file := largest(tmp_path, 2000)).read_bytes()
    h.cut(file)
    cli("repair", tmp_path, "--to", 500, *APPLY)
    file.write_bytes(backup)
    follow(refusal(tmp_path), "If it was only restored")
    assert latest(tmp_path) == 2000
    assert "abandoned" not in cli("ls", tmp_path).stdout


@pytest.mark.parametrize(("format", "gone"), [("tensorflow", "^ckpt-"), ("verl", ".")])
def test_a_save_that_was_cut_off_and_then_deleted_is_reported(format, gone, tmp_path):
    trainer = job(format, tmp_path)
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    assert "have left the run" not in cli("undo", tmp_path).output
    for name in trainer.named(2000, gone):
        (tmp_path / name).unlink()
    assert "Saves of step 2000 have left the run" in cli("undo", tmp_path, *APPLY).output
    assert latest(tmp_path) == 1500


def test_the_new_branch_shows_after_the_target_is_pruned(tmp_path):
    trainer = job("verl", tmp_path)
    (tmp_path / h.POINTER).write_text("1000")
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    resume(trainer, 750, saves=2)
    cli("prune", tmp_path, "--keep-last", 2, *APPLY)
    assert not (tmp_path / "global_step_1000").exists()
    assert "the trainer has saved" in refusal(tmp_path, "--id", 1)


def test_the_storage_clock_is_behind_the_repair(tmp_path):
    trainer = job("verl", tmp_path)
    cli("repair", tmp_path, "--to", 1500, *APPLY)
    for name in trainer.named(2000, "actor"):
        os.utime(tmp_path / name, (trainer.now + 600,) * 2)
    assert WRITTEN in refusal(tmp_path)


def test_it_wrote_over_a_later_phase_with_lower_steps(tmp_path):
    run = copy_run("electra-two-phase", tmp_path)
    newest = cli("latest", run).stdout.strip()
    cli("repair", run, "--to", 3000, *APPLY)
    write_over(run, f"{os.path.basename(newest)}.*")
    assert f"{newest} {WRITTEN}" in refusal(run)


def test_a_killed_undo_of_a_restored_save_can_be_finished(tmp_path):
    trainer = Job(tmp_path, timestamps=False).train(2000)
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    write_over(tmp_path, "ckpt-2000.*")
    with dying("replace", 2):
        cli("undo", tmp_path, "--include-doubtful", *APPLY, code=None)
    states = [manager.directory / "checkpoint" for manager in trainer.managers]
    assert {"2000" in state.read_text() for state in states} == {True, False}
    cli("undo", tmp_path, "--include-doubtful", *APPLY)
    assert all("2000" in state.read_text() for state in states)


def test_higher_steps_of_an_earlier_phase_are_not_new_in_a_copy(tmp_path):
    first = copy_run("electra-two-phase", tmp_path / "first")
    before = latest(first)
    cli("repair", first, "--to", 500, *APPLY)
    run = shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copy)
    for path in run.rglob("*"):
        os.utime(path, (2e9, 2e9))
    cli("undo", run, *APPLY)
    assert latest(run) == before != 500


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_every_file_of_the_run_is_touched(format, tmp_path):
    job(format, tmp_path)
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    for path in sorted(tmp_path.rglob("*")):
        os.utime(path, (2e9, 2e9))
    cli("undo", tmp_path, *APPLY)
    assert latest(tmp_path) == 2000


def test_the_pointer_was_put_back_by_hand(tmp_path):
    job("verl", tmp_path)
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    (tmp_path / h.POINTER).write_text("2000")
    cli("undo", tmp_path, *APPLY)
    assert latest(tmp_path) == 2000


def test_a_save_was_beyond_the_pointer_before_the_repair(tmp_path):
    job("verl", tmp_path)
    (tmp_path / h.POINTER).write_text("1500")
    h.cut(largest(tmp_path, 1500))
    cli("repair", tmp_path, *APPLY)
    cli("undo", tmp_path, *APPLY)
    assert (tmp_path / h.POINTER).read_text() == "1500"


def test_a_pointer_shows_a_new_step_though_the_repair_did_not_move_it(tmp_path):
    trainer = job("verl", tmp_path)
    (tmp_path / h.POINTER).write_text("1000")
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    resume(trainer, 2000)
    assert "the trainer has saved" in refusal(tmp_path, "--include-doubtful")


def test_a_repair_that_cut_nothing_off_began_no_branch(tmp_path):
    trainer = job("verl", tmp_path)
    (tmp_path / h.POINTER).write_text("torn")
    cli("repair", tmp_path, "--to", 2000, *APPLY)
    save_without_pointer(trainer, 2500)
    cli("undo", tmp_path, *APPLY)
    assert (tmp_path / h.POINTER).read_text() == "torn"


@pytest.mark.parametrize("steps", [[250], [750, 1250]])
def test_the_new_branch_is_a_new_phase(steps, tmp_path):
    write_series(tmp_path, [500, 1000, 1500, 2000])
    times = {"ckpt-500": START + 500, "ckpt-1000": START + 1000}
    write_state(tmp_path, [*times], times.values())
    cli("repair", tmp_path, "--to", 1000, *APPLY)
    for step in steps:
        times[name := f"ckpt-p2-{step}"] = START + 3000 + step
        write_bundle(tmp_path / name, times[name])
    write_state(tmp_path, [*times], times.values())
    assert "the trainer has saved" in refusal(tmp_path, "--include-doubtful")
