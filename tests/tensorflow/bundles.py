"""Bundles written by hand, for the forms and the damage that TensorFlow will not produce."""

import struct
from pathlib import Path

import cramjam
from google_crc32c import value as crc32c

from ckptctl.formats.tensorflow import bundle, tensors
from ckptctl.formats.tensorflow.generated.bundle_pb2 import Entry, Header, Shape
from ckptctl.formats.tensorflow.table import mask
from ckptctl.model import File, Save

FLOAT, STRING, VARIANT = 1, 7, 21
MAGIC = bytes.fromhex("57fb808b247547db")


def varint(*numbers):
    out = bytearray()
    for number in numbers:
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return bytes(out)


def block(records):
    body, previous = [], b""
    for key, value in records:
        shared = max(n for n in range(len(key) + 1) if previous.startswith(key[:n]))
        body += [varint(shared, len(key) - shared, len(value)), key[shared:], value]
        previous = key
    return b"".join(body) + struct.pack("<II", 0, 1)


def sealed(content, kind=0):
    content += bytes([kind])
    return content + struct.pack("<I", mask(crc32c(content)))


def table(blocks, kind=0, handles=None):
    """An index whose checksums and footer are right, whatever its blocks hold."""
    out, found = b"", []
    for content in blocks:
        found.append(varint(len(out), len(content)))
        out += sealed(content, kind)
    footer = b""
    listing = [(b"%09d" % n, handle) for n, handle in enumerate(handles or found)]
    for content in (block([]), block(listing)):
        footer += varint(len(out), len(content))
        out += sealed(content)
    return out + footer.ljust(40, b"\0") + MAGIC


def shape(*sizes):
    return Shape(dimensions=[{"size": size} for size in sizes]).SerializeToString()


def records(entries, **header):
    rows = [(key, Entry(**fields).SerializeToString()) for key, fields in sorted(entries.items())]
    return [(b"", Header(**{"num_shards": 1} | header).SerializeToString()), *rows]


def index(entries, snappy=False, **header):
    content = block(records(entries, **header))
    return table([bytes(cramjam.snappy.compress_raw(content)) if snappy else content], snappy)


def numeric(data):
    return FLOAT, len(data) // 4, data, data


def strings(*items, order="<"):
    lengths = struct.pack(f"{order}{len(items)}I", *map(len, items))
    rest = struct.pack(f"{order}I", mask(crc32c(lengths))) + b"".join(items)
    return STRING, len(items), varint(*map(len, items)) + rest, lengths + rest


def variants(*items):
    stored = summed = b""
    for item in items:
        summed += struct.pack("<Q", len(item)) + item
        check = struct.pack("<I", mask(crc32c(summed)))
        stored, summed = stored + varint(len(item)) + item + check, summed + check
    return VARIANT, len(items), stored, summed


def layout(content, padding=0):
    """The entries and the one shard for tensors made by the three functions above."""
    entries, data = {}, b""
    for key, (dtype, count, stored, summed) in content.items():
        entries[key] = {
            "dtype": dtype,
            "shape": shape(count),
            "offset": len(data),
            "size": len(stored),
            "crc32c": mask(crc32c(summed)),
        }
        data += stored + bytes(padding)
    return entries, data


class Memory:
    """One save's files, with as much of a storage as the checks use."""

    def __init__(self, files, prefix="/run/ckpt-5", remote=False):
        self.prefix, self.files, self.remote, self.reads = prefix, dict(files), remote, []

    @classmethod
    def of(cls, index, data, **options):
        return cls({".index": index, ".data-00000-of-00001": data}, **options)

    @classmethod
    def load(cls, index_path):
        name = index_path.name.removesuffix(".index")
        shards = [p for p in Path(index_path).parent.iterdir() if p.name.startswith(f"{name}.data")]
        files = {p.name.removeprefix(name): p.read_bytes() for p in [index_path, *sorted(shards)]}
        return cls(files, f"/run/{name}")

    @property
    def save(self):
        files = [File(self.prefix + end, len(data), 0.0, "") for end, data in self.files.items()]
        return Save(self.prefix, 0, None, None, tuple(files))

    def read(self, path, start=0, end=None):
        data = self.files[path.removeprefix(self.prefix)][start:end]
        self.reads.append(len(data))
        return data

    def verdict(self):
        return bundle.check_index(self, self.save)

    def problem(self):
        """The first problem at any depth."""
        return self.verdict().problem or data_problem(self, self.save)


def data_problem(storage, save):
    for part in tensors.data_parts(storage, save):
        seen = []
        if problem := tensors.check_part(storage, save, part, seen.append):
            return problem
        assert sum(seen) == part.bytes
    return None
