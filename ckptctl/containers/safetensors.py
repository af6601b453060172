"""A safetensors file against its own header. The format has no checksums."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ckptctl.containers.reading import Damage, Reader, json_object
from ckptctl.model import File
from ckptctl.storage import Storage

HEADER_LIMIT = 100_000_000  # the library's own


class Header(NamedTuple):
    raw: bytes
    tensors: Collection[str]
    data_bytes: int


def check(storage: Storage, file: File) -> Header:
    reader = Reader(storage, file.path, file.size, ahead=64 << 10)
    length = int.from_bytes(reader.read(0, min(8, file.size)), "little")
    if length > HEADER_LIMIT or 8 + length > file.size:
        raise Damage("is truncated, or is not safetensors: its header does not fit in it")
    raw = reader.read(8, 8 + length)
    tensors = json_object(raw)
    tensors.pop("__metadata__", None)
    spans = []
    for entry in tensors.values():
        match entry:
            case {"dtype": str(), "shape": list(), "data_offsets": [int(start), int(stop)]}:
                spans.append((start, stop))
            case _:
                raise Damage("is corrupt: its header does not describe tensors")
    end = 0
    for start, stop in sorted(spans):
        if start != end or not start <= stop < 1 << 63:
            raise Damage("is corrupt: the tensors in its header overlap or leave a gap")
        end = stop
    expected = 8 + length + end
    if file.size != expected:
        state = "truncated" if file.size < expected else "too long"
        raise Damage(f"is {state}: it has {file.size:,} bytes and its header says {expected:,}")
    return Header(raw, tensors.keys(), end)
