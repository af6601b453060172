import time

import pytest

from tests.jobs import Job, codes, latest, steps_on_disk
from tests.support import cli, cli_json, copy_run, tree


def pointers(run):
    return {path.read_text().split('"')[1].rpartition("-")[2] for path in run.rglob("checkpoint")}


def saves(run):
    return {name: data for name, data in tree(run).items() if not name.endswith("checkpoint")}


def test_every_pointer_moves_and_undo_puts_them_back(tmp_path):
    Job(tmp_path).train(1500).save(2000, only=[0, 1])
    before, files = tree(tmp_path), saves(tmp_path)
    assert len(cli_json("repair", tmp_path)["rewrite"]) == 2
    assert tree(tmp_path) == before
    cli("repair", tmp_path, "--apply")
    assert (pointers(tmp_path), saves(tmp_path), codes(tmp_path)) == ({"1500"}, files, ["unlisted"])
    assert "2000" not in (tmp_path / "checkpoint").read_text()
    assert "Nothing to repair" in cli("repair", tmp_path, "--apply").stdout
    cli("undo", tmp_path, "--apply")
    assert tree(tmp_path) == before


def test_what_a_repair_cut_off_never_joins_the_next_attempt(tmp_path):
    job = Job(tmp_path, keep=4).train(2000)
    cli("repair", tmp_path, "--to", 1000, "--apply")
    job.restart(1000, pause=0).save(1500, only=[0])
    job.file(1, 1000).unlink()
    assert latest(tmp_path) == 500
    assert "written since" in cli("undo", tmp_path, "--apply", code=5).stderr


def test_cut_saves_stay_until_asked_for_and_can_be_gone_back_to(tmp_path):
    Job(tmp_path).train(2500)
    cli("repair", tmp_path, "--to", 1000, "--apply")
    cli("prune", tmp_path, "--keep-last", 1, "--include-unlisted", "--apply")
    assert steps_on_disk(tmp_path) == [1000, 1500, 2000, 2500]
    cli("repair", tmp_path, "--to", 2000, "--apply")
    assert (latest(tmp_path), pointers(tmp_path)) == (2000, {"2000"})
    cli("prune", tmp_path, "--keep-last", 1, "--include-abandoned", "--apply")
    assert steps_on_disk(tmp_path) == [2000]


def test_an_accidental_restart_is_taken_back(tmp_path):
    run = copy_run("rollback", tmp_path)
    cli("repair", run, "--to", 4000, "--apply")
    assert (latest(run), pointers(run), codes(run)) == (4000, {"4000"}, ["unlisted"])


def test_moved_paths_become_relative(tmp_path):
    run = copy_run("v1-saver", tmp_path)
    cli("repair", run, "--apply", "--stopped")
    assert "/" not in (run / "checkpoint").read_text()
    assert "timestamp" not in (run / "checkpoint").read_text()
    assert codes(run) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rejected_encoding_is_rewritten_and_nothing_else(tmp_path, encoding):
    run = copy_run("unicode-name", tmp_path)
    original = (run / "checkpoint").read_bytes()
    (run / "checkpoint").write_bytes(original.decode().encode(encoding))
    cli("repair", run, "--apply")
    assert (run / "checkpoint").read_bytes() == original


@pytest.mark.parametrize("content", [None, b"", b'model_checkpoint_path: "iter'])
@pytest.mark.parametrize("name", ["electra-4rank", "rollback", "electra-two-phase"])
@pytest.mark.parametrize("lost", ["checkpoint", "iter_ckpt_rank_01/checkpoint"])
def test_a_lost_state_file_is_rebuilt(tmp_path, name, lost, content):
    run = copy_run(name, tmp_path)
    expected = cli("latest", run).stdout
    pointer = (run / lost).read_text().splitlines()[0]
    (run / lost).unlink() if content is None else (run / lost).write_bytes(content)
    damaged = tree(run)
    cli("repair", run, "--apply")
    assert (run / lost).read_text().splitlines()[0] == pointer
    assert cli("latest", run).stdout == expected
    cli("audit", run)
    cli("undo", run, "--apply")
    assert tree(run) == damaged


def test_a_last_resort_gets_listed(tmp_path):
    Job(tmp_path, keep=1).train(1000).save(1500, only=[0, 1]).save(1500, only=[2], listed=False)
    cli("repair", tmp_path, "--apply")
    assert (pointers(tmp_path), latest(tmp_path), codes(tmp_path)) == ({"1500"}, 1500, [])


def test_refusals(tmp_path):
    job = Job(tmp_path, start=time.time() - 2000).train(1500).save(2000, only=[0])
    before = tree(tmp_path)
    assert "--stopped" in cli("repair", tmp_path, "--apply", code=5).stderr
    cli("repair", tmp_path, "--to", 1234, "--apply", "--stopped", code=2)
    cli("repair", tmp_path, "--to", 2000, "--apply", "--stopped", code=4)
    cli("repair", tmp_path, "--check", "state", "--apply", "--stopped", code=2)
    assert tree(tmp_path) == before
    job.file(1, 1000).write_bytes(bytes(100))
    cli("repair", tmp_path, "--to", 1000, "--apply", "--stopped", code=4)
    cli("repair", tmp_path, "--apply", "--stopped")
    assert pointers(tmp_path) == {"1500"}
