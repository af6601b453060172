"""What was a checkpoint once is never taken for nothing, nor emptied unasked."""

import shutil

import pytest

from tests.changing.ends import APPLY, job, resume
from tests.changing.test_fresh_start import FRESH, every_format, killed_in_first_save, stays
from tests.formats import helpers as h
from tests.formats.test_jobs import shared
from tests.jobs import Job
from tests.support import cli, cli_json, tree

MARKERS = {
    "tensorflow": "iter_rank_00/*",
    "huggingface": "*/trainer_state.json",
    "dcp": "*/.metadata",
}


def trashed(run, pattern):
    return sorted(path.name for path in run.glob(f".ckptctl/trash/*/{pattern}"))


def test_a_world_that_grew_is_no_fresh_start(tmp_path):
    Job(tmp_path, keep=1).train(2000)
    Job(tmp_path, ranks=4)
    assert "had 2 ranks" in stays(tmp_path)
    assert cli_json("repair", tmp_path, *FRESH, "--world-size", 2)["step"] == 2000


@pytest.mark.parametrize(
    ("format", "seen_since"),
    [*((format, False) for format in MARKERS), ("tensorflow", True), ("huggingface", True)],
)
def test_what_the_index_saw_whole_is_no_fresh_start(format, seen_since, tmp_path):
    job(format, tmp_path, 1)
    cli("audit", tmp_path, code=None)
    h.remove(tmp_path, MARKERS[format])
    if seen_since:
        cli("audit", tmp_path, code=None)
    assert "the index has seen step 500 whole" in stays(tmp_path)
    cli("index", "--forget", tmp_path)
    cli("repair", tmp_path, *FRESH, code=3)


@pytest.mark.parametrize("format", ["tensorflow", "huggingface"])
def test_whole_weights_that_a_fresh_start_moved_are_never_emptied(format, tmp_path):
    trainer = job(format, tmp_path, 1)
    h.remove(tmp_path, MARKERS[format])
    weights = trainer.named(500, trainer.model)[0]
    cli("repair", tmp_path, *FRESH, code=3)
    resume(trainer, 0, saves=2)
    assert "The trash keeps" in cli("empty-trash", tmp_path).stderr
    assert trashed(tmp_path, weights)


@every_format
def test_after_a_fresh_start_the_trash_and_the_log_say_what_happened(format, tmp_path):
    killed_in_first_save(format, tmp_path)
    cli("repair", tmp_path, *FRESH, code=3)
    assert "stays" in cli("empty-trash", tmp_path).stderr
    assert "started afresh" in cli("log", tmp_path).stdout


def lose_every_save(run):
    for path in run.iterdir():
        if path.name != ".ckptctl":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@every_format
@pytest.mark.parametrize("record", ["prune", "pin", "child"])
def test_records_of_checkpoints_forbid_a_fresh_start(format, record, tmp_path):
    job(format, run := tmp_path / "run", 2)
    if record == "prune":
        cli("prune", run, "--keep-last", 1, *APPLY)
    elif record == "pin":
        cli("pin", run, 1000)
    else:
        (tmp_path / "child").mkdir()
        cli("lineage", "link", tmp_path / "child", f"{run}@1000")
    lose_every_save(run)
    for path in (run, tmp_path):
        assert "earlier checkpoints" in cli("latest", path, code=4).stderr
        assert "earlier checkpoints" in stays(path)
    killed_in_first_save(format, run)
    assert "earlier checkpoints" in stays(run)


def test_temporary_files_do_not_hide_the_records(tmp_path):
    Job(tmp_path, ranks=0).train(1000)
    cli("pin", tmp_path, 500)
    lose_every_save(tmp_path)
    (tmp_path / "ckpt-1500_temp").mkdir()
    (tmp_path / "ckpt-1500_temp/part-00000-of-00001.data-00000-of-00001").write_bytes(b"x")
    assert "earlier checkpoints" in cli("latest", tmp_path, code=4).stderr


def test_the_trash_is_not_called_another_format(tmp_path):
    job("huggingface", tmp_path, 2)
    cli("prune", tmp_path, "--keep-last", 1, "--trash", *APPLY)
    lose_every_save(tmp_path)
    message = cli("latest", tmp_path, code=4).stderr
    assert "ckptctl undo" in message and "another format" not in message
    before = trashed(tmp_path, "*/*")
    cli("empty-trash", tmp_path)
    assert trashed(tmp_path, "*/*") == before and not tree(tmp_path)


@pytest.mark.parametrize(
    ("torn", "to", "kept"),
    [
        ((), ("--to", 20), [40]),
        ((), ("--to", 10), [40]),
        ((), ("--to", 30), []),
        (("30/optimizer.pt", "40/optimizer.pt"), (), [40]),
        (("30/optimizer.pt", "40/model.safetensors"), (), [30, 40]),
        (("40/optimizer.pt",), ("--to", 20), [30, 40]),
    ],
)
def test_another_jobs_last_save_outlives_the_trash(torn, to, kept, tmp_path):
    run = shared(tmp_path, [10, 20])
    for name in torn:
        h.cut(run / f"checkpoint-{name}")
    message = cli("repair", run, *to, *APPLY).stderr
    assert "2 jobs share" in message and message.count("another job's last save") == len(kept)
    cli("empty-trash", run)
    assert trashed(run, "*") == [f"checkpoint-{step}" for step in kept]
