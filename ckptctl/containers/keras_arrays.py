"""The float tensors of an HDF5 file, alone or inside a `.keras` zip."""

from __future__ import annotations

from functools import lru_cache

from ckptctl.containers import arrays, hdf5_values, zips
from ckptctl.containers.arrays import Array
from ckptctl.containers.keras_zip import HDF5_WEIGHTS
from ckptctl.containers.reading import Damage, Opened, Reader

_PAGE = 16 << 10
_SMALL = 8 * _PAGE
_STRETCHES = 16


class _Paged(Reader):
    """A walk jumps between a group's few structures, which lie among the values."""

    def __init__(self, opened: Opened, end: int) -> None:
        super().__init__(opened, opened.file.path, end)
        self._page = lru_cache(256)(lambda n: opened.fetch(n * _PAGE, min((n + 1) * _PAGE, end)))

    def read(self, start: int, end: int) -> bytes:
        if not 0 <= start <= end <= self.end:
            return super().read(start, end)
        pages = range(start // _PAGE, -(-end // _PAGE))
        return b"".join(map(self._page, pages))[start % _PAGE :][: end - start]


def find(opened: Opened, quick: bool) -> list[Array]:
    start, end = 0, opened.file.size
    if opened.fetch(0, len(zips.LOCAL)) == zips.LOCAL:
        reader = Reader(opened, opened.file.path, end, ahead=512)
        member = next((m for m in zips.members(reader, 0, end) if m.name == HDF5_WEIGHTS), None)
        if not member or member.method != zips.STORED:
            raise Damage(f"holds no uncompressed {HDF5_WEIGHTS.decode()}")
        start = zips.data_start(reader, member)
        end = min(start + member.packed, end)
    if quick and end - start > _SMALL:
        # A walk takes a read or two for each layer. Nearly all of such a file is values.
        size = (end - start) // _STRETCHES // arrays.ROUGH_WIDTH * arrays.ROUGH_WIDTH
        return [arrays.rough("", size, opened.fetch, start + n * size) for n in range(_STRETCHES)]
    return hdf5_values.floats(_Paged(opened, end), start, opened.fetch)
