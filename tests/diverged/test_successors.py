"""A job that was resumed into another directory has its last finite saves in the earlier one."""

import shutil
from unittest import mock

import pytest

from ckptctl.formats.huggingface import trails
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
    later = moved(earlier, tmp_path / "again", "[4-8]0")
    said = cli("prune", tmp_path, *ONE, *r.NOW, code=None).output
    assert r.present(earlier) == [10, 20, 30]
    assert f"before the NaN at step 40 in {later}" in said
    assert "resumed from another directory" in cli("latest", later, code=4).stderr
    assert removed(tmp_path, earlier, "--exclude", later) == []

    for state in later.glob("*/trainer_state.json"):  # another job, of which the early saves went
        h.rewrite(state, state.read_bytes().replace(b'"loss": ', b'"loss": 1'))
    assert removed(tmp_path, earlier) == [10]


def moved(earlier, later, pattern):
    later.mkdir()
    for save in [*earlier.glob(f"checkpoint-{pattern}")]:
        save.rename(later / save.name)
    return later


def test_a_job_that_began_with_a_copy_of_the_save(tmp_path):
    earlier = r.copy("hf-nan", tmp_path)
    later = moved(earlier, tmp_path / "again", "[4-8]0")
    shutil.copytree(earlier / "checkpoint-30", later / "checkpoint-30")
    assert removed(tmp_path, earlier) == []

    cli("prune", earlier, *ONE, "--trash", *r.NOW)
    shutil.rmtree(earlier / "checkpoint-20")  # which stayed as the Trainer's best
    assert "one of the last finite saves" in cli("empty-trash", tmp_path, "--all-runs").stderr


def test_a_job_that_went_through_three_directories(tmp_path):
    earlier = r.copy("hf-nan", tmp_path)
    moved(earlier, tmp_path / "second", "30")
    moved(earlier, tmp_path / "third", "[4-8]0")
    assert removed(tmp_path, earlier) == []


def test_a_history_is_read_once_however_many_runs_it_may_follow(tmp_path):
    def reads(count):
        for n in range(count):
            earlier = r.copy("hf-nan", tmp_path / f"{count}/{n}")
            moved(earlier, earlier.parent / "again", "[4-8]0")
        with mock.patch.object(trails, "read", wraps=trails.read) as read:
            cli("prune", tmp_path / str(count), *ONE, code=None)
        return read.call_count

    assert reads(2) == 2 * reads(1)


def test_a_damaged_save_is_not_one_of_the_childs_three(tmp_path):
    earlier = r.made(tmp_path / "a", "fffff")
    later = r.made(tmp_path / "b", "fffN", [60, 70, 80, 90])
    cli("lineage", "link", later, f"{earlier}@50")
    assert removed(tmp_path, earlier) == [10, 20, 30, 40]
    h.rewrite(later / "ckpt-60.index", b"x" * 100)
    assert removed(tmp_path, earlier) == [10, 20]


def test_a_declared_child_with_one_rank_of_many_in_nan(tmp_path):
    earlier = r.made(tmp_path / "a", "fffff")
    (later := tmp_path / "b").mkdir()
    for rank in range(6):
        r.made(later / f"rank_{rank}", "fN" if rank == 1 else "ff", [60, 70])
    cli("lineage", "link", later, f"{earlier}@50")
    assert removed(tmp_path, earlier) == [10, 20]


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
