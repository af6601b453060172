"""A `.keras` file: a zip of a model's description and its weights."""

from __future__ import annotations

from ckptctl.containers import hdf5, zips
from ckptctl.containers.reading import Damage, Reader
from ckptctl.model import File
from ckptctl.storage import Storage

_CONFIG = b"config.json"
HDF5_WEIGHTS = b"model.weights.h5"
_WEIGHTS = (HDF5_WEIGHTS, b"model.weights.npz", b"model.weights.json")


def check(storage: Storage, file: File) -> None:
    """Headers only. The members' checksums are for `zips.content` to compare."""
    if not file.size:
        raise Damage("is empty")
    reader = Reader(storage, file.path, file.size, ahead=4096)
    if reader.read(0, min(len(hdf5.SIGNATURE), file.size)) == hdf5.SIGNATURE:
        return hdf5.check_span(reader, 0, file.size)  # as Keras wrote this suffix before 2.13
    members = {member.name: member for member in zips.members(reader, 0, file.size)}
    # An exception in mid-save closes the zip properly, on whatever it holds by then.
    if not any(name in members and members[name].size for name in _WEIGHTS):
        raise Damage(f"is unfinished: it holds no {HDF5_WEIGHTS.decode()}")
    if _CONFIG not in members:
        raise Damage(f"is corrupt: it holds no {_CONFIG.decode()}")
    if (weights := members.get(HDF5_WEIGHTS)) and weights.method == zips.STORED:
        start = zips.data_start(reader, weights)
        try:
            hdf5.check_span(reader, start, start + weights.packed)
        except Damage as damage:
            raise type(damage)(f"holds a {HDF5_WEIGHTS.decode()} that {damage}") from None
    return None
