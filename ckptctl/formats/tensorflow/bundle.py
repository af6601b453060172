"""A V2 bundle's index: whether it is whole, and whether the shards are as long as it says."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from hashlib import blake2b
from itertools import chain
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ckptctl import text
from ckptctl.formats.tensorflow import lfs, table
from ckptctl.formats.tensorflow.stencil import Stencil
from ckptctl.formats.tensorflow.table import Damaged, TooLarge
from ckptctl.model import Depth, Problem, Save, Verdict
from ckptctl.storage import Storage

if TYPE_CHECKING:
    from ckptctl.formats.tensorflow.generated.bundle_pb2 import Entry, Header

LIMIT = 64 << 20
_STENCIL_BYTES = 8 << 20  # of the indexes that are remembered to compare others with
_STENCILS = 1024
_CHECKSUM_TAG = b"\x35"  # field 6, of 32 bits
# What `tf.train.Checkpoint` writes even when it tracks nothing.
_BOOKKEEPING = (b"_CHECKPOINTABLE_OBJECT_GRAPH", b"save_counter/.ATTRIBUTES/VARIABLE_VALUE")
# Of TensorFlow's DataType: int32, uint8, int16, int8, string, int64, bool, uint16, variant,
# uint32 and uint64. No training step changes weights of these.
_NOT_FLOAT = frozenset((3, 4, 5, 6, 7, 9, 10, 17, 21, 22, 23))


@cache
def messages() -> ModuleType:
    """Loaded on first use: protobuf is slow to import, and shallow checks do without it."""
    from ckptctl.formats.tensorflow.generated import bundle_pb2

    return bundle_pb2


@cache
def decode_error() -> type[Exception]:
    from google.protobuf.message import DecodeError

    return DecodeError


def is_v1(save: Save) -> bool:
    return bool(save.files) and save.files[0].path != f"{save.path}.index"


def unchecked(save: Save) -> str | None:
    """Why this save's index will not be read."""
    if save.files[0].size > LIMIT:
        return f"Saves with an index over {LIMIT >> 20} MiB were checked by their listing only."
    return None


def read_index(storage: Storage, save: Save) -> tuple[Header, Iterator[tuple[bytes, Entry]]]:
    """The header, and each key with its entry. Both raise Damaged or TooLarge."""
    return _parse(_read(storage, save))


def _read(storage: Storage, save: Save) -> bytes:
    if save.files[0].size > LIMIT:
        raise TooLarge
    return storage.read(save.files[0].path)


def _parse(data: bytes) -> tuple[Header, Iterator[tuple[bytes, Entry]]]:
    if lfs.is_pointer(data):
        raise Damaged(lfs.FAULT)
    records = chain.from_iterable(table.blocks(data))
    key, value = next(records, (None, b""))
    if key != b"":
        raise Damaged("is corrupt: it has no header")
    try:
        header = messages().Header.FromString(value)
    except decode_error():
        raise Damaged("is corrupt: its header cannot be parsed") from None
    return header, _entries(records, header.num_shards)


def _entries(records: Iterator[tuple[bytes, bytes]], shards: int) -> Iterator[tuple[bytes, Entry]]:
    parse = messages().Entry.FromString
    for key, value in records:
        try:
            entry = parse(value)
        except decode_error():
            entry = None
        if entry is None or not 0 <= entry.shard_id < shards or entry.offset | entry.size < 0:
            raise Damaged(f"is corrupt: the entry for {describe(key)} is not valid")
        yield key, entry


def describe(key: bytes) -> str:
    """`tensor dense/kernel`, or `a slice of tensor dense/kernel`"""
    is_slice = key.startswith(b"\0")
    name = (key[1:].partition(b"\0\1")[0] if is_slice else key).decode("utf-8", "replace")
    name = name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
    name = text.printable(name if len(name) <= 200 else f"{name[:197]}...")
    return f"a slice of tensor {name}" if is_slice else f"tensor {name}"


def has_floats(storage: Storage, save: Save) -> bool:
    """True too where the index cannot be read."""
    try:
        return is_v1(save) or any(
            e.dtype not in _NOT_FLOAT for _, e in read_index(storage, save)[1]
        )
    except (Damaged, TooLarge):
        return True


def shard_path(save: Save, shard: int, shards: int) -> str:
    return f"{save.path}.data-{shard:05d}-of-{shards:05d}"


def index_problem(save: Save, error: Damaged, depth: Depth = Depth.index) -> Problem:
    return Problem(f"{text.name(save.files[0].path)} {error}", depth)


