"""Stalls and drift by the wall times of event files."""

import os
import random
import shutil
import time

import pytest

from ckptctl.analysis import cadence, launches, logged, pace
from ckptctl.analysis.advice import advise
from ckptctl.metrics import events, progress
from ckptctl.model import Moment, Run
from ckptctl.survey import speed
from ckptctl.views.html import speed as chart
from tests.jobs import START, Job, codes, findings, write_series
from tests.reading.logged_jobs import LoggedJob, write_events
from tests.support import FIXTURES, cli, cli_json, shared

PAUSED = FIXTURES / "paused-runs"


def drift(path, *args):
    return cli_json("drift", path, *args)["runs"][-1]


def stalls(run):
    return [(s["after"], round(s["excess_seconds"]), s["repeated"]) for s in run["stalls"]]


@pytest.fixture
def job(tmp_path):
    return LoggedJob(tmp_path / "run")


@pytest.mark.parametrize("name", ["trainer", "lightning", "keras"])
def test_real_jobs_that_were_copied(tmp_path, name):
    copy = shutil.copytree(PAUSED / name, tmp_path / name, copy_function=shutil.copyfile)
    if name == "lightning":  # with no saves, the first launch is no run of its own
        shutil.rmtree(copy / "lightning_logs/version_0/checkpoints")
    run = drift(copy)
    assert (run["times_from"], run["estimated"], len(run["event_files"])) == ("events", False, 2)
    assert run["seconds_per_step"] == pytest.approx(0.2, abs=0.01)
    assert stalls(run) == [(32, 6, 0), (60, pytest.approx(7, abs=2), 6)]
    assert run["step_interval"] == (None if name == "lightning" else 20)  # the Trainer records it
    assert [round(move["percent"], -1) for move in run["drift"]] == [100]
    assert (run["interruptions"], run["off_cadence"], run["gaps"]) == (2, [], [])
    audited = cli_json("audit", copy)["runs"][-1]
    assert audited["stalled_seconds"] == run["stalled_seconds"]
    assert [f["code"] for f in audited["findings"]] == ["stall", "stall", "drift"]


@pytest.mark.parametrize(("name", "after"), [("hf", 20), ("lightning", 20), ("keras", 2)])
def test_the_restarted_samples(name, after):
    run = drift(shared(f"samples/runs/{name}-restart"), "--save-time", "1s")
    assert ([s["after"] for s in run["stalls"]], run["interruptions"]) == ([after], 1)
    assert run["advice"] and run["drift"] == []


def test_a_restart_has_its_dates_and_its_redone_work(job, monkeypatch):
    path = job.launch(0, 2300).launch(2000, 4000, wait=3600).saves(3500, 4000)
    run = drift(path)
    assert stalls(run) == [(2000, 3900, 300)]
    dates = [run["stalls"][0][end] for end in ("start", "end")]
    assert dates == ["2024-08-18T17:31:40+00:00", "2024-08-18T18:31:50+00:00"]
    assert drift(path, "--save-time", "1s")["advice"]["working_seconds"] == 4290
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        said = cli("drift", path).stdout
    time.tzset()
    assert "redid 300 steps: 2024-08-19 02:31:40 to 03:31:50 JST" in said
    assert f"from 2 event files in {path}/runs/job" in said
    rows = [row.split(",") for row in cli("drift", path, "--format", "csv").stdout.splitlines()]
    assert [(row[2], row[8]) for row in rows[1:]] == [("3500", "3900.0"), ("4000", "0.0")]


def test_each_restart_of_a_crash_loop_counts(job):
    job.launch(0, 300).launch(0, 1200, wait=50)  # the first had no save to resume from
    run = drift(job.launch(1000, 1100, wait=50).launch(1000, 2000, wait=50).saves(1500, 2000))
    assert (stalls(run), run["interruptions"]) == ([(10, 350, 300), (1000, 400, 300)], 3)


