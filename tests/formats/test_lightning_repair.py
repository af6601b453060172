"""After a repair, `ckpt_path="last"` loads what `latest` names."""

import multiprocessing
import os
import shutil
import time

import pytest

from ckptctl.storage import Conflict, LocalStorage
from ckptctl.storage.temporary import temporary_name
from tests.changing import faults
from tests.formats import helpers as h
from tests.formats import lightning_runs as L
from tests.support import cli, cli_json, tree

NEWEST, BEFORE = "epoch=3-step=8.ckpt", "epoch=2-step=6.ckpt"


def link(run, target):
    (run / "last.ckpt").unlink()
    (run / "last.ckpt").symlink_to(target)


FAULTS = {
    "cut": (lambda run: h.cut(run / "last.ckpt"), NEWEST),
    "empty": (lambda run: h.rewrite(run / "last.ckpt", b""), NEWEST),
    "missing": (lambda run: (run / "last.ckpt").unlink(), NEWEST),
    "stale": (lambda run: shutil.copy2(run / BEFORE, run / "last.ckpt"), NEWEST),
    "backup": (lambda run: shutil.copy(run / BEFORE, run / "last_backup.ckpt"), "last.ckpt"),
    "both cut": (lambda run: [h.cut(run / name) for name in (NEWEST, "last.ckpt")], BEFORE),
    "stale link": (lambda run: link(run, BEFORE), NEWEST),
    "dangling link": (lambda run: (link(run, NEWEST), (run / NEWEST).unlink()), BEFORE),
    "link to a cut file": (lambda run: (link(run, NEWEST), h.cut(run / NEWEST)), BEFORE),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_repair_and_its_undo(fault, tmp_path):
    run, (harm, target) = L.copy("last", tmp_path), FAULTS[fault]
    harm(run)
    before = tree(run)
    assert L.latest(run) == target and "unsafe-resume" in L.codes(run)
    assert [new["summary"] for new in cli_json("repair", run)["create"]] == [
        f"a copy of {target} (5.8 kB)"
    ]
    assert tree(run) == before

    L.repair(run)
    assert L.loaded_as_last(run) == before[target] == (run / L.latest(run)).read_bytes()
    cli("audit", run)
    assert "Nothing to repair" in L.repair(run)
    cli("undo", run, "--apply", "--stopped")
    assert tree(run) == before


def test_the_copy_does_not_make_an_old_save_look_recent(tmp_path):
    run = L.copy("last", tmp_path)
    (run / "last.ckpt").unlink()
    L.repair(run)
    assert "just now" not in cli("ls", run).output
    assert L.codes(run, "--max-age", "1h") == ["stale"]
    cli("undo", run, "--apply")  # nor the job live


def test_a_last_file_that_lags_behind_another_callback_is_only_a_warning(tmp_path):
    scored = L.callback(top={"s2.ckpt": 0.5}, last="last.ckpt")
    L.write(tmp_path, "s2.ckpt", 2, callbacks=scored)
    L.write(tmp_path, "last.ckpt", 2, callbacks=scored)
    for step in 4, 6:  # then it is the repair's copy that lags
        L.write(tmp_path, f"s{step}.ckpt", step, callbacks=scored | L.callback(f"s{step}.ckpt"))
        assert f'"last" would go back to step {step - 2}' in cli("audit", tmp_path).output
        loaded = L.loaded_as_last(tmp_path)
        L.prune_all_it_may(tmp_path)
        assert L.loaded_as_last(tmp_path) == loaded
        L.repair(tmp_path)
        assert L.loaded_as_last(tmp_path) == (tmp_path / f"s{step}.ckpt").read_bytes()
        h.date(tmp_path / f"last-repair-{step}.ckpt", h.START + 60 * step + 1)
    assert L.prune(tmp_path) == ["last-repair-6.ckpt", "last.ckpt", "s2.ckpt", "s6.ckpt"]


def test_a_disk_with_no_room_for_the_copy_is_left_as_it_is(tmp_path, monkeypatch):
    run = L.copy("last", tmp_path)
    h.cut(run / "last.ckpt")
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda *_: 5000)
    assert "the disk has 5.0 kB free. Nothing was changed" in L.repair(run, code=5)
    assert "unfinished" not in L.codes(run)


