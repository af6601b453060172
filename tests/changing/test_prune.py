"""What a prune removes, and above all what survives it."""

import os
import shutil
import stat
import time

import pytest

import ckptctl
from ckptctl.changes import prune as pruning
from ckptctl.storage.local import LocalStorage
from tests.jobs import (
    SHARD,
    START,
    Job,
    codes,
    latest,
    steps_on_disk,
    write_bundle,
    write_series,
    write_state,
)
from tests.support import FIXTURES, cli, cli_json, copy_run, tree


def prune(path, *args, code=0):
    return cli("prune", path, *(args or ("--keep-last", 1)), "--apply", code=code)


def age(root):
    for path in root.rglob("*"):
        os.utime(path, (START, START))


def test_the_51_hour_job():
    args = (FIXTURES / "rank-02", "--keep-last", 3, "--keep-every", 10000, "--check", "state")
    (run,) = cli_json("prune", *args)["runs"]
    expected = [184000, *range(190000, 270001, 10000), 273000, 273500, 274000]
    assert ([kept["step"] for kept in run["keep"]], len(run["remove"])) == (expected, 169)
    assert run["keep"][-1]["reasons"] == ["latest", "keep-last 3"]
    assert len(cli("prune", *args).stdout.splitlines()) < 14
    cli("prune", *args, "--apply", code=2)


def test_a_preview_writes_nothing_and_tells_the_truth(tmp_path):
    run = copy_run("electra-4rank", tmp_path)
    before, names = tree(run), sorted(run.rglob("*"))
    plan = cli_json("prune", run, "--keep-last", 2)
    for command in ("audit", "ls", "drift", "latest", "index", "verify", "repair"):
        cli(command, run)
    assert (tree(run), sorted(run.rglob("*"))) == (before, names)
    assert cli_json("prune", run, "--keep-last", 2, "--apply") == {**plan, "applied": True}
    gone = sum(len(before[name]) for name in before.keys() - tree(run).keys())
    assert gone == sum(item["bytes"] for item in plan["runs"][0]["remove"]) > 0


def test_afterwards_there_is_no_damage_and_the_same_stalls_on_any_machine(tmp_path):
    run = copy_run("electra-4rank", tmp_path)
    before = cli_json("drift", run)["runs"][0]
    prune(run, "--keep-last", 4, "--keep-every", 2000)
    prune(run, "--keep-last", 1, "--keep-every", 2000)
    assert steps_on_disk(run) == [2000, 4000, 6000]
    moved = shutil.move(run, tmp_path / "moved")
    after = cli_json("drift", moved, "--db", tmp_path / "empty.db")["runs"][0]
    assert {**after, "path": "", "skew": ""} == {**before, "path": "", "skew": ""}
    assert codes(moved) == ["off-cadence", "stall"]


def test_a_state_file_keeps_its_mode_owner_timestamps_and_order(tmp_path):
    run = copy_run("rollback", tmp_path)
    state = run / "checkpoint"
    state.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(state, 1234, 4321)
    lines, old = state.read_text().splitlines(), state.stat()
    prune(run)
    assert state.read_text().splitlines() == [lines[n] for n in (0, 5, 6, 8, 13, 14, 16, 17)]
    new = state.stat()
    assert (stat.S_IMODE(new.st_mode), new.st_uid, new.st_gid) == (0o640, old.st_uid, old.st_gid)


def test_only_exact_names_go(store, tmp_path):
    write_series(tmp_path / "run", [1, 10])
    for name in ("ckpt-1.zip", "ckpt-1.index.bak", "ckpt-1", "ckpt-1.data-notes"):
        (tmp_path / "run" / name).write_text("mine")
    urls = {name: store.upload(tmp_path / "run", name) for name in ("lr[0.1]", "lr0", "lr1")}
    before = store.tree()
    prune(urls["lr[0.1]"], "--keep-last", 1, *store.args)
    after = store.tree()
    assert before.keys() - after.keys() == {"lr[0.1]/ckpt-1.index", f"lr[0.1]/ckpt-1{SHARD}"}
    assert [name for name in after if after[name] != before[name]] == ["lr[0.1]/checkpoint"]


