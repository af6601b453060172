"""Which directories are an Orbax run, and what prune and repair do to one."""

import json
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest

from ckptctl.errors import StorageError
from ckptctl.formats.orbax import policy
from ckptctl.storage import LocalStorage
from tests.changing.faults import failing
from tests.formats.helpers import START, cut, date, files, remove
from tests.orbax.helpers import (
    COMMIT,
    MARKER,
    RUNS,
    copy,
    data_file,
    findings,
    latest,
    prune,
    statuses,
    steps,
    unmark,
)
from tests.support import ROOT, cli, cli_json, copy_run, tree

TEMPORARY = "30.orbax-checkpoint-tmp"


def renamed(name, target, names):
    run = copy(name, target)
    for save, new in zip(steps(run), names, strict=True):
        save.rename(run / new)
    return run


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("together", "{}"),
        ("together", "ppo_{:04}"),
        ("checkpointer", "checkpoint-{}"),
        ("checkpointer", "{:012}"),
        ("old-manager", "{}"),
        ("old-flax", "model_epoch_{}"),
    ],
)
def test_names_of_steps(name, pattern, tmp_path):
    run = renamed(name, tmp_path, map(pattern.format, (1, 2, 11)))
    assert latest(run) == 11


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("checkpointer", "{}"),
        ("checkpointer", "model_{}"),
        ("together", "seed_{}"),
        ("together", "fold{}"),
        ("together", "gpt{}"),
        ("checkpointer", "20240110_0930{:02}"),
    ],
)
def test_numbered_saves_that_may_be_no_series_are_unread(name, pattern, tmp_path):
    run = renamed(name, tmp_path, map(pattern.format, (0, 1, 42)))
    before = tree(run)
    assert cli_json("latest", run, code=4)["unread"]
    cli("prune", tmp_path, "--formats", "all", "--keep-last", 1, "--apply", code=4)
    assert tree(run) == before
    assert latest(run, "--step-pattern", r"(\d\d?)$") == 42


def test_round_numbers_make_a_series_that_stays_on_a_guess(tmp_path):
    run = renamed("checkpointer", tmp_path, ["100", "200", "300"])
    assert prune(run) == [100, 200, 300]
    assert prune(run, "--include-doubtful") == [300]


@pytest.mark.parametrize(
    ("numbers", "sign", "left"),
    [
        ("0 1 2", None, [0, 1, 2]),
        ("0 10 42", None, [0, 10, 42]),
        ("0 1 2", "metadata", [2]),
        ("100 200 249", None, [249]),
        ("391 782 1173", None, [1173]),
        ("111 222 333", None, [111, 222, 333]),
        ("123 456 789", None, [123, 456, 789]),
        ("16 32 48", None, [16, 32, 48]),
        ("390 781 1172", None, [1172]),
        ("13 42 1337", None, [13, 42, 1337]),
    ],
)
def test_saves_of_several_items_may_be_seeds(numbers, sign, left, tmp_path):
    run = renamed("separate", tmp_path, [f"_{n}" for n in numbers.split()])
    for save in steps(run):
        save.rename(run / save.name[1:])
    if not sign:
        remove(run, "metadata")
    assert prune(run) == left
    assert prune(run, "--include-doubtful") == left[-1:]


def test_a_save_stays_with_the_newest_of_another_name(tmp_path):
    run = renamed("checkpointer", tmp_path, ["actor_step_1", "actor_step_2", "critic_step_1"])
    prune(run)
    assert (run / "actor_step_1").exists()


def test_old_items_under_bare_numbers_need_a_sign_of_a_manager(tmp_path):
    run = renamed("separate", tmp_path, ["1", "2", "3"])
    unmark(run)
    assert latest(run) == 3
    remove(run, "metadata")
    cli("latest", run, code=4)


def test_runs_in_numbered_directories_are_runs_of_their_own(tmp_path):
    for seed in ("0", "10", "ckpt_1"):
        shutil.copytree(RUNS / "old-flax", tmp_path / seed)
    runs = cli_json("audit", tmp_path)["runs"]
    assert [run["path"] for run in runs] == [str(tmp_path / n) for n in ("0", "10", "ckpt_1")]


def test_a_run_is_found_under_many_empty_directories(tmp_path):
    run = copy("together", tmp_path)
    for step in (1, 2, 3, 41, 42, 43):
        (run / str(step)).mkdir()
    assert latest(run) == 30


def test_one_save_can_be_named(tmp_path):
    run = copy("old-manager", tmp_path)
    data_file(run / "20/default").unlink()
    assert "broken-save" in findings(run / "20")
    assert {*findings(run / "30")} == {"part-of-run", "unchecked"}
    cli("prune", run / "30", "--keep-last", 1, code=2)


