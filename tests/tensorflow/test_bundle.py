import json
import pickle
import random
import tracemalloc

import pytest
from google_crc32c import extend
from hypothesis import given
from hypothesis import strategies as st

from ckptctl.formats.tensorflow import bundle, table, tensors
from ckptctl.model import Depth, Save, Verdict
from ckptctl.storage import Missing
from ckptctl.storage.local import LocalStorage
from tests.support import FIXTURES, shared
from tests.tensorflow import bundles as make
from tests.tensorflow.bundles import Memory, data_problem, numeric, strings, variants
from tests.tensorflow.test_state import LFS

RUNS = FIXTURES / "tf-runs"
SHARED_SAVE = RUNS / "electra-4rank/checkpoints/ckpt-1000.index"
ITERATOR = RUNS / "electra-4rank/checkpoints/iter_ckpt_rank_00/iter_ckpt_rank_00-1000.index"
SLICED = RUNS / "multi-shard/ckpt-1000.index"
DATA = ".data-00000-of-00001"
CONTENT = {b"a": numeric(b"12345678"), b"b": strings(b"", b"x" * 200), b"c": variants(b"y", b"")}
ENTRIES, SHARD = make.layout(CONTENT)
HEADER = make.records({})


def on_disk(prefix, *ends):
    storage = LocalStorage()
    files = tuple(storage.stat(f"{prefix}{end}") for end in ends)
    return storage, Save(str(prefix), 0, None, None, files)


def test_every_fixture_is_whole():
    indexes = list(RUNS.rglob("*.index"))
    assert len(indexes) > 100
    for path in indexes:
        storage, save = on_disk(path.with_suffix(""), *Memory.load(path).files)
        verdict = bundle.check_index(storage, save)
        assert (verdict.depth, verdict.problem, len(verdict.fingerprint)) == (Depth.index, None, 16)
        assert data_problem(storage, save) is None


@pytest.mark.parametrize("path", [SHARED_SAVE, ITERATOR, SLICED], ids=lambda path: path.parent.name)
def test_every_one_bit_change_in_the_data_is_caught(path):
    memory = Memory.load(path)
    save, tried = memory.save, 0
    for part in tensors.data_parts(memory, save):
        end = f".{part.key.partition('@')[0]}"
        data = memory.files[end]
        for at in range(len(data)):
            for bit in range(8):
                memory.files[end] = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
                problem = tensors.check_part(memory, save, part, lambda size: None)
                assert problem.message.startswith(f"{path.stem}{end} is corrupt: "), (at, bit)
            tried += 1
    assert tried == save.bytes - path.stat().st_size


def test_a_torn_overwrite_shows_only_in_the_data():
    memory = Memory.load(SHARED_SAVE)
    memory.files[DATA] = SHARED_SAVE.with_name(f"ckpt-2000{DATA}").read_bytes()
    assert memory.verdict().problem is None
    assert memory.problem().depth is Depth.data


def test_the_tensor_is_named():
    memory = Memory.of(make.index(ENTRIES), SHARD.replace(b"xx", b"xz", 1))
    assert memory.problem().message == f"ckpt-5{DATA} is corrupt: tensor b fails its checksum"
    memory = Memory.load(SLICED)
    end = ".data-00001-of-00003"
    memory.files[end] = bytes(len(memory.files[end]))
    assert "a slice of tensor " in memory.problem().message
    assert memory.problem().message.isprintable()


def test_every_cut_of_an_index_is_caught():
    memory = Memory.load(SHARED_SAVE)
    data = memory.files[".index"]
    for length in range(len(data)):
        for rest in (data[:length], data[len(data) - length :]):
            memory.files[".index"] = rest
            assert memory.verdict().problem.message.startswith("ckpt-1000.index is "), length


def test_a_changed_index_is_caught_or_means_the_same():
    memory = Memory.load(SHARED_SAVE)
    data, whole, unread = memory.files[".index"], memory.verdict(), 0
    for at in range(len(data)):
        memory.files[".index"] = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        assert memory.verdict().problem or memory.verdict() == whole
        unread += memory.verdict() == whole
    assert unread <= 13 + 40  # the metaindex block, its handle and the footer's padding


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "is empty"),
        (SHARD[:-1], f"is truncated: it has {len(SHARD) - 1} of {len(SHARD)} bytes"),
        (LFS, "is a Git LFS pointer, not the file itself"),
    ],
)
def test_short_shards(data, fault):
    _, problem, fingerprint = Memory.of(make.index(ENTRIES), data).verdict()
    assert problem.message == f"ckpt-5{DATA} {fault}"
    assert (problem.depth, fingerprint) == (Depth.index, None)


