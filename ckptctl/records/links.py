"""Declared lineage: one file in the child and one in the parent, under the same id."""

from __future__ import annotations

import posixpath
import re
from typing import Any, Literal, NamedTuple

from ckptctl.errors import StorageError
from ckptctl.records import files
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "lineage"

Role = Literal["parent", "child"]


class Link(NamedTuple):
    id: str
    role: Role  # what the other run is to the one that holds this record
    step: int  # the parent's
    absolute: str  # where the other run was
    relative: str | None  # the same from this run, if one store holds both
    fingerprint: str | None = None  # of the parent's save
    time: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.role}-{self.id}"


def _split(path: str) -> tuple[str, str]:
    """The store, with its bucket, and the absolute path inside it."""
    url = re.match(r"[A-Za-z][\w+.-]+://[^/]*", path)
    return (url[0], path[url.end() :] or "/") if url else ("", path)


def same_store(a: str, b: str) -> bool:
    return _split(a)[0] == _split(b)[0]


def way(start: str, target: str) -> str | None:
    if not same_store(start, target):
        return None
    return posixpath.relpath(_split(target)[1], _split(start)[1])


def places(storage: Storage, root: str, link: Link) -> list[str]:
    """Where the other run may be: it moved with this one, or it stayed."""
    if link.relative is None:
        return [link.absolute]
    store, inside = _split(storage.real(root))
    beside = store + posixpath.normpath(f"{inside.rstrip('/')}/{link.relative}").rstrip("/")
    return list(dict.fromkeys([beside or "/", link.absolute]))


def locate(storage: Storage, root: str, link: Link) -> str:
    """The place that holds the link's other half, else one that exists. Asks no other store."""
    options = places(storage, root, link)
    if len(options) == 1:
        return options[0]
    half = f"{'child' if link.role == 'parent' else 'parent'}-{link.id}.json"
    near = [place for place in options if same_store(root, place)]
    try:
        found = [place for place in near if storage.stat(files.path(place, FOLDER, half))]
        found = found or [place for place in reversed(near) if storage.kind(place)]
    except StorageError:
        found = []
    return found[0] if found else link.absolute


def _decode(name: str, content: dict[str, Any]) -> Link:
    role, _, id = name.partition("-")
    if role not in ("parent", "child") or not id:
        raise ValueError("its name is neither parent-ID nor child-ID")
    absolute, relative = typed(content["absolute"], str), typed(content["relative"], str, None)
    if not absolute or "\0" in f"{absolute}{relative}":
        raise ValueError("it names no path")
    return Link(
        id,
        "parent" if role == "parent" else "child",
        typed(content["step"], int),
        absolute,
        relative,
        typed(content["fingerprint"], str, None),
        typed(content["time"], int, float),
    )


def read(storage: Storage, root: str) -> tuple[Link, ...]:
    return tuple(files.read_all(storage, root, FOLDER, _decode))


def write(storage: Storage, root: str, link: Link) -> None:
    content = {name: value for name, value in link._asdict().items() if name not in ("id", "role")}
    files.write(storage, root, FOLDER, link.name, content)


def remove(storage: Storage, root: str, link: Link) -> bool:
    return files.remove(storage, root, files.path(root, FOLDER, f"{link.name}.json"))
