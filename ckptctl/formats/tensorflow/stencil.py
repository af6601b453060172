"""The indexes of one series mostly differ only in their checksums: parse one, compare the rest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from struct import Struct

from ckptctl.formats.tensorflow import table

_WIDTH = 4  # of a checksum


def _fields(length: int, holes: Iterable[int], between: str, hole: str) -> Struct:
    codes, at = ["<"], 0
    for start in holes:
        codes.append(f"{start - at}{between}{hole}")
        at = start + _WIDTH
    return Struct(f"{''.join(codes)}{length - at}{between}")


class Stencil:
    """A whole index, with holes where the checksums of its tensors and data blocks are."""

    def __init__(self, data: bytes, blocks: Sequence[range], checksums: Sequence[int]) -> None:
        self._blocks = blocks
        holes = sorted([*checksums, *(block.stop + 1 for block in blocks)])
        self._around = _fields(len(data), holes, "s", "4x")
        self._tensors = _fields(len(data), checksums, "x", "I")
        self._expected = self._around.unpack(data)

    def checksums(self, data: bytes) -> tuple[int, ...] | None:
        """The tensors', if that is all that differs and each block passes its own."""
        if len(data) != self._around.size or self._around.unpack(data) != self._expected:
            return None
        for block in self._blocks:
            if not table.is_sound(data, block.start, block.stop):
                return None
        return self._tensors.unpack(data)
