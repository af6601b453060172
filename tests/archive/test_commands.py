"""What `archive` and `restore` keep, refuse and say."""

import errno
import json
import os
import shutil
import time
from unittest import mock

import pytest

import ckptctl
from ckptctl.storage import LocalStorage
from tests.archive.helpers import KEEP_ONE, exact, make, place, problems, statuses
from tests.formats import helpers as h
from tests.jobs import SHARD, START, Job, codes, steps_on_disk, write_series
from tests.storage.test_filesystems import hdfs, sftp  # noqa: F401
from tests.support import FIXTURES, cli, cli_json, tree


@pytest.fixture
def cold(tmp_path):
    return tmp_path / "cold"


@pytest.fixture
def run(tmp_path):
    return write_series(tmp_path / "runs" / "a", [1, 2, 3])


def move(run, cold, *rules, code=0):
    return cli("archive", run, "--to", cold, *(rules or ("--keep-last", 1)), "--apply", code=code)


def test_previews_change_nothing(run, cold):
    before = sorted(run.parent.parent.rglob("*"))
    (planned,) = cli_json("archive", run, "--to", cold, "--keep-last", 1)["runs"]
    assert sorted(run.parent.parent.rglob("*")) == before
    assert planned["to"] in move(run, cold).stdout
    assert [one["step"] for one in cli_json("restore", run)["restore"]] == [1, 2]
    assert steps_on_disk(run) == [3]


def test_ls_audit_the_index_and_the_log_say_where_it_went(run, cold):
    move(run, cold)
    (indexed,) = cli_json("ls")["runs"]
    assert [c["status"] for c in indexed["checkpoints"]] == ["archived", "archived", "consistent"]
    assert cli_json("ls", run)["runs"][0]["checkpoints"][0]["archive"] == str(place(cold))
    assert codes(run) == ["archived"]
    cli("restore", run, 2, "--apply")
    went, came = cli_json("log", run)["changes"]
    assert (went["kind"], went["steps"], went["to"]) == ("archive", [1, 2], str(place(cold)))
    assert (came["kind"], came["steps"], came["bytes"]) == ("restore", [2], went["bytes"] / 2)
    assert went["continued"] == came["continued"] == []
    assert {json.loads(p.read_text())["version"] for p in run.glob(".ckptctl/*/*")} == {2}


def test_a_policy_file_names_the_rules_and_the_place(run, cold):
    policy = cold.parent / "policy.toml"
    policy.write_text('keep-last = 1\n[archive]\nto = "cold"\nkeep-last = 2\n')
    cli("archive", run, "--policy", policy, "--apply")
    assert steps_on_disk(place(cold)) == [1]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--keep-last", 1], "Say where"),
        (["--to", "{cold}"], "no keep rule"),
        (["--to", "{cold}", "--whole-run", "--keep-last", 1], "one or the other"),
        (["--to", "s3:/cold", "--keep-last", 1], "not a URL"),
        (["--to", "memory://cold", "--keep-last", 1], "when this command ends"),
        (["--to", "{run}/old", "--keep-last", 1], "is inside"),
        (["--to", "{cold}/link/old", "--keep-last", 1], "is inside"),
        (["--to", "{cold}", "--to-option", "secret", "--keep-last", 1], "--to-option number 1"),
    ],
)
def test_bad_usage(run, cold, args, words):
    cold.mkdir()
    (cold / "link").symlink_to(run)
    args = [str(word).format(cold=cold, run=run) for word in args]
    assert words in cli("archive", run, *args, "--apply", code=2).stderr
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == []


def test_memory_is_refused_from_python_and_from_a_policy(run, tmp_path):
    with pytest.raises(ckptctl.InputError, match="memory://"):
        ckptctl.archive(run, KEEP_ONE, to="MEMORY://cold", apply=True)
    policy = tmp_path / "keep.toml"
    policy.write_text('[archive]\nto = "memory://cold"\nkeep-last = 1\n')
    assert "memory://" in cli("archive", run, "--policy", policy, "--apply", code=2).stderr
    assert steps_on_disk(run) == [1, 2, 3]


def test_an_archive_in_the_folder_would_be_pruned_with_it(run):
    assert "is inside" in move(run.parent, run.parent / "cold", code=2).stderr


def test_an_unwritable_destination(run, cold):
    before = exact(run)
    with mock.patch("os.fsync", side_effect=OSError(errno.EROFS, "Read-only file system")):
        assert "Read-only file system" in move(run, cold, code=5).stderr
    (cold / "file").write_text("")
    for to in (cold / "file", cold / "file" / "below"):
        assert "Nothing was archived" in move(run, to, code=5).stderr
    assert exact(run) == before and not (run / ".ckptctl").exists()