def test_lfs_pointers_longer_than_the_real_file():
    entries, _ = make.layout({b"a": numeric(b"1234")})
    assert "Git LFS" in Memory.of(make.index(entries), LFS).verdict().problem.message
    assert Memory.of(LFS, LFS).verdict().problem.message.startswith("ckpt-5.index is a Git LFS")


def test_the_index_says_which_shards_count():
    memory = Memory.load(SLICED)
    memory.files[DATA] = b"left by an earlier save with one shard"
    assert memory.problem() is None
    del memory.files[".data-00001-of-00003"]
    assert memory.problem().message == "ckpt-1000.data-00001-of-00003 is missing"


def test_unusual_bundles_that_tensorflow_reads_are_whole():
    padded, padded_shard = make.layout(CONTENT, padding=61)
    big, big_shard = make.layout({b"s": strings(b"abc", order=">")})
    rows = make.records(ENTRIES)
    for memory in (
        Memory.of(make.index(ENTRIES), SHARD + b"more"),
        Memory.of(make.index(ENTRIES), SHARD, prefix="/run/"),
        Memory.of(make.index(ENTRIES, snappy=True), SHARD),
        Memory.of(make.index(ENTRIES | {b"twin": ENTRIES[b"a"]}), SHARD),
        Memory.of(make.index(padded), padded_shard),
        Memory.of(make.index(big, endianness=1), big_shard),
        Memory.of(
            make.index(make.layout({b"a": numeric(b""), b"b": numeric(b"1234")})[0]), b"1234"
        ),
        Memory.of(make.table([make.block([row]) for row in rows]), SHARD),
    ):
        assert memory.problem() is None
        assert memory.verdict().depth is Depth.index


def test_the_fingerprint_follows_content_alone():
    def fingerprint(entries, prefix="/run/a"):
        return Memory.of(make.index(entries), bytes(999), prefix=prefix).verdict().fingerprint

    same = fingerprint(ENTRIES)
    assert fingerprint(make.layout(CONTENT, padding=3)[0], "/other/b") == same
    for change in ({"dtype": 3}, {"shape": make.shape(1, 2)}, {"crc32c": 1}):
        assert fingerprint(ENTRIES | {b"a": ENTRIES[b"a"] | change}) != same
    assert fingerprint({key.upper(): entry for key, entry in ENTRIES.items()}) != same


def with_entry(key, **change):
    return make.index(ENTRIES | {key: ENTRIES[key] | change})


LIES = {
    "no header": make.table([make.block(make.records(ENTRIES)[1:])]),
    "header cannot be parsed": make.table([make.block([(b"", b"\xff")])]),
    "entry for tensor z": make.table([make.block([*HEADER, (b"z", b"\xff")])]),
    "entry for tensor a": with_entry(b"a", shard_id=1),
    "entry for tensor b": with_entry(b"b", size=-1),
    "of 4,611,686,018,427,387,904 bytes": with_entry(b"a", size=1 << 62),
    "shape of tensor b": with_entry(b"b", shape=make.shape(*[1 << 62] * 1000)),
    "shape of tensor c": with_entry(b"c", shape=b"\xff"),
    "tensor b overlaps": with_entry(b"b", offset=4),
    "blocks overlap": make.table([make.block(HEADER)], handles=[make.varint(0, 13)] * 2),
    "past its end": make.table([], handles=[make.varint(0, 1 << 60)]),
    "length in it": make.table([make.varint(0, 1 << 60, 0) + bytes(4)]),
    "unknown compression": make.table([make.block(HEADER)], kind=2),
    "not valid Snappy": make.table([make.varint(1 << 31) + b"\0a"], kind=1),
    "Snappy data": make.table([b"\x05\xff\xff"], kind=1),
}


