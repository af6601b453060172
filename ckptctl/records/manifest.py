"""The launch manifest that was attached to a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptctl.records import files
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "provenance"


def read(storage: Storage, root: str) -> dict[str, Any]:
    found = files.read_all(storage, root, FOLDER, lambda _, record: typed(record["values"], dict))
    return {key: value for values in found for key, value in values.items()}


def write(storage: Storage, root: str, values: Mapping[str, Any], source: str, now: float) -> None:
    files.write(
        storage, root, FOLDER, "manifest", {"source": source, "time": now, "values": values}
    )
