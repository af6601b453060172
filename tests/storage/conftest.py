import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from ckptctl.storage import open_storage


class DiskFileSystem(LocalFileSystem):
    """A user's own protocol, on which writing a file is not atomic."""

    protocol = "disk"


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