def test_the_original_of_a_copy_survives(tmp_path):
    original = write_series(tmp_path / "original", [1, 2, 3])
    write_state(original, [f"{original}/ckpt-{step}" for step in (1, 2, 3)])
    copy, before = shutil.copytree(original, tmp_path / "copy"), tree(original)
    for file in copy.glob("ckpt-1.*"):
        file.unlink()
    prune(copy, "--keep-last", 1, "--stopped")
    assert (steps_on_disk(copy), tree(original)) == ([3], before)


def test_another_directorys_save_survives_from_either_side(tmp_path):
    write_series(tmp_path / "other", [4, 5, 9])
    write_series(tmp_path / "run", [6, 7])
    write_state(tmp_path / "run", ["../other/ckpt-5", "ckpt-6", "ckpt-7"])
    prune(tmp_path, "--keep-last", 1, "--db", tmp_path / "empty.db")
    assert (steps_on_disk(tmp_path / "other"), steps_on_disk(tmp_path / "run")) == ([5, 9], [7])
    cli("index", tmp_path / "run")
    assert "listed by the run" in prune(tmp_path / "other").stdout
    assert steps_on_disk(tmp_path / "other") == [5, 9]


def test_symbolic_links_and_their_targets_survive(tmp_path):
    run = Job(tmp_path / "run", ranks=1).train(2500).root
    shutil.move(run / "ckpt-500.index", tmp_path / "kept.index")
    (run / "ckpt-500.index").symlink_to(tmp_path / "kept.index")
    (run / "best").mkdir()
    (run / "best/weights").symlink_to(f"../ckpt-1000{SHARD}")
    prune(run)
    assert steps_on_disk(run) == [500, 1000, 2500]

    shutil.move(run / "iter_rank_00", tmp_path / "elsewhere")
    (run / "iter_rank_00").symlink_to(tmp_path / "elsewhere")
    (run / "best/weights").unlink()
    before = tree(tmp_path)
    assert "symbolic link" in prune(run).stdout
    assert tree(tmp_path) == before


def test_a_linked_or_nested_run_is_pruned_only_by_name(tmp_path):
    write_series(tmp_path / "outside", [1, 2])
    write_series(tmp_path / "folder/run", [1, 2])
    write_series(tmp_path / "folder/run/best", [1, 2])
    (tmp_path / "folder/link").symlink_to(tmp_path / "outside")
    assert "run of its own" in prune(tmp_path / "folder/run").stderr
    assert steps_on_disk(tmp_path / "folder/run/best") == [1, 2]
    assert "symbolic link" in prune(tmp_path / "folder").stderr
    assert steps_on_disk(tmp_path / "outside") == [1, 2]
    prune(tmp_path / "folder/link")
    assert steps_on_disk(tmp_path / "outside") == [2]


def test_a_second_state_files_pointer_survives(tmp_path):
    write_series(tmp_path, [1, 2, 3])
    (tmp_path / "best_state").write_text('model_checkpoint_path: "ckpt-1"\n')
    prune(tmp_path)
    assert steps_on_disk(tmp_path) == [1, 3]


def test_unlisted_saves_go_only_on_request_and_when_old(tmp_path):
    run = copy_run("preserved", tmp_path)
    for file in run.iterdir():
        os.utime(file)
    prune(run)
    prune(run, "--keep-last", 1, "--include-unlisted")
    assert steps_on_disk(run) == [3500, 7000, 10500, 12000]
    age(run)
    prune(run, "--keep-last", 1, "--include-unlisted")
    assert steps_on_disk(run) == [12000]