def test_two_runs_of_one_name_and_two_jobs_at_one_path_never_meet(run, cold, tmp_path):
    move(run, cold)
    first = tree(cold)
    move(write_series(tmp_path / "other" / "a", [1, 2, 3]), cold)
    shutil.rmtree(run)
    move(write_series(run, [7, 8]), cold)
    shutil.rmtree(run)
    h.date(write_series(run, [1, 2, 4, 5]), START + 100)
    move(run, cold, "--keep-step", 1, "--keep-step", 2)
    assert sorted(map(steps_on_disk, cold.iterdir())) == [[1, 2], [1, 2], [4], [7]]
    assert first.items() <= tree(cold).items()


def test_later_checkpoints_join_the_earlier_ones(cold, tmp_path):
    job = Job(tmp_path / "run", ranks=1).train(1000)
    move(job.root, cold)
    move(job.restart(1000).train(2000).root, cold)
    assert statuses(place(cold)) == dict.fromkeys([500, 1000, 1500], "consistent")
    assert ckptctl.latest(cold).step == 1500


def test_a_save_that_was_written_again_is_overwritten_on_neither_side(run, cold):
    move(run, cold)
    first = tree(cold)
    write_series(run, [1, 3])
    h.flip(run / f"ckpt-1{SHARD}", 0)
    os.utime(run / f"ckpt-1{SHARD}", (START + 2, START + 2))
    again = (run / f"ckpt-1{SHARD}").read_bytes()
    assert "written again" in cli("restore", run, "--apply", code=6).stderr
    assert (run / f"ckpt-1{SHARD}").read_bytes() == again
    assert steps_on_disk(run) == [1, 2, 3]
    move(run, cold)
    assert first.items() <= tree(cold).items()
    cli("restore", run, 1, "--apply")
    assert (run / f"ckpt-1{SHARD}").read_bytes() == again


def test_a_link_in_the_archive_is_no_copy(run, cold):
    (planned,) = ckptctl.archive(run, KEEP_ONE, to=cold).runs
    os.makedirs(planned.to)
    os.symlink(run / f"ckpt-1{SHARD}", f"{planned.to}/ckpt-1{SHARD}")
    move(run, cold)
    cli("restore", run, "--apply")


@pytest.mark.parametrize("harm", [os.unlink, h.cut, lambda path: h.flip(path, 0)])
@pytest.mark.parametrize("suffix", [SHARD, ".index"])
def test_an_archive_that_has_lost_a_file(run, cold, harm, suffix):
    move(run, cold)
    harm(place(cold) / f"ckpt-1{suffix}")
    assert f"{place(cold)}/ckpt-1{suffix}" in cli("restore", run, "--apply", code=6).stderr
    assert statuses(run) == {1: "archived", 2: "consistent", 3: "consistent"}
    assert not list(run.glob("*ckpt-1*"))
    cli("restore", run, 1, "--apply", code=5)


def test_restore_from_another_machine_and_from_the_archive_alone(run, cold, tmp_path):
    before = exact(run)
    move(run, cold, "--whole-run")
    moved = run.rename(tmp_path / "moved")
    cli("restore", moved, "--apply", "--db", tmp_path / "other.db")
    assert exact(moved) == before
    run.mkdir()
    assert "--from" in cli("restore", run, code=2).stderr
    cli("restore", run, "--from", place(cold).rename(tmp_path / "elsewhere"), "--apply")
    assert exact(run) == before


def test_a_record_cannot_lead_out_of_the_run(run, cold):
    move(run, cold)
    for receipt in run.glob(".ckptctl/archived/*"):
        receipt.write_text(receipt.read_text().replace('"ckpt-1.index"', '"../ckpt-1.index"'))
    assert "not a path inside" in cli("restore", run, "--apply", code=5).stderr


def test_pins_links_and_parents_stay_even_in_a_retired_run(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "runs" / "a")
    child = write_series(tmp_path / "runs" / "child", [1])
    cli("pin", run, 10)
    (run / "best").symlink_to("checkpoint-20")
    ckptctl.lineage.link(child, parent=run, step=30)
    move(run, cold, "--whole-run")
    assert statuses(run) == {10: "consistent", 20: "consistent", 30: "consistent", 40: "archived"}
    assert "restore" in cli("latest", run, code=4).stderr
    assert problems(run) == []
    cli("prune", run.parent, "--keep-last", 1, "--apply")  # a nightly job passes it by
    cli("repair", run, "--to", 30, "--apply")
    assert ckptctl.latest(run).step == 30