class _Needs(NamedTuple):
    """What an index asks of its shards."""

    ends: dict[int, int]
    shards: int
    empty: bool


class _Known(NamedTuple):
    needs: _Needs
    stencil: Stencil | None = None  # made once a second index has had the same needs
    content: bytes = b""  # what the fingerprint is of, with %d for each of the stencil's checksums


_known: dict[tuple[int, bool], _Known] = {}  # by the index's length, and whether it is a model's


def check_index(storage: Storage, save: Save) -> Verdict:
    """A verdict of depth `files` means that the index is too large to check."""
    if is_v1(save):
        return Verdict(Depth.index)
    try:
        needs, fingerprint = _summary(_read(storage, save), save.rank is None)
    except Damaged as error:
        return Verdict(Depth.index, index_problem(save, error))
    except TooLarge:
        return Verdict(Depth.files)
    problem = _check_shards(storage, save, needs.ends, needs.shards)
    if needs.empty and not problem:
        problem = index_problem(save, Damaged("lists no tensor that holds any data"))
    return Verdict(Depth.index, problem, None if problem else fingerprint)


def _summary(data: bytes, is_model: bool) -> tuple[_Needs, str]:
    key = len(data), is_model
    known = _known.get(key)
    if known and known.stencil and (checksums := known.stencil.checksums(data)) is not None:
        return known.needs, blake2b(known.content % checksums, digest_size=8).hexdigest()
    needs, fingerprint = _parse_summary(data, is_model)
    if len(data) <= _STENCIL_BYTES:
        if len(_known) * len(data) > _STENCIL_BYTES or len(_known) > _STENCILS:
            _known.clear()
        again = known and not known.stencil and known.needs == needs
        _known[key] = _with_stencil(data, needs) if again else _Known(needs)
    return needs, fingerprint


def _parse_summary(data: bytes, is_model: bool) -> tuple[_Needs, str]:
    ends: dict[int, int] = {}
    digest = blake2b(digest_size=8)
    # A rank may have nothing of its own to save. The model always has.
    ignored, empty = _BOOKKEEPING if is_model else (), True
    header, entries = _parse(data)
    for key, entry in entries:
        digest.update(b"%b%d\0" % (_identity(key, entry), entry.crc32c))
        shard, end = entry.shard_id, entry.offset + entry.size
        if end > ends.get(shard, -1) and (end or not entry.slices):
            ends[shard] = end
        if empty and entry.size and key not in ignored:
            empty = False
    return _Needs(ends, header.num_shards, empty), digest.hexdigest()


def _identity(key: bytes, entry: Entry) -> bytes:
    """Not the shard or the offset: where a tensor lies is no part of its content."""
    return b"%b\0%b\0%d " % (key, entry.shape, entry.dtype)


def _with_stencil(data: bytes, needs: _Needs) -> _Known:
    if (layout := table.layout(data)) is None:
        return _Known(needs)
    blocks, values = layout
    content, checksums = [], []
    for (key, entry), value in zip(_parse(data)[1], values[1:], strict=True):
        checksum = b"%d" % entry.crc32c
        if _ends_in_checksum(data[value.start : value.stop]):
            checksum = b"%d"
            checksums.append(value.stop - 4)
        content += [_identity(key, entry).replace(b"%", b"%%"), checksum, b"\0"]
    return _Known(needs, Stencil(data, blocks, checksums), b"".join(content))


def _ends_in_checksum(value: bytes) -> bool:
    """If all before the last five bytes is a message, then those are a field of their own."""
    try:
        messages().Entry.FromString(value[:-5])
    except decode_error():
        return False
    return value[-5:-4] == _CHECKSUM_TAG


def _check_shards(
    storage: Storage, save: Save, ends: dict[int, int], shards: int
) -> Problem | None:
    """TensorFlow opens only the shards that hold a tensor, and reads none to its end."""
    sizes = {file.path: file.size for file in save.files}
    for shard in sorted(ends):
        path, needed = shard_path(save, shard, shards), ends[shard]
        size = sizes.get(path)
        if size == needed:
            continue
        if size is None:
            fault = "is missing"
        elif size in lfs.SIZES and lfs.is_pointer(storage.read(path, 0, size)):
            fault = lfs.FAULT
        elif size > needed:
            continue
        elif size == 0:
            fault = "is empty"
        else:
            fault = f"is truncated: it has {size:,} of {needed:,} bytes"
        return Problem(f"{text.name(path)} {fault}", Depth.index)
    return None