def test_leftovers_go_only_on_request_and_when_old(tmp_path):
    write_series(tmp_path, [1])
    for name in (
        "ckpt-2_temp/part-00000-of-00001.index",
        "my_temp/notes",
        f"checkpoint.tmp{'0' * 32}",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    prune(tmp_path, "--keep-last", 1, "--leftovers")
    age(tmp_path)
    prune(tmp_path)
    assert len(tree(tmp_path)) == 6
    prune(tmp_path, "--keep-last", 1, "--leftovers")
    assert sorted(tree(tmp_path)) == [
        "checkpoint",
        f"ckpt-1{SHARD}",
        "ckpt-1.index",
        "my_temp/notes",
    ]
    assert not (tmp_path / "ckpt-2_temp").exists()


@pytest.mark.parametrize("depth", ["files", "index", "data"])
def test_the_last_good_checkpoint_survives_a_cut_newest(tmp_path, depth):
    job = Job(tmp_path).train(2000)
    job.file(2, 2000, SHARD).write_bytes(b"cut")
    prune(tmp_path, "--keep-last", 1, "--check", depth)
    assert steps_on_disk(tmp_path) == [1500, 2000]


def test_an_accidental_restart_costs_nothing(tmp_path):
    Job(tmp_path).train(4000).restart(0).train(500)
    prune(tmp_path)
    assert steps_on_disk(tmp_path) == list(range(500, 4001, 500))
    prune(tmp_path, "--keep-last", 1, "--include-abandoned")
    assert steps_on_disk(tmp_path) == [500]


def test_weights_do_not_go_early_because_the_ranks_keep_fewer(tmp_path):
    Job(tmp_path, keep=[None, 2, 2]).train(4000)
    prune(tmp_path, "--keep-last", 10)
    assert len(steps_on_disk(tmp_path)) == 8
    prune(tmp_path, "--keep-last", 3)
    assert steps_on_disk(tmp_path) == [3000, 3500, 4000]


def test_each_phases_last_save_survives(tmp_path):
    run = copy_run("electra-two-phase", tmp_path)
    prune(run)
    assert sorted(path.stem for path in run.glob("*.index")) == ["ckpt-3000", "ckpt-p2-1000"]
    assert (codes(run), cli_json("latest", run)["path"]) == (["phase"], f"{run}/ckpt-p2-1000")


def test_what_follows_a_pointer_set_back_survives(tmp_path):
    write_series(tmp_path, [1, 2, 3, 4], pointer=2)
    prune(tmp_path)
    assert steps_on_disk(tmp_path) == [2, 3, 4]


def test_ranks_beyond_the_world_are_left_alone(tmp_path):
    Job(tmp_path, ranks=3).train(1500)
    before = tree(tmp_path / "iter_rank_02")
    prune(tmp_path, "--keep-last", 1, "--world-size", 2)
    assert (steps_on_disk(tmp_path), tree(tmp_path / "iter_rank_02")) == ([1500], before)


def test_pins(tmp_path):
    run = Job(tmp_path / "run").train(2000).root
    assert "max_to_keep" in cli("pin", run, 1000, "--why", "the paper").stderr
    cli("pin", run, 1234, code=2)
    run = shutil.move(run, tmp_path / "moved")
    assert "pinned: the paper" in prune(run).stdout
    assert steps_on_disk(run) == [1000, 2000]
    cli("unpin", run, 1000)
    prune(run)
    assert steps_on_disk(run) == [2000]


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 1}', '{"version": 2, "step": 1}'])
@pytest.mark.parametrize("record", ["pins/1.json", "changes/00000001-prune.json"])
def test_nothing_is_deleted_past_an_unreadable_record(tmp_path, record, content):
    write_series(tmp_path, [1, 2])
    (tmp_path / ".ckptctl" / record).parent.mkdir(parents=True)
    (tmp_path / ".ckptctl" / record).write_text(content)
    assert record in prune(tmp_path, code=5).stderr
    assert (steps_on_disk(tmp_path), latest(tmp_path), codes(tmp_path)) == (
        [1, 2],
        2,
        ["bad-record"],
    )


def test_one_refused_run_does_not_stop_the_others(tmp_path):
    for name in "abcd":
        write_series(tmp_path / name, [1, 2])
    (tmp_path / "a/checkpoint").unlink()
    state = tmp_path / "b/checkpoint"
    state.write_bytes(state.read_text().encode("utf-8-sig"))
    for file in (tmp_path / "c").glob("*.data-*"):
        file.write_bytes(b"")
    for name, code in (("a", 5), ("b", 5), ("c", 4)):
        prune(tmp_path / name, code=code)
    prune(tmp_path, code=6)
    assert [steps_on_disk(tmp_path / name) for name in "abcd"] == [[1, 2]] * 3 + [[2]]
    prune(tmp_path, code=5)


def test_a_file_that_changes_after_the_plan_stays_with_its_checkpoint(tmp_path, monkeypatch):
    job = Job(tmp_path).train(2000)
    real = pruning.carry_out

    def late(*args):
        write_bundle(tmp_path / "iter_rank_01/iter_rank_01-1000")
        job.file(1, 500).unlink()  # already gone is done
        return real(*args)

    monkeypatch.setattr(pruning, "carry_out", late)
    assert "changed after the plan" in prune(tmp_path).stdout
    assert (steps_on_disk(tmp_path), codes(tmp_path)) == ([1000, 2000], [])


