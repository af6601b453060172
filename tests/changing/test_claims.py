"""Each way in which something outside a run keeps one of its saves, with no other to help."""

import shutil

import pytest

import ckptctl
from tests.changing.watching import in_trash, prune
from tests.formats.helpers import copy
from tests.jobs import Job, steps_on_disk
from tests.lineage.runs import START, run, state
from tests.support import cli


@pytest.fixture
def parent(tmp_path):
    return run(tmp_path / "lab/parent", [1, 2, 3, 4])


def child_listing(parent, name, *steps):
    child = run(parent.parent / name, [9])
    state(child, [*(f"../parent/ckpt-{step}" for step in steps), "ckpt-9"])
    return child


@pytest.mark.parametrize("given", ["folder", "both", "index"])
def test_every_save_that_another_run_lists_stays(parent, given):
    child = child_listing(parent, "child", 1, 2)
    if given == "index":
        cli("index", child)
    paths = {"folder": parent.parent, "both": [parent, child], "index": parent}[given]
    prune(paths)
    assert steps_on_disk(parent) == [1, 2, 4]


def test_a_run_that_cannot_be_read_hides_no_other_runs_claim(parent):
    child = child_listing(parent, "child", 1)
    (child / ".ckptctl/lineage").mkdir(parents=True)
    (child / ".ckptctl/lineage/bad.json").write_text("not a record")
    assert prune(parent.parent).failures
    assert steps_on_disk(parent) == [1, 4]


def test_the_save_that_a_run_started_from_stays_after_its_trainer_dropped_the_entry(parent):
    child = child_listing(parent, "child", 1, 2)
    cli("index", child)
    state(child, ["ckpt-9"])
    cli("index", child)
    prune(parent)
    assert steps_on_disk(parent) == [2, 4]


@pytest.mark.parametrize("known_to", ["parent", "children", "index"])
def test_each_declared_parent_step_stays_whoever_knows_of_it(parent, tmp_path, known_to):
    children = [run(parent.parent / f"child{step}", [9]) for step in (1, 2)]
    for step, child in enumerate(children, 1):
        cli("lineage", "link", child, f"{parent}@{step}")
    if known_to != "parent":
        shutil.rmtree(parent / ".ckptctl")
    index = {} if known_to == "index" else {"db": tmp_path / "empty.db"}
    prune(parent.parent if known_to == "children" else parent, **index)
    assert steps_on_disk(parent) == [1, 2, 4]


def test_a_parents_step_keeps_nothing_in_the_child(parent):
    child = run(parent.parent / "child", [1, 2])
    cli("lineage", "link", child, f"{parent}@1")
    prune(child)
    assert steps_on_disk(child) == [2]


def test_each_save_that_a_fine_tune_copied_stays(parent):
    run(parent.parent / "a", [0, 9], {0: "parent@3"}, START + 100)
    child = run(parent.parent / "b", [0, 9], {0: "parent@2"}, START + 100)
    cli("index", parent.parent)
    prune([parent, child])
    assert (steps_on_disk(parent), steps_on_disk(child)) == ([2, 3, 4], [9])


def test_a_fork_of_unknown_direction_stays_in_both_runs(tmp_path):
    same = {1: "a@1", 2: "a@2"}
    both = [run(tmp_path / name, [1, 2, 3, 4], same, None) for name in "ab"]
    cli("index", tmp_path)
    prune(tmp_path)
    assert [*map(steps_on_disk, both)] == [[2, 4], [2, 4]]


def test_a_run_with_a_parent_still_keeps_what_its_own_child_copied(parent):
    middle = run(parent.parent / "middle", [2, 5, 6], {2: "parent@2"}, START + 100)
    run(parent.parent / "last", [0, 9], {0: "middle@5"}, START + 200)
    cli("lineage", "link", middle, f"{parent}@2")
    cli("index", parent.parent)
    prune(middle)
    assert steps_on_disk(middle) == [5, 6]


