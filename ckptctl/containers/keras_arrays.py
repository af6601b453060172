"""The float tensors of an HDF5 file, alone or inside a `.keras` zip."""

from __future__ import annotations

from functools import lru_cache

from ckptctl.containers import arrays, hdf5_values, zips
from ckptctl.containers.arrays import Array
from ckptctl.containers.keras_zip import HDF5_WEIGHTS
from ckptctl.containers.reading import Damage, Opened, Reader

_PAGE = 16 << 10
_SMALL = 8 * _PAGE
_SPREAD = 9
# The optimizer's slots come last. Under a frozen base, they and the head are all that turns NaN.
_FROM_END = [1024 << n for n in range(7)]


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
        size = end - start
        places = [size * n // _SPREAD for n in range(_SPREAD)] + [size - n for n in _FROM_END]
        aligned = (start + at - at % arrays.ROUGH_WIDTH for at in places)
        return [arrays.rough("", 1024, opened.fetch, at) for at in aligned]
    return hdf5_values.floats(_Paged(opened, end), start, opened.fetch)
