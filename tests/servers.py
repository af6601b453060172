"""Real object stores on loopback: one of each per test process, started on first use."""

import base64
import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import time
import uuid
from types import SimpleNamespace

import pytest

from tests.stores import AzureStore, GCSStore, LocalStore, MemoryStore, S3Store
from tests.support import need, unavailable

HOST = "127.0.0.1"
BUCKET = "bucket"

os.environ["GCSFS_NO_TELEMETRY"] = "1"


def _program(name):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == os.environ["NO_GCE_CHECK"] == "true"
    return shutil.which(name) or unavailable(f"{name} is not on PATH")


def free_ports(count):
    """Below the range of outgoing connections, and free 10000 higher too, as SeaweedFS needs."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12000, 22000)  # tests may seed the global one
        with contextlib.suppress(OSError), socket.socket() as low, socket.socket() as high:
            low.bind((HOST, port))
            high.bind((HOST, port + 10000))
            ports.add(port)
    return list(ports)


@contextlib.contextmanager
def _serving(directory, command, connect, ports=1, env=()):
    """Run `command(*ports)` and yield `connect(first port)` once that works."""
    log, failure = directory / "server.log", None
    for _ in range(3):  # another test process may take a port first
        chosen = free_ports(ports)
        with log.open("wb") as output:
            process = subprocess.Popen(
                command(*chosen),
                cwd=directory,
                env={**os.environ, **dict(env)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline:
                try:
                    socket.create_connection((HOST, chosen[0]), 1).close()
                    server = connect(chosen[0])
                except Exception as error:
                    failure = error
                    time.sleep(0.2)
                else:
                    yield server
                    return
            if process.poll() is None:
                break
        finally:
            process.kill()
            process.wait()
    pytest.fail(f"The server did not start: {failure}\n{log.read_text(errors='replace')[-2000:]}")


class S3Server:
    def __init__(self, port):
        self.endpoint, self._denied = f"http://{HOST}:{port}", {}
        self.client = self._client("test")
        self.make_bucket(BUCKET)

    def _client(self, name):
        import botocore.config
        import botocore.handlers
        import botocore.session

        client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=f"{name}key",
            aws_secret_access_key=f"{name}secret",
            config=botocore.config.Config(proxies={}),
        )
        # After an empty PUT that expects a 100, an older botocore stalls for a minute.
        client.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
        return client

    def make_bucket(self, name):
        if name not in [bucket["Name"] for bucket in self.client.list_buckets().get("Buckets", ())]:
            self.client.create_bucket(Bucket=name)
        self.client.put_object(Bucket=name, Key="ready", Body=b"a volume is writable")

    def deny_delete(self, bucket, keys):
        """Forbid the identity `limited` to delete these keys, and wait until that holds."""
        # SeaweedFS judges a batch by its bucket alone, so that is denied too.
        arn, probe = f"arn:aws:s3:::{bucket}", _prefix()
        denied = self._denied.setdefault(bucket, [arn])
        denied += [f"{arn}/{key}" for key in (*keys, probe)]
        statement = {
            "Effect": "Deny",
            "Principal": "arn:aws:iam::000000000000:user/limited",
            "Action": "s3:DeleteObject",
            "Resource": denied,
        }
        policy = {"Version": "2012-10-17", "Statement": [statement]}
        self.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
        limited = self._client("limited")
        with pytest.raises(limited.exceptions.ClientError, match="AccessDenied"):
            for _ in range(300):
                limited.delete_object(Bucket=bucket, Key=probe)
                time.sleep(0.05)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    need("s3fs")
    weed, directory = _program("weed"), tmp_path_factory.mktemp("seaweedfs")
    identities = [
        {
            "name": name,
            "credentials": [{"accessKey": f"{name}key", "secretKey": f"{name}secret"}],
            "actions": ["Read", "Write", "List", *more],
        }
        for name, more in (("test", ["Admin"]), ("limited", []))
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))

    def command(s3, master, volume, filer):
        data = directory / str(s3)
        data.mkdir()
        flags = (
            f"-ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.volumeSizeLimitMB=64 "
            f"-master.port={master} -volume.port={volume} -filer.port={filer} -volume.max=100 "
            f"-volume.minFreeSpace=0 -s3 -s3.port={s3} -s3.port.iceberg=0 -s3.config=s3.json"
        )
        # Now and then an idle server spins on a core, which would double the time of the tests.
        return ["nice", "-n", "10", weed, "server", f"-dir={data}", *flags.split()]

    # With keys in its environment the server would make an identity of them.
    env = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    with _serving(directory, command, S3Server, ports=4, env=env) as server:
        yield server
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    need("adlfs")
    azurite, key = _program("azurite-blob"), base64.b64encode(b"a dummy account key").decode()

    def command(port):
        flags = "--inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent"
        return [azurite, "--blobHost", HOST, "--blobPort", str(port), *flags.split()]

    def connect(port):
        from azure.storage.blob import BlobServiceClient

        text = (
            f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey={key};"
            f"BlobEndpoint=http://{HOST}:{port}/account;"
        )
        container = BlobServiceClient.from_connection_string(text).create_container(BUCKET)
        return SimpleNamespace(connection_string=text, container=container, key=key)

    directory, env = tmp_path_factory.mktemp("azurite"), {"AZURITE_ACCOUNTS": f"account:{key}"}
    with _serving(directory, command, connect, env=env) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    """The emulator's endpoint."""
    need("gcsfs")
    emulator = _program("gcp-storage-emulator")

    def command(port):
        flags = f"start -H {HOST} --port {port} --in-memory --default-bucket {BUCKET} -q"
        return [emulator, *flags.split()]

    def connect(port):
        GCSStore(f"http://{HOST}:{port}", BUCKET, "ready").names()
        return f"http://{HOST}:{port}"

    with _serving(tmp_path_factory.mktemp("gcs"), command, connect) as endpoint:
        yield endpoint


def _prefix():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def local_store(tmp_path_factory):
    return LocalStore(str(tmp_path_factory.mktemp("store")))


@pytest.fixture
def memory_store():
    store = MemoryStore(_prefix())
    yield store
    for name in store.names():
        store.remove(name)


@pytest.fixture
def s3_store(s3_server):
    return S3Store(s3_server, BUCKET, _prefix())


@pytest.fixture
def versioned_s3_store(s3_server):
    s3_server.make_bucket("versioned")
    enabled = {"Status": "Enabled"}
    s3_server.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration=enabled)
    return S3Store(s3_server, "versioned", _prefix())


@pytest.fixture
def azure_store(azure_server):
    return AzureStore(azure_server, _prefix())


@pytest.fixture
def gcs_store(gcs_server):
    return GCSStore(gcs_server, BUCKET, _prefix())


@pytest.fixture(params=["local", "memory", "s3", "azure"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """So that `-m 'not server'` leaves out every test that would start one."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        named = any(name.endswith("_server") for name in item.fixturenames)
        if named or params.get("store") in ("s3", "gcs", "azure"):
            item.add_marker("server")
