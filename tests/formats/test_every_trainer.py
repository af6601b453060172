"""What holds for the runs of every trainer, seen through the commands."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats import helpers as h
from tests.formats.trainers import SPECIMENS
from tests.support import cli, cli_json, copy_run, tree

NOW = ("--apply", "--stopped")
every_trainer = pytest.mark.parametrize("one", SPECIMENS.values(), ids=SPECIMENS)


def step(run, *options):
    return cli_json("latest", run, *options)["step"]


def listed(run, *options):
    [found] = cli_json("ls", run, *options)["runs"]
    return {c["step"]: c["status"] for c in found["checkpoints"]}


@pytest.fixture
def share(tmp_path):
    for name, one in SPECIMENS.items():
        one.copy(tmp_path / "share" / name)
    h.copy("hf-1rank", tmp_path / "share")
    copy_run("multi-shard", tmp_path / "share")
    return tmp_path / "share"


@every_trainer
def test_what_the_trainer_wrote_is_whole_and_all_read(one, tmp_path):
    run = one.copy(tmp_path / "run")
    report = cli_json("verify", run)
    [found] = report["runs"]
    assert (found["format"], found["latest"]["step"]) == (one.format, one.steps[-1])
    assert [f for f in found["findings"] if f["severity"] != "info"] == report["unread"] == []
    for depth in "state", "files", "index":
        assert listed(run, "--check", depth) == dict.fromkeys(one.steps, "consistent")


@every_trainer
@pytest.mark.parametrize(
    "harm", [Path.unlink, h.cut, lambda file: h.rewrite(file, b"")], ids=["gone", "cut", "empty"]
)
def test_latest_falls_back_from_each_harmed_file_and_says_why(one, harm, tmp_path):
    run = one.copy(tmp_path / "run")
    *_, previous, newest = one.steps
    needed = one.needs(run, newest)
    assert needed
    for file in needed:
        data, when = file.read_bytes(), file.stat().st_mtime
        harm(file)
        found = cli_json("latest", run)
        assert found["step"] == previous, file
        if one.files(run, newest):
            assert [skipped["step"] for skipped in found["skipped"]] == [newest], file
        file.write_bytes(data)
        h.date(file, when)


@every_trainer
def test_trash_and_repair_are_undone_to_the_byte(one, tmp_path):
    run = one.copy(tmp_path / "run")
    before = tree(run)
    cli("prune", run, "--keep-last", 1, "--trash", *NOW)
    assert one.present(run) == [one.steps[-1]]
    cli("undo", run, *NOW)
    cli("repair", run, "--to", one.steps[1], *NOW)
    assert step(run) == one.steps[1]
    assert "would not resume" not in cli("latest", run).stderr
    cli("undo", run, *NOW)
    assert (tree(run), step(run)) == (before, one.steps[-1])


@every_trainer
def test_a_pin_a_link_and_the_users_file_stay_and_the_log_shows_the_rest(one, tmp_path):
    run = one.copy(tmp_path / "run")
    first, second, *_ = one.steps
    cli("pin", run, first)
    (link := run / "chosen").symlink_to(one.paths(run, second)[0])
    cli("prune", run, "--keep-last", 1, *NOW)
    assert one.present(run) == [first, second, one.steps[-1]]
    link.unlink()
    place = one.paths(run, second)[0]
    (notes := (place if place.is_dir() else run) / "notes.txt").write_text("mine")
    cli("prune", run, "--keep-last", 1, "--trash", *NOW)
    assert cli_json("empty-trash", run)["bytes"] > 0
    assert notes.exists() and {*one.files(run, second)} <= {notes}
    assert [c["steps"] for c in cli_json("log", run)["changes"]][-2:] == [[second], [second]]
    assert cli_json("verify", run)["runs"][0]["latest"]["step"] == one.steps[-1]


@every_trainer
def test_a_run_with_no_whole_save_is_neither_pruned_nor_started_afresh(one, tmp_path):
    run = one.copy(tmp_path / "run")
    for number in one.steps:
        for file in one.needs(run, number):
            h.cut(file)
    before = tree(run)
    cli("latest", run, code=4)
    assert cli("prune", run, "--keep-last", 1, *NOW, code=None).exit_code in (4, 5)
    assert tree(run) == before


def test_every_command_reads_a_mixed_folder(share, tmp_path):
    runs = cli_json("verify", share)["runs"]
    formats = ["huggingface", "tensorflow", *(one.format for one in SPECIMENS.values())]
    assert sorted(run["format"] for run in runs) == sorted(formats)
    for command in "ls", "drift", "audit":
        assert len(cli_json(command, share)["runs"]) == len(runs)
    cli("report", share, "-o", tmp_path / "page.html", "--keep-last", 1, "--formats", "all")
    page = (tmp_path / "page.html").read_text()
    assert all(name in page for name in SPECIMENS)
    for name in SPECIMENS:
        cli("lineage", "link", share / name, f"{share}/hf-1rank@10")
        assert "hf-1rank" in cli("lineage", "show", share / name).stdout
    cli("prune", share, "--keep-last", 1, "--formats", "all", *NOW)
    assert [run["latest"] for run in cli_json("verify", share)["runs"]] == [
        run["latest"] for run in runs
    ]
    assert all(one.present(share / name) == [one.steps[-1]] for name, one in SPECIMENS.items())


def test_no_trainer_is_imported_and_nothing_is_unpickled(share):
    code = (
        "import sys; from ckptctl.cli import main\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and print('unpickled'))\n"
        "try: main(['verify', sys.argv[1]])\n"
        "finally: print('loaded:', *set(sys.argv[2:]) & set(sys.modules))"
    )
    heavy = ["torch", "jax", "h5py", "keras", "tensorflow", "tensorstore", "deepspeed"]
    output = subprocess.check_output([sys.executable, "-c", code, share, *heavy], text=True)
    assert output.splitlines()[-1] == "loaded:" and "unpickled" not in output


@every_trainer
def test_a_copy_that_lost_its_times_keeps_its_resume_point(one, tmp_path):
    run = one.copy(tmp_path / "run")
    copy = shutil.copytree(run, tmp_path / "copy")
    for number in one.steps:
        for path in one.paths(copy, number):
            h.date(path, h.START - 600 * number)
    assert step(copy) == one.steps[-1]
    cli("prune", copy, "--keep-last", 1, *NOW)
    assert one.steps[-1] in one.present(copy)
