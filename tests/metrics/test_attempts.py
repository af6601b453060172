"""A save has the value of the attempt that wrote it, or none."""

import os
import random
import shutil
from contextlib import suppress

import pytest

import ckptctl
from ckptctl.errors import InputError
from tests import jobs
from tests.formats import lightning_runs
from tests.metrics.logs import COPIED, START, as_copied, kept, log, save, values, write_events
from tests.support import FIXTURES, cli, cli_json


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
        (1, [0, 1, 2, 3, 4], "epoch_{}.pt", 2),
    ],
)
def test_where_a_scripts_log_starts_counting(first, saved, name, value, tmp_path):
    """Six epochs are logged, each with its place in the log as its value."""
    log(save(tmp_path, saved, name=name), range(5 if saved[0] == 0 else 6), first=first)
    assert values(as_copied(tmp_path))[2] == value


@pytest.mark.parametrize(
    ("first", "saved", "stay"),
    [
        (0, range(1, 9), [4, 8]),
        (1, range(1, 9), [4, 8]),
        (0, range(8), [3, 7]),
        (1, range(8), [0, 3, 4, 7]),  # or there is a save from before training
        (1, range(2, 8), [3, 4, 7]),  # or the last save is missing
        (1, range(1, 7), [3, 4, 6]),  # or the first and the last were deleted
        (0, range(1, 8), [3, 4, 7]),
        (1, [1, 3, 5], [3, 5]),
        (0, range(9), [0, 3, 4, 8]),  # or the log lacks its last line
        (0, [2, 3, 4, 5], [2, 3, 4, 5]),
    ],
)
def test_the_best_stays_under_each_reading_of_the_log(first, saved, stay, tmp_path):
    log(save(tmp_path, saved), [8, 7, 6, 1, 5, 4, 3, 2], first=first)
    plan = cli_json("prune", as_copied(tmp_path), "--keep-best", 1, "--by", "val_loss")["runs"][0]
    assert [item["step"] for item in plan["keep"]] == stay
    assert ("a neighbouring save" in plan["notes"][-1]) == (len(saved) < 8 or len(stay) > 2)


def test_times_show_that_a_script_logs_from_one_and_saves_from_zero(tmp_path):
    log(save(tmp_path, range(6)), [8, 7, 1, 6, 5, 4])
    assert kept(tmp_path) == [2, 5]


@pytest.mark.parametrize(
    ("logs_from", "saves_from", "oldest", "copied"),
    [(0, 0, 2, False), (0, 0, 2, True), (0, 0, 1, False), (1, 0, 0, True), (1, 0, 2, False)],
)
def test_a_log_whose_last_epoch_is_not_flushed_yet(logs_from, saves_from, oldest, copied, tmp_path):
    """The ends then look as they do for a script that counts another way."""
    save(tmp_path, range(saves_from + oldest, saves_from + 8), at=100 * oldest)
    log(tmp_path, [8, 7, 6, 5, 1, 4, 3], first=logs_from)
    assert saves_from + 4 in kept(as_copied(tmp_path) if copied else tmp_path)


def test_slow_saves_that_end_near_the_next_entry_settle_nothing(tmp_path):
    log(save(tmp_path, range(3, 9), at=290), [8, 7, 6, 5, 1, 4, 3, 2], first=0)
    assert kept(tmp_path) == [4, 5, 8]


def test_times_that_the_ends_do_not_bear_out_keep_both_readings(tmp_path):
    log(save(tmp_path, [1, 2, 3, 4, 5], at=100), [8, 7, 1, 6, 5, 4, 4, 4])
    assert kept(tmp_path) == [2, 3, 5]


def test_a_fresh_start_that_may_have_saved_only_on_a_better_score(tmp_path):
    log(save(tmp_path, [1, 2, 3, 4]), [6, 5, 4, 1, 2])
    log(save(tmp_path, [1], at=1000), [3, 7, 8, 9, 9], at=1000)
    assert not any(values(as_copied(tmp_path)).values())


