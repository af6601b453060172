"""A save has the value of the attempt that wrote it, or none."""

import os
import random
import shutil

import pytest

import ckptctl
from tests import jobs
from tests.formats import lightning_runs
from tests.metrics.logs import COPIED, START, as_copied, kept, log, save, values, write_events
from tests.support import FIXTURES, cli


def restarted(run, second=(0.7, 0.3, 0.5), saved=(3, 4, 5), logs="logs"):
    """Epochs 1 to 4, and then again from 3."""
    log(run / logs, [0.9, 0.8, 0.1, 0.4])
    save(run, [1, 2, 3, 4])
    log(run / logs, second, first=3, at=1000)
    return save(run, saved, at=1000)


@pytest.mark.parametrize("copied", [None, COPIED, 0])
def test_the_later_attempt_wrote_over_the_saves(copied, tmp_path):
    run = restarted(tmp_path) if copied is None else as_copied(restarted(tmp_path), copied)
    assert values(run) == {1: 0.9, 2: 0.8, 3: 0.7, 4: 0.3, 5: 0.5}


def test_one_that_died_before_it_saved(tmp_path):
    run = restarted(tmp_path, [0.7, 0.3], saved=[3])
    assert values(run) == {1: 0.9, 2: 0.8, 3: 0.7, 4: 0.4}
    assert values(as_copied(run)) == {1: 0.9, 2: 0.8, 3: 0.7, 4: None}
    assert "in doubt for step 4" in cli("ls", run, "--by", "val_loss").stderr


def test_one_that_repeated_its_values(tmp_path):
    assert values(as_copied(restarted(tmp_path, [0.1], saved=[3])))[3] == 0.1


def test_one_that_saved_less_often(tmp_path):
    run = restarted(tmp_path, [0.7, 0.3, 0.5, 0.6, 0.6, 0.6], saved=[])
    save(run, [8], at=1500)
    assert values(run)[3] == 0.1
    assert kept(as_copied(run)) == [3, 4, 8]
    assert (
        "in doubt, as the job came there"
        in cli("prune", run, "--keep-best", 1, "--by", "val_loss").stdout
    )


def test_one_that_saved_and_did_not_log_the_metric(tmp_path):
    log(save(tmp_path, [1, 2, 3, 4]), [0.9, 0.8, 0.1, 0.4])
    log(save(tmp_path, [3, 4, 5], at=1000), [1, 1, 1], "lr", first=3, at=1000)
    for run in (tmp_path, None):
        assert values(run or as_copied(tmp_path)) == {1: 0.9, 2: 0.8, 3: None, 4: None, 5: None}


def test_a_restart_within_one_file(tmp_path):
    rows = zip([1, 2, 3, 4, 3, 4, 5], [0.9, 0.8, 0.1, 0.4, 0.7, 0.3, 0.5], strict=True)
    write_events(tmp_path, [("val_loss", n, 100 * k, v) for k, (n, v) in enumerate(rows)])
    assert values(as_copied(save(tmp_path, range(1, 6)))) == {
        1: 0.9,
        2: 0.8,
        3: 0.7,
        4: 0.3,
        5: 0.5,
    }


def test_jobs_or_ranks_that_log_at_once(tmp_path):
    log(save(tmp_path, [1, 2, 3]) / "rank0", [0.9, 0.2, 0.5])
    log(tmp_path / "rank1", [0.1, 0.2, 0.7], at=1)
    assert values(tmp_path) == {1: None, 2: 0.2, 3: None}
    assert values(tmp_path, "rank0/val_loss") == {1: 0.9, 2: 0.2, 3: 0.5}


def test_two_values_for_one_step(tmp_path):
    rows = [("val_loss", n, k, v) for k, (n, v) in enumerate([(1, 1), (2, 2), (2, 0), (3, 3)])]
    write_events(save(tmp_path, [1, 2, 3]), rows)
    assert values(as_copied(tmp_path)) == {1: 1, 2: None, 3: 3}


@pytest.mark.parametrize("at", [-9000, 9000])
def test_logs_of_an_earlier_or_a_later_job(at, tmp_path):
    log(save(tmp_path, [1, 2, 3]), [0.9, 0.2, 0.5], at=at)
    assert kept(tmp_path) == [1, 2, 3]
    assert kept(tmp_path, "val_loss", "--metrics", tmp_path) == [2, 3]


@pytest.mark.parametrize(("again", "at"), [([1], 400), ([1, 2, 3, 4], 600)])
def test_a_job_without_logs_saved_over_the_first_ones(again, at, tmp_path):
    log(save(tmp_path, [1, 2, 3, 4]), [0.9, 0.2, 0.5, 0.6], at=-1)
    assert values(save(tmp_path, again, at=at - 90))[1] is None


def test_a_later_experiment_beside_the_saves_may_have_saved_elsewhere(tmp_path):
    run = save(tmp_path / "checkpoints", [1, 2, 3])
    log(tmp_path / "runs/first", [0.9, 0.2, 0.5])
    log(tmp_path / "runs/second", [0.1, 0.8, 0.7], at=1000)
    assert values(run) == {1: 0.9, 2: 0.2, 3: 0.5}
    as_copied(tmp_path)
    assert kept(run) == [1, 2, 3]


