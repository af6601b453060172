"""OCDBT, Zarr, zstd and MessagePack bytes: whole, cut, lying and past each limit."""

import gzip
import json
import random
import struct

import google_crc32c
import pytest

from ckptctl.containers import msgpack_files, ocdbt, zarr, zstd_frames
from ckptctl.containers.reading import Damage, TooLarge
from tests.orbax import helpers as make
from tests.orbax.helpers import DATA, NODE, RUNS, files_of, read_store, varints, wrap

LEAF = wrap(NODE, make.leaf())
NOISE = random.Random(0).randbytes(300_000)


def fault(files):
    with pytest.raises(ocdbt.Fault) as caught:
        read_store(files)
    return caught.value


def slices(data):
    return lambda start, end: data[start:end]


def test_a_real_store_has_a_header_and_a_chunk_from_each_device():
    values = read_store(files_of(RUNS / "separate/30/params"))
    assert sorted(values) == ["w/.zarray", "w/0.0", "w/1.0"]
    assert [*zarr.parse(values["w/.zarray"]).chunks()] == ["0.0", "1.0"]


def test_every_changed_byte_and_every_cut_of_an_index_is_found():
    files = files_of(RUNS / "separate/30/params")
    for name in ("manifest.ocdbt", *(name for name in files if name.startswith("d/"))):
        raw = files[name]
        for at in range(len(raw)):
            changed = raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]
            for bad in map(fault, (files | {name: changed}, files | {name: raw[:at]})):
                assert bad.name == name
                assert not isinstance(bad.damage, TooLarge)


def test_a_data_file_may_be_longer_than_its_values_and_no_shorter():
    files = files_of(RUNS / "separate/30/params")
    ranges = [value for value in read_store(files).values() if isinstance(value, ocdbt.Range)]
    name, _, end = max(ranges, key=lambda at: at.end)
    read_store(files | {name: files[name][:end]})
    assert "truncated" in str(fault(files | {name: files[name][: end - 1]}).damage)


def test_a_tree_is_followed_down_and_an_empty_store_has_no_keys():
    root = wrap(NODE, make.branch(1, 0, len(LEAF)))
    assert read_store(make.store(LEAF, root, height=1)) == {"k": b"v"}
    assert read_store({"manifest.ocdbt": make.manifest(2**64 - 1, 2**64 - 1)}) == {}


LOOP = len(wrap(NODE, make.branch(1, 0, 0)))
LIES = {
    "its own child": make.store(wrap(NODE, make.branch(1, 0, LOOP)), height=1),
    "a count": make.store(wrap(NODE, varints(0, 0, 2**60))),
    "a value's length": make.store(wrap(NODE, varints(0, 0, 1, 1, 107, 2**40, 0))),
    "an endless number": make.store(wrap(NODE, b"\0" + b"\xff" * 50 + b"\0")),
    "no such file": make.store(wrap(NODE, varints(0, 0, 1, 1, 107, 5, 1, 3, 0))),
    "a shared beginning": make.store(wrap(NODE, varints(0, 0, 2, 9, 1, 1, 97, 98, 0, 0, 0, 0))),
    "not zstd": make.store(wrap(NODE, b"plain text", compression=1)),
    "a length": {"manifest.ocdbt": make.manifest(0, 2**62), DATA: LEAF},
}


@pytest.mark.parametrize("name", LIES)
def test_a_lie_under_a_good_checksum_is_damage(name):
    assert type(fault(LIES[name]).damage) is Damage


def test_what_is_past_a_limit_or_too_new_is_no_damage(monkeypatch):
    monkeypatch.setattr(ocdbt, "NODE_LIMIT", 10_000)
    monkeypatch.setattr(ocdbt, "TREE_LIMIT", 20_000)
    monkeypatch.setattr(ocdbt, "MOST_NODES", 100)
    monkeypatch.setattr(ocdbt, "MOST_KEYS", 200)
    many = make.branch(1, 0, len(LEAF), children=101)
    keys = varints(0, 0, 201, *[0] * 803)
    # Each key repeats the one before, so a few bytes of node are many of keys.
    long = varints(0, 0, 100, *[500] * 99, 500, *[0] * 99) + b"k" * 500 + bytes(200)
    bomb = make.zstd(make.leaf(value=bytes(1_000_000)))
    stores = {
        "nodes": make.store(LEAF, wrap(NODE, many), height=1),
        "keys": make.store(wrap(NODE, keys)),
        "bytes": make.store(wrap(NODE, long)),
        "node of more": make.store(wrap(NODE, bomb, compression=1)),
        "10.0 kB": make.store(wrap(NODE, make.leaf(value=bytes(10_000)))),
        "levels": make.store(LEAF, height=32),
        "newer": make.store(wrap(NODE, make.leaf(), version=1)),
        "numbered": {"manifest.ocdbt": make.manifest(0, 0, kind=1)},
    }
    for word, files in stores.items():
        damage = fault(files).damage
        assert isinstance(damage, TooLarge)
        assert word in str(damage)


