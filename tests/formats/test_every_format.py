"""What holds for every trainer that saves a directory per step."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import runs
from ckptctl.model import Depth
from ckptctl.storage import Tree
from tests.formats import helpers as h

MAIN = ["dcp-2rank", "hf-2rank", "verl-ppo"]
every_run = pytest.mark.parametrize("name", h.NAMES)
every_format = pytest.mark.parametrize("name", MAIN)


@every_run
def test_what_the_trainer_wrote_is_whole_and_all_its_own(name):
    run = h.scan(h.RUNS / name, Depth.data)
    newest = h.saves(h.RUNS / name)[-1]
    assert h.problems(run) == {}
    assert run.series[0].pointer == str(newest)
    assert h.latest(run) == h.step_of(newest)
    [save] = run.checkpoints[-1].saves
    assert sorted(Path(file.path) for file in save.files) == h.files(newest)
    assert save.timestamp is None and run.checkpoints[-1].estimated


@every_run
@pytest.mark.parametrize("damage", [Path.unlink, h.cut, lambda path: h.rewrite(path, b"")])
def test_each_needed_file_is_needed(name, damage, tmp_path):
    path = h.copy(name, tmp_path)
    *_, previous, newest = h.saves(path)
    for file in h.needed(newest):
        data = file.read_bytes()
        damage(file)
        run = h.scan(path)
        assert h.latest(run) == h.step_of(previous), file
        assert list(h.problems(run)) == [h.step_of(newest)]
        assert str(file.relative_to(path)) in h.problems(run)[h.step_of(newest)]
        file.write_bytes(data)


@every_run
def test_the_depth_files_sees_a_missing_file_and_state_sees_nothing(name, tmp_path):
    path = h.copy(name, tmp_path)
    newest = h.saves(path)[-1]
    for file in h.needed(newest):
        file.rename(tmp_path / "away")
        assert list(h.problems(h.scan(path, Depth.files))) == [h.step_of(newest)], file
        assert h.problems(h.scan(path, Depth.state)) == {}
        (tmp_path / "away").rename(file)


@every_format
def test_only_data_sees_a_flipped_byte(name, tmp_path):
    path = h.copy(name, tmp_path)
    newest = h.saves(path)[-1]
    for file in (f for f in h.needed(newest) if f.suffix in (".pt", ".pth", ".distcp")):
        at = file.read_bytes().index(b"\x80\x02") + 2  # in the first member, data.pkl
        h.flip(file, at)
        assert h.problems(h.scan(path)) == {}
        [message] = h.problems(h.scan(path, Depth.data)).values()
        assert file.name in message and "CRC" in message
        h.flip(file, at)


@every_run
def test_every_stage_of_a_deletion_is_seen_and_disturbs_no_other_save(name, tmp_path):
    path = h.copy(name, tmp_path)
    before = h.scan(path)
    doomed = before.checkpoints[-2]
    [save] = doomed.saves
    left = [file.path for file in save.files]
    for target in [*left, *save.directories[:-1]]:
        os.rmdir(target) if os.path.isdir(target) else os.unlink(target)
        left = left[1:]
        run = h.scan(path, Depth.files)
        assert [c.step for c in run.checkpoints if not c.consistent] == [doomed.step]
        assert {file.path for file in h.at(run, doomed.step).saves[0].files} == set(left)
        assert (h.latest(run), h.holds(run), h.codes(run)) == (
            h.latest(before),
            h.holds(before),
            [],
        )


@every_format
def test_the_users_files_are_strangers_and_alone_are_no_save(name, tmp_path):
    path = h.copy(name, tmp_path)
    directory = h.saves(path)[-2]
    theirs = [directory / "eval" / "model.safetensors", directory / "notes.txt"]
    theirs[0].parent.mkdir()
    for file in theirs:
        file.write_text("mine")
    [save] = h.scan(path).checkpoints[-2].saves
    assert save.whole and [f.path for f in save.user_files] == [str(file) for file in theirs]
    for file in save.files:
        os.unlink(file.path)
    for empty in save.directories[:-1]:
        os.rmdir(empty)
    run = h.scan(path)
    assert h.problems(run) == {} and save.step not in [c.step for c in run.checkpoints]


@every_format
def test_saves_that_are_or_hold_links_are_kept(name, tmp_path):
    path = h.copy(name, tmp_path)
    *_, linked, holding, _ = h.saves(path)
    for moved in linked, h.needed(holding)[-1]:
        moved.symlink_to(moved.rename(tmp_path / moved.name))
    (holding / "loop").symlink_to(path)
    run = h.scan(path)
    assert h.problems(run) == {}
    assert list(h.holds(run)) == [h.step_of(linked), h.step_of(holding)]
    assert h.at(run, h.step_of(holding)).saves[0].user_files[0].path == str(holding / "loop")


@every_format
def test_file_times_warn_and_keep_but_never_move_the_resume_point(name, tmp_path):
    path = h.copy(name, tmp_path)
    *_, late, higher, newest = h.saves(path)
    h.date(late, h.START + 86400)
    run = h.scan(path)
    assert h.codes(run) == ["rollback"]
    assert list(h.holds(run)) == [h.step_of(save) for save in (late, higher, newest)]
    assert h.latest(run) == h.step_of(newest)


@every_format
def test_a_save_partly_written_again_warns_and_keeps_the_one_before(name, tmp_path):
    path = h.copy(name, tmp_path)
    *_, previous, newest = h.saves(path)
    h.date(Path(h.scan(path).checkpoints[-1].saves[0].files[0].path), h.START + 60 * 50)
    h.date(h.needed(newest)[1], h.START + 86400)
    run = h.scan(path)
    assert h.codes(run) == ["mixed-attempts"] and list(h.holds(run)) == [h.step_of(previous)]


def test_thinning_a_run_does_not_hide_a_rewritten_save(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    for old, step in (30, 300), (40, 600):
        h.date(path / f"checkpoint-{old}", h.START + 60 * step)
        (path / f"checkpoint-{old}").rename(path / f"checkpoint-{step}")
    h.date(path / "checkpoint-20/optimizer.pt", h.START + 60 * 35)
    assert list(h.holds(h.scan(path))) == [10]


@every_format
def test_a_fingerprint_follows_a_renamed_copy_and_no_other_step(name, tmp_path):
    def fingerprints(path):
        run = h.scan(path)
        check = h.FORMATS[run.format].check_index
        return [check(h.STORAGE, c.saves[0]).fingerprint for c in run.checkpoints]

    known = fingerprints(h.RUNS / name)
    assert None not in known and len(set(known)) == len(known)
    renamed = shutil.copytree(h.saves(h.RUNS / name)[-1], tmp_path / "final")
    assert fingerprints(renamed) == known[-1:]


@every_format
def test_one_named_save_is_a_part_of_its_run(name):
    save = h.saves(h.RUNS / name)[-2]
    [site] = h.sites(save)
    assert (site.path, site.part_of) == (str(save), str(save.parent))
    run = h.scan(save)
    assert [c.step for c in run.checkpoints] == [h.step_of(save)] == [h.latest(run)]


@every_run
def test_peek_agrees_with_load_or_declines(name, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "FEW", 0)
    path = h.copy(name, tmp_path)
    [site] = h.sites(path)
    peek = h.FORMATS[site.format].peek
    quick = peek(Tree(h.STORAGE), site, Options(resume_only=True))
    if name in ("dcp-empty-shard", "hf-model-only"):
        assert quick is None
    else:
        assert quick.checkpoints[-1].saves == h.scan(path, resume_only=True).checkpoints[-1].saves
    h.needed(h.saves(path)[-1])[1].unlink()
    assert peek(Tree(h.STORAGE), site, Options(resume_only=True)) is None


@pytest.mark.parametrize(
    ("save", "format"),
    [("step-5", "dcp"), ("checkpoint-5", "huggingface"), ("global_step_5", "verl")],
)
def test_an_empty_save_is_not_nothing_saved(save, format, tmp_path):
    (tmp_path / save).mkdir()
    run = h.scan(tmp_path)
    assert (run.format, h.problems(run)) == (format, {5: f"{save} is an empty directory"})


@pytest.mark.parametrize(
    "names",
    [
        "step-5/ckpt-5.index step-5/checkpoint",
        "checkpoint-5/saved_model.pb",
        "checkpoint ckpt-1.index checkpoint-5/.keep",
        "checkpoint-5/model.safetensors checkpoint-5/random_states_0.pkl",
        "latest global_step5/mp_rank_00_model_states.pt",
        "global_step_5/mp_rank_00_model_states.pt",
        f"{h.POINTER} iter_0000005/.metadata iter_0000005/__0_0.distcp",
        "iter_0000005/.metadata iter_0000005/__0_0.distcp iter_0000005/metadata.json",
        "1/.metadata 2/.metadata",
        "trainer_state.json model.safetensors training_args.bin",
    ],
)
def test_other_trainers_directories_are_not_claimed(names, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("5")
    assert h.sites(tmp_path) == []


def test_another_trainers_directory_inside_a_run_is_left_to_the_walk(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    (path / "step-5").mkdir()
    (path / "step-5" / "ckpt-5.index").write_text("x")
    assert h.sites(path)[0].members == ("step-10", "step-20", "step-30", "step-40")


@pytest.mark.parametrize(
    ("directory", "imported"),
    [("iter_ckpt_rank_00", set()), ("step-5", {"dcp"}), ("global_step5", {"dcp"})],
)
def test_a_format_is_imported_only_once_a_name_fits(directory, imported, tmp_path):
    (tmp_path / directory).mkdir()
    code = (
        "import sys; from ckptctl.formats import registry, base; from ckptctl import storage as s\n"
        "registry.detect(s.Tree(s.LocalStorage()), sys.argv[1], base.Options())\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert set(re.findall(r"ckptctl\.formats\.(dcp|verl|huggingface)\b", loaded)) == imported
