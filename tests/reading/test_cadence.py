import random

import pytest

from tests.jobs import START, Job, codes, write_state
from tests.support import cli, cli_json


def drift(tmp_path, steps, seconds_per_step=lambda step: 1.0, pauses=None, noise=0.002):
    rng, times, previous = random.Random(1), [START], steps[0]
    for step in steps[1:]:
        seconds = abs(step - previous) * seconds_per_step(step) * rng.gauss(1, noise)
        times.append(times[-1] + seconds + (pauses or {}).get(step, 0))
        previous = step
    write_state(tmp_path, [f"ckpt-{step}" for step in steps], times)
    (run,) = cli_json("drift", tmp_path, "--check", "state")["runs"]
    return run


def grid(first, last, every=500):
    return list(range(first, last + 1, every))


@pytest.mark.parametrize(
    ("steps", "interval", "off", "gaps", "changes"),
    [
        (grid(500, 5000), 500, [], [], []),
        ([500, 1000], 500, [], [], []),
        ([500], None, [], [], []),
        (sorted([*grid(500, 5000), 2250]), 500, [2250], [], []),
        (sorted([*grid(500, 5000), 2100, 2300]), 500, [2100, 2300], [], []),
        (sorted([*grid(500, 5000), 2001]), 500, [2001], [], []),
        ([*grid(500, 5000), 5005], 500, [], [], []),
        ([1, *grid(500, 5000)], 500, [], [], []),
        ([500, 1000, 1450, 1500], 500, [1450], [], []),
        (grid(500, 2000) + grid(3500, 5000), 500, [], [(2000, 3500, 2)], []),
        ([500, 1000, 2000], 500, [], [(1000, 2000, 1)], []),
        ([500, *grid(1500, 4000)], 500, [], [(500, 1500, 1)], []),
        ([*grid(500, 4000), 5000], 500, [], [(4000, 5000, 1)], []),
        ([1, 2, 3, 4, 6, 7], 1, [], [(4, 6, 1)], []),
        ([1, 2, 4], 1, [], [(2, 4, 1)], []),
        (grid(500, 3000) + grid(4000, 9000, 1000), 1000, [], [], [3000]),
        (grid(1000, 5000, 1000) + grid(5250, 7000, 250), 250, [], [], [5000]),
        (grid(500, 3000) + grid(3450, 6000), 500, [], [], [3450]),
        (grid(500, 3000) + grid(3730, 6000), 500, [], [], [3730]),
        ([0, 191, 366, 555, 741, 930], None, [], [], []),
        ([0, 528, 1056, 1585, 2113, 2640, 3168, 3696, 4225, 4753], None, [], [], []),
        ([500, 1000, 1500, 2000, 3500, 4000, 2500, 3000], 500, [], [], []),
    ],
)
def test_the_grid(tmp_path, steps, interval, off, gaps, changes):
    run = drift(tmp_path, steps)
    assert (run["step_interval"], run["off_cadence"]) == (interval, off)
    assert [(g["after"], g["before"], g["missing"]) for g in run["gaps"]] == gaps
    assert [change["step"] for change in run["cadence_changes"]] == changes
    assert run["stalls"] == run["drift"] == []


@pytest.mark.parametrize(
    "pauses",
    [
        {1000: 3000},
        {15000: 3000},
        {6000: 150},
        {6000: 2000, 6500: 900},
        {6000: 900, 6500: 900, 7000: 900},
        {14500: 900, 15000: 900},
        dict.fromkeys(grid(2000, 14000, 2000), 4000),
    ],
)
def test_stalls(tmp_path, pauses):
    run = drift(tmp_path, grid(500, 15000), pauses=pauses)
    assert {s["before"]: s["excess_seconds"] for s in run["stalls"]} == pytest.approx(pauses, abs=6)
    assert run["seconds_per_step"] == pytest.approx(1, abs=0.01)
    assert run["drift"] == []


@pytest.mark.parametrize(
    ("speed", "percent"),
    [
        (lambda step: 1.0 if step <= 15000 else 1.12, 12),
        (lambda step: 1.0 if step <= 15000 else 3.0, 200),
        (lambda step: 1.0 if step <= 26000 else 1.5, 50),
        (lambda step: 1.0 if step <= 5000 else 0.7, -30),
        (lambda step: 1 + step / 100_000, 28),
        (lambda step: 1.0 if step <= 15000 else 1.07, None),
    ],
)
def test_drift(tmp_path, speed, percent):
    run = drift(tmp_path, grid(500, 30000), speed)
    assert [d["percent"] for d in run["drift"]] == pytest.approx(
        [percent] if percent else [], abs=3
    )
    assert run["stalls"] == []


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.15])
def test_noise_is_no_event(tmp_path, noise):
    run = drift(tmp_path, grid(500, 100_000), noise=noise)
    assert run["stalls"] == run["drift"] == []


def test_nothing_is_measured_across_a_rollback(tmp_path):
    Job(tmp_path).train(5000).restart(2000, pause=90_000).train(3500)
    assert codes(tmp_path) == ["rollback"]


def test_one_wrong_timestamp_is_a_clock_and_no_stall(tmp_path):
    steps = grid(500, 6000)
    times = [START + step - 5000 * (step == 3000) for step in steps]
    write_state(tmp_path, [f"ckpt-{step}" for step in steps], times)
    assert codes(tmp_path, "--check", "state") == ["clock"]


def test_skew_names_the_slow_rank(tmp_path):
    job = Job(tmp_path, ranks=4)
    for step in grid(500, 4000):
        job.save(step, late={3: 45})
    assert "Rank 2 usually finished saving 45 s after" in cli("drift", tmp_path).stdout
    assert codes(tmp_path) == []


def test_file_times_are_marked_as_estimates(tmp_path):
    Job(tmp_path, ranks=0, timestamps=False).train(3000)
    (run,) = cli_json("drift", tmp_path)["runs"]
    assert (run["estimated"], run["seconds_per_step"]) == (True, 1)
    assert "estimated" in cli("drift", tmp_path).stdout
