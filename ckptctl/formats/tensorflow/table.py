"""The sorted table in an `.index` file. Every length in it is a claim until it is checked."""

from __future__ import annotations

from collections.abc import Iterator

from google_crc32c import value as crc32c

EXPANDED_LIMIT = 256 << 20  # compression and shared prefixes let a small file claim far more
RECORD_LIMIT = 1_000_000

_FOOTER = 48
MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_TRAILER = 5  # after each block: its type and its checksum
_SNAPPY_RATIO = 22  # the densest Snappy element makes 64 bytes from 3

Records = list[tuple[bytes, bytes]]


class Damaged(Exception):
    """The message follows the file's name."""


class TooLarge(Exception):
    """Past a limit, which says nothing against the file."""


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varint(data: bytes, position: int) -> tuple[int, int]:
    """A value and the position after it. Raises IndexError if it does not end in time."""
    if (value := data[position]) < 128:
        return value, position + 1
    value = shift = 0
    while (byte := data[position]) > 127:
        value |= (byte & 127) << shift
        position += 1
        shift += 7
        if shift > 63:
            raise IndexError("a varint has at most ten bytes")
    return value | byte << shift, position + 1


def blocks(data: bytes, most: int | None = None) -> Iterator[Records]:
    """Each data block's keys and values, in order. Raises Damaged or TooLarge.

    With `most`, only so many blocks, spread from the first to the last.
    """
    if not data:
        raise Damaged("is empty")
    if len(data) < _FOOTER or not data.endswith(MAGIC):
        raise Damaged("is truncated or is not an index: it has no footer")
    room, count, done = EXPANDED_LIMIT, 0, 0
    try:
        handles = _contents(data)[1]
        if most and len(handles) > most:
            handles = [handles[n * (len(handles) - 1) // (most - 1)] for n in range(most)]
        for _, handle in handles:
            start, size, _ = _handle(handle, 0)
            if start < done:
                raise Damaged("is corrupt: its blocks overlap")
            done = start + size + _TRAILER
            records, room = _records(_block(data, start, size), room)
            count += len(records)
            if count > RECORD_LIMIT:
                raise TooLarge
            yield records
    except IndexError:
        raise Damaged("is corrupt: a length in it is not valid") from None


def _contents(data: bytes) -> tuple[int, Records]:
    """Where the list of the data blocks starts, and that list."""
    footer = data[-_FOOTER : -len(MAGIC)]
    # TensorFlow never reads the metaindex block, whose handle comes first.
    start, size, _ = _handle(footer, _handle(footer, 0)[2])
    return start, _records(_block(data, start, size), EXPANDED_LIMIT)[0]


def layout(data: bytes) -> tuple[list[range], list[range]] | None:
    """Where the data blocks and the values of a whole table lie. None unless that is plain."""
    last, handles = _contents(data)
    found, values = list[range](), list[range]()
    for _, handle in handles:
        at, size, _ = _handle(handle, 0)
        found.append(block := range(at, at + size))
        if data[block.stop] or block.stop + _TRAILER > min(last, len(data) - _FOOTER):
            return None
        for _ in _records(data[at : block.stop], EXPANDED_LIMIT)[0]:
            fresh, size, at = _handle(data, varint(data, at)[1])
            values.append(range(at + fresh, at := at + fresh + size))
    return found, values


def is_sound(data: bytes, start: int, end: int) -> bool:
    """Whether the block between these positions passes its checksum."""
    return mask(crc32c(data[start : end + 1])) == int.from_bytes(data[end + 1 : end + 5], "little")


def _handle(data: bytes, position: int) -> tuple[int, int, int]:
    start, position = varint(data, position)
    size, position = varint(data, position)
    return start, size, position


def _block(data: bytes, start: int, size: int) -> bytes:
    end = start + size
    if end + _TRAILER > len(data):
        raise Damaged("is corrupt: a block lies past its end")
    if not is_sound(data, start, end):
        raise Damaged(f"is corrupt: the block at byte {start:,} fails its checksum")
    if data[end] > 1:
        raise Damaged(f"is corrupt: the block at byte {start:,} has an unknown compression")
    return _unsnap(data[start:end]) if data[end] else data[start:end]


def _unsnap(block: bytes) -> bytes:
    import cramjam  # only the earliest writers compressed

    claimed = varint(block, 0)[0]
    if claimed <= _SNAPPY_RATIO * len(block):
        if claimed > EXPANDED_LIMIT // 4:
            raise TooLarge
        try:
            return bytes(cramjam.snappy.decompress_raw(block))
        except cramjam.DecompressionError:
            pass
    raise Damaged("is corrupt: a block is not valid Snappy data")


def _records(block: bytes, room: int) -> tuple[Records, int]:
    """Also what is left of `room`, the bytes that the table may still expand to."""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise IndexError("more restart points than bytes")
    records: Records = []
    key, position = b"", 0
    room -= len(block)
    for _ in range(RECORD_LIMIT + 1):
        if room < 0:
            break
        if position >= end:
            return records, room
        shared, fresh, size = block[position], block[position + 1], block[position + 2]
        if (shared | fresh | size) < 128:
            position += 3
        else:
            shared, position = varint(block, position)
            fresh, size, position = _handle(block, position)
        middle = position + fresh
        if shared > len(key) or middle + size > end:
            raise IndexError("a record runs past its block")
        key = key[:shared] + block[position:middle]
        position = middle + size
        room -= shared
        records.append((key, block[middle:position]))
    raise TooLarge
