"""Fuzz the readers of saves that are one file: python -m tests.fuzz.single_files TARGET [options]

TARGET is `pickle`, `torch` or `hdf5`, and the options are libFuzzer's.
"""

import pickle
import pickletools
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptctl.containers", "ckptctl.formats.lightning"]):
    from ckptctl.containers import hdf5, keras_zip, opcodes, pickles, torch_files
    from ckptctl.containers.reading import Damage
    from ckptctl.formats.lightning import records

from ckptctl.model import File
from ckptctl.storage import LocalStorage, Tree
from tests.containers.test_hdf5 import keras, superblock
from tests.formats import helpers as h
from tests.formats import lightning_runs as L

OLD_START = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))


class Memory(LocalStorage):
    def __init__(self, data):
        self.data, self.file = data, File("file", len(data), 0.0, "")

    def stat(self, path):
        return self.file

    def read(self, path, start=0, end=None):
        return self.data[start:end]


def check_message(message):
    assert message.isprintable() and len(message) < 500, message


def fuzz_pickle(data):
    """The decoder must agree with the standard library on what is a pickle, and what is in it."""
    ours = theirs = None
    with suppress(Damage):
        ours = repr([*opcodes.decode(data)][:-1])
    with suppress(ValueError):
        theirs = repr([(op.name, argument) for op, argument, _ in pickletools.genops(data)][:-1])
    assert ours == theirs
    pickles.first_items(data)
    with suppress(Damage):
        [*pickles.tensors(pickles.walk(data))]


def fuzz_torch(data):
    """The first byte says what the rest is: a whole file, or the pickle of a zip or an old file."""
    mode, rest = (data or b"\0")[0] % 3, data[1:]
    if mode == 1:
        rest = h.archive({"a/data.pkl": rest, "a/data/0": bytes(8)})
    elif mode == 2:
        rest = OLD_START + rest + pickle.dumps(["0"], 2) + bytes(16)
    storage = Memory(rest)
    reading = records.read(Tree(storage), storage.file, "s2.ckpt")
    check_message(reading.damage or "")
    assert reading.step is None or 0 <= reading.step < 1 << 63
    with suppress(Damage):
        content = torch_files.read(storage, storage.file)
        for node in (content.value, *islice(pickles.tensors(content.value), 9)):
            assert isinstance(content.scalar(node), int | float | None)


def fuzz_hdf5(data):
    for reader, raw in (hdf5, data), (keras_zip, data), (keras_zip, keras(data)):
        storage = Memory(raw)
        try:
            reader.check(storage, storage.file)
        except Damage as damage:
            check_message(str(damage))


def pickle_seeds():
    value = {"a": [1.5, None, (b"b", 1 << 70)], "set": {1}, "path": Path("a"), 3: True}
    with tempfile.TemporaryDirectory() as run:
        L.write(Path(run), "s2.ckpt", 2, callbacks=L.callback(top={"s2.ckpt": 0.5}))
        files = Path(run, "s2.ckpt"), L.RUNS / "top-k/last.ckpt"
        real = [zipfile.Path(file, "archive/data.pkl").read_bytes() for file in files]
    scalar = b"cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nVf4\n\x85RC\4abcd\x86R."
    return [*real, scalar, *(pickle.dumps(value, protocol) for protocol in range(6))]


def torch_seeds():
    whole = b"\0" + L.torch_save({"state_dict": {"a": L.Tensor(1)}})
    return [whole, *(mode + seed for mode in (b"\1", b"\2") for seed in pickle_seeds()[:3])]


def hdf5_seeds():
    blocks = [superblock(version, size=120) for version in range(4)]
    return [
        *blocks,
        bytes(512) + blocks[0],
        keras(blocks[0]),
        keras(blocks[2], zipfile.ZIP_DEFLATED),
    ]


TARGETS = {
    "pickle": (fuzz_pickle, pickle_seeds),
    "torch": (fuzz_torch, torch_seeds),
    "hdf5": (fuzz_hdf5, hdf5_seeds),
}


def main(target, *options):
    function, seeds = TARGETS[target]
    warnings.simplefilter("ignore", DeprecationWarning)  # bad escapes in protocol 0
    sys.set_int_max_str_digits(0)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=4096"]
        atheris.Setup([sys.argv[0], *limits, *options, corpus], function)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
