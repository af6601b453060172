"""Many small reads from S3 through obstore, for a fraction of botocore's CPU.

s3fs still settles the address, the region and the credentials: obstore only repeats a request
that s3fs has just made with success, for other keys. It never has the last word on a failure.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

from fsspec.asyn import sync

AFTER = 32  # reads: fewer would not repay the import
SMALL = 1 << 20  # of a longer range, the request is no longer the cost

_KEY = re.compile(r"[\w./=-]+", re.ASCII)  # which the two clients cannot spell differently
_REGION = re.compile(r"AWS4-HMAC-SHA256 Credential=[^/]+/\d+/([^/]+)/s3/")
# Any other header, such as a requester's consent to pay or a customer's key, means something.
_USUAL = re.compile(
    r"authorization|range|user-agent|accept-encoding|amz-sdk-.*"
    r"|x-amz-(date|content-sha256|security-token|checksum-mode)"
)
_forked = threading.Event()  # obstore's threads do not survive a fork
os.register_at_fork(after_in_child=_forked.set)


class QuickReads:
    def __init__(self, fs: Any, bucket: str) -> None:
        self._fs, self._bucket = fs, bucket
        self._store: Any = None
        self._reads, self._counting = 0, threading.Lock()
        self._sent: list[Any] | None = None
        fs.s3.meta.events.register("before-send.s3.GetObject", self._note)

    def read(
        self, bucket: str, key: str, start: int, end: int | None, usual: Callable[[], bytes]
    ) -> bytes:
        """What `usual`, the same read through s3fs, would give."""
        small = start == 0 if end is None else end - start <= SMALL
        if _forked.is_set() or not (small and bucket == self._bucket and _KEY.fullmatch(key)):
            return usual()
        if (store := self._store) is None:
            with self._counting:
                self._reads += 1
                due = self._reads == AFTER
            return self._learn_from(key, usual) if due else usual()
        with suppress(Exception):
            if end is None:
                return bytes(store.get(key).bytes())
            return bytes(store.get_range(key, start=start, end=end))
        data = usual()
        # The two differ, as when credentials have expired. A later request may show how.
        if self._store is store:
            self._store, self._reads = None, -10 * AFTER
        return data

    def _learn_from(self, key: str, usual: Callable[[], bytes]) -> bytes:
        self._sent = sent = list[Any]()
        try:
            data = usual()
        except Exception:
            self._reads = 0
            raise
        finally:
            self._sent = None
        with suppress(Exception):  # obstore is optional, and so is whatever it refuses
            self._store = self._like(key, sent)
        return data

    def _note(self, request: Any, **_: object) -> None:
        if (sent := self._sent) is not None:
            sent.append(request)

    def _like(self, key: str, sent: Sequence[Any]) -> Any:
        """None unless obstore would send the same, to the same place, in the same way."""
        request = [one for one in sent if unquote(one.url).endswith(f"/{key}")][-1]
        headers = {name.lower(): value for name, value in request.headers.items()}
        signed = _REGION.match(os.fsdecode(headers.get("authorization", "")))
        base = request.url.rsplit("/", key.count("/") + 1)[0]
        url = urlsplit(base)
        named = url.path == f"/{self._bucket}" or url.netloc.startswith(f"{self._bucket}.")
        if not (signed and named and all(map(_USUAL.fullmatch, headers))):
            return None
        if _connects_in_its_own_way(self._fs, url.scheme):
            return None

        import obstore

        keys = sync(self._fs.loop, self._fs.s3._get_credentials().get_frozen_credentials)
        token: dict[str, Any] = {"session_token": keys.token} if keys.token else {}
        store = obstore.store.S3Store(
            self._bucket,
            endpoint=base,
            virtual_hosted_style_request=True,  # which is to say that `base` names the bucket
            region=signed[1],
            access_key_id=keys.access_key,
            secret_access_key=keys.secret_key,
            client_options={"allow_http": url.scheme == "http", "timeout": timedelta(seconds=10)},
            retry_config={"max_retries": 1},
            **token,
        )
        # It reads the environment too, where it may find another endpoint.
        address = obstore.sign(store, "GET", key, timedelta(seconds=1)).partition("?")[0]
        return store if unquote(address) == unquote(request.url) else None


def _connects_in_its_own_way(fs: Any, scheme: str) -> bool:
    config = fs.s3.meta.config
    if config.proxies or config.client_cert or {scheme, "all"} & getproxies().keys():
        return True
    authorities = (
        fs.client_kwargs.get("verify") is not None,
        fs.session.get_config_variable("ca_bundle"),
        os.environ.get("REQUESTS_CA_BUNDLE"),
    )
    return scheme == "https" and any(authorities)
