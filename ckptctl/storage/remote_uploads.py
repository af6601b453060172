"""Uploads to object stores and other fsspec filesystems, through each storage's own client."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ckptctl.model import File
from ckptctl.storage.azure import AzureStorage
from ckptctl.storage.base import Storage, parts_below
from ckptctl.storage.gcs import _OBJECT, GCSStorage
from ckptctl.storage.generic import GenericStorage
from ckptctl.storage.objects import ABSENT, ObjectStorage
from ckptctl.storage.s3 import S3Storage
from ckptctl.storage.uploads import Traits, Upload, part_size, staged_name, taken


def upload(storage: Storage, root: str, path: str, size: int, like: Traits) -> Upload:
    parts_below(root, path)
    if isinstance(storage, S3Storage):
        return _S3(storage, path, size)
    if isinstance(storage, GCSStorage):
        return _GCS(storage, path, size)
    if isinstance(storage, AzureStorage):
        return _Azure(storage, path, size)
    assert isinstance(storage, GenericStorage)
    return _Stream(storage, root, path, like)


def takes_threads(storage: Storage) -> bool:
    """One connection, as in SFTP, cannot be shared."""
    if not isinstance(storage, GenericStorage):
        return True
    return bool(storage._memory or storage._local or storage._filesystem.async_impl)


class _Object(Upload):
    """A file of one part goes in one request."""

    def __init__(self, storage: ObjectStorage, path: str, size: int) -> None:
        self._storage, self._path, self._size = storage, path, size
        self._bucket, self._key = storage._split(path)
        self._single = size <= part_size(size)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._storage._doing("write", self._path):
            try:
                yield
            except Exception as error:
                if self._storage._status(error) in (409, 412):
                    raise taken(self._path) from None
                raise

    def begin(self) -> None:
        if not self._single:
            with self._writing():
                self._begin()

    def put(self, number: int, data: bytes) -> None:
        with self._writing():
            if self._single:
                self._put_whole(data)
                self.named = True
            else:
                self._put(number, data)

    def commit(self) -> None:
        if not self._single:
            with self._writing():
                self._commit()

    def _put_whole(self, data: bytes) -> None:
        expected = ABSENT if self._storage.swaps else None
        self._storage._put(self._bucket, self._key, data, expected, False)

    def _begin(self) -> None:
        return None

    def _put(self, number: int, data: bytes) -> None:
        raise NotImplementedError

    def _commit(self) -> None:
        return None


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


class _S3(_Object):
    in_order = False
    _storage: S3Storage

    def __init__(self, storage: S3Storage, path: str, size: int) -> None:
        super().__init__(storage, path, size)
        self._sums: dict[int, bytes] = {}
        self._tags: dict[int, str] = {}  # of the parts that the server has
        self._id: str | None = None
        self._if_absent = {"IfNoneMatch": "*"} if storage.swaps else {}

    def _call(self, method: str, **fields: Any) -> Any:
        return self._storage._call(method, self._bucket, Key=self._key, **fields)

    def note(self, number: int, data: bytes) -> None:
        self._sums[number] = _md5(data)

    def vouches(self, stored: File) -> bool:
        sums = [self._sums[number] for number in sorted(self._sums)]
        tag = sums[0].hex() if self._single else f"{_md5(b''.join(sums)).hex()}-{len(sums)}"
        return stored.version == tag

    def _body(self, number: int, data: bytes) -> dict[str, Any]:
        if self._bucket.endswith("--x-s3"):  # directory buckets take no MD5
            return {"Body": data}
        return {"Body": data, "ContentMD5": base64.b64encode(self._sums[number]).decode()}

    def _put_whole(self, data: bytes) -> None:
        self._call("put_object", **self._body(0, data), **self._if_absent)

    def _begin(self) -> None:
        with suppress(Exception):  # the login may not be allowed to look
            self._adopt()
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]

    def _adopt(self) -> None:
        """Go on with the upload that an interrupted try left."""
        found = self._storage._call("list_multipart_uploads", self._bucket, Prefix=self._key)
        for left in [one for one in found.get("Uploads", ()) if one["Key"] == self._key][-1:]:
            tags, after = dict[int, str](), 0
            while True:
                page = self._call("list_parts", UploadId=left["UploadId"], PartNumberMarker=after)
                tags |= {part["PartNumber"] - 1: part["ETag"] for part in page.get("Parts", ())}
                if not page.get("IsTruncated") or page["NextPartNumberMarker"] <= after:
                    break
                after = page["NextPartNumberMarker"]
            self._id, self._tags = left["UploadId"], tags

    def _put(self, number: int, data: bytes) -> None:
        if self._tags.get(number, "").strip('"') != self._sums[number].hex():
            fields = {"UploadId": self._id, "PartNumber": number + 1, **self._body(number, data)}
            self._tags[number] = self._call("upload_part", **fields)["ETag"]

    def _commit(self) -> None:
        parts = [{"PartNumber": n + 1, "ETag": self._tags[n]} for n in sorted(self._sums)]
        fields = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}, **self._if_absent}
        try:
            self._call("complete_multipart_upload", **fields)
        except Exception as error:
            if self._storage._status(error) == 400:  # its parts will never do
                self.close(keep=False)
            raise
        self._id, self.named = None, True

    def close(self, keep: bool) -> None:
        if self._id and not keep:
            with suppress(Exception):  # parts that are left behind are billed
                self._call("abort_multipart_upload", UploadId=self._id)
        self._id = None


class _GCS(_Object):
    _storage: GCSStorage
    _crc = 0

    def note(self, number: int, data: bytes) -> None:
        import google_crc32c

        self._crc = google_crc32c.extend(self._crc, data)

    def vouches(self, stored: File) -> bool:
        with self._storage._doing("read", self._path):
            theirs = self._storage._json("GET", _OBJECT, self._bucket, self._key).get("crc32c")
        return bool(theirs == base64.b64encode(self._crc.to_bytes(4, "big")).decode())

    def _request(self, method: str, url: str, *names: str, **fields: Any) -> Any:
        status, headers, _, _ = self._storage._run(
            lambda fs: fs._request(method, url, *names, **fields)
        )
        if status >= 300 and status != 308:  # which asks for the next part
            raise OSError(f"the store answered with status {status}")
        return headers

    def _begin(self) -> None:
        self._session: str = self._request(
            "POST",
            self._storage._url_of("upload", "b/{}/o"),
            self._bucket,
            uploadType="resumable",
            ifGenerationMatch="0" if self._storage.swaps else None,
            json={"name": self._key},
        )["Location"]

    def _put(self, number: int, data: bytes) -> None:
        start = number * part_size(self._size)
        span = f"bytes {start}-{start + len(data) - 1}/{self._size}"
        headers = {"Content-Range": span, "Content-Type": "application/octet-stream"}
        self._request("PUT", self._session, headers=headers, data=data)
        self.named = start + len(data) == self._size


class _Azure(_Object):
    """The service sums no whole blob, so a copy is read back."""

    in_order = False
    _storage: AzureStorage

    def _put(self, number: int, data: bytes) -> None:
        self._storage._blob("stage_block", self._bucket, self._key, f"{number:06}", data)

    def _commit(self) -> None:
        from azure.core import MatchConditions

        blocks = [f"{number:06}" for number in range(-(-self._size // part_size(self._size)))]
        if_absent = {"match_condition": MatchConditions.IfMissing} if self._storage.swaps else {}
        self._storage._blob("commit_block_list", self._bucket, self._key, blocks, **if_absent)
        self.named = True


class _Stream(Upload):
    """With no rename, a file is written under its own name, as atomically as the store does it."""

    def __init__(self, storage: GenericStorage, root: str, path: str, like: Traits) -> None:
        self._storage, self._root, self._path, self._like = storage, root, path, like
        self._parent, _, name = path.rpartition("/")
        self._written = f"{self._parent}/{staged_name(name)}" if storage._renames else path
        self._stream: Any = None

    def begin(self) -> None:
        storage = self._storage
        with storage._doing("write", self._path):
            storage._guard(self._root, self._path)
            storage._make(self._parent)
            if storage._exists(self._path):
                raise taken(self._path)
            if storage._exists(self._written):
                storage._remove(self._written)
            self._stream = storage.open().open(storage._key(self._written), "wb")

    def put(self, number: int, data: bytes) -> None:
        with self._storage._doing("write", self._path):
            self._stream.write(data)

    def staged(self) -> str:
        with self._storage._doing("write", self._path):
            self._stream.__exit__(None, None, None)  # in memory, `close` does nothing
        fs, key = self._storage.open(), self._storage._key(self._written)
        seconds = self._like.mtime_ns / 1e9
        with suppress(Exception):  # few protocols can set these
            if self._storage._local:
                os.utime(key, ns=(self._like.mtime_ns, self._like.mtime_ns))
            else:
                fs.ftp.utime(key, (seconds, seconds))
        with suppress(Exception):
            if self._like.mode is not None:
                getattr(fs, "ftp", fs).chmod(key, self._like.mode & 0o777)
        return self._written

    def commit(self) -> None:
        if self._written != self._path:
            with self._storage._doing("write", self._path):
                if self._storage._exists(self._path):
                    raise taken(self._path)
                self._storage._rename(self._written, self._path)
        self._stream = None

    def close(self, keep: bool) -> None:
        if self._stream is not None:
            with suppress(Exception):
                self._stream.close()
            with suppress(Exception):
                self._storage._remove(self._written)