def test_a_second_and_shorter_fit_of_keras(tmp_path):
    for at, losses in ((0, [6, 5, 1, 4, 3, 7]), (1000, [8, 2, 9])):
        rows = [
            row
            for n, loss in enumerate(losses)
            for row in (
                ("evaluation_loss_vs_iterations", 50 * n, at + 100 * n + 99, loss),
                ("epoch_loss", n, at + 100 * n + 100, loss),
            )
        ]
        write_events(tmp_path / "validation", rows)
        for n in range(len(losses)):
            weights = FIXTURES / "event-runs/keras/epoch-01.weights.h5"
            copy = shutil.copy(weights, tmp_path / f"epoch-0{n + 1}.weights.h5")
            os.utime(copy, (START + at + 100 * n + 102,) * 2)
    assert [*values(tmp_path).values()] == [8, 2, 9, 4, 3, 7]


@pytest.mark.parametrize(
    ("optimizers", "stepped", "processed", "logged"),
    [(2, 0, 1, -1), (1, -1, 0, -1), (1, 0, 0, 0)],
    ids=["two optimizers", "within an epoch", "within an accumulation"],
)
def test_a_lightning_save_says_where_its_log_stood(
    optimizers, stepped, processed, logged, tmp_path
):
    losses = dict(zip(range(4, 25, 4), [9, 8, 1, 7, 6, 5], strict=True))
    for batches in losses:
        loop = {
            "epoch_loop.state_dict": {"_batches_that_stepped": batches + stepped},
            "epoch_progress": {"total": {"started": 1, "processed": processed}},
        }
        lightning_runs.series(tmp_path, batches * optimizers, loops={"fit_loop": loop})
    write_events(tmp_path, [("val_loss", n + logged, n, loss) for n, loss in losses.items()])
    assert kept(as_copied(tmp_path)) == [12 * optimizers, 24 * optimizers]


@pytest.mark.parametrize("offset", [0, 1])
def test_real_times_place_saves_that_only_a_better_score_earned(offset, tmp_path):
    log(tmp_path, range(20), first=0)
    for epoch in (1, 2, 5):
        save(tmp_path, [epoch + offset], at=100 * epoch)
    assert [*values(tmp_path).values()] == [1, 2, 5]


def test_steps_that_begin_again_in_each_epoch(tmp_path):
    write_events(save(tmp_path, [1, 2]), [("loss", 1 + n % 2, n, 1) for n in range(300)])
    assert "begin again" in cli("ls", as_copied(tmp_path), "--by", "loss", code=2).stderr


@pytest.mark.parametrize("others", [20, 0])
def test_a_script_that_makes_lightning_log_by_epochs(others, tmp_path):
    lightning_runs.series(tmp_path, 4, 8, 12, 16, 20)
    rows = [("train_loss", n, n, 1) for n in range(others)]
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


def test_no_way_to_count_and_save_loses_the_best(tmp_path):
    removed = 0
    for seed in [98, 151, *range(int(os.environ.get("EXAMPLES", 8)))]:
        rng, run, truth, clock = random.Random(seed), tmp_path / str(seed), {}, 0
        logs_from, saves_from = rng.choice([0, 1]), rng.choice([0, 1])
        every, phase = rng.choice([1, 1, 2, 3, "better"]), rng.choice([0, 1])
        for _ in range(rng.randint(1, 2)):
            start, rows, opened = max(truth, default=-1) + 1, [], (clock := clock + 9000)
            end = start + rng.randint(6, 12)
            for epoch in range(start, end):
                clock, loss = clock + 100, rng.randint(1, 10**6)
                rows.append(("val_loss", epoch + logs_from, clock, loss))
                better = loss < min(truth.values(), default=10**7)
                due = better if every == "better" else (epoch + phase) % every == 0
                if due and (epoch < end - 1 or rng.random() < 0.7):
                    truth[epoch] = loss
                    save(run, [epoch + saves_from], at=clock - 100)
            write_events(run, rows, opened)
        for copied in (False, True):
            with suppress(InputError):
                policy = ckptctl.Policy(keep_best=1, by="val_loss")
                plan = ckptctl.prune(as_copied(run) if copied else run, policy).to_json()
                gone = [item["step"] - saves_from for item in plan["runs"][0]["remove"]]
                assert min(truth, key=truth.get) not in gone, (seed, copied)
                removed += len(gone)
    assert removed > 4 * (seed + 1)
