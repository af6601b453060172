"""Literal paths on local disks and fsspec URLs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ckptctl.errors import InputError
from ckptctl.storage.base import Archived, Conflict, DiskFull, Listing, Missing, Storage, is_denied
from ckptctl.storage.local import LocalStorage
from ckptctl.storage.options import parse_options
from ckptctl.storage.temporary import is_temporary
from ckptctl.storage.tree import Tree

__all__ = [
    "Archived",
    "Conflict",
    "DiskFull",
    "Listing",
    "Missing",
    "Storage",
    "Tree",
    "is_denied",
    "is_temporary",
    "open_storage",
    "parse_options",
]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+)://")


def open_storage(path: str, options: Mapping[str, object] | None = None) -> tuple[Storage, str]:
    """Return the storage that holds `path`, and the path in its one absolute spelling."""
    if not path or "\0" in path:
        raise InputError(f"{path!r} is not a path. Check the variable that it came from.")
    url = _URL.match(path)
    if url and url[1].lower() not in ("file", "local"):
        # fsspec takes longer to import than a local `latest` takes to run.
        from ckptctl.storage.remote import open_remote

        return open_remote(path, dict(options or {}))
    if url and url.end() == len(path):
        raise InputError(f"{path} names no directory. Check the variable that it came from.")
    path = os.path.expanduser(path[url.end() :] if url else path)
    # Dropping "link/.." as text would name another directory than the kernel does.
    path = os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
    return LocalStorage(), "/" + path.lstrip("/")
