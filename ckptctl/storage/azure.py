"""Azure Blob Storage, through the SDK client that adlfs configures."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ckptctl.errors import InputError, StorageError
from ckptctl.model import File
from ckptctl.storage.base import archived, parts_below
from ckptctl.storage.keys import Entry
from ckptctl.storage.objects import ABSENT, ObjectStorage
from ckptctl.storage.remote_uploads import AzureUpload, Target


def _entry(key: str, blob: Any) -> Entry:
    metadata = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    if not blob.size and "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        return Entry(key.rstrip("/") + "/")
    mtime = blob.last_modified.timestamp()
    return Entry(key, blob.size, mtime, blob.etag.strip('"'), blob.blob_tier == "Archive")


def _timeouts(fs: Any) -> dict[str, Any]:
    """adlfs takes these as options, and the SDK with each request."""
    names = ("timeout", "connection_timeout", "read_timeout")
    return {n: fs.storage_options[n] for n in names if fs.storage_options.get(n) is not None}


def _tier(blob: Any) -> dict[str, Any]:
    """Unless told, a new blob follows the account's default."""
    from azure.storage.blob import StandardBlobTier

    if blob.blob_tier_inferred or blob.blob_tier not in ("Hot", "Cool", "Cold"):
        return {}
    return {"standard_blob_tier": StandardBlobTier(blob.blob_tier)}


def _scope(blob: Any) -> dict[str, Any]:
    scope = blob.encryption_scope
    return {"encryption_scope": scope} if scope and scope != "$account-encryption-key" else {}


def _unchanged(version: str, side: str = "") -> dict[str, Any]:
    from azure.core import MatchConditions

    return {f"{side}etag": f'"{version}"', f"{side}match_condition": MatchConditions.IfNotModified}