@pytest.mark.parametrize("fault", LIES)
def test_claims_under_good_checksums_are_not_believed(fault):
    assert fault in Memory.of(LIES[fault], SHARD).problem().message


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(bundle, "LIMIT", 99), (table, "RECORD_LIMIT", 3), (table, "EXPANDED_LIMIT", 60)],
)
def test_too_large_to_check_is_not_corrupt(monkeypatch, module, limit, value):
    memory = Memory.of(make.index(ENTRIES), SHARD)
    assert bundle.unchecked(memory.save) is None
    monkeypatch.setattr(module, limit, value)
    assert memory.verdict() == Verdict(Depth.files)
    assert tensors.data_parts(memory, memory.save) == []
    assert bool(bundle.unchecked(memory.save)) == (module is bundle)


def test_files_that_change_after_the_listing(tmp_path):
    (tmp_path / "a.index").write_bytes(make.index(ENTRIES))
    (shard := tmp_path / f"a{DATA}").write_bytes(SHARD)
    storage, save = on_disk(tmp_path / "a", ".index", DATA)
    shard.write_bytes(SHARD[:20])
    assert data_problem(storage, save).message == f"a{DATA} is truncated inside tensor b"
    shard.unlink()
    with pytest.raises(Missing):
        data_problem(storage, save)
    (tmp_path / "a.index").write_bytes(b"")
    assert data_problem(storage, save).message == "a.index is empty"
    (tmp_path / "a.index").unlink()
    with pytest.raises(Missing):
        bundle.check_index(storage, save)


def test_one_shard_is_split_at_tensor_boundaries(monkeypatch):
    monkeypatch.setattr(tensors, "PART_BYTES", 100)
    sizes = [40, 40, 40, 400, 40]
    entries, shard = make.layout({b"%d" % n: numeric(bytes(size)) for n, size in enumerate(sizes)})
    memory = Memory.of(make.index(entries), shard)
    parts = tensors.data_parts(memory, memory.save)
    assert [part.bytes for part in parts] == [80, 40, 400, 40]
    assert len({part.key for part in parts}) == 4
    assert pickle.loads(pickle.dumps(parts)) == parts


def test_requests_to_an_object_store_are_few():
    entries, shard = make.layout({b"%03d" % n: numeric(bytes(500_000)) for n in range(40)})
    memory = Memory.of(make.index(entries), shard, remote=True)
    assert memory.verdict().problem is None
    assert len(memory.reads) == 1
    assert data_problem(memory, memory.save) is None
    assert memory.reads[2:] == [tensors.REMOTE_READ, len(shard) - tensors.REMOTE_READ]


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    size, crc = 128 << 20, 0
    for _ in range(128):
        crc = extend(crc, bytes(1 << 20))
    entry = {"dtype": 1, "size": size, "crc32c": table.mask(crc)}
    (tmp_path / "a.index").write_bytes(make.index({b"a": entry}))
    with open(tmp_path / f"a{DATA}", "wb") as sparse:
        sparse.truncate(size)
    tracemalloc.start()
    try:
        assert data_problem(*on_disk(tmp_path / "a", ".index", DATA)) is None
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


items = st.lists(st.sampled_from([0, 1, 127, 128, 300]).map(random.Random(0).randbytes), max_size=5)
kinds = st.sampled_from([strings, variants, lambda *parts: numeric(b"".join(parts))])


@given(st.lists(st.tuples(kinds, items), max_size=4), st.integers(1, 40), st.integers(0, 3))
def test_the_verdict_does_not_depend_on_where_reads_end(content, read_size, padding):
    made = {b"%d" % n: kind(*values) for n, (kind, values) in enumerate(content)}
    entries, shard = make.layout(made | {b"w": numeric(b"1234")}, padding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "LOCAL_READ", read_size)
        assert Memory.of(make.index(entries), shard).problem() is None


def test_public_bundles():
    directories = list(shared("public/bundles").iterdir())
    assert directories
    for directory in directories:
        expected = json.loads((directory / "expected.json").read_text())
        problem = Memory.load(directory / f"{expected['prefix']}.index").problem()
        assert (problem is None) == (expected["unreadable_tensors"] == 0), directory.name
        assert problem is None or "Git LFS" in problem.message
