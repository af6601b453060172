"""Saves of any float32 tensors in each container, written with no trainer installed."""

import json
import math
import struct
from typing import NamedTuple

from tests.formats.helpers import archive
from tests.tensorflow import bundles


class Values(NamedTuple):
    shape: tuple
    raw: bytes


def filled(*shape, value=0.5):
    return Values(shape, struct.pack("<f", value) * math.prod(shape))


def nan(*shape):
    return filled(*shape, value=math.nan)


def nan_rows(rows, columns, which):
    each = (nan(columns) if row in which else filled(columns) for row in range(rows))
    return Values((rows, columns), b"".join(row.raw for row in each))


def opcodes(value):
    """A pickle's body. Bytes stand for themselves."""
    match value:
        case bytes():
            return value
        case str():
            return b"X%b%b" % (struct.pack("<I", len(value.encode())), value.encode())
        case int():
            return b"J" + struct.pack("<i", value)
        case dict():
            return b"}(%bu" % b"".join(opcodes(k) + opcodes(v) for k, v in value.items())
    return b"(%b%b" % (b"".join(map(opcodes, value)), b"t" if isinstance(value, tuple) else b"l")


def named(path):
    return b"c%b\n%b\n" % tuple(path.encode().rsplit(b".", 1))


def call(path, *args, state=None):
    return named(path) + opcodes(args) + b"R" + (opcodes(state) + b"b" if state else b"")


def pickled(value):
    return b"\x80\x02%b." % opcodes(value)


def tensor(key, shape, offset=0, strides=None):
    stored = opcodes(("storage", named("torch.FloatStorage"), str(key), "cpu", math.prod(shape)))
    strides = strides or tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
    return call("torch._utils._rebuild_tensor_v2", stored + b"Q", offset, shape, strides)


def torch_zip(value, storages, **options):
    data = {f"archive/data/{key}": raw for key, raw in enumerate(storages)}
    return archive({"archive/data.pkl": pickled(value), **data}, **options)


def torch(tensors):
    value = {name: tensor(key, one.shape) for key, (name, one) in enumerate(tensors.items())}
    return {"checkpoint_1.pt": torch_zip(value, [one.raw for one in tensors.values()])}


def safetensors(tensors):
    header, end = {}, 0
    for name, (shape, raw) in sorted(tensors.items()):
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end + len(raw)]}
        end += len(raw)
    text = json.dumps(header, separators=(",", ":")).encode()
    data = b"".join(tensors[name].raw for name in header)
    return {"checkpoint_1.safetensors": struct.pack("<Q", len(text)) + text + data}


def dcp(tensors, ranks=2, **storage):
    shards, described, stored, zips = {}, {}, {}, {}
    for n, (name, one) in enumerate(tensors.items()):
        size, origin = call("torch.Size", one.shape), call("torch.Size", (0,) * len(one.shape))
        properties = call("m.TensorProperties", state=(named("torch.float32"),))
        chunks = [call("m.ChunkStorageMetadata", state={"offsets": origin, "sizes": size})]
        described[name] = call(
            "m.Tensor", state={"properties": properties, "size": size, "chunks": chunks}
        )
        if one not in zips:
            zips[one] = torch_zip(tensor(0, one.shape), [one.raw])
        shard = shards.setdefault(file := f"__{n % ranks}_0.distcp", bytearray())
        place = {"relative_path": file, "offset": len(shard), "length": len(zips[one])} | storage
        index = call("m.MetadataIndex", state={"fqn": name, "offset": origin})
        stored[index] = call("m._StorageInfo", state=place)
        shard += zips[one]
    metadata = call("m.Metadata", state={"state_dict_metadata": described, "storage_data": stored})
    return {
        f"step-1/{name}": raw for name, raw in {**shards, ".metadata": pickled(metadata)}.items()
    }


def bundle(tensors, directory="", dtype=bundles.FLOAT, **header):
    entries, data = {}, bytearray()
    for name, (shape, raw) in tensors.items():
        place = {"offset": len(data), "size": len(raw)}
        entries[name.replace(".", "/").encode()] = {
            "dtype": dtype,
            "shape": bundles.shape(*shape),
        } | place
        data += raw
    rows = bundles.records(entries, **header)
    blocks = [bundles.block(rows[at : at + 4000]) for at in range(0, len(rows), 4000)]
    return {
        f"{directory}checkpoint": b'model_checkpoint_path: "ckpt-1"\n',
        f"{directory}ckpt-1.data-00000-of-00001": data,
        f"{directory}ckpt-1.index": bundles.table(blocks),
    }


KINDS = (safetensors, torch, dcp, bundle)


def write(directory, files):
    for name, raw in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(raw)
    return directory


def layers(count, width=32):
    """A model with two matrices and a bias in each layer."""
    parts = {
        "attention.weight": filled(width, width),
        "mlp.weight": filled(2 * width, width),
        "mlp.bias": filled(2 * width),
    }
    return {f"layers.{n}.{name}": one for n in range(count) for name, one in parts.items()}
