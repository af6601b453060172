"""The rules of resume, one at a time, and a simulation of them all."""

import os
import random
import shutil
import tempfile
import time

import pytest

import ckptctl
from tests.jobs import (
    SHARD,
    START,
    Job,
    codes,
    findings,
    latest,
    write_bundle,
    write_series,
    write_state,
)
from tests.support import cli, cli_json, in_ci


def test_ranks_that_disagree(tmp_path):
    Job(tmp_path, ranks=4).train(1500).save(2000, only=[0, 1, 2])
    result = cli_json("latest", tmp_path)
    assert result["step"] == 1500
    assert result["skipped"] == [{"step": 2000, "reason": "no save from ranks 2-3"}]
    assert cli("latest", tmp_path, "--rank", 3).stdout == result["ranks"]["3"] + "\n"
    cli("latest", tmp_path, "--rank", 4, code=2)
    assert codes(tmp_path) == ["unsafe-resume"]


def test_a_pointer_set_back_is_the_users_decision(tmp_path):
    write_series(tmp_path, [500, 1000, 1500], pointer=1000)
    assert (latest(tmp_path), codes(tmp_path)) == (1000, [])


def test_a_pointer_set_back_to_an_abandoned_save_revives_it(tmp_path):
    write_series(tmp_path, [1000, 1500, 500], [START, START + 500, START + 2000], pointer=1500)
    assert latest(tmp_path) == 1500


@pytest.mark.parametrize("pointer", [250, 750, 2000])
def test_a_pointer_that_is_not_listed_takes_its_place_by_step(tmp_path, pointer):
    write_series(tmp_path, [500, 1000, 1500], pointer=pointer)
    assert latest(tmp_path) == {250: None, 750: 500, 2000: 1500}[pointer]
    write_bundle(tmp_path / f"ckpt-{pointer}")
    assert latest(tmp_path) == pointer


def test_file_times_do_not_order_saves(tmp_path):
    job = Job(tmp_path).train(1500)
    for series in range(3):
        os.utime(job.file(series, 500))
    assert latest(tmp_path) == 1500


@pytest.mark.parametrize("timestamps", [True, False])
def test_one_step_saved_in_two_attempts(tmp_path, timestamps):
    job = Job(tmp_path, timestamps=timestamps).train(1500).save(2000, only=[0, 1])
    job.restart(1500).save(2000, only=[0, 2])
    assert latest(tmp_path) == 1500
    assert set(codes(tmp_path)) - {"stall"} == {"mixed-attempts", "unsafe-resume"}


def test_order_alone_shows_two_attempts(tmp_path):
    Job(tmp_path, timestamps=False).train(3000).restart(1000).save(1500, only=[0])
    for file in tmp_path.rglob("*"):
        os.utime(file, (START, START))
    assert latest(tmp_path) == 1000


def test_two_attempts_just_after_an_off_cadence_save(tmp_path):
    job = Job(tmp_path).train(3000).save(3450).restart(3450).save(3500, only=[0, 1])
    job.restart(3450, pause=20).save(3500, only=[0, 2])
    assert latest(tmp_path) == 3450


def test_a_slow_rank_and_a_wrong_clock_are_the_same_attempt(tmp_path):
    Job(tmp_path, offsets=[0, 0, 7200]).train(1500).save(2000, late={1: 400})
    assert latest(tmp_path) == 2000
    assert [(f["code"], f["ranks"]) for f in findings(tmp_path)] == [("clock", [1])]


def test_a_clock_that_is_set_right_part_way(tmp_path):
    job = Job(tmp_path, offsets=[0, 0, 3600]).train(2000)
    job.managers[2].offset = 0
    job.train(3500)
    assert latest(tmp_path) == 3500


def test_an_unlisted_save_above_the_pointer_is_a_last_resort(tmp_path):
    Job(tmp_path / "a").train(1000).save(1500, only=[0, 1]).save(1500, only=[2], listed=False)
    assert latest(tmp_path / "a") == 1000
    job = Job(tmp_path / "b", keep=1).train(1000)
    job.save(1500, only=[0, 1]).save(1500, only=[2], listed=False)
    assert latest(tmp_path / "b") == 1500
    job = Job(tmp_path / "c", keep=1).train(1000).save(1500, listed=False)
    job.file(1, 1000).unlink()
    cli("latest", tmp_path / "c", code=4)


