"""A read that repeats an earlier request sends what botocore would, and gives the same."""

import json
import pickle
import shutil
import ssl
import subprocess
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import Archived, Missing, open_storage, s3_quick
from tests.storage.stubs import CLASS, S3, s3_error
from tests.support import need

DATA = b"0123456789"
NO_KEYS = {"key": None, "secret": None}


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    need("s3fs")
    monkeypatch.setattr(s3_quick, "AFTER", 1)


def warmed(bucket, **options):
    """It has made the read from which it learns, of a range of another file."""
    bucket.put("first +", b"other")
    bucket.put("run/f", DATA)
    storage, root = open_storage(bucket.url, {**bucket.options, **options})
    storage.read(f"{root}/first +", 1, 3)
    bucket.seen.clear()
    return storage, f"{root}/run/f"


def kinds(bucket):
    """botocore numbers the attempts of its own calls."""
    return ["usual" if "amz-sdk-request" in r.headers else "quick" for r in bucket.seen]


def read_both_ways(bucket, storage, path, *span):
    """The bytes and the quick request, which is the usual one but for the time."""

    def sent(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        headers["authorization"] = headers.get("authorization", "").partition("/")[0]
        varying = ("amz-sdk-", "x-amz-date", "user-agent")
        return request.target, {k: v for k, v in headers.items() if not k.startswith(varying)}

    bucket.seen.clear()
    data = storage.read(path, *span)
    with mock.patch.object(s3_quick, "AFTER", float("inf")):
        assert storage.read(path, *span) == data
    assert kinds(bucket) == ["quick", "usual"]
    assert sent(bucket.seen[0]) == sent(bucket.seen[1])
    return data, bucket.seen[0]


def test_ranges_odd_keys_and_a_replaced_object(s3_stub):
    storage, path = warmed(s3_stub)
    for start, end in [(0, None), (2, 5), (2, None), (2, 500)]:
        assert read_both_ways(s3_stub, storage, path, start, end)[0] == DATA[start:end]
    for key in ["a b", "a%20b", "a+b", "é/ü", "step=1,a:b", "*~[x]", "a#b?c", "a\\b", "a\tb"]:
        s3_stub.put(key, key.encode())
        assert read_both_ways(s3_stub, storage, f"{s3_stub.url}/{key}")[0] == key.encode()
    with pytest.raises(StorageError, match="for another one"):
        storage.read(f"{s3_stub.url}/run//f")
    s3_stub.put("run/f", b"new")
    assert read_both_ways(s3_stub, storage, path)[0] == b"new"
    assert pickle.loads(pickle.dumps(storage)).read(path) == b"new"


@pytest.mark.parametrize(
    "options",
    [
        {"token": "t", "requester_pays": True, "version_aware": True},
        {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}},
        {"anon": True, **NO_KEYS},
    ],
)
def test_options_apply(options, s3_stub):
    assert read_both_ways(s3_stub, *warmed(s3_stub, **options))[0] == DATA


def test_credentials_that_expire_are_renewed(s3_stub, tmp_path, monkeypatch):
    def issue(name):
        end = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        keys = dict.fromkeys(("AccessKeyId", "SecretAccessKey", "SessionToken"), name)
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, "Expiration": end, **keys}))

    monkeypatch.setenv("AWS_CONFIG_FILE", str(config := tmp_path / "config"))
    config.write_text(f"[profile mine]\ncredential_process = cat {tmp_path}/keys\n")
    issue("old")
    storage, path = warmed(s3_stub, profile="mine", **NO_KEYS)
    issue("new")
    assert read_both_ways(s3_stub, storage, path)[1].headers["x-amz-security-token"] == "new"


def test_a_bucket_in_another_region(s3_stub):
    moved = 301, "", {"x-amz-bucket-region": "eu-west-3"}
    s3_stub.intercept = lambda r: "/eu-west-3/" not in r.headers["Authorization"] and moved
    storage, path = warmed(s3_stub)
    assert storage.read(path) == DATA and kinds(s3_stub) == ["quick"]


def test_a_proxy_and_a_bucket_in_the_hosts_name(s3_stub):
    """The stub is the proxy, so the name is never looked up."""
    address = s3_stub.options["endpoint_url"]
    config = {"proxies": {"http": address}, "s3": {"addressing_style": "virtual"}}
    s3_stub.intercept = lambda _: (200, DATA, {})
    storage, path = warmed(s3_stub, endpoint_url="http://localhost:9", config_kwargs=config)
    request = read_both_ways(s3_stub, storage, path)[1]
    assert request.target == "http://bucket.localhost:9/run/f"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_private_authority(tmp_path, monkeypatch):
    make = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=stub"
        " -addext subjectAltName=IP:127.0.0.1 -keyout key -out ca"
    )
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    tls, authority = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), str(tmp_path / "ca")
    tls.load_cert_chain(authority, tmp_path / "key")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with S3().serving(tls) as bucket:
        bucket.options["endpoint_url"] = bucket.options["endpoint_url"].replace("http", "https")
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            warmed(bucket)
        trusting = warmed(bucket, client_kwargs={"verify": authority})
        assert read_both_ways(bucket, *trusting)[0] == DATA
        monkeypatch.setenv("AWS_CA_BUNDLE", authority)
        assert read_both_ways(bucket, *warmed(bucket))[0] == DATA


def test_what_cannot_be_repeated_is_not(s3_stub):
    from aiobotocore.session import AioSession

    for options in {"s3_additional_kwargs": {"VersionId": "1"}}, {"session": AioSession()}:
        storage, path = warmed(s3_stub, **options)
        assert storage.read(path) == DATA and kinds(s3_stub) == ["usual"]


def test_nor_is_a_read_of_another_bucket_or_for_a_change(s3_stub):
    storage, path = warmed(s3_stub)
    storage.read(path.replace("//bucket/", "//other/"))
    storage.replace(s3_stub.url, path, DATA, b"new")
    assert {*kinds(s3_stub)} == {"usual"} and s3_stub.seen[0].parts[0] == "other"


def test_the_usual_read_says_what_a_failure_means(s3_stub):
    storage, path = warmed(s3_stub)
    with pytest.raises(Missing):
        storage.read(f"{path}.gone")
    s3_stub.objects["run/f"].fields[CLASS] = "GLACIER"
    with pytest.raises(Archived):
        storage.read(path)
    s3_stub.intercept = lambda _: s3_error(416, "InvalidRange")
    assert storage.read(path, 20, 30) == b""
    s3_stub.put("run/f", DATA)
    s3_stub.intercept = lambda _: kinds(s3_stub)[-1] == "quick" and s3_error(503, "SlowDown")
    assert storage.read(path) == DATA and kinds(s3_stub) == ["quick", "usual"] * 4


def test_a_faulty_answer_is_not_taken_for_the_file(s3_stub):
    storage, path = warmed(s3_stub)
    for cause, answer in {
        "checksum": (200, DATA, {"x-amz-checksum-crc32": "AAAAAA=="}),
        "not completed": (200, DATA[:4], {"Content-Length": 10, "Connection": "close"}),
        "304": (304, b"", {}),
    }.items():
        s3_stub.intercept = lambda request, answer=answer: request.parts[-1] == "f" and answer
        with pytest.raises(StorageError, match=cause):
            storage.read(path)
    s3_stub.intercept = lambda _: (200, DATA, {})  # it ignores ranges
    assert read_both_ways(s3_stub, storage, path, 2, 5)[0] == b"234"
