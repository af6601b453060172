"""The lock, the record and the files: what comes first, and what a failure leaves."""

import itertools
import shutil

import pytest

import ckptctl
from ckptctl.errors import StorageError, Unfinished
from ckptctl.records import lock
from ckptctl.storage import DiskFull, Missing
from ckptctl.storage.local import LocalStorage
from tests.changing.watching import (
    in_trash,
    prune,
    records,
    refusing,
    repair,
    stages,
    undo,
    watching,
)
from tests.formats.helpers import copy
from tests.jobs import SHARD, codes, steps_on_disk, write_series
from tests.support import tree

CHANGES = {
    "prune": prune,
    "trash": lambda run, **options: prune(run, trash=True, **options),
    "repair": lambda run, **options: repair(run, 2, **options),
    "undo": undo,
    "empty": lambda run, apply=True: ckptctl.empty_trash(run, dry_run=not apply),
}


@pytest.fixture
def run(tmp_path):
    return write_series(tmp_path / "run", [1, 2, 3])


def prepared(name, run):
    if name in ("undo", "empty"):
        prune(run, trash=True)
    return CHANGES[name]


def steps(seen):
    """Each record's stage and each other action, with repeats dropped."""
    names = (what if action == "record" else action for action, what in seen)
    return " ".join(name for name, _ in itertools.groupby(names))


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("prune", "started delete replace finished"),
        ("trash", "started move started replace finished"),
        ("repair", "started replace finished"),
        ("undo", "undoing move replace undone"),
        ("empty", "emptied delete"),
    ],
)
def test_a_change_is_on_record_before_it_touches_a_file(name, order, run):
    change = prepared(name, run)
    with watching() as seen:
        change(run)
    assert steps(event for event in seen if event[0] != "confirm") == order


@pytest.mark.parametrize("name", CHANGES)
def test_nothing_changes_if_the_record_cannot_be_written(name, run):
    change = prepared(name, run)
    before = tree(run), in_trash(run)
    with refusing("record"), pytest.raises(StorageError):
        change(run)
    assert (tree(run), in_trash(run)) == before


@pytest.mark.parametrize("name", CHANGES)
def test_a_held_lock_stops_a_change_and_not_its_preview(name, run, monkeypatch):
    monkeypatch.setattr(lock, "_TRIES", 1)
    change = prepared(name, run)
    before = tree(run), in_trash(run), records(run)
    with lock.Lock(LocalStorage(), str(run)):
        with pytest.raises(StorageError, match="locked"):
            change(run)
        change(run, apply=False)
    assert (tree(run), in_trash(run), records(run)) == before


@pytest.mark.parametrize("name", ["prune", "repair", "undo"])
def test_the_lock_is_confirmed_before_each_step(name, run):
    change = prepared(name, run)
    with watching() as seen:
        change(run)
    assert len(seen) > 4
    for (earlier, _), (action, _) in itertools.pairwise([("", ""), *seen]):
        assert "confirm" in (earlier, action)