def test_an_unlisted_save_below_the_pointer_is_a_candidate(tmp_path):
    write_series(tmp_path, [1500])
    write_bundle(tmp_path / "ckpt-500")
    (tmp_path / "ckpt-1500.index").write_bytes(b"")
    assert latest(tmp_path) == 500


def test_swept_entries_are_no_damage_but_a_hole_is(tmp_path):
    write_series(tmp_path, [500, 1000, 1500, 2000])
    for suffix in (".index", SHARD):
        (tmp_path / f"ckpt-500{suffix}").unlink()
    assert codes(tmp_path) == []
    for suffix in (".index", SHARD):
        (tmp_path / f"ckpt-1500{suffix}").unlink()
    assert codes(tmp_path) == ["broken-save"]


def test_a_missing_rank(tmp_path):
    Job(tmp_path, ranks=4).train(1000)
    shutil.rmtree(tmp_path / "iter_rank_01")
    assert [(f["code"], f["ranks"]) for f in findings(tmp_path)] == [("missing-rank", [1])]
    cli("latest", tmp_path, code=4)
    assert latest(tmp_path, "--world-size", 1) == 1000


def test_a_top_rank_is_missed_if_its_directory_or_the_user_says_so(tmp_path):
    Job(tmp_path, ranks=2).train(1000)
    cli("latest", tmp_path, "--world-size", 3, code=4)
    (tmp_path / "iter_rank_02").mkdir()
    cli("latest", tmp_path, code=4)


def test_a_world_that_may_have_shrunk(tmp_path):
    job = Job(tmp_path, ranks=4).train(1500).train(2000, only=[0, 1, 2])
    assert latest(tmp_path) == 1500
    job.train(2500, only=[0, 1, 2])
    assert "--world-size 2" in cli("latest", tmp_path, code=4).stderr
    cli("prune", tmp_path, "--keep-last", 1, code=4)
    cli("repair", tmp_path, code=4)
    assert cli_json("audit", tmp_path, code=1)["runs"][0]["latest"] is None
    assert latest(tmp_path, "--world-size", 2) == 2500
    assert latest(tmp_path, "--world-size", 4) == 1500


def test_series_may_differ_in_interval_and_in_what_they_keep(tmp_path):
    job = Job(tmp_path, keep=[None, 3, 3])
    for step in range(500, 5501, 500):
        job.save(step, only=[1, 2] if step % 1000 else None)
    assert latest(tmp_path) == 5000
    assert [(f["code"], f["severity"]) for f in findings(tmp_path)] == [
        ("unsafe-resume", "warning")
    ]


def test_a_rank_gap(tmp_path):
    Job(tmp_path, ranks=3).train(1000).save(1500, only=[0, 1, 3]).train(3000)
    (gap,) = findings(tmp_path)
    assert (gap["code"], gap["ranks"], gap["steps"]) == ("rank-gap", [1], [1500])


def test_a_live_job_part_way_through_a_save(tmp_path):
    Job(tmp_path, start=time.time() - 2010).train(1500).save(2000, only=[0, 1])
    assert codes(tmp_path) == ["in-progress"]
    assert codes(tmp_path, "--stopped") == ["unsafe-resume"]
    cli("audit", tmp_path, "--max-age", "2h")
    cli("audit", tmp_path, "--max-age", "3x")
    assert "stale" in codes(tmp_path, "--max-age", "5m")
    assert "stale" in codes(tmp_path, "--max-age", "0.5x")


def test_a_live_jobs_temporary_files_are_no_leftover(tmp_path):
    Job(tmp_path, start=time.time() - 2000).train(1500)
    write_bundle(tmp_path / "ckpt-2000_temp/part-00000-of-00001")
    assert (codes(tmp_path), codes(tmp_path, "--stopped")) == (["in-progress"], ["leftover"])


def test_ranks_that_begin_a_phase_alone_look_like_a_rollback(tmp_path):
    Job(tmp_path).train(1500).restart(0).save(500, only=[1, 2])
    cli("latest", tmp_path, code=4)
    cli("repair", tmp_path, "--to", 1500, "--apply")
    assert latest(tmp_path) == 1500


def test_a_kill_in_the_first_save_of_a_new_phase(tmp_path):
    job = Job(tmp_path).train(1500).restart(0)
    job.managers[0].name = "ckpt-p2"
    job.save(500, only=[0, 1])
    assert cli("latest", tmp_path).stdout.endswith("/ckpt-1500\n")
    assert "rollback" not in codes(tmp_path)


