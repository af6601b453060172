"""The keys of a tensorstore OCDBT store, and where the value of each lies.

A manifest names the root of a B+tree. Its nodes and the larger values share the data files. The
manifest and each node have a checksum; values outside the nodes have none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import google_crc32c

from ckptctl import text
from ckptctl.containers import zstd_frames
from ckptctl.containers.reading import Damage, TooLarge

MANIFEST = "manifest.ocdbt"
NODE_LIMIT = 128_000_000  # bytes, stored or decoded: Orbax splits nodes at 100 MB
TREE_LIMIT = 512_000_000  # bytes of all nodes, keys and paths, decoded
MOST_KEYS = 2_000_000
MOST_NODES = 50_000
MOST_LEVELS = 32

_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_NO_ROOT = 2**64 - 1
_INVALID = "is corrupt: its OCDBT index is invalid"


class Range(NamedTuple):
    name: str  # of a data file, from the top of the store
    start: int
    end: int


class Store(NamedTuple):
    values: dict[str, bytes | Range]
    manifest: bytes  # it holds a random id, so no two stores have the same


class Fault(Exception):
    """Damage, with the file that has it."""

    def __init__(self, name: str, damage: Damage) -> None:
        self.name, self.damage = name, damage


class _Node(NamedTuple):
    at: Range
    base: bytes  # goes before each path in it
    prefix: bytes  # goes before each key in it
    height: int


class _Budget:
    def __init__(self) -> None:
        self.left = {"bytes": TREE_LIMIT, "keys": MOST_KEYS, "nodes": MOST_NODES}
        self.left["files"] = MOST_KEYS
        self._limits = dict(self.left)

    def spend(self, what: str, amount: int) -> None:
        self.left[what] -= amount
        if self.left[what] < 0:
            raise TooLarge(f"an OCDBT index of more than {self._limits[what]:,} {what}")


class _Body:
    """The columns of a manifest or a node."""

    def __init__(self, data: bytes, budget: _Budget) -> None:
        self._data, self._at, self._budget = data, 0, budget

    def take(self, length: int) -> bytes:
        self._at += length
        if self._at > len(self._data):
            raise Damage(_INVALID)
        return self._data[self._at - length : self._at]

    def numbers(self, count: int) -> list[int]:
        data, at, found = self._data, self._at, []
        try:
            for _ in range(count):
                value = shift = 0
                while (byte := data[at]) > 127:
                    value |= (byte & 127) << shift
                    at, shift = at + 1, shift + 7
                    if shift > 63:
                        raise Damage(_INVALID)
                found.append(value | byte << shift)
                at += 1
        except IndexError:
            raise Damage(_INVALID) from None
        self._at = at
        return found

    def number(self) -> int:
        return self.numbers(1)[0]

    def count(self, what: str) -> int:
        count = self.number()
        if count > len(self._data) - self._at:
            raise Damage(_INVALID)
        self._budget.spend(what, count)
        return count

    def names(self, count: int, lead: bytes, extra_column: bool) -> tuple[list[bytes], list[int]]:
        """Names that each share a beginning with the one before, and the column among theirs."""
        if not count:
            return [], []
        shared, tails = [0, *self.numbers(count - 1)], self.numbers(count)
        extra = self.numbers(count) if extra_column else []
        self._budget.spend("bytes", sum(shared) + count * len(lead))
        names, last = [], b""
        for same, tail in zip(shared, tails, strict=True):
            if same > len(last):
                raise Damage(_INVALID)
            last = last[:same] + self.take(tail)
            names.append(lead + last)
        return names, extra

    def files(self, base: bytes) -> list[tuple[str, bytes]]:
        """Each data file, with the base of the paths in its nodes."""
        paths, bases = self.names(self.count("files"), base, extra_column=True)
        return [(_text(p), p[: len(base) + n]) for p, n in zip(paths, bases, strict=True)]


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def _unwrap(raw: bytes, magic: bytes, budget: _Budget) -> _Body:
    if len(raw) >= 4 and raw[:4] != magic:
        raise Damage("is corrupt: it does not hold the OCDBT index that it should")
    if len(raw) < 18 or int.from_bytes(raw[4:12], "little") != len(raw):
        raise Damage("is truncated or corrupt: its OCDBT index has the wrong length")
    if google_crc32c.value(raw[:-4]) != int.from_bytes(raw[-4:], "little"):
        raise Damage("is corrupt: its OCDBT index fails its checksum")
    version, compressed, data = raw[12], raw[13], raw[14:-4]
    if version or compressed > 1:
        raise TooLarge("an OCDBT index of a newer version")
    if compressed:
        most = zstd_frames.most_decoded(lambda a, b: data[a:b], 0, len(data))
        decoded = zstd_frames.decode(data, min(most, NODE_LIMIT))
        if decoded is None:
            raise _large_node() if most > NODE_LIMIT else Damage(_INVALID)
        data = bytes(decoded)
    budget.spend("bytes", len(data))
    return _Body(data, budget)


def _large_node() -> TooLarge:
    return TooLarge(f"an OCDBT node of more than {text.size(NODE_LIMIT)}")


def _root(body: _Body) -> list[_Node]:
    """That of the newest version. A store with no keys has none."""
    body.take(16)
    if body.number():
        raise TooLarge("an OCDBT store with numbered manifests")
    body.numbers(2)
    body.take(1)
    body.take(4 if body.number() else 0)  # the level of compression
    files = body.files(b"")
    versions = body.count("nodes")
    if not versions:
        raise Damage(_INVALID)
    body.numbers(versions)
    height = body.take(versions)[-1]
    file, start, length = (body.numbers(versions)[-1] for _ in range(3))
    if start == _NO_ROOT:
        return []
    if height >= MOST_LEVELS:
        raise TooLarge(f"an OCDBT index of more than {MOST_LEVELS} levels")
    if file >= len(files):
        raise Damage(_INVALID)
    return [_Node(Range(files[file][0], start, start + length), files[file][1], b"", height)]


def _parse(body: _Body, node: _Node, values: dict[str, bytes | Range]) -> list[_Node]:
    """Add a leaf's values, or return a branch's children. Heights fall, so no walk loops."""
    if body.take(1)[0] != node.height:
        raise Damage(_INVALID)
    files = body.files(node.base)
    count = body.count("nodes" if node.height else "keys")
    keys, common = body.names(count, node.prefix, extra_column=bool(node.height))
    if node.height:
        ids, starts, sizes = (body.numbers(count) for _ in range(3))
        if max(ids, default=-1) >= len(files):
            raise Damage(_INVALID)
        lead, height = len(node.prefix), node.height - 1
        return [
            _Node(Range(files[i][0], start, start + size), files[i][1], key[: lead + n], height)
            for key, n, i, start, size in zip(keys, common, ids, starts, sizes, strict=True)
        ]
    sizes, kinds = body.numbers(count), body.numbers(count)
    if max(kinds, default=0) > 1:
        raise Damage(_INVALID)
    ids, starts = body.numbers(sum(kinds)), body.numbers(sum(kinds))
    if max(ids, default=-1) >= len(files):
        raise Damage(_INVALID)
    outside = zip(ids, starts, strict=True)
    for key, size, kind in zip(keys, sizes, kinds, strict=True):
        if kind:
            i, start = next(outside)
            values[_text(key)] = Range(files[i][0], start, start + size)
        else:
            values[_text(key)] = body.take(size)
    return []


def read(
    size_of: Callable[[str], int], fetch: Callable[[Sequence[Range]], Sequence[bytes]]
) -> Store:
    """Walk the tree, and check that each data file is long enough. Raises Fault.

    `size_of` raises Damage for a file that is not there.
    """
    budget, values, name = _Budget(), dict[str, bytes | Range](), MANIFEST

    def need(ranges: Sequence[Range]) -> None:
        nonlocal name
        ends: dict[str, int] = {}
        for at in ranges:
            ends[at.name] = max(at.end, ends.get(at.name, 0))
        for name, end in sorted(ends.items()):
            # A data file may be longer: it also holds the nodes of earlier versions.
            if (size := size_of(name)) < end:
                short = f"is truncated: it has {size:,} bytes and needs at least {end:,}"
                raise Damage(short if size else "is empty")

    def load(ranges: Sequence[Range]) -> Sequence[bytes]:
        need(ranges)
        for at in ranges:
            if at.end - at.start > NODE_LIMIT:
                raise _large_node()
            budget.spend("bytes", at.end - at.start)
        return fetch(ranges)

    try:
        [manifest] = load([Range(MANIFEST, 0, size_of(MANIFEST))])
        level = _root(_unwrap(manifest, _MANIFEST_MAGIC, budget))
        while level:
            below = []
            for node, raw in zip(level, load([node.at for node in level]), strict=True):
                name = node.at.name
                below += _parse(_unwrap(raw, _NODE_MAGIC, budget), node, values)
            level = below
        need([value for value in values.values() if isinstance(value, Range)])
    except Damage as damage:
        raise Fault(name, damage) from None
    return Store(values, manifest)