def test_a_tensorflow_run_with_numbered_directories_does_not_load_this_format(tmp_path):
    run = copy_run(min(os.listdir(ROOT / "fixtures/tf-runs")), tmp_path)
    (run / "eval_0").mkdir()
    code = "import sys, ckptctl; ckptctl.latest(sys.argv[1]); print('orbax' in str([*sys.modules]))"
    assert subprocess.check_output([sys.executable, "-c", code, run], cwd=ROOT) == b"False\n"


def test_a_folder_is_pruned_only_with_formats(tmp_path):
    run = copy("together", tmp_path)
    cli("prune", tmp_path, "--keep-last", 1, "--apply", code=None)
    assert len(steps(run)) == 3
    cli("prune", tmp_path, "--keep-last", 1, "--apply", "--formats", "orbax")
    assert len(steps(run)) == 1


@pytest.mark.parametrize(
    "name", ["separate", "plain-zarr3", "handlers", "checkpointer", "old-flax"]
)
def test_prune_leaves_no_directory_and_undo_brings_all_back(name, tmp_path):
    run = copy(name, tmp_path)
    before = tree(run)
    assert prune(run, "--trash") == [30]
    cli("undo", run, "--apply")
    assert tree(run) == before


@pytest.mark.parametrize("name", ["together", "plain-zarr2"])
def test_prune_leaves_your_files_and_repair_takes_them_out_of_the_way(name, tmp_path):
    run = copy(name, tmp_path)
    yours = ["default/notes.json", "default/eval/0", "default/my/.zarray", "metrics/eval.json"]
    for file in (run / "20" / name for name in yours):
        file.parent.mkdir(exist_ok=True)
        file.write_text("{}")
    cli("pin", run, 10)
    prune(run)
    assert files(run / "20") == sorted(run / "20" / name for name in yours)
    cli("repair", run, "--to", 10, "--stopped", "--apply")
    assert steps(run) == [run / "10"]


