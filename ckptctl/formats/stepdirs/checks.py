"""Reading one save: its headers at `index`, and its checksums, in parts, at `data`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import zips
from ckptctl.containers.reading import CHUNK, Damage, Reader
from ckptctl.containers.zips import Span
from ckptctl.formats.base import Part
from ckptctl.model import Depth, File, Problem, Save
from ckptctl.storage import Storage

PART_BYTES = 256 << 20  # one member has one checksum, so a larger member is a larger part
_OLD_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # how `torch.save` began before it wrote zips
_RANK = re.compile(r"(?:_rank_|rng_state_|__)([0-9]{1,7})[._][^/]*$")


class Broken(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Work(NamedTuple):
    """A Part's spec: members of a file's one archive, or whole archives of a shard."""

    name: str
    start: int
    end: int
    members: tuple[zips.Member, ...] = ()
    spans: tuple[Span, ...] = ()


def problem(save_path: str, name: str, what: str, depth: Depth = Depth.files) -> Problem:
    rank = _RANK.search(name)
    message = text.printable(f"{text.name(save_path)}/{name} {what}")
    return Problem(message, depth, ranks=(int(rank[1]),) if rank else ())


def directory(reader: Reader, span: Span) -> list[zips.Member]:
    """The members whose checksums can be compared: none if these bytes have no checksums."""
    head = reader.read(span.start, min(span.start + 8, span.end))
    if not head.startswith(zips.LOCAL):
        if head == _OLD_TORCH:
            return []
        tail = reader.read(max(span.start, span.end - 22), span.end)
        if span.certain or tail.startswith(zips.END) or (head and not any(head + tail)):
            raise Damage("is corrupt: it is not what torch.save writes")
        return []
    found = zips.members(reader, span.start, span.end)
    return found if zips.has_checksums(found) else []


class Inspection:
    """One save's files by name, and a digest of what has been read of them."""

    def __init__(self, storage: Storage, save: Save) -> None:
        self.storage, self.save = storage, save
        self.files = {file.path[len(save.path) + 1 :]: file for file in save.files}
        self.digest = hashlib.sha256()
        self.distinct = False  # the digest covers something that tells this save from any other
        self.archives: dict[str, Sequence[zips.Member]] = {}
        self.shards: dict[str, Sequence[Span]] = {}

    @contextmanager
    def about(self, name: str, depth: Depth = Depth.index) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise Broken(problem(self.save.path, name, str(damage), depth)) from None

    def file(self, name: str) -> File:
        if name not in self.files:
            raise Broken(problem(self.save.path, name, "is missing"))
        return self.files[name]

    def read_archives(self, names: Sequence[str]) -> bool:
        """Check each file's zip directory. True if they all have checksums."""

        def read(name: str) -> list[zips.Member]:
            file = self.file(name)
            with self.about(name):
                reader = Reader(self.storage, file.path, file.size, ahead=16 << 10)
                return directory(reader, Span(0, file.size))

        found = self.storage.each(read, names)
        for name, members in zip(names, found, strict=True):
            self.archives[name] = members
            self.digest.update(repr([(m.crc, m.size) for m in members]).encode())
        return all(found)

    def parts(self) -> list[Part]:
        work = []
        for name, members in self.archives.items():
            for first, last, start, end in _batches([m.start for m in members], self.files[name]):
                work.append(Work(name, start, end, members=tuple(members[first:last])))
        for name, spans in self.shards.items():
            for first, last, start, end in _batches([s.start for s in spans], self.files[name]):
                work.append(Work(name, start, end, spans=tuple(spans[first:last])))
        return [Part(f"{w.name}@{w.start}", w.end - w.start, w) for w in work]


def _batches(starts: Sequence[int], file: File) -> Iterator[tuple[int, int, int, int]]:
    """Group neighbouring items: each group's range of items, then its range of bytes."""
    edges = [*starts, file.size]
    first = 0
    for last in range(1, len(edges)):
        if last == len(starts) or edges[last + 1] - edges[first] > PART_BYTES:
            yield first, last, edges[first], edges[last]
            first = last


def check_part(
    storage: Storage, save: Save, work: Work, progress: Callable[[int], None]
) -> Problem | None:
    reader = Reader(storage, f"{save.path}/{work.name}", work.end, ahead=CHUNK)
    done = work.start

    def reached(at: int) -> None:
        nonlocal done
        if at > done:
            progress(at - done)
            done = at

    def members() -> Iterator[zips.Member]:
        yield from work.members
        for span in work.spans:
            yield from directory(reader, span)

    try:
        for member in members():
            for _ in zips.content(reader, member, reached):
                pass
    except Damage as damage:
        return problem(save.path, work.name, str(damage), Depth.data)
    reached(work.end)
    return None
