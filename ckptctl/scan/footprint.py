"""What `--where run.…` asks of a run's directory: its size, its last write and its owner."""

from __future__ import annotations

from typing import NamedTuple

from ckptctl.model import STRIPPED
from ckptctl.records import DIRECTORY
from ckptctl.scan.exclusion import Exclusion
from ckptctl.storage import Storage
from ckptctl.storage.sizes import Inode, Sizes

_EARLIEST = 1_420_070_400  # 2015. Images, zip files and some mounts date every file 1970 or 1980.


class Footprint(NamedTuple):
    bytes: int
    written: float | None  # ckptctl's own records aside: a prune does not wake a run


def is_ours(path: str) -> bool:
    """Whether a directory is among ckptctl's records."""
    return f"/{DIRECTORY}/" in f"{path}/"


def idle(storage: Storage, written: float | None, now: float) -> float | None:
    """None where the files' times have been lost."""
    if written is None or written < _EARLIEST or written == storage.undated:
        return None
    return round(max(0.0, now - written), 3)


def measure(storage: Storage, top: str, exclusion: Exclusion) -> Footprint:
    """Of everything under `top`. Raises StorageError if a part cannot be listed."""
    sizes, pending, seen = Sizes(storage, top), [top], set[Inode]()
    total, written = 0, None
    while pending:
        path = pending.pop()
        files, inner = ([*sizes.file()], []) if sizes.is_file else sizes.directory(path)
        base, ours = path.rstrip("/"), is_ours(path)
        pending += [f"{base}/{n}" for n in inner if not exclusion.matches(f"{base}/{n}")]
        for name, size, time, _, inode in files:
            if exclusion and exclusion.matches(f"{base}/{name}"):
                continue
            if (written is None or time > written) and not (ours or name.startswith(STRIPPED)):
                written = time
            if inode not in seen:
                total += size
            if inode:
                seen.add(inode)
    return Footprint(total, written)
