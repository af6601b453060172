"""Toy models as safetensors files. Training is a seeded walk with a drift."""

import json
import math
import random
import struct
from functools import cache
from pathlib import Path

from ckptctl import lineage

SHAPE = (8, 16)
NAMES = ("embed.weight", *(f"blocks.{n}.weight" for n in range(4)))


@cache
def noise(seed, size=1.0, count=128):
    draw = random.Random(str(seed))
    return [draw.gauss(0, size) for _ in range(count)]


def new(seed=0, names=NAMES):
    return {name: noise((seed, name)) for name in names}


def train(model, saves, rate, data, order=None, frozen=(), every=100):
    """The model at each step. `data` gives the drift, and `order` the noise."""
    found = {}
    for step in range(every, every * saves + 1, every):
        moves = {
            n: zip(noise((data, n)), noise((order or data, step, n)), strict=True) for n in model
        }
        found[step] = model = {
            name: [v + rate * sum(move) for v, move in zip(values, moves[name], strict=True)]
            if name not in frozen
            else values
            for name, values in model.items()
        }
    return found


def _encode(values, dtype):
    if code := {"F64": "d", "F32": "f", "F16": "e"}.get(dtype):
        return struct.pack(f"<{len(values)}{code}", *values)
    words = struct.unpack(f"<{len(values)}I", _encode(values, "F32"))
    return struct.pack(f"<{len(values)}H", *((w + 0x7FFF + (w >> 16 & 1)) >> 16 for w in words))


def write(path, model, dtype="F32", shapes=None):
    header, data = {}, b""
    for name, values in model.items():
        shape = (shapes or {}).get(name, SHAPE)
        assert math.prod(shape) == len(values)
        raw = _encode(values, dtype)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    path.parent.mkdir(parents=True, exist_ok=True)
    listed = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(listed)) + listed + data)
    return path


def run(directory, saves, without=(), **how):
    for step in saves.keys() - without:
        write(directory / f"step-{step}.safetensors", saves[step], **how)
    return saves


def export(directory, model, dtype="F32", **how):
    write(directory / "model.safetensors", model, dtype, **how)
    (directory / "config.json").write_text("{}")
    return directory


def pretrain(top, saves=5, **how):
    return run(top / "pretrain", train(new(), saves, 0.05, "web"), **how)


def found(top):
    """Each edge as child, parent, possible steps and evidence, with a `?` for a guess."""
    return {
        (Path(e.child).name, Path(e.parent).name, e.possible_steps, e.evidence + "?" * e.guess)
        for e in lineage.scan(top).edges
    }


def proven(top):
    return {edge[:3] for edge in found(top) if edge[3].startswith("weights")}
