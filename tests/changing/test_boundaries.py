"""Pins and links hold wherever the run's boundary is later drawn."""

import shutil

import pytest

import ckptctl
from tests.formats import helpers as h
from tests.jobs import Job, steps_on_disk, write_series
from tests.support import cli, cli_json

STEPS = [500, 1000, 1500]
PATTERN = ("--rank-pattern", r"gpu(\d+)")
DIRECTORY_FORMATS = ["dcp-2rank", "hf-2rank", "verl-ppo"]


def prune(path, *args, code=0):
    return cli("prune", path, "--keep-last", 1, "--stopped", "--apply", *args, code=code)


@pytest.fixture(params=["pin", "link"])
def hold(request, tmp_path):
    """Protect a step. Only the run's own record of it is left."""

    def pin(run, step, *args):
        cli("pin", run, step, *args)

    def link(run, step, *args):
        (tmp_path / "child").mkdir()
        cli("lineage", "link", tmp_path / "child", f"{run}@{step}", "--db", tmp_path / "db", *args)

    return pin if request.param == "pin" else link


def test_a_second_rank_appears(hold, tmp_path):
    run = tmp_path / "run"
    hold(write_series(run / "task_0", STEPS), 500)
    write_series(run / "task_1", STEPS)
    prune(run)
    assert steps_on_disk(run / "task_0") == steps_on_disk(run / "task_1") == [500, 1500]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("through_link", [False, True])
def test_the_rank_pattern_is_left_out(hold, shared, through_link, tmp_path):
    run = tmp_path / "run"
    for directory in [run / "gpu0", run / "gpu1", *([run] if shared else [])]:
        write_series(directory, STEPS)
    hold(run, 500, *PATTERN)
    (tmp_path / "alias").symlink_to(run / "gpu1")
    prune(tmp_path / "alias" if through_link else run / "gpu1")
    assert steps_on_disk(run / "gpu1") == [500, 1500]


def test_the_rank_pattern_is_added(hold, tmp_path):
    run = tmp_path / "run"
    write_series(run / "gpu0", STEPS)
    hold(write_series(run / "gpu1", STEPS), 500)
    prune(run, *PATTERN)
    assert steps_on_disk(run / "gpu0") == [500, 1500]


def test_a_link_that_only_the_child_recorded(tmp_path):
    top, child = tmp_path / "runs", tmp_path / "runs/child"
    parent = write_series(top / "parent/task_0", STEPS)
    write_series(child / "task_0", [2000])
    cli("lineage", "link", child / "task_0", f"{parent}@500", "--db", tmp_path / "db")
    shutil.rmtree(parent / ".ckptctl")
    write_series(top / "parent/task_1", STEPS)
    write_series(child / "task_1", [2000])
    prune(top)
    assert steps_on_disk(parent) == [500, 1500]


def test_a_link_that_only_the_child_recorded_above_its_ranks(tmp_path):
    parent = write_series(tmp_path / "parent", STEPS)
    for rank in range(2):
        write_series(tmp_path / f"child/gpu{rank}", [2000])
    cli("lineage", "link", tmp_path / "child", f"{parent}@500", "--db", tmp_path / "db", *PATTERN)
    shutil.rmtree(parent / ".ckptctl")
    prune(tmp_path)
    assert steps_on_disk(parent) == [500, 1500]


@pytest.mark.parametrize("name", DIRECTORY_FORMATS)
def test_the_saves_move_into_a_subdirectory(hold, name, tmp_path):
    run = h.copy(name, tmp_path)
    older = h.saves(run)[-2]
    hold(run, h.step_of(older))
    visible = [path for path in run.iterdir() if path.name[0] != "."]
    (run / "old").mkdir()
    for path in visible:
        path.rename(run / "old" / path.name)
    prune(run)
    assert h.needed(run / "old" / older.name)


@pytest.mark.parametrize("name", DIRECTORY_FORMATS)
def test_a_lone_save_moves_into_a_run(name, tmp_path):
    run = h.copy(name, tmp_path)
    older = h.saves(run)[-2]
    lone = older.rename(tmp_path / f"kept-step-{h.step_of(older)}")
    cli("pin", lone, h.step_of(older))
    before = h.needed(lone.rename(older))
    prune(run)
    assert h.needed(older) == before


def test_a_nested_run_is_not_held_by_its_hosts_pin(tmp_path):
    cli("pin", write_series(tmp_path, STEPS), 500)
    prune(write_series(tmp_path / "finetune", STEPS))
    assert steps_on_disk(tmp_path / "finetune") == [1500]


@pytest.mark.parametrize("where", ["gpu0", "."])
def test_a_record_nearby_that_cannot_be_read_stops_a_prune(where, tmp_path):
    for rank in range(2):
        write_series(tmp_path / f"gpu{rank}", STEPS)
    (tmp_path / where / ".ckptctl/pins").mkdir(parents=True)
    (tmp_path / where / ".ckptctl/pins/500.json").write_text("{")
    args = (tmp_path, *PATTERN) if where == "gpu0" else (tmp_path / "gpu0",)
    assert "500.json" in prune(*args, code=5).stderr


@pytest.mark.parametrize("named", [".", "iter_rank_00"])
def test_a_pin_below_is_shown_and_can_be_removed(named, tmp_path):
    cli("pin", write_series(tmp_path / "iter_rank_00", STEPS, name="iter_rank_00"), 500)
    Job(tmp_path, 2).train(1500)
    assert cli_json("ls", tmp_path)["runs"][0]["checkpoints"][0]["pinned"]
    assert ckptctl.unpin(tmp_path / named, 500)
    prune(tmp_path)
    assert steps_on_disk(tmp_path) == [1500]


def test_a_pin_above_is_removed_only_where_it_is(tmp_path):
    for rank in range(2):
        write_series(tmp_path / f"gpu{rank}", STEPS)
    cli("pin", tmp_path, 500, *PATTERN)
    assert f"ckptctl unpin {tmp_path} 500" in cli("unpin", tmp_path / "gpu0", 500).stderr
    assert f"pinned in {tmp_path}" in cli("prune", tmp_path / "gpu0", "--keep-last", 1).stdout
    assert ckptctl.unpin(tmp_path, 500)
    prune(tmp_path)
    assert steps_on_disk(tmp_path / "gpu0") == [1500]


@pytest.mark.parametrize("named", [".", "task_0"])
def test_a_link_below_can_be_removed(named, tmp_path):
    run, child = tmp_path / "run", write_series(tmp_path / "child", [2000])
    cli("lineage", "link", child, f"{write_series(run / 'task_0', STEPS)}@500")
    write_series(run / "task_1", STEPS)
    assert ckptctl.lineage.unlink(child, run / named).steps == (500,)
    prune(run, "--db", tmp_path / "db")
    assert steps_on_disk(run / "task_0") == [1500]
