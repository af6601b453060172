"""Google Cloud Storage, through the JSON API and the session that gcsfs signs."""

from __future__ import annotations

import json
import logging
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from ckptctl.model import File
from ckptctl.storage.client import conflict
from ckptctl.storage.objects import ABSENT, Entry, ObjectStorage

_OBJECT = "b/{}/o/{}"
_FIELDS = "kind,nextPageToken,prefixes,items(name,size,timeCreated,generation)"

# gcsfs logs a traceback for each failure, which Python prints when no handler exists.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def _entry(item: Mapping[str, Any]) -> Entry:
    # Not `updated`, which also moves when a lifecycle rule changes the storage class.
    mtime = datetime.fromisoformat(item["timeCreated"]).timestamp()
    return Entry(item["name"], int(item["size"]), mtime, str(item["generation"]))


class GCSStorage(ObjectStorage):
    advice = (
        "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth "
        "application-default login`), their permissions and the connection, then run the "
        "command again."
    )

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
        status, _, _, body = self._run(lambda fs: fs._request(method, url, *names, **fields), small)
        if status >= 300:  # gcsfs lets 499 through
            raise OSError(f"the store answered with status {status}")
        return status, body

    def _json(self, method: str, url: str, *names: str, **fields: Any) -> Any:
        return json.loads(self._call(method, url, *names, small=method == "GET", **fields)[1])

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
        url = f"{self.open()._location}/download/storage/v1/{_OBJECT}"
        status, data = self._call("GET", url, bucket, key, alt="media", headers=headers)
        return data if status == 206 else data[start:end], "?"

    def _current(self, bucket: str, key: str) -> tuple[bytes, str]:
        # A generation never comes back, so one read before the content can only be too strict.
        version = self._head(bucket, key).version
        return self._get(bucket, key, 0, None)[0], version

    def _put(self, bucket: str, key: str, data: bytes, version: str | None) -> None:
        boundary = uuid.uuid4().hex
        head = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps({'name': key})}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        self._call(
            "POST",
            f"{self.open()._location}/upload/storage/v1/b/{{}}/o",
            bucket,
            uploadType="multipart",
            ifGenerationMatch="0" if version == ABSENT else version,
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            data=head.encode() + data + f"\r\n--{boundary}--".encode(),
        )

    def _remove(self, bucket: str, key: str, file: File | None) -> None:
        if file and not self.swaps and self._head(bucket, key)[1:] != file[1:]:
            raise conflict(file.path)
        # A condition, not `generation`, which would erase that version from a versioned bucket.
        version = file.version if file and self.swaps else None
        self._call("DELETE", _OBJECT, bucket, key, ifGenerationMatch=version)

    def _copy(self, file: File, target: str) -> None:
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
                headers={"Content-Type": "application/json"},
            )

    def keeps_versions(self, path: str) -> bool:
        try:
            bucket = self._json("GET", "b/{}", self._split(path)[0])
            soft = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
            return bool(soft or bucket.get("versioning", {}).get("enabled"))
        except Exception:
            return False