def test_a_trial_long_before_is_no_restart(job):
    run = drift(job.launch(0, 50).launch(0, 2000, wait=3600).saves(1500, 2000))
    assert (run["stalls"], run["interruptions"]) == ([], 0)


@pytest.mark.parametrize(("writer", "count"), [("a.8.0", 1), ("a.7.0", 1), ("a.7.1", 0)])
def test_a_restart_too_quick_for_a_stall_is_an_interruption(job, writer, count):
    job.launch(0, 5000, every=500, writer="a.7.0")
    run = drift(job.launch(5000, 9000, wait=60, every=500, writer=writer).saves(8500, 9000))
    assert (run["stalls"], run["interruptions"]) == ([], count)


@pytest.mark.parametrize(("logged_steps", "lost"), [((0, 3000), 4000), ((2000, 5000), 1000)])
def test_file_times_stand_in_where_the_log_is_silent(job, logged_steps, lost):
    steps = range(1000, 5001, 1000)
    times = [START + step + 9000 * (step > lost) for step in steps]
    job.now = START + logged_steps[0] + 9000 * (logged_steps[0] > lost)
    path = job.launch(*logged_steps).saves(*steps, times=times)
    assert stalls(drift(path)) == [(lost, 9000, 0)]
    assert "file times stand in" in cli("drift", path).stdout


def test_the_times_of_a_slow_copy_do_not_stand_in(job):
    times = [START + 1e6 + 10 * n for n in range(5)]
    path = job.launch(0, 3000).saves(*range(1000, 5001, 1000), times=times)
    assert drift(path)["stalls"] == []
    assert "The log misses 2 saves" in cli("drift", path).stdout


@pytest.mark.parametrize("copied", [True, False])
def test_a_copy_of_a_pruned_run_has_no_stall_at_the_copy(job, tmp_path, copied):
    steps, later = range(500, 3001, 500), time.time() + 60
    path = job.saves(*steps, times=[START + step for step in steps])
    cli("prune", path, "--keep-last", 1, "--stopped", "--apply")
    path = shutil.copytree(path, tmp_path / "copy")
    for file in path.glob("checkpoint-*/*") if copied else ():
        os.utime(file, (later, later))
    LoggedJob(path).saves(3500, times=[later + 500])
    assert [stall["after"] for stall in drift(path)["stalls"]] == ([] if copied else [3000])


def test_a_file_server_whose_clock_is_ahead_made_no_copy(job):
    steps = range(500, 3001, 500)
    path = job.saves(*steps, times=[time.time() - 2900 + step for step in steps])
    cli("prune", path, "--keep-last", 1, "--stopped", "--apply")
    assert drift(path)["elapsed_seconds"] == pytest.approx(2500, abs=1)


def test_a_short_log_is_better_than_no_times(job):
    run = drift(job.launch(3000, 4000, {3300: 900}).saves(*range(1000, 4001, 1000)))
    assert stalls(run) == [(3300, 900, 0)]


def test_a_log_that_was_converted_afterwards_gives_no_times(job):
    steps = range(500, 2001, 500)
    write_events(job.path / "runs", [("train/loss", n, START + n / 1e4, 1) for n in range(2000)])
    run = drift(job.saves(*steps, times=[START + step for step in steps]))
    assert (run["times_from"], run["seconds_per_step"]) == ("files", 1)


def test_a_missing_or_wild_time_is_passed_over(job):
    odd = {10: 0, 700: START + 1e7}
    scalars = [("train/loss", n, odd.get(n, START + n), 1) for n in range(10, 2001, 10)]
    write_events(job.path / "runs", scalars)
    run = drift(job.saves(1500, 2000))
    assert (run["stalls"], run["elapsed_seconds"]) == ([], 1980)


def test_other_jobs_in_the_directory_are_left_out(job):
    job.launch(0, 3000, {700: 900}).launch(0, 2000, wait=1e6).launch(0, 30, wait=500)
    write_events(job.path / "runs/evaluate", [("train/epoch", 0, job.now + 90, 0)])
    run = drift(job.saves(1500, 2000))
    assert (run["stalls"], run["elapsed_seconds"]) == ([], 1990)


