"""Saves that ordinary jobs make off their grid are no findings, and real gaps still are."""

import json
import random
import shutil

import pytest

from ckptctl.analysis import grid as grids
from ckptctl.model import Moment
from tests.jobs import START, codes, write_state
from tests.reading.test_cadence import grid
from tests.support import FIXTURES, cli, cli_json

EPOCHS = grid(782, 8000, 782)


def found(steps):
    line = [Moment("", b, None, follows=a) for a, b in zip([None, *steps], steps, strict=False)]
    return grids.find([line], {("", step) for step in steps}, {})


def both(*schedules, less=()):
    return sorted({step for own in schedules for step in own} - {*less})


@pytest.mark.parametrize(
    ("steps", "interval"),
    [
        ([*grid(500, 5000), 5043], 500),
        ([500, 1000, 1100], 500),
        ([500, 1000, 1043], 500),
        ([1000, 1043], None),
        (both(grid(300, 2000, 300), [1000, 2000]), 300),  # ended at 1000, and was extended
        ([2000, 2001, 8000, 8001], None),
        ([0, 1, 2000, 2001, 8000, 8001, 10000, 10001], None),
        ([2000, 2001, 2002, 8000, 8001], None),
        ([2000, 2010, 8000, 8010], None),
        ([2000, 2001, 8000], None),
        ([1, 1001, 2001, 2500, 2501, 3501, 4501], 1000),
        ([0, 1, 1001, 2001, 3000, 3001, 4001, 5000, 5001, 6001, 7000], 1000),  # an Estimator
        ([0, 1, *grid(251, 2001, 250), 2250, *grid(2251, 5001, 250)], 250),
        ([782, 1143], None),
        ([216, 432, 500, 648], 216),
        ([1000, 2000, 3000, 3700, 3800, 3900], 100),  # the older ones were thinned by hand
        ([1, 500, 1000], 500),
        ([0, 1, *grid(500, 3000)], 500),
        ([0, *grid(499, 3000)], 500),
        ([0, *(2**n for n in range(10)), *grid(1000, 5000, 1000)], 1000),
        (both(grid(500, 8000), EPOCHS), 500),
        (both(grid(500, 2000), EPOCHS[:2]), 500),
        (both(grid(100, 8000, 100), EPOCHS), 100),
        (both(grid(2000, 8000, 2000), EPOCHS), 2000),
        (both(grid(500, 8000), [step - 1 for step in EPOCHS]), 500),
        (both(grid(500, 8000), [1562, 3125, 4687, 6250, 7812]), 500),
        (both(grid(500, 9000), [1710, 3466, 5190, 6871, 8633]), 500),  # and every hour
        ([10, 21, 31, 41, 50, 60, 71, 81], None),
        ([528 * n + (n == 10) for n in range(1, 30)], None),
    ],
)
def test_ordinary_jobs(steps, interval):
    own = found(steps)
    assert (own.gaps, own.off_cadence) == ([], [])
    assert own.interval == interval


@pytest.mark.parametrize(
    ("steps", "gaps", "off"),
    [
        (both(grid(500, 8000), EPOCHS, less=[4000, 4500]), [(3500, 5000, 2)], []),
        (both(grid(1000, 8000, 1000), EPOCHS, less=[4000]), [(3000, 5000, 1)], []),
        (both(grid(500, 8000), EPOCHS, [5210]), [], [5210]),
        ([1, *grid(500, 2000), *grid(3500, 5000), 5043], [(2000, 3500, 2)], []),
        ([*grid(500, 3000), 4043], [(3000, 4043, 2)], []),
        (both(grid(500, 8000), [2001, 6001], less=[4000]), [(3500, 4500, 1)], [2001, 6001]),
        ([500, 1000, 1500, 2000, 2450, 2500], [], [2450]),
        ([1, 2, 3, 4, 500, 501, 502], [(4, 500, 495)], []),
        ([500, 1000, 1500, 90000, 90500], [(1500, 90000, 176)], []),
        (both(grid(500, 8000), [1210, 1730, 6420]), [], [1210, 1730, 6420]),
    ],
)
def test_real_gaps_and_stops_remain(steps, gaps, off):
    own = found(steps)
    assert (own.gaps, own.off_cadence) == (gaps, off)


def test_jobs_that_save_by_the_clock():
    rng, alarms = random.Random(0), 0
    for _ in range(500):
        every, noise = rng.randrange(30, 3000), rng.choice([0.001, 0.01, 0.1])
        steps = [0]
        for _ in range(rng.randrange(3, 40)):
            steps.append(steps[-1] + round(every * rng.gauss(1, noise)))
        own = found(steps)
        alarms += bool(own.gaps or own.off_cadence)
    assert alarms <= 5


def test_a_restart_is_not_the_speed_of_a_step(tmp_path):
    steps, times = [0, 1, 2000, 2001, 8000, 8001], [0, 601, 2600, 3501, 9500, 99501]
    write_state(tmp_path, [f"ckpt-{step}" for step in steps], [START + time for time in times])
    (run,) = cli_json("drift", tmp_path, "--check", "state")["runs"]
    assert (run["seconds_per_step"], run["step_interval"], run["gaps"]) == (1, None, [])
    assert [(s["after"], s["excess_seconds"]) for s in run["stalls"]] == [
        (2000, 900),
        (8000, 90000),
    ]


def trainer_run(top, max_steps, best=None):
    """`max_steps` holds each save's step, and the last step that its job was set to reach."""
    for step, last in max_steps.items():
        save = top / f"checkpoint-{step}"
        shutil.copytree(FIXTURES / "torch-runs/hf-1rank/checkpoint-40", save)
        state = {"global_step": step, "max_steps": last, "best_global_step": best}
        state["log_history"] = [{"step": 1, "loss": 1.0}]
        (save / "trainer_state.json").write_text(json.dumps(state))
    return top


@pytest.mark.parametrize(
    ("max_steps", "expected"),
    [
        (dict.fromkeys([10, 20, 30, 40, 43], 43), []),
        (dict.fromkeys([10, 20, 30, 40, 43], None), []),
        (dict.fromkeys([10, 20, 30, 40, 43], 90), ["off-cadence"]),
        (dict.fromkeys([10, 20, 30, 33], 33) | dict.fromkeys([40, 50, 55], 55), []),
        (dict.fromkeys([10, 20, 30, 33, 40, 50, 55], 55), ["off-cadence"]),
    ],
)
def test_the_trainer_records_whether_it_ended(tmp_path, max_steps, expected):
    assert codes(trainer_run(tmp_path / "run", max_steps)) == expected


def test_an_end_that_was_pruned_is_still_no_stop(tmp_path):
    run = trainer_run(tmp_path / "run", {10: 33, 20: 33, 30: 33, 33: 33, 40: 60, 50: 60, 60: 60})
    cli("prune", run, "--keep-last", 1, "--stopped", "--apply")
    assert not (run / "checkpoint-33").exists()
    assert codes(run) == []


@pytest.mark.parametrize(("best", "expected"), [(10, []), (None, ["gap"])])
def test_the_best_save_outlives_those_after_it(tmp_path, best, expected):
    assert (
        codes(trainer_run(tmp_path / "run", dict.fromkeys([10, 70, 80, 90], 90), best)) == expected
    )
