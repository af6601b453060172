"""Google Cloud Storage, through the JSON API and the session that gcsfs signs."""

from __future__ import annotations

import json
import logging
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from ckptctl.model import File
from ckptctl.storage.base import Listing, parts_below
from ckptctl.storage.client import conflict
from ckptctl.storage.keys import Entry
from ckptctl.storage.objects import ABSENT, ObjectStorage
from ckptctl.storage.remote_uploads import GCSUpload, Target

_OBJECT = "b/{}/o/{}"
_FIELDS = "kind,nextPageToken,prefixes,items(name,size,timeCreated,generation)"
_HEADERS = ("contentType", "contentEncoding", "cacheControl", "customTime", "metadata")

# gcsfs logs a traceback for each failure, which Python prints when no handler exists.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def _entry(item: Mapping[str, Any]) -> Entry:
    # Not `updated`, which also moves when a lifecycle rule changes the storage class.
    mtime = datetime.fromisoformat(item["timeCreated"]).timestamp()
    return Entry(item["name"], int(item["size"]), mtime, str(item["generation"]))


def _kms_key(item: Mapping[str, Any]) -> str | None:
    """An object names a version of its key, and a request must name the key."""
    return item.get("kmsKeyName", "").partition("/cryptoKeyVersions/")[0] or None


def _only(item: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: item[name] for name in names if item.get(name)}


