"""Nothing of ckptctl's appears beside automatically named saves, not even for a moment."""

import os
import shutil

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import LocalStorage
from tests.formats import accelerate_runs as a
from tests.formats import helpers as h
from tests.support import cli, cli_json, tree


@pytest.fixture
def watch(monkeypatch):
    """Look at these folders after each system call that can make a name."""
    folders, seen = [], set()

    def watched(real):
        def call(*args, **kwargs):
            result = real(*args, **kwargs)
            seen.update(name for folder in folders for name in os.listdir(folder))
            return result

        return call

    for name in "mkdir", "open", "rename", "replace":
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    yield folders.append
    assert folders and all(name.startswith("checkpoint_") for name in seen), seen


def write_everything(path, saves, tmp_path, code):
    """Each command that writes. Verify goes on without its record."""
    manifest, other = tmp_path / "manifest.txt", tmp_path / "other"
    manifest.write_text("seed=1\n")
    other.mkdir()
    h.rot(saves[-1] / "optimizer.bin")
    cli("verify", path, code=None)
    cli("pin", path, 0, code=code)
    cli("lineage", "attach", path, manifest, code=code)
    cli("lineage", "link", other, f"{path}@2", code=None)
    cli(
        "lineage",
        "link",
        path,
        f"{shutil.copytree(a.RUNS / 'steps', tmp_path / 'up')}@10",
        code=code,
    )
    cli("prune", path, *a.PRUNE, "--trash", "--formats", "all", code=code)
    cli("undo", path, *a.APPLY, code=code)
    cli("repair", path, *a.APPLY, code=code)
    cli("empty-trash", path, code=None)
    cli("unpin", path, 0, code=None)
    cli("prune", path, *a.PRUNE, "--formats", "all", code=code)


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("named", ["share", "share/auto", "share/auto/checkpoints"])
def test_every_name_of_the_run_writes_in_the_project(named, linked, watch, tmp_path):
    run, saves = a.copy("auto", tmp_path / "share")
    path = tmp_path / named
    if linked:
        (path := tmp_path / "link").symlink_to(tmp_path / named)
    watch(run / "checkpoints")
    write_everything(path, saves, tmp_path, 0)
    assert a.left(saves) == [saves[2]] == [a.loaded(run)]
    assert not list(run.glob(".ckptctl/trash/*/checkpoints/*/*"))
    assert len(cli_json("log", path)["changes"]) == 7


def test_one_save_is_a_part_of_the_project_where_its_damage_is_recorded(watch, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    watch(run / "checkpoints")
    write_everything(saves[-1], saves, tmp_path, 2)
    assert a.latest(run) == saves[-2]


@pytest.mark.parametrize("named", ["auto", "auto/checkpoints", "disk"])
def test_saves_with_no_project_of_their_own_are_only_read(named, watch, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "disk"))
    watch(tmp_path / "disk")
    assert a.latest(tmp_path / named).resolve() == saves[-1].resolve()
    assert "disk/checkpoints" in cli("pin", tmp_path / named, 1, code=5).stderr
    write_everything(tmp_path / named, saves, tmp_path, None)
    assert a.left(saves) == saves


def test_a_link_to_a_folder_named_checkpoints_leads_to_its_project(watch, tmp_path):
    run, saves = a.copy("auto", tmp_path / "disk")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/checkpoints").symlink_to(run / "checkpoints")
    watch(run / "checkpoints")
    assert f"instead: {run}." in cli("pin", tmp_path / "job", 1, code=5).stderr
    cli("pin", run, 1)
    cli("prune", tmp_path / "job/checkpoints", *a.PRUNE)
    assert a.left(saves) == [saves[1], saves[3]]


def test_a_killed_first_save_behind_a_link_is_left_alone(watch, tmp_path):
    (tmp_path / "disk/checkpoint_0").mkdir(parents=True)
    (tmp_path / "checkpoints").symlink_to(tmp_path / "disk")
    watch(tmp_path / "disk")
    cli("repair", tmp_path / "checkpoints", "--allow-fresh-start", *a.APPLY, code=None)


