"""The zip and safetensors readers, on good files, odd ones and noise."""

import json
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptctl.containers import safetensors, zips
from ckptctl.containers.reading import Damage, Reader
from ckptctl.formats.stepdirs import checks
from ckptctl.model import Depth, File
from ckptctl.storage import LocalStorage
from tests.formats import helpers as h

OPTIMIZER = (h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt").read_bytes()


class Bytes(LocalStorage):
    """Real files, except that one has other content. Counts what is read."""

    def __init__(self, data=b"", path="file"):
        super().__init__()
        self.data, self.path, self.bytes_read = data, path, 0

    def read(self, path, start=0, end=None):
        data = self.data[start:end] if path == self.path else super().read(path, start, end)
        self.bytes_read += len(data)
        return data


def unpack(data):
    reader = Reader(Bytes(data), "file", len(data))
    members = checks.directory(reader, checks.Span(0, len(data)))
    members = members if zips.has_checksums(members) else []
    return {m.name.decode(): b"".join(zips.content(reader, m)) for m in members}


def test_the_reader_agrees_with_zipfile():
    with zipfile.ZipFile(h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt") as known:
        assert unpack(OPTIMIZER) == {name: known.read(name) for name in known.namelist()}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("wide", [False, True])
def test_large_members_and_64_bit_fields(method, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    members = {"a/big": b"ab" * (9 << 20), "a/empty": b"", "a/small": b"x" * 50}
    assert unpack(h.archive(members, method)) == members


def test_no_cut_passes_even_at_the_end_of_an_inner_archive():
    data = h.archive({"a/inner": h.archive({"b/x": b"1"}), "a/y": b"2"})
    for length in range(len(data)):
        with pytest.raises(Damage):
            unpack(data[:length])


def test_files_without_checksums_are_not_called_broken():
    assert unpack(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46 from before zips") == {}
    crc = zipfile.crc32(b"data").to_bytes(4, "little")
    assert unpack(h.archive({"a/x": b"data"}).replace(crc, bytes(4))) == {}


@pytest.mark.parametrize(
    "header",
    [
        b"[]",
        b"[" * 100_000,
        {"w": 1},
        {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 10**30]}},
        {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 5]}},
        {"w": {"dtype": "U8", "shape": [3], "data_offsets": [1, 4]}},
    ],
    ids=["list", "deep", "entry", "huge", "cut", "gap"],
)
def test_bad_safetensors_headers(header):
    raw = header if isinstance(header, bytes) else json.dumps(header).encode()
    data = len(raw).to_bytes(8, "little") + raw + b"data"
    with pytest.raises(Damage):
        safetensors.check(Bytes(data), File("file", len(data), 0, ""))


@pytest.mark.parametrize("name", ["dcp-2rank", "hf-sharded", "verl-ppo"])
@settings(max_examples=150)
@given(data=st.data())
def test_noise_gives_a_verdict_and_never_an_exception(name, data):
    run = h.scan(h.RUNS / name, Depth.files, resume_only=True)
    format, [save] = h.FORMATS[run.format], run.checkpoints[-1].saves
    file = data.draw(st.sampled_from(save.files))
    content = bytearray(Path(file.path).read_bytes())
    at = data.draw(st.integers(-min(file.size, 400), min(file.size - 1, 1500))) % file.size
    noise = data.draw(st.binary(min_size=1, max_size=8) | st.just(b"\xff" * 8))[: file.size - at]
    content[at : at + len(noise)] = noise
    storage = Bytes(bytes(content), file.path)
    found = [format.check_part(storage, save, p, int) for p in format.data_parts(storage, save)]
    assert all(p.message.startswith(f"{Path(save.path).name}/") for p in found if p)


def test_index_reads_little_and_data_reads_all_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "PART_BYTES", 3 << 20)
    path = h.copy("verl-ppo", tmp_path)
    big = path / "global_step_50/actor/model_world_size_2_rank_1.pt"
    h.rewrite(big, h.archive({f"a/{n}": b"w" * (1 << 20) for n in range(10)}))
    format, [save] = h.FORMATS["verl"], h.at(h.scan(path), 50).saves
    storage = Bytes()
    parts = format.data_parts(storage, save)
    assert storage.bytes_read < 100_000
    assert max(part.bytes for part in parts) <= 3 << 20
    assert len({part.key for part in parts}) == len(parts)
    told = []
    assert not any(format.check_part(storage, save, part, told.append) for part in parts)
    assert sum(told) == sum(file.stat().st_size for file in h.needed(path / "global_step_50"))
    h.flip(big, 7 << 20)
    assert h.at(h.scan(path, Depth.data), 50).saves[0].problem.ranks == (1,)
