"""Megatron's two pointers, and its release."""

import shutil
import zipfile

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import LocalStorage
from tests.formats import helpers as h
from tests.formats import megatron_runs as m
from tests.formats.megatron_runs import STATE_POINTER
from tests.support import cli, cli_json, tree

APPLY = ("--apply", "--stopped")


@pytest.fixture
def path(tmp_path):
    return m.copy("train-state", tmp_path)


def point_state(path, step):
    h.rewrite(path / STATE_POINTER, (path / f"iter_{step:07d}/train_state.pt").read_bytes())


def both_name(path, step):
    copied = (path / f"iter_{step:07d}/train_state.pt").read_bytes()
    pointers = (path / h.POINTER).read_text(), (path / STATE_POINTER).read_bytes()
    return pointers == (str(step), copied)


def test_a_repair_moves_both_and_undo_restores_both(path):
    h.cut(path / "iter_0000006/__1_0.distcp")
    before = tree(path)
    assert STATE_POINTER in cli("repair", path).stdout and tree(path) == before
    cli("repair", path, *APPLY)
    assert both_name(path, 4) and cli_json("latest", path)["step"] == 4
    cli("undo", path, *APPLY)
    assert tree(path) == before


def test_the_train_state_overrides_the_text_tracker(path):
    h.rewrite(path / h.POINTER, b"2")
    result = cli("latest", path, "--step")
    assert result.stdout == "6\n" and "names iter_0000002" in result.stderr
    m.prune(path, "--include-doubtful")
    assert m.steps(path) == [2, 6]
    cli("repair", path, *APPLY)
    assert both_name(path, 6)


def test_saves_that_only_the_text_tracker_reached_are_given_up_only_when_asked(path):
    point_state(path, 4)
    assert cli_json("latest", path)["step"] == 4
    assert "--to 6" in cli("repair", path, *APPLY, code=4).stderr
    cli("repair", path, "--to", 6, *APPLY)
    assert both_name(path, 6)


@pytest.mark.parametrize("content", [None, b"", b"six"])
def test_a_bad_text_tracker_is_a_warning_beside_the_train_state(content, path):
    (path / h.POINTER).unlink()
    if content is not None:
        (path / h.POINTER).write_bytes(content)
    [finding] = m.scan(path).findings
    assert (finding.code, finding.severity) == ("bad-state", "warning")
    cli("repair", path, *APPLY)
    assert both_name(path, 6)


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04", m.model_file({"step": -1}, False)])
def test_a_bad_train_state_needs_a_repair(content, tracked, path):
    h.rewrite(path / STATE_POINTER, content)
    h.rewrite(path / h.POINTER, b"4") if tracked else (path / h.POINTER).unlink()
    run = m.scan(path)
    assert h.codes(run) == ["bad-state"] and STATE_POINTER in run.needs_repair
    cli("repair", path, *APPLY)
    assert both_name(path, 4 if tracked else 6)


def test_a_train_state_past_the_limit_is_refused(path):
    h.rewrite(path / STATE_POINTER, bytes(1_000_001))
    assert "past the limit" in cli("repair", path, *APPLY, code=None).stderr
    assert (path / STATE_POINTER).stat().st_size == 1_000_001


@pytest.mark.parametrize("state", [None, "iter_0000006"])
def test_with_no_train_state_to_copy_the_pointer_goes(state, path):
    (path / "iter_0000002/train_state.pt").unlink()
    if state:
        shutil.copy2(path / state / "train_state.pt", path / "iter_0000002")
    before = tree(m.age(path))
    cli("repair", path, "--to", 2, *APPLY)
    assert not (path / STATE_POINTER).exists() and cli_json("latest", path)["step"] == 2
    cli("undo", path, *APPLY)
    assert tree(path) == before


def test_a_store_takes_both_kinds_of_edit(path, s3_store):
    (path / "iter_0000002/train_state.pt").unlink()
    url, options = s3_store.upload(path, "run"), (*APPLY, *s3_store.args)
    for step in 4, 2:
        cli("repair", url, "--to", step, *options)
        copied = tree(path).get(f"iter_{step:07d}/train_state.pt")
        assert s3_store.tree("run").get(STATE_POINTER) == copied
        cli("undo", url, *options)
        assert s3_store.tree("run") == tree(path)


def test_a_repair_killed_between_the_pointers_is_finished_by_the_next(path, monkeypatch):
    h.cut(path / "iter_0000006/__1_0.distcp")
    before, real = tree(path), LocalStorage.replace

    def replace(self, root, target, *contents):
        if target.endswith(STATE_POINTER):
            raise StorageError("The disk has gone.")
        return real(self, root, target, *contents)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "replace", replace)
        assert cli("repair", path, *APPLY, code=None).exit_code
    assert (path / h.POINTER).read_text() == "4"
    cli("repair", path, *APPLY)
    assert both_name(path, 4)
    cli("undo", path, *APPLY)
    assert tree(path) == before


def test_a_pointer_shows_that_a_save_was_finished(path):
    h.remove(path, h.POINTER, "iter_000000[24]", "*/metadata.json")
    cli("repair", path, "--allow-fresh-start", *APPLY, code=4)


def test_a_pointer_to_nothing_falls_back(path):
    h.remove(path, "iter_0000006")
    assert h.problems(m.scan(path)) == {6: "iter_0000006 is missing"}
    cli("repair", path, *APPLY)
    assert both_name(path, 4)


def test_a_newer_non_persistent_save_is_told(path):
    inner = path / "non_persistent"
    shutil.copytree(path / "iter_0000004", inner / "iter_0000004")
    (inner / h.POINTER).write_text("4")
    assert h.codes(m.scan(path)) == []
    cli("repair", path, "--to", 2, *APPLY)
    assert "step 4 from non_persistent/" in cli("latest", path).stderr


@pytest.fixture
def released(tmp_path):
    path = m.copy("torch-dist", tmp_path)
    shutil.copytree(m.RUNS / "release/release", path / "release")
    return path


def test_the_release_always_stays_and_its_time_means_nothing(released):
    run = m.scan(released)
    assert (h.codes(run), h.problems(run), h.weights_only(run)) == ([], {}, [])
    m.prune(released, "--include-doubtful")
    assert m.steps(released) == [6] and (released / "release/metadata.json").exists()


def test_training_starts_again_from_the_release_only_when_asked(released):
    h.remove(released, "iter_*/.metadata")
    assert "is missing" in cli("latest", released, code=4).stderr
    cli("repair", released, "--to", 0, *APPLY)
    assert (released / h.POINTER).read_text() == "release"
    assert cli("latest", released).stdout.strip() == str(released / "release")


def test_a_damaged_release_is_no_first_save(tmp_path):
    path = m.copy("release", tmp_path)
    h.remove(path, h.POINTER, "release/metadata.json")
    cli("repair", path, "--allow-fresh-start", *APPLY, code=4)


def test_the_train_state_can_name_the_release(released):
    with zipfile.ZipFile(m.RUNS / "train-state" / STATE_POINTER) as source:
        members = {name: source.read(name) for name in source.namelist()}
    flag = max(name for name in members if "/data/" in name)
    (released / STATE_POINTER).write_bytes(h.archive(members | {flag: b"\x01"}))
    assert cli("latest", released).stdout.strip() == str(released / "release")
