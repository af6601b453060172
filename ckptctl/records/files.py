"""Versioned JSON files under `.ckptctl/`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.storage import Missing, Storage

DIRECTORY = ".ckptctl"
VERSION = 1
BAR = "bar-"  # begins the name of a file whose version only serves to stop the first release
LIMIT = 1 << 30  # the record of a prune of several million saves
_WAY_OUT = "Restore it from a backup, or move it away if what it protects is no longer needed."

T = TypeVar("T")


def path(root: str, *names: str) -> str:
    return "/".join((root, DIRECTORY, *names))


def encode(content: Mapping[str, Any]) -> bytes:
    """A `version` in the content takes the place of the usual one."""
    return json.dumps({"version": VERSION, **content}, separators=(",", ":")).encode() + b"\n"


def write(storage: Storage, root: str, folder: str, name: str, content: Mapping[str, Any]) -> None:
    storage.write(root, path(root, folder, f"{name}.json"), encode(content))


def remove(storage: Storage, root: str, target: str) -> bool:
    """Delete one of our own files, and say whether it was there."""
    file = storage.stat(target)
    if file is None:
        return False
    for cause in storage.delete(root, [file]).values():
        raise StorageError(
            f"Cannot delete {target}: {cause}. "
            "Run the command again; if the file is another user's, have them or root run it."
        )
    return True


def typed(value: Any, *kinds: type | None) -> Any:
    """`value`, if it is of one of these JSON types."""
    if (None if value is None else type(value)) not in kinds:
        raise TypeError(f"unexpected value {value!r:.40}")
    return value


def read_all(
    storage: Storage,
    root: str,
    folder: str,
    decode: Callable[[str, dict[str, Any]], T],
    newest: int = VERSION,
    damaged: list[StorageError] | None = None,
) -> list[T]:
    """Decode each record of a folder, in name order. `decode` may raise on a wrong shape.

    With `damaged`, a record that cannot be read is left out, and its error goes there.
    """
    listing = storage.list(path(root, folder))
    names = sorted(
        n
        for n in {*listing.files, *listing.links}
        if n.endswith(".json") and not n.startswith((".", BAR))
    )

    def one(name: str) -> T:
        where = f"{listing.path}/{name}"
        try:
            if name in listing.files and (size := listing.files[name].size) > LIMIT:
                raise StorageError(
                    f"The record {where} is {text.size(size)}, past the limit of 1 GiB. {_WAY_OUT}"
                )
            content = json.loads(storage.read(where))
            version = typed(content["version"], int)
            if version > newest:
                raise StorageError(
                    f"{where} has format version {version}, and this ckptctl reads up to "
                    f"{newest}. Upgrade ckptctl."
                )
            return decode(name.removesuffix(".json"), content)
        except Missing:
            raise
        except MemoryError:
            raise StorageError(
                f"There is not enough memory to read the record {where}. Run the command with "
                f"more. If the record is damaged: {_WAY_OUT.lower()}"
            ) from None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as e:
            raise StorageError(
                f"The record {where} cannot be read ({type(e).__name__}: {e}). {_WAY_OUT}"
            ) from e

    def readable(name: str) -> list[T]:
        try:
            return [one(name)]
        except StorageError as error:
            if damaged is None:
                raise
            damaged.append(error)
            return []

    return [record for found in storage.each(readable, names) for record in found]