def test_a_folder_that_a_fresh_start_emptied_stays_empty(tmp_path):
    (tmp_path / "checkpoints/checkpoint_0").mkdir(parents=True)
    cli("repair", tmp_path / "checkpoints", "--allow-fresh-start", *a.APPLY, code=3)
    assert not os.listdir(tmp_path / "checkpoints")


@pytest.mark.parametrize(("beside", "code"), [("README", 0), (".DS_Store", 5), ("log1", 5)])
def test_a_job_with_names_of_its_own_shows_by_a_name_with_no_digits(beside, code, tmp_path):
    run = a.copy("auto", tmp_path)[0].joinpath("checkpoints").rename(tmp_path / "out")
    (run / beside).touch()
    cli("prune", run, *a.PRUNE, code=code)
    assert len([*run.glob("checkpoint_*")]) == (4 if code else 1)


def test_a_project_that_cannot_be_written_is_refused(watch, tmp_path, monkeypatch):
    run, saves = a.copy("auto", tmp_path)

    def refuse(self, root, path, data):
        raise StorageError(f"Cannot write {path}: Permission denied.")

    monkeypatch.setattr(LocalStorage, "mark", refuse)
    watch(run / "checkpoints")
    assert f"{run}/.ckptctl" in cli("prune", run / "checkpoints", *a.PRUNE, code=5).stderr
    assert a.left(saves) == saves


@pytest.mark.parametrize("where", [".", "trainer"])
def test_another_run_in_the_project_keeps_its_name_and_the_folder_names_this_one(where, tmp_path):
    run, saves = a.copy("auto", tmp_path)
    shutil.copytree(h.copy("hf-1rank", tmp_path), run / where, dirs_exist_ok=True)
    assert a.latest(run) == run / where / "checkpoint-40"
    cli("prune", run, *a.PRUNE, "--trash")
    assert a.left(saves) == saves
    cli("prune", run / "checkpoints", *a.PRUNE, "--trash")
    cli("empty-trash", run / "checkpoints")
    assert a.left(saves) == saves[-1:]
    cli("undo", run, *a.APPLY)
    assert len([*(run / where).glob("checkpoint-*")]) == 4


def test_records_made_before_the_first_save_hold_and_repair_says_to_move_them(tmp_path):
    run, saves = a.copy("auto", tmp_path)
    cli("pin", run, 1)
    (run / ".ckptctl").rename(run / "checkpoints/.ckptctl")
    assert ".ckptctl" in a.findings(run)["unsafe-resume"]
    assert f"into {run}," in cli("repair", run, *a.APPLY, code=5).stderr
    cli("prune", run, *a.PRUNE)
    assert a.left(saves) == [saves[1], saves[3]]


def test_a_renamed_copy_of_the_project_has_its_pins(tmp_path):
    run, _ = a.copy("auto", tmp_path)
    cli("pin", run / "checkpoints", 1)
    before, copy = tree(run), shutil.copytree(run, tmp_path / "copy")
    cli("prune", copy, *a.PRUNE)
    assert sorted(os.listdir(copy / "checkpoints")) == ["checkpoint_1", "checkpoint_3"]
    assert tree(run) == before


def test_a_run_beside_the_saves_keeps_its_files_its_name_and_its_pins(tmp_path):
    run, _ = a.copy("auto", tmp_path)
    folder = run / "checkpoints"
    shutil.copytree(h.copy("verl-ppo", tmp_path), folder, dirs_exist_ok=True)
    h.remove(folder, "global_step_[1-4]0")
    assert a.latest(folder).name == "global_step_50"
    assert "another run's" in cli("repair", run, "--formats", "accelerate", code=4).stderr
    cli("pin", folder, 50)
    cli("unpin", run, 50, "--formats", "accelerate", code=None)
    assert (folder / ".ckptctl/pins/50.json").exists()


