"""Fuzz the readers of Orbax's files: python -m tests.fuzz.orbax_files [libFuzzer's options]"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptctl.containers", "ckptctl.formats.orbax"]):
    from ckptctl.containers import msgpack_files, ocdbt, zarr
    from ckptctl.containers.reading import Damage
    from ckptctl.formats.orbax import notes
    from tests.orbax import helpers as make

SEPARATOR = b"\xfe\xfe"
LEAF = make.wrap(make.NODE, make.leaf())


def reader(data):
    def read(start, end):
        assert 0 <= start <= end <= len(data)
        return data[start:end]

    return read


def walk(files):
    with suppress(ocdbt.Fault):
        for value in make.read_store(files).values():
            assert isinstance(value, bytes) or value.end <= len(files[value.name])


def whole_manifest(data):
    walk({"manifest.ocdbt": data, make.DATA: LEAF})


def manifest_body(data):
    whole_manifest(make.wrap(make.MANIFEST, data))


def node_bodies(data):
    """Each gets a good checksum, and the last is the root."""
    bodies = data.split(SEPARATOR)
    nodes = [make.wrap(make.NODE, body) for body in bodies]
    walk(make.store(*nodes, height=(bodies[-1] or b"\0")[0] & 127))


def compressed_node(data):
    walk(make.store(make.wrap(make.NODE, data, compression=1)))


def array_and_chunk(data):
    header, _, chunk = data.partition(SEPARATOR)
    array = zarr.parse(header)
    next(array.chunks(), None)
    with suppress(Damage):
        zarr.check_length(reader(chunk), 0, len(chunk), array.codec)
    zarr.check_content(reader(chunk), 0, len(chunk), array.codec)


def message_pack(data):
    msgpack_files.check(reader(data), len(data))


def json_notes(data):
    dict(notes.numbers(notes.any_json(data)))
    notes.marker(data)
    notes.leaves(data)


READERS = (
    whole_manifest,
    manifest_body,
    node_bodies,
    compressed_node,
    array_and_chunk,
    message_pack,
    json_notes,
)


def fuzz(data):
    """The first byte chooses the reader."""
    with suppress(Damage):
        READERS[(data or b"\0")[0] % len(READERS)](data[1:])


def seeds():
    def real(*names):
        return SEPARATOR.join((make.RUNS / name).read_bytes() for name in names)

    two, three = "plain-zarr2/10/default/step", "plain-zarr3/10/default/step"
    outside = b"\0" + make.file_table() + make.varints(1, 1, 107, 5, 1, 0, 0)
    by_reader = (
        [real("separate/10/params/manifest.ocdbt"), make.manifest(0, len(LEAF))],
        [make.manifest(0, len(LEAF))[14:-4]],
        [make.leaf() + SEPARATOR + make.branch(1, 0, len(LEAF), 2), outside],
        [make.zstd(make.leaf(value=b"abc" * 99))],
        [real(f"{two}/.zarray", f"{two}/0"), real(f"{three}/zarr.json", f"{three}/c")],
        [real("old-manager/10/default/checkpoint"), real("old-flax/checkpoint_10/checkpoint")],
        [real("separate/10/_CHECKPOINT_METADATA"), real("handlers/20/state/_METADATA")],
    )
    return [bytes([number]) + seed for number, own in enumerate(by_reader) for seed in own]


def main(*options):
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=4096"]
        atheris.Setup([sys.argv[0], *limits, *options, corpus], fuzz)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