class AzureStorage(ObjectStorage):
    advice = (
        "Check the credentials (AZURE_STORAGE_CONNECTION_STRING, an account key, a SAS token or "
        "`az login`), their permissions and the connection, then run the command again."
    )

    def _passed_on(self, option: str) -> bool:
        # Arguments of DefaultAzureCredential.
        return option.startswith("exclude_") or option.endswith(("_id", "authority", "_tenants"))

    def _connect(self, options: dict[str, Any]) -> Any:
        host = self._url.partition("://")[2].partition("/")[0]
        account = host.partition("@")[2].partition(".")[0]
        if "." in host and not account:
            raise InputError(f"{self._url} names no container. Use az://container/path.")
        fs = self._filesystem(**({"account_name": account} if account else {}) | options)
        client = fs.service_client
        if account and client.account_name not in (account, None):
            # adlfs would let a connection string win, and act on another account's container.
            raise InputError(
                f"{self._url} is in the account {account}, and the credentials are for "
                f"{client.account_name}. Change one of them."
            )
        # The default waits a minute in all before it reports a refused connection. adlfs builds
        # the client, so no public argument reaches its policy.
        retry = client._config.retry_policy
        retry.initial_backoff, retry.increment_base, retry.random_jitter_range = 0.2, 1.5, 0.2
        return fs

    def _ambiguous(self, key: str) -> bool:
        # The service reads a backslash as a slash, and drops a dot that ends a name.
        return "?versionid=" in key.lower() or "\\" in key or "./" in f"{key}/"

    def _status(self, error: Exception) -> int | None:
        status: int | None = getattr(error, "status_code", None)
        if status == 404 and type(error).__name__ == "ClientAuthenticationError":
            return None  # the sign-in service's answer says nothing about a blob
        return 403 if isinstance(error, PermissionError) else status

    def _refused_as_archived(self, error: Exception) -> bool:
        return getattr(error, "error_code", None) in ("BlobArchived", "BlobBeingRehydrated")

    def _blob(self, method: str, bucket: str, key: str, *args: Any, **fields: Any) -> Any:
        def request(fs: Any) -> Any:
            call = getattr(fs.service_client.get_blob_client(bucket, key), method)
            return call(*args, **fields, **_timeouts(fs))

        return self._run(request, small=method == "get_blob_properties")

    def _head(self, bucket: str, key: str) -> Entry:
        return _entry(key, self._blob("get_blob_properties", bucket, key))

    def _page(
        self, bucket: str, prefix: str, flat: bool, limit: int | None, token: str | None
    ) -> tuple[Sequence[Entry], str | None]:
        async def page(fs: Any) -> tuple[Sequence[Entry], str | None]:
            container = fs.service_client.get_container_client(bucket)
            pages = (container.list_blobs if flat else container.walk_blobs)(
                name_starts_with=prefix or None,
                include=["metadata"],
                results_per_page=limit,
                **_timeouts(fs),
            ).by_page(token)
            entries = [
                _entry(item.name, item) if hasattr(item, "size") else Entry(item.name)
                async for item in await anext(pages)
            ]
            return entries, pages.continuation_token

        return self._run(page, small=True)

    def _get(self, bucket: str, key: str, start: int, end: int | None) -> tuple[bytes, str]:
        async def get(fs: Any) -> tuple[bytes, str]:
            stream = await fs.service_client.get_blob_client(bucket, key).download_blob(
                offset=start if start or end is not None else None,
                length=None if end is None else end - start,
                **_timeouts(fs),
            )
            return await stream.readall(), stream.properties.etag.strip('"')

        return self._run(get)

    def _put(self, bucket: str, key: str, data: bytes, version: str | None, inherit: bool) -> str:
        fields = _unchanged(version) if version else {}
        if inherit:
            old = self._blob("get_blob_properties", bucket, key)
            fields |= _tier(old) | _scope(old)
        stored = self._blob("upload_blob", bucket, key, data, overwrite=version != ABSENT, **fields)
        return str(stored["etag"].strip('"'))

    def _upload(self, path: str, target: Target) -> AzureUpload:
        def request(method: str, *args: Any, **fields: Any) -> Any:
            return self._blob(method, target.bucket, target.key, *args, **fields)

        return AzureUpload(target, request)

    def _remove(self, bucket: str, key: str, file: File | None) -> None:
        try:
            self._blob("delete_blob", bucket, key, **(_unchanged(file.version) if file else {}))
        except Exception as error:
            if self._status(error) == 412:
                self._head(bucket, key)  # a missing blob fails the condition too: raise its 404
                if getattr(error, "error_code", None) != "ConditionNotMet":
                    raise PermissionError(str(error)) from None  # a lease, not a change
            raise

    def _remove_folder(self, bucket: str, key: str) -> None:
        if self._head(bucket, key).key.endswith("/"):
            self._remove(bucket, key, None)

    def move(self, root: str, source: str, target: str) -> None:
        parts_below(root, target)
        with self._doing("move", source):
            self._settle(target)  # the service carries on with a copy after a kill
        super().move(root, source, target)

    def _copy(self, file: File, target: str) -> None:
        from azure.core import MatchConditions

        bucket, key = self._split(file.path)
        old = self._blob("get_blob_properties", bucket, key)
        if _entry(key, old).archived:  # a copy would take hours, and change its tier
            raise archived(file.path)
        if _scope(old) and old.encryption_scope != self._default_scope(bucket):
            return self._copy_through_here(file, target, old)
        source = self.open().service_client.get_blob_client(bucket, key).url
        self._blob(
            "start_copy_from_url",
            bucket,
            self._split(target)[1],
            source,
            match_condition=MatchConditions.IfMissing,
            **_unchanged(file.version, "source_"),
            **_tier(old),
        )
        if not self._settle(target):
            raise StorageError(f"The copy of {file.path} failed, so it stays. {self.advice}")

    def _default_scope(self, bucket: str) -> str | None:
        with self._unless(403):
            found = self._run(
                lambda fs: fs.service_client.get_container_client(bucket).get_container_properties()
            )
            return getattr(found.encryption_scope, "default_encryption_scope", None)
        return None

    def _copy_through_here(self, file: File, target: str, old: Any) -> None:
        """A copy on the server cannot be given an encryption scope."""

        (bucket, old_key), key = self._split(file.path), self._split(target)[1]
        stream = self._blob(
            "download_blob", bucket, old_key, decompress=False, **_unchanged(file.version)
        )

        async def chunks() -> AsyncIterator[bytes]:
            async for chunk in stream.chunks():
                yield chunk

        self._blob(
            "upload_blob",
            bucket,
            key,
            chunks(),
            length=file.size,
            metadata=old.metadata,
            content_settings=old.content_settings,
            **_tier(old),
            **_scope(old),
        )

    def _settle(self, path: str) -> bool:
        """Wait for a copy to `path` to end, and clear the empty blob that a failed one leaves."""
        bucket, key = self._split(path)
        while True:
            try:
                blob = self._blob("get_blob_properties", bucket, key)
            except Exception as error:
                if self._status(error) == 404:
                    return False
                raise
            if blob.copy.status in ("failed", "aborted") and not blob.size:
                self._blob("delete_blob", bucket, key, **_unchanged(blob.etag.strip('"')))
                return False
            if blob.copy.status != "pending":
                return blob.copy.status in (None, "success")
            time.sleep(0.5)

    def keeps_versions(self, path: str) -> bool:
        # Only the management API names versioning, but a versioned blob shows its version.
        try:
            name = next((n for n, e in self._entries(path, flat=True, limit=20) if e.version), None)
            if (
                name
                and self._blob("get_blob_properties", *self._split(f"{path}/{name}")).version_id
            ):
                return True
            service = self._run(lambda fs: fs.service_client.get_service_properties(), small=True)
            return bool(service["delete_retention_policy"].enabled)
        except Exception:
            return False
