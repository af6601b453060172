"""Each archived file with its checksum. One copy lies in the run, and one in the archive.

They are apart from the journal, which every command reads, since only `restore` needs them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptctl.model import Listed
from ckptctl.records import files, pins, shelf
from ckptctl.records.files import typed
from ckptctl.records.shelf import Shelved
from ckptctl.storage import Storage
from ckptctl.storage.uploads import Traits

FOLDER = "archived"
VERSION = 2
_MARK = f"{files.BAR}archive"


class Stored(NamedTuple):
    path: str  # the same below the run and below its place in the archive
    size: int
    sha256: str
    like: Traits


class Parcel(NamedTuple):
    """One checkpoint."""

    what: Shelved
    saves: tuple[str, ...]
    markers: tuple[Stored, ...]  # the files that make its saves look complete
    rest: tuple[Stored, ...]
    directories: Mapping[str, Traits]
    listed: tuple[Listed, ...]

    @property
    def files(self) -> tuple[Stored, ...]:
        return self.markers + self.rest


class Receipt(NamedTuple):
    change: str
    format: str
    origin: str  # for whoever finds the archive
    place: str
    address: Mapping[str, str]
    parcels: tuple[Parcel, ...]
    others: tuple[Stored, ...]  # not the trainer's: copied, and left in the run
    directories: Mapping[str, Traits]  # those that the others are in


def write(storage: Storage, root: str, receipt: Receipt) -> None:
    """Named for its content, so that none replaces another."""
    content = {"version": VERSION, **receipt._asdict()}
    content["parcels"] = [parcel._asdict() for parcel in receipt.parcels]
    name = f"{receipt.change}.{hashlib.sha256(files.encode(content)).hexdigest()[:12]}"
    if storage.stat(files.path(root, FOLDER, f"{name}.json")) is None:
        files.write(storage, root, FOLDER, name, content)


def mark_path(place: str) -> str:
    return files.path(place, pins.FOLDER, f"{_MARK}.json")


def mark(storage: Storage, place: str) -> None:
    """Keep prunes out: the originals are about to go. The version stops the first release."""
    if storage.stat(mark_path(place)) is None:
        files.write(storage, place, pins.FOLDER, _MARK, {"version": VERSION})


def _path(value: Any) -> str:
    """A record can be edited, and `restore` writes where it says."""
    path: str = typed(value, str)
    if "\0" in path or not {"", ".", "..", files.DIRECTORY}.isdisjoint(path.split("/")):
        raise ValueError(f"{path!r:.60} is not a path inside the run")
    return path


def _traits(values: Any) -> Traits:
    time, *rights = values
    for number in rights:
        if not 0 <= (typed(number, int, None) or 0) < 1 << 32:
            raise ValueError(f"{number} is no mode, user or group")
    return Traits(typed(time, int), *rights)


def _stored(rows: Any) -> tuple[Stored, ...]:
    return tuple(
        Stored(_path(path), typed(size, int), typed(digest, str), _traits(like))
        for path, size, digest, like in rows
    )


def _directories(content: Any) -> dict[str, Traits]:
    return {_path(path): _traits(like) for path, like in content.items()}


def _parcel(content: dict[str, Any]) -> Parcel:
    return Parcel(
        shelf.decode_one(content["what"]),
        tuple(map(_path, content["saves"])),
        _stored(content["markers"]),
        _stored(content["rest"]),
        _directories(content["directories"]),
        tuple(
            Listed(
                _path(state),
                typed(save, str),
                typed(entry, str),
                typed(timestamp, int, float, None),
                typed(origin, int, float),
            )
            for state, save, entry, timestamp, origin in content["listed"]
        ),
    )


def _decode(name: str, content: dict[str, Any]) -> Receipt:
    return Receipt(
        typed(content["change"], str),
        typed(content["format"], str),
        typed(content["origin"], str),
        typed(content["place"], str),
        {key: typed(value, str) for key, value in content["address"].items()},
        tuple(map(_parcel, content["parcels"])),
        _stored(content["others"]),
        _directories(content["directories"]),
    )


def read(storage: Storage, root: str) -> list[Receipt]:
    """In the order of their changes."""
    return files.read_all(storage, root, FOLDER, _decode, VERSION)
