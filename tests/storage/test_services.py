"""Writes are confirmed, copies are checked and keep their key, and unusual buckets work."""

import os

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import Archived, Conflict, azure, client, open_storage, s3
from tests.formats.helpers import POINTER, RUNS
from tests.storage.conftest import opened
from tests.storage.stubs import CIPHER, CLASS, KEY, s3_error
from tests.support import cli, cli_json, tree

KMS = {CLASS: "STANDARD_IA", CIPHER: "aws:kms", KEY: "team-key"}


@pytest.fixture(params=["s3", "gcs"])
def stub(request):
    return request.getfixturevalue(f"{request.param}_stub")


def uploading(request):
    return request.method == "PUT" or request.parts[0] == "upload"


@pytest.mark.parametrize("before", [None, b"old"])
def test_content_that_the_store_garbles_is_not_called_written(stub, before):
    stub.put("r/f" if before else "r/other", b"old")
    storage, root = opened(stub)

    def garble(request):
        request.body = request.body.replace(b"new", b"nex")

    stub.intercept = garble
    for change in (
        lambda: storage.replace(root, f"{root}/r/f", before, b"new"),
        lambda: storage.write(root, f"{root}/r/record", b"new"),
    ):
        with pytest.raises(StorageError, match="does not hold what was just written") as caught:
            change()
        assert not isinstance(caught.value, Conflict)  # which a prune would take for a live job


@pytest.mark.parametrize("after", [b"new", None])
def test_a_change_that_s3_accepts_and_drops_is_not_called_done(s3_stub, after):
    s3_stub.put("f", b"old")
    storage, root = opened(s3_stub)
    s3_stub.intercept = lambda r: r.method in ("PUT", "DELETE") and (200, "", {"ETag": '"1"'})
    with pytest.raises(StorageError, match="does not hold what was just written"):
        storage.replace(root, f"{root}/f", b"old", after)


def test_a_trainer_that_writes_just_after_a_swap_is_a_conflict(stub):
    stub.put("f", b"old")
    storage, root = opened(stub)

    def overtake(request):
        if uploading(request):
            answer = stub.answer(request)
            stub.put("f", b"trainer")
            return answer

    stub.intercept = overtake
    with pytest.raises(Conflict):
        storage.replace(root, f"{root}/f", b"old", b"new")


def test_a_garbling_s3_server_is_refused_before_any_change(s3_stub):
    run = s3_stub.upload(RUNS / "verl-ppo", "run")
    before = s3_stub.names()

    def frame(request):
        request.body = b"2\r\n" + request.body if request.method == "PUT" else request.body

    s3_stub.intercept = frame
    cli("repair", run, "--to", 40, "--stopped", "--apply", *s3_stub.args, code=5)
    assert (s3_stub.names(), s3_stub.tree("run")) == (before, tree(RUNS / "verl-ppo"))


@pytest.mark.parametrize(("before", "after"), [(b"old", b"new"), (None, b"new"), (b"old", None)])
def test_a_retry_that_fails_against_its_own_first_try_on_s3_succeeded(s3_stub, before, after):
    s3_stub.put("f" if before else "other", b"old")
    storage, root = opened(s3_stub)

    def lose_answer(request):
        if request.method in ("PUT", "DELETE"):
            s3_stub.answer(request)
            return s3_stub.answer(request)

    s3_stub.intercept = lose_answer
    storage.replace(root, f"{root}/f", before, after)
    assert s3_stub.tree().get("f") == after


@pytest.mark.parametrize("bucket", ["bucket", "bucket--use1-az4--x-s3"])
def test_an_s3_write_is_not_framed_and_has_a_digest_where_it_may(s3_stub, bucket, monkeypatch):
    storage, _ = opened(s3_stub)
    assert storage.open().s3.meta.config.request_checksum_calculation == "when_required"
    sent = {}
    monkeypatch.setattr(storage, "_call", lambda *_, **fields: sent.update(fields) or {})
    storage._put(bucket, "f", b"", None, False)
    assert sent.get("ContentMD5") == ("1B2M2Y8AsgTpgAmY7PhCfg==" if bucket == "bucket" else None)


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize("harm", [flip(0), flip(-1), lambda data: data[:-1]])
@pytest.mark.parametrize("whole", [1, client.WHOLE])
def test_a_bad_copy_goes_and_its_original_stays(stub, harm, whole, monkeypatch):
    monkeypatch.setattr(client, "WHOLE", whole)
    stub.put("f", data := os.urandom(1 << 20))
    storage, root = opened(stub)
    stub.copied = harm
    with pytest.raises(StorageError, match="differs from it, so it stays"):
        storage.move(root, f"{root}/f", f"{root}/t/f")
    assert stub.tree() == {"f": data}
    del stub.copied
    storage.move(root, f"{root}/f", f"{root}/t/f")
    assert stub.tree() == {"t/f": data}