@pytest.mark.parametrize("then", [["repair", "--to", 4], ["undo"], ["undo", "--give-up"]], ids=str)
def test_what_a_kill_left_of_a_copy_goes(then, tmp_path, monkeypatch):
    def killed(self, root, file, target):
        (run / temporary_name(os.path.basename(target))).write_bytes(b"half")
        raise KeyboardInterrupt

    run = L.copy("last", tmp_path)
    h.cut(run / "last.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "copy", killed)
        L.repair(run, code=6)
    cli(then[0], run, *then[1:], "--apply")
    assert not [*run.glob(".last*")]


def test_a_whole_link_needs_no_repair_and_its_target_stays(tmp_path):
    run = L.copy("last", tmp_path)
    link(run, NEWEST)
    assert (L.latest(run), L.codes(run)) == (NEWEST, [])
    assert "Nothing to repair" in L.repair(run)
    assert L.prune_all_it_may(run) == [NEWEST, "last.ckpt"]


def test_the_finding_names_the_file_where_the_step_would_not_tell(tmp_path):
    run = L.copy("last", tmp_path)
    h.cut(run / "last.ckpt")
    assert "from step 8: it would load last.ckpt" in cli("latest", run).stderr


def test_a_rollback_and_the_end_of_its_copy(tmp_path):
    run = L.copy("last", tmp_path)
    L.repair(run, "--to", 4)
    assert L.left(run) == ["epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt", "last-repair-4.ckpt"]
    for name in BEFORE, NEWEST, "last.ckpt":  # the job goes on
        shutil.copy(L.RUNS / "last" / name, run)
    h.date(run / "last-repair-4.ckpt", time.time() - 30)
    cli("undo", run, "--apply", "--stopped", code=5)
    assert L.prune(run) == [NEWEST, "last.ckpt"]


@pytest.mark.parametrize("linked", [False, True])
def test_undo_leaves_a_copy_that_is_the_only_whole_one(linked, tmp_path):
    run = L.copy("last", tmp_path)
    h.cut(run / "last.ckpt")
    L.repair(run)
    h.flip(run / NEWEST, 5000)
    if linked:  # to save space
        (run / NEWEST).unlink()
        (run / NEWEST).symlink_to("last-repair-8.ckpt")
    assert "last-repair-8.ckpt stays" in cli("undo", run, "--apply", "--stopped").output
    assert "last-repair-8.ckpt" in L.left(run)


def test_a_copy_that_is_cut_is_replaced(tmp_path):
    run = L.copy("last", tmp_path)
    (run / "last.ckpt").unlink()
    L.repair(run)
    h.cut(run / "last-repair-8.ckpt")
    L.repair(run)
    assert L.loaded_as_last(run) == (run / NEWEST).read_bytes()


def test_a_job_that_may_be_live_is_not_repaired(tmp_path):
    run = L.copy("last", tmp_path)
    (run / "last.ckpt").unlink()
    os.utime(run / NEWEST)
    assert "--stopped" in cli("repair", run, "--apply", code=5).output


def test_a_last_file_from_the_future_is_not_hidden(tmp_path):
    run = L.copy("last", tmp_path)
    shutil.copy(run / BEFORE, run / "last_backup.ckpt")
    h.date(run / "last_backup.ckpt", time.time() + 9999)
    assert "dated in the future" in L.repair(run, code=6)


def test_a_job_with_no_last_file_is_told_to_pass_the_path(tmp_path):
    run = L.copy("every", tmp_path)
    h.cut(run / "epoch=4-step=10.ckpt")
    assert 'ckpt_path="last" would start from scratch' in L.repair(run)
    assert L.left(run)[-1] == NEWEST


def test_newer_weights_are_left_where_they_are(tmp_path):
    L.write(tmp_path, "s2.ckpt", 2)
    L.write(tmp_path, "last.ckpt", 4, without=["optimizer_states", "callbacks"])
    L.repair(tmp_path)
    assert L.left(tmp_path) == ["last-repair-2.ckpt", "last.ckpt", "s2.ckpt"]
    cli("undo", tmp_path, "--apply", "--stopped")


def test_slurm_gets_the_highest_whole_hpc_save(tmp_path):
    run = L.copy("hpc", tmp_path)
    h.cut(run / "hpc_ckpt_3.ckpt")
    assert "note: There is no" not in L.repair(run)
    assert L.left(run) == ["hpc_ckpt_1.ckpt", "hpc_ckpt_2.ckpt"]
    shutil.copy2(run / "hpc_ckpt_1.ckpt", run / "hpc_ckpt_3.ckpt")
    assert "--to 4" in L.repair(run, code=4)
    shutil.copy2(L.RUNS / "hpc/hpc_ckpt_3.ckpt", run / "epoch=2-step=6.ckpt")
    assert "given no ckpt_path still loads hpc_ckpt_3.ckpt" in L.repair(run)


@pytest.mark.parametrize(
    ("name", "linked", "code"),
    [
        ("epoch=0-step=2.ckpt", False, 3),
        ("epoch=0-step=2.ckpt", True, 4),
        ("epoch=9-step=2.ckpt", False, 4),
        ("last.ckpt", False, 4),
    ],
)
def test_only_a_cut_first_save_allows_a_fresh_start(name, linked, code, tmp_path):
    L.write(tmp_path, name, 2)
    h.cut(tmp_path / name)
    if linked:
        (tmp_path / "last.ckpt").symlink_to(name)
    cli("latest", tmp_path, code=4)
    assert ("--allow-fresh-start" in L.repair(tmp_path, code=4)) == (code == 3)
    L.repair(tmp_path, "--allow-fresh-start", code=code)


def test_a_repair_that_is_killed_at_any_point_can_be_finished(tmp_path):
    for at in range(1, 99):
        run = L.copy("last", tmp_path / str(at))
        h.cut(run / "last.ckpt")
        args = ["repair", run, "--apply", "--stopped"]
        child = multiprocessing.get_context("fork").Process(
            target=faults.run_until_killed, args=(args, at)
        )
        child.start()
        child.join()
        assert all(path.stat().st_size == 5769 for path in run.glob("last-*"))
        L.repair(run)
        assert L.loaded_as_last(run) == (run / NEWEST).read_bytes()
        assert L.left(run)[4:] == ["last-repair-8.ckpt"]
        if child.exitcode == 0:
            break
    assert 3 < at < 98


def test_a_copy_keeps_its_originals_mode_and_overwrites_nothing(tmp_path):
    storage, root = LocalStorage(), str(tmp_path)
    (tmp_path / "a").write_bytes(b"private")
    (tmp_path / "a").chmod(0o600)
    file = storage.stat(f"{root}/a")
    storage.copy(root, file, f"{root}/b")
    assert (tmp_path / "b").stat().st_mode & 0o777 == 0o600
    with pytest.raises(Conflict, match="exists"):
        storage.copy(root, file, f"{root}/b")
    (tmp_path / "a").write_bytes(b"written again")
    with pytest.raises(Conflict, match="has changed"):
        storage.copy(root, file, f"{root}/c")
    assert L.left(tmp_path) == ["a", "b"]


def test_on_a_store(store, tmp_path):
    run = L.copy("slashed", tmp_path)
    h.cut(run / "last.ckpt")
    url, before = store.upload(run, "run"), tree(run)
    cli("repair", url, "--apply", "--stopped", *store.args)
    assert store.get("run/last-repair-6.ckpt") == before["epoch=2-val/loss=0.5.ckpt"]
    assert cli_json("latest", url, *store.args)["path"] == f"{url}/last-repair-6.ckpt"
    cli("undo", url, "--apply", "--stopped", *store.args)
    assert store.tree("run") == before
