"""Which save a path in a state file means, when the run may have been copied or moved."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptctl.storage import Storage

_ROOTED = re.compile(r"/|[A-Za-z]:/|[A-Za-z][\w+.-]+://")
_PROTOCOL = re.compile(r"[A-Za-z][\w+.-]+://")


class Place(NamedTuple):
    directory: str
    name: str
    moved: bool = False  # found beside the state file, where TensorFlow would not look


def _normal(path: str) -> str:
    protocol = _PROTOCOL.match(path)
    head = protocol[0] if protocol else ""
    return head + posixpath.normpath(path[len(head) :])


def _split(entry: str) -> tuple[str, str]:
    head, slash, name = entry.replace("\\", "/").rpartition("/")
    return (_normal(head + slash) if slash else "."), name


def resolve(
    storage: Storage, here: str, entries: Sequence[str], has: Callable[[str, str], bool]
) -> list[Place]:
    """Place each entry. The last is the pointer; `has(directory, name)` looks for files."""
    joined = "".join(entries)
    if "/" not in joined and "\\" not in joined:
        return [Place(here, entry) for entry in entries]
    parts = [(".", entry) if has(here, entry) else _split(entry) for entry in entries]
    by_head: dict[str, set[str]] = {}
    for head, name in parts:
        by_head.setdefault(head, set()).add(name)

    def target(head: str) -> str:
        return head if _ROOTED.match(head) else _normal(f"{here}/{head}")

    def is_here(head: str) -> bool:
        there = target(head)
        return on_same_storage(here, there) and storage.real(there) == storage.real(here)

    def is_there(head: str) -> bool:
        return any(has(target(head), name) for name in by_head[head])

    # The newest spelling has first claim to the files here: an older entry of the same name
    # from another directory is that directory's save.
    heads = list(dict.fromkeys(head for head, _ in reversed(parts)))
    where = {head: (here, False) for head in heads if is_here(head)}
    claimed = {name for head in where for name in by_head[head]}
    for head in heads:
        if head in where:
            continue
        rooted = bool(_ROOTED.match(head))
        beside = any(has(here, name) for name in by_head[head] - claimed)
        if head.split("/")[0] == ".." or by_head[head] & claimed:
            moved = False
        elif rooted or here.endswith(f"/{head}"):
            moved = beside or (head == heads[0] and not claimed and not is_there(head))
        else:
            moved = not is_there(head) and (beside or not claimed)
        where[head] = (here, True) if moved else (target(head), False)
        if moved:
            claimed |= by_head[head]
    return [Place(where[head][0], name, where[head][1]) for head, name in parts]


def on_same_storage(here: str, directory: str) -> bool:
    """False for another store's URL or a Windows drive, where we cannot look."""
    protocol = _PROTOCOL.match(here)
    return directory.startswith(protocol[0] if protocol else "/") and "\0" not in directory
