"""S3 and compatible servers, through the client that s3fs configures."""

from __future__ import annotations

import base64
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from fsspec.asyn import sync

from ckptctl.model import File
from ckptctl.storage.base import archived
from ckptctl.storage.client import conflict
from ckptctl.storage.keys import Entry
from ckptctl.storage.objects import ABSENT, ObjectStorage
from ckptctl.storage.remote_uploads import S3Upload, Target
from ckptctl.storage.threads import WIDTH

COPY_PART = 512 << 20  # one request can copy 5 GB, but may time out on the way
_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
# Intelligent-Tiering archives no object that is smaller or younger, and no listing shows it.
_TIERED_BYTES, _TIERED_SECONDS = 128 << 10, 90 * 86400
_CHECKSUMS = [f"Checksum{name}" for name in ("CRC64NVME", "CRC32", "CRC32C", "SHA1", "SHA256")]
_HEADERS = ("ContentType", "ContentEncoding", "CacheControl", "Metadata")


def _timestamp(value: Any) -> Any:
    # botocore's general parser takes most of a listing's time, and a tenth of a read's.
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(TypeError, ValueError, AttributeError):
            return parse(value)
    from botocore.utils import parse_timestamp

    return parse_timestamp(value)


def _entry(key: str, size: int, fields: Mapping[str, Any]) -> Entry:
    # Whole seconds: a listing may have fractions, and a HEAD never does.
    mtime = float(int(fields["LastModified"].timestamp()))
    tier = fields.get("StorageClass")
    cold: bool | None = tier in _ARCHIVE_CLASSES or "ArchiveStatus" in fields
    if tier == "INTELLIGENT_TIERING" and "Key" in fields and size >= _TIERED_BYTES:
        cold = None if time.time() - mtime >= _TIERED_SECONDS else False
    return Entry(key, size, mtime, fields.get("ETag", "").strip('"'), cold)


def _response(error: BaseException) -> Mapping[str, Any]:
    """The answer behind the OSError that s3fs raises."""
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _code(error: BaseException) -> str | None:
    code: str | None = _response(error).get("Error", {}).get("Code")
    return code


