"""Runs that are copies of one another. A sweep's runs share names and sizes, so bytes decide."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ckptctl.errors import StorageError
from ckptctl.model import File, Run, Save
from ckptctl.storage import Storage

_MOST_FILES = 24
_SAMPLE_BYTES = 2048
_PLACES = 5  # in each file, its two ends among them
_COPY = re.compile(r"copy|backup|(?<![a-z])(bak|old)(?![a-z])", re.IGNORECASE)


class _Outline(NamedTuple):
    path: str
    storage: Storage
    listing: bytes  # a digest of its saves' names and sizes
    files: Sequence[File]  # to sample, the most telling first
    written: float


def _content(outline: _Outline, most: int) -> Hashable:
    def sample(file: File) -> bytes:
        room = max(0, file.size - _SAMPLE_BYTES)
        starts = sorted({room * n // (_PLACES - 1) for n in range(_PLACES)})
        return b"".join(outline.storage.read(file.path, at, at + _SAMPLE_BYTES) for at in starts)

    try:
        return hashlib.sha256(b"".join(outline.storage.each(sample, outline.files[:most]))).digest()
    except StorageError:
        return outline.path  # like no other


def _by_size(saves: Sequence[Save]) -> tuple[list[File], list[File]]:
    """The resume state, and the rest. A sweep's largest files may all be frozen weights."""
    state = {f for s in saves for f, r in zip(s.files, s.roles, strict=False) if r == "resume"}
    files = sorted((file for save in saves for file in save.files), key=lambda file: -file.size)
    return [file for file in files if file in state], [file for file in files if file not in state]


def _original_first(outline: _Outline) -> tuple[object, ...]:
    return outline.written, len(_COPY.findall(outline.path)), len(outline.path), outline.path


def _alike(
    groups: Sequence[list[_Outline]], key: Callable[[_Outline], Hashable]
) -> Iterator[list[_Outline]]:
    for group in groups:
        parts: dict[Hashable, list[_Outline]] = {}
        for outline in group:
            parts.setdefault(key(outline), []).append(outline)
        yield from (part for part in parts.values() if part[1:])


class Duplicates:
    def __init__(self) -> None:
        self._outlines: list[_Outline] = []

    def add(self, storage: Storage, run: Run, held: int) -> None:
        """`held` is the bytes of its saves that were counted for it, or are hard links."""
        saves = [[s for s in c.saves if s.files and not s.outside] for c in run.checkpoints]
        owns = [own for own in reversed(saves) if own]
        every = {file.path: file.size for own in owns for save in own for file in save.files}
        if not every or held < sum(every.values()):  # the rest is behind symbolic links
            return
        names = "\0".join([f"{path[len(run.path) :]} {size}" for path, size in every.items()])
        # Where one is known to be damaged, the other may have the only good copy.
        whole = [not save.problem for own in owns for save in own]
        listing = hashlib.sha256(f"{run.format} {whole} {names}".encode(errors="replace")).digest()
        # Half from the newest checkpoint, and then one file of others across the run.
        state, rest = _by_size(owns[0])
        files = [*state[: _MOST_FILES // 4], *rest][: _MOST_FILES // 2]
        older = map(_by_size, owns[1 :: 1 + len(owns) * 2 // _MOST_FILES])
        files += [(state or rest)[0] for state, rest in older]
        self._outlines.append(_Outline(run.path, storage, listing, files, files[0].mtime))

    def originals(self) -> dict[str, str]:
        """Each copy with its original: the one written first, or else by their names."""
        groups = [*_alike([self._outlines], lambda outline: outline.listing)]
        groups = [*_alike(groups, lambda outline: _content(outline, 1))]
        found: dict[str, str] = {}
        for group in _alike(groups, lambda outline: _content(outline, _MOST_FILES)):
            first, *copies = sorted(group, key=_original_first)
            found |= {copy.path: first.path for copy in copies if copy.path != first.path}
        return found
