"""Many reads from S3, for half of botocore's CPU.

botocore works out the same address and headers anew for each key. Here the request of an earlier
read is given another key, and the same client signs it, sends it and checks its checksum.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

AFTER = 32  # reads: fewer save nothing to speak of, and a missing file costs a second request

_listener: ContextVar[Callable[[Any, Any], None] | None] = ContextVar("listener", default=None)


class _Pattern(NamedTuple):
    path: str  # of its key, as the address ends
    operation: Any
    request: dict[str, Any]  # not a copy: botocore corrects it if the bucket is in another region


def _overhear(model: Any, params: Any, **_: object) -> None:
    if listener := _listener.get():
        listener(model, params)


class QuickReads:
    """Used only on the client's event loop."""

    def __init__(self, fs: Any) -> None:
        self._fs, self._reads = fs, 0
        self._patterns: dict[str, _Pattern] = {}  # by bucket
        # Once for each client, which a worker's storages share.
        fs.s3.meta.events.register("before-call.s3.GetObject", _overhear, unique_id=__name__)

    async def get(self, bucket: str, key: str, span: dict[str, str]) -> Any:
        """As `get_object`, which has the last word on any failure."""
        path = f"/{quote(key)}"
        self._reads += 1
        if self._reads > AFTER and bucket in self._patterns:
            with suppress(Exception):
                if found := await self._repeat(self._patterns[bucket], path, span):
                    return found
        _listener.set(partial(self._learn, bucket, path))  # for this read's task alone
        return await self._fs._call_s3("get_object", Bucket=bucket, Key=key, **span)

    def _learn(self, bucket: str, path: str, operation: Any, request: Any) -> None:
        self._patterns[bucket] = _Pattern(path, operation, request)

    async def _repeat(self, like: _Pattern, path: str, span: dict[str, str]) -> Any:
        from aiobotocore.endpoint import convert_to_response_dict
        from aiobotocore.httpchecksum import handle_checksum_body

        request, endpoint = dict(like.request), self._fs.s3._endpoint
        for name in request.keys() & {"url", "url_path", "auth_path"}:
            if not request[name].endswith(like.path):  # an option has added a query
                return None
            request[name] = request[name].removesuffix(like.path) + path
        request["headers"] = {k: v for k, v in request["headers"].items() if k != "Range"} | span
        request["context"] = {k: v for k, v in request["context"].items() if k != "retries"}
        signed = await endpoint.create_request(request, like.operation)
        answer = await endpoint.http_session.send(signed)
        parts = await convert_to_response_dict(answer, like.operation)
        if answer.status_code >= 300:
            return None
        await handle_checksum_body(answer, parts, request["context"], like.operation)
        ranged = "content-range" in answer.headers
        return {"Body": parts["body"], **({"ContentRange": True} if ranged else {})}