def test_ranks_that_each_log_count_once(job):
    LoggedJob(job.path, START + 0.3).launch(0, 2000, {700: 900})
    assert stalls(drift(job.launch(0, 2000, {700: 900}).saves(1500, 2000))) == [(700, 900, 0)]


@pytest.mark.parametrize(("saves", "at_save"), [((4500, 5000), 1000), ((5000,), 1150)])
def test_saves_and_evaluations_are_no_stalls(job, saves, at_save):
    pauses = dict.fromkeys(range(500, 5000, 500), 150) | {1730: 2000, 3000: 1150}
    pauses |= {1200: 700, 4100: 700}
    run = drift(job.launch(0, 5000, pauses, evaluates=(1200, 4100)).saves(*saves))
    assert (stalls(run), run["seconds_per_step"]) == ([(1730, 2000, 0), (3000, at_save, 0)], 1)


def test_a_hiccup_is_no_stall_and_a_short_restart_is(job):
    job.launch(0, 1200, {700: 40}).launch(1200, 2000, wait=40)
    assert stalls(drift(job.saves(1500, 2000))) == [(1200, 40, 0)]


def test_to_extend_a_finished_job_is_no_interruption(job):
    job.launch(0, 1000).launch(1000, 2000, wait=9e4).saves(500, 1000, max_steps=1000)
    run = drift(job.saves(1500, 2000, max_steps=2000), "--save-time", "5s")
    assert (len(run["stalls"]), run["interruptions"], run["advice"]) == (1, 0, None)


def test_a_long_log_is_thinned_and_keeps_its_pauses(job, monkeypatch):
    monkeypatch.setattr(progress, "_POINTS", 100)
    job.launch(0, 12300, {7730: 900}).launch(12000, 20000, wait=60)
    found = stalls(drift(job.saves(19500, 20000)))
    assert [stall[1:] for stall in found] == [(900, 0), (360, 300)] and found[0][0] == 7730


def test_each_version_has_its_own_stalls_and_the_advice_rests_on_all():
    first, second = cli_json("drift", PAUSED / "lightning", "--save-time", "1s")["runs"]
    assert [[stall["after"] for stall in run["stalls"]] for run in (first, second)] == [[32], [60]]
    assert second["elapsed_seconds"] == pytest.approx(34, abs=1) and len(second["drift"]) == 1
    advice = second["advice"]
    assert (advice["interruptions"], round(advice["working_seconds"])) == (2, 44)


def test_an_unrelated_version_before_is_no_restart(tmp_path):
    logs = shutil.copytree(PAUSED / "lightning/lightning_logs", tmp_path / "lightning_logs")
    shutil.rmtree(logs / "version_0")
    write_events(logs / "version_0", [("train_loss", n, START + n, 1) for n in range(1, 900, 2)])
    assert drift(logs / "version_1")["stalls"] == []


@pytest.mark.parametrize(
    ("scalars", "reason"),
    [
        (None, "none was found"),
        ([], "they hold no steps"),
        ([("train/loss", n, START + n, 1) for n in range(50)], "they do not cover the saves"),
    ],
)
def test_why_speed_is_unknown(job, scalars, reason):
    if scalars is not None:
        write_events(job.path / "runs", scalars)
    said = cli("drift", job.saves(500, 1000, 1500)).stdout
    assert "Speed is unknown: the files' times" in said and reason in said
    assert "as after a copy" in drift(job.path)["speed_unknown"]


def test_a_script_that_logs_batches_and_saves_epochs(tmp_path):
    Job(tmp_path, ranks=0, timestamps=False).train(5, every=1)
    write_events(tmp_path / "logs", [("loss", n, START + n, 1) for n in range(500)])
    assert drift(tmp_path)["times_from"] == "files"
    write_events(tmp_path / "logs", [("accuracy", n, START + 100 * n, 1) for n in range(1, 6)])
    assert drift(tmp_path)["seconds_per_step"] == 100


