"""The float tensors of a V2 bundle."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

from ckptctl.containers import arrays
from ckptctl.containers.arrays import Array, Shape
from ckptctl.containers.reading import Damage, Opened, TooLarge
from ckptctl.formats.tensorflow import bundle, table
from ckptctl.model import File
from ckptctl.storage import Storage

_DTYPES = {1: "float32", 2: "float64", 14: "bfloat16", 19: "float16"}
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_QUICK_BLOCKS = 3  # each has some thousands of entries


def find(storage: Storage, index: File, shards: Mapping[str, Opened], quick: bool) -> list[Array]:
    """`shards` are by path. Raises Damage."""
    try:
        if index.size > bundle.LIMIT:
            raise table.TooLarge
        blocks = table.blocks(storage.read(index.path), _QUICK_BLOCKS if quick else None)
        records = dict(record for block in blocks for record in block)
        return _arrays(records, index.path.removesuffix(".index"), shards, quick)
    except table.Damaged as error:
        raise Damage(str(error)) from None
    except table.TooLarge:
        raise TooLarge("is past the limit for an index") from None
    except bundle.decode_error():
        raise Damage("is corrupt: an entry cannot be parsed") from None


def _arrays(
    records: dict[bytes, bytes], prefix: str, shards: Mapping[str, Opened], quick: bool
) -> list[Array]:
    if b"" not in records:
        raise Damage("is corrupt: it has no header")
    messages = bundle.messages()
    header = messages.Header.FromString(records.pop(b""))
    order: Literal["<", ">"] = ">" if header.endianness else "<"
    found = []
    for key in arrays.few([*records]) if quick else records:
        entry = messages.Entry.FromString(records[key])
        if not (dtype := _DTYPES.get(entry.dtype)) or entry.slices or not entry.size:
            continue
        shape = extent = _shape(entry.shape)
        origin = (0,) * len(extent)
        if key.startswith(b"\0"):
            key, origin = _slice(key, len(extent))
            if key in records:
                shape = _shape(messages.Entry.FromString(records[key]).shape)
            else:  # in a block that a quick look left out
                shape = tuple(map(int.__add__, origin, extent))
        shard = shards.get(f"{prefix}.data-{entry.shard_id:05d}-of-{header.num_shards:05d}")
        if not shard or not 0 <= entry.offset <= shard.file.size - entry.size:
            raise Damage(f"places {bundle.describe(key)} outside the data files")
        size = math.prod(extent) * arrays.WIDTHS[dtype]
        if size != entry.size or not arrays.fits(shape, origin, extent):
            raise Damage(f"is corrupt: the shape of {bundle.describe(key)} is not valid")
        name = key.decode(errors="replace").removesuffix(_VALUE)
        whole = arrays.plain(name, dtype, shape, shard.fetch, entry.offset)
        found.append(whole._replace(origin=origin, extent=extent, order=order))
    return found


def _shape(raw: bytes) -> Shape:
    dimensions = bundle.messages().Shape.FromString(raw).dimensions
    if (shape := arrays.as_shape([dimension.size for dimension in dimensions])) is None:
        raise Damage("is corrupt: a shape in it is not valid")
    return shape


def _slice(key: bytes, dimensions: int) -> tuple[bytes, Shape]:
    """A slice's key is its tensor's, its number of dimensions, and each one's start and length."""
    name, _, rest = key[1:].partition(b"\0\1")
    rest = rest[2:]
    numbers: list[int] = []
    while rest and len(numbers) < 2 * dimensions:
        # As many leading ones as bytes. A leading zero is the -1 that stands for "all".
        length = max(1, 8 - (rest[0] ^ 0xFF).bit_length())
        number = int.from_bytes(rest[:length]) & (1 << 7 * length - 1) - 1
        numbers.append(number if rest[0] & 0x80 else 0)
        rest = rest[length:]
    return name, tuple(numbers[::2])
