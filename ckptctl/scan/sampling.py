"""Whether a checkpoint's weights are NaN, from a few kilobytes of them."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from ckptctl.containers.arrays import CannotSample
from ckptctl.formats import registry
from ckptctl.model import Checkpoint
from ckptctl.storage import Storage


class Sample(NamedTuple):
    state: Literal["finite", "nan", "unknown"]
    reason: str = ""  # for `unknown`, what follows "cannot be sampled: "
    tensor: str = ""  # for `nan`, one that is. Safe to print


def sample(storage: Storage, format: str, checkpoint: Checkpoint) -> Sample:
    """Only storage's own errors are raised, such as Missing."""
    try:
        found = registry.get(format).find_arrays(storage, checkpoint.saves[0], quick=True)
        largest = sorted((a for a in found if a.weight is not False), key=lambda a: -a.size)[:8]
        values = [value for array in largest for value in array.read(0, 256)]
    except CannotSample as error:
        return Sample("unknown", str(error))
    return Sample("nan" if 2 * sum(map(math.isnan, values)) > len(values) else "finite")
