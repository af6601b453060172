"""The text files that users hand us: policies, layouts, metrics, manifests, tables."""

from __future__ import annotations

from ckptctl import text
from ckptctl.errors import InputError, in_memory
from ckptctl.storage import Storage


def read_text(storage: Storage, location: str, what: str, limit: int) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    file = storage.stat(location)
    if file is None:
        raise InputError(f"The {what} {location} does not exist or is not a file. Check the path.")
    if file.size > limit:
        raise InputError(
            f"The {what} {location} is {text.size(file.size)}, past the limit of "
            f"{limit >> 20} MiB. Check that it is the right file, or trim it."
        )
    with in_memory(location):
        content, _ = text.decode(storage.read(location))
    if "\0" in content:
        raise InputError(f"The {what} {location} is not text. Export it as plain text or CSV.")
    return content
