"""The float tensors of a safetensors file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ckptctl.containers import arrays
from ckptctl.containers.arrays import Array
from ckptctl.containers.reading import Damage, Opened, json_object
from ckptctl.containers.safetensors import HEADER_LIMIT

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SHORT_HEADER, _WINDOW = 60 << 10, 12 << 10
_ENTRY = re.compile(rb'[{,]\s{0,40}("[^"\\]{1,300}"\s?:\s?\{[^{}]{30,400}\})')


def find(opened: Opened, quick: bool) -> list[Array]:
    start = 8 + int.from_bytes(opened.fetch(0, 8), "little")
    if start > min(8 + HEADER_LIMIT, opened.file.size):
        raise Damage("is truncated, or is not safetensors: its header does not fit in it")
    if quick and start > _SHORT_HEADER:
        entries = [*_some_entries(opened, start)]
    else:
        entries = [*json_object(opened.fetch(8, start)).items()]
    found, room = [], opened.file.size - start
    for name, entry in arrays.few(entries) if quick else entries:
        match entry:
            case {"dtype": str(kind), "shape": listed, "data_offsets": [int(at), int(end)]}:
                if not (dtype := _DTYPES.get(kind)):
                    continue
                shape = arrays.as_shape(listed)
                if shape is None or math.prod(shape) * arrays.WIDTHS[dtype] != end - at:
                    raise Damage("is corrupt: a tensor's shape does not fit its size")
                if at < 0 or end > room:
                    raise Damage("is truncated or corrupt: a tensor lies outside it")
                if at < end:
                    found.append(arrays.plain(name, dtype, shape, opened.fetch, start + at))
    return found


def _some_entries(opened: Opened, end: int) -> Iterator[tuple[str, object]]:
    """From the start, the middle and the end of a header that would take long to parse."""
    for at in (8, end // 2, end - _WINDOW):
        for entry in _ENTRY.findall(opened.fetch(at, at + _WINDOW)):
            yield from json_object(b"{%b}" % entry).items()