@pytest.mark.parametrize("timestamps", [True, False])
def test_a_phase_that_outgrows_the_first(tmp_path, timestamps):
    job = Job(tmp_path, offsets=[0, 0, 4000], timestamps=timestamps).train(1500).restart(0)
    job.managers[0].name = "ckpt-p2"
    job.train(2500)
    assert cli("latest", tmp_path).stdout.endswith("/ckpt-p2-2500\n")
    assert set(codes(tmp_path)) - {"clock"} == {"phase"}


def test_saves_with_no_step_keep_their_list_order(tmp_path):
    for name in ("last_model", "best_model"):
        write_bundle(tmp_path / name)
    write_state(tmp_path, ["last_model", "best_model"])
    assert cli_json("latest", tmp_path)["path"].endswith("/best_model")
    cli("latest", tmp_path, "--step", code=2)


def test_a_v1_file_is_not_called_broken(tmp_path):
    (tmp_path / "model.ckpt-3").write_bytes(b"table")
    (tmp_path / "model.ckpt-4-00000-of-00001").write_bytes(b"table")
    write_state(tmp_path, ["model.ckpt-3", "model.ckpt-4-?????-of-00001"])
    assert (latest(tmp_path), codes(tmp_path)) == (4, ["unchecked"] * 2)


def test_a_copy_never_resolves_to_the_original(tmp_path):
    original = tmp_path / "original"
    write_series(original, [1, 2])
    write_state(original, [f"{original}/ckpt-1", f"{original}/ckpt-2"])
    copy = shutil.copytree(original, tmp_path / "copy")
    assert (codes(original), cli_json("latest", copy)["path"]) == ([], f"{copy}/ckpt-2")
    for file in copy.glob("ckpt-2.*"):
        file.unlink()
    assert cli_json("latest", copy)["path"] == f"{copy}/ckpt-1"


def test_an_entry_of_another_directory_stays_that_directorys(tmp_path):
    write_series(tmp_path / "other", [5])
    write_series(tmp_path / "run", [5, 6])
    write_state(tmp_path / "run", ["../other/ckpt-5", "ckpt-6"])
    paths = [
        c["saves"][0]["path"] for c in cli_json("ls", tmp_path / "run")["runs"][0]["checkpoints"]
    ]
    assert f"{tmp_path}/other/ckpt-5" in paths
    assert "outside-run" in codes(tmp_path / "run")


def a_life(rng):
    """How many each series keeps, clock offsets, and the attempts of one job."""
    series = range(rng.randint(2, 4))
    keep = [rng.choice([None, None, 3, 5]) for _ in series]
    offsets = [rng.choice([0, 0, 90, -700, 3600]) for _ in series]
    attempts = [
        (
            rng.randint(0, 4),  # checkpoints to go back
            rng.choice([10, 200, 5000]),  # seconds in the queue
            [(rng.choice(series), rng.choice([0, 0, 30, 200])) for _ in range(rng.randint(0, 4))],
            set(rng.sample(series, rng.randrange(len(series)))),  # who finishes the last save
        )
        for _ in range(rng.randint(1, 5))
    ]
    return keep, offsets, attempts


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", in_ci(300, 100)))))
def test_latest_matches_a_simulations_truth(seed):
    keep, offsets, attempts = a_life(random.Random(seed))
    with tempfile.TemporaryDirectory() as root:
        job = Job(root, len(keep) - 1, keep, offsets)
        written_in = {}  # (series, step) to attempt
        line = []  # the steps that are not abandoned

        def save(attempt, only=None, late=None):
            step = job.step + 500
            job.save(step, only, late)
            line[:] = [s for s in line if s < step] + [step]
            written_in.update({(n, step): attempt for n in only or range(len(keep))})

        def usable():
            return [
                step
                for step in line
                if len({written_in.get((n, step)) for n in range(len(keep))}) == 1
                and all(job.file(n, step).exists() for n in range(len(keep)))
            ]

        for _ in range(2):
            save(0)
        for number, (back, pause, saves, finishers) in enumerate(attempts, 1):
            job.restart([0, *usable()][-1 - min(back, len(usable()))], pause)
            for slow, seconds in saves:
                save(number, late={slow: seconds})
            if finishers:
                save(number, sorted(finishers))
            try:
                named = ckptctl.latest(root, world_size=len(keep) - 1).step
            except ckptctl.NoUsableCheckpoint:
                named = None
            assert named == [None, *usable()][-1]
