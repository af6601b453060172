"""What only object stores do."""

import os
import traceback
from types import SimpleNamespace

import pytest

from ckptctl.errors import InputError, StorageError
from ckptctl.storage import Conflict, Missing, objects, open_storage, parse_options, s3
from tests.servers import HOST, free_ports
from tests.storage.conftest import opened


@pytest.fixture(params=["s3", "azure", "gcs"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


conditional = pytest.mark.parametrize("store", ["s3", "azure"], indirect=True)


def failure(call, *args):
    """The whole traceback of a failure that must not pass for an absent file."""
    with pytest.raises(StorageError) as caught:
        call(*args)
    assert not isinstance(caught.value, Missing)
    return "".join(traceback.format_exception(caught.value))


def test_the_arguments_give_the_options_back(store):
    assert set(store.args[::2]) == {"--storage-option"}
    assert parse_options(store.args[1::2]) == store.options


def test_a_missing_bucket_is_nothing(store):
    protocol = store.url.partition("://")[0]
    storage, bucket = open_storage(f"{protocol}://no-such-bucket/", store.options)
    assert storage.kind(bucket) is storage.kind(f"{bucket}/run") is None
    assert storage.kind(f"{protocol}://bucket") == "dir"


def test_a_directory_marker_is_not_a_file(store):
    store.put_all({"empty/": b"", "full/": b""})
    store.put("full/f", b"1")
    storage, root = opened(store)
    tree = storage.list_tree(root)
    assert {path: set(found.files) for path, found in tree.items()} == {
        root: set(),
        f"{root}/empty": set(),
        f"{root}/full": {"f"},
    }
    assert not storage.list(f"{root}/empty").files and storage.stat(f"{root}/empty") is None
    assert storage.kind(f"{root}/empty") == "dir"
    storage.remove_directory(root, f"{root}/empty")
    storage.remove_directory(root, f"{root}/full")
    assert set(storage.list(root).dirs) == {"full"}
    assert store.tree() == {"full/f": b"1"}


def test_an_azure_folder_blob_is_not_a_file(azure_store):
    azure_store.container.upload_blob(
        azure_store.base + "d", b"", metadata={"hdi_isfolder": "true"}
    )
    storage, root = opened(azure_store)
    assert (dict(storage.list(root).files), set(storage.list(root).dirs)) == ({}, {"d"})
    assert storage.kind(f"{root}/d") == "dir"
    storage.remove_directory(root, f"{root}/d")
    assert azure_store.names() == []


@pytest.mark.parametrize(
    ("store", "name"),
    [("s3", "a?versionId=1"), ("azure", "a?versionid=1"), ("azure", "a."), ("azure", "b\\a")],
    indirect=["store"],
)
def test_a_name_that_could_mean_another_is_refused(store, name):
    store.put("a", b"1")
    storage, root = opened(store)
    path = f"{root}/{name}"
    file = storage.stat(f"{root}/a")._replace(path=path)
    assert "left alone" in failure(storage.read, path)
    assert "left alone" in failure(storage.write, root, path, b"2")
    assert "left alone" in failure(storage.replace, root, path, b"1", None)
    assert "left alone" in failure(storage.move, root, path, f"{root}/b")
    assert storage.changed(root, [file]) == set(storage.delete(root, [file])) == {path}
    assert store.tree() == {"a": b"1"}


def test_a_key_that_xml_would_alter_is_deleted_by_itself(s3_store):
    s3_store.put_all({"a\rb": b"1", "a\nb": b"1", "c ": b"1", "c": b"1"})
    storage, root = opened(s3_store)
    files = storage.list(root).files
    assert storage.delete(root, [files["a\rb"], files["c "]]) == {}
    assert s3_store.tree() == {"a\nb": b"1", "c": b"1"}


@conditional
@pytest.mark.parametrize(("before", "after"), [(b"old", b"new"), (None, b"new"), (b"old", None)])
def test_a_write_between_the_comparison_and_the_swap_survives(store, monkeypatch, before, after):
    store.put("checkpoint" if before else "other", b"old")
    storage, root = opened(store)
    current = storage._current

    def overtaken(*where):
        try:
            return current(*where)
        finally:
            store.put("checkpoint", b"trainer")

    monkeypatch.setattr(storage, "_current", overtaken)
    with pytest.raises(Conflict):
        storage.replace(root, f"{root}/checkpoint", before, after)
    assert store.get("checkpoint") == b"trainer"


def test_gcs_sends_the_conditions_that_its_emulator_ignores(gcs_store, monkeypatch):
    gcs_store.put("f", b"old")
    storage, root = opened(gcs_store)
    request, sent = storage.open()._request, []

    async def record(method, *args, **fields):
        if method != "GET":
            sent.append(fields["ifGenerationMatch"])
        return await request(method, *args, **fields)

    monkeypatch.setattr(storage.open(), "_request", record)
    first = storage.stat(f"{root}/f")
    storage.replace(root, first.path, b"old", b"new")
    second = storage.stat(first.path)
    storage.delete(root, [second])
    storage.replace(root, first.path, None, b"again")
    assert sent == [first.version, second.version, "0"]


def test_denied_deletes_are_reported_key_by_key(s3_store):
    s3_store.put_all({"a": b"1", "locked-1": b"1", "locked-2": b"1", "z": b"1"})
    storage, root = opened(s3_store.deny_delete("locked-*"))
    failed = storage.delete(root, list(storage.list(root).files.values()))
    assert set(failed) == {f"{root}/locked-1", f"{root}/locked-2"}
    assert all("Denied" in cause for cause in failed.values())
    assert set(s3_store.tree()) == {"locked-1", "locked-2"}
    assert "Denied" in failure(storage.move, root, f"{root}/locked-1", f"{root}/t")
    opened(s3_store)[0].move(root, f"{root}/locked-1", f"{root}/t")
    assert set(s3_store.tree()) == {"t", "locked-2"}


def test_a_batch_that_succeeds_with_errors_inside_is_not_believed(s3_store, monkeypatch):
    """AWS denies single keys inside an answer of 200, where SeaweedFS denies the whole batch."""
    s3_store.put_all({"denied": b"1", "unmentioned": b"1"})
    storage, root = opened(s3_store.deny_delete("*"))
    call, errors = storage._call, [{"Key": s3_store.base + "denied", "Code": "AccessDenied"}]

    def like_aws(method, *args, **fields):
        return {"Errors": errors} if method == "delete_objects" else call(method, *args, **fields)

    monkeypatch.setattr(storage, "_call", like_aws)
    files = list(storage.list(root).files.values())
    assert set(storage.delete(root, files)) == {f"{root}/denied", f"{root}/unmentioned"}


def test_a_leased_blob_is_reported_and_the_rest_go(azure_store):
    azure_store.put_all({"a": b"1", "leased": b"1", "z": b"1"})
    azure_store.container.get_blob_client(azure_store.base + "leased").acquire_lease()
    storage, root = opened(azure_store)
    failed = storage.delete(root, list(storage.list(root).files.values()))
    assert list(failed) == [f"{root}/leased"] and "lease" in failed[f"{root}/leased"]
    assert azure_store.names() == ["leased"]


def test_a_server_without_conditional_deletes_still_deletes_in_batches(s3_store, monkeypatch):
    from botocore.exceptions import ClientError

    s3_store.put_all({"a": b"1", "b": b"1"})
    storage, root = opened(s3_store)
    files, call = list(storage.list(root).files.values()), storage._call

    def older(method, bucket, **fields):
        if "ETag" in fields["Delete"]["Objects"][0]:
            raise OSError from ClientError({"Error": {"Code": "NotImplemented"}}, method)
        return call(method, bucket, **fields)

    monkeypatch.setattr(storage, "_call", older)
    assert storage.delete(root, files) == {}
    assert s3_store.tree() == {}


def test_a_versioned_bucket_keeps_what_is_deleted(versioned_s3_store, s3_store):
    store = versioned_s3_store
    store.put("f", b"old")
    storage, root = opened(store)
    assert storage.keeps_versions(root) and not storage.keeps_versions(s3_store.url)
    storage.replace(root, f"{root}/f", b"old", b"new")
    assert storage.delete(root, list(storage.list(root).files.values())) == {}
    assert storage.stat(f"{root}/f") is None and not storage.list(root).files
    versions = store.client.list_object_versions(Bucket=store.bucket, Prefix=store.base + "f")
    assert len(versions["Versions"]) == 2
    assert not open_storage(root, {**store.options, "secret": "wrong"})[0].keeps_versions(root)


def test_only_gcs_keeps_deleted_files_by_default(store):
    store.put("f", b"1")
    storage, root = opened(store)
    assert storage.keeps_versions(root) is (store.kind == "gcs")  # soft delete


def test_requests_on_s3(s3_store):
    s3_store.put_all({f"r{n % 5}/f{n}": b"data" for n in range(20)})
    storage, root = opened(s3_store)
    files = [file for found in storage.list_tree(root).values() for file in found.files.values()]
    for call in (
        lambda: storage.list(f"{root}/r1", "f1"),
        lambda: storage.list_tree(root),
        lambda: storage.stat(files[0].path),
        lambda: storage.read(files[0].path),
        lambda: storage.read(files[0].path, 1, 99),
        lambda: storage.delete(root, files),
    ):
        with s3_store.requests() as seen:
            call()
        assert len(seen) == 1, seen
    with s3_store.requests() as seen:
        storage.list(f"{root}/r1", "f1")
    assert "r1%2Ff1" in seen[0][1]


def test_changed_lists_once_for_several_batches_and_then_again(s3_store, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(objects, "time", clock)
    monkeypatch.setattr(objects, "FEW", 1)
    s3_store.put_all({f"f{n}": b"1" for n in range(8)})
    storage, root = opened(s3_store)
    files = sorted(storage.list(root).files.values())
    with s3_store.requests() as seen:
        assert storage.changed(root, files[:2]) == set()
        storage.list(f"{root}/.ckptctl")
        assert storage.changed(root, files[2:4]) == set()
    assert len(seen) == 2
    s3_store.put_all({"f0": b"2", "f4": b"2"})
    assert storage.changed(root, files[:2]) == {files[0].path}  # asked again: looked at again
    clock.monotonic = lambda: 3
    assert storage.changed(root, files[4:6]) == {files[4].path}
    storage.list(root)  # a new plan
    s3_store.put("f6", b"2")
    assert storage.changed(root, files[6:]) == {files[6].path}


def test_a_large_object_is_moved_in_parts_and_the_move_can_be_finished(s3_store, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART", 5 << 20)
    data = os.urandom((10 << 20) + 7)
    s3_store.put("big", data)
    storage, root = opened(s3_store)
    with s3_store.requests() as seen:
        storage.move(root, f"{root}/big", f"{root}/t/big")
    assert sum("partNumber=" in url for _, url in seen) == 3
    s3_store.put("big", data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(Conflict):
        storage.move(root, f"{root}/big", f"{root}/t/big")
    s3_store.put("big", data)
    storage.move(root, f"{root}/big", f"{root}/t/big")
    assert s3_store.tree() == {"t/big": data}


def test_a_page_that_fails_fails_the_listing(s3_store, monkeypatch):
    s3_store.put_all({"a": b"1", "b": b"1"})
    storage, root = opened(s3_store)
    page = storage._page

    def vanishing(bucket, prefix, flat, limit, token):
        return page("no-such-bucket" if token else bucket, prefix, flat, 1, token)

    monkeypatch.setattr(storage, "_page", vanishing)
    assert "Cannot list" in failure(storage.list, root)


def test_azure_pages(azure_store):
    azure_store.put_all({"a": b"1", "b/c": b"1", "d": b"1"})
    storage, root = opened(azure_store)
    assert sorted(name for name, _ in storage._entries(root, limit=1)) == ["a", "b/", "d"]


@conditional
def test_wrong_credentials_are_an_error_that_shows_no_secret(store, request):
    store.put("f", b"1")
    file = opened(store)[0].stat(f"{store.url}/f")
    wrong = "d3JvbmcgYW5kIHNlY3JldA=="
    if store.kind == "s3":
        store.options["secret"] = wrong
    else:
        right = request.getfixturevalue("azure_server").key
        store.options["connection_string"] = store.options["connection_string"].replace(
            right, wrong
        )
    storage, root = opened(store)
    for call in (storage.kind, storage.stat, storage.list, storage.list_tree, storage.read):
        text = failure(call, file.path)
        assert "credentials" in text and wrong not in text
    assert set(storage.delete(root, [file])) == {file.path}
    assert store.tree() == {"f": b"1"}


def test_no_credentials_for_s3(s3_store, monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    storage, root = open_storage(s3_store.url, {"endpoint_url": s3_store.options["endpoint_url"]})
    assert "Unable to locate credentials" in failure(storage.kind, root)


def test_an_endpoint_that_is_down_is_an_error(store, monkeypatch):
    monkeypatch.setattr(objects, "FIRST_ANSWER", 2)
    text = "".join(map(str, store.options.values()))
    port = text.partition(f"{HOST}:")[2][:5]
    dead = str(free_ports(1)[0])
    options = {k: v.replace(f":{port}", f":{dead}") for k, v in store.options.items()}
    storage, root = open_storage(store.url, options)
    assert f"Cannot list {root}" in failure(storage.kind, root)


def test_a_misspelt_option_is_refused(store):
    name = next(iter(store.options))
    with pytest.raises(InputError, match=f"Did you mean {name}"):
        open_storage(store.url, {**store.options, name[:-1]: "x"})


@pytest.mark.parametrize(
    "bad", [{"config_kwargs": {"nonsense": 1}}, {"endpoint_url": "not a url"}, {"profile": "none"}]
)
def test_a_bad_s3_option_is_refused(s3_store, bad):
    with pytest.raises(InputError, match="--storage-option"):
        open_storage(s3_store.url, {**s3_store.options, **bad})


@pytest.mark.parametrize("host", ["bucket", "bucket@account.dfs.core.windows.net"])
@pytest.mark.parametrize("protocol", ["abfs", "abfss"])
def test_azure_keeps_the_users_spelling(azure_store, protocol, host):
    azure_store.put("d/f", b"1")
    url = f"{protocol}://{host}/{azure_store.base}"  # the connection string names the endpoint
    storage, root = open_storage(url, azure_store.options)
    assert root == url[:-1]
    file = storage.list_tree(root)[f"{root}/d"].files["f"]
    assert (file.path, storage.read(file.path)) == (f"{url}d/f", b"1")
    assert storage.delete(root, [file]) == {} == azure_store.tree()


def test_azure_credentials_for_another_account_are_refused(azure_store):
    with pytest.raises(InputError, match="account other"):
        open_storage("abfs://bucket@other.dfs.core.windows.net/run", azure_store.options)
