"""The walk of a pickle gives what loading would, and survives what loading would not."""

import argparse
import collections
import json
import pickle
import pickletools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptctl.containers import opcodes, pickles, torch_files, zips
from ckptctl.containers.pickles import Call, Name
from ckptctl.containers.reading import Damage, TooLarge
from ckptctl.storage import LocalStorage
from tests.formats import helpers as h
from tests.support import need

protocols = pytest.mark.parametrize("protocol", range(6))
simple = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
plain = st.recursive(
    simple,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(simple, inner),
    max_leaves=10,
)


def read(path):
    storage = LocalStorage()
    return torch_files.read(storage, storage.stat(str(path)))


@given(plain, st.integers(0, 5))
def test_plain_values_come_out_as_they_went_in(value, protocol):
    assert pickles.walk(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(2, 6))
def test_objects_are_described_and_not_built(protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    value = collections.OrderedDict(args=argparse.Namespace(lr=0.1), trap=Trap(), kind=Call)
    found = pickles.walk(pickle.dumps(value, protocol))
    assert (found["args"].name, found["args"].state) == ("argparse.Namespace", {"lr": 0.1})
    assert found["trap"].args == (str(tmp_path / "ran"), "w")
    assert found["kind"] == Name("ckptctl.containers.pickles.Call")
    assert not (tmp_path / "ran").exists()


@protocols
def test_every_cut_is_damage(protocol):
    raw = pickle.dumps({"epoch": 3, "list": [1.5, None, ("a", b"b")], "set": {1}}, protocol)
    for size in range(len(raw)):
        with pytest.raises(Damage):
            pickles.walk(raw[:size])


def test_values_that_hold_themselves_or_nest_without_end():
    loop = []
    loop.append(loop)
    assert list(pickles.tensors(pickles.walk(pickle.dumps(loop)))) == []
    doubling = b"\x80\x02}N" + b"2\x86" * 200 + b"Ns."  # a key with 2 ** 200 leaves
    deep = b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns."
    for raw in doubling, deep:
        value = pickles.walk(raw)
        assert len(value) == 1 and list(pickles.tensors([*value])) == []


def test_limits(monkeypatch, tmp_path):
    raw = pickle.dumps(list(range(1000)), 2)
    (tmp_path / "zip").write_bytes(h.archive({"a/data.pkl": raw}))
    (tmp_path / "old").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) * 3 + raw * 2)
    monkeypatch.setattr(torch_files, "PICKLE_LIMIT", 1000)
    monkeypatch.setattr(torch_files, "_FIRST_READ", 100)
    for name in "zip", "old":
        with pytest.raises(TooLarge, match="limit of 1"):
            read(tmp_path / name)
    monkeypatch.setattr(pickles, "OPCODE_LIMIT", 500)
    with pytest.raises(TooLarge, match="500 opcodes"):
        pickles.walk(raw)


WRITE = """
import json, sys, numpy, torch
net = torch.nn.Linear(300, 400)
scores = [torch.tensor(0.25, dtype=d) for d in (torch.half, torch.bfloat16, torch.double)]
scores += [torch.arange(9.0)[4], torch.tensor([7]), numpy.float32(1.5), numpy.int64(3), 2]
state = {"net": net, "weights": net.state_dict(), "scores": scores, "log": list(range(90_000))}
for protocol in 2, 4:
    for name, zipped in ("zip", True), ("old", False):
        path = f"{sys.argv[1]}/{name}{protocol}"
        torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
torch.serialization.set_crc32_options(False)
torch.save(state, f"{sys.argv[1]}/no-crc")
print(json.dumps([float(score) for score in scores]))
"""


def test_what_torch_saves_in_each_of_its_formats(tmp_path):
    need("torch", "numpy")
    scores = json.loads(subprocess.check_output([sys.executable, "-c", WRITE, tmp_path]))
    for name in "zip2", "zip4", "old2", "old4", "no-crc":
        file = read(tmp_path / name)
        assert [file.scalar(score) for score in file.value["scores"]] == scores
        for part in "net", "weights":
            found = [(t.dtype, t.shape) for t in pickles.tensors(file.value[part])]
            assert found == [("float32", (400, 300)), ("float32", (400,))]
        assert file.scalar(file.value["weights"]["bias"]) is None
        h.rewrite(tmp_path / name, (tmp_path / name).read_bytes()[:-1])
        with pytest.raises(Damage, match="truncated"):
            read(tmp_path / name)


def test_a_tuple_that_holds_itself_in_the_oldest_protocol():
    loop = ([],)
    loop[0].append(loop)
    found = pickles.walk(pickle.dumps(loop, 0))
    assert found[0][0] is found


def test_what_is_written_once_does_not_cost_its_size_at_each_use():
    long = b"X" + (9999).to_bytes(4, "little") + b"a" * 9999
    assert len(pickles.walk(b"\x80\x04" + long + b"2\x93.").path) < 300
    for key in "a" * 9999, 1 << 70, (1 << 70,):
        [found] = pickles.walk(pickle.dumps({key: None}))
        assert found.args == (key,)


@pytest.mark.parametrize("opcode", [b"}", b"\x97", b"ca\nb\n", b"N)R"])
def test_objects_have_a_limit_of_their_own(opcode, monkeypatch):
    monkeypatch.setattr(pickles, "OBJECT_LIMIT", 10)
    with pytest.raises(TooLarge, match="10 objects"):
        pickles.walk(opcode * 11 + b".")


def test_a_zip_directory_past_the_limit_is_no_damage(monkeypatch, tmp_path):
    (tmp_path / "zip").write_bytes(h.archive({"a/data.pkl": b"N."}))
    monkeypatch.setattr(zips, "_DIRECTORY_LIMIT", 10)
    with pytest.raises(TooLarge):
        read(tmp_path / "zip")


@given(plain, st.integers(0, 5))
def test_opcodes_are_decoded_as_the_standard_library_does(value, protocol):
    raw = pickle.dumps(value, protocol)
    *expected, _ = ((opcode.name, argument) for opcode, argument, _ in pickletools.genops(raw))
    assert [*opcodes.decode(raw)] == [*expected, ("STOP", len(raw))]
