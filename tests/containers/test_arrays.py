"""The values read by range are those that the library saved."""

import math
import shutil
import struct
import zipfile

import pytest

from ckptctl.containers.arrays import CannotSample, wholes
from ckptctl.formats import weight_files
from tests.containers import saves
from tests.formats.helpers import STORAGE, archive
from tests.support import FIXTURES, need

FILES = FIXTURES / "tensor-files"
FLOATS = dict.fromkeys(("float64", "float32", "float16", "bfloat16"), (12, 10))
VIEWS = {"rows": (3, 30), "spaced": (10, 15), "transposed": (30, 30), "channels_last": (2, 3, 4, 5)}
VIEWS |= dict.fromkeys(("block", "tied.in", "tied.out", "listed.0"), (12, 10))
MODULE = {"0.weight": (12, 10), "0.bias": (12,), "1.weight": (3, 12)}
SPREAD = dict.fromkeys(("rows", "columns", "blocks", "hybrid", "twice"), (12, 10))
SPREAD["uneven"] = (5, 7)
IN_DCP = SPREAD | dict.fromkeys(("old", "transposed"), (12, 10))


def read(directory, pattern="**/*"):
    files = [STORAGE.stat(str(path)) for path in directory.glob(pattern) if path.is_file()]
    return wholes(weight_files.arrays(STORAGE, files))


@pytest.mark.parametrize(
    ("pattern", "shapes"),
    [
        ("dtypes.safetensors", FLOATS),
        ("dtypes.pt", FLOATS),
        ("views.pt", VIEWS),
        ("old.pt", VIEWS | FLOATS),
        ("module.pt", MODULE),
        ("script.pt", MODULE),
        ("dtensor/*", SPREAD),
        ("sharded-tensor/*", {"old": (12, 10)}),
        ("dcp/*", {f"model.{name}": shape for name, shape in IN_DCP.items()}),
        ("bundles/dtypes.*", FLOATS),
        ("bundles/split.*", {"large": (150, 10), "cube": (3, 4, 90)}),
        ("bundles/partitioned.*", {"dense/kernel": (12, 200)}),
    ],
)
def test_values_are_the_same_however_they_are_stored(pattern, shapes):
    found = read(FILES, pattern)
    assert {name: whole.shape for name, whole in found.items()} == shapes
    for name, whole in found.items():
        expected = [n % 251 for n in range(whole.size)]
        assert whole.read(0, whole.size + 9) == expected, name
        assert whole.read(7, 23) == expected[7:30], name
        assert name not in FLOATS or whole.dtype == name


def test_a_tensor_that_lacks_a_block_is_not_whole():
    assert [*read(FILES, "dtensor/*_[01].pt")] == ["hybrid"]


def test_big_endian_values(tmp_path):
    raw = struct.pack(">2f", 1.5, -2)
    pickle = saves.pickled({"w": saves.tensor(0, (2,))})
    zipped = archive({"a/data.pkl": pickle, "a/byteorder": b"big", "a/data/0": raw})
    half = {"half": saves.Values((2,), raw[:2] + raw[4:6])}
    saves.write(tmp_path, {"a.pt": zipped} | saves.bundle(half, dtype=14, endianness=1))
    found = read(tmp_path, "*.*")
    assert found["w"].read(0, 2) == found["half"].read(0, 2) == [1.5, -2]


def test_two_networks_with_the_same_names_stay_apart(tmp_path):
    for name in ("D.pt", "G.pt"):
        shutil.copy(FILES / "module.pt", tmp_path / name)
    assert [*read(tmp_path)] == [*MODULE, *(f"G.pt:{name}" for name in MODULE)]


def test_a_model_directory_gives_one_copy_of_its_weights(tmp_path):
    def of_model(directory):
        return weight_files.of_model(STORAGE, STORAGE.list(str(directory)))

    shutil.copy(FILES / "views.pt", tmp_path / "training_args.bin")
    with pytest.raises(CannotSample, match="holds no weights"):
        of_model(tmp_path)
    shutil.copy(FILES / "module.pt", tmp_path / "pytorch_model.bin")
    assert [array.name for array in of_model(tmp_path)] == [*MODULE]
    for n, name in enumerate("ab", 1):
        [raw] = saves.safetensors({name: saves.filled(2)}).values()
        saves.write(tmp_path, {f"model-0000{n}-of-00002.safetensors": raw})
    shutil.copy(FILES / "dtypes.safetensors", tmp_path / "model.fp16.safetensors")
    assert [array.name for array in of_model(tmp_path)] == ["a", "b"]
    assert of_model(min(FIXTURES.glob("files-runs/saved-models/*/saved_model.pb")).parent)