class GCSStorage(ObjectStorage):
    advice = (
        "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth "
        "application-default login`), their permissions and the connection, then run the "
        "command again."
    )

    def _reset(self) -> None:
        super()._reset()
        self._hierarchical: dict[str, bool] = {}

    def _connect(self, options: dict[str, Any]) -> Any:
        return self._filesystem(**options)

    def _misconfigured(self, error: Exception) -> bool:
        return super()._misconfigured(error) or isinstance(error, FileNotFoundError)

    def _status(self, error: Exception) -> int | None:
        if isinstance(error, OSError) and error.errno is None:  # with one, it is a local file's
            if str(error).startswith("Forbidden"):
                return 403
            return {FileNotFoundError: 404, FileExistsError: 412}.get(type(error))
        code = getattr(error, "code", None)
        return code if isinstance(code, int) else None

    def _call(self, method: str, url: str, *names: str, small: bool = False, **fields: Any) -> Any:
        # The public `call` hides the status.
        status, _, _, body = self._run(lambda fs: fs._request(method, url, *names, **fields), small)
        if status >= 300:  # gcsfs lets 499 through
            raise OSError(f"the store answered with status {status}")
        return status, body

    def _json(self, method: str, url: str, *names: str, **fields: Any) -> Any:
        return json.loads(self._call(method, url, *names, small=method == "GET", **fields)[1])

    def _url_of(self, service: str, resource: str) -> str:
        return f"{self.open().base.removesuffix('storage/v1/')}{service}/storage/v1/{resource}"

    def _has_folders(self, bucket: str) -> bool:
        """In a hierarchical namespace a folder outlives its objects, and a mount shows it."""
        if bucket not in self._hierarchical:
            layout = {}
            # The prefix is for those who may list only a part of the bucket.
            with self._unless(400, 403, 404, 501):  # not every server knows the question
                prefix = self._split(self._url)[1]
                layout = self._json(
                    "GET", "b/{}/storageLayout", bucket, prefix=f"{prefix}/" if prefix else None
                )
            enabled = layout.get("hierarchicalNamespace", {}).get("enabled")
            self._hierarchical[bucket] = bool(enabled)
        return self._hierarchical[bucket]

    def kind(self, path: str) -> Literal["file", "dir"] | None:
        found, (bucket, key) = super().kind(path), self._split(path)
        if found or not key or not self._has_folders(bucket):
            return found
        parent, _, name = path.rpartition("/")
        return "dir" if name in self.list(parent, name).dirs else None

    def list_tree(self, path: str) -> dict[str, Listing]:
        with self._doing("list", path):
            folders = self._has_folders(self._split(path)[0])
        return self._walk(path) if folders else super().list_tree(path)  # which shows no folder

    def list_flat(self, path: str, most: int) -> dict[str, Listing]:
        with self._doing("list", path):
            folders = self._has_folders(self._split(path)[0])
        return {} if folders else super().list_flat(path, most)

    def make_directory(self, root: str, path: str) -> None:
        if path != root:
            parts_below(root, path)
        bucket, key = self._split(path)
        with self._doing("create", path), self._unless(409):
            if key and self._has_folders(bucket):
                folder = {"name": f"{key}/"}
                self._call("POST", "b/{}/folders", bucket, recursive="true", json=folder)

    def _remove_folder(self, bucket: str, key: str) -> None:
        if self._has_folders(bucket):
            self._call("DELETE", "b/{}/folders/{}", bucket, f"{key}/")

    def _head(self, bucket: str, key: str) -> Entry:
        return _entry(self._json("GET", _OBJECT, bucket, key))

    def _page(
        self, bucket: str, prefix: str, flat: bool, limit: int | None, token: str | None
    ) -> tuple[Sequence[Entry], str | None]:
        page = self._json(
            "GET",
            "b/{}/o",
            bucket,
            prefix=prefix or None,
            delimiter=None if flat else "/",
            includeFoldersAsPrefixes="true" if not flat and self._has_folders(bucket) else None,
            maxResults=limit,
            pageToken=token,
            fields=_FIELDS,
        )
        if page.get("kind") != "storage#objects":
            raise OSError("the answer is not a GCS listing")
        entries = [*map(_entry, page.get("items", ())), *map(Entry, page.get("prefixes", ()))]
        return entries, page.get("nextPageToken")

    def _get(self, bucket: str, key: str, start: int, end: int | None) -> tuple[bytes, str]:
        ranged = start or end is not None
        headers = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if ranged else {}
        url = self._url_of("download", _OBJECT)
        status, data = self._call("GET", url, bucket, key, alt="media", headers=headers)
        return data if status == 206 else data[start:end], "?"

    def _current(self, bucket: str, key: str) -> tuple[bytes, str]:
        # A generation never comes back, so one read before the content can only be too strict.
        version = self._head(bucket, key).version
        return self._get(bucket, key, 0, None)[0], version

    def _put(self, bucket: str, key: str, data: bytes, version: str | None, inherit: bool) -> str:
        old = self._json("GET", _OBJECT, bucket, key) if inherit else {}
        boundary, item = uuid.uuid4().hex, {"name": key, **_only(old, "storageClass")}
        head = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(item)}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        stored = self._json(
            "POST",
            self._url_of("upload", "b/{}/o"),
            bucket,
            uploadType="multipart",
            ifGenerationMatch="0" if version == ABSENT else version,
            kmsKeyName=_kms_key(old),
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            data=head.encode() + data + f"\r\n--{boundary}--".encode(),
        )
        return str(stored["generation"])

    def _upload(self, path: str, target: Target) -> GCSUpload:
        def send(method: str, url: str, *names: str, **fields: Any) -> Any:
            status, headers, _, _ = self._run(lambda fs: fs._request(method, url, *names, **fields))
            if status >= 300 and status != 308:  # which asks for the next part
                raise OSError(f"the store answered with status {status}")
            return headers

        def crc32c() -> Any:
            with self._doing("read", path):
                return self._json("GET", _OBJECT, target.bucket, target.key).get("crc32c")

        return GCSUpload(target, self._url_of("upload", "b/{}/o"), send, crc32c)

    def _remove(self, bucket: str, key: str, file: File | None) -> None:
        if file and not self.swaps and self._head(bucket, key).file(file.path) != file:
            raise conflict(file.path)
        # A condition, not `generation`, which would erase that version from a versioned bucket.
        version = file.version if file and self.swaps else None
        self._call("DELETE", _OBJECT, bucket, key, ifGenerationMatch=version)

    def _copy(self, file: File, target: str) -> None:
        old = self._json("GET", _OBJECT, *self._split(file.path))
        answer: dict[str, Any] = {}
        while not answer.get("done"):  # a large object takes several calls
            answer = self._json(
                "POST",
                f"{_OBJECT}/rewriteTo/{_OBJECT}",
                *self._split(file.path),
                *self._split(target),
                ifSourceGenerationMatch=file.version,
                ifGenerationMatch="0",
                rewriteToken=answer["rewriteToken"] if answer else None,
                destinationKmsKeyName=_kms_key(old),
                # Naming the class means naming all that the copy should have.
                json=_only(old, "storageClass", *_HEADERS),
            )

    def _checksums_agree(self, one: File, other: File) -> bool | None:
        ours, theirs = (
            self._json("GET", _OBJECT, *self._split(file.path)).get("crc32c")
            for file in (one, other)
        )
        return bool(ours == theirs) if ours and theirs else None

    def keeps_versions(self, path: str) -> bool:
        try:
            bucket = self._json("GET", "b/{}", self._split(path)[0])
            soft = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
            return bool(soft or bucket.get("versioning", {}).get("enabled"))
        except Exception:
            return False
