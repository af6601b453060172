"""Uploads to object stores and other fsspec filesystems. Each storage lends them its requests."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from ckptctl.model import File
from ckptctl.storage.uploads import Upload, part_size

Writing = Callable[[], AbstractContextManager[None]]  # turns a client's failures into ours


class Target(NamedTuple):
    """An object that is to be written."""

    bucket: str
    key: str
    size: int
    conditional: bool  # the store can refuse a name that is taken
    writing: Writing
    put_whole: Callable[[bytes], object]


class _Object(Upload):
    """A file of one part goes in one request."""

    def __init__(self, target: Target) -> None:
        self._target, self._writing = target, target.writing
        self._single = target.size <= part_size(target.size)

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
        self._target.put_whole(data)

    def _begin(self) -> None:
        return None

    def _put(self, number: int, data: bytes) -> None:
        raise NotImplementedError

    def _commit(self) -> None:
        return None


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


class S3Upload(_Object):
    in_order = False

    def __init__(
        self, target: Target, request: Callable[..., Any], status: Callable[[Exception], int | None]
    ) -> None:
        super().__init__(target)
        self._request, self._status = request, status
        self._sums: dict[int, bytes] = {}
        self._tags: dict[int, str] = {}  # of the parts that the server has
        self._id: str | None = None
        self._if_absent = {"IfNoneMatch": "*"} if target.conditional else {}

    def _call(self, method: str, **fields: Any) -> Any:
        return self._request(method, Key=self._target.key, **fields)

    def note(self, number: int, data: bytes) -> None:
        self._sums[number] = _md5(data)

    def vouches(self, stored: File) -> bool:
        sums = [self._sums[number] for number in sorted(self._sums)]
        tag = sums[0].hex() if self._single else f"{_md5(b''.join(sums)).hex()}-{len(sums)}"
        return stored.version == tag

    def _body(self, number: int, data: bytes) -> dict[str, Any]:
        if self._target.bucket.endswith("--x-s3"):  # directory buckets take no MD5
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
        key = self._target.key
        found = self._request("list_multipart_uploads", Prefix=key)
        for left in [one for one in found.get("Uploads", ()) if one["Key"] == key][-1:]:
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
            if self._status(error) == 400:  # its parts will never do
                self.close(keep=False)
            raise
        self._id, self.named = None, True

    def close(self, keep: bool) -> None:
        if self._id and not keep:
            with suppress(Exception):  # parts that are left behind are billed
                self._call("abort_multipart_upload", UploadId=self._id)
        self._id = None


class GCSUpload(_Object):
    def __init__(
        self, target: Target, url: str, send: Callable[..., Any], crc32c: Callable[[], str | None]
    ) -> None:
        """`send` returns the headers of the answer, and `crc32c` the stored object's checksum."""
        super().__init__(target)
        self._url, self._send, self._stored_crc, self._crc = url, send, crc32c, 0

    def note(self, number: int, data: bytes) -> None:
        import google_crc32c

        self._crc = google_crc32c.extend(self._crc, data)

    def vouches(self, stored: File) -> bool:
        return self._stored_crc() == base64.b64encode(self._crc.to_bytes(4, "big")).decode()

    def _begin(self) -> None:
        self._session: str = self._send(
            "POST",
            self._url,
            self._target.bucket,
            uploadType="resumable",
            ifGenerationMatch="0" if self._target.conditional else None,
            json={"name": self._target.key},
        )["Location"]

    def _put(self, number: int, data: bytes) -> None:
        start = number * part_size(self._target.size)
        span = f"bytes {start}-{start + len(data) - 1}/{self._target.size}"
        headers = {"Content-Range": span, "Content-Type": "application/octet-stream"}
        self._send("PUT", self._session, headers=headers, data=data)
        self.named = start + len(data) == self._target.size


class AzureUpload(_Object):
    """The service sums no whole blob, so a copy is read back."""

    in_order = False

    def __init__(self, target: Target, request: Callable[..., Any]) -> None:
        super().__init__(target)
        self._request = request

    def _put(self, number: int, data: bytes) -> None:
        self._request("stage_block", f"{number:06}", data)

    def _commit(self) -> None:
        from azure.core import MatchConditions

        size = self._target.size
        blocks = [f"{number:06}" for number in range(-(-size // part_size(size)))]
        if_absent = (
            {"match_condition": MatchConditions.IfMissing} if self._target.conditional else {}
        )
        self._request("commit_block_list", blocks, **if_absent)
        self.named = True


class Stream(NamedTuple):
    """The steps of writing one file through an fsspec filesystem."""

    path: str  # where it is written
    writing: Writing
    begin: Callable[[], Any]  # returns the open file
    imitate: Callable[[], None]  # give it the time and mode of its original
    commit: Callable[[], None]
    discard: Callable[[], None]


class StreamUpload(Upload):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._file: Any = None

    def begin(self) -> None:
        with self._stream.writing():
            self._file = self._stream.begin()

    def put(self, number: int, data: bytes) -> None:
        with self._stream.writing():
            self._file.write(data)

    def staged(self) -> str:
        with self._stream.writing():
            self._file.__exit__(None, None, None)  # in memory, `close` does nothing
        self._stream.imitate()
        return self._stream.path

    def commit(self) -> None:
        with self._stream.writing():
            self._stream.commit()
        self._file = None

    def close(self, keep: bool) -> None:
        if self._file is not None:
            with suppress(Exception):
                self._file.close()
            with suppress(Exception):
                self._stream.discard()