def test_an_entry_written_meanwhile_is_never_lost(tmp_path, monkeypatch):
    job = Job(tmp_path, ranks=0).train(2000)
    real = LocalStorage.replace

    def racing(*args):
        job.save(2500)
        return real(*args)

    monkeypatch.setattr(LocalStorage, "replace", racing)
    assert "changed meanwhile" in prune(tmp_path).stdout
    assert (latest(tmp_path), codes(tmp_path)) == (2500, [])


def test_a_live_runs_state_files_stay_and_its_entries_show_as_pruned(tmp_path):
    job = Job(tmp_path, start=time.time() - 2000).train(2000)
    state = (tmp_path / "checkpoint").read_bytes()
    assert "live" in prune(tmp_path, "--keep-last", 1, "--keep-step", 500).stdout
    assert ((tmp_path / "checkpoint").read_bytes(), codes(tmp_path)) == (state, [])
    statuses = [c["status"] for c in cli_json("ls", tmp_path)["runs"][0]["checkpoints"]]
    assert statuses == ["consistent", "pruned", "pruned", "consistent"]
    prune(tmp_path, "--keep-last", 1, "--keep-step", 500, "--stopped")
    assert b"ckpt-1000" not in (tmp_path / "checkpoint").read_bytes()

    job.restart(500).train(1500)  # a pruned name, saved again and then lost, is damage
    for suffix in (".index", SHARD):
        job.file(0, 1000, suffix).unlink()
    assert "broken-save" in codes(tmp_path, "--stopped")


def test_trash_undo_and_empty_trash(store, tmp_path):
    url = store.upload(Job(tmp_path / "run").train(2000).root, "lr[0.1]")
    before = store.tree()
    assert "No space is freed" in prune(url, "--keep-last", 1, "--trash", *store.args).stdout
    pruned = store.tree()
    assert (len(pruned), codes(url, *store.args)) == (9, [])
    cli("undo", url, *store.args)
    assert store.tree() == pruned
    cli("undo", url, "--apply", *store.args)
    assert (store.tree(), codes(url, *store.args)) == (before, [])
    cli("undo", url, "--apply", *store.args, code=2)

    prune(url, "--keep-last", 1, "--trash", *store.args)
    assert cli_json("empty-trash", url, *store.args)["files"] == 18
    assert not [name for name in store.names() if "/trash/" in name]
    assert "emptied" in cli("undo", url, "--apply", *store.args, code=2).stderr
    assert store.tree() == pruned


def test_undo_never_mixes_old_files_into_a_new_save(tmp_path):
    job = Job(tmp_path, ranks=0).train(2000)
    prune(tmp_path, "--keep-last", 1, "--trash")
    job.restart(0).train(500)
    before = tree(tmp_path)
    assert "saved again" in cli("undo", tmp_path, "--apply", code=5).stderr
    assert tree(tmp_path) == before


def test_a_denied_delete_is_reported_and_finished_later(s3_store, tmp_path):
    url = s3_store.upload(Job(tmp_path / "run").train(2000).root, "run")
    limited = s3_store.deny_delete("run/iter_rank_01/*-1000.*")
    assert "could not be removed" in prune(url, "--keep-last", 1, *limited.args, code=6).stderr
    assert f"run/iter_rank_01/iter_rank_01-1000{SHARD}" in s3_store.names()
    prune(url, "--keep-last", 1, *s3_store.args)
    assert (len(s3_store.tree()), codes(url, *s3_store.args)) == (9, [])


def test_a_versioned_bucket_frees_no_space(versioned_s3_store, tmp_path):
    url = versioned_s3_store.upload(write_series(tmp_path / "run", [1, 2]), "run")
    assert "keeps versions" in prune(url, "--keep-last", 1, *versioned_s3_store.args).stdout


def test_the_library_previews_by_default_too(tmp_path):
    write_series(tmp_path, [1, 2])
    result = ckptctl.prune(tmp_path, ckptctl.Policy(keep_last=1))
    assert (result.applied, result.runs[0].remove[0].step) == (False, 1)
    with pytest.raises(ckptctl.InputError, match="no keep rule"):
        ckptctl.prune(tmp_path, ckptctl.Policy(), apply=True)
    assert steps_on_disk(tmp_path) == [1, 2]
