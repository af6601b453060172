"""An HDF5 file against its superblock, which the library brings up to date when it closes."""

from __future__ import annotations

from ckptctl.containers.reading import Damage, Reader, TooLarge
from ckptctl.model import File
from ckptctl.storage import Storage

SIGNATURE = b"\x89HDF\r\n\x1a\n"
USER_BLOCK_LIMIT = 1 << 30
_SUPERBLOCK = 160  # enough of any version
_OPEN_FOR_WRITING = 0b101
_HDF5_1_6 = 0b011  # that library set these flags in every file, for good


def check(storage: Storage, file: File) -> None:
    """Raises `TooLarge` for a file that may well be whole, and else `Damage`."""
    if not file.size:
        raise Damage("is empty")
    check_span(Reader(storage, file.path, file.size, ahead=4096), 0, file.size)


def check_span(reader: Reader, start: int, end: int) -> None:
    """The same for a file that lies inside another."""
    at = _find_superblock(reader, start, end)
    raw = reader.read(at, min(at + _SUPERBLOCK, end))
    version = _number(raw, 8, 1)
    if version > 3:
        raise TooLarge(f"has an HDF5 superblock of version {version}, past the limit of 3")
    if version < 2:
        width, flags, addresses = _number(raw, 13, 1), _number(raw, 20, 4), 24 + 4 * version
    else:
        width, flags, addresses = _number(raw, 9, 1), _number(raw, 11, 1), 12
    if width not in (2, 4, 8, 16, 32):
        raise Damage("is corrupt: its HDF5 superblock does not parse")
    base, _, last = (_number(raw, addresses + n * width, width) for n in range(3))
    # First, since the end address of an open file is out of date, and often below its size.
    if flags & _OPEN_FOR_WRITING and (version, flags) != (0, _HDF5_1_6):
        raise Damage("is unfinished: its writer has not closed it")
    # A user block that was added later moves the superblock, and no address in it.
    expected = last - base + at - start
    if last - base < addresses + 4 * width:
        raise Damage("is corrupt: its HDF5 superblock does not parse")
    if end - start < expected:
        raise Damage(f"is truncated: it has {end - start:,} bytes and its header says {expected:,}")


def _find_superblock(reader: Reader, start: int, end: int) -> int:
    """It is at the start, or after a user block of 512 bytes times a power of two."""
    offset = 0
    while start + offset + len(SIGNATURE) <= end and offset <= USER_BLOCK_LIMIT:
        if reader.read(start + offset, start + offset + len(SIGNATURE)) == SIGNATURE:
            return start + offset
        offset = offset * 2 or 512
    raise Damage("is truncated, or is not HDF5: it has no superblock")


def _number(raw: bytes, at: int, width: int) -> int:
    if at + width > len(raw):
        raise Damage("is truncated")
    return int.from_bytes(raw[at : at + width], "little")