def torch_file(tensor, **options):
    return {"a.pt": saves.torch_zip({"w": tensor}, [bytes(16)], **options)}


def edited(files, old, new):
    assert any(old in raw for raw in files.values())
    return {name: raw.replace(old, new) for name, raw in files.items()}


W = {"w": saves.filled(2, 2)}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"a.pt": (FILES / "fp8.pt").read_bytes()}, "holds no weights in fp16"),
        ({"a.msgpack": b"\x81\xa1w\x01"}, "does not read the values in a.msgpack"),
        (torch_file(saves.tensor(0, (2, 2)), method=zipfile.ZIP_DEFLATED), "compressed zip"),
        (torch_file(saves.tensor(0, (2, 2), offset=1)), "outside its storage"),
        (torch_file(saves.tensor(0, (2, 2), strides=(-1, 1))), "no valid shape"),
        (torch_file(saves.tensor(0, (1 << 30, 1), strides=(0, 0))), "holds no weights"),
        (torch_file(saves.tensor(1, (2, 2))), "cannot be placed"),
        ({"a.safetensors": b"\xff" * 64}, "header does not fit"),
        (edited(saves.safetensors(W), b"[2,2]", b"[2,9]"), "shape does not fit"),
        (edited(saves.safetensors(W), b"[0,16]", b"[4,20]"), "lies outside"),
        (saves.bundle({"w": saves.Values((9, 9), bytes(16))}), "shape of tensor w"),
        (saves.bundle(W, num_shards=2), "outside the data files"),
        (saves.dcp(W, transform_descriptors=["zstd/1"]), "compressed or encrypted"),
        (saves.dcp(W, relative_path="../a.distcp"), "shard that is missing"),
        (saves.dcp(W, offset=1 << 30), "bytes that it does not have"),
        (saves.dcp({"w": saves.Values((1 << 20, 9), bytes(16))}), "outside its storage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_has_a_reason(files, reason, tmp_path):
    with pytest.raises(CannotSample, match=reason):
        read(saves.write(tmp_path, files))["w"].read(0, 4)


def test_torch_loads_the_same_values():
    need("torch")
    import torch

    def flat(node, name=""):
        if isinstance(node, dict | list | tuple):
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                yield from flat(value, f"{name}.{key}")
        elif torch.is_tensor(node) and node.is_floating_point():
            yield name[1:], node.flatten().tolist()

    patterns = "lightning-runs/top-k/*.ckpt", "files-runs/torch-*/*.pt*"
    paths = [path for pattern in patterns for path in FIXTURES.glob(pattern)]
    assert len(paths) > 10
    for path in paths:
        ours = {n: whole.read(0, whole.size) for n, whole in read(path.parent, path.name).items()}
        assert ours == dict(flat(torch.load(path))), path


def test_h5py_loads_the_same_values(tmp_path):
    need("h5py")
    import h5py

    with h5py.File(tmp_path / "wide.h5", "w") as file:
        for n in range(60):
            file.create_dataset(f"g/{n}", (30, 40), f"f{2 << n % 3}", [n + 0.5] * 1200)
    zipped = min(FIXTURES.glob("files-runs/keras-zip/*.keras"))
    inner = zipfile.ZipFile(zipped).extract("model.weights.h5", tmp_path)
    plain = [tmp_path / "wide.h5", *FIXTURES.glob("files-runs/keras-[lw]*/*.h5")]
    for path, theirs in [(zipped, inner), *((path, path) for path in plain)]:
        with h5py.File(theirs) as file:
            file.visit((names := []).append)
            sets = [file[name] for name in names if isinstance(file[name], h5py.Dataset)]
            floats = [one for one in sets if one.dtype.kind == "f" and math.prod(one.shape)]
            expected = {one.name[1:].removesuffix(":0"): [*one[()].flat] for one in floats}
        ours = {n: whole.read(0, whole.size) for n, whole in read(path.parent, path.name).items()}
        assert ours == expected, path
