"""A job that was resumed into another directory has its last finite saves in the earlier one."""

import shutil

import pytest

from tests.diverged import runs as r
from tests.formats import helpers as h
from tests.formats import lightning_runs as L
from tests.support import cli, cli_json

ONE = ("--keep-last", 1, "--formats", "all")


def removed(top, run, *options):
    plans = cli_json("prune", top, *ONE, *options, code=None)["runs"]
    (plan,) = (plan for plan in plans if plan["path"] == str(run))
    return [one["step"] for one in plan["remove"]]


def nan_in(directory, first=0):
    def state(c):
        return "nan" if f"/{directory}/" in c.saves[0].path and c.step >= first else "finite"

    return r.sampled(state)


def launches(top, *later, name="version_1", **options):
    L.series(earlier := top / "version_0/checkpoints", 2, 4, 6, 8, 10)
    L.series(top / name / "checkpoints", *later, **options)
    return earlier


def test_the_trainer_is_followed_by_its_history_with_no_index(tmp_path):
    earlier = r.copy("hf-nan", tmp_path)
    (later := tmp_path / "again").mkdir()
    for save in [*earlier.glob("checkpoint-[4-8]0")]:
        save.rename(later / save.name)
    said = cli("prune", tmp_path, *ONE, *r.NOW, code=None).output
    assert r.present(earlier) == [10, 20, 30]
    assert f"before the NaN at step 40 in {later}" in said
    assert "resumed from another directory" in cli("latest", later, code=4).stderr
    assert removed(tmp_path, earlier, "--exclude", later) == []

    for state in later.glob("*/trainer_state.json"):  # another job, of which the early saves went
        h.rewrite(state, state.read_bytes().replace(b'"loss": ', b'"loss": 1'))
    assert removed(tmp_path, earlier) == [10]


@pytest.mark.parametrize(
    ("later", "first_nan", "goes"),
    [
        ((12, 14), 12, [2, 4]),
        ((12, 14, 16), 16, [2, 4]),
        ((12, 14, 16, 18), 18, [2, 4, 6, 8]),  # it has three of its own
        ((12, 14), 99, [2, 4, 6, 8]),
        ((8, 10, 12), 8, [8]),  # resumed from step 6
        ((6, 8), 6, [2, 4, 6, 8]),  # the earlier launch is past that
    ],
)
def test_a_later_launch_of_lightning(later, first_nan, goes, tmp_path):
    earlier = launches(tmp_path, *later)
    with nan_in("version_1", first_nan):
        assert removed(tmp_path, earlier) == goes


def test_an_excluded_launch_holds_them_too(tmp_path):
    earlier = launches(tmp_path, 12)
    with nan_in("version_1"):
        assert removed(tmp_path, earlier, "--exclude", "version_1") == [2, 4]


@pytest.mark.parametrize("other", [{"size": 2}, {"name": "other/version_1"}])
def test_another_model_or_experiment_keeps_nothing(other, tmp_path):
    earlier = launches(tmp_path, 12, 14, **other)
    with nan_in("version_1"):
        assert removed(tmp_path, earlier) == [2, 4, 6, 8]


def test_a_launch_that_began_afresh_is_not_read_for_it(tmp_path):
    launches(tmp_path, 2, 4, 6)
    with nan_in("none") as seen:
        cli("prune", tmp_path, *ONE)
    assert sorted(seen) == [6, 10]


def test_a_declared_child_holds_them_through_its_repair_and_in_the_trash(tmp_path):
    earlier, later = r.made(tmp_path / "a", "fffff"), r.made(tmp_path / "b", "fN", [60, 70])
    assert removed(tmp_path, earlier) == [10, 20, 30, 40]
    cli("lineage", "link", later, f"{earlier}@50")
    cli("repair", later, "--to", 60, *r.NOW)
    cli("prune", tmp_path, *ONE, "--include-abandoned", *r.NOW)
    assert removed(tmp_path, earlier, "--exclude", later) == []
    assert (r.present(earlier), r.present(later)) == ([30, 40, 50], [60])

    cli("prune", earlier, *ONE, "--trash", *r.NOW)
    assert "one of the last finite saves" in cli("empty-trash", tmp_path, "--all-runs").stderr
    shutil.rmtree(later)
    assert "one of the last finite saves" not in cli("empty-trash", tmp_path, "--all-runs").stderr
