"""Orbax's JSON files: what a save lists, what a tree holds, and the metrics."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptctl import text
from ckptctl.containers.reading import JSON_LIMIT, Damage, TooLarge, json_object, read_whole
from ckptctl.model import File
from ckptctl.storage import Storage

_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_DEEPEST_METRIC = 4
_LONGEST_METRIC = 8  # a longer list is a curve or a histogram


class Marker(NamedTuple):
    handlers: dict[str, str] | None = None  # by item; "" is the save itself. None: not listed
    committed: float | None = None
    begun_only: bool = False  # it has a start time and no commit time
    metrics: object = None


class Leaves(NamedTuple):
    arrays: list[str]  # each has a Zarr header under this name
    strings: bool
    aggregated: bool  # some values are in the MessagePack file
    other: bool  # some values are of a type with a handler of its own
    ocdbt: bool | None
    zarr3: bool
    every_chunk: bool  # otherwise a chunk that is all zeros is left out


def read(storage: Storage, file: File) -> bytes:
    if file.size > JSON_LIMIT:
        raise TooLarge(f"a JSON file of more than {text.size(JSON_LIMIT)}")
    return read_whole(storage, file)


def any_json(raw: bytes) -> Any:
    try:
        return json.loads(raw.decode())
    except (ValueError, RecursionError):
        raise Damage("is truncated or corrupt: its JSON does not parse") from None


def marker(raw: bytes) -> Marker:
    content = json_object(raw)
    listed, handlers = content.get("item_handlers"), None
    if isinstance(listed, str):
        handlers = {"": listed}
    elif isinstance(listed, dict) and listed:
        if any(name in ("", ".", "..", ".ckptctl") or "/" in name for name in listed):
            raise Damage("is corrupt: it lists an item under an impossible name")
        handlers = {name: str(handler) for name, handler in listed.items()}
    time = content.get("commit_timestamp_nsecs")
    committed = time / 1e9 if type(time) is int and 0 < time < 2**63 else None
    begun_only = time is None and content.get("init_timestamp_nsecs") is not None
    return Marker(handlers, committed, begun_only, content.get("metrics"))


def leaves(raw: bytes) -> Leaves:
    content = json_object(raw)
    arrays, kinds, aggregated = [], set(), False
    try:
        for leaf in content["tree_metadata"].values():
            value = leaf["value_metadata"]
            kind = value["value_type"]
            if value.get("skip_deserialize"):
                aggregated |= kind in _ARRAYS
            elif kind in _ARRAYS:
                arrays.append(".".join(str(part["key"]) for part in leaf["key_metadata"]))
            else:
                kinds.add(kind)
    except (LookupError, TypeError, AttributeError):
        # It parses, so nothing was cut: another version of Orbax wrote it.
        raise TooLarge("a tree that is described in an unknown way") from None
    return Leaves(
        arrays,
        "string" in kinds,
        aggregated,
        bool(kinds - {"string"}),
        content.get("use_ocdbt"),
        bool(content.get("use_zarr3")),
        content.get("store_array_data_equal_to_fill_value") is True,
    )


def numbers(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, float]]:
    """The metrics in a JSON value. A nested one is named `eval/loss`, and a bare one `metric`."""
    if isinstance(value, list) and len(value) <= _LONGEST_METRIC:
        value = {str(at): inner for at, inner in enumerate(value)}
    if isinstance(value, dict) and len(path) < _DEEPEST_METRIC:
        for key, inner in value.items():
            yield from numbers(inner, (*path, key))
    elif (type(value) is int and abs(value) < 1e300) or (
        type(value) is float and math.isfinite(value)
    ):
        yield text.printable("/".join(path)) or "metric", float(value)
