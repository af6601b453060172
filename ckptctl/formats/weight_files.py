"""The arrays in the files that hold a model, by what their first bytes say they are."""

from __future__ import annotations

from collections.abc import Sequence

from ckptctl import text
from ckptctl.containers import safetensors_arrays
from ckptctl.containers.arrays import Array, CannotSample
from ckptctl.containers.reading import Damage, Reader
from ckptctl.formats.stepdirs import pretrained
from ckptctl.model import File
from ckptctl.storage import Listing, Storage


def arrays(storage: Storage, files: Sequence[File], quick: bool = False) -> list[Array]:
    found = []
    for file in files:
        if file.path.endswith(".safetensors"):
            try:
                found += safetensors_arrays.find(Reader(storage, file.path, file.size), quick)
            except Damage as damage:
                raise CannotSample(f"{text.printable(text.name(file.path))} {damage}") from None
    if not found:
        raise CannotSample("it has no float tensors that ckptctl reads")
    return found


def of_model(storage: Storage, listing: Listing) -> list[Array]:
    """Of an exported model or adapter. Raises CannotSample."""
    return arrays(storage, [listing.files[n] for n in listing.files if pretrained.is_weights(n)])