def test_checksums_see_what_samples_miss_and_spare_the_download(stub, monkeypatch):
    monkeypatch.setattr(client, "WHOLE", 1)
    stub.put("f", os.urandom(1 << 20))
    stub.objects["f"].fields |= KMS if stub.kind == "s3" else {}
    stub.checksums, stub.copied = True, flip(100_000)
    storage, root = opened(stub)
    with pytest.raises(StorageError, match="differs from it"):
        storage.move(root, f"{root}/f", f"{root}/t")
    del stub.copied
    storage.move(root, f"{root}/f", f"{root}/t")
    assert stub.names() == ["t"] and not any("Range" in r.headers for r in stub.seen)


def test_samples_fall_in_every_part_of_a_copy_and_are_few():
    size = 100 * s3.COPY_PART + 5
    spans = client._samples(size)
    assert {at // s3.COPY_PART for start, end in spans for at in (start, end - 1)} == {*range(101)}
    assert sum(end - start for start, end in spans) < size / 1000


def test_key_and_class_last_through_trash_repair_and_undo(stub):
    run = stub.upload(RUNS / "verl-ppo", "run")
    kms = "projects/p/cryptoKeys/team/cryptoKeyVersions/1"
    wanted = KMS if stub.kind == "s3" else {"storageClass": "NEARLINE", "kmsKeyName": kms}
    for item in stub.objects.values():
        item.fields |= wanted
    for change in (("prune", "--keep-last", 2, "--trash"), ("repair", "--to", 40)):
        for command, *flags in (change, ("undo",)):
            cli(command, run, *flags, "--stopped", "--apply", *stub.args)
            assert (stub.tree("run") == tree(RUNS / "verl-ppo")) == (command == "undo")
            for key, item in stub.objects.items():
                if "global_step" in key or key.endswith(POINTER):
                    assert wanted.items() <= item.fields.items(), key


def test_a_gcs_copy_keeps_its_metadata(gcs_stub):
    gcs_stub.put("f", b"1", fields := {"contentType": "text/plain", "metadata": {"a": "b"}})
    storage, root = opened(gcs_stub)
    storage.move(root, f"{root}/f", f"{root}/t")
    assert fields.items() <= gcs_stub.objects["t"].fields.items()


def test_an_s3_copy_in_parts_asks_for_key_and_class(s3_stub, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART", 1)
    s3_stub.put("f", b"12")
    s3_stub.objects["f"].fields |= KMS
    s3_stub.intercept = lambda request: "uploads" in request.query and s3_error(403, "AccessDenied")
    storage, root = opened(s3_stub)
    with pytest.raises(StorageError, match="AccessDenied"):
        storage.move(root, f"{root}/f", f"{root}/t")
    assert {name: s3_stub.seen[-1].headers[name] for name in KMS} == KMS


def test_the_users_s3_encryption_serves_where_there_is_no_key_to_keep(s3_stub):
    s3_stub.put_all({"plain": b"1", "keyed": b"1"})
    s3_stub.objects["plain"].fields[CIPHER] = "AES256"
    s3_stub.objects["keyed"].fields |= KMS
    asked = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "mine"}
    storage, root = open_storage(s3_stub.url, {**s3_stub.options, "s3_additional_kwargs": asked})
    for name, key in (("plain", "mine"), ("keyed", "team-key")):
        storage.move(root, f"{root}/{name}", f"{root}/t/{name}")
        assert {CIPHER: "aws:kms", KEY: key}.items() <= s3_stub.objects[f"t/{name}"].fields.items()


def test_an_azure_tier_lasts_through_a_move_and_a_swap(azure_store):
    azure_store.put("f", b"old")
    blob = azure_store.container.get_blob_client
    blob(azure_store.base + "f").set_standard_blob_tier("Cool")
    storage, root = opened(azure_store)
    storage.replace(root, f"{root}/f", b"old", b"new")
    sent, call = [], storage._blob
    storage._blob = lambda *args, **fields: sent.append(fields) or call(*args, **fields)
    storage.move(root, f"{root}/f", f"{root}/t")
    assert blob(azure_store.base + "t").get_blob_properties().blob_tier == "Cool"
    # Azurite's copy takes its source's tier unasked, and Azure's does not.
    assert any(fields.get("standard_blob_tier") == "Cool" for fields in sent)


def test_an_azure_encryption_scope_is_asked_for_again(azure_store, monkeypatch):
    """Azurite has no scopes, so each blob is given one on its way here."""
    azure_store.put("f", b"old")
    storage, root = opened(azure_store)
    call, scopes = storage._blob, []

    def scoped(method, *args, encryption_scope=None, **fields):
        if method in ("upload_blob", "start_copy_from_url"):
            scopes.append(encryption_scope)
        answer = call(method, *args, **fields)
        if method == "get_blob_properties":
            answer.encryption_scope = "team"
        return answer

    monkeypatch.setattr(storage, "_blob", scoped)
    storage.replace(root, f"{root}/f", b"old", b"new")
    storage.move(root, f"{root}/f", f"{root}/t")
    monkeypatch.setattr(azure.AzureStorage, "_default_scope", lambda *_: "team")
    storage.move(root, f"{root}/t", f"{root}/u")  # on the server again
    assert (scopes, azure_store.tree()) == (["team", "team", None], {"u": b"new"})


def test_an_archived_azure_blob_is_listed_and_neither_read_nor_moved(azure_store):
    azure_store.put_all({"cold": b"1", "warm": b"1"})
    blob = azure_store.container.get_blob_client(azure_store.base + "cold")
    blob.set_standard_blob_tier("Archive")
    storage, root = opened(azure_store)
    assert set(storage.list(root).archived) == {"cold"}
    assert storage.is_archived(f"{root}/cold") and not storage.is_archived(f"{root}/warm")
    with pytest.raises(Archived):
        storage.read(f"{root}/cold")
    with pytest.raises(Archived):
        storage.move(root, f"{root}/cold", f"{root}/t")
    assert azure_store.names() == ["cold", "warm"]


def test_an_s3_directory_bucket_is_pruned(s3_stub):
    def slash_only(request):
        partial = request.query.get("prefix", "").rpartition("/")[2]
        return partial and s3_error(400, "InvalidRequest")

    run, s3_stub.intercept = s3_stub.upload(RUNS / "hf-1rank", "run"), slash_only
    storage, _ = opened(s3_stub)
    assert set(storage.list(run, "checkpoint-1").dirs) == {"checkpoint-10"}
    cli("prune", run, "--keep-last", 1, "--apply", *s3_stub.args)
    assert {name.partition("/")[0] for name in s3_stub.tree("run")} == {"checkpoint-40"}


def test_an_empty_gcs_folder_is_seen_repaired_and_brought_back(gcs_stub):
    run = gcs_stub.upload(RUNS / "hf-1rank", "run")
    gcs_stub.folders |= {"run/checkpoint-50/", "new/"}

    def saves():
        return sorted(f[15:-1] for f in gcs_stub.folders if f.startswith("run/checkpoint-"))

    cli("latest", "gs://bucket/new", *gcs_stub.args, code=3)
    assert "checkpoint-50" in str(cli_json("audit", run, *gcs_stub.args, code=None))
    cli("repair", run, "--to", 30, "--stopped", "--apply", *gcs_stub.args)
    assert saves() == ["10", "20", "30"]
    cli("undo", run, "--stopped", "--apply", *gcs_stub.args)
    assert saves() == ["10", "20", "30", "40", "50"]


def test_an_empty_azure_folder_is_repaired(azure_store):
    run = azure_store.upload(RUNS / "hf-1rank", "run")
    for step in (40, 50):
        name = f"{azure_store.base}run/checkpoint-{step}"
        azure_store.container.upload_blob(name, b"", metadata={"hdi_isfolder": "true"})
    cli("repair", run, "--to", 30, "--stopped", "--apply", *azure_store.args)
    assert max(azure_store.names()).startswith("run/checkpoint-30/")
