"""obstore takes over small reads from S3 only where it would do just what s3fs does."""

import os
import pickle
import sys
import threading

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import Archived, Missing, open_storage, s3_quick
from tests.storage.stubs import CLASS, s3_error
from tests.support import need

DATA = b"0123456789"


@pytest.fixture
def bucket(s3_stub, monkeypatch):
    need("obstore")
    monkeypatch.setattr(s3_quick, "AFTER", 1)
    s3_stub.put("run/step=1/f", DATA)
    return s3_stub


def warmed(bucket, **options):
    """It has made the read from which it learns."""
    storage, root = open_storage(bucket.url, {**bucket.options, **options})
    storage.read(path := f"{root}/run/step=1/f")
    bucket.seen.clear()
    return storage, path


def is_quick(request):
    return "object_store" in request.headers["User-Agent"]


def clients(bucket):
    return ["obstore" if is_quick(request) else "s3fs" for request in bucket.seen]


def test_small_reads_give_the_same_bytes(bucket):
    storage, path = warmed(bucket)
    assert (storage.read(path), storage.read(path, 2, 5)) == (DATA, b"234")
    assert storage.read(path, 2, 2 + 2 * s3_quick.SMALL) == storage.read(path, 2) == DATA[2:]
    assert clients(bucket) == ["obstore", "obstore", "s3fs", "s3fs"]
    assert pickle.loads(pickle.dumps(storage)).read(path) == DATA


def test_a_change_compares_and_confirms_through_s3fs(bucket):
    storage, path = warmed(bucket)
    storage.replace(bucket.url, path, DATA, b"new")
    assert {*clients(bucket)} == {"s3fs"}


@pytest.mark.parametrize("source", ["options", "profile", "process"])
def test_it_signs_as_s3fs_does(source, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config := tmp_path / "config"))
    keys = '{"Version": 1, "AccessKeyId": "mine", "SecretAccessKey": "s", "SessionToken": "t"}'
    (tmp_path / "keys").write_text(keys)
    config.write_text(
        f"[profile process]\ncredential_process = cat {tmp_path}/keys\n[profile profile]\n"
        "aws_access_key_id = mine\naws_secret_access_key = s\naws_session_token = t\n"
    )
    given = {"key": "mine", "secret": "s", "token": "t"}
    if source != "options":
        given = {**dict.fromkeys(given), "profile": source}
    storage, path = warmed(bucket, client_kwargs={"region_name": "eu-west-3"}, **given)
    storage.read(path)
    (request,) = bucket.seen
    assert is_quick(request) and request.headers["x-amz-security-token"] == "t"
    scope = request.headers["Authorization"].split("/")
    assert scope[0].endswith("=mine") and scope[2] == "eu-west-3"


@pytest.mark.parametrize(
    "options",
    [
        {"requester_pays": True},
        {"s3_additional_kwargs": {"ExpectedBucketOwner": "1"}},
        {"anon": True, "key": None, "secret": None},
        {"config_kwargs": {"signature_version": "s3"}},
        {"config_kwargs": {"proxies": {"https": "http://127.0.0.1:9"}}},
    ],
)
def test_what_only_s3fs_can_send_stays_with_it(options, bucket):
    storage, path = warmed(bucket, **options)
    assert storage.read(path) == DATA and clients(bucket) == ["s3fs"]


@pytest.mark.parametrize("name", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "https_proxy"])
def test_so_does_a_connection_that_the_user_has_set_up(name, bucket, monkeypatch):
    fs = warmed(bucket)[0].open()
    for own in [*os.environ]:
        if own.upper().endswith(("_CA_BUNDLE", "_PROXY")):
            monkeypatch.delenv(own)
    assert not s3_quick._connects_in_its_own_way(fs, "https")
    monkeypatch.setenv(name, "http://127.0.0.1:9")
    assert s3_quick._connects_in_its_own_way(fs, "https")


def test_it_never_goes_to_another_address(bucket, monkeypatch):
    monkeypatch.setattr("obstore.sign", lambda *_: "http://127.0.0.1:9/bucket/run/step%3D1/f?a")
    storage, path = warmed(bucket)
    assert storage.read(path) == DATA and clients(bucket) == ["s3fs"]


def test_odd_keys_and_other_buckets_go_through_s3fs(bucket):
    bucket.put("a%20b", b"odd")
    storage, path = warmed(bucket)
    assert storage.read(f"{bucket.url}/a%20b") == b"odd"
    storage.read(path.replace("//bucket/", "//other/"))
    assert clients(bucket) == ["s3fs"] * 2 and bucket.seen[1].parts[0] == "other"


def test_s3fs_says_what_a_failure_means(bucket):
    storage, path = warmed(bucket)
    with pytest.raises(Missing):
        storage.read(f"{path}.gone")
    bucket.objects["run/step=1/f"].fields[CLASS] = "GLACIER"
    with pytest.raises(Archived):
        storage.read(path)
    bucket.intercept = lambda _: s3_error(403, "AccessDenied")
    with pytest.raises(StorageError, match="Check the credentials"):
        storage.read(path)
    assert clients(bucket) == ["obstore", "s3fs"] * 3


def test_once_it_alone_is_refused_it_rests_and_then_learns_again(bucket):
    storage, path = warmed(bucket)
    bucket.intercept = lambda request: is_quick(request) and s3_error(400, "ExpiredToken")
    assert {storage.read(path) for _ in range(13)} == {DATA}
    assert clients(bucket) == ["obstore", *["s3fs"] * 12, "obstore", "s3fs"]


def test_a_server_that_ignores_ranges(bucket):
    storage, path = warmed(bucket)
    bucket.intercept = lambda _: (200, DATA, {})
    assert storage.read(path, 2, 5) == b"234"


def test_without_obstore_and_after_a_fork_s3fs_reads(bucket, monkeypatch):
    forked, path = warmed(bucket)
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert warmed(bucket)[0].read(path) == DATA
    monkeypatch.setattr(s3_quick, "_forked", threading.Event())
    s3_quick._forked.set()
    assert forked.read(path) == DATA and clients(bucket) == ["s3fs"] * 2