@pytest.mark.parametrize(("first", "source"), [(500, "trainer"), (4000, "events")])
def test_timestamps_stand_while_they_cover_the_job(tmp_path, first, source):
    write_series(tmp_path, range(first, 5001, 500))
    write_events(tmp_path / "train", [("loss", n, START + n, 1) for n in range(0, 5001, 50)])
    assert drift(tmp_path)["times_from"] == source


def test_an_audit_drops_the_stall_that_a_slow_copy_made(job):
    times = [START + seconds for seconds in (0, 10, 20, 900, 910)]
    job.saves(*range(500, 2501, 500), times=times)
    assert codes(job.path) == ["stall"]
    assert codes(job.launch(0, 2500).path) == []


def test_a_repeated_audit_sees_new_events(job):
    path = job.launch(0, 2000).saves(1500, 2000)
    assert codes(path) == codes(path) == []
    assert codes(job.launch(1500, 2100, wait=900).path) == ["stall"]


def test_an_audit_leaves_large_event_files_unread(job, monkeypatch):
    times = [START + seconds for seconds in (0, 10, 20, 900, 910)]
    path = job.launch(0, 2500, {700: 600}).saves(*range(500, 2501, 500), times=times)
    monkeypatch.setattr(speed, "SUSPECT_LIMIT", 1000)
    assert stalls(drift(path)) == [(700, 600, 0)]
    monkeypatch.setattr(events.EventReader, "__iter__", None)
    (finding,) = findings(path)
    assert (finding["code"], finding["hint"]) == ("speed-unchecked", f"ckptctl drift {path}")
    assert "stalled_seconds{" not in cli("audit", path, "--format", "prometheus").stdout


@pytest.mark.parametrize("age", [60, 1e6])
def test_event_times_decide_neither_liveness_nor_a_prune(tmp_path, age):
    def verdicts(path):
        cli("drift", path)  # which tells the index what it found
        (plan,) = cli_json("prune", path, "--keep-within", "12m", "--file-times")["runs"]
        (run,) = cli_json("audit", path, "--max-age", "3x", code=None)["runs"]
        return [c["step"] for c in plan["remove"]], run["live"], "stale" in str(run["findings"])

    now, steps = time.time(), range(500, 2501, 500)
    times = [now - age - 2500 + step for step in steps]
    plain = LoggedJob(tmp_path / "plain").saves(*steps, times=times)
    other = LoggedJob(tmp_path / "other", now - 1e6 + age - 9500).launch(0, 2500, {1700: 7000})
    for file in other.path.rglob("events*"):
        os.utime(file, (times[0], times[0]))
    assert verdicts(other.saves(*steps, times=times)) == verdicts(plain)


def test_any_log_gives_sane_figures():
    rng, run = random.Random(0), Run("run", "files", (), ())
    for _ in range(300):
        own, now = [], 0.0
        for n in range(rng.randint(1, 4)):
            first, every = rng.choice([-5, 0, 1, 20, 50]), rng.choice([1, 5])
            steps, now = [*range(first, first + rng.randint(1, 60), every)], now - rng.random()
            times = [now := now + rng.choice([0, 0, 1, 1, 1, 30, 1e4]) for _ in steps]
            own.append(launches.Launch(str(n), steps, times))
        saves = sorted(rng.sample(range(60), rng.randint(0, 4)))
        saved = cadence.measure(run, [Moment("", step, None) for step in saves])
        for job in launches.jobs(own, 10):
            found = launches.covers(job, saves, True) and logged.measure(saved, job, [5, 40], ())
            if found:
                assert 0 <= found.stalled_seconds <= found.elapsed_seconds
                assert found.elapsed_seconds == pytest.approx(job.times[-1] - job.times[0])
                assert all(stall.start <= stall.end for stall in found.stalls)
                assert (advice := advise(found, 3)) is None or 0 < advice.loss_advised <= 1
                assert sum(map(len, pace.stretches(found))) == len(saves)
                chart.draw(found)
