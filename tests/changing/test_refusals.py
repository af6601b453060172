"""When prune, repair, undo and empty-trash hold back."""

import shutil
import time

import pytest

import ckptctl
from ckptctl.errors import InputError, NoUsableCheckpoint, StorageError, Unfinished
from tests.changing.watching import in_trash, prune, records, refusing, repair, stages, undo
from tests.formats.helpers import copy, cut, date
from tests.jobs import SHARD, START, Job, steps_on_disk, write_bundle, write_series, write_state
from tests.support import cli, tree


@pytest.fixture
def run(tmp_path):
    return write_series(tmp_path / "run", [1, 2, 3])


@pytest.fixture
def live(tmp_path):
    return Job(tmp_path / "live", ranks=0, start=time.time() - 1500).train(1500).root


def rot(run, *steps):
    """Damage that only verify sees."""
    for step in steps:
        shard = run / f"ckpt-{step}{SHARD}"
        shard.write_bytes(bytes(shard.stat().st_size))


def test_a_live_job_stops_a_repair_and_its_undo_but_not_their_previews(live):
    before = tree(live)
    with pytest.raises(StorageError, match="--stopped"):
        repair(live, 1000, stopped=False)
    assert repair(live, 1000, stopped=False, apply=False).live
    repair(live, stopped=False)  # it has nothing to change
    assert (tree(live), records(live)) == (before, [])
    repair(live, 1000)
    repaired = tree(live)
    with pytest.raises(StorageError, match="--stopped"):
        undo(live, stopped=False)
    assert undo(live, stopped=False, apply=False).rewrite
    assert tree(live) == repaired


def test_one_recent_save_may_be_a_live_job(tmp_path):
    write_series(tmp_path, [1], [time.time()])
    write_state(tmp_path, ["ckpt-1", "ckpt-2"], [time.time() - 1, time.time()])
    with pytest.raises(StorageError, match="--stopped"):
        repair(tmp_path, stopped=False)


def test_a_live_jobs_state_file_is_left_alone_by_prune_and_by_undo(live):
    state = live / "checkpoint"
    listed = state.read_bytes()
    for _ in range(2):  # the second has only entries to drop
        prune(live, 2, stopped=False)
        assert state.read_bytes() == listed
    prune(live, 2)
    assert b"ckpt-500" not in state.read_bytes()
    prune(live, trash=True)
    listed = state.read_bytes()
    assert undo(live, stopped=False).notes
    assert (state.read_bytes(), steps_on_disk(live)) == (listed, [1000, 1500])


def test_a_state_file_that_is_a_link_is_left_alone(run, tmp_path):
    real = shutil.move(run / "checkpoint", tmp_path / "state")
    (run / "checkpoint").symlink_to(real)
    listed = real.read_bytes()
    prune(run)
    assert (run / "checkpoint").is_symlink() and real.read_bytes() == listed


def test_an_entry_stays_listed_if_its_loss_was_not_a_prune(run):
    for file in run.glob("ckpt-2.*"):
        file.unlink()
    ckptctl.prune(run, ckptctl.Policy(keep_step=[1, 2]), apply=True, stopped=True)
    assert "ckpt-2" in (run / "checkpoint").read_text()


def test_undo_does_not_overwrite_a_state_file_written_since_a_repair(run):
    repair(run, 2)
    write_bundle(run / "ckpt-4", START + 4)
    write_state(run, ["ckpt-2", "ckpt-4"])
    before = tree(run)
    with pytest.raises(StorageError, match="written since"):
        undo(run)
    assert (tree(run), stages(run)) == (before, [("repair", "finished")])


def test_undo_brings_saves_back_unlisted_beside_a_state_file_written_since(run):
    prune(run, trash=True)
    write_bundle(run / "ckpt-4", START + 4)
    write_state(run, ["ckpt-3", "ckpt-4"])
    listed = (run / "checkpoint").read_bytes()
    assert undo(run).notes
    assert ((run / "checkpoint").read_bytes(), steps_on_disk(run)) == (listed, [1, 2, 3, 4])


def test_undo_keeps_what_the_trainer_listed_between_the_halves_of_a_prune(run):
    with refusing("move", "ckpt-2.index"), pytest.raises(Unfinished):
        prune(run, trash=True)
    write_bundle(run / "ckpt-4", START + 4)
    write_state(run, ["ckpt-2", "ckpt-3", "ckpt-4"])
    listed = (run / "checkpoint").read_bytes()
    prune(run, trash=True)
    undo(run)
    assert (run / "checkpoint").read_bytes() == listed


def test_undo_takes_back_the_newest_change_first_and_passes_over_a_plain_prune(tmp_path):
    run = write_series(tmp_path, [1, 2, 3, 4, 5])
    prune(run, 4, trash=True)
    prune(run, 3, trash=True)
    prune(run, 2)
    for expected in [2, 4, 5], [1, 2, 4, 5]:
        undo(run)
        assert steps_on_disk(run) == expected
    with pytest.raises(InputError, match="no repair"):
        undo(run)


