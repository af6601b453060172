"""The float tensors of an HDF5 file, alone or inside a `.keras` zip."""

from __future__ import annotations

from functools import lru_cache

from ckptctl.containers import arrays, hdf5_values, zips
from ckptctl.containers.arrays import Array
from ckptctl.containers.keras_zip import HDF5_WEIGHTS
from ckptctl.containers.reading import Damage, Opened, Reader

_PAGE = 16 << 10
_SMALL = 8 * _PAGE
_SPREAD = 14
# The optimizer's slots come last. Under a frozen base, they and the head are all that turns NaN.
_TAIL = 64 << 10
# The NaNs that processors make: in float32, in float16 or bfloat16, and in float64.
_NANS = "0000c07f 0000c0ff ffffff7f 007e 00fe c07f c0ff ff7f 000000000000f87f 000000000000f8ff"
_RUN = 32  # bytes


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
        return _roughly(opened, start, end)
    return hdf5_values.floats(_Paged(opened, end), start, opened.fetch)


def _roughly(opened: Opened, start: int, end: int) -> list[Array]:
    """A walk takes a read or two for each layer. Nearly all of a large file is values."""
    # Beside a large embedding, the other layers are too small to be hit by chance.
    for at, stop in ((0, opened.held), (end - _TAIL, end)):
        raw = opened.fetch(at, stop)
        for nan in map(bytes.fromhex, _NANS.split()):
            if (found := raw.find(nan * (_RUN // len(nan)))) >= 0:
                return [arrays.rough("", _RUN, opened.fetch, at + found)]
    places = ((end - _TAIL - start) * n // _SPREAD for n in range(1, _SPREAD + 1))
    aligned = (start + at - at % arrays.ROUGH_WIDTH for at in places)
    return [arrays.rough("", 1024, opened.fetch, at) for at in aligned]
