"""The float tensors of a safetensors file."""

from __future__ import annotations

import math

from ckptctl.containers import arrays, tensor_names
from ckptctl.containers.arrays import Array
from ckptctl.containers.reading import Damage, Reader, json_object

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def find(reader: Reader, quick: bool) -> list[Array]:
    start = 8 + int.from_bytes(reader.read(0, 8), "little")
    if start > 100_000_000:
        raise Damage("has too large a header")
    found = []
    for name, entry in json_object(reader.read(8, start)).items():
        match entry:
            case {"dtype": str(kind), "shape": listed, "data_offsets": [int(at), int(end)]}:
                dtype, shape = _DTYPES.get(kind), arrays.as_shape(listed)
                if dtype and shape is not None and 0 <= at < end <= reader.end - start:
                    if math.prod(shape) * arrays.WIDTHS[dtype] == end - at:
                        weight, origin = tensor_names.weight(name), (0,) * len(shape)
                        found.append(
                            Array(
                                name, dtype, shape, origin, shape, weight, reader.read, start + at
                            )
                        )
    return found