def test_every_pin_holds_by_its_path_when_steps_are_read_differently(tmp_path):
    names = ["e1-10", "e2-20", "e3-30", "e4-40"]
    job = run(tmp_path / "job", [10, 20, 30, 40])
    for file in [*job.glob("ckpt-*")]:
        file.rename(job / file.name.replace("ckpt", f"e{file.name[5]}"))
    state(job, names)
    for step in 10, 20:
        ckptctl.pin(job, step)
    prune(job, step_pattern=r"e(\d+)-")
    assert sorted(file.stem for file in job.glob("*.index")) == ["e1-10", "e2-20", "e4-40"]


def test_a_pin_holds_for_a_save_of_its_step_that_came_later(tmp_path):
    job = run(tmp_path / "job", [1, 2])
    ckptctl.pin(job, 1)
    for file in [*job.glob("ckpt-1.*")]:
        file.rename(job / file.name.replace("ckpt-1", "ckpt-01"))
    state(job, ["ckpt-01", "ckpt-2"])
    prune(job)
    assert (job / "ckpt-01.index").exists()


def test_a_declared_parent_stays_in_the_trash(parent, tmp_path):
    cli("lineage", "link", run(parent.parent / "child", [9]), f"{parent}@1")
    aside = shutil.move(parent / ".ckptctl/lineage", tmp_path / "aside")
    prune(parent, trash=True, db=tmp_path / "empty.db")
    shutil.move(aside, parent / ".ckptctl/lineage")
    ckptctl.empty_trash(parent)
    assert "ckpt-1.index" in in_trash(parent)


def test_a_link_under_any_of_the_paths_keeps_its_target(tmp_path):
    job = copy("dcp-2rank", tmp_path / "runs")
    folders = [run(tmp_path / name / "job", [1]).parent for name in ("first", "second")]
    for folder, step in zip(folders, (10, 20), strict=True):
        (folder / "weights").symlink_to(job / f"step-{step}/__0_0.distcp")
    prune([*folders, job])
    assert sorted(path.name for path in job.glob("step-*")) == ["step-10", "step-20", "step-40"]


def test_a_link_keeps_its_target_in_a_run_that_is_named_through_a_link(tmp_path):
    job = copy("dcp-2rank", tmp_path)
    (job / "best").symlink_to("step-10")
    (tmp_path / "alias").symlink_to(job)
    prune(tmp_path / "alias")
    assert sorted(path.name for path in job.glob("step-*")) == ["step-10", "step-40"]


def test_a_linked_rank_directory_keeps_its_saves_and_a_link_to_one_keeps_none(tmp_path):
    job = Job(tmp_path / "job", ranks=1).train(1000).root
    rank = job / "iter_rank_00"
    real = shutil.move(rank, tmp_path / "elsewhere")
    rank.symlink_to(real)
    prune(job)
    assert steps_on_disk(job) == steps_on_disk(real, rank.name) == [500, 1000]
    rank.unlink()
    shutil.move(real, rank)
    (job / "current").symlink_to(rank)
    prune(job)
    assert steps_on_disk(job) == [1000]


def test_an_excluded_leftover_stays(parent):
    for name in "ckpt-5_temp", "ckpt-6_temp":
        (parent / name).mkdir()
    prune(parent, leftovers=True, exclude="ckpt-5_temp")
    assert [path.name for path in parent.glob("*_temp")] == ["ckpt-5_temp"]


def test_a_run_is_not_pruned_through_the_run_or_the_link_above_it(parent, tmp_path):
    nested, linked = run(parent / "finetune", [1, 2]), run(tmp_path / "elsewhere", [1, 2])
    (parent.parent / "linked").symlink_to(linked)
    prune(parent)
    assert steps_on_disk(nested) == [1, 2]
    prune(parent.parent)
    assert steps_on_disk(linked) == [1, 2]
