"""The float tensors of a file of `torch.save`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ckptctl.containers import arrays, torch_files, zips
from ckptctl.containers.arrays import Array, Fetch, Shape
from ckptctl.containers.pickles import Call, Tensor
from ckptctl.containers.reading import Damage, Opened, TooLarge
from ckptctl.containers.torch_storages import Content

_LONGEST_NAME = 300
_VISIT_LIMIT = 1_000_000
_MODULE = {"_modules": None, "_parameters": True, "_buffers": False}


class _Block(NamedTuple):
    tensor: Tensor
    shape: Shape
    origin: Shape


def find(opened: Opened) -> list[Array]:
    saved = torch_files.read(opened, opened.file)
    contents = {key: Content(opened, member) for key, member in saved.members.items()}
    found = []
    for name, weight, (tensor, shape, origin) in _blocks(saved.value):
        if tensor.dtype not in arrays.WIDTHS or not arrays.fits(shape, origin, tensor.shape):
            continue
        if member := saved.members.get(tensor.key):
            if member.method != zips.STORED:
                raise Damage("is a compressed zip, whose values have no fixed place")
            array = view(tensor, contents[tensor.key].fetch, 0, min(member.size, member.packed))
        elif (start := saved.starts.get(tensor.key)) is not None:
            array = view(tensor, opened.fetch, start, opened.file.size)
        else:
            raise Damage("has a tensor whose values cannot be placed")
        if array:
            named = arrays.plain(name, array.dtype, shape, array.fetch, array.offset)
            found.append(
                named._replace(
                    origin=origin,
                    extent=array.extent,
                    weight=named.weight if weight is None or named.weight is False else weight,
                    strides=array.strides,
                    order=">" if saved.big_endian else "<",
                    first_reads=2 if tensor.offset else 1,  # the member's header is apart
                )
            )
    return found


def view(tensor: Tensor, fetch: Fetch, start: int, end: int) -> Array | None:
    """A float tensor whose storage is in [start, end). None if it only repeats some values."""
    shape, strides = arrays.as_shape(tensor.shape), arrays.as_shape(tensor.strides)
    if shape is None or strides is None or len(strides) != len(shape):
        raise Damage("is corrupt: a tensor has no valid shape")
    width = arrays.WIDTHS[tensor.dtype]
    reach = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    offset = start + tensor.offset * width
    if offset + reach * width > end:
        raise Damage("is corrupt: a tensor lies outside its storage")
    if math.prod(shape) > reach:
        return None
    strides = arrays.unless_packed(strides, shape)
    return Array("", tensor.dtype, shape, (0,) * len(shape), shape, None, fetch, offset, strides)


def _blocks(root: object) -> Iterator[tuple[str, bool | None, _Block]]:
    """Each tensor with its path, and whether a pickled module has it as a parameter."""
    pending: list[tuple[str, bool | None, object]] = [("", None, root)]
    seen = set()
    for _ in range(_VISIT_LIMIT):
        if not pending:
            return
        name, weight, node = pending.pop()
        if isinstance(node, Tensor):
            yield name, weight, _Block(node, node.shape, (0,) * len(node.shape))
        elif id(node) in seen:
            continue
        elif isinstance(node, Call) and node.name.endswith("._rebuild_wrapper_subclass"):
            seen.add(id(node))
            yield from ((name, weight, block) for block in _shards(node, seen))
        elif isinstance(node, Call):
            seen.add(id(node))
            parts = node.args, node.elements, node.items, node.state
            pending += [(name, weight, part) for part in parts if part]
        elif isinstance(node, dict | list | tuple):
            seen.add(id(node))
            below = []
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                if not isinstance(value, Tensor | Call | dict | list | tuple):
                    continue
                if isinstance(key, str) and key in _MODULE:
                    below.append((name, _MODULE[key], value))
                else:
                    leaf = str(key) if isinstance(key, str | int) else "?"
                    below.append(
                        ((f"{name}.{leaf}" if name else leaf)[-_LONGEST_NAME:], weight, value)
                    )
            pending += reversed(below)
    raise TooLarge(f"has a pickle of over {_VISIT_LIMIT:,} objects, past the limit")


def attributes(node: object) -> dict[object, object]:
    """Those of a pickled object, with or without slots."""
    match node.state if isinstance(node, Call) else None:
        case dict(state) | (_, dict(state)):
            return state
    return {}


def _shards(node: Call, seen: set[int]) -> Iterator[_Block]:
    """This rank's blocks of a DTensor or a ShardedTensor."""
    shape = arrays.as_shape(node.args[2]) if len(node.args) > 2 else None
    if shape is None:
        return
    own = attributes(node)
    if isinstance(local := own.get("_local_tensor"), Tensor):
        # A block whose place is unknown can still be sampled. It will not make a whole.
        origin = _place(attributes(own.get("_spec")), shape, local.shape)
        yield _Block(local, shape, origin or (0,) * len(shape))
    match node.state:
        case (list(shards), *_) if id(shards) not in seen:
            seen.add(id(shards))
            for shard in map(attributes, shards):
                origin = arrays.as_shape(attributes(shard.get("metadata")).get("shard_offsets"))
                if isinstance(local := shard.get("tensor"), Tensor) and origin is not None:
                    yield _Block(local, shape, origin)


def _place(spec: dict[object, object], shape: Shape, extent: Shape) -> Shape | None:
    """Each dimension of the device mesh may cut the block further, as `torch.chunk` does."""
    mesh, placements = attributes(spec.get("mesh")), spec.get("placements")
    devices, here = _mesh_shape(mesh), arrays.as_shape(mesh.get("_coordinate_on_dim"))
    if not (isinstance(placements, list | tuple) and devices and here):
        return None
    origin, left = [0] * len(shape), [*shape]
    for placement, count, at in zip(placements, devices, here, strict=False):
        kind = placement.name.rpartition(".")[2] if isinstance(placement, Call) else None
        axis = attributes(placement).get("dim")
        if kind == "Shard" and isinstance(axis, int) and 0 <= axis < len(shape) and count:
            chunk = -(-left[axis] // count)
            origin[axis] += chunk * at
            left[axis] = min(chunk, left[axis] - chunk * at)
        elif kind != "Replicate":
            return None
    return tuple(origin) if tuple(left) == extent else None


def _mesh_shape(mesh: dict[object, object]) -> Shape | None:
    """PyTorch has recorded it in three ways."""
    if isinstance(ranks := mesh.get("mesh"), Tensor):
        return ranks.shape
    layout = attributes(mesh.get("_layout"))
    axes = layout.get("axes")
    if not isinstance(axes, list | tuple) or len(axes) > arrays.MOST_DIMENSIONS:
        return arrays.as_shape(layout.get("shape"))
    return tuple(math.prod(arrays.as_shape(attributes(axis).get("shape")) or ()) for axis in axes)