def test_what_cannot_be_copied_faithfully_stays(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    (run / "checkpoint-10" / "data").symlink_to(tmp_path / "run.new")
    with mock.patch("ckptctl.model.Checkpoint.unjudged", property(lambda c: c.step == 20 and "x")):
        (done,) = ckptctl.archive(run, to=cold, whole_run=True).runs
    assert [one.step for one in done.keep] == [10, 20]


def test_what_a_killed_prune_left_is_no_checkpoint_to_archive(run, cold):
    real = LocalStorage.delete

    def markers_only(storage, root, files):
        return real(storage, root, [f for f in files if SHARD not in f.path]) | {
            f.path: "no" for f in files if SHARD in f.path
        }

    with mock.patch.object(LocalStorage, "delete", markers_only):
        cli("prune", run, "--keep-last", 2, "--apply", code=6)
    move(run, cold)
    assert statuses(place(cold)) == {2: "consistent"}


def test_your_own_files_are_copied_and_stay(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    for name in ("checkpoint-10/notes.txt", "train.log"):
        (run / name).write_text("mine")
    (run / "checkpoint-20").chmod(0o700)
    before = exact(run)
    move(run, cold, "--whole-run")
    assert {*tree(run)} == {"checkpoint-10/notes.txt", "train.log"}
    assert {*tree(place(cold))} == {*before}
    (run / "train.log").unlink()
    cli("restore", run, "--apply")
    assert exact(run) == before
    for top in (run, place(cold)):
        assert (top / "checkpoint-20").stat().st_mode & 0o777 == 0o700


def test_a_live_run_is_not_retired_and_keeps_its_state_files(cold, tmp_path):
    run = Job(tmp_path / "run", ranks=0, start=time.time() - 1500).train(1500).root
    state = (run / "checkpoint").read_bytes()
    assert "--stopped" in move(run, cold, "--whole-run", code=5).stderr
    move(run, cold)
    assert (run / "checkpoint").read_bytes() == state
    assert statuses(run) == {500: "archived", 1000: "archived", 1500: "consistent"}
    move(run, cold, "--keep-last", 1, "--stopped")
    shorter = (run / "checkpoint").read_bytes()
    assert "--stopped" in cli("restore", run, "--apply").stdout
    assert (run / "checkpoint").read_bytes() == shorter != state
    cli("restore", run, "--apply", "--stopped")
    assert (run / "checkpoint").read_bytes() == state


def test_the_resume_point_never_changes_in_silence(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    again = shutil.copytree(run / "checkpoint-10", tmp_path / "again")
    move(run, cold, "--whole-run")
    again.rename(run / "checkpoint-10")  # the job starts afresh
    assert ckptctl.latest(run).step == 10
    assert "Left in the archive" in cli("restore", run, "--apply").stdout
    assert ckptctl.latest(run).step == 10
    assert "no longer from step 10" in cli("restore", run, 30).stdout
    with mock.patch("ckptctl.changes.locking.may_be_live", return_value=True):
        cli("restore", run, 30, "--apply", code=5)
    assert "changed from step 10 to step 30" in cli("restore", run, 30, "--apply").stdout


def test_no_file_joins_another_save_of_the_same_name(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    move(run, cold)
    (run / "checkpoint-10").mkdir()
    shutil.copy(run / "checkpoint-40/model.safetensors", run / "checkpoint-10/pytorch_model.bin")
    assert "written again" in cli("restore", run, 10, "--apply", code=5).stderr


def test_old_steps_do_not_bring_a_run_out_of_retirement(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    move(run, cold, "--whole-run")
    cli("restore", run, 10, 20, 30, "--apply")
    with mock.patch("ckptctl.formats.stepdirs.runs.FEW", 2):  # so that latest tries its short cut
        assert "--to 30" in cli("latest", run, code=4).stderr
    assert "not archived" in cli("restore", run, 15, code=2).stderr


def test_a_stripped_copy_does_not_hide_the_full_one(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    before = exact(run)
    move(run, cold)
    listed = ckptctl.ls(run).runs[0].checkpoints[:3]
    cli("restore", run, "--apply")
    cli("strip", run, "--keep-last", 1, "--apply")
    move(run, cold)
    assert ckptctl.ls(run).runs[0].checkpoints[:3] == listed
    cli("restore", run, "--apply")
    assert exact(run) == before
    assert {*statuses(run).values()} == {"consistent"}


def test_ls_names_the_copy_that_restore_brings_though_it_is_smaller(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    again = shutil.copytree(run / "checkpoint-10", tmp_path / "again")
    with open(run / "checkpoint-10/trainer_state.json", "a") as state:
        state.write("\n")
    h.date(run / "checkpoint-10", (again / "trainer_state.json").stat().st_mtime - 100)
    move(run, cold)
    again.rename(run / "checkpoint-10")
    move(run, cold)
    (coming,) = ckptctl.restore(run, [10]).restore
    assert len([*cold.iterdir()]) == 2
    rows = cli_json("ls", run)["runs"][0]["checkpoints"]
    assert [row["archive"] for row in rows if row["step"] == 10] == [coming.source]


def test_a_store_that_keeps_no_times_shows_no_rollback(cold, tmp_path, memory_store):
    url = memory_store.upload(make("hf-2rank", tmp_path / "run"), "run")
    before = memory_store.tree()
    for file in memory_store.fs.store.values():
        file.created = file.modified = file.created.replace(year=2020)
    move(url, cold)
    cli("restore", url, "--apply")
    assert memory_store.tree() == before
    assert codes(url) == []


def test_no_secret_is_recorded(run, s3_store):
    pairs = [word.replace("--storage", "--to") for word in s3_store.args]
    move(run, s3_store.url, "--keep-last", 1, *pairs)
    cli("restore", run, "--apply", *[word.replace("--to", "--from") for word in pairs])
    records = [path.read_bytes() for path in run.glob(".ckptctl/*/*")]
    records += map(s3_store.get, s3_store.names())
    assert not any(b"testsecret" in data or b"testkey" in data for data in records)


@pytest.mark.parametrize("server", ["sftp", "hdfs"])
def test_a_server_with_one_connection(server, run, cold, request):
    there, before = request.getfixturevalue(server), exact(run)
    cli("archive", run, "--to", f"{there.url}/cold", "--keep-last", 1, "--apply", *there.args)
    assert statuses(place(cold)) == {1: "consistent", 2: "consistent"}
    cli("restore", run, "--apply", *there.args)
    assert exact(run) == before


def test_an_older_launch_does_not_stand_in_for_a_retired_one(cold, tmp_path):
    logs = shutil.copytree(FIXTURES / "lightning-runs/versions/lightning_logs", tmp_path / "logs")
    h.date(logs, START)
    newest = os.path.dirname(ckptctl.latest(logs).path)
    move(newest, cold, "--whole-run")
    assert "restore" in cli("latest", logs, code=4).stderr
    assert ckptctl.du(logs).bytes > 0


def test_no_later_command_takes_the_only_copy_from_the_archive(tmp_path):
    share = tmp_path / "share"
    run, cold = make("hf-2rank", share / "a"), share / "cold"
    move(run, cold)
    before = tree(cold)
    for words in (["prune"], ["strip"], ["archive", "--to", tmp_path / "colder"]):
        words += ["--keep-last", 1, "--apply"]
        assert "only copy" in cli(*words, share).stderr
        assert "only copy" in cli(*words, place(cold), code=2).stderr
    assert tree(cold) == before
    assert not ckptctl.du(share).savings
    (place(cold) / ".ckptctl/pins/bar-archive.json").unlink()
    assert ckptctl.prune(place(cold), KEEP_ONE).runs[0].remove


def test_an_earlier_job_does_not_overtake_the_point_that_a_run_retired_at(cold, tmp_path):
    run = make("dcp-2rank", tmp_path / "run")
    again = shutil.copytree(run / "step-10", tmp_path / "again")
    move(run, cold, "--whole-run")
    h.date(again.rename(run / "step-10"), START + 10**6)  # the job starts afresh
    move(run, cold, "--whole-run")
    done = ckptctl.restore(run, apply=True)
    assert done.resume_after == 10 and "Left in the archive" in done.notes[0]


def test_the_archive_reads_as_whole_after_a_stripped_copy_has_followed(cold, tmp_path):
    run = make("hf-2rank", tmp_path / "run")
    move(run, cold)
    first = tree(place(cold))
    cli("restore", run, "--apply")
    cli("strip", run, "--keep-last", 1, "--apply")
    move(run, cold)
    assert first in map(tree, cold.iterdir())


def test_lineage_says_that_a_parent_is_archived(run, cold):
    child = write_series(run.parent / "child", [1])
    ckptctl.lineage.link(child, parent=run, step=1)
    with mock.patch("ckptctl.retention.protections._claimed", return_value=()):  # as if unknown
        move(run, cold)
    assert "declared, archived" in cli("lineage", "show", child).stdout
