"""Fuzz what reads loose files: python -m tests.fuzz.loose_files TARGET [libFuzzer's options]"""

import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptctl.containers", "ckptctl.formats"]):
    from ckptctl.containers import protobufs
    from ckptctl.containers.reading import Damage
    from ckptctl.formats.files import names, recorded

from ckptctl.model import File
from tests.files import helpers as h


class Bytes:
    def __init__(self, data):
        self.data = data

    def read(self, _, start=0, end=None):
        return self.data[start:end]


def opened(data, name):
    return Bytes(data), File(f"/run/{name}", len(data), 0.0, "")


def fuzz_recorded(data):
    found = recorded.read(*opened(data, "model.keras"))
    assert found is None or all(0 <= count < 1 << 63 for count in found.counters.values())


def fuzz_keys(data):
    """The pickle of a file in the old format has no checksum to get past."""
    fuzz_recorded(OLD + data + b"\x80\x02].")


def fuzz_graph(data):
    with suppress(Damage):
        protobufs.check(*opened(data, "saved_model.pb"))


def fuzz_names(data):
    name = data.decode(errors="surrogateescape")
    for pattern in (None, re.compile(r"(\d+)\.")):
        if (reading := names.read(name, pattern)) and reading.place:
            assert reading.number in reading.place and max(reading.place) < 1 << 63
            assert reading.at(reading.place) == name


def fixtures(*patterns):
    return [next(h.RUNS.glob(pattern)).read_bytes() for pattern in patterns]


OLD = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02K\x01.\x80\x02}."
NAMES = b"e02-b005.weights.h5 netG_epoch=3-val_f1=0.71.pt step5-00001-of-00003.bin best_7.pth.tar"
TARGETS = {
    "recorded": (fuzz_recorded, fixtures("keras-weights/*", "keras-legacy/*", "safetensors/*")),
    "keys": (fuzz_keys, [h.pickled(h.state(epoch=3, fold=1, optimizer=h.optimizer(6)))]),
    "graph": (fuzz_graph, fixtures("saved-models/*/fingerprint.pb")),
    "names": (fuzz_names, NAMES.split()),
}


def main(target, *options):
    function, seeds = TARGETS[target]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], "-timeout=20", "-rss_limit_mb=1024", *options, corpus], function
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
