"""Pins: one file for each protected step."""

from __future__ import annotations

from ckptctl.records import files
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "pins"


def read(storage: Storage, root: str) -> dict[int, str]:
    return dict(
        files.read_all(
            storage, root, FOLDER, lambda _, pin: (typed(pin["step"], int), typed(pin["why"], str))
        )
    )


def add(storage: Storage, root: str, step: int, why: str, now: float) -> None:
    files.write(storage, root, FOLDER, str(step), {"step": step, "why": why, "time": now})


def remove(storage: Storage, root: str, step: int) -> bool:
    return files.remove(storage, root, files.path(root, FOLDER, f"{step}.json"))