def test_two_series_and_one_log(tmp_path):
    log(save(tmp_path, [1, 2, 3], name="fold0_epoch_{}.pt"), [0.9, 0.2, 0.5])
    save(tmp_path, [1, 2, 3], at=1000, name="fold1_epoch_{}.pt")

    def scores():
        rows = ckptctl.ls(tmp_path, by="val_loss").runs[0].checkpoints
        return [row.metric and round(row.metric, 2) for row in rows]

    assert scores() == [0.9, 0.2, 0.5, None, None, None]
    as_copied(tmp_path)
    assert not any(scores())


def test_a_save_in_the_middle_of_an_epoch_has_not_its_score(tmp_path):
    log(save(tmp_path, [1, 2, 3], name="epoch{}-batch5.pt"), [0.9, 0.2, 0.5])
    assert "the saves' names do not give" in cli("ls", tmp_path, "--by", "val_loss", code=2).stderr


@pytest.mark.parametrize("times", [True, False])
def test_tensorflows_count_of_saves_is_no_step(times, tmp_path):
    stamps = [START + 100 * n for n in (1, 2, 3)] if times else []
    jobs.write_series(tmp_path, [1, 2, 3], stamps)
    write_events(tmp_path, [("loss", n, 10 * n - 1, 1 / n) for n in range(1, 32)])
    said = cli("ls", as_copied(tmp_path), "--by", "loss", code=2).stderr
    assert "may count different things" in said


@pytest.mark.parametrize(
    ("first", "saved", "name", "value"),
    [
        (0, [0, 1, 2], "epoch_{}.pt", 2),
        (1, [1, 2, 3, 4], "epoch_{}.pt", 1),
        (0, [2, 4, 6], "epoch_{}.pt", 1),
        (0, [2, 3, 4, 5], "epoch_{}.pt", 2),
        (0, [2, 4], "step_{}.pt", 2),
        (0, [2, 4], "epoch_{}.pt", None),
        (0, [1, 2, 5], "epoch_{}.pt", None),
    ],
)
def test_where_a_scripts_log_starts_counting(first, saved, name, value, tmp_path):
    """Six epochs are logged, each with its place in the log as its value."""
    log(save(tmp_path, saved, name=name), range(5 if saved[0] == 0 else 6), first=first)
    if value is None:
        assert (
            "or under the one before"
            in cli("ls", as_copied(tmp_path), "--by", "val_loss", code=2).stderr
        )
    else:
        assert values(as_copied(tmp_path))[2] == value


@pytest.mark.parametrize("offset", [0, 1])
def test_real_times_place_saves_that_only_a_better_score_earned(offset, tmp_path):
    log(tmp_path, range(20), first=0)
    for epoch in (1, 2, 5):
        save(tmp_path, [epoch + offset], at=100 * epoch)
    assert [*values(tmp_path).values()] == [1, 2, 5]


def test_steps_that_begin_again_in_each_epoch(tmp_path):
    write_events(save(tmp_path, [1, 2]), [("loss", 1 + n % 2, n, 1) for n in range(300)])
    assert "begin again" in cli("ls", as_copied(tmp_path), "--by", "loss", code=2).stderr


def test_a_script_that_makes_lightning_log_by_epochs(tmp_path):
    lightning_runs.series(tmp_path, 4, 8, 12, 16, 20)
    rows = [("train_loss", n, n, 1) for n in range(20)]
    rows += [("val_loss", n, 4 * n + 3.5, 1) for n in range(5)]
    write_events(tmp_path, sorted(rows, key=lambda row: row[2]))
    said = cli("ls", as_copied(tmp_path), "--by", "val_loss", code=2).stderr
    assert "may count different things" in said


def test_accelerates_count_of_saves_is_no_step(tmp_path):
    run = shutil.copytree(FIXTURES / "accelerate-runs/auto", tmp_path / "run")
    log(run / "tracker", [0.9, 0.2, 0.5], first=0)
    assert "names do not give" in cli("ls", as_copied(run), "--by", "val_loss", code=2).stderr


def test_a_clock_that_is_behind_does_not_give_a_save_to_the_earlier_attempt(tmp_path):
    for path in restarted(tmp_path).rglob("*"):
        os.utime(path, (path.stat().st_mtime - 250,) * 2)
    assert values(tmp_path) == {1: 0.9, 2: 0.8, 3: 0.7, 4: 0.3, 5: 0.5}


def test_no_life_of_a_job_gives_a_save_a_wrong_value(tmp_path):
    scored = 0
    for seed in range(int(os.environ.get("EXAMPLES", 20))):
        rng, run, truth, clock = random.Random(seed), tmp_path / str(seed), {}, 0
        every = rng.choice([1, 2, 3])
        for _ in range(rng.randint(1, 4)):
            start, rows = rng.choice([0, *sorted(truth)[-3:]]), []
            opened = clock = clock + rng.choice([5, 9000])
            end = start + rng.randint(2 * every + 1, 9)
            for step in range(start + 1, end + 1):
                clock += 100
                rows.append(("val_loss", step, clock, rng.randint(1, 999)))
                if step % every == 0 and (step < end or rng.random() < 0.5):
                    truth[step] = rows[-1][3]
                    save(run, [step], at=clock - 100)
            write_events(run, rows, opened)
        for copied in (False, True):
            rows = ckptctl.ls(as_copied(run) if copied else run, by="val_loss").runs[0].checkpoints
            allowed = [None] * copied
            assert all(row.metric in (truth[row.step], *allowed) for row in rows), (seed, copied)
            scored += copied * sum(row.metric is not None for row in rows) / len(rows)
    assert scored > 0.75 * (seed + 1)
