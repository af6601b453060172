"""Which event files are a run's. Another run's must never score it."""

from contextlib import suppress

import pytest

import ckptctl
from tests.metrics.logs import WEIGHTS, as_copied, log, save, values
from tests.support import cli

OURS, THEIRS = [0.9, 0.2, 0.5], [0.1, 0.8, 0.7]
SCORED = dict(enumerate(OURS, 1))


def lay_out(top, run, ours, other_run=None, theirs=None):
    for saves, logs, losses in ((run, ours, OURS), (other_run, theirs, THEIRS)):
        if saves:
            save(top / saves, [1, 2, 3])
        if logs:
            log(top / logs, losses)
    return as_copied(top) / run


@pytest.mark.parametrize(
    "layout",
    [
        ("a", "a"),
        ("a", "a/logs/fit/20240101-1200"),
        ("a", "logs"),
        ("a/checkpoints", "a"),
        ("a/checkpoints", "a/tb/20240101"),
        ("a/checkpoints", "a/logs", "b/checkpoints", "b/logs"),
        ("a", "logs/a", "b", "logs/b"),
        ("a", "a/logs", "a/best", None),
        ("checkpoints", "logs", "best_models", None),
        ("checkpoints", "logs", "out/b/checkpoints", "out/b/logs"),
        ("a", "a_logs", "b", "b_logs"),
        ("a/checkpoints", "a/logs", None, "runs/a"),
        ("checkpoints/a", "runs/a", "checkpoints/b", "runs/b"),
        ("a/checkpoints", "logs/a", "b/checkpoints", "logs/b"),
        ("checkpoints/p/a", "tensorboard_log/p/a", "checkpoints/p/b", "tensorboard_log/p/b"),
        ("a", "a/logs", "a/tuned", "a/tuned/logs"),
        (
            "checkpoints",
            "lightning_logs/version_1",
            "lightning_logs/version_0/checkpoints",
            "lightning_logs/version_0",
        ),
    ],
)
def test_logs_that_are_the_runs(layout, tmp_path):
    assert values(lay_out(tmp_path, *layout)) == SCORED


@pytest.mark.parametrize(
    "layout",
    [
        ("a", None, "b", "b"),
        ("a", None, None, "b"),
        ("a", None, "b", "logs"),
        ("a", None, "b", "logs/b"),
        ("a", None, None, "logs/b"),
        ("a", None, None, "b_logs"),
        ("checkpoints", None, "b", "logs/b"),
        ("a", None, "train", "train"),
        ("a", None, "runs/a", "runs/a"),
        ("base/seed0", None, "new/seed0", "logs/seed0"),
        ("checkpoints", None, "out/b/checkpoints", "logs"),
        ("checkpoints", None, None, "b"),
        ("a/checkpoints", None, "a", "a/logs"),
        ("version_1/checkpoints", None, "version_0/checkpoints", "version_0"),
        ("a", None, "a/tuned", "a/tuned/logs"),
        ("a", None, "a/tuned/checkpoints", "a/tuned/logs"),
        ("a", None, "a/tuned", "a/logs/tuned"),
        ("a", None, "a/tuned", "a/logs"),
    ],
)
def test_logs_that_may_be_another_runs(layout, tmp_path):
    run = lay_out(tmp_path, *layout)
    with suppress(ckptctl.InputError):
        [ours] = [one for one in ckptctl.ls(run, by="val_loss").runs if one.path == str(run)]
        assert [row.metric for row in ours.checkpoints] == [None] * 3


def test_a_sibling_whose_saves_are_not_read_still_has_a_claim(tmp_path):
    run = lay_out(tmp_path, "checkpoints", "logs")
    (tmp_path / "checkpoints_v2").mkdir()
    said = cli("ls", run, "--by", "val_loss", code=2).stderr
    assert f"{tmp_path}/logs may be another run's" in said and "--metrics" in said


@pytest.mark.parametrize("file", [False, True])
def test_the_user_names_the_logs(file, tmp_path):
    run = lay_out(tmp_path, "a", "elsewhere", "b", "a/logs")
    path = next((tmp_path / "elsewhere").iterdir()) if file else "{run}/../elsewhere"
    assert values(run, "val_loss", "--metrics", path) == SCORED
    assert (
        "holds no event" in cli("ls", run, "--by", "x", "--metrics", tmp_path / "b", code=2).stderr
    )


def test_real_times_tell_a_runs_logs_from_those_of_one_nested_in_it(tmp_path):
    log(save(tmp_path, [1, 2, 3]) / "logs/first", OURS)
    save(tmp_path / "tuned", [1, 2, 3])
    log(tmp_path / "logs/tuned", THEIRS)
    assert values(tmp_path) == SCORED


def test_a_best_model_beside_the_saves_is_no_other_run(tmp_path):
    (tmp_path / "best_model.pt").write_bytes(WEIGHTS)
    assert values(lay_out(tmp_path, "checkpoints", "logs")) == SCORED


def test_a_link_to_shared_logs_is_not_followed(tmp_path):
    run = lay_out(tmp_path, "a", None, None, "elsewhere")
    (run / "logs").symlink_to(tmp_path / "elsewhere")
    cli("ls", run, "--by", "val_loss", code=2)
