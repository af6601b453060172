"""An index that is compared with another gets the verdict and the fingerprint of a full parse."""

import os
import random

import pytest

from ckptctl.formats.tensorflow import bundle, table
from tests.support import FIXTURES
from tests.tensorflow import bundles as b
from tests.tensorflow.bundles import Memory

REAL = [
    FIXTURES / "tf-runs" / name
    for name in (
        "electra-4rank/checkpoints/iter_ckpt_rank_00/iter_ckpt_rank_00-500.index",
        "preserved/ckpt-12000.index",
    )
] + [min((FIXTURES / "tf-runs" / name).rglob("*.index")) for name in ("multi-shard", "v1-saver")]


def odd_entries():
    """Several blocks, and entries whose last bytes are no checksum or only look like one."""
    entries, data = b.layout({b"100%d" + bytes([n]): b.numeric(bytes([n] * 8)) for n in range(6)})
    first, second, third, *_ = entries.values()
    first["crc32c"], second["slices"] = 0, [b"\x35abcd"]
    third.update(crc32c=0, offset=0, size=0, shape=b"\x35abcd")
    rows = b.records(entries)
    return Memory.of(b.table([b.block(rows[:3]), b.block(rows[3:])]), data)


def mutated(rng, data):
    """Mostly in checksums, and mostly with blocks that pass their own."""
    blocks, values = table.layout(data)
    new = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        near_end = rng.choice(values).stop - rng.choice([1, 2, 3, 4, 4, 5, 6])
        new[rng.choice([near_end] * 3 + [rng.randrange(len(data))])] ^= 1 << rng.randrange(8)
    for block in blocks if rng.random() < 0.8 else ():
        content = bytes(new[block.start : block.stop])
        new[block.start : block.stop + 5] = b.sealed(content, new[block.stop])
    return bytes(new)


@pytest.mark.parametrize("save", [*map(Memory.load, REAL), odd_entries()])
def test_mutated_indexes(save, monkeypatch):
    rng, whole, known = random.Random(0), save.files[".index"], {}
    monkeypatch.setattr(bundle, "_known", known)
    assert save.verdict() == save.verdict() == save.verdict()
    ready, compared = dict(known), set()
    ((_, stencil, _),) = ready.values()
    for _ in range(300 * int(os.environ.get("EXAMPLES", 1))):
        other = Memory({**save.files, ".index": (data := mutated(rng, whole))}, save.prefix)
        known.clear()
        parsed = other.verdict()
        known.update(ready)
        assert other.verdict() == parsed
        if stencil.checksums(data) is not None:
            compared.add(parsed.fingerprint)
    assert len(compared - {None}) > 10


def test_a_series_is_parsed_twice_and_its_shards_still_count(monkeypatch):
    monkeypatch.setattr(bundle, "_known", {})
    saves = []
    for n in range(1, 6):
        entries, data = b.layout({b"w": b.numeric(bytes([n] * 8))})
        saves.append(Memory.of(b.index(entries), data[: 8 if n < 5 else 7]))
    first = [save.verdict() for save in saves[:2]]
    monkeypatch.setattr(bundle, "_parse", None)
    *whole, short = first + [save.verdict() for save in saves[2:]]
    assert len({verdict.fingerprint for verdict in whole}) == 4
    assert "truncated" in short.problem.message


def test_compressed_blocks_are_always_parsed(monkeypatch):
    monkeypatch.setattr(bundle, "_known", known := {})
    entries, data = b.layout({b"w": b.numeric(bytes(8))})
    save = Memory.of(b.index(entries, snappy=True), data)
    assert save.verdict() == save.verdict() == save.verdict()
    assert [own.stencil for own in known.values()] == [None]
