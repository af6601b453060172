"""Automatic numbers start again after a resume, and every entry beside the saves counts as one."""

import shutil

import pytest

from ckptctl.formats.accelerate import order
from ckptctl.formats.stepdirs import runs
from ckptctl.storage import LocalStorage
from tests.formats import accelerate_runs as a
from tests.formats import helpers as h
from tests.support import cli, tree


def project(path, counts):
    """`counts` gives each number's recorded step, in the order of saving."""
    real = [a.RUNS / "resumed" / name for name in a.ORDER["resumed"]]
    for number, step in counts.items():
        save = shutil.copytree(real[step // 10 - 3], path / f"checkpoints/checkpoint_{number}")
        h.date(save, h.START)
    return [path / f"checkpoints/checkpoint_{number}" for number in counts]


@pytest.mark.parametrize("apart", [600, 0, -600])
@pytest.mark.parametrize("gone", [[], ["scheduler.bin"]])
def test_the_counts_name_the_newest_work_whatever_the_file_times(apart, gone, tmp_path):
    run, saves = a.copy("resumed", tmp_path, apart)
    for save in saves:
        h.remove(save, *gone)
    result = cli("latest", run)
    assert result.stdout.strip() == str(saves[-1])
    assert "checkpoint_3, which load_state() would take" in result.stderr
    cli("prune", run, *a.PRUNE, "--include-doubtful")
    assert a.left(saves) == [saves[1], saves[3]]  # and what Accelerate would load


def test_a_registered_scheduler_counts_too(tmp_path):
    run, saves = a.copy("resumed", tmp_path, 0)
    for save in saves:
        h.remove(save, "optimizer.bin")
        (save / "scheduler.bin").rename(save / "custom_checkpoint_0.pkl")
    assert a.latest(run) == saves[-1]


@pytest.mark.parametrize(("name", "reads"), [("auto", 2), ("resumed", 8)])
def test_latest_reads_only_the_ends_of_a_long_run_in_order(name, reads, monkeypatch):
    files, real = [], order.torch_files.read
    monkeypatch.setattr(order, "_FEW", 2)
    monkeypatch.setattr(order.torch_files, "read", lambda s, f: files.append(f) or real(s, f))
    assert a.latest(a.RUNS / name) == a.RUNS / name / a.ORDER[name][-1]
    assert len(files) == reads


def test_repair_moves_the_higher_numbers_when_asked_and_undo_brings_them_back(tmp_path):
    run, saves = a.copy("resumed", tmp_path)
    before = tree(run)
    assert {"renumbered", "unsafe-resume"} <= a.findings(run).keys()
    refusal = cli("repair", run, *a.APPLY, code=4).stderr
    assert "--to 1" in refusal and "instead" not in refusal
    cli("repair", run, "--to", 1, *a.APPLY)
    assert a.loaded(run) == a.latest(run) == saves[-1]
    assert not {"renumbered", "unsafe-resume"} & a.findings(run).keys()
    cli("undo", run, *a.APPLY)
    assert tree(run) == before


def test_a_repair_to_the_earlier_launch_moves_the_lower_numbers(tmp_path):
    run, saves = a.copy("resumed", tmp_path)
    cli("repair", run, "--to", 3, *a.APPLY)
    assert a.left(saves) == saves[:2]


def test_the_trash_of_the_earlier_launch_comes_back(tmp_path):
    run, saves = a.copy("resumed", tmp_path)
    cli("prune", run, *a.PRUNE, "--trash")
    cli("undo", run, *a.APPLY)
    assert a.left(saves) == saves


def test_repair_clears_a_killed_number_0_which_would_stop_the_next_save(tmp_path):
    run, saves = a.copy("resumed", tmp_path)
    shutil.rmtree(saves[3])
    h.remove(saves[2], "[ors]*")
    cli("repair", run, *a.APPLY)
    assert a.left(saves) == saves[:2]


def test_a_save_with_no_count_stays_with_its_launch(tmp_path):
    saves = project(tmp_path, {2: 30, 3: 30, 4: 40, 0: 50, 1: 60})
    h.remove(saves[0], "[ors]*", "model*")  # what a killed prune leaves
    h.remove(saves[4], "[ors]*")  # and a killed save
    h.date(saves[4], h.START + 1)
    assert a.statuses(tmp_path) == ["broken", *["consistent"] * 3, "broken"]


def test_counts_that_overlap_keep_everything_until_the_user_chooses(tmp_path):
    saves = project(tmp_path, {0: 30, 1: 60, 2: 40, 3: 50})
    assert a.latest(tmp_path) == saves[-1]
    assert "falls after checkpoint_1" in a.findings(tmp_path)["rollback"]
    cli("prune", tmp_path, *a.PRUNE)
    assert a.left(saves) == saves
    cli("repair", tmp_path, "--to", 3, *a.APPLY)
    assert "rollback" not in a.findings(tmp_path)
    cli("prune", tmp_path, *a.PRUNE)
    assert a.left(saves) == saves[-1:]


def test_with_no_count_the_newest_files_stay(tmp_path):
    run, saves = a.copy("resumed", tmp_path, 1)
    for save in saves:
        h.remove(save, "optimizer.bin", "scheduler.bin")
    assert "checkpoint_1" in cli("latest", run).stderr
    cli("prune", run, *a.PRUNE)
    assert a.left(saves) == [saves[1], saves[3]]


@pytest.mark.parametrize("stray", ["notes.txt", ".DS_Store", "eval_9.txt", "logs/a", "v12/a"])
def test_repair_moves_what_the_loader_would_trip_on_and_never_deletes_it(stray, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    (run / "checkpoints" / stray).parent.mkdir(exist_ok=True)
    (run / "checkpoints" / stray).write_text("mine")
    (run / "checkpoints/eval_2.txt").write_text("in nobody's way")
    assert stray.partition("/")[0] in a.findings(run)["unsafe-resume"]
    assert a.latest(run) == saves[-1]
    before = tree(run)
    cli("repair", run, *a.APPLY)
    assert a.loaded(run) == saves[-1] and (run / "checkpoints/eval_2.txt").exists()
    cli("undo", run, *a.APPLY)
    assert tree(run) == before
    cli("repair", run, *a.APPLY)
    cli("empty-trash", run)
    assert list(run.glob(f".ckptctl/trash/*/checkpoints/{stray}"))


@pytest.mark.parametrize("is_copy", [True, False])
def test_what_may_be_a_save_beside_the_saves_moves_only_when_asked(is_copy, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    best = run / "checkpoints/best"
    if is_copy:
        shutil.copytree(saves[1], best)
    else:
        best.write_bytes(bytes(1 << 20))
    cli("repair", run, *a.APPLY, code=4)
    assert best.exists()
    cli("repair", run, "--to", 3, *a.APPLY)
    assert a.loaded(run) == saves[-1]


def test_deepspeed_counts_the_steps_where_there_is_no_scheduler(tmp_path):
    run, saves = a.copy("deepspeed", tmp_path, 0)
    h.remove(run, "*/checkpoint_0", "*/*/scheduler.bin")
    saves[3].rename(saves[0])
    assert a.latest(run) == saves[0]


def test_latest_lists_only_the_ends_of_a_long_run_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "FEW", 0)
    saves = project(tmp_path, dict.fromkeys(range(11), 30) | {11: 40})
    listed, real = [], LocalStorage.list
    monkeypatch.setattr(
        LocalStorage, "list", lambda *given: listed.append(given[1]) or real(*given)
    )
    assert a.latest(tmp_path) == a.latest(tmp_path / "checkpoints") == saves[-1]
    assert str(saves[5]) not in listed
    (tmp_path / "checkpoints/notes").touch()
    assert "no digits: notes" in cli("latest", tmp_path).stderr
    run, saves = a.copy("resumed", tmp_path / "other")
    assert a.latest(run) == saves[-1]


def test_repair_says_what_to_do_with_a_link_that_the_loader_would_trip_on(tmp_path):
    run, saves = a.copy("auto", tmp_path)
    (run / "checkpoints/latest").symlink_to(saves[-1])
    assert f"a link. Move it into {run}," in cli("repair", run, *a.APPLY, code=5).stderr


@pytest.mark.parametrize(("counts", "new"), [({2: 30, 3: 40}, 0), ({2: 30, 3: 40, 0: 50}, 1)])
def test_a_save_that_a_resumed_job_has_just_begun_stays_under_a_pruned_name(counts, new, tmp_path):
    project(tmp_path, {new: 30, 4: 40})
    cli("prune", tmp_path, *a.PRUNE)
    project(tmp_path, counts)
    (begun := tmp_path / f"checkpoints/checkpoint_{new}").mkdir()
    cli("prune", tmp_path, "--keep-last", 1, "--apply")
    assert begun.exists()


def test_a_new_scheduler_is_no_restart_while_the_optimizer_goes_on(tmp_path):
    saves = project(tmp_path, {0: 50, 1: 60})
    shutil.copy2(a.RUNS / "resumed/checkpoints/checkpoint_2/scheduler.bin", saves[1])
    assert a.latest(tmp_path) == saves[1]


@pytest.mark.parametrize(("apart", "newest"), [(600, 2), (-600, 1)])
def test_a_job_that_went_back_and_numbered_on_is_no_restart(apart, newest, tmp_path):
    saves = project(tmp_path, {2: 50, 3: 60, 4: 40})
    for at, save in enumerate(saves):
        h.date(save, h.START + apart * at)
    assert a.latest(tmp_path) == saves[newest]


def test_a_job_that_names_its_saves_by_step_may_keep_other_files_beside_them(tmp_path):
    saves = project(tmp_path, {500: 50, 1000: 30})
    h.date(saves[1], h.START + 600)
    (tmp_path / "checkpoints/train.log").touch()
    for _ in range(2):
        assert a.latest(tmp_path) == saves[1] and not a.findings(tmp_path)
        cli("prune", tmp_path, *a.PRUNE)


def test_lineage_shows_each_launch_and_no_lost_work(tmp_path):
    project(tmp_path, {0: 30, 1: 30, 4: 30, 5: 40})
    cli("prune", tmp_path, "--keep-last", 2, *a.APPLY)
    project(tmp_path, {2: 50, 0: 60})
    shown = cli("lineage", "show", tmp_path).stdout
    assert "steps 4 to 5" in shown and shown.count("numbers that started again") == 2
    assert "abandoned" not in shown and "rollback" not in shown


@pytest.mark.parametrize("name", ["custom_checkpoint_0.pkl", "scheduler.bin"])
def test_a_count_that_began_again_does_not_hide_the_newest_work(name, tmp_path):
    """A step within the epoch, or a scheduler that the resume did not restore."""
    saves = project(tmp_path, {2: 30, 3: 40, 0: 50, 1: 60})
    for save, source in zip(saves, (0, 1, 2, 3), strict=True):
        shutil.copy(a.RUNS / f"resumed/checkpoints/checkpoint_{source}/scheduler.bin", save / name)
        h.date(save, h.START)
    cli("prune", tmp_path, *a.PRUNE)
    if name == "scheduler.bin":  # which is also how a new optimizer looks
        assert "rollback" in a.findings(tmp_path) and a.left(saves) == saves
    else:
        assert a.latest(tmp_path) == saves[-1]


def test_numbers_that_only_look_like_steps_do_not_lose_the_newest_work(tmp_path):
    saves = project(tmp_path, {100: 40, 50: 60})  # rotation has left these two
    assert "rollback" in a.findings(tmp_path)
    cli("prune", tmp_path, *a.PRUNE)
    assert a.left(saves) == saves


def test_a_new_optimizer_under_a_registered_scheduler_is_no_restart(tmp_path):
    saves = project(tmp_path, {0: 50, 1: 60, 2: 30, 3: 40})
    for save, source in zip(saves, a.ORDER["resumed"], strict=True):
        h.remove(save, "scheduler.bin")
        shutil.copy(a.RUNS / "resumed" / source / "scheduler.bin", save / "custom_checkpoint_0.pkl")
        h.date(save, h.START + 600 * saves.index(save))
    assert a.latest(tmp_path) == saves[-1]
    cli("prune", tmp_path, *a.PRUNE)
    assert a.left(saves) == saves
