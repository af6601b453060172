"""`drift --save-time`"""

from datetime import timedelta

import pytest

import ckptctl
from tests.jobs import Job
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


def test_a_save_that_takes_longer_than_the_job_lasts():
    given = advice(RANK_02, "--save-time", "1d")
    assert given["seconds"] == pytest.approx(given["working_seconds"] / 3)
    assert "Check --save-time" in cli("drift", RANK_02, "--save-time", "1d").stdout


@pytest.mark.parametrize("given", ["0s", "30", "-5s", "soon", ""])
def test_a_save_time_needs_a_unit(given):
    assert "--save-time" in cli("drift", RANK_02, f"--save-time={given}", code=2).stderr
