"""`drift --save-time`"""

from datetime import timedelta

import pytest

import ckptctl
from tests.formats import lightning_runs
from tests.jobs import Job
from tests.reading.logged_jobs import LoggedJob, write_events
from tests.support import FIXTURES, cli, cli_json

RANK_02 = FIXTURES / "rank-02"


def advice(path, *args):
    return cli_json("drift", path, *args)["runs"][0]["advice"]


def test_the_51_hour_job():
    given = advice(RANK_02, "--save-time", "30s")
    assert (round(given["seconds"] / 60), given["steps"], given["interruptions"]) == (24, 1259, 3)
    assert round(given["working_seconds"] / 3600, 1) == 28.4
    assert (round(given["loss_now"], 3), round(given["loss_advised"], 3)) == (0.061, 0.042)
    said = cli("drift", RANK_02, "--save-time", "30s").stdout
    manual = (FIXTURES.parent / "docs/speed.md").read_text().split("```text\n")[1]
    assert all(line in said for line in manual.split("```")[0].splitlines())
    assert ckptctl.drift(RANK_02, save_time=timedelta(seconds=30)).runs[0].advice._asdict() == given
    assert advice(RANK_02) is None


def test_no_interruption_gives_no_advice(tmp_path):
    Job(tmp_path, ranks=0).train(5000)
    assert advice(tmp_path, "--save-time", "30s") is None
    assert "show no interruption" in cli("drift", tmp_path, "--save-time", "30s").stdout


def test_a_rollback_is_an_interruption(tmp_path):
    Job(tmp_path, ranks=0).train(5000).restart(2000, pause=90_000).train(3500)
    given = advice(tmp_path, "--save-time", "10s")
    assert given["interruptions"] == 1 and 4000 <= given["working_seconds"] <= 6500


def test_the_steps_are_at_the_present_speed(tmp_path):
    job = LoggedJob(tmp_path).launch(0, 6000)
    faster = [("train/loss", 6000 + n, job.now + 900 + n / 2, 1) for n in range(10, 4001, 10)]
    write_events(tmp_path / "runs/job", faster)
    given = advice(job.saves(9000, 10000), "--save-time", "30s")
    assert given["steps"] == round(2 * given["seconds"])
    assert given["loss_now"] == pytest.approx(30 / 500 + 250 / given["working_seconds"])


def test_the_loss_now_of_a_job_that_saves_by_the_clock(tmp_path):
    job = LoggedJob(tmp_path).launch(0, 4000, {700: 900})
    given = advice(job.saves(1013, 2001, 3020, 3995), "--save-time", "30s")
    assert given["loss_now"] == pytest.approx(30 / 988 + 494 / 3990)


def test_a_last_save_is_not_the_present_interval(tmp_path):
    job = LoggedJob(tmp_path).launch(0, 4040, {700: 900})
    assert advice(job.saves(4000, 4043), "--save-time", "30s")["loss_now"] is None


@pytest.mark.parametrize(("top", "every"), [(None, 20), ({"a.ckpt": 0.5}, None)])
def test_the_interval_that_lightning_records(tmp_path, top, every):
    (state,) = lightning_runs.callback("a.ckpt", top).values()
    key = "ModelCheckpoint{'mode': 'min', 'every_n_train_steps': 20, 'every_n_epochs': 0}"
    lightning_runs.write(tmp_path, "a.ckpt", 120, callbacks={key: state})
    assert cli_json("drift", tmp_path)["runs"][0]["step_interval"] == every


def test_a_save_that_takes_longer_than_the_job_lasts():
    given = advice(RANK_02, "--save-time", "1d")
    assert given["seconds"] == pytest.approx(given["working_seconds"] / 3)
    assert "Check --save-time" in cli("drift", RANK_02, "--save-time", "1d").stdout


@pytest.mark.parametrize("given", ["0s", "30", "-5s", "soon", ""])
def test_a_save_time_needs_a_unit(given):
    assert "--save-time" in cli("drift", RANK_02, f"--save-time={given}", code=2).stderr