@pytest.mark.parametrize(("stride", "code"), [(500, 0), (10, 5)])
def test_a_job_with_names_of_its_own_shows_by_numbers_that_are_steps(stride, code, tmp_path):
    for number in 1, 2:
        source = a.RUNS / f"auto/checkpoints/checkpoint_{number}"
        shutil.copytree(source, tmp_path / f"checkpoint_{number * stride}")
    cli("prune", tmp_path, *a.PRUNE, "--trash", code=code)
    if code == 0:  # one save is left, and now only the records show it
        cli("undo", tmp_path, *a.APPLY)


@pytest.mark.parametrize("linked", [False, True])
def test_an_empty_folder_gets_a_warning_and_a_first_save_a_refusal(linked, tmp_path):
    (folder := tmp_path / "checkpoints").mkdir()
    if linked:
        folder.symlink_to(folder.rename(tmp_path / "disk"))
    (manifest := tmp_path / "manifest.txt").write_text("seed=1\n")
    parent = a.copy("steps", tmp_path)[0]
    # The first release allowed this, and nothing shows yet which trainer will save there.
    assert "Accelerate" in cli("lineage", "link", folder, f"{parent}@10").stderr
    shutil.rmtree(folder / ".ckptctl")
    (folder / "checkpoint_0").mkdir()  # the first save has begun, with a hook's file
    shutil.copy(parent / "step_10/optimizer.bin", folder / "checkpoint_0/ema.pt")
    cli("lineage", "attach", folder, manifest, code=5)
    (folder / ".gitkeep").touch()
    cli("lineage", "attach", folder, manifest)


def test_a_stray_behind_a_link_makes_no_room_for_records(tmp_path):
    run, _ = a.copy("auto", tmp_path)
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "disk"))
    (tmp_path / "disk/notes").touch()
    assert "notes" in cli("repair", run).stdout  # and is not taken for another run's
    cli("pin", run, 1, code=5)
    assert not (tmp_path / "disk/.ckptctl").exists()


def test_pin_says_that_it_does_not_move_with_the_saves_alone(tmp_path):
    run, _ = a.copy("auto", tmp_path)
    assert f"kept in {run}." in cli("pin", run / "checkpoints", 1).stderr
    assert "kept in" not in cli("pin", a.copy("steps", tmp_path)[0], 10).stderr


def test_prune_does_not_call_a_project_empty_whose_saves_are_behind_a_link(tmp_path):
    run, _ = a.copy("auto", tmp_path)
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "disk"))
    assert "Nothing has been saved" not in cli("prune", run, *a.PRUNE, code=2).stderr


def test_a_resume_beside_one_high_number_is_not_taken_for_steps(tmp_path):
    for number, source in (57, 2), (0, 3):
        save = a.RUNS / f"auto/checkpoints/checkpoint_{source}"
        shutil.copytree(save, tmp_path / f"checkpoint_{number}")
    cli("pin", tmp_path, 0, code=5)
    assert not (tmp_path / ".ckptctl").exists()


@pytest.mark.parametrize("name", ["checkpoint_1.json", "checkpoint_000001/a", "checkpoint_500/a"])
def test_names_that_are_not_automatic_ones_do_not_stop_a_link(name, tmp_path):
    (file := tmp_path / "checkpoints" / name).parent.mkdir(parents=True)
    file.touch()
    parent = a.copy("steps", tmp_path)[0]
    cli("lineage", "link", tmp_path / "checkpoints", f"{parent}@10")


@pytest.mark.parametrize(
    ("fixture", "save"), [("hf-1rank", "checkpoint-10"), ("dcp-2rank", "step-10")]
)
def test_a_pruned_save_stays_pruned_when_the_user_takes_their_file_out(fixture, save, tmp_path):
    run = h.copy(fixture, tmp_path)
    (notes := run / save / "notes.txt").write_text("mine")
    cli("prune", run, *a.PRUNE)
    notes.unlink()
    assert not a.findings(run)
