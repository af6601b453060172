"""Reading a save: its JSON and indexes at `index`, and its chunks at `data`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import msgpack_files, ocdbt, zarr
from ckptctl.containers.ocdbt import MANIFEST, Range
from ckptctl.containers.reading import CHUNK, Damage, Reader, TooLarge
from ckptctl.errors import in_memory
from ckptctl.formats.base import Part
from ckptctl.formats.orbax import names, notes
from ckptctl.formats.orbax.names import AGGREGATE, MARKER, METRICS, TREE, inside
from ckptctl.formats.stepdirs.checks import PART_BYTES, Broken, Inspection, problem
from ckptctl.model import Depth, File, Problem, Save
from ckptctl.storage import Storage

# Bytes of Zarr 2 chunks that `index` walks through in one save: nothing records their length.
WALK_ON_DISK, WALK_ON_STORE = 256_000_000, 32_000_000
MOST_CHUNKS = 4_000_000  # in one save


class Chunk(NamedTuple):
    at: Range  # in a file that is named from the top of the save
    codec: zarr.Codec


class Work(NamedTuple):
    """A Part's spec: chunks of one file, in order."""

    chunks: tuple[Chunk, ...]
    weights: bool


def walk_limit(save: Save) -> int:
    return WALK_ON_STORE if "://" in save.path else WALK_ON_DISK


