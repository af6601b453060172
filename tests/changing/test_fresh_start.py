"""`repair --allow-fresh-start`, and what a requeue must never set aside."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

import ckptctl
from ckptctl.changes import fresh_start
from tests.changing.ends import APPLY, dying, follow, job, resume, steps
from tests.formats import helpers as h
from tests.jobs import Job, codes, latest, write_series
from tests.lifetime.trainers import TRAINERS
from tests.support import cli, cli_json, copy_run, tree

FRESH = ("--allow-fresh-start", *APPLY)
every_format = pytest.mark.parametrize("format", TRAINERS)


def killed_in_first_save(format, run, seed=1):
    trainer = job(format, run, 0, seed)
    if format == "tensorflow":
        trainer.advance()
        trainer.job.save(500, [[0], [0, 1], [0, 2], [1]][seed % 4])
        for directory in run.glob("iter_*"):  # they were made when the job began
            os.utime(directory, (trainer.job.now - 500,) * 2)
    else:
        trainer.save(crash=True)
        if not (run / trainer.names(500)[0]).exists():
            trainer.write(trainer.names(500)[0], b"")  # it died before its first byte
    return trainer


def stays(run, *args):
    before = tree(run)
    message = cli("repair", run, *FRESH, *args, code=4).stderr
    assert tree(run) == before
    return message


@every_format
@pytest.mark.parametrize("seed", range(6))
def test_a_killed_first_save_is_set_aside(format, seed, tmp_path):
    trainer = killed_in_first_save(format, tmp_path, seed)
    before = tree(tmp_path)
    message = cli("repair", tmp_path, *APPLY, code=4).stderr
    assert not cli_json("repair", tmp_path, "--allow-fresh-start", code=3)["applied"]
    assert tree(tmp_path) == before
    follow(message, "To set the first save aside", code=3)
    assert tree(tmp_path) == {}
    assert json.loads(next(tmp_path.glob(".ckptctl/changes/*")).read_text())["version"] == 2
    cli("latest", tmp_path, code=3)
    cli("repair", tmp_path, *FRESH, code=3)

    cli("undo", tmp_path, *APPLY)
    assert tree(tmp_path) == before
    assert cli_json("repair", tmp_path, *FRESH, code=3)["move_aside"]
    resume(trainer, 0, saves=2)
    cli("undo", tmp_path, *APPLY, code=5)
    cli("repair", tmp_path, *FRESH)
    cli("empty-trash", tmp_path)
    assert latest(tmp_path) == 1000 and set(codes(tmp_path)) <= {"clock"}


@every_format
@pytest.mark.parametrize("operation", ["move", "replace"])
def test_an_interrupted_fresh_start_never_leaves_a_resume_point(format, operation, tmp_path):
    for after in itertools.count():
        run = tmp_path / str(after)
        killed_in_first_save(format, run)
        with dying(operation, after):
            if cli("repair", run, *FRESH, code=None).exit_code == 3:
                break
        assert cli("latest", run, code=None).exit_code in (3, 4)
        cli("repair", run, *FRESH, code=3)
        assert tree(run) == {}


@every_format
def test_a_second_first_save_can_be_killed_too(format, tmp_path):
    for _ in range(2):
        killed_in_first_save(format, tmp_path)
        with pytest.raises(ckptctl.NothingSaved):
            ckptctl.repair(tmp_path, allow_fresh_start=True, apply=True, stopped=True)
        assert tree(tmp_path) == {}


@every_format
def test_a_finished_save_that_was_damaged_is_no_fresh_start(format, tmp_path):
    trainer = job(format, tmp_path, 1)
    h.cut(tmp_path / trainer.named(500, trainer.model)[0])
    assert "damaged later" in stays(tmp_path)
    assert "--allow-fresh-start" not in cli("repair", tmp_path, code=4).stderr


@pytest.mark.parametrize(
    ("format", "saves", "marker"), [("dcp", 3, "*/.metadata"), ("huggingface", 2, "*/trainer_*")]
)
def test_saves_that_lost_their_markers_are_no_first_save(format, saves, marker, tmp_path):
    job(format, tmp_path, saves)
    h.remove(tmp_path, marker)
    assert "went on to" in stays(tmp_path)


def test_a_save_that_is_named_alone_is_not_moved(tmp_path):
    run = h.copy("hf-2rank", tmp_path)
    alone = (run / "checkpoint-10").rename(tmp_path / "alone")
    (alone / "trainer_state.json").unlink()
    stays(alone)


@pytest.mark.parametrize(
    ("format", "marker"), [("dcp", "*/.metadata"), ("huggingface", "*/trainer_state.json")]
)
def test_a_marker_that_is_too_large_to_read_is_no_fresh_start(format, marker, tmp_path):
    job(format, tmp_path, 1)
    os.truncate(file := next(tmp_path.glob(marker)), 300 << 20)
    assert "past the limit" in cli("repair", tmp_path, *FRESH, code=2).stderr
    assert file.exists()


def test_state_files_alone_prove_no_fresh_start(tmp_path):
    killed_in_first_save("tensorflow", tmp_path)
    cli("repair", tmp_path, "--allow-fresh-start", "--check", "state", code=4)


def test_a_whole_checkpoint_that_is_passed_over_is_no_fresh_start(tmp_path, monkeypatch):
    monkeypatch.setattr(fresh_start, "_doubt", lambda *_: None)  # which sees this case too
    job("verl", tmp_path, 1)
    (tmp_path / h.POINTER).unlink()
    stays(tmp_path, "--world-size", 7)


def test_a_kill_while_the_marker_is_written(tmp_path):
    job("huggingface", tmp_path, 1)
    h.cut(tmp_path / "checkpoint-500/trainer_state.json")
    cli("repair", tmp_path, *FRESH, code=3)


def test_series_that_rotated_apart_are_no_first_save(tmp_path):
    Job(tmp_path, keep=1).train(2000).save(2500, only=[0])
    stays(tmp_path)


@every_format
def test_a_run_with_a_past_is_no_fresh_start(format, tmp_path):
    trainer = job(format, tmp_path, 2)
    cli("prune", tmp_path, "--keep-last", 1, "--trash", *APPLY)
    for name in tree(tmp_path):
        (tmp_path / name).unlink()
    for directory in tmp_path.glob(f"*{trainer.step}"):
        shutil.rmtree(directory)
    killed_in_first_save(format, tmp_path)
    assert "earlier checkpoints" in stays(tmp_path)


@every_format
@pytest.mark.parametrize("what", ["pinned", "not read", "is a run too"])
def test_anything_else_of_worth_stops_it(format, what, tmp_path):
    killed_in_first_save(format, tmp_path)
    if what == "pinned":
        cli("pin", tmp_path, 500)
    elif what == "not read":
        (tmp_path / "last.ckpt").write_bytes(b"PK\3\4")
    else:
        write_series(tmp_path / "model", [1])
    assert what in stays(tmp_path)


@every_format
def test_a_save_that_may_be_in_progress_needs_stopped(format, tmp_path):
    killed_in_first_save(format, tmp_path)
    if format == "tensorflow":
        h.remove(tmp_path, "**/checkpoint", "**/*.index")
    for name in (before := tree(tmp_path)):
        os.utime(tmp_path / name)
    assert "--stopped" in cli("repair", tmp_path, "--allow-fresh-start", "--apply", code=5).stderr
    assert tree(tmp_path) == before
    cli("repair", tmp_path, *FRESH, code=3)


@pytest.mark.parametrize("format", ["tensorflow", "verl"])
def test_a_wrong_world_size_is_no_fresh_start(format, tmp_path):
    job(format, tmp_path, 1)
    stays(tmp_path, "--world-size", 4)


def only_the_ranks_have_saved(tmp_path):
    """Real iterator state, of the first step only."""
    source, run = copy_run("electra-4rank", tmp_path / "source"), tmp_path / "run"
    step = latest(source)
    for rank in source.glob("iter_*"):
        (run / rank.name).mkdir(parents=True)
        for file in rank.glob(f"*-{step}.*"):
            shutil.copy2(file, run / rank.name)
        (run / rank.name / "checkpoint").write_text(
            f'model_checkpoint_path: "{rank.name}-{step}"\n'
        )
    return run, step


def test_ranks_that_saved_before_the_model_did(tmp_path):
    run, step = only_the_ranks_have_saved(tmp_path)
    assert "no save holds a model" in cli("latest", run).stderr
    message = cli("repair", run, *APPLY, code=4).stderr
    cli("repair", run, "--to", step, *APPLY)
    follow(message, "To set the first save aside", code=3)
    assert tree(run) == {}


def test_ranks_whose_model_is_a_run_of_its_own_resume(tmp_path):
    run, step = only_the_ranks_have_saved(tmp_path)
    write_series(run / "model", [step])
    assert cli_json("repair", run, *FRESH)["step"] == step


def test_ranks_that_hold_the_model_resume(tmp_path):
    Job(tmp_path).save(500, only=[1, 2])
    assert cli_json("repair", tmp_path, *FRESH)["step"] == 500


@pytest.mark.parametrize("recorded", [True, False])
def test_what_the_trainer_can_load_with_fewer_rng_states_stays(recorded, tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    shutil.copytree(h.RUNS / "hf-2rank/checkpoint-10", run / "checkpoint-5")
    if not recorded:
        h.remove(run, "*/training_args.bin")
    message = stays(run, "--world-size", 2)
    assert "--to 5" in message and ("--to 40" in message) == recorded
    assert cli_json("repair", run, *FRESH)["step"] == 40


def test_a_save_that_lacks_one_ranks_rng_state_stays(tmp_path):
    run = h.copy("hf-2rank", tmp_path)
    h.remove(run, "checkpoint-40/rng_state_1.pth")
    assert "--to 30" in stays(run)


def test_ranks_that_a_save_never_had_did_not_tear_it(tmp_path):
    run = h.copy("hf-2rank", tmp_path)
    shutil.copy2(run / "checkpoint-10/rng_state_1.pth", run / "checkpoint-10/rng_state_2.pth")
    h.remove(run, "*/training_args.bin")
    stays(run, "--world-size", 3)


@every_format
def test_the_trash_of_a_fresh_start_is_emptied_like_any_other(format, tmp_path):
    trainer = killed_in_first_save(format, tmp_path)
    with dying("move", 0):
        cli("repair", tmp_path, *FRESH, code=6)
    resume(trainer, 0, saves=2)
    follow(cli("empty-trash", tmp_path, code=5).stderr, "To leave things")
    cli("empty-trash", tmp_path)

    trainer = killed_in_first_save(format, run := tmp_path / "other")
    cli("repair", run, *FRESH, code=3)
    resume(trainer, 0)
    assert cli_json("empty-trash", run)["applied"]
    assert "emptied" in cli("undo", run, code=2).stderr


@every_format
@pytest.mark.parametrize("finished", [0, 2])
def test_every_rank_may_repair_at_once(format, finished, tmp_path):
    if finished:
        job(format, tmp_path, finished).save(crash=True)
    else:
        killed_in_first_save(format, tmp_path)
    command = [sys.executable, "-m", "ckptctl", "repair", tmp_path, *FRESH, "--lock-wait", "10m"]
    ranks = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(4)]
    assert {rank.wait() for rank in ranks} == {0 if finished else 3}
    assert len([*tmp_path.glob(".ckptctl/changes/*")]) <= 1
    assert latest(tmp_path) == 1000 if finished else steps(tmp_path) == []


@every_format
def test_a_rank_that_waited_finds_the_run_gone(format, tmp_path, monkeypatch):
    from ckptctl.records.lock import Lock

    killed_in_first_save(format, tmp_path)
    real = Lock.__enter__

    def after_another_rank(self):
        monkeypatch.setattr(Lock, "__enter__", real)
        cli("repair", tmp_path, *FRESH, code=3)
        return real(self)

    monkeypatch.setattr(Lock, "__enter__", after_another_rank)
    cli("repair", tmp_path, *FRESH, "--lock-wait", "1m", code=3)