def header(**changes):
    usual = {"zarr_format": 2, "shape": [5, 4], "chunks": [2, 4], "dtype": "<f4"}
    return json.dumps(usual | {"compressor": None} | changes).encode()


def test_an_array_names_its_chunks():
    def chunks(**changes):
        return [*zarr.parse(header(**changes)).chunks()]

    assert chunks() == ["0.0", "1.0", "2.0"]
    assert chunks(dimension_separator="/")[1] == "1/0"
    assert chunks(shape=[], chunks=[]) == ["0"]
    assert chunks(shape=[0, 2**62], chunks=[1, 1]) == []
    with pytest.raises(TooLarge):
        chunks(shape=[2**40, 2**40])
    for bad in ({"chunks": [0, 4]}, {"shape": [5]}, {"shape": 5}, {"compressor": 1}):
        with pytest.raises(Damage, match="does not describe"):
            chunks(**bad)


def shard(piece, length=None):
    index = struct.pack("<QQ", 0, length or len(piece))
    return piece + index + struct.pack("<I", google_crc32c.value(index))


CHUNKS = {
    "zstd": (make.zstd(NOISE + bytes(300_000)), zarr.Codec("zstd", 600_000)),
    "gzip": (gzip.compress(NOISE), zarr.Codec("gzip", 300_000)),
    "raw": (NOISE, zarr.Codec(None, 300_000)),
    "shard": (shard(make.zstd(NOISE)), zarr.Codec("zstd", 300_000, 1)),
}


@pytest.mark.parametrize("name", CHUNKS)
def test_a_cut_chunk_or_one_of_another_size_is_found(name):
    data, codec = CHUNKS[name]
    for check in (zarr.check_length, zarr.check_content):
        check(slices(data), 0, len(data), codec)
        for end in (0, 3, 9, len(data) // 2, len(data) - 1):
            with pytest.raises(Damage, match="truncated"):
                check(slices(data), 0, end, codec)
    for size in (codec.size - 1, codec.size + 1):
        with pytest.raises(Damage, match="corrupt"):
            zarr.check_content(slices(data), 0, len(data), codec._replace(size=size))


def test_a_shard_may_not_point_outside_itself():
    data = shard(b"abcd", length=2**50)
    with pytest.raises(Damage, match="does not have"):
        zarr.check_length(slices(data), 0, len(data), zarr.Codec(None, 4, 1))


def test_a_hole_of_zeros_ends_the_walk_at_once():
    data, reads = make.zstd(NOISE)[:200_000] + bytes(5_000_000), []

    def read(start, end):
        reads.append(start)
        return data[start:end]

    with pytest.raises(Damage, match="corrupt"):
        zstd_frames.most_decoded(read, 0, len(data))
    assert len(reads) < 10


def test_a_very_large_chunk_is_not_decoded(monkeypatch):
    monkeypatch.setattr(zarr, "DECODE_LIMIT", 1000)
    monkeypatch.delattr(zstd_frames, "decode")
    data, codec = CHUNKS["zstd"]
    zarr.check_content(slices(data), 0, len(data), codec)
    with pytest.raises(Damage, match="truncated"):
        zarr.check_content(slices(data), 0, len(data) - 1, codec)


def test_every_cut_of_a_messagepack_file_is_found(monkeypatch):
    real = (RUNS / "old-flax/checkpoint_30/checkpoint").read_bytes()
    kinds = b"\xdc\0\x07\xc0\xcb12345678\xd1ab\xd6tabcd\xc7\x01tx\xda\0\x01s\xde\0\x01\xff\x90"
    for data in (real, kinds):
        msgpack_files.check(slices(data), len(data))
        for end in range(len(data)):
            with pytest.raises(Damage, match="truncated"):
                msgpack_files.check(slices(data), end)
    with pytest.raises(Damage, match="follow"):
        msgpack_files.check(slices(bytes(9)), 9)
    monkeypatch.setattr(msgpack_files, "MOST_VALUES", 5)
    with pytest.raises(TooLarge):
        msgpack_files.check(slices(kinds), len(kinds))
