"""Zarr 2 and 3 arrays: which chunks one has, and whether a chunk is whole."""

from __future__ import annotations

import math
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import google_crc32c

from ckptctl.containers import zstd_frames
from ckptctl.containers.reading import CHUNK, Damage, TooLarge, json_object
from ckptctl.containers.zstd_frames import Read

HEADERS = (".zarray", "zarr.json")
HEADER_LIMIT = 1_000_000
MOST_CHUNKS = 2_000_000  # of one array, or inside one chunk
DECODE_LIMIT = 256 << 20  # a larger chunk is checked for its length only

_INVALID = "is corrupt: it does not describe an array"
_ABSENT = 2**64 - 1
_TYPE = re.compile(r"[<>|][biufc]([0-9]{1,2})|(?:u?int|b?float|complex)(8|16|32|64|128)(?:_.*)?")


class Codec(NamedTuple):
    """How a chunk is stored."""

    compression: str | None  # "zstd", "gzip", or "other" for any that is not read
    size: int  # of each piece once decoded; 0 if the type is not known
    pieces: int = 0  # if it ends with an index of them, as a Zarr 3 shard does


class Array(NamedTuple):
    grid: tuple[int, ...]  # chunks along each axis
    lead: str  # before the numbers in a chunk's name
    separator: str
    codec: Codec

    def chunks(self) -> Iterator[str]:
        lead = [self.lead] if self.lead else []
        for place in product(*map(range, self.grid)) if all(self.grid) else ():
            yield self.separator.join([*lead, *map(str, place)]) or "0"


def parse(raw: bytes) -> Array:
    header = json_object(raw)
    try:
        return _version_3(header) if header["zarr_format"] == 3 else _version_2(header)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Damage(_INVALID) from None


def _sizes(values: Any, least: int) -> list[int]:
    if len(values) > 64 or not all(type(n) is int and least <= n < 2**63 for n in values):
        raise Damage(_INVALID)
    return list(values)


def _grid(shape: Any, chunk: Any) -> tuple[int, ...]:
    pairs = zip(_sizes(shape, 0), _sizes(chunk, 1), strict=True)
    grid = tuple(-(-whole // part) for whole, part in pairs)
    if math.prod(grid) > MOST_CHUNKS:
        raise TooLarge(f"an array of more than {MOST_CHUNKS:,} chunks")
    return grid


def _bytes(kind: object, chunk: list[int]) -> int:
    match = _TYPE.fullmatch(kind) if isinstance(kind, str) else None
    each = (int(match[1] or 0) or int(match[2] or 0) // 8) if match else int(kind == "bool")
    return each * math.prod(chunk)


def _separator(value: object) -> str:
    if value not in (".", "/"):
        raise Damage(_INVALID)
    return str(value)


def _compression(names: list[object]) -> str | None:
    if not names:
        return None
    return str(names[0]) if names in (["zstd"], ["gzip"]) else "other"


def _version_2(header: dict[str, Any]) -> Array:
    grid = _grid(header["shape"], header["chunks"])
    stages = [*(header.get("filters") or ()), header["compressor"]]
    compression = _compression([stage["id"] for stage in stages if stage])
    codec = Codec(compression, _bytes(header["dtype"], header["chunks"]))
    return Array(grid, "", _separator(header.get("dimension_separator", ".")), codec)


def _version_3(header: dict[str, Any]) -> Array:
    chunk, codecs = header["chunk_grid"]["configuration"]["chunk_shape"], header["codecs"]
    grid, pieces = _grid(header["shape"], chunk), 0
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        index = [codec["name"] for codec in shard["index_codecs"]]
        if index == ["bytes", "crc32c"] and shard.get("index_location", "end") == "end":
            pieces = math.prod(_grid(chunk, shard["chunk_shape"]))
            chunk, codecs = shard["chunk_shape"], shard["codecs"]
    stages = [codec["name"] for codec in codecs if codec["name"] not in ("bytes", "transpose")]
    codec = Codec(_compression(stages), _bytes(header["data_type"], chunk), pieces)
    naming = header["chunk_key_encoding"]
    lead, usual = ("", ".") if naming["name"] == "v2" else ("c", "/")
    separator = _separator(naming.get("configuration", {}).get("separator", usual))
    return Array(grid, lead, separator, codec)


def _pieces(read: Read, start: int, end: int, codec: Codec) -> list[tuple[int, int]]:
    if not codec.pieces:
        return [(start, end)]
    at = end - 16 * codec.pieces - 4
    index = read(at, end) if at >= start else b""
    if not index or google_crc32c.value(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise Damage("is truncated or corrupt: the index at the end of a chunk is not there")
    pairs = struct.iter_unpack("<QQ", index[:-4])
    found = [(start + a, start + a + n) for a, n in pairs if a != _ABSENT]
    if any(b > at for _, b in found) or sum(b - a for a, b in found) > at - start:
        raise Damage("is corrupt: the index of a chunk refers to bytes that it does not have")
    return found


def must_be_walked(codec: Codec) -> bool:
    """Whether nothing records a chunk's length, so that only reading through it finds a cut."""
    return not codec.pieces and codec.compression is not None


def check_length(read: Read, start: int, end: int, codec: Codec) -> None:
    """Find a cut, with as little reading as the codec allows."""
    if codec.pieces:
        _pieces(read, start, end, codec)
    elif codec.compression == "zstd":
        zstd_frames.most_decoded(read, start, end)
    else:
        _check_piece(read, start, end, codec)


def check_content(read: Read, start: int, end: int, codec: Codec) -> None:
    """Decode the chunk. Only gzip has a checksum, so most changed bytes pass."""
    for piece in _pieces(read, start, end, codec):
        _check_piece(read, *piece, codec)


def _check_piece(read: Read, start: int, end: int, codec: Codec) -> None:
    if codec.compression is None:
        size = end - start
    elif codec.compression == "gzip":
        size = _inflated(read, start, end, codec.size or DECODE_LIMIT)
    elif codec.compression != "zstd":
        return
    elif max(codec.size, end - start) > DECODE_LIMIT or not codec.size:
        zstd_frames.most_decoded(read, start, end)
        return
    else:
        data = read(start, end)
        most = zstd_frames.most_decoded(lambda a, b: data[a:b], 0, len(data))
        decoded = zstd_frames.decode(data, min(most, codec.size))
        if decoded is None:
            raise Damage("is corrupt: a chunk in it does not decompress")
        size = len(decoded)
    if codec.size and size != codec.size:
        state = "truncated or corrupt" if size < codec.size else "corrupt"
        raise Damage(f"is {state}: a chunk in it is not of the size that its array needs")


def _inflated(read: Read, start: int, end: int, most: int) -> int:
    """The decoded size, or the first count that is past `most`."""
    stream, size = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    for at in range(start, end, CHUNK):
        data, got = read(at, min(at + CHUNK, end)), 0
        while (data or got == CHUNK) and not stream.eof:
            try:
                got = len(stream.decompress(data, CHUNK))
            except zlib.error:
                raise Damage("is corrupt: a chunk in it does not decompress") from None
            data, size = stream.unconsumed_tail, size + got
            if size > most:
                return size
    if not stream.eof:
        raise Damage("is truncated: its compressed data ends early")
    return size
