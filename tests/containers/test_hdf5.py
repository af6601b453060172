"""HDF5 and `.keras` files against their headers."""

import struct
import subprocess
import sys
import zipfile

import pytest

from ckptctl.containers import hdf5, keras_zip
from ckptctl.containers.reading import Damage, TooLarge
from tests.formats import helpers as h
from tests.support import need, shared


def superblock(version=0, flags=0, size=300, base=0):
    if version < 2:
        fixed = struct.pack("<B4xBBx4xI", version, 8, 8, flags) + bytes(4 * version)
    else:
        fixed = struct.pack("<BBBB", version, 8, 8, flags)
    return (hdf5.SIGNATURE + fixed + struct.pack("<QqQ", base, -1, base + size)).ljust(size, b"\1")


def keras(weights, method=zipfile.ZIP_STORED, config="config.json"):
    return h.archive({config: b"{}", **({"model.weights.h5": weights} if weights else {})}, method)


@pytest.fixture
def check(tmp_path):
    def check(raw, reader=hdf5):
        (tmp_path / "file").write_bytes(raw)
        reader.check(h.STORAGE, h.STORAGE.stat(str(tmp_path / "file")))

    return check


@pytest.mark.parametrize("version", range(4))
@pytest.mark.parametrize(("block", "base"), [(0, 0), (512, 512), (2048, 0)])
def test_each_superblock_whole_open_and_cut(version, block, base, check):
    raw = bytes(block) + superblock(version, base=base)
    check(raw)
    check(raw + b"more")
    with pytest.raises(Damage, match="has not closed it"):
        check(bytes(block) + superblock(version, flags=1, base=base))
    for size in range(block, len(raw), 13):
        with pytest.raises(Damage, match=r"truncated|empty"):
            check(raw[:size])


def test_what_is_no_damage(check):
    check(superblock(flags=3))  # as HDF5 1.6 left every file
    with pytest.raises(TooLarge, match="version 4"):
        check(superblock(version=4))


def test_a_superblock_that_was_zeroed_or_ends_inside_itself(check):
    for raw in hdf5.SIGNATURE + bytes(99), superblock(size=0) + bytes(99):
        with pytest.raises(Damage, match="does not parse"):
            check(raw)


def test_a_keras_file_needs_whole_weights(check):
    for raw in keras(superblock()), keras(superblock(), zipfile.ZIP_DEFLATED), superblock():
        check(raw, keras_zip)
    for raw, why in [
        (keras(None), "holds no model.weights.h5"),
        (keras(superblock(), config="other.json"), "holds no config.json"),
        (keras(superblock()[:-1]), "model.weights.h5 that is truncated"),
        (keras(superblock())[:-1], "is truncated"),
        (b"", "is empty"),
    ]:
        with pytest.raises(Damage, match=why):
            check(raw, keras_zip)


@pytest.mark.parametrize("suffix", ["h5", "weights.h5", "keras"])
def test_what_a_killed_keras_left(suffix, check):
    run, reader = shared("samples/runs/keras-killed"), keras_zip if suffix == "keras" else hdf5
    check((run / f"{suffix}/model-01.{suffix}").read_bytes(), reader)
    with pytest.raises(Damage):
        check((run / f"{suffix}/model-02.{suffix}").read_bytes(), reader)


WRITE = """
import shutil, sys, h5py
for version in "earliest", "v108", "latest":
    for block in 0, 1024:
        path = f"{sys.argv[1]}/{version}-{block}.h5"
        with h5py.File(path, "w", libver=(version, "latest"), userblock_size=block) as file:
            file["weights"] = [0.5] * 999
            file.flush()
            shutil.copy(path, f"{path}.open")
"""


def test_what_the_library_writes(tmp_path, check):
    need("h5py")
    subprocess.run([sys.executable, "-c", WRITE, tmp_path], check=True)
    paths = [*tmp_path.glob("*.h5")]
    assert len(paths) == 6
    for path in paths:
        check(path.read_bytes())
        for raw in path.read_bytes()[:-1], path.with_suffix(".h5.open").read_bytes():
            with pytest.raises(Damage):
                check(raw)