class S3Storage(ObjectStorage):
    advice = (
        "Check the credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY), "
        "their permissions and the endpoint, then run the command again."
    )
    _conditional_deletes = True
    _any_prefix = True  # a directory bucket lists only prefixes that end in a slash

    def _passed_on(self, option: str) -> bool:
        return option == "profile"

    def _misconfigured(self, error: Exception) -> bool:
        names = ("ProfileNotFound", "PartialCredentialsError", "InvalidRetryConfigurationError")
        return super()._misconfigured(error) or type(error).__name__ in names

    def _connect(self, options: dict[str, Any]) -> Any:
        from fsspec.config import conf

        config: dict[str, Any] = {"max_pool_connections": 2 * WIDTH, "read_timeout": 60}
        if not {"AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE"} & os.environ.keys():
            config["retries"] = {"mode": "standard", "total_max_attempts": 3}
        if "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:
            # The default frames each body with a checksum, and some servers store the frame.
            config["request_checksum_calculation"] = "when_required"
        for protocol in ("s3", "s3a"):  # passing our own would hide the user's
            config.update(conf.get(protocol, {}).get("config_kwargs", {}))
        config.update(options.get("config_kwargs") or {})
        fs = self._filesystem(**{**options, "config_kwargs": config})
        sync(fs.loop, fs.set_session)
        if "session" not in options:
            parsers = fs.session.get_component("response_parser_factory")
            parsers.set_parser_defaults(timestamp_parser=_timestamp)
        return fs

    def _ambiguous(self, key: str) -> bool:
        return "?versionId=" in key

    def _status(self, error: Exception) -> int | None:
        status: int | None = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status

    def _cause(self, error: BaseException) -> str:
        if _code(error) == "NotImplemented":
            return (
                f"{super()._cause(error)} (for a server without conditional writes, "
                "pass --storage-option conditional_writes=false)"
            )
        return super()._cause(error)

    def _refused_as_archived(self, error: Exception) -> bool:
        return _code(error) in ("InvalidObjectState", "ObjectNotInActiveTierError")

    def _call(self, method: str, bucket: str, **fields: Any) -> Any:
        small = method in ("head_object", "list_objects_v2", "get_bucket_versioning")
        fs = self.open()
        with self._patience(small) as timeout:
            return fs.call_s3(method, Bucket=bucket, timeout=timeout, **fields)

    def _head(self, bucket: str, key: str) -> Entry:
        found = self._call("head_object", bucket, Key=key)
        # Servers that keep real directories answer for them too.
        directory = not found["ContentLength"] and "directory" in found.get("ContentType", "")
        return _entry(f"{key}/" if directory else key, found["ContentLength"], found)

    def _page(
        self, bucket: str, prefix: str, flat: bool, limit: int | None, token: str | None
    ) -> tuple[Sequence[Entry], str | None]:
        fields = {"Delimiter": None if flat else "/", "MaxKeys": limit, "ContinuationToken": token}
        given = {name: value for name, value in fields.items() if value}
        directory = prefix[: prefix.rfind("/") + 1]
        asked = prefix if self._any_prefix else directory
        try:
            page = self._call("list_objects_v2", bucket, Prefix=asked, **given)
        except OSError as error:
            if asked == directory or _code(error) != "InvalidRequest":
                raise
            self._any_prefix = False
            return self._page(bucket, prefix, flat, limit, token)
        token = page.get("NextContinuationToken") if page.get("IsTruncated") else None
        if page.get("IsTruncated") is not False and not token:
            raise OSError("the answer is not a whole S3 listing")
        entries = [_entry(item["Key"], item["Size"], item) for item in page.get("Contents", ())]
        return entries + [Entry(item["Prefix"]) for item in page.get("CommonPrefixes", ())], token

    def _get(self, bucket: str, key: str, start: int, end: int | None) -> tuple[bytes, str]:
        from s3fs.core import S3_RETRYABLE_ERRORS

        ranged = start or end is not None
        fields = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if ranged else {}

        async def fetch(fs: Any) -> tuple[Any, bytes | Exception]:
            # One visit to the loop's thread for both: each costs a tenth of a small read.
            found = await fs._call_s3("get_object", Bucket=bucket, Key=key, **fields)
            try:
                return found, bytes(await found["Body"].read())
            except S3_RETRYABLE_ERRORS as error:  # the client retries a request, but not its body
                return found, error
            finally:
                found["Body"].close()

        def get(tries: int) -> tuple[bytes, str]:
            found, data = self._run(fetch)
            if isinstance(data, Exception):
                if tries == 1:
                    raise data
                return get(tries - 1)
            if ranged and "ContentRange" not in found:  # the server sent all of it
                data = data[start:end]
            return data, found.get("ETag", "?").strip('"')

        return get(3)

    def _key_and_class(self, head: Mapping[str, Any]) -> dict[str, Any]:
        """Unless told these, S3 gives a new object the bucket's defaults."""
        names = ["StorageClass", "ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled"]
        if "SSEKMSKeyId" not in head and "ServerSideEncryption" in self.open().s3_additional_kwargs:
            del names[1:]  # there is no key to keep, and the user has asked for an encryption
        return {name: head[name] for name in names if head.get(name)}

    def _put(self, bucket: str, key: str, data: bytes, version: str | None, inherit: bool) -> str:
        fields = self._key_and_class(self._call("head_object", bucket, Key=key)) if inherit else {}
        if version is not None:
            fields |= {"IfNoneMatch": "*"} if version == ABSENT else {"IfMatch": f'"{version}"'}
        if not bucket.endswith("--x-s3"):  # Object Lock needs it; directory buckets do not take it
            digest = hashlib.md5(data, usedforsecurity=False).digest()
            fields["ContentMD5"] = base64.b64encode(digest).decode()
        stored = self._call("put_object", bucket, Key=key, Body=data, **fields)
        return str(stored.get("ETag", "").strip('"'))

    def _upload(self, path: str, target: Target) -> S3Upload:
        def request(method: str, **fields: Any) -> Any:
            return self._call(method, target.bucket, **fields)

        return S3Upload(target, request, self._status)

    def _remove_batch(self, bucket: str, files: Mapping[str, File]) -> set[str]:
        # XML cannot carry control characters, and turns a carriage return into another key.
        keys = [key for key in files if key.isprintable() and key == key.strip()]
        if not keys:
            return set()
        if self._conditional_deletes and self.swaps:
            objects = [{"Key": key, "ETag": f'"{files[key].version}"'} for key in keys]
            try:
                answer = self._call("delete_objects", bucket, Delete={"Objects": objects})
                if all(item.get("Code") != "NotImplemented" for item in answer.get("Errors", ())):
                    return _deleted(answer)
            except Exception as error:
                if not self._unsupported(error):
                    raise
            self._conditional_deletes = False
        objects = [{"Key": key} for key in keys]
        return _deleted(self._call("delete_objects", bucket, Delete={"Objects": objects}))

    def _unsupported(self, error: Exception) -> bool:
        """The server does not know conditional deletes."""
        rejected = ("NotImplemented", "MalformedXML", "InvalidArgument", "InvalidRequest")
        return _code(error) in rejected

    def _remove(self, bucket: str, key: str, file: File | None) -> None:
        if file:
            # Look first, since a server may ignore the condition.
            if self._head(bucket, key).file(file.path) != file:
                raise conflict(file.path)
            if self._conditional_deletes and self.swaps:
                try:
                    self._call("delete_object", bucket, Key=key, IfMatch=f'"{file.version}"')
                    return
                except Exception as error:
                    if not self._unsupported(error):
                        raise
        self._call("delete_object", bucket, Key=key)

    def _copy(self, file: File, target: str) -> None:
        (bucket, old), (_, key) = self._split(file.path), self._split(target)
        source = {
            "CopySource": {"Bucket": bucket, "Key": old},
            "CopySourceIfMatch": f'"{file.version}"',
        }
        for name, value in self.open().s3_additional_kwargs.items():
            if name.startswith("SSECustomer"):  # the user's own key opens the original too
                source[f"CopySource{name}"] = value
        head = self._call("head_object", bucket, Key=old)
        if _entry(old, file.size, head).archived:  # a copy of one on loan could not be checked
            raise archived(file.path)
        kept = self._key_and_class(head)
        if file.size <= COPY_PART:
            self._call("copy_object", bucket, Key=key, **source, **kept)
            return
        kept |= {name: head[name] for name in _HEADERS if name in head}
        started = self._call("create_multipart_upload", bucket, Key=key, **kept)
        upload = {"Key": key, "UploadId": started["UploadId"]}
        size = max(COPY_PART, -(-file.size // 10_000))  # an upload has at most 10,000 parts

        def part(start: int) -> dict[str, Any]:
            number = {"PartNumber": start // size + 1}
            span = f"bytes={start}-{min(start + size, file.size) - 1}"
            done = self._call(
                "upload_part_copy", bucket, CopySourceRange=span, **number, **upload, **source
            )
            return {"ETag": done["CopyPartResult"]["ETag"], **number}

        try:
            parts = {"Parts": self.each(part, range(0, file.size, size))}
            self._call("complete_multipart_upload", bucket, MultipartUpload=parts, **upload)
        except BaseException:
            with suppress(Exception):  # parts that are left behind are billed
                self._call("abort_multipart_upload", bucket, **upload)
            raise

    def _checksums_agree(self, one: File, other: File) -> bool | None:
        # Equal ETags mean equal content. Unequal ones say nothing of parts or under a KMS key.
        if one.version and one.version == other.version:
            return True
        ours, theirs = (
            self._call("head_object", bucket, Key=key, ChecksumMode="ENABLED")
            for bucket, key in map(self._split, (one.path, other.path))
        )
        for name in _CHECKSUMS:
            # One that ends in a number of parts depends on where they were cut.
            if all(head.get(name) and "-" not in head[name] for head in (ours, theirs)):
                return bool(ours[name] == theirs[name])
        return None

    def keeps_versions(self, path: str) -> bool:
        try:
            status = self._call("get_bucket_versioning", self._split(path)[0]).get("Status")
        except Exception:
            return False
        return bool(status == "Enabled")


def _deleted(answer: Mapping[str, Any]) -> set[str]:
    """A batch answers 200 even when it is denied, so only keys that it names count."""
    errors = {item.get("Key"): item.get("Code") for item in answer.get("Errors", ())}
    gone = {item["Key"] for item in answer.get("Deleted", ())} - errors.keys()
    return gone | {key for key, code in errors.items() if code == "NoSuchKey"}