def test_a_repair_confirms_the_lock_before_each_move_and_takes_the_marker_first(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    (run / "step-40/zzz.txt").write_text("mine")
    with watching() as seen:
        repair(run, 30)
    moved = [what for action, what in seen if action == "move"]
    assert moved[:2] == [".metadata", "zzz.txt"]
    assert steps(seen) == f"confirm started {'confirm move ' * len(moved)}confirm finished"
    with watching() as seen:
        undo(run)
    assert [what for action, what in seen if action == "move"][-1] == ".metadata"


def test_markers_leave_first_come_back_last_and_are_emptied_first(tmp_path):
    run = copy("dcp-2rank", tmp_path)

    def markers(change):
        with watching() as seen:
            change(run)
        return [what == ".metadata" for action, what in seen if action in ("move", "delete")]

    def trash(run):
        prune(run, 3, trash=True)

    assert markers(trash) == [True, False, False]
    assert markers(undo) == [False, False, True]
    prune(run, 2, trash=True)
    assert markers(ckptctl.empty_trash) == [True, True, False, False, False, False]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_planned_from_what_is_there_once_the_lock_is_held(name, run, monkeypatch):
    change, enter = prepared(name, run), lock.Lock.__enter__

    def late(self):
        (run / ".ckptctl/pins").mkdir(parents=True)
        (run / ".ckptctl/pins/1.json").write_text("not a record")
        return enter(self)

    monkeypatch.setattr(lock.Lock, "__enter__", late)
    before = tree(run), in_trash(run)
    with pytest.raises(StorageError, match="Nothing was changed"):
        change(run)
    assert (tree(run), in_trash(run)) == before


def test_on_a_full_disk_the_oldest_go_until_the_record_fits(tmp_path):
    run = write_series(tmp_path, [1, 2, 3, 4])

    def full(action, what):
        if action == "record" and (run / "ckpt-2.index").exists():
            raise DiskFull("No space.")

    with watching(full) as seen:
        prune(run)
    order = [what for action, what in seen if action == "record" or what.endswith(".index")]
    assert order == ["ckpt-1.index", "ckpt-2.index", "started", "ckpt-3.index", "finished"]
    assert (steps_on_disk(run), codes(run)) == ([4], [])


def test_a_disk_that_stays_full_loses_only_what_was_planned(run):
    with refusing("record", error=DiskFull), pytest.raises(Unfinished):
        prune(run)
    assert steps_on_disk(run) == [3]


def test_on_a_full_disk_nothing_moves_to_the_trash_without_a_record(run):
    with refusing("record", error=DiskFull), pytest.raises(DiskFull):
        prune(run, trash=True)
    assert steps_on_disk(run) == [1, 2, 3]


def test_on_a_full_disk_the_trash_is_emptied_and_then_recorded(run):
    prune(run, trash=True)

    def full(action, what):
        if action == "record" and in_trash(run):
            raise DiskFull("No space.")

    with watching(full):
        ckptctl.empty_trash(run)
    assert (in_trash(run), stages(run)) == ([], [("trash", "emptied")])


def test_a_file_that_stays_in_the_trash_is_reported(run):
    prune(run, trash=True)
    with refusing("delete", "ckpt-1.index"), pytest.raises(Unfinished, match="ckpt-1"):
        ckptctl.empty_trash(run)
    with refusing("delete", "ckpt-1.index"), pytest.raises(Unfinished, match="ckpt-1"):
        ckptctl.empty_trash(run)
    ckptctl.empty_trash(run)
    assert not (run / ".ckptctl/trash").exists()


def test_a_prune_that_could_remove_nothing_leaves_no_record(run):
    before = tree(run)
    with refusing("delete"), pytest.raises(StorageError):
        prune(run)
    assert (tree(run), records(run)) == (before, [])


def test_a_second_failure_does_not_drop_the_record_of_the_first(run):
    with refusing("move", SHARD), pytest.raises(Unfinished):
        prune(run, trash=True)
    with refusing("move"), pytest.raises(Unfinished):
        prune(run, trash=True)
    assert stages(run) == [("trash", "started")]
    undo(run)
    assert steps_on_disk(run) == [1, 2, 3]


@pytest.mark.parametrize("stuck", [".index", SHARD])
def test_a_save_that_could_not_be_removed_stays_listed_and_the_others_go(run, stuck):
    with refusing("delete", f"ckpt-2{stuck}"), pytest.raises(Unfinished):
        prune(run)
    listed = (run / "checkpoint").read_text()
    assert ("ckpt-1" in listed, "ckpt-2" in listed) == (False, True)
    assert stages(run) == [("prune", "started")]
    prune(run)
    assert stages(run) == [("prune", "finished")]


def test_a_file_counts_as_moved_only_if_it_is_gone(run):
    with refusing("move", "ckpt-2.index", Missing), pytest.raises(Unfinished):
        prune(run, trash=True)
    assert (run / f"ckpt-2{SHARD}").exists()

    def rotated(action, what):
        if action == "move" and what.endswith(".index"):
            (run / "ckpt-2.index").unlink()

    with watching(rotated):
        prune(run, trash=True)
    assert stages(run) == [("trash", "finished")]


def test_an_interrupted_prune_is_closed_by_the_next_even_with_nothing_left_to_do(run):
    with refusing("record", "finished"), pytest.raises(Unfinished):
        prune(run)
    prune(run, trash=True)
    assert [stage for _, stage in stages(run)] == ["finished", "finished"]


def test_a_prune_with_nothing_to_do_writes_nothing(run):
    prune(run, 2)
    with watching() as seen:
        prune(run, 2)
    assert steps(seen) == "confirm"


def test_a_finished_record_holds_what_went_and_when_it_was_saved(tmp_path):
    run = write_series(tmp_path, [1, 2, 3, 4])
    with refusing("delete", "ckpt-2.index"), pytest.raises(Unfinished):
        prune(run)
    ckptctl.pin(run, 2)
    prune(run)
    (record,) = records(run)
    assert [entry[0] for entry in record["saves"]] == ["ckpt-1", "ckpt-3"]
    assert sorted({moment[1] for moment in record["moments"]}) == [1, 3]


def test_emptying_after_an_interrupted_move_leaves_an_unfinished_plain_prune(run):
    with refusing("move", SHARD), pytest.raises(Unfinished):
        prune(run, trash=True)
    ckptctl.empty_trash(run)
    assert (stages(run), in_trash(run)) == ([("prune", "started")], [])
    prune(run)
    assert sorted(tree(run)) == ["checkpoint", f"ckpt-3{SHARD}", "ckpt-3.index"]


@pytest.mark.parametrize("name", ["prune", "trash", "repair", "empty"])
def test_an_unfinished_undo_stops_every_other_change(name, run):
    prune(run, 2, trash=True)
    with refusing("move"), pytest.raises(Unfinished):
        undo(run)
    before = tree(run), in_trash(run)
    with pytest.raises(StorageError, match="undo"):
        CHANGES[name](run)
    assert (tree(run), in_trash(run)) == before


def test_a_repair_that_stopped_before_its_last_record_is_closed_by_the_next(run):
    before = tree(run)
    with refusing("record", "finished"), pytest.raises(Unfinished):
        repair(run, 2)
    repair(run, 2)
    repair(run, 2)
    assert stages(run) == [("repair", "finished")]
    undo(run)
    assert tree(run) == before


def test_one_undo_takes_back_both_halves_of_an_interrupted_repair(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    (run / "step-30/empty").mkdir()
    (run / "step-30/notes.txt").write_text("mine")
    with refusing("move", "step-40/.metadata"), pytest.raises(Unfinished):
        repair(run, 20)
    repair(run, 20)
    emptied = shutil.copytree(run, tmp_path / "emptied")
    ckptctl.empty_trash(emptied)
    assert in_trash(emptied) == ["notes.txt"]
    undo(run)
    assert (run / "step-30/empty").is_dir() and (run / "step-40/.metadata").exists()


def test_one_undo_restores_a_state_file_that_an_interrupted_prune_rewrote_twice(run):
    before = tree(run)
    with refusing("move", "ckpt-2.index"), pytest.raises(Unfinished):
        prune(run, trash=True)
    prune(run, trash=True)
    undo(run)
    assert tree(run) == before


def test_a_marker_still_comes_back_last_after_a_move_in_two_halves(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    with refusing("move", ".distcp"), pytest.raises(Unfinished):
        prune(run, 3, trash=True)
    prune(run, 3, trash=True)
    with watching() as seen:
        undo(run)
    assert [what for action, what in seen if action == "move"][2:] == [".metadata"]


def test_what_the_trainers_rotation_left_of_a_step_goes_on_record(tmp_path):
    run = copy("verl-ppo", tmp_path)
    shutil.rmtree(run / "global_step_30/actor")
    shutil.rmtree(run / "global_step_30/critic")
    prune(run, 9, leftovers=True)
    assert [entry[0] for entry in records(run)[0]["saves"]] == ["global_step_30"]


def test_a_held_lock_and_an_unfinished_undo_stop_a_pin(run, monkeypatch):
    monkeypatch.setattr(lock, "_TRIES", 1)
    with lock.Lock(LocalStorage(), str(run)), pytest.raises(StorageError, match="locked"):
        ckptctl.pin(run, 2)
    prune(run, 2, trash=True)
    with refusing("move"), pytest.raises(Unfinished):
        undo(run)
    with pytest.raises(StorageError, match="undo"):
        ckptctl.pin(run, 2)
