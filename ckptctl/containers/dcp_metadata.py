"""What `.metadata` says about the shards, and the shards against it."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from itertools import pairwise
from typing import NamedTuple

from ckptctl.containers import opcodes
from ckptctl.containers.reading import Damage
from ckptctl.containers.zips import Span

LIMIT = 256_000_000
SHARD = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")
_FLOATS = re.compile(rb"float(?:16|32|64)")
_OPTIMIZER = re.compile(r"optim|param_groups|momentum|exp_avg|lr_scheduler", re.IGNORECASE)


class Shard(NamedTuple):
    size: int
    spans: list[Span]  # less the items that an extension compressed or encrypted


class Metadata(NamedTuple):
    shards: dict[str, Shard]
    has_id: bool  # each save gets a random one, except in old versions of PyTorch
    tensors: dict[str, tuple[str, Span]]  # by name, the largest block of each and its shard
    has_floats: bool


def has_optimizer(raw: bytes) -> bool:
    """Whether any item is named like optimizer state."""
    return any(
        isinstance(value, str) and key == "fqn" and _OPTIMIZER.search(value)
        for key, value in pairwise(opcodes.values(raw))
    )


def parse(raw: bytes) -> Metadata:
    """Each item is a key (`fqn`, and `offset` for a tensor), then its file, offset and length."""
    items: dict[str, list[Span]] = defaultdict(list)
    transformed: set[str] = set()
    recent: deque[object] = deque([None] * 6, maxlen=6)
    listed = has_id = tensor = about_itself = False
    tensors: dict[str, tuple[str, Span]] = {}
    shard, announced, found = "", 0, 0
    item: object = None
    for value in opcodes.values(raw):
        key = recent[-1]
        recent.append(value)
        if not isinstance(key, str):
            continue
        if key == "fqn":
            item, tensor = value, False
        elif key == "offset":
            tensor |= value is not None and not isinstance(value, int)
        elif key.endswith(".distcp") and recent[-3] != "fqn":
            announced += listed and not about_itself
        elif key == "length" and recent[0] == "relative_path":
            match tuple(recent):
                case (_, str(shard), "offset", int(at), _, int(size)) if min(at, size) >= 0:
                    items[shard].append(span := Span(at, at + size, certain=tensor))
                    if tensor and isinstance(item, str):
                        _, held = tensors.setdefault(item, (shard, span))
                        if size > held.end - held.start:
                            tensors[item] = shard, span
                    found += 1
        elif key == "transform_descriptors" and recent[-4] == "length":
            transformed.update([] if value is None else [shard])
        elif key == "storage_data":
            listed |= value is not None
        elif key == "storage_meta":  # the save's own path follows, which may end like a shard's
            about_itself = listed
        elif key == "save_id":
            has_id |= isinstance(value, str)
    if not listed or found < announced:
        raise Damage("is corrupt: it does not say where the items are stored")
    shards = {}
    for name, spans in items.items():
        spans.sort()
        end = 0
        for span in spans:
            if span.start < end or span.end >= 1 << 63:
                raise Damage("is corrupt: its items overlap or lie out of range")
            end = span.end
        if "/" in name or len(name) > 255:
            raise Damage("is corrupt: it names a shard outside its directory")
        shards[name] = Shard(end, [] if name in transformed else spans)
    if transformed:
        tensors = {name: at for name, at in tensors.items() if at[0] not in transformed}
    return Metadata(shards, has_id, tensors, bool(_FLOATS.search(raw)))
