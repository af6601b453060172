"""What a repair notes of each save that it cuts off, to know it again once file times are lost."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from ckptctl.model import File, Save
from ckptctl.records import files
from ckptctl.records.files import typed
from ckptctl.storage import Archived, Storage

_WITNESS = "times.json"
_TAIL = 64 << 10  # the checksums of a zip, or of a TensorFlow index, are at its end


class Sample(NamedTuple):
    digests: tuple[tuple[str, str], ...]  # of a few files, each by what follows the save's path
    abandoned: bool  # it was on a dead branch already, so no later save descends from it
    witness: float | None  # the time of the witness when the save was cut off


def decode(content: Any) -> Sample:
    digests, abandoned, witness = content
    pairs = tuple((typed(name, str), typed(digest, str)) for name, digest in digests)
    return Sample(pairs, typed(abandoned, bool), typed(witness, int, float, None))


def witness(storage: Storage, root: str) -> float | None:
    """The time of a file that nothing rewrites. Only a copy that loses file times changes it."""
    file = storage.stat(files.path(root, _WITNESS))
    return file.mtime if file else None


def need_witness(storage: Storage, root: str) -> float | None:
    if witness(storage, root) is None:
        storage.mark(root, files.path(root, _WITNESS), files.encode({}))
    return witness(storage, root)


def _digest(storage: Storage, file: File) -> str | None:
    try:
        tail = storage.read(file.path, max(0, file.size - _TAIL), file.size) if file.size else b""
    except Archived:
        return None
    return hashlib.sha256(b"%d %b" % (file.size, tail)).hexdigest()[:16]


def digests(storage: Storage, save: Save) -> tuple[tuple[str, str], ...]:
    """Of the marker, and of one file in each role and top folder: a save can have thousands."""
    chosen = {}
    for role, file in zip(save.roles or ["mixed"] * len(save.files), save.files, strict=True):
        folders = file.path[len(save.path) :].split("/")[1:-1]
        if role != "side":
            chosen[(role, *folders[:1])] = file
    return of_files(storage, save.path, dict.fromkeys([*save.files[:1], *chosen.values()]))


def of_files(storage: Storage, save: str, sampled: Iterable[File]) -> tuple[tuple[str, str], ...]:
    found = ((file.path[len(save) :], _digest(storage, file)) for file in sampled)
    return tuple((name, digest) for name, digest in found if digest)


def differs(storage: Storage, save: Save, sample: Sample) -> bool:
    """A file that is archived says nothing, nor one that is gone: a prune may have been killed."""
    there = {file.path[len(save.path) :]: file for file in save.files}
    return any(
        name in there and _digest(storage, there[name]) not in (old, None)
        for name, old in sample.digests
    )
