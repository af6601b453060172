"""Reading one save: its headers at `index`, and its checksums, in parts, at `data`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import safetensors, zips
from ckptctl.containers.reading import CHUNK, Damage, Reader
from ckptctl.containers.zips import Span
from ckptctl.errors import StorageError, in_memory
from ckptctl.formats.base import Part
from ckptctl.model import Depth, File, Problem, Role, Save
from ckptctl.storage import Storage, is_denied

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
    weights: bool = False
    extra: bool = False


def problem(save_path: str, name: str, what: str, depth: Depth = Depth.files) -> Problem:
    rank = _RANK.search(name)
    message = text.printable(f"{text.name(save_path)}/{name} {what}")
    return Problem(message, depth, ranks=(int(rank[1]),) if rank else ())


def directory(reader: Reader, span: Span) -> list[zips.Member]:
    """The members of the archive: none if these bytes are no zip, and need not be."""
    head = reader.read(span.start, min(span.start + 8, span.end))
    if not head.startswith(zips.LOCAL):
        if head == _OLD_TORCH:
            return []
        tail = reader.read(max(span.start, span.end - 22), span.end)
        if span.certain or tail.startswith(zips.END) or (head and not any(head + tail)):
            raise Damage("is corrupt: it is not what torch.save writes")
        return []
    return zips.members(reader, span.start, span.end)


def may_hold_tensors(members: Sequence[zips.Member]) -> bool:
    """`torch.save` puts each tensor's bytes in a member under `data/`."""
    pickled = any(member.name.endswith(b"/data.pkl") for member in members)
    return not pickled or any(member.size and b"/data/" in member.name for member in members)


class Inspection:
    """One save's files by name, and a digest of what has been read of them.

    A fault in the weights ends it. Any other is noted, and the weights are still read.
    """

    def __init__(self, storage: Storage, save: Save, holds_model: Callable[[str], bool]) -> None:
        self.storage, self.save, self._named_like_model = storage, save, holds_model
        self.files = {file.path[len(save.path) + 1 :]: file for file in save.files}
        self.others = {file.path[len(save.path) + 1 :]: file for file in save.also_checked}
        self.digest = hashlib.sha256()
        self.distinct = False  # the digest covers something that tells this save from any other
        self.archives: dict[str, Sequence[zips.Member]] = {}
        self.shards: dict[str, Sequence[Span]] = {}
        self.has_data: dict[str, bool] = {}  # false for a file whose tensors are all empty
        self.faults: list[Problem] = []
        self.roles: dict[str, Role] = {}  # where a name alone does not tell; set before reading
        self._main: set[str] | None = None  # all that was read before the extras

    def turn_to_extras(self) -> set[str]:
        """The files that are left to read. From here on, none is the model, whatever its name."""
        self._main = {*self.files, *self.has_data}
        return self.others.keys() - self._main

    def _is_extra(self, name: str) -> bool:
        return self._main is not None and name not in self._main

    def holds_model(self, name: str) -> bool:
        if name in self.roles:
            return self.roles[name] in ("weights", "mixed")
        return not self._is_extra(name) and self._named_like_model(name)

    def fail(self, name: str, what: str) -> None:
        fault = problem(self.save.path, name, what, Depth.index)
        if self.holds_model(name):
            raise Broken(fault)
        self.faults.append(replace(fault, spares_weights=True, loads_anyway=self._is_extra(name)))

    @contextmanager
    def about(self, name: str) -> Iterator[None]:
        try:
            with in_memory(f"{self.save.path}/{name}"):
                yield
        except Damage as damage:
            self.fail(name, str(damage))
        except StorageError as error:
            if not (is_denied(error) and self._is_extra(name)):  # a private file stops nothing
                raise

    def file(self, name: str) -> File:
        if file := self.files.get(name) or self.others.get(name):
            return file
        raise Damage("is missing")

    def read_archives(self, names: Sequence[str], certain: bool = True) -> bool:
        """Check each file's zip directory. True if they all have checksums."""

        def read(name: str) -> list[zips.Member]:
            members = []
            with self.about(name):
                file = self.file(name)
                reader = Reader(self.storage, file.path, file.size, ahead=16 << 10)
                members = directory(reader, Span(0, file.size, certain))
            self.has_data[name] = may_hold_tensors(members)
            return members if zips.has_checksums(members) else []

        found = self.storage.each(read, names)
        for name, members in zip(names, found, strict=True):
            self.archives[name] = members
            self.digest.update(repr([(m.crc, m.size) for m in members]).encode())
        return all(found)

    def read_safetensors(self, expected: Mapping[str, Sequence[str]]) -> None:
        """`expected` gives the tensors that an index places in each file."""

        def read(name: str) -> bytes:
            with self.about(name):
                header = safetensors.check(self.storage, self.file(name))
                if any(tensor not in header.tensors for tensor in expected[name]):
                    raise Damage("lacks tensors that the index places in it")
                self.has_data[name] = header.data_bytes > 0
                return header.raw
            return b""

        for raw in self.storage.each(read, sorted(expected)):
            self.digest.update(raw)

    def need_tensors(self) -> None:
        """Shards that were not gathered leave a model that is well formed and empty."""
        read = sorted(filter(self.holds_model, self.has_data))
        if read and not any(self.has_data[name] for name in read):
            self.fail(read[0], "holds no tensor data")

    def parts(self) -> list[Part]:
        work = []
        for name, members in self.archives.items():
            if not members:
                continue
            for first, last, start, end in _batches([m.start for m in members], self.file(name)):
                work.append(Work(name, start, end, members=tuple(members[first:last])))
        for name, spans in self.shards.items():
            for first, last, start, end in _batches([s.start for s in spans], self.file(name)):
                work.append(Work(name, start, end, spans=tuple(spans[first:last])))
        work = [
            item._replace(weights=self.holds_model(item.name), extra=self._is_extra(item.name))
            for item in work
        ]
        work.sort(key=lambda item: not item.weights)  # the worse fault shows first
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
            if zips.has_checksums(found := directory(reader, span)):
                yield from found

    try:
        for member in members():
            for _ in zips.content(reader, member, reached):
                pass
    except Damage as damage:
        fault = problem(save.path, work.name, str(damage), Depth.data)
        return replace(fault, spares_weights=not work.weights, loads_anyway=work.extra)
    reached(work.end)
    return None
