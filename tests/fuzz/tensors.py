"""Fuzz the readers of tensors' values: python -m tests.fuzz.tensors TARGET [options]

TARGET is `file`, `pickle`, `dcp` or `bundle`, and the options are libFuzzer's.
"""

import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptctl.containers", "ckptctl.formats", "ckptctl.scan"]):
    from ckptctl.containers import (  # noqa: F401  imported here to be instrumented
        dcp_arrays,
        keras_arrays,
        safetensors_arrays,
        torch_arrays,
    )
    from ckptctl.containers.arrays import CannotSample, wholes
    from ckptctl.formats import weight_files
    from ckptctl.formats.tensorflow import arrays, table  # noqa: F401
    from ckptctl.scan import sampling

from ckptctl.model import Checkpoint, File, Save
from ckptctl.storage import LocalStorage
from tests.containers import saves
from tests.formats.helpers import archive
from tests.support import FIXTURES
from tests.tensorflow import bundles

FILES = FIXTURES / "tensor-files"
NAN = b"\xff" * 4096
SHARDS = {f"/{path.name}": path.read_bytes() for path in FILES.glob("dcp/*.distcp")}
SMALL = saves.dcp({"a.weight": saves.nan(2, 3), "b": saves.filled(4)}, ranks=1)


class Memory(LocalStorage):
    def __init__(self, files):
        super().__init__()
        self.files = files

    def read(self, path, start=0, end=None):
        assert end is None or 0 <= start <= end <= len(self.files[path])
        return self.files[path][start:end]


def check(contents):
    storage = Memory(contents)
    files = [File(path, len(raw), 0.0, str(hash(raw))) for path, raw in contents.items()]
    checkpoint = Checkpoint(1, (Save("/a", 0, None, 1, tuple(files)),))
    _, *words = sampling.sample(storage, "files", checkpoint)
    assert all(word.isprintable() and len(word) < 2000 for word in words), words
    with suppress(CannotSample):
        for whole in [*wholes(weight_files.arrays(storage, files)).values()][:8]:
            assert len(whole.read(whole.size // 2, 9)) == min(9, whole.size - whole.size // 2)


def fuzz_file(data):
    check({"/a.pt": data})


def fuzz_pickle(data):
    """Past the zip's checksum. Padding makes it long enough to be looked at roughly."""
    padding = b"FloatStorage" * 2500 * (len(data) % 8 == 0)
    check(
        {"/a.pt": archive({"a/data.pkl": data + padding} | {f"a/data/{n}": NAN for n in range(4)})}
    )


def fuzz_dcp(data):
    """The first byte says whether the rest is the metadata or a shard."""
    if data[:1] == b"s":
        check({"/.metadata": SMALL["step-1/.metadata"], "/__0_0.distcp": data[1:]})
    else:
        check({"/.metadata": data[1:] + bytes(dcp_arrays.SHORT * (data[:1] == b"r"))} | SHARDS)


def fuzz_bundle(data):
    """Past the table's checksums."""
    shards = {f"/a.data-{n:05}-of-{of:05}": NAN * 3 for of in (1, 4) for n in range(of)}
    check({"/a.index": bundles.table([data])} | shards)


def file_seeds():
    paths = [FILES / name for name in ("dtypes.safetensors", "module.pt", "old.pt")]
    patterns = "keras-weights/*.h5", "keras-zip/*.keras"
    paths += [min(FIXTURES.glob(f"files-runs/{pattern}")) for pattern in patterns]
    return [path.read_bytes() for path in paths]


def pickle_seeds():
    paths = [FILES / "views.pt", FILES / "module.pt", *FILES.glob("*tensor/*_1.pt")]
    return [zipfile.Path(path, f"{path.stem}/data.pkl").read_bytes() for path in paths]


def dcp_seeds():
    real = (FILES / "dcp/.metadata").read_bytes()
    return [b"m" + real, b"r" + real, b"s" + SMALL["step-1/__0_0.distcp"]]


def bundle_seeds():
    indexes = sorted(FILES.glob("bundles/*.index"))
    return [bundles.block(next(table.blocks(path.read_bytes()))) for path in indexes]


TARGETS = {
    "file": (fuzz_file, file_seeds),
    "pickle": (fuzz_pickle, pickle_seeds),
    "dcp": (fuzz_dcp, dcp_seeds),
    "bundle": (fuzz_bundle, bundle_seeds),
}


def main(target, *options):
    function, seeds = TARGETS[target]
    warnings.simplefilter("ignore", DeprecationWarning)  # bad escapes in protocol 0
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=32768"]
        atheris.Setup([sys.argv[0], *limits, *options, corpus], function)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