class Reading:
    """A fault in the weights ends it. Any other is noted, and the weights are still read."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._storage = inspection, inspection.storage
        self._files, self._save = inspection.files, inspection.save
        marks = (name for name in self._files if text.name(name) in (TREE, MANIFEST))
        found = {name.rpartition("/")[0] for name in marks}
        self._trees = sorted(tree for tree in found if not text.name(tree).startswith("ocdbt."))
        items = {self._item(tree) for tree in self._trees}
        others = {self._item(name) for name in self._files if name not in names.AT_TOP} - items
        self._uses = names.uses(items, others)
        self.chunks: list[Chunk] = []
        self._loose: list[Chunk] = []  # those that are a file each
        self._named = 0

    def _item(self, name: str) -> str:
        return "" if self._trees[:1] == [""] else name.partition("/")[0]

    def holds_model(self, name: str) -> bool:
        use = self._uses.get(self._item(name))
        return bool(use and use.model and not names.is_note(name))

    def _fail(self, name: str, damage: Damage) -> None:
        if isinstance(damage, TooLarge):
            raise Broken(Problem(str(damage), spares_weights=True, unjudged=True))
        fault = problem(self._save.path, name, str(damage), Depth.index)
        if self.holds_model(name):
            raise Broken(fault)
        self._inspection.faults.append(replace(fault, spares_weights=True))

    @contextmanager
    def _about(self, name: str) -> Iterator[None]:
        try:
            with in_memory(f"{self._save.path}/{name}"):
                yield
        except Damage as damage:
            self._fail(name, damage)

    def _file(self, name: str) -> File:
        return self._inspection.file(name)

    def _reader(self, name: str, ahead: int = 0) -> Reader:
        file = self._file(name)
        return Reader(self._storage, file.path, file.size, ahead)

    def _chunks_of(self, array: zarr.Array) -> Iterator[str]:
        self._named += math.prod(array.grid)
        if self._named > MOST_CHUNKS:
            raise TooLarge(f"a set of more than {MOST_CHUNKS:,} chunks")
        return array.chunks()

    def run(self) -> None:
        json = [name for name in self._files if _is_json(name)]
        content = dict(zip(json, self._storage.each(self._json, json), strict=True))
        if marker := content.get(MARKER):
            self._inspection.digest.update(marker)
            self._inspection.distinct = b"_nsecs" in marker
        with_data = [tree for tree in self._trees if self._tree(inside(tree), content)]
        models = [tree for tree in self._trees if self.holds_model(inside(tree) + TREE)]
        if models and {*models}.isdisjoint(with_data) and not self._save.unjudged:
            self._fail(inside(models[0]) + TREE, Damage("lists no arrays"))
        self._check_lengths()

    def _json(self, name: str) -> bytes | None:
        with self._about(name):
            raw = notes.read(self._storage, self._file(name))
            if text.name(name) != TREE:  # which is parsed with its tree
                notes.any_json(raw)
            return raw
        return None

    def _tree(self, at: str, content: Mapping[str, bytes | None]) -> bool:
        """False if it is known to hold no data."""
        leaves = None
        if raw := content.get(at + TREE):
            with self._about(at + TREE):
                leaves = notes.leaves(raw)
        if at + AGGREGATE in self._files or (leaves and leaves.aggregated):
            with self._about(at + AGGREGATE):
                reader = self._reader(at + AGGREGATE, ahead=16 << 10)
                msgpack_files.check(reader.read, reader.end)
        if leaves is None:
            return True
        if leaves.strings:
            with self._about(at + names.STRINGS):
                self._file(at + names.STRINGS)
        before = len(self.chunks)
        if at + MANIFEST in self._files:
            filled = self._store(at, leaves)
        else:
            self._plain(at, leaves)
            filled = len(self.chunks) > before
        sparse = bool(leaves.arrays) and not leaves.every_chunk
        return filled or sparse or leaves.aggregated or leaves.other

    def _store(self, at: str, leaves: notes.Leaves) -> bool:
        def size_of(name: str) -> int:
            if not names.OCDBT.fullmatch(name):
                raise TooLarge("an OCDBT store whose data is in files under unusual names")
            return self._file(at + name).size

        def fetch(ranges: Sequence[Range]) -> Sequence[bytes]:
            path = f"{self._save.path}/{at}"
            return self._storage.each(lambda r: self._storage.read(path + r.name, *r[1:]), ranges)

        try:
            with in_memory(f"{self._save.path}/{at}{MANIFEST}"):
                values, manifest = ocdbt.read(size_of, fetch)
        except ocdbt.Fault as fault:
            self._fail(at + fault.name, fault.damage)
            return True
        self._inspection.digest.update(manifest)
        self._inspection.distinct = True
        filled, parsed = False, dict[bytes, zarr.Array]()
        with self._about(at + MANIFEST):
            for name in leaves.arrays:
                header = values.get(inside(name) + zarr.HEADERS[leaves.zarr3])
                if header is None:
                    if sum(text.name(key) in zarr.HEADERS for key in values) >= len(leaves.arrays):
                        raise TooLarge("arrays under other names than their tree gives")
                    raise Damage(f"lacks the array {name}, which {TREE} lists")
                if isinstance(header, Range):
                    [header] = fetch([header._replace(end=min(header.end, _past(header)))])
                array = parsed.get(header) or parsed.setdefault(header, zarr.parse(header))
                for key in self._chunks_of(array):
                    value = values.get(inside(name) + key)
                    if value is None and not leaves.every_chunk:
                        continue
                    if value is None:  # as when the processes of a job did not share a disk
                        raise Damage(f"lacks a part of the array {name}")
                    filled = True
                    if isinstance(value, Range):
                        self.chunks.append(Chunk(value._replace(name=at + value.name), array.codec))
        return filled

    def _plain(self, at: str, leaves: notes.Leaves) -> None:
        def read(name: str) -> list[Chunk]:
            directory, found = at + inside(name), []
            with self._about(header := directory + zarr.HEADERS[leaves.zarr3]):
                reader = self._reader(header)
                array = zarr.parse(reader.read(0, min(reader.end, zarr.HEADER_LIMIT)))
                for chunk in (directory + key for key in self._chunks_of(array)):
                    if file := self._files.get(chunk):
                        found.append(Chunk(Range(chunk, 0, file.size), array.codec))
                    elif leaves.every_chunk:
                        self._fail(chunk, Damage("is missing"))
                        break
            return found

        listed = leaves.arrays if not self._save.unjudged else []
        for found in self._storage.each(read, listed):
            self.chunks += found
            self._loose += found

    def _check_lengths(self) -> None:
        room, chosen = walk_limit(self._save), []
        for chunk in sorted(self._loose, key=lambda chunk: chunk.at.end):
            if not zarr.must_be_walked(chunk.codec) or (room := room - chunk.at.end) >= 0:
                chosen.append(chunk)

        def check(chunk: Chunk) -> None:
            with self._about(chunk.at.name):
                reader = self._reader(chunk.at.name, CHUNK if self._storage.remote else 0)
                zarr.check_length(reader.read, 0, reader.end, chunk.codec)

        self._storage.each(check, chosen)

    def parts(self) -> list[Part]:
        by_file, parts = defaultdict(list), []
        for chunk in sorted({*self.chunks}, key=lambda chunk: chunk.at):
            by_file[chunk.at.name].append(chunk)
        for name, chunks in by_file.items():
            batches: list[list[Chunk]] = []
            for chunk in chunks:
                if not batches or chunk.at.end - batches[-1][0].at.start > PART_BYTES:
                    batches.append([])
                batches[-1].append(chunk)
            for batch in batches:
                size = sum(chunk.at.end - chunk.at.start for chunk in batch)
                work = Work(tuple(batch), self.holds_model(name))
                parts.append(Part(f"{name}@{batch[0].at.start}", size, work))
        return sorted(parts, key=lambda part: not part.spec.weights)


def _past(header: Range) -> int:
    return header.start + zarr.HEADER_LIMIT


def _is_json(name: str) -> bool:
    """Of a save's own files. Zarr's headers are read with their arrays."""
    leaf = text.name(name)
    return leaf != zarr.HEADERS[1] and (
        name == METRICS
        or leaf in (MARKER, TREE, names.SHARDING, "metadata")
        or leaf.endswith(".json")
        or "/array_metadatas/process_" in f"/{name}"
    )


def check_part(
    storage: Storage, save: Save, work: Work, progress: Callable[[int], None]
) -> Problem | None:
    name, end = work.chunks[0].at.name, max(chunk.at.end for chunk in work.chunks)
    reader = Reader(storage, f"{save.path}/{name}", end, ahead=CHUNK)
    for at, codec in work.chunks:
        try:
            with in_memory(f"{save.path}/{name}"):
                zarr.check_content(reader.read, at.start, at.end, codec)
        except Damage as damage:
            fault = problem(save.path, name, str(damage), Depth.data)
            return replace(fault, spares_weights=not work.weights)
        progress(at.end - at.start)
    return None