@pytest.mark.parametrize("name", ["together", "plain-zarr3", "old-flax"])
def test_a_killed_prune_leaves_nothing_that_looks_whole_and_can_be_finished(name, tmp_path):
    count, delete = len(files(steps(RUNS / name)[0])), LocalStorage.delete

    def stopping(self, root, doomed):
        for file in doomed:
            if ".ckptctl" not in file.path:
                delete(self, root, [file])
                if len(files(oldest)) <= count - at:
                    raise StorageError("Stopped.")
        return delete(self, root, doomed)

    for at in {1, count // 2, count - 1, count}:
        run = copy(name, tmp_path / str(at))
        oldest = steps(run)[0]
        with mock.patch.object(LocalStorage, "delete", stopping):
            cli("prune", run, "--keep-last", 1, "--stopped", "--apply", code=6)
        bare = shutil.copytree(run, tmp_path / f"bare{at}", ignore=lambda *_: [".ckptctl"])
        assert statuses(bare, "--check", "files")[10] == "broken"
        assert prune(run) == [30]


def test_repair_moves_every_later_step_even_an_empty_one(tmp_path):
    run = copy("best", tmp_path)
    cut(data_file(run / "ckpt_000030/default"))
    (run / "ckpt_000500").mkdir()
    cli("repair", run, "--stopped", "--apply")
    assert steps(run)[-1].name == "ckpt_000020"


def test_repair_clears_metrics_that_would_stop_the_manager(tmp_path):
    run = copy("best", tmp_path)
    for step in (10, 30):
        cut(run / f"ckpt_0000{step}/metrics/metrics")
    before = tree(run)
    assert "ckpt_000010/metrics/metrics" in findings(run)["bad-state"]
    cli("repair", run, "--stopped", "--apply")
    assert statuses(run)[10] == "consistent"
    cli("undo", run, "--stopped", "--apply")
    assert tree(run) == before


@pytest.mark.parametrize(("by", "best"), [("val_loss", 20), ("train/accuracy:min", 10)])
def test_keep_best_reads_the_metrics_that_orbax_stored(by, best, tmp_path):
    run = copy("best", tmp_path)
    assert prune(run, "--keep-best", 1, "--by", by, "--include-doubtful") == [best, 30]


@pytest.mark.parametrize(
    ("metric", "values", "left"),
    [
        ("val_loss", (9, 3, 4), [20, 30]),
        ("val_loss", (3, 3, 4), [20, 30]),
        ("eval/accuracy", (9, 3, 4), [10, 30]),
        ("quality", (9, 3, 4), [10, 20, 30]),
        ("neg_loss", (9, 3, 4), [10, 20, 30]),
        ("step", (10, 20, 30), [30]),
        ("loss", ([9], [3], [4]), [20, 30]),
        ("loss", ["too large to read".ljust(1 << 20)] * 3, [10, 20, 30]),
    ],
)
def test_what_may_be_the_managers_best_stays(metric, values, left, tmp_path):
    run = copy("best", tmp_path)
    for save, value in zip(steps(run), values, strict=True):
        (save / "metrics/metrics").write_text(json.dumps({metric: value}))
    assert prune(run) == left


@pytest.mark.parametrize(
    ("name", "numbers", "warned"),
    [
        ("best", (1, 2, 3, 7, 8), False),
        ("together", (0, 50, 100, 150, 170, 180, 190), False),
        ("together", (10, 20, 30, 70, 80), True),
    ],
)
def test_what_the_manager_removed_is_no_gap(name, numbers, warned, tmp_path):
    for number in numbers:
        shutil.copytree(steps(RUNS / name)[0], tmp_path / str(number))
    assert bool({"gap", "off-cadence"} & {*findings(tmp_path)}) == warned


def test_a_lost_multiple_of_the_period_is_a_gap():
    assert policy.thinned([0, 70, 80, 90]) == 1
    assert policy.thinned([50, 100, 170, 180]) == policy.thinned([10, 30, 40]) == 0


def test_an_old_save_under_any_name_is_no_tensorflow_run(tmp_path):
    run = copy("old-flax", tmp_path)
    shutil.copytree(run / "checkpoint_10", run / "best")
    assert [*findings(run)] == ["unread", "unchecked"]
    remove(run, "checkpoint_*", "best/_METADATA")
    assert cli_json("latest", run, code=4)["unread"]


def test_a_temporary_directory_is_a_leftover(tmp_path):
    run = copy("killed", tmp_path)
    (run / TEMPORARY / "notes.txt").write_text("mine")
    date(run, START)
    prune(run)
    assert (run / TEMPORARY / MARKER).exists()
    prune(run, "--leftovers")
    assert os.listdir(run / TEMPORARY) == ["notes.txt"]


def test_a_save_under_way_stays_and_shows_that_the_job_is_live(tmp_path):
    run = copy("killed", tmp_path)
    date(run / TEMPORARY / MARKER, time.time())
    before = tree(run / TEMPORARY)
    cli("prune", run, "--keep-last", 2, "--leftovers", "--apply")
    assert tree(run / TEMPORARY) == before
    assert "--stopped" in cli("repair", run, "--to", 10, "--apply", code=5).stderr


def test_a_first_save_that_was_killed_means_a_fresh_start(tmp_path):
    run = copy("killed", tmp_path)
    remove(run, "10", "20")
    (run / TEMPORARY).rename(run / f"{TEMPORARY}-1700000000")
    cli("latest", run, code=3)


def test_a_first_save_that_was_finished_and_damaged_does_not(tmp_path):
    run = copy("together", tmp_path)
    remove(run, "20", "30")
    cut(run / "10/default/manifest.ocdbt")
    cli("repair", run, "--allow-fresh-start", "--stopped", "--apply", code=4)


def test_saves_that_the_manager_moved_out_are_no_run(tmp_path):
    run = copy("handlers", tmp_path)
    assert latest(tmp_path) == 30
    assert [*findings(tmp_path)] == ["moved-out", "unchecked"]
    for path in run.rglob(COMMIT):  # as an older Orbax leaves it, only the name tells
        path.unlink()
    (run / "old").rename(run / "to_delete")
    assert [*findings(tmp_path)] == ["moved-out", "unchecked"]
    prune(run, "--leftovers", "--include-doubtful")
    assert (run / "to_delete/10" / MARKER).exists()


def test_a_second_manager_inside_a_run_is_a_run(tmp_path):
    run = copy("together", tmp_path)
    shutil.copytree(RUNS / "separate", run / "best")
    assert len(cli_json("audit", run)["runs"]) == 2


def test_latest_looks_at_two_saves_of_many(tmp_path):
    run = copy("together", tmp_path)
    for step in range(100, 130):
        (run / str(step)).mkdir()
    (run / "20").rename(run / "220")
    (run / "30").rename(run / "230")
    with failing(LocalStorage, 0, False) as seen:
        assert latest(run) == 230
    assert seen.count("list") < 25


def test_on_a_store_the_commit_file_ends_a_save(memory_store):
    url = memory_store.upload(RUNS / "together", "run")
    memory_store.remove(f"run/30/{COMMIT}")
    assert latest(url) == 20
    cli("prune", url, "--keep-last", 1, "--apply")
    assert {name.partition("/")[0] for name in memory_store.tree("run")} == {"20", "30", "metadata"}
    assert latest(memory_store.upload(RUNS / "old-manager", "old")) == 30


def test_on_gcs_orbax_sees_no_save_without_a_commit_file(gcs_store, tmp_path):
    run = copy("old-flax", tmp_path)
    (run / "checkpoint_20" / COMMIT).write_text("done")
    url = gcs_store.upload(run, "run")
    assert latest(url, *gcs_store.args) == 20
    assert "unsafe-resume" not in findings(url, *gcs_store.args)