def test_undo_does_not_list_saves_that_were_emptied(run):
    prune(run, trash=True)
    ckptctl.empty_trash(run)
    with pytest.raises(InputError, match="emptied"):
        undo(run)


def test_a_repair_that_moved_nothing_can_be_undone_after_empty_trash(run):
    before = tree(run)
    repair(run, 2)
    ckptctl.empty_trash(run)
    undo(run)
    assert tree(run) == before


def test_undo_does_not_bring_back_a_repair_whose_saves_were_pruned_since(run):
    repair(run, 2)
    prune(run, 2, include_abandoned=True)
    with pytest.raises(StorageError, match="pruned since"):
        undo(run)


def test_undo_mixes_nothing_into_a_save_that_is_being_written_again(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    prune(run, trash=True)
    (run / "step-10").mkdir()
    (run / "step-10/__9_0.distcp").write_bytes(b"new")
    before = tree(run)
    with pytest.raises(StorageError, match="saved again"):
        undo(run)
    assert (tree(run), stages(run)) == (before, [("trash", "finished")])


def test_an_interrupted_undo_finishes_though_what_it_put_back_looks_new(run):
    before = tree(run)
    prune(run, trash=True)
    with refusing("move", "ckpt-2.index"), pytest.raises(Unfinished):
        undo(run)
    date(run / f"ckpt-2{SHARD}", time.time())  # as on an object store, where a move is a copy
    undo(run)
    assert tree(run) == before and not list(run.glob(".ckptctl/trash/*"))


def test_undo_writes_nothing_outside_the_run(run, tmp_path):
    repair(run, 2)
    (record,) = run.glob(".ckptctl/changes/*")
    record.write_text(record.read_text().replace('["checkpoint"', '["../checkpoint"'))
    shutil.copy(run / "checkpoint", tmp_path)
    before = tree(tmp_path)
    with pytest.raises(StorageError):
        undo(run)
    assert (tree(tmp_path), stages(run)) == (before, [("repair", "finished")])


def test_a_link_in_a_save_moves_and_comes_back_as_a_link(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    (tmp_path / "data").write_text("mine")
    link = run / "step-40/data"
    link.symlink_to(tmp_path / "data")
    (run / "step-40/a/b").mkdir(parents=True)
    repair(run, 30)
    assert not (run / "step-40").exists()
    undo(run)
    assert link.is_symlink() and link.read_text() == "mine"


def test_empty_trash_follows_no_link(run, tmp_path):
    prune(run, trash=True)
    outside = write_series(tmp_path / "outside", [1])
    (trashed,) = run.glob(".ckptctl/trash/*")
    for link in trashed / "linked", trashed.parent / "linked":
        link.symlink_to(outside)
    (trashed / "file").symlink_to(outside / "checkpoint")
    before = tree(outside)
    assert ckptctl.empty_trash(run).files == 4
    assert tree(outside) == before


def test_a_spared_change_can_still_be_undone(run):
    ckptctl.pin(run, 1)
    (pin,) = run.glob(".ckptctl/pins/*")
    aside = shutil.move(pin, run.parent / "pin")
    prune(run, trash=True)
    pin.write_bytes(aside.read_bytes())
    assert ckptctl.empty_trash(run).files == 0
    undo(run)
    assert steps_on_disk(run) == [1, 2, 3]


def test_a_run_does_not_empty_the_trash_of_another_format(run):
    prune(run, trash=True)
    (record,) = run.glob(".ckptctl/changes/*")
    record.write_text(record.read_text().replace('"tensorflow"', '"dcp"'))
    assert ckptctl.empty_trash(run).files == 0


def test_a_run_does_not_undo_the_change_of_another_format(run):
    prune(run, trash=True)
    (record,) = run.glob(".ckptctl/changes/*")
    record.write_text(record.read_text().replace('"tensorflow"', '"dcp"'))
    assert "the dcp run" in cli("undo", run, "--id", 1, "--apply", "--stopped", code=2).stderr
    assert steps_on_disk(run) == [3]


def test_the_trash_of_another_formats_unfinished_undo_stops_empty_trash(run):
    prune(run, trash=True)
    (record,) = run.glob(".ckptctl/changes/*")
    theirs = record.read_text().replace('"tensorflow"', '"dcp"').replace("finished", "undoing")
    record.write_text(theirs)
    with pytest.raises(StorageError, match="ckptctl undo"):
        ckptctl.empty_trash(run)
    assert len(in_trash(run)) == 4


def test_a_change_reads_the_index_of_the_checkpoint_that_it_relies_on(run):
    prune(run, 2, trash=True)
    cut(run / "ckpt-3.index")
    assert repair(run, apply=False, check="files").step == 2
    prune(run, check="files")
    assert steps_on_disk(run) == [2, 3]
    cut(run / "ckpt-2.index")
    assert ckptctl.empty_trash(run).files == 0


def test_a_save_stays_that_stands_in_for_one_that_verify_found_corrupt(run):
    rot(run, 3)
    cli("verify", run, code=1)
    prune(run)
    assert steps_on_disk(run) == [2, 3]


@pytest.mark.parametrize("recorded", [True, False])
def test_nothing_is_pruned_if_verify_found_every_checkpoint_corrupt(run, recorded):
    rot(run, 1, 2, 3)
    cli("verify", run, code=1)
    if not recorded:  # only the index knows
        shutil.rmtree(run / ".ckptctl")
    why = "can be resumed from" if recorded else "An earlier verify"
    with pytest.raises(NoUsableCheckpoint, match=why):
        prune(run)
    assert steps_on_disk(run) == [1, 2, 3]


def test_nothing_is_pruned_from_a_run_that_needs_a_repair(run):
    (run / "checkpoint").write_text("garbage {")
    with pytest.raises(StorageError, match="Repair it first"):
        prune(run, include_unlisted=True)
    assert steps_on_disk(run) == [1, 2, 3]


def test_one_rank_is_not_pruned_apart_from_its_job(tmp_path):
    Job(tmp_path).train(1500)
    before = tree(tmp_path)
    with pytest.raises(InputError):
        prune(tmp_path / "iter_rank_00")
    assert tree(tmp_path) == before


def test_size_keeps_all_only_when_no_file_was_looked_at(run):
    for check, removed in ("state", 0), ("files", 2):
        (plan,) = ckptctl.prune(run, ckptctl.Policy(keep_size=1), check=check).runs
        assert len(plan.remove) == removed


def test_a_repair_goes_only_to_a_whole_checkpoint_of_the_step_named(run):
    cut(run / "ckpt-2.index")
    before = tree(run)
    for step, error in (2, NoUsableCheckpoint), (7, InputError):
        with pytest.raises(error, match=f"tep {step}"):
            repair(run, step)
    assert tree(run) == before


def test_of_two_phases_with_the_step_a_repair_takes_the_newer(tmp_path):
    names = ["a-1", "a-2", "b-1", "b-2"]
    for n, name in enumerate(names):
        write_bundle(tmp_path / name, START + n)
    write_state(tmp_path, names, [START + n for n in range(4)])
    repair(tmp_path, 1)
    assert (tmp_path / "checkpoint").read_text().startswith('model_checkpoint_path: "b-1"')


def test_a_repair_prefers_the_attempt_that_was_not_abandoned(tmp_path):
    names = ["a-1", "a-2", "b-1"]
    for n, name in enumerate(names):
        write_bundle(tmp_path / name, START + n)
    write_state(tmp_path, names, [START + n for n in range(3)])
    repair(tmp_path, 2)  # cuts off b-1
    repair(tmp_path, 1)
    assert (tmp_path / "checkpoint").read_text().startswith('model_checkpoint_path: "a-1"')


def test_a_link_beside_a_save_does_not_stop_a_repair(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    (run / "step").symlink_to("step-10")
    repair(run, 30)
    assert not (run / "step-40").exists()


def test_a_change_reads_the_data_when_asked_to(run):
    rot(run, 3)
    assert repair(run, apply=False, check="data").step == 2


def test_a_slow_job_is_still_live_when_a_prune_has_left_one_save(tmp_path):
    day = 86400
    Job(tmp_path, ranks=0, start=time.time() - 7 * day).train(6 * day, every=day)
    prune(tmp_path)
    assert repair(tmp_path, apply=False, stopped=False).live


def test_empty_trash_leaves_the_record_of_an_undone_change_alone(run):
    prune(run, trash=True)
    undo(run)
    ckptctl.empty_trash(run)
    assert stages(run) == [("trash", "undone")]


def test_trash_with_no_record_waits_for_a_whole_checkpoint_like_any_other(run):
    prune(run, trash=True)
    shutil.rmtree(run / ".ckptctl/changes")
    cut(run / "ckpt-3.index")
    assert ckptctl.empty_trash(run).files == 0


def test_no_pin_or_link_is_written_beside_a_record_that_cannot_be_read(run):
    ckptctl.pin(run, 1)
    (run / ".ckptctl/pins/1.json").write_text("not a record")
    with pytest.raises(StorageError, match="Nothing was changed"):
        ckptctl.pin(run, 2)
    child = write_series(run.parent / "child", [9])
    assert "1.json" in cli("lineage", "link", child, f"{run}@2", code=5).stderr


def test_a_pruned_save_stays_listed_while_the_pointer_names_it(tmp_path):
    job = Job(tmp_path, ranks=1).train(1500)
    prune(tmp_path)
    rank = job.managers[1].directory
    write_state(rank, ["iter_rank_00-500", "iter_rank_00-1000"], [START + 500, START + 1000])
    prune(tmp_path)
    listed = (rank / "checkpoint").read_text()
    assert (listed.count("-500"), listed.count("-1000")) == (0, 2)


def test_undo_takes_back_a_repair_before_an_older_prune(run):
    prune(run, 2, trash=True)
    repair(run, 2)
    assert undo(run).change == "repair"


def test_undo_does_not_reach_past_an_emptied_trash_to_a_repair(tmp_path):
    run = write_series(tmp_path, [1, 2, 3, 4])
    repair(run, 3)
    prune(run, trash=True)
    ckptctl.empty_trash(run)
    with pytest.raises(InputError, match="emptied"):
        undo(run)
