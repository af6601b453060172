"""What one command leaves must not mislead the next."""

import os
import shutil

import pytest

from tests.changing.faults import damaged_run
from tests.jobs import (
    SHARD,
    START,
    Job,
    codes,
    latest,
    steps_on_disk,
    write_bundle,
    write_series,
    write_state,
)
from tests.support import cli, cli_json, tree


def prune(path, *args):
    return cli("prune", path, *(args or ("--keep-last", 1)), "--apply", "--stopped")


@pytest.mark.parametrize("suffix", [".index", ".meta", SHARD])
def test_a_pointer_edited_to_a_file_name_is_no_save(tmp_path, suffix):
    write_series(tmp_path, [1, 2])
    (tmp_path / "ckpt-2.meta").write_text("graph")
    write_state(tmp_path, ["ckpt-1", "ckpt-2"], pointer=f"ckpt-2{suffix}")
    assert cli_json("latest", tmp_path)["path"] == f"{tmp_path}/ckpt-2"
    prune(tmp_path)
    assert steps_on_disk(tmp_path) == [2]


@pytest.mark.parametrize("timestamps", [True, False])
def test_a_phase_stays_one_after_its_first_steps_are_pruned(tmp_path, timestamps):
    job = Job(tmp_path, timestamps=timestamps).train(3000).restart(0)
    job.managers[0].name = "ckpt-p2"
    job.train(5000)
    for _ in range(3):
        prune(tmp_path)
        assert sorted(p.stem for p in tmp_path.glob("*.index")) == ["ckpt-3000", "ckpt-p2-5000"]


def test_an_abandoned_milestone_never_passes_for_a_live_one(tmp_path):
    Job(tmp_path).train(4000).restart(2000).save(2250).train(6250)
    for _ in range(3):
        prune(tmp_path, "--keep-last", 1, "--keep-every", 1000)
        assert steps_on_disk(tmp_path) == [1000, 2000, 2250, 3000, 3250, 4000, 4250, 5250, 6250]


@pytest.mark.parametrize("keep", [None, 1])
def test_a_slow_writer_is_still_one_attempt_when_a_single_save_is_left(tmp_path, keep):
    job = Job(tmp_path, keep=keep)
    for step in range(3600, 18001, 3600):
        job.save(step, late={0: 400})
    prune(tmp_path)
    assert (steps_on_disk(tmp_path), latest(tmp_path)) == ([18000], 18000)


@pytest.mark.parametrize("lost", ["checkpoint", "iter_rank_01/checkpoint"])
def test_saves_written_again_since_a_repair_are_not_cut_off(tmp_path, lost):
    job = Job(tmp_path).train(4000)
    cli("repair", tmp_path, "--to", 2000, "--apply")
    job.restart(2000).train(4000)
    (tmp_path / lost).write_text("")
    assert latest(tmp_path) == 4000


def test_a_copy_does_not_revive_what_a_repair_cut_off(tmp_path):
    Job(tmp_path / "run").train(2000)
    cli("repair", tmp_path / "run", "--to", 1000, "--apply")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copy)
    statuses = [c["status"] for c in cli_json("ls", copy)["runs"][0]["checkpoints"]]
    assert statuses == ["consistent", "consistent", "abandoned", "abandoned"]


def test_undo_does_not_point_at_what_was_pruned_since(tmp_path):
    Job(tmp_path).train(4000)
    cli("repair", tmp_path, "--to", 2000, "--apply")
    prune(tmp_path, "--keep-last", 10, "--include-abandoned")
    before = tree(tmp_path)
    assert "pruned since" in cli("undo", tmp_path, "--apply", code=5).stderr
    assert tree(tmp_path) == before


def test_emptying_the_trash_spares_pins_and_the_users_files(tmp_path):
    run = damaged_run("hf-2rank", tmp_path / "run")
    before = tree(run)
    cli("pin", run, 30)
    assert "(pinned)" in cli("repair", run, "--to", 10, "--apply").stderr
    assert "pinned" in cli("empty-trash", run).stderr
    cli("undo", run, "--apply")
    assert tree(run) == before

    cli("repair", run, "--apply")
    for _ in range(2):
        assert "notes.txt" in cli("empty-trash", run).stderr
        assert [p.name for p in run.glob(".ckptctl/trash/**/*") if p.is_file()] == ["notes.txt"]


def test_a_pin_holds_when_the_step_is_read_differently(tmp_path):
    names = ["a7-1", "a8-2", "a9-3"]
    for name in names:
        write_bundle(tmp_path / name)
    write_state(tmp_path, names)
    cli("pin", tmp_path, 7, "--step-pattern", r"a(\d)")
    prune(tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["a7-1", "a9-3"]


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("ahead", [0, 1])
def test_saves_with_no_step_are_paired_by_time_or_name(tmp_path, dated, ahead):
    for directory, hours in ((tmp_path, range(10, 15 + ahead)), (tmp_path / "rank_0", (13, 14))):
        names = [f"ckpt_20240818_{hour}0000" for hour in hours]
        for name in names:
            write_bundle(directory / name)
        write_state(directory, names, [START + 3600 * hour for hour in hours] if dated else ())
    best = cli_json("latest", tmp_path)
    assert {os.path.basename(p) for p in (best["path"], best["ranks"]["0"])} == {
        "ckpt_20240818_140000"
    }


def test_a_rank_requeued_onto_a_host_with_a_wrong_clock(tmp_path):
    job = Job(tmp_path).train(1000).restart(1000)
    job.managers[2].offset = 3600
    job.train(4000)
    assert latest(tmp_path) == 4000


def test_a_rank_that_saved_nothing_in_the_second_attempt_is_no_clock(tmp_path):
    Job(tmp_path).train(3000).restart(1000).train(3000, only=[0, 1])
    assert latest(tmp_path, "--world-size", 2) == 1000


def test_iterators_alone_are_no_checkpoint_when_the_weights_were_being_written(tmp_path):
    Job(tmp_path).save(500, only=[1, 2])
    (tmp_path / "ckpt-500_temp").mkdir()
    cli("latest", tmp_path, code=4)
    assert {"leftover", "unsafe-resume"} <= set(codes(tmp_path))


def test_weights_keep_their_milestones_on_a_shifted_grid(tmp_path):
    Job(tmp_path, keep=[None, 2, 2]).save(250).train(6250)
    prune(tmp_path, "--keep-every", 2000)
    assert steps_on_disk(tmp_path) == [2250, 4250, 5750, 6250]


def test_an_unlisted_save_with_no_step_stays(tmp_path):
    write_series(tmp_path, [1, 2])
    write_bundle(tmp_path / "model_final", START)
    assert "no step" in prune(tmp_path, "--keep-last", 1, "--include-unlisted").stdout
    assert (tmp_path / "model_final.index").exists()
