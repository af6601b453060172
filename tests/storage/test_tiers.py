"""A save with a file in an archive tier is unchecked and kept, and its run goes on working."""

import pytest

from ckptctl.storage import s3
from tests.formats.helpers import POINTER, RUNS
from tests.jobs import Job
from tests.storage.stubs import CLASS, KEY, TIER
from tests.support import cli, cli_json

GLACIER = {CLASS: "GLACIER"}
TIERED = {CLASS: "INTELLIGENT_TIERING", TIER: "ARCHIVE_ACCESS"}  # which no listing shows
FIRST = {"hf-1rank": "checkpoint-10/", "verl-ppo": "step_30/", "dcp-2rank": "step-10/"}
FIRST["tensorflow"] = "-500."


@pytest.fixture(autouse=True)
def small_objects_are_tiered_too(monkeypatch):
    monkeypatch.setattr(s3, "_TIERED_BYTES", 0)


@pytest.fixture
def upload(s3_stub, tmp_path):
    def upload(name):
        tensorflow = name == "tensorflow"
        top = Job(tmp_path / "job", ranks=1).train(2000).root if tensorflow else RUNS / name
        return s3_stub.upload(top, "run"), *s3_stub.args

    return upload


def archive(stub, part, fields=GLACIER):
    keys = {key for key in stub.objects if part in key}
    for key in keys:
        stub.objects[key].fields |= fields
    assert keys
    return keys


def steps(plan, fate):
    return [item["step"] for item in plan["runs"][0][fate]]


@pytest.mark.parametrize("fields", [GLACIER, TIERED])
@pytest.mark.parametrize("name", FIRST)
def test_an_archived_save_is_unchecked_and_kept(s3_stub, upload, name, fields):
    run = upload(name)
    newest = cli_json("latest", *run)["step"]
    cold = archive(s3_stub, FIRST[name], fields)
    for command in ("audit", "verify"):
        findings = cli_json(command, *run)["runs"][0]["findings"]
        assert [f["code"] for f in findings if "archive tier" in f["message"]] == ["unchecked"]
    assert cli_json("latest", *run)["step"] == newest
    plan = cli_json("prune", *run, "--keep-last", 1, "--include-doubtful", "--stopped", "--apply")
    assert steps(plan, "remove") and len(steps(plan, "keep")) == 2
    assert cold <= s3_stub.objects.keys()


@pytest.mark.parametrize("fields", [GLACIER, TIERED])
def test_a_file_that_no_check_would_read_keeps_its_save(s3_stub, upload, fields):
    run = upload("tensorflow")
    archive(s3_stub, "-500.data", fields)
    assert steps(cli_json("prune", *run, "--keep-last", 1), "keep") == [500, 2000]
    assert "archive tier" in cli("verify", *run).output


def test_a_tiered_file_that_is_online_is_pruned(s3_stub, upload):
    run = upload("tensorflow")
    archive(s3_stub, "-500.", {CLASS: "INTELLIGENT_TIERING"})
    assert steps(cli_json("prune", *run, "--keep-last", 1), "keep") == [2000]


def test_an_archived_leftover_stays(s3_stub, upload):
    run = upload("tensorflow")
    s3_stub.put_all({f"run/ckpt-{n}_temp/part-00000-of-00001.index": b"1" for n in (700, 800)})
    archive(s3_stub, "700_temp")
    cli("prune", *run, "--keep-last", 9, "--leftovers", "--stopped", "--apply")
    assert [key[9:12] for key in s3_stub.names() if "_temp" in key] == ["700"]


@pytest.mark.parametrize(("name", "part"), [("hf-1rank", "-40/"), ("tensorflow", "-2000.data")])
def test_the_trainers_own_pick_is_named_with_a_warning_and_never_counted(
    s3_stub, upload, name, part
):
    run = upload(name)
    newest = cli("latest", *run).stdout
    archive(s3_stub, part)
    result = cli("latest", *run)
    assert result.stdout == newest and "archive tier" in result.stderr
    plan = cli_json("prune", *run, "--keep-last", 2, "--include-doubtful")
    assert len(steps(plan, "keep")) == 3


def test_any_save_may_be_the_best_that_an_archived_state_names(s3_stub, upload):
    run = upload("hf-1rank")
    archive(s3_stub, "-40/trainer_state.json")
    assert steps(cli_json("prune", *run, "--keep-last", 1), "remove") == []


def test_a_repair_that_would_move_an_archived_file_is_refused_first(s3_stub, upload):
    run = upload("hf-1rank")
    archive(s3_stub, "-40/optimizer.pt", TIERED)
    before = s3_stub.names()
    result = cli("repair", *run, "--to", 20, "--stopped", "--apply", code=5)
    assert "Bring it back" in result.stderr and s3_stub.names() == before


def test_a_repair_cuts_off_an_archived_save_that_need_not_move(s3_stub, upload):
    run = upload("tensorflow")
    archive(s3_stub, "-2000.")
    cli("repair", *run, "--to", 1500, "--stopped", "--apply")
    assert cli_json("latest", *run)["step"] == 1500


def test_an_undo_from_an_archived_trash_is_refused_first(s3_stub, upload):
    run = upload("hf-1rank")
    cli("prune", *run, "--keep-last", 2, "--trash", "--apply")
    (cold,) = archive(s3_stub, "-20/optimizer.pt")
    before = {key: item.data for key, item in s3_stub.objects.items()}
    assert "Bring it back" in cli("undo", *run, "--stopped", "--apply", code=5).stderr
    assert {key: item.data for key, item in s3_stub.objects.items()} == before
    s3_stub.objects[cold].fields.clear()
    cli("undo", *run, "--stopped", "--apply")


def test_recorded_damage_stands_when_its_save_is_copied_into_an_archive(s3_stub, upload):
    run = upload("tensorflow")
    (shard,) = (key for key in s3_stub.names() if "-500.data" in key and "rank" not in key)
    s3_stub.put(shard, bytes(byte ^ 1 for byte in s3_stub.get(shard)))
    cli("verify", *run, code=1)
    archive(s3_stub, shard, {**GLACIER, KEY: "another key, and so another ETag"})
    cli("verify", *run, code=None)
    assert "broken-save" in str(cli_json("audit", *run, code=None))


def test_an_archived_pointer_is_an_error_and_never_a_guess(s3_stub, upload):
    run = upload("verl-ppo")
    archive(s3_stub, POINTER)
    assert f"{POINTER} is in an archive tier" in cli("latest", *run, code=5).stderr


@pytest.mark.parametrize("fields", [GLACIER, TIERED])
def test_the_trash_stays_when_the_only_save_left_is_archived(s3_stub, upload, fields):
    run = upload("tensorflow")
    cli("prune", *run, "--keep-last", 1, "--trash", "--apply", "--stopped")
    archive(s3_stub, "-2000.data", fields)
    assert cli_json("empty-trash", *run)["files"] == 0
