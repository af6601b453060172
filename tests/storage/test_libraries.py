"""What ckptctl relies on in the stores' libraries: documented options, and a few private names."""

import ast

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem

from ckptctl.errors import StorageError
from ckptctl.storage import open_storage
from tests.storage.conftest import DiskFileSystem, opened
from tests.support import ROOT

# No public name serves for these. Each has a test here or in test_filesystems.py.
PRIVATE = {
    "azure.py": {"_config"},
    "gcs.py": {"_request"},
    "generic.py": {"_rm_file"},
    "generic_reading.py": {"_get_kwargs_from_urls", "_strip_protocol"},
    "hdfs.py": {"_call"},
    "s3.py": {"_call_s3"},
}
OURS = ("self", "super()", "File")


def test_no_other_private_name_is_used():
    found = {}
    for path in (ROOT / "ckptctl/storage").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            private = isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]
            if private and ast.unparse(node.value) not in OURS:
                found.setdefault(path.name, set()).add(node.attr)
    assert found == PRIVATE


def test_s3_requester_pays_is_sent_with_every_request(s3_stub):
    storage, root = open_storage(s3_stub.url, {**s3_stub.options, "requester_pays": True})
    storage.write(root, f"{root}/f", b"1")
    storage.move(root, f"{root}/f", f"{root}/t")
    assert set(storage.list(root).files) == {"t"}
    assert {request.headers["x-amz-request-payer"] for request in s3_stub.seen} == {"requester"}


def test_azure_is_not_anonymous_unless_asked(azure_store, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ANON", raising=False)
    assert opened(azure_store)[0].open().anon is False


def test_azure_retries_soon_and_sends_the_users_timeout(azure_store, monkeypatch):
    from azure.core.exceptions import ServiceRequestError
    from azure.core.pipeline.transport import AioHttpTransport
    from azure.storage.blob.aio import ExponentialRetry

    urls, waits = [], []
    send, backoff = AioHttpTransport.send, ExponentialRetry.get_backoff_time

    async def flaky(transport, request, **fields):
        urls.append(request.url)
        if len(urls) == 1:
            raise ServiceRequestError("refused")
        return await send(transport, request, **fields)

    monkeypatch.setattr(AioHttpTransport, "send", flaky)
    monkeypatch.setattr(ExponentialRetry, "get_backoff_time", lambda *a: waits.append(backoff(*a)))
    storage, root = open_storage(azure_store.url, {**azure_store.options, "timeout": 77})
    assert storage.stat(f"{root}/f") is None
    assert len(waits) == 1 and waits[0] < 3 and "timeout=77" in urls[1]


def test_a_gcs_status_that_gcsfs_lets_through_is_never_content(gcs_stub):
    gcs_stub.put("f", b"1")
    storage, root = opened(gcs_stub)
    file = storage.stat(f"{root}/f")
    gcs_stub.intercept = lambda _: (499, "", {})
    with pytest.raises(StorageError, match="499"):
        storage.read(file.path)
    assert set(storage.delete(root, [file])) == {file.path}


def test_a_protocol_parses_its_own_urls(tmp_path):
    class Hosted(DiskFileSystem):
        protocol = "hosted"

        @staticmethod
        def _get_kwargs_from_urls(url):
            return {"host": url.split("/")[2]}

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("hosted://server")

    for name in ("_get_kwargs_from_urls", "_strip_protocol"):
        assert hasattr(fsspec.AbstractFileSystem, name)
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    (tmp_path / "a::b").write_bytes(b"1")  # at which the public `url_to_fs` would cut
    storage, path = open_storage(f"hosted://server{tmp_path}/a::b")
    assert (storage.open().storage_options["host"], storage.read(path)) == ("server", b"1")


def test_a_default_rm_file_is_never_given_a_pattern():
    removed = []

    class Bulk(AsyncFileSystem):
        protocol = "bulk"

        async def _info(self, path, **_):
            return {"name": path, "type": "file", "size": 1, "mtime": 1}

        async def _rm(self, path, **_):
            removed.append(path)

    fsspec.register_implementation("bulk", Bulk, clobber=True)
    storage, root = open_storage("bulk://run")
    assert set(storage.delete(root, [storage.stat(f"{root}/a*")])) == {f"{root}/a*"}
    assert removed == []
