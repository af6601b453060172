import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from ckptctl.storage import open_storage
from tests.storage import stubs
from tests.support import need


class DiskFileSystem(LocalFileSystem):
    """A user's own protocol, on which writing a file is not atomic."""

    protocol = "disk"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("disk://"))


fsspec.register_implementation("disk", DiskFileSystem, clobber=True)


def opened(store):
    """The storage under test and its root."""
    scheme = "disk://" if store.kind == "disk" else ""
    return open_storage(scheme + store.url, store.options)


@pytest.fixture
def disk_store(local_store):
    local_store.kind = "disk"
    return local_store


@pytest.fixture(params=["local", "disk", "memory", "s3", "azure", "gcs"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def s3_stub():
    need("s3fs")
    with stubs.S3().serving() as stub:
        yield stub


@pytest.fixture
def gcs_stub():
    need("gcsfs")
    with stubs.GCS().serving() as stub:
        yield stub
