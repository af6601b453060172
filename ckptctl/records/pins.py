"""Pins: one file for each protected step."""

from __future__ import annotations

from typing import Any, NamedTuple

from ckptctl.records import files
from ckptctl.records.files import typed
from ckptctl.storage import Storage

FOLDER = "pins"


class Pin(NamedTuple):
    why: str
    saves: tuple[str, ...]  # by name too, since the step read from an odd name can change
    time: float = 0


def _decode(_: str, pin: dict[str, Any]) -> tuple[int, Pin]:
    saves = tuple(typed(path, str) for path in pin["saves"])
    time = typed(pin.get("time", 0), int, float)
    return typed(pin["step"], int), Pin(typed(pin["why"], str), saves, time)


def read(storage: Storage, root: str) -> dict[int, Pin]:
    return dict(files.read_all(storage, root, FOLDER, _decode))


def add(storage: Storage, root: str, step: int, pin: Pin) -> None:
    files.write(storage, root, FOLDER, str(step), {"step": step, **pin._asdict()})


def remove(storage: Storage, root: str, step: int) -> bool:
    return files.remove(storage, root, files.path(root, FOLDER, f"{step}.json"))
