"""From a URL to the storage that serves it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from ckptctl.errors import InputError
from ckptctl.storage.azure import AzureStorage
from ckptctl.storage.base import Storage
from ckptctl.storage.client import ClientStorage, plain
from ckptctl.storage.gcs import GCSStorage
from ckptctl.storage.generic import GenericStorage
from ckptctl.storage.hdfs import WebHDFSStorage
from ckptctl.storage.s3 import S3Storage
from ckptctl.storage.sftp import SFTPStorage

# By name, so that a subclass is recognised and no other cloud's library is imported.
_CLOUDS: dict[str, type[ClientStorage]] = {
    "S3FileSystem": S3Storage,
    "GCSFileSystem": GCSStorage,
    "AzureBlobFileSystem": AzureStorage,
}
_SERVERS: dict[str, type[ClientStorage]] = {
    "fsspec.implementations.sftp": SFTPStorage,
    "fsspec.implementations.webhdfs": WebHDFSStorage,
}
_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
_CREDENTIAL = re.compile(r"^[^/@]*:[^/]*@|[?&](sig|x-amz-signature|x-goog-signature)=", re.I)


def open_remote(url: str, options: Mapping[str, object]) -> tuple[Storage, str]:
    """Return the storage for `url`, and the URL with no trailing slash."""
    protocol, _, rest = url.partition("://")
    if _CREDENTIAL.search(rest):
        # Paths are printed, and stored in records and in the index.
        raise InputError(
            f"The {protocol}:// URL holds a credential. Pass that with --storage-option instead."
        )
    filesystem = _filesystem(protocol)
    cloud = next((_CLOUDS[c.__name__] for c in filesystem.__mro__ if c.__name__ in _CLOUDS), None)
    rest = rest.strip("/") if issubclass(filesystem, MemoryFileSystem) else rest.rstrip("/")
    if not plain(rest if cloud else rest.removeprefix("/")):
        # On an object store `a//b` and `a/b` are different keys, so neither is guessed.
        raise InputError(
            f"{url} has an empty, '.' or '..' part. Give the full path, as in "
            f"{protocol}://bucket/runs/a."
        )
    url = f"{protocol}://{rest}"
    servers = (_SERVERS[c.__module__] for c in filesystem.__mro__ if c.__module__ in _SERVERS)
    storage = (cloud or next(servers, GenericStorage))(filesystem, url, options)
    storage.open()
    return storage, url


def _filesystem(protocol: str) -> Any:
    name = protocol if protocol in fsspec.registry else protocol.lower()
    try:
        # adlfs registers abfss only in some versions.
        filesystem = fsspec.get_filesystem_class("abfs" if name == "abfss" else name)
    except ImportError as error:
        if name not in _EXTRAS:
            raise InputError(f"{protocol}:// needs a package that is missing: {error}") from error
        package, extra = _EXTRAS[name]
        raise InputError(
            f"{protocol}:// needs {package}. Run `pip install {package}`, or "
            f"`pip install '.[{extra}]'` in a checkout of ckptctl."
        ) from error
    except ValueError:
        raise InputError(
            f"{protocol}:// is not a known protocol. Use a local path, s3://, gs://, az:// "
            "or a protocol that is registered with fsspec."
        ) from None
    if issubclass(filesystem, CachingFileSystem):
        raise InputError(f"{protocol}:// serves cached copies. Give the store's own URL.")
    return filesystem
